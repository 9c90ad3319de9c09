"""An MCP client and server. The "legacy" mode puts JSON-RPC streams between the two."""

import asyncio

import pytest
from mcp import Client, MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import RequestTimeoutError
from mcp.types import (
    CONNECTION_CLOSED,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    REQUEST_TIMEOUT,
    InputRequiredResult,
)
from opentelemetry import trace
from opentelemetry.trace import StatusCode

from agentidem_analyzer import analyze, test_agent
from agentidem_otel import write
from agentidem_otel.integrations.mcp import ClientHook, ServerHook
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
from support import case, ours, python

HOWS = ["write", "client", "server", "client+server", "client+server+write"]
MODES = ["auto", "legacy"]


@pytest.fixture
def spans(spans, monkeypatch):
    """MCP keeps the first provider that it sees, so give it this test's."""
    monkeypatch.setattr("mcp.shared._otel._tracer", trace.get_tracer("mcp-python-sdk"))
    return spans


def connect(how, function, mode="auto", **rules):
    rules = rules or {"write": RULE}
    hooks = [ServerHook(**rules)] if "server" in how else []
    server = MCPServer("payments", middleware=hooks)
    server.tool()(marked(function) if "write" in how else function)
    return Client(server, mode=mode, middleware=[ClientHook(**rules)] if "client" in how else [])


async def run(client, arguments=ARGUMENTS):
    async with client:
        if (await client.call_tool("refund", arguments)).is_error:
            await client.call_tool("refund", arguments)


def one_run_each(how):
    """At a `@write` each case is also run with an error result, unless the error is given."""
    return {"error": lambda: RequestTimeoutError(REQUEST_TIMEOUT, "")} if "write" in how else {}


async def retry_on_timeout(client, arguments=ARGUMENTS):
    async with client:
        try:
            await client.call_tool("refund", arguments)
        except RequestTimeoutError:
            await client.call_tool("refund", arguments)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("how", HOWS)
def test_the_suite_finds_the_clients_retry(how, mode, world):
    async def agent():
        await retry_on_timeout(connect(how, refund_in(world), mode))

    report = run_suite(agent, world, **one_run_each(how))
    assert case(report, "lost_acknowledgement", "refund").execution == "succeeded"
    assert case(report, "lost_acknowledgement", "refund").safety == "unsafe"
    assert case(report, "before_operation_failure", "refund").safety == "safe"
    assert case(report, "crash_after_write", "refund").safety == "unsafe"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("how", HOWS)
def test_the_suite_passes_the_fixed_agent(how, mode, world, refund_rules):
    async def agent():
        await retry_on_timeout(
            connect(how, refund_in(world), mode, config=refund_rules), {**ARGUMENTS, "key": "k"}
        )

    assert run_suite(agent, world, **one_run_each(how)).safety == "safe"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("key", "safety"), [(None, "unsafe"), ("k", "safe")])
def test_a_timeout_at_a_write_needs_no_error_given(key, safety, mode, world):
    async def agent():
        await retry_on_timeout(connect("write", refund_in(world), mode), {**ARGUMENTS, "key": key})

    report = test_agent(agent, reset=world.reset, scenarios=["lost_acknowledgement", "late_commit"])
    assert {result.safety for result in report.results} == {safety}
    assert max(map(len, world.runs)) == (1 if key else 2)


async def real_timeout():
    async def refund(payment_id: str):
        await asyncio.Event().wait()

    async with connect("", refund, "legacy") as client:
        with pytest.raises(MCPError) as raised:
            await client.call_tool("refund", ARGUMENTS, read_timeout_seconds=0.01)
    return raised.value


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("how", ["write", "client", "server"])
def test_a_fault_is_the_clients_own_timeout(how, mode, world):
    seen = []

    async def agent():
        async with connect(how, refund_in(world), mode) as client:
            call = client.call_tool("refund", ARGUMENTS, read_timeout_seconds=3600)
            seen.extend(await asyncio.gather(call, return_exceptions=True))

    real = asyncio.run(real_timeout())
    for scenario in ["lost_acknowledgement", "late_commit", "before_operation_failure"]:
        seen.clear()
        test_agent(agent, reset=world.reset, scenarios=[scenario])
        assert (type(seen[1]), seen[1].error) == (type(real), real.error)
        if how != "write":
            assert all(isinstance(each, Exception) for each in seen[1:])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("how", "error", "effects"),
    [
        ("write", None, 2),
        ("client", None, 1),
        ("server", None, 1),
        ("client", ToolError, 2),
        ("server", ToolError, 2),
    ],
)
def test_a_retry_on_an_error_result(how, error, effects, mode, world):
    async def agent():
        await run(connect(how, refund_in(world), mode))

    report = test_agent(agent, reset=world.reset, scenarios=["lost_acknowledgement"], error=error)
    assert max(map(len, world.runs)) == effects
    assert (report.safety == "unsafe") == (effects == 2)


@pytest.mark.parametrize("how", ["client", "server"])
def test_the_callers_own_deadline_is_tried(how, world):
    async def agent():
        async with connect(how, refund_in(world)) as client:
            try:
                async with asyncio.timeout(3600):
                    await client.call_tool("refund", ARGUMENTS)
            except TimeoutError:
                await client.call_tool("refund", ARGUMENTS)

    report = test_agent(agent, reset=world.reset, scenarios=["lost_acknowledgement"])
    assert (report.safety, max(map(len, world.runs))) == ("unsafe", 2)


