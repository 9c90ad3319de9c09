"""What one run waits for: quiet, an empty queue, and work that is due minutes from now."""

import math
import time
from collections.abc import Callable, Sequence

from ..target import Stage
from .backlog import Backlog, Queues
from .definition import Command
from .pace import LOOK_AHEAD, Pace, Tempo
from .processes import Processes
from .started import Delivery, Started, await_rest

_SECONDS_TO_STOP = 2


class Over(Exception):
    """The run cannot go on: its time is up, a worker failed in the baseline, or it was refused."""


class Waits:
    """Each wait raises `Over` once the run's time is up.

    Args:
        attend: Does what is due meanwhile, and gives the seconds until more will be.
        patience_left: The seconds for which a race will still wait for a second delivery to move.
    """

    def __init__(
        self,
        command: Command,
        stage: Stage,
        processes: Processes,
        tempo: Tempo,
        queues: Queues,
        attend: Callable[[], float],
        patience_left: Callable[[], float],
    ) -> None:
        self._command = command
        self._stage = stage
        self._processes = processes
        self._traffic = traffic = processes.traffic
        self._made = processes.deliveries
        self._tempo = tempo
        self._attend = attend
        self._patience_left = patience_left
        self.pace = Pace(
            processes.clock, tempo, traffic, processes.may_wait_elsewhere, stage.timeout
        )
        self.backlog = Backlog(traffic, queues, self.pace, stage, has_workers=bool(command.workers))
        self.time_left = stage.timeout
        self.has_looked_ahead = False
        # Time in which the command had ended, and the run only waited for quiet.
        self.seconds_waited = 0.0

    def for_rest(self, processes: list[Started]) -> None:
        await_rest(processes, self.pace.is_idle, at_most=self._stage.timeout / 4)

    def for_quiet(self) -> None:
        self.until(self._is_done)
        while lingering := self._processes.running():
            self.for_rest(lingering)
            if self._is_done():
                self.seconds_waited += time.monotonic() - self._quiet_since(self._made)
                break
            self.until(self._is_done)

    def for_the_queue(self, seconds: float) -> bool:
        """Until it is empty and the workers idle, or `seconds` bring no work. True if some came."""
        if not (self._processes.lasting() and self._traffic.keyspace.is_used):
            return False
        began = time.monotonic()

        def quiet_left() -> float:
            return seconds - self.pace.since(self._quiet_since(self._made))

        def is_over() -> bool:
            return self.backlog.is_over(
                self._is_done, self._processes.running(), began, quiet_left()
            )

        self.time_left += self.backlog.time_left
        self.until(is_over, quiet_left=quiet_left)
        self.time_left -= self.backlog.time_left
        return self._traffic.last_work > began

    def look_ahead(self) -> bool:
        """For a late retry, say. False if the programs turn out to write by the clock."""
        tempo, lasting = self._tempo, self._processes.lasting()
        if self._command.settle_was_given or not lasting:
            return True
        began = time.monotonic()
        if tempo.is_periodic:
            self._for_delayed_work(began)
            return True

        def quiet_for() -> float:
            return self.pace.since(self._quiet_since(self._made))

        def is_over() -> bool:
            worked_for = self.pace.since(began) - quiet_for()
            tempo.is_periodic = not self._stage.plan.faults and worked_for > LOOK_AHEAD
            if tempo.is_periodic or self.pace.is_upset:
                return True
            if not self._is_done():
                return False
            running = self._processes.running()
            if running and (quiet_for() < LOOK_AHEAD or not self.pace.is_idle(running)):
                return self.pace.is_stuck(running)
            self.has_looked_ahead = not running or not self.pace.count_polls()
            tempo.come_to_rest |= self.has_looked_ahead and not self._stage.plan.faults
            return True

        self.has_looked_ahead = False
        self.until(is_over, quiet_left=lambda: LOOK_AHEAD - quiet_for())
        if tempo.is_periodic:
            tempo.longest_delay = self.pace.delay_of_single_work(began)
        return not tempo.is_periodic

    def _for_delayed_work(self, began: float) -> None:
        """Quiet says nothing where there is a heartbeat, so wait as long as the baseline took."""

        def left() -> float:
            return delay + self._command.settle - self.pace.since(began)

        if delay := self._tempo.longest_delay:
            self.until(lambda: left() <= 0, quiet_left=left)
            self.for_quiet()

    def _is_done(self) -> bool:
        if not self.have_ended(self._made):
            return False
        self._processes.finish_writes(only_if_changed=True)
        return not self._processes.down()

    def have_ended(self, deliveries: list[Delivery], *, held: int = 0) -> bool:
        """They have exited, and what they set going is quiet, but for `held` requests."""
        if self._traffic.under_way > held or not all(x.has_exited.is_set() for x in deliveries):
            return False
        is_nothing_left = all(x.is_gone for x in deliveries) and all(
            x.is_gone for x in self._processes.lasting()
        )
        # A request may still be on its way in, from a command that did not wait for the reply.
        if is_nothing_left and (held or not self._traffic.waiters.clients):
            return True
        return self.pace.rested_since(self._quiet_since(deliveries)) >= self._command.settle

    def _quiet_since(self, deliveries: list[Delivery]) -> float:
        return max([self._traffic.last_work, *(each.exited_at for each in deliveries)])

    def until(
        self, condition: Callable[[], bool], quiet_left: Callable[[], float] | None = None
    ) -> None:
        """`quiet_left` gives the seconds of quiet that are still wanted. By default, to settle."""
        last_look, due_in = time.monotonic(), 0.0
        while not condition():
            since = max(self._quiet_since(self._made), self._traffic.waiters.stalled_since)
            most, processes = min(self._to_skip(quiet_left), due_in), self._processes
            if not all(each.has_exited.is_set() for each in self._made):
                self.pace.close_idle_connections(processes.running())
            self.pace.let_time_pass(
                processes.running(), processes.lasting(), idle_since=since, most=most
            )
            due_in = self._attend()
            now = time.monotonic()
            if self._traffic.waiters.stall_left is None:  # that wait is the suite's own
                self.time_left -= now - last_look
            last_look = now
            if self.time_left < 0 or self._traffic.guard.refusal:
                raise Over

    def _to_skip(self, quiet_left: Callable[[], float] | None) -> float:
        """Only a wait that the suite has brought about: a stall, a back-off, a race, quiet."""
        if (stall := self._traffic.waiters.stall_left) is not None:
            return stall
        racing = self._traffic.waiters.is_racing()
        awaited = self._made[-1:] if racing and len(self._made) > 1 else self._made
        if not all(each.has_exited.is_set() for each in awaited):
            if racing:
                return self._patience_left()
            return math.inf if self._traffic.left_unanswered else 0
        to_settle = self._command.settle - self.pace.rested_since(self._quiet_since(awaited))
        return max(to_settle, quiet_left()) if quiet_left and not racing else to_settle

    def for_the_end(self, processes: Sequence[Started], seconds: float = 0) -> None:
        """Of those that have been asked to stop. `seconds` are granted if they can be skipped."""
        began = last_step = time.monotonic()
        was_upset, seconds = self.pace.is_upset, max(seconds, _SECONDS_TO_STOP)
        while not all(each.is_gone for each in processes):
            left, skipped = seconds - self.pace.since(began), self.pace.skipped
            if left <= 0 or time.monotonic() - last_step > _SECONDS_TO_STOP:
                break
            self.pace.let_time_pass(self._processes.running(), [], idle_since=began, most=left)
            last_step = time.monotonic() if self.pace.skipped > skipped else last_step
        self.pace.is_upset = was_upset
