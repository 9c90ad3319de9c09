"""One execution of an operation, and the span that records it."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Protocol

from opentelemetry import context, trace

from .. import attributes as attr
from ..attributes import Attributes
from ..contract.arguments import Arguments
from ..contract.canonical import plain
from ..contract.capture import capture, enabled_by_environment
from ..contract.errors import describe
from ..contract.identity import business_arguments
from ..contract.in_steps import is_large
from ..contract.logs import log
from ..contract.masking.stand_ins import masked_ids, set_id
from ..contract.masking.values import carried
from ..outcomes import (
    Outcome,
    outcome_of_result,
)
from ..outcomes.rules import chain
from .background import Job, Pending, aside, unsaved
from .call import Call
from .context import OpenInvocation, RunContext
from .ledger import process_ledger
from .operation import Operation
from .retries import (
    IN_DOUBT,
    lost_calls,
    note_if_a_self_call,
    note_if_handed_over,
    note_if_only_the_key_differs,
)
from .spans import end_span, start_span, with_text_made_aside
from .strike import Strike, take_strike


class Holder(Protocol):
    """A transaction, which holds its writes' spans open until its own fate is known."""

    def admit_write(self) -> Callable[[Attempt, BaseException | None], None] | None:
        """What ends a write that starts now."""


current_attempt: ContextVar[Attempt | None] = ContextVar("agentidem_attempt", default=None)
current_transaction: ContextVar[Holder | None] = ContextVar("agentidem_transaction", default=None)

_SUCCEEDED = Outcome(attr.SUCCESS)


