"""LangChain and LangGraph, really installed, with a scripted model."""

import asyncio
from typing import Annotated

import httpx
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain.tools import ToolRuntime
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, tools_condition
from langgraph.types import Command, RetryPolicy, interrupt
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry import trace
from pydantic import TypeAdapter

from agentidem_analyzer import analyze, test_agent
from agentidem_otel import write
from agentidem_otel.integrations.langchain import IdempotencyHook
from frameworks.refunds import REPEATING, RULE, marked
from support import command, ours, python

ASK = {"messages": [("user", "Refund pay_1.")]}
THREAD = {"configurable": {"thread_id": "1"}}


class Model(BaseChatModel):
    """Asks for the refund, and once more if it is told of an error."""

    arguments: dict = {"payment_id": "pay_1"}  # noqa: RUF012
    tries: int = 2
    _llm_type = "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__):
        answers = [each for each in messages if isinstance(each, ToolMessage)]
        again = len(answers) < self.tries and all(each.status == "error" for each in answers)
        call = {"name": "refund", "args": self.arguments, "id": f"call_{len(answers)}"}
        message = AIMessage("", tool_calls=[call]) if again else AIMessage("Done.")
        return ChatResult(generations=[ChatGeneration(message=message)])


def refund_tool(world, mark=lambda function: function, *, is_async=False, then=lambda: None):
    def refund(payment_id: str, key: str | None = None) -> dict:
        """Refund a payment."""
        made = world.make(payment_id, key)
        then()
        return {"id": made}

    async def refund_async(payment_id: str, key: str | None = None) -> dict:
        """Refund a payment."""
        return refund(payment_id, key)

    return tool("refund")(mark(refund_async if is_async else refund))


def with_retry_middleware(model, refund, hook):
    retries = ToolRetryMiddleware(initial_delay=0, jitter=False)
    return create_agent(model, [refund], middleware=[retries, hook] if hook else [retries])


def graph(model, refund, hook, policy=None, **options):
    if hook:
        options |= {"wrap_tool_call": hook.wrap_tool_call, "awrap_tool_call": hook.awrap_tool_call}
    builder = StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", ToolNode([refund], **options), retry_policy=policy)
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition).compile()


def with_retry_policy(*parts):
    return graph(*parts, policy=RetryPolicy(initial_interval=0, jitter=False))


def with_errors_fed_to_the_model(*parts):
    return graph(*parts, handle_tool_errors=True)


def writes(spans):
    return [each for each in spans() if ours(each).get("kind") == "WRITE"]


def statuses(spans):
    return [ours(each)["status"] for each in writes(spans)]


@pytest.fixture
def traced(spans):
    instrumentor = LangChainInstrumentor()
    instrumentor.instrument(tracer_provider=trace.get_tracer_provider())
    yield spans
    instrumentor.uninstrument()


