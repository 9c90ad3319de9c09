"""A function as the target: its deliveries in this process, two of which may race."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import Context, copy_context
from dataclasses import dataclass, replace

from opentelemetry.context import Context as SpanContext
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from agentidem_otel import attributes as attr
from agentidem_otel.channels.guard import Guard
from agentidem_otel.contract.errors import describe
from agentidem_otel.export import sdk_internals
from agentidem_otel.faults.errors import imported_client_timeouts
from agentidem_otel.faults.scenarios import Redelivery
from agentidem_otel.recording.context import RunContext, locate
from agentidem_otel.recording.unseen import record_unhooked
from agentidem_otel.recording.waiting import WaitUntil, running_loop
from agentidem_otel.taps import clients_hooked

from ...relay.upstreams import Variable
from ...running import threads, wall_clock
from ...running.deadline import Overdue, Stopwatch, finishes_in_time
from ...running.loops import CallersLoop, Loop, SpareLoop
from ...world.stores import variables_set
from ...world.witness import Copy
from ..runs import RaceOutcome, RunRecord, Steps
from ..target import Race, Stage
from .background import context_carried
from .blame import is_the_suites
from .caught import TRACING_SLOWDOWN, noting_errors
from .delivery import Delivery
from .jobs import Workers
from .servers import Servers, relayed
from .touches import hooked, watched

# The fewest seconds without progress after which a second delivery counts as blocked.
_LEAST_PATIENCE = 0.25
# An event loop that has not turned for this many seconds is stuck in the call that is held.
_LOOP_PATIENCE = 0.5


@contextmanager
def recorded_in(run: RunContext) -> Iterator[None]:
    """All that this process does meanwhile is the run's."""
    with clients_hooked(), context_carried(), run.active():
        yield
        record_unhooked()


@contextmanager
def led_to(
    copies: Sequence[Copy], guard: Guard, stand_ins: Sequence[Variable] = ()
) -> Iterator[Servers]:
    """Meanwhile each store's variable leads to its copy, and a server's does so by the relay."""
    with (
        variables_set({each.variable: each.value for each in copies}),
        hooked(),
        relayed(copies, guard, stand_ins) as servers,
    ):
        yield servers


@dataclass(frozen=True)
class Function:
    """There is a call for each step."""

    steps: Steps
    calls: Sequence[Callable[[], object]]
    loop: Loop
    servers: Servers | None = None

    @property
    def name(self) -> str:
        return " ".join(self.steps.names)

    @contextmanager
    def deliveries(self, stage: Stage) -> Iterator["_Calls"]:
        servers = self.servers
        with recorded_in(stage.run), watched(stage, servers.ports if servers else {}):
            calls = _Calls(self, stage)
            with calls.later, servers.recording(stage, calls.made) if servers else nullcontext():
                yield calls


class _Calls:
    def __init__(self, function: Function, stage: Stage) -> None:
        self._function = function
        self._stage = stage
        self._loop = function.loop
        self._context = copy_context()
        self._is_abandoned = False
        self._step = 0
        self.made: list[Delivery] = []
        # Puts the clock back.
        self.later = ExitStack()
        self._redelivered_after = 0.0
        self._races: list[_Race] = []
        self._workers = Workers(marks_writes=not stage.plan.judge_requests)
        stage.provider.add_span_processor(_WriteWatch(self._workers, stage.plan.judge_requests))

    def in_time(self, work: Callable[[], None]) -> bool:
        def to_the_end() -> None:
            work()
            for delivery in self.made:
                delivery.jobs.cancel_timers()

        stage = self._stage
        races = any(x.scenario.redelivery is Redelivery.CONCURRENT for x in stage.faults.faults)
        if finishes_in_time(to_the_end, stage.timeout + races * stage.hold):
            return True
        self._is_abandoned = True
        for delivery in self.made:
            delivery.abandon()
        self._loop.abandon()
        return False

    def deliver(self, step: int) -> bool:
        if self._is_abandoned:  # on a thread that could not be ended
            raise Overdue
        self._step = step
        delivery = self._new_delivery()
        delivery.deliver(self._loop)
        races_over = WaitUntil(self._are_races_over)
        if delivery.loop:  # a second delivery may be on this loop, which must keep turning
            self._loop.run(races_over.run_async())
        else:
            races_over.run()
        return delivery.error is None

    def move_the_clock(self, seconds: float) -> None:
        if self._is_abandoned:
            raise Overdue
        self._stage.provider.add_span_processor(_InRealTime())
        self.later.enter_context(wall_clock.moved_by(seconds))
        self._redelivered_after = seconds
        if servers := self._function.servers:
            servers.skipped = seconds

    def _are_races_over(self) -> bool:
        running = [race for race in self._races if not race.has_ended()]
        for race in running:
            race.second.wake_its_loops()
        return not running

    def race(self, hold: float) -> Race:
        _run, invocation = locate()
        held = next((each for each in self.made if each.invocation is invocation), self.made[-1])
        self._races.append(_Race(self._stage, hold, held, self._new_delivery(), self._context))
        return self._races[-1]

    def _new_delivery(self) -> Delivery:
        name, call = self._function.steps.names[self._step], self._function.calls[self._step]
        self.made.append(made := Delivery(name, call, self._step, self._stage, self._workers))
        return made

    def describe(self, record: RunRecord) -> RunRecord:
        errors = [race.suite_error for race in self._races if race.suite_error]
        errors += [each.error for each in self.made if each.error and is_the_suites(each.error)]
        servers = self._function.servers
        return replace(
            record,
            deliveries=[delivery.outcome() for delivery in self.made],
            suite_errors=[
                *dict.fromkeys(map(describe, errors)),
                *(servers.failures if servers else ()),
            ],
            seconds_waited_for_jobs=sum(each.seconds_waited_for_jobs for each in self.made),
            redelivered_after=self._redelivered_after,
            tool_calls=servers.tool_calls() if servers else [],
            client_timeouts=imported_client_timeouts(),
        )


