"""Slow work, done in a thread of ours so that the app's event loop goes on."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from ..contract.in_steps import giving_way
from ..contract.logs import log
from .waiting import WaitUntil, async_library, loop_of_this_task

T = TypeVar("T")

# How many forks have led to this process.
_forks = 0


class Pending:
    """Something that any thread may finish, and that tasks of any event loop may wait for."""

    def __init__(self) -> None:
        self.is_done = False
        self._forks = _forks
        # Each task's event, beside the function by which another thread reaches that task's loop.
        self._waiters: list[tuple[Callable[..., object], Any]] = []

    async def wait(self) -> None:
        if self.is_done or self._forks != _forks:  # nothing in a forked child would finish it
            return
        if loop := loop_of_this_task():
            call_soon, event = loop.call_soon_threadsafe, sys.modules["asyncio"].Event()
        elif async_library() == "trio":
            trio = sys.modules["trio"]
            call_soon, event = trio.lowlevel.current_trio_token().run_sync_soon, trio.Event()
        else:  # there is no known way to give other tasks their turn
            WaitUntil(lambda: self.is_done).run()
            return
        self._waiters.append((call_soon, event))
        if not self.is_done:
            await event.wait()


def finish_all(finished: Iterable[Pending]) -> None:
    """With one call to each loop, since each call is a system call."""
    by_loop: dict[Callable[..., object], list[Any]] = {}
    for each in finished:
        each.is_done = True
        for call_soon, event in each._waiters:
            by_loop.setdefault(call_soon, []).append(event)
    for call_soon, events in by_loop.items():
        with suppress(RuntimeError):  # its loop has closed
            call_soon(_set_all, events)


def _set_all(events: list[Any]) -> None:
    for event in events:
        event.set()


# Set while an async caller starts a write's span, or seals an invocation. A span processor cannot
# return anything, so the journal leaves here what the caller must wait for before it goes on.
unsaved: ContextVar[list[Pending] | None] = ContextVar("agentidem_unsaved", default=None)


class Worker:
    """A thread that starts on first use, and does its work in order. An exit waits for it.

    It takes no lock, as a pool would, since a finalizer or a signal handler may give it work.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._reset()
        _workers.add(self)

    def _reset(self) -> None:
        self._queue: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._unstarted = [threading.Thread(target=self._serve, name=self._name, daemon=True)]

    def submit(self, work: Callable[[], object]) -> None:
        try:
            with suppress(IndexError):
                self._unstarted.pop().start()
                atexit.register(self.catch_up)  # now, so that it runs before the provider's
        except RuntimeError:  # the process is exiting, or may have no more threads
            self._reset()
            work()
        else:
            self._queue.put(work)

    def _serve(self) -> None:
        while True:
            try:
                self._queue.get()()
            except BaseException:  # tasks wait for the work that is still to come
                log.exception("could not record a span")

    def catch_up(self) -> None:
        """Block until all that was submitted is done."""
        if not self._unstarted and threading.current_thread().name != self._name:
            self._queue.put((done := threading.Event()).set)
            done.wait()


class Job(Pending, Generic[T]):
    """Work on large data. It starts at once, in a copy of the caller's context."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__()
        self._error: BaseException | None = None
        _for_large_data.submit(partial(copy_context().run, self._run, work))

    def _run(self, work: Callable[[], T]) -> None:
        try:
            with giving_way():
                self._value = work()
        except BaseException as error:
            self._error = error
        finish_all([self])

    def result(self) -> T:
        """Once it is done."""
        if self._error is not None:
            raise self._error
        return self._value


async def aside(work: Callable[[], T]) -> T:
    await (job := Job(work)).wait()
    return job.result()


def finish_jobs() -> None:
    _for_large_data.catch_up()


def _catch_up() -> None:
    finish_jobs()  # first, since a job may end a span
    for worker in list(_workers):
        worker.catch_up()


def _leave_parent() -> None:
    """The threads do not exist in a forked child, and their work is the parent's."""
    global _forks
    _forks += 1
    for worker in _workers:
        worker._reset()


_workers: WeakSet[Worker] = WeakSet()
_for_large_data = Worker("agentidem-large-data")

# A child of multiprocessing runs only these exit handlers, on which concurrent.futures relies too.
with suppress(KeyError, RuntimeError):
    vars(threading)["_register_atexit"](_catch_up)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_parent)