@pytest.mark.parametrize("key", [None, "refund-pay_1"], ids=["broken", "fixed"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("how", ["decorator", "hook"])
@pytest.mark.parametrize(
    "build", [with_retry_middleware, with_retry_policy, with_errors_fed_to_the_model]
)
def test_the_suite_judges_each_retry_path(
    world, refund_rules, duplicating_scenarios, build, how, is_async, key
):
    model = Model(arguments={"payment_id": "pay_1", "key": key})
    if how == "hook":
        hook = IdempotencyHook(config=refund_rules)
        agent = build(model, refund_tool(world, is_async=is_async), hook)
    else:
        agent = build(model, refund_tool(world, marked, is_async=is_async), None)

    async def run_async():
        await agent.ainvoke(ASK)

    found = duplicating_scenarios(run_async if is_async else lambda: agent.invoke(ASK))
    assert found == (set() if key else REPEATING)


def test_a_fault_reaches_a_retry_policy_for_one_class(world):
    policy = RetryPolicy(initial_interval=0, jitter=False, retry_on=httpx.RemoteProtocolError)
    agent = graph(Model(), refund_tool(world, marked), None, policy=policy)
    options = {"reset": world.reset, "scenarios": ["lost_acknowledgement"]}
    report = test_agent(lambda: agent.invoke(ASK), **options)
    [found] = [result for result in report.results if not result.safe]
    assert (found.case.error, max(map(len, world.runs))) == ("httpx:RemoteProtocolError", 2)


def test_a_crash_is_not_fed_to_the_model(world):
    agent = with_errors_fed_to_the_model(Model(), refund_tool(world), IdempotencyHook(write=RULE))
    finished = []

    def reset():
        world.reset()
        finished.clear()

    test_agent(
        lambda: finished.append(agent.invoke(ASK)), reset=reset, scenarios=["crash_after_write"]
    )
    assert (len(finished), len(world.effects)) == (1, 2)


@pytest.mark.parametrize("is_async", [False, True])
def test_write_keeps_the_schema(world, is_async):
    plain, decorated = refund_tool(world), refund_tool(world, marked, is_async=is_async)
    assert decorated.description == plain.description
    assert decorated.args == plain.args


@pytest.mark.parametrize("is_async", [False, True])
def test_write_is_a_child_of_the_tool_span(world, traced, is_async):
    agent = create_agent(Model(), [refund_tool(world, marked, is_async=is_async)])
    asyncio.run(agent.ainvoke(ASK)) if is_async else agent.invoke(ASK)
    [outer] = [each for each in traced() if each.attributes.get("tool.name") == "refund"]
    [inner] = writes(traced)
    assert inner.parent.span_id == outer.context.span_id
    assert len({each.context.trace_id for each in traced()}) == 1


@pytest.mark.parametrize("runs", [1, 2])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("how", ["neither", "decorator", "hook", "decorator and hook"])
def test_each_call_counts_once(world, traced, how, is_async, runs):
    mark = marked if "decorator" in how else lambda function: function
    hooks = [IdempotencyHook(write=RULE)] if "hook" in how else []
    agent = create_agent(Model(), [refund_tool(world, mark, is_async=is_async)], middleware=hooks)
    for _ in range(runs):
        asyncio.run(agent.ainvoke(ASK)) if is_async else agent.invoke(ASK)
    report = analyze(traced(), write=RULE)
    assert len({each.context.trace_id for each in traced()}) == runs
    assert report.counts.writes == len(world.effects) == runs
    assert report.safety == ("safe" if runs == 1 else "unsafe")


def test_injected_arguments_are_no_part_of_a_default_identity(spans):
    @tool
    @write
    def refund(
        payment_id: str,
        runtime: ToolRuntime,
        config: RunnableConfig,
        state: Annotated[dict, InjectedState],
        call: Annotated[str, InjectedToolCallId],
    ) -> str:
        """Refund a payment."""
        return "refunded"

    for payment in ("pay_1", "pay_1", "pay_2"):
        create_agent(Model(arguments={"payment_id": payment}), [refund]).invoke(ASK)
    first, same, other = (ours(each)["identity_hash"] for each in writes(spans))
    assert list(refund.args) == ["payment_id"]
    assert first == same != other


@pytest.mark.parametrize("how", ["decorator", "hook"])
def test_a_pause_inside_the_tool_is_unknown_and_no_error(world, spans, how):
    mark = marked if how == "decorator" else lambda function: function
    refund = refund_tool(world, mark, then=lambda: interrupt("Go on?"))
    hooks = [IdempotencyHook(write=RULE)] if how == "hook" else []
    agent = create_agent(Model(), [refund], middleware=hooks, checkpointer=InMemorySaver())
    assert "__interrupt__" in agent.invoke(ASK, THREAD)
    agent.invoke(Command(resume=True), THREAD)
    assert len(world.effects) == 2
    assert statuses(spans) == ["UNKNOWN", "SUCCESS"]
    assert all(each.status.is_ok for each in writes(spans))
    assert analyze(spans()).safety == "inconclusive"


@pytest.mark.parametrize(("decision", "expected"), [("approve", ["SUCCESS"]), ("reject", [])])
def test_a_pause_before_the_tool_leaves_no_write(world, spans, decision, expected):
    middleware = [HumanInTheLoopMiddleware({"refund": True}), IdempotencyHook(write=RULE)]
    agent = create_agent(
        Model(tries=1), [refund_tool(world)], middleware=middleware, checkpointer=InMemorySaver()
    )
    assert "__interrupt__" in agent.invoke(ASK, THREAD)
    assert statuses(spans) == []
    agent.invoke(Command(resume={"decisions": [{"type": decision}]}), THREAD)
    assert statuses(spans) == expected
    assert len(world.effects) == len(expected)


def test_refused_arguments_are_failed(world, spans):
    model = Model(arguments={"payment_id": ["pay_1"]}, tries=1)
    graph(model, refund_tool(world), IdempotencyHook(write=RULE)).invoke(ASK)
    assert (statuses(spans), world.effects) == (["FAILED"], [])


def test_a_validation_error_after_the_effect_is_unknown(world, spans):
    refund = refund_tool(world, then=lambda: TypeAdapter(int).validate_python("a bad reply"))
    graph(Model(tries=1), refund, IdempotencyHook(write=RULE)).invoke(ASK)
    assert (statuses(spans), world.effects) == (["UNKNOWN"], ["pay_1"])


def test_the_effect_id_is_found_inside_a_command(spans, refund_rules):
    @tool
    def refund(payment_id: str, runtime: ToolRuntime) -> Command:
        """Refund a payment."""
        answer = ToolMessage('{"id": "re_1"}', tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [answer]})

    graph(Model(), refund, IdempotencyHook(config=refund_rules)).invoke(ASK)
    assert [ours(each)["effect_id"] for each in writes(spans)] == ["re_1"]


def test_a_rule_that_names_no_tool_is_reported(world, spans, caplog):
    graph(Model(), refund_tool(world), IdempotencyHook(write=["refnud"])).invoke(ASK)
    assert "no tool is named 'refnud'; the nearest are: refund" in caplog.text
    assert (statuses(spans), world.effects) == ([], ["pay_1"])


def test_the_example_runs():
    done = python("-m", "examples.frameworks.langgraph_interrupt")
    assert done.stdout.splitlines() == [
        "broken: 2 refunded with no fault; the suite says unsafe",
        "fixed: 1 refunded with no fault; the suite says safe",
    ], done.stderr


@pytest.mark.parametrize(("target", "code"), [("broken", 1), ("fixed", 0)])
def test_the_example_is_a_target(target, code):
    name = f"examples.frameworks.langgraph_interrupt:{target}"
    done = command("test", name, "--scenario", "lost_acknowledgement")
    assert done.returncode == code, done.stdout + done.stderr


@pytest.mark.parametrize("has_its_own", [False, True])
def test_the_instrumentor_hooks_every_tool_node(world, with_no_edit, has_its_own):
    agent = graph(Model(), refund_tool(world), IdempotencyHook() if has_its_own else None)
    agent.invoke(ASK)
    asyncio.run(agent.ainvoke(ASK))
    with_no_edit(world)