class Attempt(Call):
    """Started, and then entered around the body; ended once, by `returned`, `raised` or `end`.

    Its span closes then too, unless a transaction holds it open until its own fate is known.
    """

    # What `annotate` or a hook has said. It outranks the result or the error.
    stated: Outcome | None = None
    _retry_may_have_acted = False
    _results_elsewhere: tuple[object, ...] = ()
    _outer: Attempt | None
    _hand_to_transaction: Callable[[Attempt, BaseException | None], None] | None = None
    # What the reads in its body have raised.
    _read_errors: tuple[BaseException, ...] = ()
    # Its caller is async, so large data is left to another thread.
    works_aside = False
    # That thread's reading of the reply to its latest request.
    reading: Pending | None = None
    # A result that is left for that thread to capture.
    _large_result: object = None

    def __init__(
        self, operation: Operation, run: RunContext | None, invocation: OpenInvocation | None
    ) -> None:
        self.operation = operation
        self.invocation = self._running_in = invocation
        self._run = run
        self.at_end: Attributes = {}
        self.at_start = operation.attributes.copy()
        self._outer = current_attempt.get()
        self.handled_before = sys.exception()
        self._secrets_at_start = carried.additions
        if operation.capture is None:
            self.captures = run is not None or enabled_by_environment()
        else:
            self.captures = operation.capture

    def start(self, tracer: trace.Tracer, bound: Arguments, identity: str | None) -> None:
        self._describe(bound, identity, self.operation.key and self.operation.resolve_key(bound))
        self._start_span(tracer)

    async def start_async(
        self, tracer: trace.Tracer, bound: Arguments, identity: str | None
    ) -> None:
        """It lets the event loop run while large arguments are read, and its record is saved."""
        if self._run is not None:  # in a test, no thread of ours may decide the order of tasks
            self.start(tracer, bound, identity)
            return
        self.works_aside, operation = True, self.operation
        key = operation.key and operation.resolve_key(bound)
        reads_all = self.captures or (operation.kind == attr.WRITE and identity is None)
        if is_large([bound if reads_all else identity, key]):
            await aside(partial(self._describe, bound, identity, key))
        else:
            self._describe(bound, identity, key)
        records: list[Pending] = []
        token = unsaved.set(records)
        try:
            self._start_span(tracer)
        finally:
            unsaved.reset(token)
        try:
            for record in records:
                await record.wait()
        except BaseException as cancelled:
            self.end_unstarted(cancelled)
            raise

    def _describe(self, bound: Arguments, identity: str | None, key: str | None) -> None:
        operation, attributes = self.operation, self.at_start
        try:
            if identity is not None:
                set_id(attributes, attr.IDENTITY, identity)
            if key:
                set_id(attributes, attr.KEY, key)
                self.declared_key = key
            if operation.describe is not None:
                described = operation.describe()
                attributes |= described | masked_ids(described)
                self.declared_key = described.get(attr.KEY)
            elif operation.identity is None and operation.kind == attr.WRITE:
                try:
                    self.default_arguments = plain(business_arguments(bound, operation.plumbing))
                except Exception as error:
                    log.debug("%s has no default identity: %s", operation.name, error)
                self.set_default_identity(attributes, key)
            if self.captures:
                arguments = business_arguments(bound, operation.plumbing)
                attributes[attr.ARGUMENTS] = capture(arguments, are_arguments=True)
        except Exception:
            log.exception("could not record the arguments of %s", operation.name)

    def _start_span(self, tracer: trace.Tracer) -> None:
        operation, run = self.operation, self._run
        if operation.transactional and (transaction := current_transaction.get()):
            self._hand_to_transaction = transaction.admit_write()
        if run is not None:
            self.at_start.update(run.labels)
        if self.invocation is not None:
            self.invocation.enrol(self.at_start, running=True)
        if operation.kind == attr.WRITE:
            (run.ledger if run else process_ledger).enter(self.at_start)
            if self._outer is not None:
                self._note_enclosing_calls()
            elif not operation.describe:
                note_if_handed_over(self)
        self.span = start_span(tracer, operation.name, self.at_start)
        self.strike: Strike[BaseException] | None = take_strike(self)

    def _note_enclosing_calls(self) -> None:
        for outer in self.enclosing():
            if outer.operation.describe is not None:  # a hooked tool call holds a marked write
                outer.at_end[attr.WRAPS_WRITES] = True
        if not self.operation.describe:
            note_if_a_self_call(self)

    def __enter__(self) -> None:
        self._attempt_token = current_attempt.set(self)
        self._span_token = context.attach(trace.set_span_in_context(self.span))

    def __exit__(self, *_: object) -> None:
        context.detach(self._span_token)
        current_attempt.reset(self._attempt_token)

    def set_key(self, value: object) -> None:
        key = self.operation.text_of("idempotency_key", value)
        if key:
            set_id(self.at_end, attr.KEY, key)
        self.set_default_identity(self.at_end, key)
        if self.declared_key not in (None, key):
            self.at_end[attr.KEY_CHANGED] = True
        self.declared_key = key
        last = self.requests and self.requests.last
        if key and last and (identity := last.identity_if_it_holds(key)):
            self.at_end[attr.KEY_SENT_IN] = identity

    def set_effect_id(self, value: object) -> None:
        if effect_id := self.operation.text_of("effect_id", value):
            set_id(self.at_end, attr.EFFECT_ID, effect_id)

    def note_result(self, result: object) -> str:
        """Record what the body returned, and give the status that follows from it."""
        operation = self.operation
        if self.may_retry is not None and result is not None:
            self.may_retry._results_elsewhere += (result,)
        own_try = self.own_try
        if self._results_elsewhere and any(result is each for each in self._results_elsewhere):
            own_try = own_try or IN_DOUBT  # it has only passed on its retry's result
        if own_try and own_try.status == attr.FAILED and not self._retry_may_have_acted:
            own_try = None  # both tries failed, so any success is of a third
        known = self.stated or own_try
        if known is None and result is not None and type(result) is not dict:
            known = self.outcome_of_result(result)
        outcome, wants_id = known or _SUCCEEDED, attr.EFFECT_ID not in self.at_end
        if own_try:
            self.at_end.pop(attr.EFFECT_ID, None)
            self.at_end.pop(attr.EFFECT_ID_HASH, None)
        elif operation.effect_id and outcome.status == attr.SUCCESS and wants_id:
            try:
                self.set_effect_id(operation.effect_id(result))
            except Exception as error:  # the result may be a refusal, or a success in a new shape
                log.warning("%s: its effect_id raised %s", operation.name, describe(error))
                outcome = known or IN_DOUBT
        if self.captures and self.works_aside and is_large(result):
            self._large_result = result
        elif self.captures:
            self._capture_result(result)
        return attr.SUCCESS if outcome is _SUCCEEDED else self._note(outcome)

    def _capture_result(self, result: object) -> None:
        try:
            self.at_end[attr.RESULT] = capture(result)
        except Exception:
            log.exception("could not record the result of %s", self.operation.name)

    def _note(self, outcome: Outcome) -> str:
        if outcome.basis:
            self.at_end[attr.BASIS] = outcome.basis
        return outcome.status

    def returned(self, result: object) -> None:
        status = self.note_result(result)
        if self.strike and status != attr.FAILED and (error := self.strike.after()):
            self.end(status, attr.LOST, error)
            raise error
        self.end(status, attr.USUAL_OBSERVATION[status])

    def raised(self, error: BaseException) -> None:
        status = self._note(self.stated or self.outcome_of_error(error))
        if status == attr.FAILED and self._read_errors and self._may_have_read_back(error):
            status = self._note(IN_DOUBT)
        self.end(status, attr.FAILED if status == attr.FAILED else attr.LOST, error)

    async def raised_async(self, error: BaseException) -> None:
        if self.works_aside:
            # What its last request's reply says is part of what the error means.
            first = self.reading.wait if self.reading else None
            await with_text_made_aside(error, partial(self.raised, error), first)
        else:
            self.raised(error)

    def _may_have_read_back(self, error: BaseException) -> bool:
        """A read's error says nothing of the write that calls it, which may have acted before."""
        if self.operation.kind != attr.WRITE or self.requests or self._is_said_to_fail(error):
            return False
        return any(link in self._read_errors for link in chain(error, self.handled_before))

    def outcome_of_result(self, result: object) -> Outcome | None:
        """What a write's result says of its own status, as an HTTP response does."""
        if self.operation.kind != attr.WRITE:
            return None
        try:
            return outcome_of_result(result)
        except Exception:
            log.exception("could not classify a result of %s", self.operation.name)
            return IN_DOUBT

    def end_unobserved(self) -> None:
        """End an attempt whose result will never be seen."""
        status = self._note(self.stated or IN_DOUBT)
        self.end(status, attr.USUAL_OBSERVATION[status])

    def end_unstarted(self, error: BaseException) -> None:
        self.at_end[attr.STARTED] = False
        self.end(attr.FAILED, attr.FAILED, error)

    def end(self, status: str, observation: str, error: BaseException | None = None) -> None:
        self.at_end[attr.STATUS] = status
        self.at_end[attr.OBSERVATION] = observation
        if error is not None and self.operation.kind == attr.READ:
            for outer in self.enclosing():
                outer._read_errors += (error,)
        if self.default_arguments and (self.declared_key or lost_calls):
            note_if_only_the_key_differs(self, self.invocation or process_ledger)
        if self.running_as:
            self.operation.running.pop(self.running_as, None)
        if self.retries and (status != attr.FAILED or self._retry_may_have_acted):
            self.retries._retry_may_have_acted = True
        if self.requests is not None:
            self.requests.last = None  # it holds this attempt, and a request's body
        if self._hand_to_transaction is None:
            self.close_span(error)
        else:
            self._hand_to_transaction(self, error)

    def doubt_failure(self, error: BaseException | None) -> None:
        """Its error may have come after an effect. Only the user's word still makes it FAILED."""
        has_failed = self.at_end[attr.STATUS] == attr.FAILED and attr.STARTED not in self.at_end
        if has_failed and error is not None and not self._is_said_to_fail(error):
            self.at_end |= {attr.STATUS: self._note(IN_DOUBT), attr.OBSERVATION: attr.LOST}

    def _is_said_to_fail(self, error: BaseException) -> bool:
        links = chain(error, self.handled_before)
        return bool(self.stated) or any(isinstance(x, self.operation.failed_on) for x in links)

    def close_span(self, error: BaseException | None) -> None:
        if self.operation.transactional and self.at_end.get(attr.BASIS) == attr.OWN_ERROR:
            self.at_end[attr.TRANSACTIONAL] = False  # no rollback has undone what came before it
        # The caller is not kept waiting: a cancellation then would lose it the result.
        if self._large_result is not None or (self.reading and not self.reading.is_done):
            Job(partial(self._end_span, error, time.time_ns()))
        else:
            self._end_span(error, None)
        if self._running_in is not None:
            self.stop_running()

    def _end_span(self, error: BaseException | None, end_time: int | None) -> None:
        if self._large_result is not None:
            self._capture_result(self._large_result)
            self._large_result = None
        if carried.additions != self._secrets_at_start:
            self._mask_again()
        end_span(self.span, self.at_start, self.at_end, error, end_time=end_time)

    def _mask_again(self) -> None:
        """Its own requests may have shown that an id, or a part of its arguments, is a secret."""
        known = self.at_start | self.at_end
        try:
            self.at_end |= masked_ids(known)
            if carried.found_in(arguments := known.get(attr.ARGUMENTS, "")):
                self.at_end[attr.ARGUMENTS] = capture(json.loads(arguments))
        except Exception:
            log.exception("could not mask the arguments of %s", self.operation.name)

    def stop_running(self) -> None:
        """Leave the count of running operations, which the seal reports and the suite waits on."""
        invocation, self._running_in = self._running_in, None
        if invocation is not None:
            invocation.operation_ended()


def annotate(
    *,
    idempotency_key: object = None,
    effect_id: object = None,
    replayed: bool | None = None,
    status: str | None = None,
) -> None:
    """Describe the running operation from inside its body. Elsewhere it does nothing.

    Args:
        idempotency_key: The key that the service deduplicates on.
        effect_id: The id of the thing made.
        replayed: The service answered from an earlier request and did nothing new.
        status: "SUCCESS", "FAILED" or "UNKNOWN", for a tool that returns its errors.
    """
    attempt = current_attempt.get()
    if attempt is None:
        return
    if idempotency_key is not None:
        attempt.set_key(idempotency_key)
    if effect_id is not None:
        attempt.set_effect_id(effect_id)
    if replayed is not None:
        attempt.at_end[attr.REPLAYED] = bool(replayed)
    if status is not None:
        attempt.stated = Outcome(str(status).upper())
        if attempt.stated.status not in attr.USUAL_OBSERVATION:
            # Raising here would turn an effect that has happened into a retry.
            log.warning(
                "annotate(status=%r): not SUCCESS, FAILED or UNKNOWN; using UNKNOWN", status
            )
            attempt.stated = Outcome(attr.UNKNOWN)
