"""Pydantic AI, really installed, with a scripted model."""

import pytest
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolReturn,
)
from pydantic_ai.capabilities import AbstractCapability, Instrumentation
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from agentidem_analyzer import analyze, test_agent
from agentidem_otel import write
from agentidem_otel.integrations.pydantic_ai import IdempotencyHook
from frameworks.refunds import REPEATING, RULE, marked
from support import command, ours, python

ASK = "Refund pay_1."


def model(**arguments):
    """Asks for the refund until it has a result."""

    async def answer(messages, _):
        last = messages[-1].parts[-1]
        if isinstance(last, ToolReturnPart) and last.outcome == "success":
            return ModelResponse([TextPart("Done.")])
        return ModelResponse([ToolCallPart("refund", {"payment_id": "pay_1", **arguments})])

    return FunctionModel(answer)


class RetryOnError(AbstractCapability):
    async def on_tool_execute_error(self, ctx, *, error, **_):
        raise ModelRetry("Try again.") from error


def refund_tool(world, how="", *, is_async=False, then=lambda ctx: None, **options):
    def refund(ctx: RunContext, payment_id: str, key: str | None = None) -> dict:
        """Refund a payment."""
        made = world.make(payment_id, key)
        then(ctx)
        return {"id": made}

    async def refund_async(ctx: RunContext, payment_id: str, key: str | None = None) -> dict:
        """Refund a payment."""
        return refund(ctx, payment_id, key)

    function = refund_async if is_async else refund
    if "decorator" in how:
        function.__name__ = function.__qualname__ = "refund"
        function = marked(function)
    return Tool(function, name="refund", **options)


def hooks(how):
    return [IdempotencyHook(write=RULE)] if "hook" in how else []


def writes(spans):
    return [each for each in spans() if ours(each).get("kind") == "WRITE"]


def statuses(spans):
    return [ours(each)["status"] for each in writes(spans)]


async def pause_then_approve(**parts):
    agent = Agent(model(), output_type=[str, DeferredToolRequests], **parts)
    paused = await agent.run(ASK)
    [call] = paused.output.approvals
    approval = DeferredToolResults(approvals={call.tool_call_id: True})
    await agent.run(message_history=paused.all_messages(), deferred_tool_results=approval)


