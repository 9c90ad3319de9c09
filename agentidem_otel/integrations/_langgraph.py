"""A `ToolNode`'s call of a tool, as an operation. An app may have LangGraph without LangChain."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command
from pydantic import BaseModel, ValidationError

from ._hook import Hook, Reply

Result = ToolMessage | Command[Any]


def run(hook: Hook, request: ToolCallRequest, call: Callable[[], Result]) -> Result:
    name, arguments = _call_in(hook, request)
    reply: Callable[[Result], Reply] = partial(_reply, request)
    return hook.run(name, arguments, call, reply)


async def run_async(
    hook: Hook, request: ToolCallRequest, call: Callable[[], Awaitable[Result]]
) -> Result:
    name, arguments = _call_in(hook, request)
    reply: Callable[[Result], Reply] = partial(_reply, request)
    return await hook.run_async(name, arguments, call, reply)


def _call_in(hook: Hook, request: ToolCallRequest) -> tuple[str, dict[str, Any]]:
    if tools := getattr(request.runtime, "tools", None):  # older runtimes do not list them
        hook.check_names(tool.name for tool in tools)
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
