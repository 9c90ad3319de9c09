"""The in-process injector, which carries out scenarios around the body of a `@read` or `@write`."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from types import CoroutineType
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import Span, SpanProcessor

from .. import attributes as attr
from .._attempt import Attempt, offered_injection
from .._context import is_adopted, log
from .._operation import ErrorSource
from .._outcome import NEVER_RAN
from .._waiting import Wait, drain, running_loop
from ..internal.errors import SimulatedCrash
from .errors import make_error
from .plan import FaultPlan, PlannedFault
from .scenarios import CallerSees, Effect, Redelivery

_CANNOT_CRASH = (
    "The write ran in a worker that is older than the run, and a crash would end it "
    "for good. Start the worker inside the agent, or leave this scenario out."
)


class Injector(SpanProcessor):
    """Chooses the fault as a span starts, and hands it to the attempt that started the span.

    It never raises from a hook, because the SDK would lose the span.
    """

    def __init__(self) -> None:
        # Late writes that were made in no invocation. An invocation keeps its own.
        self.late_writes: list[Wait] = []
        self.follow(FaultPlan())

    def follow(
        self,
        plan: FaultPlan,
        *,
        error: ErrorSource | None = None,
        start_race: Callable[[], Wait] | None = None,
    ) -> None:
        """Replace the plan.

        Args:
            error: The exception to inject, where the operation names none.
            start_race: Gives what runs a second delivery and holds the calling one meanwhile.
        """
        self.plan = plan
        self.error = error
        self.start_race = start_race
        self._process_id = os.getpid()  # a forked child inherits the plan, and must not follow it

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        try:
            if (self.plan.faults or self.late_writes) and self._process_id == os.getpid():
                self._offer_injection(span)
        except Exception:
            log.exception("could not choose a fault")

    def _offer_injection(self, span: Span) -> None:
        attributes, scope = span.attributes or {}, span.instrumentation_scope
        # Only our own wrappers can carry a fault out.
        if attr.KIND not in attributes or scope is None or scope.name != attr.TRACER_NAME:
            return
        index = attributes.get(attr.INDEX)
        fault = self.plan.choose(
            kind=str(attributes[attr.KIND]),
            name=span.name,
            index=index if isinstance(index, int) else None,
        )
        if fault is not None:
            span.set_attribute(attr.FAULT_SCENARIO, fault.case.scenario)
            span.set_attribute(attr.FAULT_PHASE, fault.case.phase or "")
        if fault is not None or (self.late_writes and offered_injection.get() is None):
            offered_injection.set(_Injection(injector=self, fault=fault))


@dataclass(frozen=True, kw_only=True)
class _Injection:
    """What the injector does to one attempt. With no fault, it only lands earlier late writes."""

    injector: Injector
    fault: PlannedFault | None

    def before(self, attempt: Attempt) -> Iterator[Wait]:
        if attempt.invocation is None and attempt.operation.kind == attr.WRITE:
            yield from drain(self.injector.late_writes)
        fault = self.fault
        if fault and fault.scenario.redelivery is Redelivery.CONCURRENT:
            assert self.injector.start_race is not None
            fault.fired = True
            yield self.injector.start_race()

    def instead(self, attempt: Attempt, body: Callable[[], Any]) -> BaseException | None:
        fault = self.fault
        if fault is None or fault.scenario.effect is Effect.HAPPENS:
            return None
        error = self._fire(fault, attempt)
        if error is None:
            return None
        if fault.scenario.effect is Effect.NEVER_HAPPENS:
            attempt.end_unstarted(error)
        else:
            owner = attempt.invocation or self.injector
            owner.late_writes.append(_LateWrite(attempt, body, error))
        return error

    def after(self, attempt: Attempt) -> BaseException | None:
        if self.fault is None or self.fault.scenario.effect is not Effect.HAPPENS:
            return None
        return self._fire(self.fault, attempt)

    def _fire(self, fault: PlannedFault, attempt: Attempt) -> BaseException | None:
        """What the caller gets in place of the result, if anything."""
        match fault.scenario.caller_sees:
            case CallerSees.RESULT:
                return None
            case CallerSees.ERROR:
                return self._error(fault, attempt)
            case CallerSees.CRASH:
                return _crash(fault, attempt)

    def _error(self, fault: PlannedFault, attempt: Attempt) -> BaseException:
        source = attempt.operation.fault_error or self.injector.error
        fault.fired = True
        fault.used_default_error = source is None
        # The same text in every scenario: the agent must not be able to tell them apart.
        error = make_error(source, fault.case.message or f"{attempt.operation.name} timed out")
        with suppress(AttributeError):
            setattr(error, NEVER_RAN, fault.scenario.effect is Effect.NEVER_HAPPENS)
        return error


def _crash(fault: PlannedFault, attempt: Attempt) -> SimulatedCrash | None:
    if is_adopted():  # a real restart would bring the worker back, which we cannot do
        fault.obstacle = _CANNOT_CRASH
        return None
    fault.fired = True
    if attempt.invocation is not None:
        attempt.invocation.killed = True
    return SimulatedCrash(fault.case.message or f"crashed after {attempt.operation.name}")


class _LateWrite:
    """Runs a write's body after its caller has had an error, in the context that the caller had."""

    def __init__(self, attempt: Attempt, body: Callable[[], Any], error: BaseException) -> None:
        self._attempt = attempt
        self._body = body
        self._error = error
        self._context = copy_context()
        self._loop = running_loop()

    def run(self) -> None:
        coroutine = self._context.run(self._start)
        if coroutine is None:
            return
        if self._loop and self._loop.is_running() and self._loop is not running_loop():
            self._context.run(asyncio.run_coroutine_threadsafe, coroutine, self._loop).result()
        else:  # its own loop has ended, or is the one that this call blocks
            with ThreadPoolExecutor(1) as helper:
                helper.submit(self._context.run, asyncio.run, coroutine).result()

    async def run_async(self) -> None:
        if coroutine := self._context.run(self._start):
            await asyncio.create_task(coroutine, context=self._context)

    def _start(self) -> Coroutine[Any, Any, None] | None:
        with self._recording():
            result = self._body()
            if isinstance(result, CoroutineType):
                return self._finish(result)
            self._landed(result)
        return None

    async def _finish(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        with self._recording():
            self._landed(await coroutine)

    def _landed(self, result: object) -> None:
        status = self._attempt.note_result(result)
        self._attempt.end(status, attr.FAILED if status == attr.FAILED else attr.LOST, self._error)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """The body's own error goes on the span and no further, since the caller has moved on."""
        try:
            with self._attempt:
                yield
        except BaseException as error:
            self._attempt.raised(error)
            if not isinstance(error, Exception):
                raise
