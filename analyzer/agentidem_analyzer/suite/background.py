"""The threads and executor jobs that an agent starts: given its context, and waited for."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import Any

from agentidem_otel.internal.errors import SimulatedCrash

Work = threading.Thread | Future[Any]

# These idle between jobs, so their being alive says nothing.
_POOL_THREADS = ("Otel", "AnyIO worker", "asyncio-waitpid", "waitpid")

started_work: ContextVar[list[Work] | None] = ContextVar("agentidem_work", default=None)

_lock = threading.Lock()
_users = 0
_originals: tuple[Any, Any]


@contextmanager
def context_carried() -> Iterator[None]:
    """Python gives a new thread an empty context. While a suite runs, pass it on instead."""
    global _users, _originals
    thread: Any = threading.Thread
    executor: Any = ThreadPoolExecutor
    with _lock:
        if not _users:
            _originals = (thread.start, executor.submit)
            thread.start, executor.submit = _start, _submit
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                thread.start, executor.submit = _originals


def _start(thread: threading.Thread) -> None:
    work = started_work.get()
    if work is not None and not thread.name.startswith(_POOL_THREADS):
        context, run = copy_context(), thread.run

        def run_in_context() -> None:
            with suppress(SimulatedCrash):
                context.run(run)

        thread.run = run_in_context  # type: ignore[method-assign]
        work.append(thread)
    _originals[0](thread)


def _submit(
    executor: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    work = started_work.get()
    if work is None:
        return _originals[1](executor, function, *args, **kwargs)
    context = copy_context()
    token = started_work.set(None)  # the pool's own threads are not the agent's
    try:
        future = _originals[1](executor, context.run, function, *args, **kwargs)
    finally:
        started_work.reset(token)
    work.append(future)
    return future
