"""Waiting, written once for callers that block and callers that await."""

from __future__ import annotations

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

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
        library = async_library()
        if library is None:  # there is no known way to give other tasks their turn
            self.run()
            return
        while not self._condition():
            await sys.modules[library].sleep(POLL_INTERVAL)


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
    # The `with invocation(...)` block that waits for it.
    block: object


class OwnedWork:
    """The work that was given to `Invocation.own`, from any thread. Finished work is let go."""

    def __init__(self) -> None:
        self._jobs: dict[int, _Job] = {}
        self._numbers = itertools.count()
        self._sweep_at = 0

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def add(self, work: Any, *, timeout: float, block: object) -> None:
        if not _can_be_owned(work):
            raise TypeError(
                f"own() takes a future, a task, a thread or an event, not {type(work).__name__}"
            )
        # Sweeping only when the count has doubled keeps the cost of each call constant.
        if len(self._jobs) >= self._sweep_at:
            self._sweep_at = 2 * len(self._unfinished())
        self._jobs[next(self._numbers)] = _Job(work=work, timeout=timeout, block=block)

    def count_unfinished(self) -> int:
        return len(self._unfinished())

    def _unfinished(self) -> list[_Job]:
        """The jobs that are not done. The others are forgotten, unless they are yet to start."""
        unfinished = []
        for number, job in self._jobs.copy().items():
            if not is_done(job.work):
                unfinished.append(job)
            elif not isinstance(job.work, threading.Thread) or _has_ended(job.work):
                self._jobs.pop(number, None)
        return unfinished

    def waiting(self, block: object, *, caller_blocks: bool) -> WaitUntil:
        """Until each of this block's jobs is done or out of time.

        A caller that blocks does not wait for work of its own event loop, which cannot run.
        """
        began = time.monotonic()

        def is_over(job: _Job) -> bool:
            if job.block is not block or time.monotonic() - began >= job.timeout:
                return True
            return caller_blocks and _needs_this_thread(job.work)

        return WaitUntil(lambda: all(map(is_over, self._unfinished())))


def _can_be_owned(work: object) -> bool:
    if isinstance(work, threading.Thread) or _is_anyio_handle(work):
        return True
    return callable(getattr(work, "done", None)) or callable(getattr(work, "is_set", None))


def is_done(work: Any) -> bool:
    if isinstance(work, threading.Thread):
        return not work.is_alive()
    if callable(getattr(work, "done", None)):
        return bool(work.done())
    if _is_anyio_handle(work):
        try:
            return work.status.name not in ("PENDING", "CANCELLING")
        except RuntimeError:  # outside its event loop, anyio cannot say how a task has ended
            return True
    return bool(work.is_set())


def _has_ended(thread: threading.Thread) -> bool:
    """A thread that has not been started is not alive either, and it has no `ident` yet."""
    return thread.ident is not None and not thread.is_alive()


def _is_anyio_handle(work: object) -> bool:
    """Whether it is anyio's `TaskHandle` or `Future`, which have a `status` and no `done`."""
    return _library_of(work) == "anyio" and hasattr(type(work), "status")


def _library_of(work: object) -> str:
    return type(work).__module__.partition(".")[0]


def _needs_this_thread(work: Any) -> bool:
    if hasattr(work, "get_loop"):
        return work.get_loop() is running_loop()
    # These do not say which event loop is theirs, so it is taken to be the one that is running.
    return _library_of(work) in ("anyio", "asyncio", "trio") and async_library() is not None


def async_library() -> Literal["asyncio", "trio"] | None:
    """The library that runs the calling code, also beneath anyio. It imports neither."""
    loop = running_loop()
    if not _is_in_trio_task():
        return None if loop is None else "asyncio"
    # One may have been started inside the other. The inner one has set the generator hooks.
    hooks_owner = getattr(sys.get_asyncgen_hooks().firstiter, "__self__", None)
    return "asyncio" if loop is not None and hooks_owner is loop else "trio"


def _is_in_trio_task() -> bool:
    if "trio" not in sys.modules:
        return False
    try:
        sys.modules["trio"].lowlevel.current_task()
    except (AttributeError, RuntimeError):  # half imported, or not running
        return False
    return True


def running_loop() -> AbstractEventLoop | None:
    """This thread's asyncio event loop. It spares a program that has none the import of asyncio."""
    find = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return find() if find else None


def loop_of_this_task() -> AbstractEventLoop | None:
    """None unless the calling code is in an asyncio task, and may await that loop's futures."""
    loop = running_loop()
    if loop is None or sys.modules["asyncio"].current_task(loop) is None:
        return None
    return loop if async_library() == "asyncio" else None
