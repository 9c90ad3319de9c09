"""One run of a server: its replicas, and the deliveries that its sender makes to them."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from agentidem_otel.faults.scenarios import Redelivery
from agentidem_otel.recording.waiting import POLL_INTERVAL

from ...relay.server import Relay
from ...running.clock import rest_of
from ...running.programs import name_of
from ..command.deliveries import BrokeDown, Lessons, Run
from ..command.pace import LONGEST_NAP, SECONDS_TO_REST
from ..command.started import Started
from ..command.waits import Over
from ..target import Stage
from .definition import Server
from .post import Post
from .replicas import NotReady, Replica, free_port, is_taken, with_port
from .routine import Routine
from .senders import Message
from .steps import NotInTheReply

_TRIES_FOR_A_PORT = 3
_SECONDS_TO_REPLY = 0.3
_SECONDS_TO_POLL = 1.0
# What a platform such as Kubernetes allows after SIGTERM.
_SECONDS_TO_DRAIN = 30.0
# Of the clock, in seconds. gunicorn kills a worker that is silent for 30. An idle one of its own
# reports after 15, and one of uvicorn's only at each tenth step.
_STEPS_UNDER_A_WATCHDOG = (10.0, 2.5)


class Served(Run):
    """A replica is a worker whose jobs come over HTTP."""

    def __init__(self, server: Server, stage: Stage, relay: Relay, lessons: Lessons) -> None:
        super().__init__(server, stage, relay, lessons)
        self._farewell = lessons.farewell
        self._routine = Routine(self.processes, lessons.farewell)
        self._tempo = lessons.tempo
        self._server = server
        self._replicas: list[Replica] = []
        self.posts: list[Post] = []
        # Why the run could not go on, with the server's last output.
        self.breakdown: str | None = None
        self._lost_tries = [0] * len(server.steps)
        self._last_look = time.monotonic(), 0.0
        # Only then can it find a note that it has left with a service.
        self._asks_at_start = True
        self.traffic.set_apart = self._routine.set_apart
        self.processes.variables |= server.sender.environment
        self.processes.before_a_crash = self._let_replies_out

    def in_time(self, work: Callable[[], None]) -> bool:
        if not self._farewell.is_wanted:
            return super().in_time(work)
        with suppress(Over):
            self.prepare()
            self.has_finished = True
        return self.has_finished

    def restart_if_of_use(self) -> bool:
        """A server that has given up on a write may take it up again when it next starts.

        A retry that waits in its memory comes first. If that could not be awaited, the doubt stays.
        """
        struck = [x.process for x in self._replicas if x.process is self.traffic.left_unanswered]
        if not (struck and (self.waits.has_looked_ahead or self._server.settle_was_given)):
            return False
        self._stop(struck)
        self.processes.finish_writes(only_if_changed=True)
        # If it has noted nothing, a start would find what it finds after a crash at that write.
        noted = self.traffic.has_written_since_the_fault
        if is_of_use := noted(to_a_store=True) or (self._asks_at_start and noted(to_a_store=False)):
            self.waits.for_quiet()  # which starts it again
        return is_of_use

    def prepare(self) -> None:
        faults = self.stage.faults.faults
        races = sum(each.scenario.redelivery is Redelivery.CONCURRENT for each in faults)
        self.processes.is_starting = True
        # One at a time, as two that migrate a new database at once may fail.
        for _ in range(min(self._server.replicas, 1 + races)):
            self._replicas.append(self._ready_replica())
            self.processes.servers.append(self._replicas[-1].process)
        self._spare_the_watchdog()
        self._tell_polls_from_migrations()
        super().prepare()
        # One that asked for a database's lock in vain would hide that process's next commit.
        self.processes.finish_writes(only_if_changed=False)
        self.processes.writes_of(self._replicas[0].process).count_from_here(
            learns=None if faults else self._lessons.habits,
            follows=self._lessons.habits if faults and races == len(faults) else None,
        )
        self.processes.is_starting = False
        traffic = self.traffic
        is_unseen = bool(traffic.unjudged) or self.processes.may_wait_elsewhere()
        self._asks_at_start = is_unseen or traffic.requests > traffic.local_writes

    def _spare_the_watchdog(self) -> None:
        """A server of several processes may have one."""
        if sum(name != "sh" for name in self._replicas[0].process.names_of_members()) > 1:
            tempo = self._tempo
            allowed = (each for each in _STEPS_UNDER_A_WATCHDOG if each <= tempo.longest_step)
            tempo.longest_step = next(allowed, tempo.longest_step)

    def _tell_polls_from_migrations(self) -> None:
        """Both may take a database's lock and commit nothing, but only a poll does it again."""
        processes, pace = self.processes.lasting(), self.waits.pace
        self.processes.forget_polls()
        began = time.monotonic()
        while (left := _SECONDS_TO_POLL - pace.since(began)) > 0:
            pace.let_time_pass(processes, [], idle_since=began - _SECONDS_TO_POLL, most=left)
        self.waits.for_rest(processes)

    def _ready_replica(self) -> Replica:
        for tries_left in reversed(range(_TRIES_FOR_A_PORT)):
            port = free_port()
            self.stage.discovery.given_ports.add(str(port))
            process = self.processes.start(
                with_port(self._server.program, port), {"PORT": str(port)}
            )
            replica = Replica(process, port)
            try:
                self._await_ready(replica)
            except NotReady as what:
                process.kill()
                if not (tries_left and is_taken(port)):
                    self._break_down(f"{self._which_server()} {what}{process.tail()}")
            else:
                break
            finally:
                replica.stop_knocking()
        return replica

    def _which_server(self) -> str:
        name = name_of(self._server.program)
        if self.processes.is_starting and self._replicas:
            return f"If only one can run at a time, give --replicas 1. A second {name}"
        return name if self.processes.is_starting else f"After its crash, {name}"

    def _await_ready(self, replica: Replica) -> None:
        process = replica.process
        replica.await_serving(self.stage.timeout, self.traffic.guard)
        self.processes.listening.add(replica.listeners[replica.port])
        replica.keeps_our_time = self.processes.clock.is_kept_by(replica.listeners[replica.port])
        self.waits.for_rest([process])
        if process.has_stopped:
            raise NotReady(f"{process.ending} as soon as it listened.")

    def _break_down(self, why: str) -> NoReturn:
        self.breakdown = why
        self.traffic.failures.add(" ".join(why.split()))
        raise BrokeDown

    def deliver(self, step: int) -> bool:
        faults = self.stage.faults.faults
        if any(each.fired and each.scenario.redelivery is Redelivery.LATE for each in faults):
            # At once it meets state that is stale. Minutes later, its id may have been forgotten.
            if step < len(self._server.steps) - 1:
                self._deliver(step)
            self.waits.look_ahead()
        return self._deliver(step)

    def _deliver(self, step: int) -> bool:
        self._lost_tries[step] += self.stage.faults.takes_first_try(step)
        before = len(self.posts)
        super().deliver(step)
        if is_accepted := any(each.was_accepted for each in self.posts[before:]):
            for crash in self.processes.crashes:  # its sender has heard all that it needs
                crash.redelivered |= crash.fired
        return is_accepted

    def send(self) -> Post:
        server, step = self._server, self.step
        earlier = [each for each in self.posts if each.step == step]
        replies = {x.step: x.reply for x in reversed(self.posts) if x.was_accepted}
        try:
            request = server.steps[step].filled(replies)
        except NotInTheReply as error:
            self._break_down(f"{server.steps[step].name} could not be delivered: {error}.")
        # A load balancer sends one that races to another process.
        replica = self._replicas[self.races_holding % len(self._replicas)]
        message = Message(
            method=request.method,
            url=replica.url + request.path,
            headers=request.headers,
            body=request.body,
        )
        signed = server.sender.sign(
            message,
            delivery_id=f"{server.seed} {step}",
            retry=len(earlier) + self._lost_tries[step],
            reason=earlier[-1].reason_to_retry if earlier else "unreachable",
            now=time.time() + (self.processes.clock.skipped if replica.keeps_our_time else 0),
        )
        self.posts.append(Post(replica, signed, step))
        return self.posts[-1]

    def attend(self) -> float:
        super().attend()
        for place, replica in enumerate(self._replicas):
            if replica.process.has_stopped:
                self.note_restart(replica.process)
                self._routine.note_restart()
                self._replicas[place] = self._ready_replica()
                self.processes.servers[place] = self._replicas[place].process
                self.traffic.last_work = time.monotonic()
        return self._retry_if_too_slow()

    def _retry_if_too_slow(self) -> float:
        """Once for each step. Not in the baseline, which shows what one delivery does.

        Gives the seconds that its sender will still wait.
        """
        patience = self._server.sender.patience
        # A long gap between two looks means that the machine stalled, which counts for little.
        now, skipped = time.monotonic(), self.waits.pace.skipped
        passed = min(now - self._last_look[0], 2 * LONGEST_NAP) + skipped - self._last_look[1]
        self._last_look = now, skipped
        tries = [each for each in self.posts if each.step == self.step]
        if not (patience and tries and self.stage.plan.faults) or self.races:
            return math.inf
        if tries[-1].status or tries[-1].is_gone or any(each.was_given_up for each in tries):
            return math.inf
        tries[-1].waited += passed
        if tries[-1].waited > patience:
            tries[-1].was_given_up = True
            self.start_delivery()
        return patience - tries[-1].waited

    def close(self) -> None:
        try:
            self.processes.is_over = True
            if self.has_finished:
                self._stop([each.process for each in self._replicas])
        finally:
            super().close()
        is_baseline = not self.stage.plan.faults
        self.must_start_again |= self._routine.learn_the_farewell(is_baseline=is_baseline)

    def _stop(self, processes: list[Started]) -> None:
        """As a deploy does. A server may wait a while, and then flush what it holds."""
        self._routine.stopping += processes
        for each in processes:
            each.ask_to_stop()
        self.waits.for_the_end(processes, _SECONDS_TO_DRAIN * (not self._tempo.is_periodic))
        for each in processes:
            each.kill()

    def _let_replies_out(self) -> None:
        """Whether a reply that waits for nothing gets out must not be left to chance."""
        clock, left = self.processes.clock, _SECONDS_TO_REPLY
        end = time.monotonic() + SECONDS_TO_REST
        while left > 0 and time.monotonic() < end:
            if not (owing := [each.process for each in self.posts if not each.is_gone]):
                return
            rest, looked_at = rest_of(owing, held=sys.maxsize), time.monotonic()
            if rest and rest.seconds > left and clock.reaches(owing):
                return  # nothing will wake it in that time
            time.sleep(POLL_INTERVAL if rest is None else LONGEST_NAP)
            left -= time.monotonic() - looked_at if rest else 0
