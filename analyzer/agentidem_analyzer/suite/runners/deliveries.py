"""Calling the agent in this process: one delivery, a race of two, and all those of one run."""

import asyncio
import inspect
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextvars import Context, copy_context
from pathlib import Path
from typing import Literal

import agentidem_otel
from agentidem_otel.internal.errors import SimulatedCrash, describe
from agentidem_otel.internal.harness import (
    POLL_INTERVAL,
    FaultPlan,
    RunContext,
    SuiteInvocation,
    Wait,
    WaitUntil,
    callers_invocation,
    drain,
    is_done,
    new_delivery_id,
    running_loop,
    was_injected,
)

from ...errors import AgentidemError
from ..runs import BaselineProfile, DeliveryOutcome, Ending, JobsLeft, RaceOutcome, RunPlan
from .agent import Agent
from .background import Work, started_work
from .deadline import Overdue
from .loops import CallersLoop, Loop, SpareLoop

# Seconds to wait for the jobs that a delivery leaves running; fewer if the baseline left them too.
_WAIT_FOR_JOBS = 2.0
_WAIT_FOR_PERMANENT_JOBS = 0.25
# The fewest seconds without progress after which a second delivery counts as blocked.
_LEAST_PATIENCE = 0.25

# By this name a delivery tells another delivery's task from the tasks that the agent starts.
_DELIVERY_TASK = "agentidem-delivery"
_OUR_FOLDERS = (str(Path(agentidem_otel.__file__).parent), str(Path(__file__).parents[2]))


class Delivery:
    """One call of the agent, in a sealed invocation."""

    def __init__(self, agent: Agent, plan: RunPlan, run: RunContext, delivery_id: str) -> None:
        self._agent = agent
        self._plan = plan
        self._run = run
        self._delivery_id = delivery_id
        self._work: list[Work] = []
        self._tasks: set[asyncio.Task[object]] = set()
        self._sealed = False
        self._timed_out = False
        self.invocation: SuiteInvocation | None = None
        self.error: BaseException | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        # The agent's own function has ended. Its background jobs may go on after that.
        self.has_returned = False
        self.seconds_waited_for_jobs = 0.0

    def deliver(self, loop: Loop) -> None:
        invocation = SuiteInvocation(
            name=self._agent.name,
            delivery_id=self._delivery_id,
            run=self._run,
            separates_invocations=self._plan.separates_invocations,
        )
        self.invocation = self._run.latest_invocation = invocation
        invocation.enter()
        token = started_work.set(self._work)
        try:
            result = self._call()
            if inspect.isawaitable(result):
                loop.run(self._await(result, invocation))
            else:
                for wait in self._waits_before_sealing(invocation):
                    wait.run()
        except BaseException as error:
            self.error = error
            self._timed_out |= isinstance(error, Overdue)
            invocation.killed = True
            invocation.late_writes.clear()
            raise
        else:
            if invocation.killed:  # even if the agent caught the crash
                self.error = SimulatedCrash()
        finally:
            started_work.reset(token)
            invocation.seal(self.error)
            self._sealed = True

    def abandon(self) -> None:
        """Whatever is left of it may write nothing more."""
        self._timed_out |= not self._sealed
        if self.invocation is not None:
            self.invocation.killed = True

    def outcome(self) -> DeliveryOutcome:
        jobs_left = self._jobs_left()
        if self._timed_out:
            return DeliveryOutcome(ending=Ending.TIMED_OUT, jobs_left=jobs_left)
        if self.error is None:
            return DeliveryOutcome(ending=Ending.RETURNED, jobs_left=jobs_left)
        if isinstance(self.error, SimulatedCrash):
            return DeliveryOutcome(ending=Ending.KILLED, jobs_left=jobs_left)
        return DeliveryOutcome(
            ending=Ending.RAISED,
            error=_explain(self.error),
            error_was_injected=was_injected(self.error),
            jobs_left=jobs_left,
        )

    def _call(self) -> object:
        try:
            result = self._agent.call()
        except BaseException as error:
            self._caught(error)
            return None
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise AgentidemError(
                f"{self._agent.name} is a generator, so calling it runs nothing. "
                "Test a function that consumes it."
            )
        return result

    async def _await(self, result: Awaitable[object], invocation: SuiteInvocation) -> None:
        self.loop = asyncio.get_running_loop()
        if task := asyncio.current_task():
            task.set_name(_DELIVERY_TASK)
        before = asyncio.all_tasks()
        try:
            await result
        except BaseException as error:
            self._caught(error)
        started = asyncio.all_tasks() - before
        self._tasks = {task for task in started if task.get_name() != _DELIVERY_TASK}
        for wait in self._waits_before_sealing(invocation):
            await wait.run_async()

    def _caught(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt | Overdue):
            raise error
        if not (isinstance(error, SystemExit) and not error.code):
            self.error = error

    def _waits_before_sealing(self, invocation: SuiteInvocation) -> Iterator[Wait]:
        """A write in the background is still this delivery's, and must not land in the next."""
        self.has_returned = True
        returned_at = time.monotonic()

        def waited_enough() -> bool:
            waited = time.monotonic() - returned_at
            left = self._jobs_left()
            # A late write counts as running, but will run only after this wait.
            is_busy = invocation.running > len(invocation.late_writes)
            if is_busy or left.exceed(self._plan.baseline.permanent_jobs):
                return waited > _WAIT_FOR_JOBS
            return not left.total or waited > _WAIT_FOR_PERMANENT_JOBS

        yield WaitUntil(waited_enough)
        if self._jobs_left().total:
            self.seconds_waited_for_jobs = time.monotonic() - returned_at
        yield from drain(invocation.late_writes)

    def _jobs_left(self) -> JobsLeft:
        left = [job for job in (*self._work, *self._tasks) if not is_done(job)]
        daemons = [j for j in left if isinstance(j, asyncio.Task) or getattr(j, "daemon", False)]
        return JobsLeft(total=len(left), daemons=len(daemons))