@pytest.mark.parametrize("key", [None, "refund-pay_1"], ids=["broken", "fixed"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("how", ["decorator", "hook"])
def test_the_suite_judges_model_retry(
    world, refund_rules, duplicating_scenarios, how, is_async, key
):
    hook = [IdempotencyHook(config=refund_rules)] if how == "hook" else []
    refund = refund_tool(world, how, is_async=is_async)
    agent = Agent(model(key=key), tools=[refund], capabilities=[RetryOnError(), *hook])

    async def run_async():
        await agent.run(ASK)

    found = duplicating_scenarios(run_async if is_async else lambda: agent.run_sync(ASK))
    assert found == (set() if key else REPEATING)


def test_an_injected_error_ends_a_run_that_has_no_handler(world):
    agent = Agent(model(), tools=[refund_tool(world)], capabilities=hooks("hook"))
    report = test_agent(agent.run, [ASK], reset=world.reset, cases=["lost_acknowledgement"])
    assert "InjectedFaultError" in report.results[0].error
    assert world.effects == ["pay_1"]


def test_a_crash_is_not_fed_to_the_model(world):
    capabilities = [RetryOnError(), *hooks("hook")]
    agent = Agent(model(), tools=[refund_tool(world)], capabilities=capabilities)
    finished = []

    async def run():
        finished.append(await agent.run(ASK))

    def reset():
        world.reset()
        finished.clear()

    test_agent(run, reset=reset, scenarios=["crash_after_write"])
    assert (len(finished), len(world.effects)) == (1, 2)


@pytest.mark.parametrize("is_async", [False, True])
def test_write_keeps_the_schema(world, is_async):
    decorated = refund_tool(world, "decorator", is_async=is_async)
    assert decorated.takes_ctx
    assert decorated.tool_def == refund_tool(world, is_async=is_async).tool_def


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("how", ["decorator", "hook"])
async def test_the_write_is_a_child_of_the_tool_span(world, spans, how, is_async):
    refund = refund_tool(world, how, is_async=is_async)
    await Agent(model(), tools=[refund], capabilities=[Instrumentation(), *hooks(how)]).run(ASK)
    [outer] = [each for each in spans() if each.name == "execute_tool refund"]
    [inner] = writes(spans)
    assert inner.parent.span_id == outer.context.span_id


@pytest.mark.parametrize("runs", [1, 2])
@pytest.mark.parametrize("how", ["neither", "decorator", "hook", "decorator and hook"])
async def test_each_call_counts_once(world, spans, how, runs):
    capabilities = [Instrumentation(), *hooks(how)]
    agent = Agent(model(), tools=[refund_tool(world, how)], capabilities=capabilities)
    for _ in range(runs):
        await agent.run(ASK)
    report = analyze(spans(), write=RULE)
    assert report.counts.writes == len(world.effects) == runs
    assert report.safety == ("safe" if runs == 1 else "unsafe")


async def test_the_run_context_is_no_part_of_a_default_identity(spans):
    @write
    def refund(ctx: RunContext[None], payment_id: str) -> str:
        return "refunded"

    for payment in ("pay_1", "pay_1", "pay_2"):
        await Agent(model(payment_id=payment), tools=[refund]).run(ASK)
    first, same, other = (ours(each)["identity_hash"] for each in writes(spans))
    assert first == same != other


@pytest.mark.parametrize("how", ["decorator", "hook"])
async def test_a_pause_inside_the_tool_is_unknown_and_no_error(world, spans, how):
    def ask(ctx):
        if not ctx.tool_call_approved:
            raise ApprovalRequired

    await pause_then_approve(tools=[refund_tool(world, how, then=ask)], capabilities=hooks(how))
    assert len(world.effects) == 2
    assert statuses(spans) == ["UNKNOWN", "SUCCESS"]
    assert all(each.status.is_ok for each in writes(spans))
    assert analyze(spans()).safety == "inconclusive"


@pytest.mark.parametrize("how", ["decorator", "hook"])
async def test_requires_approval_leaves_no_write(world, spans, how):
    refund = refund_tool(world, how, requires_approval=True)
    await pause_then_approve(tools=[refund], capabilities=hooks(how))
    assert (statuses(spans), world.effects) == (["SUCCESS"], ["pay_1"])


async def test_a_toolset_that_asks_first_is_safe(world, spans):
    toolset = FunctionToolset([refund_tool(world)]).approval_required()
    await pause_then_approve(toolsets=[toolset], capabilities=[Instrumentation(), *hooks("hook")])
    assert (statuses(spans), world.effects) == (["FAILED", "SUCCESS"], ["pay_1"])
    assert all(each.status.is_ok for each in writes(spans))
    assert analyze(spans(), write=RULE).safety == "safe"


@pytest.mark.parametrize(
    ("cause", "status"),
    [(TimeoutError(), "UNKNOWN"), (ConnectionRefusedError(), "FAILED"), (None, "UNKNOWN")],
)
async def test_model_retry_is_judged_by_its_cause(world, spans, cause, status):
    def fail_once(ctx):
        if not ctx.retry:
            raise ModelRetry("Try again.") from cause

    refund = refund_tool(world, then=fail_once)
    await Agent(model(), tools=[refund], capabilities=hooks("hook")).run(ASK)
    assert statuses(spans) == [status, "SUCCESS"]


async def test_the_effect_id_is_found_inside_a_tool_return(spans, refund_rules):
    def refund(payment_id: str) -> ToolReturn:
        return ToolReturn({"id": "re_1"})

    hook = IdempotencyHook(config=refund_rules)
    await Agent(model(), tools=[refund], capabilities=[hook]).run(ASK)
    assert [ours(each)["effect_id"] for each in writes(spans)] == ["re_1"]


async def test_a_rule_that_names_no_tool_is_reported(world, spans, caplog):
    hook = IdempotencyHook(write=["refnud"])
    await Agent(model(), tools=[refund_tool(world)], capabilities=[hook]).run(ASK)
    assert "no tool is named 'refnud'; the nearest are: refund" in caplog.text
    assert (statuses(spans), world.effects) == ([], ["pay_1"])


def test_the_example_runs():
    done = python("-m", "examples.frameworks.pydantic_ai_agent")
    expected = ["broken: the suite says unsafe", "fixed: the suite says safe"]
    assert done.stdout.splitlines() == expected, done.stderr


@pytest.mark.parametrize(("target", "code"), [("broken", 1), ("fixed", 0)])
def test_the_example_is_a_target(target, code):
    name = f"examples.frameworks.pydantic_ai_agent:{target}"
    done = command("test", name, "--scenario", "lost_acknowledgement")
    assert done.returncode == code, done.stdout + done.stderr


@pytest.mark.parametrize("how", ["", "hook"])
async def test_the_instrumentor_hooks_every_agent(world, with_no_edit, how):
    for _ in range(2):
        await Agent(model(), tools=[refund_tool(world)], capabilities=hooks(how)).run(ASK)
    with_no_edit(world)
