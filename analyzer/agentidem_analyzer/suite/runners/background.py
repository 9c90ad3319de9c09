"""The threads and executor jobs that an agent starts: given its context, and waited for."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import Any

from agentidem_otel.internal.errors import SimulatedCrash

Work = threading.Thread | Future[Any]

# Libraries' own threads, by name. They idle between jobs, so their being alive says nothing.
_POOL_THREADS = ("Otel", "AnyIO worker", "asyncio-waitpid", "waitpid")

# Where to list the work that the calling code starts; None outside the agent under test.
started_work: ContextVar[list[Work] | None] = ContextVar("agentidem_work", default=None)

Method = Callable[..., Any]


class _Patch:
    """Replaces a method for as long as anyone is using the patch."""

    def __init__(self, owner: type, name: str, wrap: Callable[[Method], Method]) -> None:
        self._owner = owner
        self._name = name
        self._wrap = wrap
        self._lock = threading.Lock()
        self._users = 0

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._original = getattr(self._owner, self._name)
                self._replacement = self._wrap(self._original)
                setattr(self._owner, self._name, self._replacement)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                # If someone has since patched over ours, restoring the original would undo
                # theirs. Ours then stays beneath it, and does nothing outside a run.
                if not self._users and getattr(self._owner, self._name) is self._replacement:
                    setattr(self._owner, self._name, self._original)


@contextmanager
def _not_the_agents() -> Iterator[None]:
    """Work that is started in this block, such as a pool's own threads, is not listed."""
    token = started_work.set(None)
    try:
        yield
    finally:
        started_work.reset(token)


def _start_with_context(original: Method) -> Method:
    @wraps(original)
    def start(thread: threading.Thread) -> None:
        work = started_work.get()
        if work is None or thread.name.startswith(_POOL_THREADS):
            original(thread)
            return
        context, run = copy_context(), thread.run

        def run_in_context() -> None:
            with suppress(SimulatedCrash):
                context.run(run)

        thread.run = run_in_context  # type: ignore[method-assign]
        work.append(thread)
        with _not_the_agents():
            original(thread)

    return start


def _submit_with_context(original: Method) -> Method:
    @wraps(original)
    def submit(executor: ThreadPoolExecutor, function: Method, /, *args: Any, **kwargs: Any) -> Any:
        work = started_work.get()
        if work is None:
            return original(executor, function, *args, **kwargs)
        context = copy_context()
        with _not_the_agents():
            future = original(executor, context.run, function, *args, **kwargs)
        work.append(future)
        return future

    return submit


_THREAD_START = _Patch(threading.Thread, "start", _start_with_context)
_EXECUTOR_SUBMIT = _Patch(ThreadPoolExecutor, "submit", _submit_with_context)


@contextmanager
def context_carried() -> Iterator[None]:
    """Python gives a new thread an empty context. While a suite runs, pass it on instead."""
    with _THREAD_START.applied(), _EXECUTOR_SUBMIT.applied():
        yield
