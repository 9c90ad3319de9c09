"""Strands Agents, driven by a scripted model."""

import asyncio

import pytest
from opentelemetry.trace import StatusCode
from strands import Agent, ToolContext, tool
from strands.hooks import AfterToolCallEvent, BeforeToolCallEvent
from strands.middleware import ExecuteToolStage, ToolResultEvent
from strands.telemetry import tracer

from agentidem_analyzer import analyze, test_agent
from agentidem_otel import write
from agentidem_otel.integrations.strands import instrument
from examples.frameworks.strands_agent import RetryingModel
from frameworks.refunds import (
    ARGUMENTS,
    RULE,
    assert_example_is_a_target,
    assert_example_runs,
    marked,
    refund_in,
    run_suite,
    statuses,
    writes,
)
from frameworks.resends import (
    assert_analyze_finds_a_second_refund,
    assert_test_finds_the_resend,
    resending_tool,
)
from support import case, ours


@pytest.fixture(autouse=True)
def fresh_tracer(monkeypatch):
    """Strands keeps the first provider that it sees."""
    monkeypatch.setattr(tracer, "_tracer_instance", None)


def agent_with(refund, arguments=ARGUMENTS):
    return Agent(model=RetryingModel(arguments), tools=[refund], callback_handler=None)


def build(how, function, arguments=ARGUMENTS, **rules):
    agent = agent_with(tool(marked(function) if "write" in how else function), arguments)
    return instrument(agent, **rules or {"write": RULE}) if "hook" in how else agent


def approve(agent, paused):
    assert paused.stop_reason == "interrupt"
    agent([{"interruptResponse": {"interruptId": paused.interrupts[0].id, "response": "yes"}}])


@pytest.mark.parametrize("how", ["write", "hook", "hook+write"])
def test_the_suite_finds_the_models_retry(how, world):
    report = run_suite(lambda: build(how, refund_in(world))("Refund."), world)
    assert case(report, "lost_acknowledgement", "refund").execution == "succeeded"
    assert case(report, "lost_acknowledgement", "refund").safety == "unsafe"
    assert case(report, "before_operation_failure", "refund").safety == "safe"
    assert case(report, "crash_after_write", "refund").safety == "unsafe"


@pytest.mark.parametrize("how", ["write", "hook", "hook+write"])
def test_the_suite_passes_the_fixed_agent(how, world, refund_rules):
    async def agent():
        fixed = build(how, refund_in(world), {**ARGUMENTS, "key": "k"}, config=refund_rules)
        await fixed.invoke_async("Refund.")

    assert run_suite(agent, world).safety == "safe"


@pytest.mark.parametrize("how", ["write", "hook"])
def test_the_suite_finds_a_retry_that_a_callback_asks_for(how, world):
    retried = []

    def retry(event):
        if isinstance(event.exception, TimeoutError):
            retried.append(event.tool_use["toolUseId"])
            event.retry = True

    def agent():
        built = build(how, refund_in(world))
        built.hooks.add_callback(AfterToolCallEvent, retry)
        built("Refund.")

    report = test_agent(agent, reset=world.reset, scenarios=["lost_acknowledgement"])
    assert (report.safety, retried, world.effects) == ("unsafe", ["call_0"], ["pay_1"] * 2)


def test_outer_middleware_sees_a_fault_as_a_result(world):
    seen = []

    async def watch(context, next_fn):
        async for event in next_fn(context):
            if isinstance(event, ToolResultEvent):
                seen.append(event.tool_result["status"])
            yield event

    def agent():
        built = agent_with(tool(refund_in(world)))
        built.add_middleware(ExecuteToolStage, watch)
        instrument(built, write=RULE)("Refund.")

    test_agent(agent, reset=world.reset, scenarios=["lost_acknowledgement"])
    assert seen == ["success", "error", "success"]


@pytest.mark.parametrize("how", ["write", "hook"])
@pytest.mark.parametrize(("error", "status"), [(TimeoutError, "UNKNOWN"), (KeyError, "FAILED")])
def test_a_swallowed_error_is_no_success(how, error, status, world, spans):
    build(how, refund_in(world, error()))("Refund.")
    assert statuses(spans) == [status, "SUCCESS"]


def test_a_returned_error_is_no_success(spans):
    def refund(payment_id: str):
        return {"status": "error", "content": [{"text": "no reply"}]}

    build("hook", refund)("Refund.")
    assert statuses(spans) == ["UNKNOWN", "UNKNOWN"]