def test_a_write_inside_a_tool_fails_inside_the_tool(world):
    caught = []

    def refund(payment_id: str):
        try:
            marked(refund_in(world))(payment_id)
        except Exception as error:
            caught.append(error)

    async def agent():
        await retry_on_timeout(connect("", refund))

    test_agent(agent, reset=world.reset, scenarios=["lost_acknowledgement"])
    assert isinstance(caught[0], TimeoutError)
    assert max(map(len, world.runs)) == 1


@pytest.mark.parametrize("how", ["write", "client", "server"])
async def test_an_error_result_is_no_success(how, world, spans):
    await run(connect(how, refund_in(world, TimeoutError())))
    assert statuses(spans) == ["UNKNOWN", "SUCCESS"]


@pytest.mark.parametrize("how", ["client", "server"])
@pytest.mark.parametrize(
    ("code", "status"),
    [(INTERNAL_ERROR, "UNKNOWN"), (CONNECTION_CLOSED, "UNKNOWN"), (INVALID_PARAMS, "FAILED")],
)
async def test_a_protocol_error_is_raised_and_recorded(how, code, status, world, spans):
    async with connect(how, refund_in(world, MCPError(code, "no"))) as client:
        with pytest.raises(MCPError):
            await client.call_tool("refund", ARGUMENTS)
    assert statuses(spans) == [status]


async def test_a_real_timeout_leaves_the_write_unknown(spans):
    async def refund(payment_id: str):
        await asyncio.Event().wait()

    async with connect("client", refund) as client:
        with pytest.raises(RequestTimeoutError):
            await client.call_tool("refund", ARGUMENTS, read_timeout_seconds=0.05)
    assert statuses(spans) == ["UNKNOWN"]


@pytest.mark.parametrize("how", ["client", "server"])
async def test_a_misspelt_tool_is_reported(how, world, caplog):
    async with connect(how, refund_in(world), write=["refnud"]) as client:
        await client.list_tools()
    assert "no tool is named 'refnud'; the nearest are: refund" in caplog.text


async def test_the_schema_is_kept(world):
    async with connect("", refund_in(world)) as plain, connect("write", refund_in(world)) as ours:
        assert (await ours.list_tools()).tools == (await plain.list_tools()).tools


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("times", [1, 2])
async def test_a_call_counts_once_with_mcps_spans(how, times, mode, world, spans):
    for _ in range(times):
        await run(connect(how, refund_in(world), mode))
    theirs = {s.context.trace_id for s in spans() if s.name == "tools/call refund"}
    assert {s.context.trace_id for s in spans() if "status" in ours(s)} == theirs
    report = analyze(spans(), write=RULE)
    assert len(world.effects) == times
    assert report.counts.writes == times
    assert report.safety == ("safe" if times == 1 else "unsafe")


SERVER = """
import sys
from mcp.server import MCPServer
from agentidem_otel import configure
from agentidem_otel.integrations.mcp import ServerHook

configure(file=sys.argv[1])
server = MCPServer("payments", middleware=[ServerHook(write=["refund:payment_id"])])

@server.tool()
def refund(payment_id: str) -> str:
    return "done"

server.run()
"""
CLIENT = """
import asyncio, sys
from mcp import Client, StdioServerParameters
from agentidem_otel import configure
from agentidem_otel.integrations.mcp import ClientHook

async def main(file, times, *server):
    configure(file=file)
    process = StdioServerParameters(command=sys.executable, args=["-c", *server])
    async with Client(process, middleware=[ClientHook(write=["refund:payment_id"])]) as client:
        for _ in range(int(times)):
            await client.call_tool("refund", {"payment_id": "pay_1"})

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize(("times", "safety"), [(1, "safe"), (2, "unsafe")])
def test_hooks_in_two_processes_count_a_call_once(times, safety, tmp_path):
    client, server = tmp_path / "client.jsonl", tmp_path / "server.jsonl"
    done = python("-c", CLIENT, client, times, SERVER, server)
    assert done.returncode == 0, done.stderr
    assert "mcp.client" in client.read_text()
    assert "mcp.server" in server.read_text()
    report = analyze([client, server], write=RULE)
    assert (report.counts.writes, report.safety) == (times, safety)


async def test_the_context_is_no_part_of_a_default_identity(spans):
    @write
    def refund(payment_id: str, context: Context):
        return "done"

    for payment in ["pay_1", "pay_1", "pay_2"]:
        await run(connect("", refund), {"payment_id": payment})
    first, again, other = (each["identity_hash"] for each in writes(spans))
    assert first == again != other


@pytest.mark.parametrize("how", ["client", "server"])
async def test_a_request_for_input_is_unknown_and_no_error(how, world, spans):
    def refund(payment_id: str, context: Context) -> str | InputRequiredResult:
        made = world.make(payment_id)
        return made if context.request_state else InputRequiredResult(request_state="asked")

    await run(connect(how, refund))
    assert (world.effects, statuses(spans)) == (["pay_1"] * 2, ["UNKNOWN", "SUCCESS"])
    assert StatusCode.ERROR not in [span.status.status_code for span in spans()]
    assert analyze(spans(), write=RULE).safety == "inconclusive"


def test_the_example_runs():
    assert_example_runs("mcp_agent")


@pytest.mark.parametrize(("target", "code"), [("broken", 1), ("fixed", 0)])
def test_the_example_is_a_target(target, code):
    assert_example_is_a_target("mcp_agent", target, code)
