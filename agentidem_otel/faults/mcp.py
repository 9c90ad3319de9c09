"""A fault at an MCP tool, which reaches the caller as the MCP client's own timeout.

A server can send only a result or a protocol error. So an injected error stays in this process,
the server sends a token for it as a protocol error, and the client raises the error in its place.
"""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import wrapt

from .. import attributes as attr
from .._context import log
from .._ledger import new_id
from .._operation import Operation
from .._outcome import NEVER_RAN

_TOKEN = "agentidem.fault"
_in_transit: dict[str, BaseException] = {}
_running_tool: ContextVar[Callable[..., Any] | None] = ContextVar("agentidem_tool", default=None)


@cache
def prepare() -> None:
    """Call before a run: once a fault fires, its call is already under way."""
    for module, method, wrapper in (
        ("mcp.shared.direct_dispatcher", "DirectDispatcher.send_raw_request", _call),
        ("mcp.shared.jsonrpc_dispatcher", "JSONRPCDispatcher.send_raw_request", _call),
        ("mcp.server.mcpserver.tools.base", "Tool.run", _run_tool),
    ):
        wrapt.register_post_import_hook(_wrapping(method, wrapper), module)


def _wrapping(method: str, wrapper: Callable[..., Any]) -> Callable[[Any], None]:
    def wrap(module: Any) -> None:
        try:
            if hasattr(sys.modules["mcp.shared.exceptions"], "RequestTimeoutError"):
                wrapt.wrap_function_wrapper(module, method, wrapper)
        except Exception as error:
            log.warning("a fault in an MCP server may not reach its client: %r", error)

    return wrap


def is_a_tools_function(operation: Operation) -> bool:
    """Whether the server itself called it, as it does a `@write` under the tool decorator."""
    code = (
        getattr(inspect.unwrap(tool), "__code__", None) if (tool := _running_tool.get()) else None
    )
    place = (operation.attributes.get(attr.CODE_FILE), operation.attributes.get(attr.CODE_LINE))
    return code is not None and place == (code.co_filename, code.co_firstlineno)


def timeout_of(operation: Operation) -> BaseException | None:
    """What the client raises when its read timeout passes; None if this is no MCP call."""
    is_hooked = str(operation.attributes.get(attr.HOOK)).startswith("mcp.")
    if not is_hooked and not is_a_tools_function(operation):
        return None
    mcp: Any = sys.modules["mcp"]
    error: BaseException = mcp.RequestTimeoutError(
        code=mcp.types.REQUEST_TIMEOUT, message="Request 'tools/call' timed out"
    )
    return error


def for_the_client(error: BaseException) -> BaseException:
    """What a server must raise for its client to raise `error`."""
    mcp: Any = sys.modules["mcp"]
    _in_transit[token := new_id()] = error
    carrier: BaseException = mcp.MCPError(mcp.types.REQUEST_TIMEOUT, str(error), {_TOKEN: token})
    return carrier


def forget() -> None:
    """Drop the errors that no client was left to take."""
    _in_transit.clear()


async def _run_tool(run: Any, tool: Any, args: Any, kwargs: Any) -> Any:
    token = _running_tool.set(tool.fn)
    try:
        return await run(*args, **kwargs)
    except sys.modules["mcp"].MCPError as error:
        if hasattr(error, NEVER_RAN):  # it was injected
            raise for_the_client(error) from None
        raise
    finally:
        _running_tool.reset(token)


async def _call(send: Any, _dispatcher: Any, args: Any, kwargs: Any) -> Any:
    try:
        return await send(*args, **kwargs)
    except sys.modules["mcp"].MCPError as error:
        token = error.data.get(_TOKEN) if isinstance(error.data, dict) else None
        if (injected := _in_transit.pop(str(token), None)) is None:
            raise
    raise injected
