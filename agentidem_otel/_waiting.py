"""Waiting, written once for callers that block and callers that await."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

POLL_INTERVAL = 0.002


class Wait(Protocol):
    """Something to see through: with `run` in a plain function, `run_async` in a coroutine."""

    def run(self) -> None: ...

    async def run_async(self) -> None: ...


class WaitUntil:
    """Polls, since the condition may turn true in any thread or event loop."""

    def __init__(self, condition: Callable[[], bool]) -> None:
        self._condition = condition

    def run(self) -> None:
        while not self._condition():
            time.sleep(POLL_INTERVAL)

    async def run_async(self) -> None:
        import asyncio

        while not self._condition():
            await asyncio.sleep(POLL_INTERVAL)


def drain(queue: list[Wait]) -> Iterator[Wait]:
    """Take the items in order. If several threads drain one queue, each item goes to one."""
    while True:
        try:
            item = queue.pop(0)
        except IndexError:
            return
        yield item


class _Job(NamedTuple):
    work: Any
    timeout: float


class OwnedWork:
    """The futures, tasks and threads that were given to `Invocation.own`."""

    def __init__(self) -> None:
        self._jobs: list[_Job] = []

    def add(self, work: Any, timeout: float) -> None:
        if not isinstance(work, threading.Thread) and not callable(getattr(work, "done", None)):
            raise TypeError(f"own() takes a future, a task or a thread, not {type(work).__name__}")
        self._jobs.append(_Job(work, timeout))

    def waiting(self, *, blocks: bool) -> WaitUntil:
        """Until each is done or out of time.

        A caller that blocks does not wait for tasks of its own event loop, which cannot run.
        """
        began = time.monotonic()
        blocked_loop = running_loop() if blocks else None

        def is_over(job: _Job) -> bool:
            if is_done(job.work) or time.monotonic() - began >= job.timeout:
                return True
            return blocked_loop is not None and _loop_of(job.work) is blocked_loop

        return WaitUntil(lambda: all(map(is_over, self._jobs)))


def is_done(work: Any) -> bool:
    return not work.is_alive() if isinstance(work, threading.Thread) else bool(work.done())


def running_loop() -> AbstractEventLoop | None:
    """This thread's event loop. It spares a program that has none the import of asyncio."""
    if "asyncio" not in sys.modules:
        return None
    import asyncio

    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _loop_of(work: Any) -> object:
    return work.get_loop() if hasattr(work, "get_loop") else None
