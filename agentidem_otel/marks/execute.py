"""Running a body as an operation. The two functions differ only in their `await`s."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .. import attributes as attr
from ..contract.arguments import Arguments
from ..contract.errors import SimulatedCrash, WriteInProbeError
from ..recording.attempt import Attempt
from ..recording.context import OpenInvocation, app_tracer, is_probing, locate
from ..recording.operation import Operation
from ..recording.waiting import Wait, drain
from .deferred import finish, hand_back


def _identity_if_it_may_run(
    operation: Operation, bound: Arguments, invocation: OpenInvocation | None
) -> str | None:
    """Even with no SDK, so that a write is not refused in one environment and run in another."""
    if invocation is not None and invocation.killed:
        raise SimulatedCrash
    if is_probing.get() and operation.kind == attr.WRITE:
        raise WriteInProbeError(f"{operation.name} did not run: a probe must not change anything")
    return operation.resolve_identity(bound)


def _late_writes_due(operation: Operation, invocation: OpenInvocation) -> Iterator[Wait]:
    """The writes that a fault has delayed land just before their invocation's next write."""
    if operation.kind == attr.WRITE and not is_probing.get():
        yield from drain(invocation.late_writes)


@contextmanager
def _held(attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # cancelled while a fault held it back
        attempt.end_unstarted(error)
        raise


def execute(operation: Operation, bound: Arguments, body: Callable[[], Any]) -> Any:
    run, invocation = locate()
    if invocation is not None and invocation.late_writes:
        for late_write in _late_writes_due(operation, invocation):
            late_write.run()
    identity = _identity_if_it_may_run(operation, bound, invocation)
    if (tracer := run.tracer if run else app_tracer()) is None:
        return body()
    attempt = Attempt(operation, run, invocation)
    attempt.start(tracer, bound, identity)
    if strike := attempt.strike:
        with _held(attempt):
            for wait in strike.waits():
                wait.run()
        if (injected := strike.instead(body)) is not None:
            raise injected
    try:
        with attempt:
            result = body()
    except BaseException as error:
        attempt.raised(error)
        raise
    return hand_back(attempt, result)


async def execute_async(
    operation: Operation, bound: Arguments, body: Callable[[], Awaitable[Any]]
) -> Any:
    run, invocation = locate()
    if invocation is not None and invocation.late_writes:
        for late_write in _late_writes_due(operation, invocation):
            await late_write.run_async()
    identity = _identity_if_it_may_run(operation, bound, invocation)
    if (tracer := run.tracer if run else app_tracer()) is None:
        return await body()
    attempt = Attempt(operation, run, invocation)
    await attempt.start_async(tracer, bound, identity)
    if strike := attempt.strike:
        with _held(attempt):
            for wait in strike.waits():
                await wait.run_async()
        if (injected := strike.instead(body)) is not None:
            raise injected
    return await finish(attempt, body)
