"""The hook for Pydantic AI."""

from dataclasses import dataclass
from traceback import walk_tb
from typing import Any, Unpack

from pydantic_ai import ApprovalRequired, ModelRetry, RunContext, ToolReturn
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.toolsets import (
    AbstractToolset,
    ApprovalRequiredToolset,
    ToolsetTool,
    WrapperToolset,
)

from ._hook import Hook, HookOptions, Reply


class IdempotencyHook(AbstractCapability[Any]):
    """Runs each tool that a rule names as a read or a write. List it last in `capabilities=`."""

    def __init__(self, **options: Unpack[HookOptions]) -> None:
        self._hook = Hook("pydantic_ai", **options)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        # Not `wrap_tool_execute`: an error raised there would bypass `on_tool_execute_error`.
        return _HookedToolset(toolset, self._hook)


@dataclass(frozen=True)
class _Raised:
    """An exception returned as a value, so that `reply` and not its class decides the status."""

    error: Exception
    reply: Reply


@dataclass
class _HookedToolset(WrapperToolset[Any]):
    hook: Hook

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        self.hook.check_names(tools)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        async def call() -> Any:
            try:
                return await self.wrapped.call_tool(name, tool_args, ctx, tool)
            except ApprovalRequired as pause:
                return _Raised(pause, Reply(paused=True, never_ran=_paused_before_the_tool(pause)))
            except (ModelRetry, ToolFailed) as error:
                # Judge the exception that caused it. With none, as for an MCP error result, the
                # effect may have happened.
                return _Raised(error, Reply(error=error.__cause__ or error.__context__ or True))

        result = await self.hook.run_async(name, tool_args, call, _reply)
        if isinstance(result, _Raised):
            raise result.error
        return result


def _reply(result: object) -> Reply:
    if isinstance(result, _Raised):
        return result.reply
    return Reply(result.return_value if isinstance(result, ToolReturn) else result)


def _paused_before_the_tool(pause: ApprovalRequired) -> bool:
    """`toolset.approval_required()` raises before the tool runs; a tool may have acted first."""
    *_, (frame, _line) = walk_tb(pause.__traceback__)
    return frame.f_code is ApprovalRequiredToolset.call_tool.__code__
