"""Waiting for programs without spending the time, wherever nothing outside them could tell."""

import math
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from agentidem_otel.recording.waiting import POLL_INTERVAL

from ...relay.traffic import Traffic
from ...relay.wire import Wire
from ...running.clock import Clock, Rest, rest_of
from ...running.programs import Process
from ..runs import MINUTES_LATER, Skips

# Seconds past their last work for which a server and its workers are watched at the end of a run.
# That wait also comes before their later redelivery, so the two are one length.
LOOK_AHEAD = MINUTES_LATER

# And for which a job that their queue still holds is awaited. Celery gives one back after an hour.
QUEUE_AHEAD = 4200.0

# The longer that nothing has happened, the longer between two looks, which take CPU time from the
# programs. This is the most, in seconds, and the share of the time since the last event.
LONGEST_NAP, _SHARE_FOR_A_NAP = 0.015, 1 / 10

_SHORTEST_STEP = 0.05
_SECONDS_TO_TELL = 0.5
# A longer one can look like a hang to a watchdog, such as gunicorn's. Then the next is tried.
_LONGEST_STEPS = (30.0, 5.0, 1.0, 0.0)
# How far a step may go past the end of a short blocking pop, as a share of the longest. A client
# that gives up by then is upset too.
_OVERSHOOT = 2 / 3
# With so many steps that each brought traffic and no work, they are polling something real.
_POLLS = 3
# After which a wait for a service, and work that shows nothing, are taken to go on for ever.
_SECONDS_TO_ANSWER, SECONDS_TO_REST = 2.0, 10.0
# About as long as Node and uvicorn keep an idle connection. A client's own timers are round.
_KEEP_ALIVE = 4.6


@dataclass
class Tempo:
    """What a suite has learned of how its programs bear a clock that jumps."""

    longest_step: float = _LONGEST_STEPS[0]
    # They write by the clock, with no delivery, so looking ahead would never end.
    is_periodic: bool = False
    # The seconds after its deliveries by which such a baseline had done all that did not recur.
    longest_delay: float = 0
    # A baseline ended with all of them idle. So one that keeps computing is slow, and is awaited.
    come_to_rest: bool = False
    # No request of theirs has come on an idle connection that the relay had closed.
    bear_closing: bool = True

    def slow_down(self) -> None:
        self.longest_step = next(each for each in _LONGEST_STEPS if each < self.longest_step)


class _Tally:
    """Seconds that were added at readings of our own clock. Any thread may read it."""

    def __init__(self) -> None:
        self.times: list[float] = []
        # Before each of those, and after the last.
        self.sums = [0.0]

    def add(self, moment: float, seconds: float) -> None:
        self.times.append(moment)
        self.sums.append(self.sums[-1] + seconds)

    def since(self, moment: float) -> float:
        last = len(self.sums) - 1
        return self.sums[last] - self.sums[bisect_left(self.times, moment, hi=last)]


class _Heard(NamedTuple):
    """What the services that keep real time have been sent."""

    connections: int
    received: dict[Wire, int]
    requests: int

    @classmethod
    def by(cls, traffic: Traffic) -> "_Heard":
        received = {x: x.received() for x in traffic.waiters.clients.copy() if not x.keeps_our_time}
        return cls(traffic.waiters.closed_elsewhere + len(received), received, traffic.requests)

    def is_more_than(self, earlier: "_Heard") -> bool:
        """To close a connection that was idle asks for nothing."""
        grown = (size > earlier.received.get(x, 0) for x, size in self.received.items())
        return self.connections > earlier.connections or any(grown)


class _LongStep(NamedTuple):
    """When it began, and how things stood then."""

    began: float
    requests: int
    lasting: list[Process]
    members: set[int]


