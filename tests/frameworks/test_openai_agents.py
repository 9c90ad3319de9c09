"""The OpenAI Agents SDK, driven by a scripted model."""

import asyncio

import pytest
from agents import (
    Agent,
    FunctionTool,
    RunContextWrapper,
    Runner,
    function_tool,
    set_trace_processors,
    set_tracing_disabled,
)
from agents.mcp import MCPServerStdio, MCPUtil
from mcp.types import Tool
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
from opentelemetry import trace
from opentelemetry.trace import StatusCode

from agentidem_analyzer import analyze, test_agent
from agentidem_otel import write
from agentidem_otel.integrations.openai_agents import instrument
from examples.frameworks.openai_agents_agent import retrying_model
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
from support import case, ours

set_trace_processors([])  # the default one uploads every trace


@pytest.fixture
def traced(spans):
    """Like `spans`, with the SDK's own spans among them."""
    instrumentor = OpenAIAgentsInstrumentor()
    instrumentor.instrument(tracer_provider=trace.get_tracer_provider())
    set_tracing_disabled(False)
    yield spans
    set_tracing_disabled(True)
    instrumentor.uninstrument()
    set_trace_processors([])


def agent_with(tool, arguments=ARGUMENTS):
    return Agent(name="support", model=retrying_model(arguments), tools=[tool])


def build(how, function, arguments=ARGUMENTS, options=None, **rules):
    tool = function_tool(marked(function) if "write" in how else function, **options or {})
    agent = agent_with(tool, arguments)
    return instrument(agent, **rules or {"write": RULE}) if "hook" in how else agent


def run(agent):
    return Runner.run(agent, "Refund pay_1.")


@pytest.mark.parametrize("how", ["write", "hook", "hook+write"])
def test_the_suite_finds_the_models_retry(how, world):
    async def agent():
        await run(build(how, refund_in(world)))

    report = run_suite(agent, world)
    assert case(report, "lost_acknowledgement", "refund").execution == "succeeded"
    assert case(report, "lost_acknowledgement", "refund").safety == "unsafe"
    assert case(report, "before_operation_failure", "refund").safety == "safe"
    assert case(report, "crash_after_write", "refund").safety == "unsafe"


@pytest.mark.parametrize("how", ["write", "hook", "hook+write"])
def test_the_suite_passes_the_fixed_agent(how, world, refund_rules):
    async def agent():
        await run(build(how, refund_in(world), {**ARGUMENTS, "key": "k"}, config=refund_rules))

    assert run_suite(agent, world).safety == "safe"


def test_a_fault_goes_through_the_tools_own_error_function(world):
    seen = []

    def explain(context, error):
        seen.append(error)
        return "Do not try again."

    async def agent():
        await run(build("hook", refund_in(world), options={"failure_error_function": explain}))

    report = test_agent(agent, reset=world.reset, scenarios=["lost_acknowledgement"])
    assert isinstance(seen[0], TimeoutError)
    assert (report.safety, world.effects) == ("safe", ["pay_1"])


def test_a_fault_ends_the_run_where_a_real_error_would(world):
    async def agent():
        await run(build("hook", refund_in(world), options={"failure_error_function": None}))

    report = test_agent(agent, reset=world.reset, scenarios=["lost_acknowledgement"])
    assert (report.results[0].execution, world.effects) == ("failed", ["pay_1"])


@pytest.mark.parametrize("how", ["write", "hook"])
@pytest.mark.parametrize(("error", "status"), [(TimeoutError, "UNKNOWN"), (KeyError, "FAILED")])
async def test_a_swallowed_error_is_no_success(how, error, status, world, spans):
    await run(build(how, refund_in(world, error())))
    assert statuses(spans) == [status, "SUCCESS"]


async def test_the_sdks_timeout_leaves_the_write_unknown(spans):
    async def refund(payment_id: str):
        await asyncio.Event().wait()

    await run(build("hook", refund, options={"timeout": 0.05}))
    assert statuses(spans) == ["UNKNOWN"]


