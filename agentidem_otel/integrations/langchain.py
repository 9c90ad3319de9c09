"""The hook for LangChain's `create_agent` and LangGraph's `ToolNode`."""

from collections.abc import Awaitable, Callable
from typing import Any, Unpack

from langchain.agents.middleware import AgentMiddleware
from langgraph.prebuilt.tool_node import ToolCallRequest

from ._hook import Hook, HookOptions
from ._langgraph import Result, run, run_async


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
        return run(self._hook, request, lambda: handler(request))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Result]]
    ) -> Result:
        return await run_async(self._hook, request, lambda: handler(request))