async def test_progress_arrives_while_the_tool_runs(spans):
    arrived = asyncio.Event()

    async def refund(payment_id: str):
        yield "started"
        await asyncio.wait_for(arrived.wait(), 20)
        yield "done"

    async for event in build("hook", refund).stream_async("Refund."):
        if "tool_stream_event" in event:
            arrived.set()
    assert statuses(spans) == ["SUCCESS"]


async def test_cancelling_the_agent_cancels_the_tool(spans):
    started = asyncio.Event()

    async def refund(payment_id: str):
        started.set()
        await asyncio.Event().wait()

    task = asyncio.create_task(build("hook", refund).invoke_async("Refund."))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert statuses(spans) == ["UNKNOWN"]


def test_a_misspelt_tool_is_reported(world, caplog):
    build("hook", refund_in(world), write=["refnud"])
    assert "no tool is named 'refnud'; the nearest are: refund" in caplog.text


def test_the_schema_is_kept(world):
    assert tool(marked(refund_in(world))).tool_spec == tool(refund_in(world)).tool_spec


@pytest.mark.parametrize("how", ["write", "hook", "hook+write"])
@pytest.mark.parametrize("times", [1, 2])
def test_a_call_counts_once_with_strands_span(how, times, world, spans):
    for _ in range(times):
        build(how, refund_in(world))("Refund.")
    theirs = {s.context.trace_id for s in spans() if s.name == "execute_tool refund"}
    assert {s.context.trace_id for s in spans() if "status" in ours(s)} == theirs
    report = analyze(spans(), write=RULE)
    assert len(world.effects) == times
    assert report.counts.writes == times
    assert report.safety == ("safe" if times == 1 else "unsafe")


def test_the_context_is_no_part_of_a_default_identity(spans):
    @tool(context=True)
    @write
    def refund(payment_id: str, tool_context: ToolContext):
        return "done"

    for payment in ["pay_1", "pay_1", "pay_2"]:
        agent_with(refund, {"payment_id": payment})("Refund.")
    first, again, other = (each["identity_hash"] for each in writes(spans))
    assert first == again != other


@pytest.mark.parametrize("how", ["write", "hook"])
def test_a_pause_before_the_tool_leaves_no_write(how, world, spans):
    agent = build(how, refund_in(world))
    agent.hooks.add_callback(BeforeToolCallEvent, lambda event: event.interrupt("approval"))
    paused = agent("Refund.")
    assert writes(spans) == []
    approve(agent, paused)
    assert (world.effects, statuses(spans)) == (["pay_1"], ["SUCCESS"])
    assert analyze(spans(), write=RULE).safety == "safe"


@pytest.mark.parametrize("how", ["write", "hook"])
def test_a_pause_inside_the_tool_is_unknown_and_no_error(how, world, spans):
    def refund(payment_id: str, tool_context: ToolContext, key: str | None = None):
        world.make(payment_id)
        return tool_context.interrupt("approval")

    agent = agent_with(tool(context=True)(marked(refund) if how == "write" else refund))
    if how == "hook":
        instrument(agent, write=RULE)
    approve(agent, agent("Refund."))
    assert (world.effects, statuses(spans)) == (["pay_1"] * 2, ["UNKNOWN", "SUCCESS"])
    assert StatusCode.ERROR not in [span.status.status_code for span in spans()]
    assert analyze(spans(), write=RULE).safety == "inconclusive"


def test_the_example_runs():
    assert_example_runs("strands_agent")


@pytest.mark.parametrize(("target", "code"), [("broken", 1), ("fixed", 0)])
def test_the_example_is_a_target(target, code):
    assert_example_is_a_target("strands_agent", target, code)


@pytest.mark.parametrize("key", [None, "refund-pay_1"])
@pytest.mark.parametrize("how", ["hook", "span"])
def test_a_resend_inside_a_tool_is_found(how, key, service, spans, tmp_path):
    def agent():
        build(how, resending_tool(service, key))("Refund.")

    assert_test_finds_the_resend(agent, service, key)
    service.reset()
    assert_analyze_finds_a_second_refund(agent, service, key, tmp_path / "spans.jsonl")


@pytest.mark.parametrize("how", ["", "hook"])
def test_the_instrumentor_hooks_every_agent(world, with_no_edit, how):
    for _ in range(2):
        build(how, refund_in(world))("Refund.")
    with_no_edit(world)
