"""An MCP server reports a tool's error, and the client refunds again. A key fixes it.

python -m examples.frameworks.mcp_agent
agentidem-otel test examples.frameworks.mcp_agent:broken
"""

from typing import Any

from mcp import Client
from mcp.server import MCPServer

from agentidem_analyzer import test_agent
from agentidem_otel import write

server = MCPServer("payments", log_level="CRITICAL")  # it would log each injected fault

refunds: list[str] = []
keys: set[str] = set()


def reset() -> None:
    refunds.clear()
    keys.clear()


@server.tool()
@write(identity=lambda payment_id: payment_id, idempotency_key=lambda key: key)
async def refund(payment_id: str, key: str | None = None) -> str:
    """Refund a payment, once for each key."""
    if key not in keys:
        refunds.append(payment_id)
    if key is not None:
        keys.add(key)
    return "refunded"


async def run(arguments: dict[str, Any]) -> None:
    async with Client(server) as client:  # in this process, where faults can reach it
        result = await client.call_tool("refund", arguments)
        if result.is_error:
            await client.call_tool("refund", arguments)


async def broken() -> None:
    await run({"payment_id": "pay_1"})


async def fixed() -> None:
    await run({"payment_id": "pay_1", "key": "refund-pay_1"})


if __name__ == "__main__":
    for target in (broken, fixed):
        print(f"{target.__name__}: {test_agent(target, reset=reset).safety}")
