"""Running a body as an operation. The two functions differ only in their `await`s."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CoroutineType
from typing import Any

from . import attributes as attr
from ._arguments import Arguments
from ._attempt import Attempt
from ._context import app_tracer, is_probing, locate
from ._operation import Operation
from ._steps import Step, due, postponed
from .internal.errors import SimulatedCrash, WriteInProbeError


def _begin(operation: Operation, bound: Arguments) -> Attempt | None:
    run, invocation = locate()
    if invocation is not None and invocation.dead:
        raise SimulatedCrash
    if is_probing.get() and operation.kind == attr.WRITE:
        raise WriteInProbeError(f"{operation.name} did not run: a probe must not change anything")
    # Even with no SDK, so that a write is not refused in one environment and run in another.
    identity = operation.resolve_identity(bound)
    tracer = run.tracer if run else app_tracer()
    return Attempt(operation, bound, identity, tracer, run, invocation) if tracer else None


def _earlier_writes(operation: Operation) -> Iterable[Step]:
    return due(locate()[1]) if operation.kind == attr.WRITE and not is_probing.get() else ()


@contextmanager
def _held(attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # cancelled while a fault held it back
        attempt.end_unstarted(error)
        raise


def execute(operation: Operation, bound: Arguments, body: Callable[[], Any]) -> Any:
    for earlier in _earlier_writes(operation) if postponed else ():
        earlier.run()
    attempt = _begin(operation, bound)
    if attempt is None:
        return body()
    if attempt.fault and (step := attempt.fault.before(attempt, body)):
        with _held(attempt):
            step.run()
    try:
        with attempt:
            result = body()
    except BaseException as error:
        attempt.raised(error)
        raise
    if isinstance(result, CoroutineType):  # an async function behind a plain wrapper
        return _finish(attempt, lambda: result)
    attempt.returned(result)
    return result


async def execute_async(
    operation: Operation, bound: Arguments, body: Callable[[], Awaitable[Any]]
) -> Any:
    for earlier in _earlier_writes(operation) if postponed else ():
        await earlier.run_async()
    attempt = _begin(operation, bound)
    if attempt is None:
        return await body()
    if attempt.fault and (step := attempt.fault.before(attempt, body)):
        with _held(attempt):
            await step.run_async()
    return await _finish(attempt, body)


async def _finish(attempt: Attempt, body: Callable[[], Awaitable[Any]]) -> Any:
    try:
        with attempt:
            result = await body()
    except BaseException as error:
        attempt.raised(error)
        raise
    attempt.returned(result)
    return result
