"""Strands Agents: `instrument(agent, write=["refund:payment_id"])`."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import TypeVar, Unpack

from strands import Agent
from strands.middleware import ExecuteToolContext, ExecuteToolStage, ToolResultEvent, TypedEvent
from strands.types._events import ToolInterruptEvent

from ._hook import Hook, HookOptions, Reply

AgentT = TypeVar("AgentT", bound=Agent)
Events = AsyncGenerator[TypedEvent, None]
Next = Callable[[ExecuteToolContext], Events]


def instrument(agent: AgentT, **options: Unpack[HookOptions]) -> AgentT:
    """Run the agent's tools as operations, and return the same agent.

    Call it after adding your own middleware, so that the hook is the nearest to the tool.
    """
    _add_hook(Hook("strands", **options), agent)
    return agent


def _add_hook(hook: Hook, agent: Agent) -> None:
    hook.check_names(agent.tool_names)
    agent.add_middleware(ExecuteToolStage, partial(_middleware, hook))


def _middleware(hook: Hook, context: ExecuteToolContext, next_fn: Next) -> Events:
    if context.tool_use["name"] in hook.rules:
        return _streamed(hook, context, next_fn)
    return next_fn(context)


async def _streamed(hook: Hook, context: ExecuteToolContext, next_fn: Next) -> Events:
    """The call runs as a task, so that its progress events pass on while its span is open."""
    progress: asyncio.Queue[TypedEvent | None] = asyncio.Queue()
    task = asyncio.create_task(_call(hook, context, next_fn, progress.put_nowait))
    task.add_done_callback(lambda _: progress.put_nowait(None))
    try:
        while (event := await progress.get()) is not None:
            yield event
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    if (last := task.result()) is not None:
        yield last


async def _call(
    hook: Hook, context: ExecuteToolContext, next_fn: Next, emit: Callable[[TypedEvent], None]
) -> TypedEvent | None:
    """Give the event that ends the call. It is held back, since a fault may replace it."""
    use, real_errors = context.tool_use, []

    async def run_tool() -> TypedEvent | None:
        last: TypedEvent | None = None
        try:
            async with aclosing(next_fn(context)) as events:
                async for event in events:
                    if isinstance(event, ToolResultEvent | ToolInterruptEvent):
                        last = event
                    else:
                        emit(event)
        except Exception as error:
            real_errors.append(error)
            raise
        return last

    try:
        return await hook.run_async(use["name"], use["input"], run_tool, _reply)
    except Exception as error:
        if error in real_errors:
            raise
        text = f"Error: {type(error).__name__} - {error}"  # as `@tool` words it
        return ToolResultEvent(
            {"toolUseId": use["toolUseId"], "status": "error", "content": [{"text": text}]},
            exception=error,
        )


def _reply(event: TypedEvent | None) -> Reply:
    if not isinstance(event, ToolResultEvent):
        return Reply(error=event is None, paused=event is not None)
    result = event.tool_result
    return Reply(result["content"], error=event.exception or result["status"] != "success")
