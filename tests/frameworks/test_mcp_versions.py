"""What holds with any version of mcp. It runs with mcp 2, and beside Strands with mcp 1."""

import asyncio
import os
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import anyio
import mcp
import pytest
from mcp import ClientSession, StdioServerParameters, stdio_client
from mcp.shared.memory import create_client_server_memory_streams

from agentidem_analyzer import test_agent
from agentidem_otel import write
from agentidem_otel.integrations.mcp import instrument
from frameworks.refunds import ARGUMENTS, refund_in, writes
from support import case, script
from tool_servers.mail_room import MailRoom, found

if hasattr(mcp, "MCPError"):
    from mcp import MCPError
    from mcp.server import MCPServer

    AN_HOUR, TIMED_OUT = 3600, mcp.types.REQUEST_TIMEOUT
else:
    from mcp import McpError as MCPError
    from mcp.server import FastMCP as MCPServer

    AN_HOUR, TIMED_OUT = timedelta(hours=1), 408

LOST = "lost_acknowledgement@send"


@pytest.fixture
def room(tmp_path, monkeypatch):
    return MailRoom(tmp_path, monkeypatch)


@asynccontextmanager
async def started(server):
    parameters = StdioServerParameters(command=server[0], args=server[1:])
    with open(os.devnull, "w") as log:  # noqa: PTH123
        async with stdio_client(parameters, log) as streams, ClientSession(*streams) as session:
            await session.initialize()
            yield session


async def has_sent(server):
    async with started(server) as session:
        with suppress(MCPError):
            return await session.call_tool("send", {"to": "ann"})


@pytest.mark.parametrize("how", ["server", "wrapped"])
def test_an_agent_that_resends_when_its_session_closes(room, how):
    server = getattr(room, how)("unseen")

    async def agent():
        return await has_sent(server) or await has_sent(server)

    report = room.suite(test_agent, agent, cases=[LOST])
    assert found(report) == [("duplicate_write", "send")]


def test_an_agent_that_does_not_resend(room):
    report = room.suite(test_agent, lambda: has_sent(room.server("unseen")), cases=[LOST])
    assert report.safety == "safe"
    assert any("send could not be made to time out" in each for each in report.not_covered)


def test_a_race_leaves_no_doubt_about_a_server_that_deduplicates(room, service):
    async def agent():
        async with started(room.server(service.url)) as session:
            await session.call_tool("send", {"to": "ann", "key": "welcome-ann"})

    report = room.suite(test_agent, agent, cases=["concurrent_delivery@send"])
    assert (report.safety, report.results[0].fired) == ("safe", True)


async def by_read_timeout(session):
    try:
        return await session.call_tool("send", {"to": "ann"}, AN_HOUR)
    except MCPError as error:
        assert error.error.code == TIMED_OUT


async def by_wait_for(session):
    with suppress(TimeoutError):
        return await asyncio.wait_for(session.call_tool("send", {"to": "ann"}), 3600)


async def by_timeout(session):
    with suppress(TimeoutError):
        async with asyncio.timeout(3600):
            return await session.call_tool("send", {"to": "ann"})


@pytest.mark.parametrize(
    ("send", "fault"),
    [
        (by_read_timeout, f"{LOST}+error=timeout"),
        (by_wait_for, f"{LOST}+error=late"),
        (by_timeout, "late_commit@send"),
    ],
)
def test_the_callers_deadline_passes_at_once(room, send, fault):
    async def agent():
        async with started(room.server("unseen")) as session:
            return await send(session) or await send(session)

    report = room.suite(test_agent, agent, cases=[fault])
    assert (report.safety, report.results[0].execution) == ("unsafe", "succeeded")
    assert not any("time out" in each for each in report.not_covered)


@pytest.mark.parametrize("how", ["marked", "hooked"])
def test_a_marked_call_and_its_servers_request_are_one_write(room, how, service):
    async def agent():
        async with started(room.server(service.url)) as session:
            send = by_timeout
            if how == "marked":
                send = write(name="welcome", identity=lambda: "ann")(send)
            else:
                instrument(session, write=["send:to"])
            await send(session)

    report = room.suite(test_agent, agent, scenarios=["duplicate_delivery"])
    assert found(report) == [("duplicate_write", "welcome" if how == "marked" else "send")]


@asynccontextmanager
async def connected(how, refund):
    server = MCPServer("payments", log_level="CRITICAL")
    server.tool()(write(identity=lambda charge: charge)(refund) if how == "write" else refund)
    if how == "server":
        instrument(server, write=["refund:charge"])
    inner = getattr(server, "_mcp_server", None) or server._lowlevel_server
    async with (
        create_client_server_memory_streams() as (ours, theirs),
        anyio.create_task_group() as tasks,
        ClientSession(*ours) as session,
    ):
        tasks.start_soon(inner.run, *theirs, inner.create_initialization_options())
        if how == "client":
            instrument(session, write=["refund:charge"])
        await session.initialize()
        yield session
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("how", ["client", "server", "write"])
def test_a_fault_at_a_hook_is_the_clients_timeout(how):
    refunds, made = [], []

    async def refund(charge: str) -> str:
        refunds.append(charge)
        return "done"

    async def agent():
        refunds.clear()
        async with connected(how, refund) as session:
            try:
                await session.call_tool("refund", {"charge": "ch_1"})
            except MCPError as error:
                assert error.error.code == TIMED_OUT
                await session.call_tool("refund", {"charge": "ch_1"})
        made.append(len(refunds))

    report = test_agent(agent, scenarios=["lost_acknowledgement", "before_operation_failure"])
    assert case(report, "lost_acknowledgement", "refund").safety == "unsafe"
    assert case(report, "before_operation_failure", "refund").safety == "safe"
    assert made[:2] == [1, 2]


def test_an_earlier_suite_of_a_command_changes_nothing():
    """It puts the hooks on the client in the other order."""
    script(
        """
        import sys
        sys.path.insert(0, "tests")
        from agentidem_analyzer import test_agent
        from agentidem_otel.faults.mcp import prepare
        from frameworks.test_mcp_versions import connected

        async def refund(charge: str) -> str:
            return "done"

        async def agent():
            async with connected("client", refund) as session:
                await session.call_tool("refund", {"charge": "ch_1"})

        prepare()
        assert test_agent(agent, dry_run=True).baseline.safe
        """
    )


def test_instrument_refuses_anything_else():
    with pytest.raises(TypeError, match="a ClientSession or an MCP server"):
        instrument(object(), write=["refund"])


async def test_the_instrumentor_hooks_every_session_and_server(world, with_no_edit, spans):
    server = MCPServer("payments")
    server.tool()(refund_in(world))
    inner = getattr(server, "_lowlevel_server", None) or server._mcp_server
    async with create_client_server_memory_streams() as (near, far):
        serving = asyncio.create_task(inner.run(*far, inner.create_initialization_options()))
        async with ClientSession(*near) as session:
            await session.initialize()
            for _ in range(2):
                await session.call_tool("refund", ARGUMENTS)
        serving.cancel()
        await asyncio.wait([serving])
    hooked = {"mcp.client", "mcp.server"} if hasattr(mcp, "MCPError") else {"mcp.client"}
    assert {each["hook"] for each in writes(spans)} == hooked
    with_no_edit(world)
