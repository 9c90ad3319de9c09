"""The deliveries of one run of a command, and a race of two."""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from agentidem_otel.recording.waiting import drain

from ...relay.server import Relay
from ...relay.traffic import Stalls
from ...running.clock import is_at_rest
from ..runs import RelayOutcome, RunRecord, WorkersOutcome
from ..target import Race, Stage
from .backlog import Queues
from .bytecode import Bytecode
from .definition import Command
from .local_writes import Habits
from .pace import LOOK_AHEAD, QUEUE_AHEAD, Tempo
from .processes import Processes
from .started import Delivery, Started, outcome_of
from .waits import Over, Waits

# The fewest seconds without a request after which a second delivery counts as blocked.
_LEAST_PATIENCE = 1.0
_MAX_RESTARTS = 5
# For which a queue is awaited before the next step, which a later job may be meant to follow.
_SECONDS_BETWEEN_STEPS = 60.0


class BrokeDown(Over):
    """For a reason that is among the traffic's failures."""


@dataclass
class Farewell:
    """What a server sends as it stops though it has had no delivery, such as "I am offline".

    That takes a run of its own, which is made only if a baseline sent anything as it stopped.
    """

    is_wanted: bool = False
    requests: Counter[object] | None = None


@dataclass(frozen=True, kw_only=True)
class Lessons:
    """What each run of a suite leaves for the later ones."""

    stalls: Stalls
    habits: Habits = field(default_factory=lambda: defaultdict(set))
    tempo: Tempo = field(default_factory=Tempo)
    queues: Queues = field(default_factory=Queues)
    farewell: Farewell = field(default_factory=Farewell)
    bytecode: Bytecode = field(default_factory=Bytecode)


