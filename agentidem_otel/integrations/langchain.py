"""The hook for LangChain's `create_agent` and LangGraph's `ToolNode`."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Unpack

from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import ToolMessage
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command
from pydantic import BaseModel, ValidationError

from ._hook import Hook, HookOptions, Reply

Result = ToolMessage | Command[Any]


class IdempotencyHook(AgentMiddleware[Any, Any]):
    """Runs each tool that a rule names as a read or a write.

    List it last in `create_agent(middleware=...)`, so that it sees each try of a retry
    middleware. A `ToolNode` takes its two methods, as `wrap_tool_call=` and `awrap_tool_call=`.
    """

    def __init__(self, **options: Unpack[HookOptions]) -> None:
        super().__init__()
        self._hook = Hook("langchain", **options)

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Result]
    ) -> Result:
        name, arguments = self._call_in(request)
        reply: Callable[[Result], Reply] = partial(_reply, request)
        return self._hook.run(name, arguments, lambda: handler(request), reply)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Result]]
    ) -> Result:
        name, arguments = self._call_in(request)
        reply: Callable[[Result], Reply] = partial(_reply, request)
        return await self._hook.run_async(name, arguments, lambda: handler(request), reply)

    def _call_in(self, request: ToolCallRequest) -> tuple[str, dict[str, Any]]:
        if tools := getattr(request.runtime, "tools", None):  # older runtimes do not list them
            self._hook.check_names(tool.name for tool in tools)
        return request.tool_call["name"], request.tool_call["args"]


def _reply(request: ToolCallRequest, result: object) -> Reply:
    message = _message_in(result, request.tool_call["id"])
    if message is None:
        return Reply()
    failed = message.status == "error"
    return Reply(message.content, error=failed, never_ran=failed and _refused(request, message))


def _message_in(result: object, call_id: str | None) -> ToolMessage | None:
    """A tool that updates the graph's state puts its answer inside a `Command`."""
    if isinstance(result, ToolMessage):
        return result if result.tool_call_id == call_id else None
    if isinstance(result, Command):
        return _message_in(result.update, call_id)
    if isinstance(result, dict):
        result = list(result.values())
    if not isinstance(result, list):
        return None
    found = (_message_in(each, call_id) for each in result)
    return next(filter(None, found), None)


def _refused(request: ToolCallRequest, message: ToolMessage) -> bool:
    """Whether the tool node turned the call away before it reached the tool."""
    if request.tool is None:
        return "is not a valid tool" in str(message.content)
    if not str(message.content).startswith("Error invoking tool"):
        return False
    # A ValidationError from the tool's body, perhaps after its effect, gets the same words.
    schema = request.tool.tool_call_schema
    try:
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema.model_validate(request.tool_call["args"])
    except ValidationError:
        return True
    return False