class Pace:
    """For one run. A service's own clock cannot be moved, so a program that waits on one gets the
    real time.

    Args:
        may_wait_elsewhere: Whether the programs have a connection that the relay does not see.
        timeout: The run's. Programs that never rest must not use it up.
    """

    def __init__(
        self,
        clock: Clock,
        tempo: Tempo,
        traffic: Traffic,
        may_wait_elsewhere: Callable[[], bool],
        timeout: float,
    ) -> None:
        self._most_busy = math.inf if tempo.come_to_rest else min(SECONDS_TO_REST, timeout / 8)
        self.clock = clock
        self._tempo = tempo
        self._traffic = traffic
        self._waiters = traffic.waiters
        self._may_wait_elsewhere = may_wait_elsewhere
        # The clock's steps; and the real time in which the programs worked, or waited their turn.
        self._steps, self._busy = _Tally(), _Tally()
        self._hidden: set[float] = set()
        self._has_just_stepped = False
        self._work_seen = 0.0
        self._heard_before: _Heard | None = None
        # How many steps since their last work had them ask a service that keeps real time; and
        # whether that was ever more than a database.
        self.polls, self.polls_a_service = 0, False
        traffic.keyspace.skipped = lambda: clock.skipped
        # A process ended or a client gave up during a long step, with no work to account for that.
        self.is_upset = False
        self._held_up_at = -math.inf
        self._long_step: _LongStep | None = None

    @property
    def skipped(self) -> float:
        return self._steps.sums[-1]

    def skips(self) -> Skips:
        ahead = time.time() - time.monotonic()
        steps = zip(self._steps.times, pairwise(self._steps.sums), strict=False)
        shown = [(at, new - old) for at, (old, new) in steps if at not in self._hidden]
        times = tuple(round((at + ahead) * 1e6) for at, _ in shown)
        return Skips(times, tuple(accumulate((seconds for _, seconds in shown), initial=0.0)))

    def hide_steps_since(self, moment: float) -> float:
        """Leave them out of `skips`, as no wait of the programs' own. Gives their seconds."""
        self._hidden.update(each for each in self._steps.times if each >= moment)
        return self._steps.since(moment)

    def since(self, moment: float) -> float:
        """The seconds that have passed for the programs since that reading of our own clock."""
        return time.monotonic() - moment + self._steps.since(moment)

    def skipped_since(self, moment: float) -> float:
        return self._steps.since(moment)

    def rested_since(self, moment: float) -> float:
        """Those of them in which they had nothing to do. A busy machine does not add to these."""
        return self.since(moment) - min(self._busy.since(moment), self._most_busy)

    def delay_of_single_work(self, began: float) -> float:
        """The seconds from then to the last work whose name came only once since."""
        since = ([x for x in each if x > began] for each in list(self._traffic.work.values()))
        once = (times[0] for times in since if len(times) == 1)
        return max((self.since(began) - self.since(each) for each in once), default=0)

    def count_polls(self) -> int:
        """Ask while they are at rest. A heartbeat waits for nothing, so it is no poll."""
        if (latest := max(self._traffic.last_work, self._traffic.last_beat)) != self._work_seen:
            self._work_seen, self.polls, self._heard_before = latest, 0, None
        before, now = self._heard_before, _Heard.by(self._traffic)
        if before and now.is_more_than(before):
            self.polls, self._heard_before = self.polls + 1, None
            self.polls_a_service |= now.requests > before.requests
        return self.polls

    def can_skip(self, processes: Sequence[Process]) -> bool:
        """Ask while they are at rest."""
        is_allowed = self._tempo.longest_step > 0 and self.count_polls() < _POLLS
        is_allowed &= not self._traffic.keyspace.has_failed
        return is_allowed and not self._may_wait_elsewhere() and self.clock.reaches(processes)

    def is_stuck(self, processes: Sequence[Process]) -> bool:
        """Whether more time can pass only by itself."""
        if self._has_just_stepped:
            return False
        if self._may_wait_elsewhere():
            return self._seconds_without_event() > _SECONDS_TO_ANSWER
        if self.is_idle(processes):
            return not self.can_skip(processes) and self._has_been_held_up(_SECONDS_TO_TELL)
        if self._waiters.is_awaited():
            return self._has_been_held_up(_SECONDS_TO_ANSWER)
        return not self._tempo.come_to_rest and self._seconds_without_event() > SECONDS_TO_REST

    def _has_been_held_up(self, seconds: float) -> bool:
        """One look may catch a request that has just been sent, however long that took."""
        now = time.monotonic()
        if now - self._held_up_at > self._seconds_without_event():
            self._held_up_at = now
        return now - self._held_up_at > seconds

    def _seconds_without_event(self) -> float:
        return time.monotonic() - max([self._traffic.last_work, *self._steps.times[-1:]])

    def is_idle(self, processes: Sequence[Process]) -> bool:
        """Only the passing of time can give them something to do."""
        return self._look(processes)[1]

    def _look(self, processes: Sequence[Process]) -> tuple[Rest | None, bool]:
        """How they rest, if they do, and whether they are idle."""
        heard, was_awaited = self._waiters.heard(), self._waiters.is_awaited()
        rest = rest_of(processes, self._waiters.held_calls)
        if rest is None or was_awaited or self._may_wait_elsewhere():
            return rest, False
        return rest, not self._waiters.is_awaited() and self._waiters.heard() == heard

    def close_idle_connections(self, processes: Sequence[Process]) -> None:
        """As a server does, since a program that has finished may stay alive until then.

        Where nothing can wake them before that is due, it is done now, well ahead of any request.
        """
        waiters = self._waiters
        idle = {x: self.rested_since(since) for x, since in waiters.kept_alive.copy().items()}
        if not self._tempo.bear_closing or max(idle.values(), default=0) < _SHORTEST_STEP:
            return
        if waiters.is_racing() or waiters.stall_left is not None:  # those end by our own doing
            return
        rest, is_idle = self._look(processes)
        if rest is None:
            return
        asleep_for = rest.seconds if is_idle and self.clock.reaches(processes) else 0
        for client, seconds in idle.items():
            if seconds + asleep_for > _KEEP_ALIVE:
                waiters.close_if_idle(client)

    def _nap(self) -> None:
        seconds = self._seconds_without_event() * _SHARE_FOR_A_NAP
        time.sleep(min(max(POLL_INTERVAL, seconds), LONGEST_NAP))

    def let_time_pass(
        self,
        processes: Sequence[Process],
        lasting: Sequence[Process],
        *,
        idle_since: float,
        most: float,
    ) -> None:
        """To their next timer, or by a step that grows with the quiet, so that timers keep their
        order. Or else by a moment of real time. `lasting` are those of which no part should end
        meanwhile. With no `most`, only a timer is a reason to step.
        """
        self._has_just_stepped = False
        if not (processes and most > 0):
            self._nap()
            return
        began = time.monotonic()
        rest, is_idle = self._look(processes)
        if not (rest and is_idle and self.can_skip(processes)):
            self._nap()
            # If we were held up ourselves, nobody saw them rest.
            if (busy := time.monotonic() - began - (2 * LONGEST_NAP if rest else 0)) > 0:
                self._busy.add(began, busy)
            return
        self._look_for_a_kill()
        self._long_step = None
        if (stall := self._waiters.stall_left) is not None:  # it may have begun just now
            most = max(0, min(most, stall))
        elif most == math.inf and rest.seconds == math.inf:  # with no timer, it is no back-off
            self._nap()
            return
        most = min(most, QUEUE_AHEAD)
        step = min(max(_SHORTEST_STEP, self.since(idle_since) / 2), self._tempo.longest_step)
        may_upset = step > max(rest.seconds, _LONGEST_STEPS[-2])
        step = min(max(step, rest.seconds), most + POLL_INTERVAL, self._most_for_redis())
        keyspace, before = self._traffic.keyspace, _members(lasting if may_upset else [])
        waiting = (each for each in keyspace.blocked.copy() if not each.was_given_up)
        overshot = [each for each in waiting if keyspace.seconds_left(each) < step]
        began, heard = time.monotonic(), _Heard.by(self._traffic)
        held = self._waiters.held_calls
        if self._waiters.is_awaited() or not self.clock.skip(processes, step, held, rest):
            return
        # Before those pops are answered, so that this does not depend on who is quicker.
        if any(each.was_given_up for each in overshot) and not self._traffic.under_way:
            self.is_upset |= self._traffic.last_work < began
        self._steps.add(began, step)
        self._busy.add(began, time.monotonic() - began)
        self._heard_before, self._has_just_stepped = heard, True
        keyspace.note_change()
        if before and step > _LONGEST_STEPS[-2]:
            self._long_step = _LongStep(began, heard.requests, list(lasting), before)
            self._look_for_a_kill()

    def _look_for_a_kill(self) -> None:
        """After a long step, and again at their next rest, as a busy watchdog may be slow."""
        if (step := self._long_step) and step.members - _members(step.lasting):
            # A whole program that ends on a failed read has met no watchdog.
            has_asked = self._traffic.requests > step.requests
            gave_up = has_asked and not all(map(_is_alive, step.lasting))
            self.is_upset |= self._traffic.last_work < step.began and not gave_up
            self._long_step = None

    def _most_for_redis(self) -> float:
        """A pop must be answered before its client times out, and a lease renewed in time."""
        keyspace, overshoot = self._traffic.keyspace, self._tempo.longest_step * _OVERSHOOT
        pops = (
            keyspace.seconds_left(each) + (overshoot if each.seconds <= overshoot else 0)
            for each in keyspace.blocked.copy()
        )
        lives = (each.life / 2 for each in keyspace.look().values() if each.life > 0)
        return max(_SHORTEST_STEP, min((*pops, *lives), default=math.inf))


def _is_alive(process: Process) -> bool:
    return process.pid in process.members()


def _members(processes: Sequence[Process]) -> set[int]:
    return {member for each in processes for member in each.members()}