async def test_a_handmade_tool_is_hooked(world, spans):
    async def invoke(context, arguments):
        return world.make(arguments)

    schema = function_tool(refund_in(world)).params_json_schema
    await run(instrument(agent_with(FunctionTool("refund", "", schema, invoke)), write=RULE))
    assert [(w["status"], w["identity"]) for w in writes(spans)] == [("SUCCESS", "pay_1")]


async def test_a_shared_tool_is_left_alone(world, spans):
    tool = function_tool(refund_in(world))
    instrument(agent_with(tool), write=RULE)
    await run(agent_with(tool))
    assert (world.effects, writes(spans)) == (["pay_1"], [])


def test_an_mcp_tool_is_refused():
    listed = Tool(name="refund", inputSchema={"type": "object"})
    tool = MCPUtil.to_function_tool(listed, MCPServerStdio({"command": "unused"}), False)
    with pytest.raises(ValueError, match="refund is an MCP tool"):
        instrument(agent_with(tool), write=RULE)


def test_a_misspelt_tool_is_reported(world, caplog):
    build("hook", refund_in(world), write=["refnud"])
    assert "no tool is named 'refnud'; the nearest are: refund" in caplog.text


@pytest.mark.parametrize("how", ["write", "hook"])
def test_the_schema_is_kept(how, world):
    plain, tool = function_tool(refund_in(world)), build(how, refund_in(world)).tools[0]
    assert (tool.name, tool.description) == (plain.name, plain.description)
    assert tool.params_json_schema == plain.params_json_schema


@pytest.mark.parametrize("how", ["write", "hook", "hook+write"])
@pytest.mark.parametrize("times", [1, 2])
async def test_a_call_counts_once_inside_the_sdks_span(how, times, world, traced):
    spans = traced
    for _ in range(times):
        await run(build(how, refund_in(world)))
    tool_spans = {s.context.span_id for s in spans() if "tool.name" in s.attributes}
    assert sum(s.parent.span_id in tool_spans for s in spans() if "status" in ours(s)) == times
    report = analyze(spans(), write=RULE)
    assert len(world.effects) == times
    assert report.counts.writes == times
    assert report.safety == ("safe" if times == 1 else "unsafe")


async def test_the_context_is_no_part_of_a_default_identity(spans):
    @function_tool
    @write
    def refund(context: RunContextWrapper, payment_id: str):
        return "done"

    for number, payment in enumerate(["pay_1", "pay_1", "pay_2"]):
        await Runner.run(agent_with(refund, {"payment_id": payment}), "Refund.", context=number)
    first, again, other = (each["identity_hash"] for each in writes(spans))
    assert first == again != other


@pytest.mark.parametrize("how", ["write", "hook"])
@pytest.mark.parametrize("approved", [True, False])
async def test_a_pause_for_approval_leaves_no_write(how, approved, world, traced):
    agent = build(how, refund_in(world), options={"needs_approval": True})
    paused = await run(agent)
    assert writes(traced) == []
    assert StatusCode.ERROR not in [span.status.status_code for span in traced()]
    state = paused.to_state()
    (state.approve if approved else state.reject)(paused.interruptions[0])
    await Runner.run(agent, state)
    assert world.effects == ["pay_1"] * approved
    assert statuses(traced) == ["SUCCESS"] * approved


@pytest.mark.parametrize("how", ["write", "hook"])
async def test_the_sdks_span_of_a_pause_is_no_duplicate(how, world, traced):
    agent = build(how, refund_in(world), options={"needs_approval": True})
    paused = await run(agent)
    state = paused.to_state()
    state.approve(paused.interruptions[0])
    await Runner.run(agent, state)
    assert world.effects == ["pay_1"]
    assert analyze(traced(), write=RULE).safety != "unsafe"


def test_the_example_runs():
    assert_example_runs("openai_agents_agent")


@pytest.mark.parametrize(("target", "code"), [("broken", 1), ("fixed", 0)])
def test_the_example_is_a_target(target, code):
    assert_example_is_a_target("openai_agents_agent", target, code)


@pytest.mark.parametrize("how", ["", "hook"])
async def test_the_instrumentor_hooks_every_tool(world, with_no_edit, how):
    for _ in range(2):
        await run(build(how, refund_in(world)))
    with_no_edit(world)