class Run:
    """Each delivery is a start of the command. A server's run has its own `prepare`, `send`,
    `attend` and `restart_if_of_use`.
    """

    def __init__(self, command: Command, stage: Stage, relay: Relay, lessons: Lessons) -> None:
        self._command = command
        self._relay = relay
        self._lessons = lessons
        self.stage = stage
        self.step = 0
        self.races: list[Race] = []
        self.processes = Processes(stage, relay, command.step_names, lessons.stalls, lessons.habits)
        self.waits = Waits(
            command,
            stage,
            self.processes,
            lessons.tempo,
            lessons.queues,
            self.attend,
            self._patience_left,
        )
        self.traffic = self.processes.traffic
        self.traffic.since = stage.faults.since = self.waits.pace.since
        self.traffic.has_faults = bool(stage.plan.faults)
        self.traffic.waiters.rested_since = self.waits.pace.rested_since
        self.traffic.waiters.skipped_since = self.waits.pace.skipped_since
        self.traffic.waiters.is_racing = lambda: self.races_holding > 0
        self.must_start_again = False
        self.has_finished = False
        self._redelivered_after = 0.0
        self.why_idle: str | None = None

    def prepare(self) -> None:
        """Start what must be ready before the first delivery."""
        workers = self.processes.workers
        for program in self._command.workers:
            workers.append(self.processes.start(program))
        self.waits.for_rest(workers)

    def send(self) -> Delivery:
        """Begin a delivery of the current step."""
        return self.processes.start(self._command.argv, is_a_worker=False)

    def attend(self) -> float:
        """Do what is due while the run waits. Gives the seconds until more will be."""
        workers, down = self.processes.workers, self.processes.down()
        for place, worker in enumerate(workers):
            if worker in down:
                self.note_restart(worker)
                workers[place] = self.processes.start(worker.program)
                self.waits.for_rest([workers[place]])
                self.traffic.last_work = time.monotonic()
        return math.inf

    def note_restart(self, ended: Started) -> None:
        ended.kill()
        self.processes.replaced.append(ended)
        if not self.stage.plan.faults or len(self.processes.replaced) > _MAX_RESTARTS:
            raise Over
        self.processes.open_invocation(self.step)

    def in_time(self, work: Callable[[], None]) -> bool:
        waits = self.waits
        with suppress(Over):
            with suppress(BrokeDown):
                self.prepare()
                work()
                self._await_late_work()
                if not self.must_start_again and self.restart_if_of_use():
                    self._await_late_work()
                waits.backlog.note_the_end()
                self.must_start_again |= waits.backlog.must_start_again
            self.has_finished = True
        return self.has_finished

    def _await_late_work(self) -> None:
        self.must_start_again = not self.waits.look_ahead()
        if not self.must_start_again and self.waits.for_the_queue(QUEUE_AHEAD):
            self.must_start_again = not self.waits.look_ahead()

    def restart_if_of_use(self) -> bool:
        """Once all is over, for work that only a new start would take up."""
        return False

    def deliver(self, step: int) -> bool:
        self.step, processes = step, self.processes
        earlier = list(processes.invocations) if processes.deliveries else []
        delivery = self.start_delivery()
        for invocation in earlier:
            invocation.seal()
        self.waits.for_quiet()
        is_last = step == len(self.stage.delivery_ids) - 1
        self.waits.for_the_queue(QUEUE_AHEAD if is_last else _SECONDS_BETWEEN_STEPS)
        for invocation in processes.invocations:
            for late in drain(invocation.state.late_writes):
                self.waits.until(_in_a_thread(late.run))
        succeeded = delivery.error() is None
        if succeeded and not any(each.has_crashed for each in processes.deliveries):
            for crash in processes.crashes:  # of a worker, whose own queue brings the work back
                crash.redelivered |= crash.fired
        return succeeded

    def start_delivery(self) -> Delivery:
        delivery = self.processes.add_delivery(self.step, self.send)
        self.waits.time_left += self._command.settle if self.processes.lasting() else 0
        return delivery

    def move_the_clock(self, seconds: float) -> None:
        """A server or a worker might not bear one long step, so only a day is made in one."""
        running, pace = self.processes.running(), self.waits.pace
        began = time.monotonic()
        if running and seconds <= LOOK_AHEAD:
            self.waits.look_ahead()
            self._redelivered_after = pace.hide_steps_since(began)
            return
        self.waits.for_rest(running)
        if self.processes.clock.skip(running, seconds, self.traffic.waiters.held_calls):
            self._redelivered_after = seconds
            self.traffic.keyspace.note_change()
            self.waits.for_rest(running)

    def race(self, hold: float) -> Race:
        self.waits.time_left += hold
        self.races.append(_Race(self, self.stage, hold))
        return self.races[-1]

    @property
    def races_holding(self) -> int:
        return sum(race.is_holding for race in self.races)

    def _patience_left(self) -> float:
        return max((each.patience_left for each in self.races if each.is_holding), default=0)

    def close(self) -> None:
        self.processes.close(lambda: self.waits.for_the_end(self.processes.running()))
        if self.waits.pace.is_upset:
            self._lessons.tempo.slow_down()
            self.must_start_again = True

    def describe(self, record: RunRecord) -> RunRecord:
        return replace(
            record,
            deliveries=list(map(outcome_of, self.processes.deliveries)),
            suite_errors=sorted(self.traffic.failures),
            seconds_waited_for_jobs=self.waits.seconds_waited,
            redelivered_after=self._redelivered_after,
            skips=self.waits.pace.skips(),
            why_idle=self.why_idle,
            tool_calls=self.traffic.tool_calls(),
            relay=RelayOutcome(
                unjudged=sorted(self.traffic.unjudged),
                unused=[name for name in self._relay.ways_in if name not in self.traffic.used],
                sat_out=dict(self._lessons.stalls.sat_out),
                workers=self._workers_outcome(),
            ),
        )

    def _workers_outcome(self) -> WorkersOutcome | None:
        processes, waits = self.processes, self.waits
        if not processes.lasting():
            return None
        struck = self.traffic.left_unanswered
        return WorkersOutcome(
            settle=LOOK_AHEAD if waits.has_looked_ahead else self._command.settle,
            is_long_enough=self._command.settle_was_given or waits.has_looked_ahead,
            keep_our_time=waits.has_looked_ahead,
            fell_silent=struck is not None
            and (
                struck not in processes.started
                or struck in processes.lasting() + processes.replaced
            ),
            backlog=waits.backlog.left,
            polls_in_real_time=bool(waits.pace.polls) and not self._command.settle_was_given,
            polls_a_service=waits.pace.polls_a_service,
            struck_one_is_gone=struck in processes.replaced,
            did_nothing=bool(processes.workers and not processes.replaced)
            and not processes.has_a_worker_sent_any(),
            has_crashed=any(x.program in self._command.workers for x in processes.replaced),
        )


def _in_a_thread(work: Callable[[], None]) -> Callable[[], bool]:
    """Starts it, and gives what says whether it has ended."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return lambda: not thread.is_alive()


class _Race(Race):
    def __init__(self, run: Run, stage: Stage, hold: float) -> None:
        patience = max(_LEAST_PATIENCE, 3 * stage.plan.baseline.seconds)
        super().__init__(stage, hold=hold, patience=patience)
        self._run = run
        self._second: list[Delivery] = []

    def is_called_off(self) -> bool:
        return self._run.processes.is_over

    def start(self, *, caller_blocks: bool) -> None:
        self._second.append(self._run.start_delivery())

    def progress(self) -> int:
        return self._run.traffic.requests

    def is_computing(self) -> bool:
        return not is_at_rest(self._run.processes.running(), self._run.traffic.waiters.held_calls)

    def skipped(self) -> float:
        return self._run.waits.pace.skipped

    def has_returned(self) -> bool:
        return self._second[0].has_exited.is_set()

    def has_ended(self) -> bool:
        return self._run.waits.have_ended(self._second, held=self._run.races_holding)

    def error(self) -> str | None:
        return next((each.failure for each in self._second), None)
