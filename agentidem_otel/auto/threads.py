"""Taking a delivery into the threads that it starts, as asyncio takes it into tasks."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from typing import Any

from opentelemetry import context, trace

from ..recording.context import current_invocation, nesting
from ..taps.patching import Method
from .delivery import OpenEnded


def around_start(original: Method) -> Method:
    def start(thread: Thread, *args: Any, **kwargs: Any) -> Any:
        if isinstance(current_invocation.get(), OpenEnded) and thread.ident is None:
            carried = _carried(thread.run)

            def run() -> None:
                vars(thread).pop("run", None)  # or the thread would keep itself in memory
                carried()

            vars(thread)["run"] = run
        return original(thread, *args, **kwargs)

    return start


def around_submit(original: Method) -> Method:
    def submit(pool: ThreadPoolExecutor, job: Method, /, *args: Any, **kwargs: Any) -> Any:
        # A pool of interpreters is a subclass, and must be able to pickle its jobs.
        is_of_threads = type(pool).__module__ != "concurrent.futures.interpreter"
        if not isinstance(current_invocation.get(), OpenEnded) or not is_of_threads:
            return original(pool, job, *args, **kwargs)
        job = _carried(job)
        token = current_invocation.set(None)  # a thread that the pool starts now serves everyone
        try:
            return original(pool, job, *args, **kwargs)
        finally:
            current_invocation.reset(token)

    return submit


def _carried(job: Callable[..., Any]) -> Callable[..., Any]:
    invocation, blocks, span = current_invocation.get(), nesting.get(), trace.get_current_span()

    def run(*args: Any, **kwargs: Any) -> Any:
        tokens = current_invocation.set(invocation), nesting.set(blocks)
        span_token = context.attach(trace.set_span_in_context(span))
        try:
            return job(*args, **kwargs)
        finally:
            context.detach(span_token)
            nesting.reset(tokens[1])
            current_invocation.reset(tokens[0])

    return run
