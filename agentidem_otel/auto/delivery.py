"""A request or a task as an invocation, with the work that it leaves running."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import count
from threading import get_ident

from opentelemetry import context, trace

from .. import attributes as attr
from ..attributes import Attributes
from ..contract.canonical import digest
from ..contract.logs import log
from ..recording.context import OpenInvocation, app_tracer, current_invocation, locate
from ..recording.spans import end_span, error_type, start_span, with_delivery_masked
from ..recording.waiting import loop_of_this_task

# For so many seconds after its end, work that a delivery began is still its own. What runs for
# longer is taken for a worker that serves other deliveries too.
LATE_WORK_LIMIT = 15 * 60
# Of the id in that of a task. A task that sends itself on would make it grow without end.
_LONGEST_ORIGIN = 128


class OpenEnded(OpenInvocation):
    """An invocation whose handler may return before its work is done, as Slack's bots do.

    Nothing says which tasks and threads are worth waiting for, so it waits for none. It is sealed
    when the handler has returned and no operation runs, and again whenever more operations have
    run. The analyzer goes by the seal that counts most.
    """

    def __init__(self, name: str, delivery_id: str | None) -> None:
        super().__init__(name=name, delivery_id=delivery_id, run=None)
        self.span = self._span or trace.INVALID_SPAN
        self.ended_at: float | None = None
        self._name = name
        self._failure: str | None = None
        self._sealed_count = -1
        self._handed_on: dict[str, Iterator[int]] = {}

    @property
    def _is_over(self) -> bool:
        return self.ended_at is not None and time.monotonic() - self.ended_at > LATE_WORK_LIMIT

    def identify(self, delivery_id: str) -> None:
        self._labels = self._labels | {attr.DELIVERY_ID: delivery_id}

    def id_for_next(self, task: str) -> str | None:
        """A delivery id for a task that it sends, which is the same when it is delivered again."""
        if self._is_over or (own := self._labels.get(attr.DELIVERY_ID)) is None:
            return None
        shown = with_delivery_masked(self._labels)[attr.DELIVERY_ID]
        origin = shown if len(own) <= _LONGEST_ORIGIN else digest(own)
        return f"{origin} > {task} {next(self._handed_on.setdefault(task, count(1)))}"

    def enrol(self, attributes: Attributes, *, running: bool) -> None:
        if not self._is_over:
            super().enrol(attributes, running=running)
            self._seal_if_idle()
        elif running:
            self.operation_began()

    def enrol_request(self, attributes: Attributes, *, writes: bool) -> None:
        if not self._is_over:
            super().enrol_request(attributes, writes=writes)

    def operation_ended(self) -> None:
        super().operation_ended()
        self._seal_if_idle()

    def end(self, failure: str | None) -> None:
        """Only the kind of a failure is recorded. Its stack trace would hold up an event loop."""
        for end in self.unread_replies.copy().values():
            end()
        self._failure = failure
        self.ended_at = time.monotonic()
        self._seal_if_idle()

    def _seal_if_idle(self) -> None:
        if self.ended_at is None:
            return
        unsettled = self.owned.count_unfinished() if self.owned else 0
        with self._lock:
            if self.running or self._sealed_count == self.operation_count:
                return
            is_first, self.sealed, self._sealed_count = not self.sealed, True, self.operation_count
            seal = {attr.OPERATION_COUNT: self.operation_count, attr.UNSETTLED_COUNT: unsettled}
            if self.request_count:
                seal[attr.REQUEST_COUNT] = self.request_count
        span = self.span
        if not is_first and (tracer := app_tracer()):
            span = start_span(tracer, self._name, self._labels, trace.set_span_in_context(span))
        at_end = with_delivery_masked(self._labels) | seal
        if self._failure:
            at_end[attr.ERROR_TYPE] = self._failure
            span.set_status(trace.StatusCode.ERROR)
        end_span(span, self._labels, at_end)


class Delivery:
    """It is known as it arrives, but its invocation opens only where the handler is called.

    By then another instrumentation has started its span for the server. Under a span of ours, that
    would be no server's span, and would not join the caller's trace.
    """

    def __init__(self, name: str, delivery_id: str | None) -> None:
        self._name = name
        self._id = delivery_id
        self._invocation: OpenEnded | None = None
        self.has_ended = False
        self.runner: tuple[int, int] | None = None
        # Of its reply over HTTP. With a server's error, its work has not run to the end.
        self.status = ""

    def identify(self, delivery_id: str) -> None:
        """An id in a request's body is known only once the app has read that."""
        self._id = delivery_id
        if self._invocation is not None:
            self._invocation.identify(delivery_id)

    @contextmanager
    def handling(self) -> Iterator[None]:
        """Around the handler, and within `running`, to whose end the invocation stays current."""
        if self._invocation is not None or self.has_ended or _app_has_opened_one():
            yield
            return
        self._invocation = OpenEnded(self._name, self._id)
        current_invocation.set(self._invocation)
        self.runner = _runner()
        with self.as_parent():
            yield

    @contextmanager
    def as_parent(self) -> Iterator[None]:
        span = self._invocation.span if self._invocation else trace.get_current_span()
        token = context.attach(trace.set_span_in_context(span))
        try:
            yield
        finally:
            context.detach(token)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around each stretch of the app's work for it. An error ends it."""
        invocation = self._invocation or current_invocation.get()
        tokens = current_delivery.set(self), current_invocation.set(invocation)
        try:
            yield
        except BaseException as error:
            self.end(error)
            raise
        finally:
            current_invocation.reset(tokens[1])
            current_delivery.reset(tokens[0])

    def end(self, error: BaseException | None = None) -> None:
        has_ended, self.has_ended = self.has_ended, True
        if self._invocation is not None and not has_ended:
            by_status = self.status if self.status.startswith("5") else None
            self._invocation.end(by_status if error is None else error_type(error))


current_delivery: ContextVar[Delivery | None] = ContextVar("agentidem_delivery", default=None)


def _app_has_opened_one() -> bool:
    """As a middleware of its own may."""
    invocation = current_invocation.get()
    return not (invocation is None or invocation.sealed or isinstance(invocation, OpenEnded))


def is_recorded() -> bool:
    """False with no SDK, where instrumentation is suppressed, and under `test`, which delivers."""
    if context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY) or locate()[0] is not None:
        return False
    if app_tracer() is None:
        _warn_of_no_sdk()
        return False
    return True


@cache
def _warn_of_no_sdk() -> None:
    log.warning(
        "nothing is recorded, since no SDK is set up: install opentelemetry-distro, "
        "or set AGENTIDEM_JOURNAL"
    )


def is_within_a_delivery() -> bool:
    """Whether a handler has called this code, as one calls a mounted app or an eager task."""
    delivery = current_delivery.get()
    return delivery is not None and not delivery.has_ended


def is_the_handler() -> bool:
    """The same, but not for a task that the handler has started, which inherits its context."""
    delivery = current_delivery.get()
    return is_within_a_delivery() and delivery is not None and delivery.runner == _runner()


def _runner() -> tuple[int, int]:
    """The thread and the task that this code runs in."""
    loop = loop_of_this_task()
    return get_ident(), id(sys.modules["asyncio"].current_task(loop)) if loop else 0