class _Race(Race):
    def __init__(
        self, stage: Stage, hold: float, held: Delivery, second: Delivery, context: Context
    ) -> None:
        usual = stage.plan.baseline.seconds * TRACING_SLOWDOWN
        super().__init__(stage, hold=hold, patience=max(_LEAST_PATIENCE, 3 * usual))
        self.second = second
        # What kept the suite from making the second delivery.
        self.suite_error: BaseException | None = None
        self._held = held
        self._context = context
        self._ended = threading.Event()
        self._errors_met: set[str] = set()
        self._thread: threading.Thread | None = None

    @contextmanager
    def holding(self) -> Iterator[None]:
        self._held.is_held = True
        try:
            yield
        finally:
            self._held.is_held = False
            if self.has_ended():  # a server in this process works for the first delivery again
                self._held.make_latest()

    def start(self, *, caller_blocks: bool) -> None:
        loop = self._held.loop
        shared = None if caller_blocks and loop is running_loop() else loop

        if shared and caller_blocks and not _is_turning(shared):
            shared = None

        def deliver() -> None:
            try:
                with noting_errors(self._errors_met):
                    self.second.deliver(CallersLoop(shared) if shared else SpareLoop())
            except BaseException as error:
                self.second.error = self.suite_error = error
            finally:
                self._ended.set()

        # From the suite's context, so that it inherits nothing of the held delivery's.
        thread = threading.Thread(target=self._context.copy().run, args=(deliver,), daemon=True)
        self._thread = thread
        self._context.copy().run(thread.start)

    def progress(self) -> int | None:
        if (invocation := self.second.invocation) is None:
            return None
        return 2 * (invocation.operation_count + invocation.request_count) - invocation.running

    def is_computing(self) -> bool:
        if self.has_ended():
            return False
        own = {self._thread, *self.second.threads()} - {threading.current_thread()}
        numbers = [each.native_id for each in own if each and each.native_id and each.is_alive()]
        return any(threads.is_working(x) for n in numbers for x in threads.with_its_programs(n))

    def has_returned(self) -> bool:
        return self.second.has_returned

    def has_ended(self) -> bool:
        return self._ended.is_set()

    def error(self) -> str | None:
        return None if self.second.error is None else describe(self.second.error)

    def outcome(self) -> RaceOutcome:
        return replace(super().outcome(), errors_met=tuple(self._errors_met.copy()))


def _is_turning(loop: asyncio.AbstractEventLoop) -> bool:
    """The relay may be holding the statement of a driver that blocks that loop."""
    has_turned = threading.Event()
    loop.call_soon_threadsafe(has_turned.set)
    stopwatch = Stopwatch()
    WaitUntil(lambda: has_turned.is_set() or stopwatch.seconds() > _LOOP_PATIENCE).run()
    return has_turned.is_set()


class _InRealTime(SpanProcessor):
    """No time has passed for a service, so nothing shows whether its keys would have lasted."""

    def on_end(self, span: ReadableSpan) -> None:
        sdk_internals.change_times(span, wall_clock.unmoved)


class _WriteWatch(SpanProcessor):
    """Notes the thread or task in which a write begins."""

    def __init__(self, workers: Workers, judge_requests: bool) -> None:
        self._workers = workers
        self._kind = attr.REQUEST_KIND if judge_requests else attr.KIND

    def on_start(self, span: Span, parent_context: SpanContext | None = None) -> None:
        attributes = span.attributes or {}
        if attr.WRITE in (attributes.get(attr.KIND), attributes.get(self._kind)):
            self._workers.note_write()
