"""The OpenAI Agents SDK: `instrument(agent, write=["refund:payment_id"])`."""

from collections.abc import Awaitable, Callable
from copy import copy
from functools import wraps
from typing import Any, TypeVar, Unpack

from agents import Agent, FunctionTool
from agents.tool import (
    ToolOriginType,
    _FailureHandlingFunctionToolInvoker,
    get_function_tool_origin,
)
from agents.tool_context import ToolContext

from ._hook import Hook, HookOptions

AgentT = TypeVar("AgentT", bound=Agent[Any])
Invoke = Callable[[ToolContext[Any], str], Awaitable[Any]]

_IS_HOOKED = "_agentidem_hooked"


def instrument(agent: AgentT, **options: Unpack[HookOptions]) -> AgentT:
    """Run the agent's function tools as operations, and return the same agent.

    It gets copies of the tools, so other agents that share them are unchanged.
    """
    hook = Hook("openai_agents", **options)
    hook.check_names(tool.name for tool in agent.tools if isinstance(tool, FunctionTool))
    agent.tools = [
        _hooked(hook, tool) if isinstance(tool, FunctionTool) and tool.name in hook.rules else tool
        for tool in agent.tools
    ]
    return agent


def _hooked(hook: Hook, original: FunctionTool) -> FunctionTool:
    if _is_of_mcp(original):
        raise ValueError(
            f"{original.name} is an MCP tool, whose errors the SDK passes on as ordinary text;"
            " use agentidem_otel.integrations.mcp for it"
        )
    tool = copy(original)  # this also gives it an invoker of its own
    _put_around(hook, tool)
    return tool


def _hook_in_place(hook: Hook, tool: FunctionTool) -> None:
    """For each tool as it is made. A copy has its original's hook already."""
    invoker = tool.on_invoke_tool
    has_one = hasattr(getattr(invoker, "_invoke_tool_impl", invoker), _IS_HOOKED)
    if tool.name in hook.rules and not has_one and not _is_of_mcp(tool):
        _put_around(hook, tool)


def _is_of_mcp(tool: FunctionTool) -> bool:
    origin = get_function_tool_origin(tool)
    return origin is not None and origin.type is ToolOriginType.MCP


def _put_around(hook: Hook, tool: FunctionTool) -> None:
    invoker = tool.on_invoke_tool
    if isinstance(invoker, _FailureHandlingFunctionToolInvoker):
        # Outside the SDK's handler an error is only text. Inside it we see the real exception,
        # and an injected one goes through the tool's own `failure_error_function`.
        invoker._invoke_tool_impl = _around(hook, tool.name, invoker._invoke_tool_impl)
    else:
        tool.on_invoke_tool = _around(hook, tool.name, invoker)


def _around(hook: Hook, name: str, invoke: Invoke) -> Invoke:
    @wraps(invoke)  # the SDK reads its annotations and attributes
    async def hooked(context: ToolContext[Any], arguments: str) -> Any:
        return await hook.run_async(name, arguments or {}, lambda: invoke(context, arguments))

    setattr(hooked, _IS_HOOKED, True)
    return hooked