def _explain(error: BaseException) -> str:
    """The error, and the innermost line outside this project that it passed through."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith((*_OUR_FOLDERS, "<")):
            return f"{describe(error)} ({frame.filename}:{frame.lineno})"
    return describe(error)


class Race:
    """A `Wait` that holds one delivery while a second runs, until that ends or is blocked.

    The order of the two never depends on timing. The clock only serves to notice a block.
    """

    def __init__(
        self,
        *,
        held: Delivery,
        second: Delivery,
        context: Context,
        baseline: BaselineProfile,
        timeout: float,
    ) -> None:
        self._held = held
        self._second = second
        self._context = context
        self._patience = min(max(_LEAST_PATIENCE, 3 * baseline.seconds), timeout / 3)
        # Progress is the starts and ends of operations. With more of them than the baseline had,
        # the second delivery is polling for a lock, which is no progress.
        self._most_progress = 2 * (baseline.operations + 1)
        self._ended = threading.Event()
        self._released_as: Literal["finished", "blocked"] | None = None

    def run(self) -> None:
        blocks_its_loop = self._held.loop is running_loop()
        self._start(None if blocks_its_loop else self._held.loop).run()

    async def run_async(self) -> None:
        await self._start(self._held.loop).run_async()

    def ended(self) -> bool:
        return self._ended.is_set()

    def outcome(self) -> RaceOutcome:
        error = self._second.error
        return RaceOutcome(
            second_delivery=self._released_as, error=None if error is None else describe(error)
        )

    def _start(self, shared_loop: asyncio.AbstractEventLoop | None) -> WaitUntil:
        def deliver() -> None:
            try:
                self._second.deliver(CallersLoop(shared_loop) if shared_loop else SpareLoop())
            except BaseException as error:
                self._second.error = error
            finally:
                self._ended.set()

        # From the suite's context, so that it inherits nothing of the held delivery's.
        thread = threading.Thread(target=self._context.copy().run, args=(deliver,), daemon=True)
        self._context.copy().run(thread.start)
        return WaitUntil(self._release_condition())

    def _progress(self) -> int | None:
        """None until the second delivery has begun."""
        invocation = self._second.invocation
        if invocation is None:
            return None
        return min(2 * invocation.operation_count - invocation.running, self._most_progress)

    def _release_condition(self) -> Callable[[], bool]:
        last_progress: int | None = None
        last_look = time.monotonic()
        idle = 0.0

        def is_released() -> bool:
            nonlocal last_progress, last_look, idle
            progress, now = self._progress(), time.monotonic()
            if progress is None or progress != last_progress:
                idle = 0.0
            else:
                # A long gap between two looks means that the whole process stalled, and the
                # second delivery with it, so it counts only as a short one.
                idle += min(now - last_look, 3 * POLL_INTERVAL)
            last_progress, last_look = progress, now
            if self.ended():
                self._released_as = "finished"
            elif idle > self._patience and not self._second.has_returned:
                self._released_as = "blocked"
            return self._released_as is not None

        return is_released


class Deliveries:
    """All the deliveries of one run. They share a delivery id, as a queue's redeliveries do."""

    def __init__(self, agent: Agent, plan: RunPlan, run: RunContext, loop: Loop) -> None:
        self._agent = agent
        self._plan = plan
        self._run = run
        self._loop = loop
        self._delivery_id = new_delivery_id()
        self._abandoned = False
        self._made: list[Delivery] = []
        self._races: list[Race] = []

    def deliver_all(self, faults: FaultPlan) -> None:
        self._context = copy_context()
        while not self._abandoned:
            delivery = self._new_delivery()
            delivery.deliver(self._loop)
            races_over = WaitUntil(lambda: all(race.ended() for race in self._races))
            if delivery.loop:  # a second delivery may be on this loop, which must keep turning
                self._loop.run(races_over.run_async())
            else:
                races_over.run()
            if not faults.take_redelivery(delivery_failed=delivery.error is not None):
                return

    def start_race(self) -> Race:
        invocation = callers_invocation()
        held = next((each for each in self._made if each.invocation is invocation), self._made[-1])
        race = Race(
            held=held,
            second=self._new_delivery(),
            context=self._context,
            baseline=self._plan.baseline,
            timeout=self._agent.timeout,
        )
        self._races.append(race)
        return race

    def abandon(self) -> None:
        """End a run that has hung."""
        self._abandoned = True
        for delivery in self._made:
            delivery.abandon()
        self._loop.abandon()

    def outcomes(self) -> list[DeliveryOutcome]:
        return [delivery.outcome() for delivery in self._made]

    def race_outcomes(self) -> list[RaceOutcome]:
        return [race.outcome() for race in self._races]

    def seconds_waited_for_jobs(self) -> float:
        return sum(delivery.seconds_waited_for_jobs for delivery in self._made)

    def _new_delivery(self) -> Delivery:
        delivery = Delivery(self._agent, self._plan, self._run, self._delivery_id)
        self._made.append(delivery)
        return delivery
