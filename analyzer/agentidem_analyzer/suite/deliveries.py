"""Calling the agent, once for each delivery, each in a sealed invocation."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Iterator

from agentidem_otel._context import Run
from agentidem_otel._invocation import Invocation, OpenInvocation
from agentidem_otel._ledger import new_id
from agentidem_otel._steps import Step, WaitUntil
from agentidem_otel.faults.plan import FaultPlan

from ..errors import AgentidemError
from .background import Work, started_work
from .deadline import Overdue
from .loops import Loop
from .trial import Subject

# Seconds to wait for what the agent leaves running: less for daemons, which often never end.
_LINGER = 2.0
_DAEMON_LINGER = 0.5


class Delivery:
    def __init__(self, subject: Subject, delivery_id: str, run: Run) -> None:
        self._subject = subject
        self._run = run
        self._invocation = Invocation(subject.name, delivery_id)
        self._work: list[Work] = []
        self._tasks: set[asyncio.Task[object]] = set()
        self.state: OpenInvocation | None = None
        self.error: BaseException | None = None
        self.left_running = 0

    def deliver(self, loop: Loop) -> None:
        self.state = self._run.delivery = self._invocation.open(self._run)
        token = started_work.set(self._work)
        try:
            result = self._call()
            if inspect.isawaitable(result):
                loop.run(self._await(result))
            else:
                for step in self._closing(blocks=True):
                    step.run()
        except BaseException as error:
            self.error, self.state.dead = error, True
            raise
        finally:
            started_work.reset(token)
            self._invocation.close(self.error)

    def _call(self) -> object:
        try:
            result = self._subject.call()
        except BaseException as error:
            self._caught(error)
            return None
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise AgentidemError(
                f"{self._subject.name} is a generator, so calling it runs nothing. "
                "Test a function that consumes it."
            )
        return result

    async def _await(self, result: Awaitable[object]) -> None:
        before = asyncio.all_tasks()
        try:
            await result
        except BaseException as error:
            self._caught(error)
        self._tasks = asyncio.all_tasks() - before
        for step in self._closing(blocks=False):
            await step.run_async()

    def _closing(self, *, blocks: bool) -> Iterator[Step]:
        yield self._linger()
        yield from self._invocation.settling(blocks=blocks)

    def _caught(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt | Overdue):
            raise error
        if not (isinstance(error, SystemExit) and not error.code):
            self.error = error

    def _linger(self) -> WaitUntil:
        """A write in the background is still this delivery's, and must not land in the next."""
        began = time.monotonic()

        def settled() -> bool:
            waited = time.monotonic() - began
            threads = [w for w in self._work if isinstance(w, threading.Thread) and w.is_alive()]
            futures = [
                w for w in self._work if not isinstance(w, threading.Thread) and not w.done()
            ]
            daemons = sum(t.daemon for t in threads) + sum(not t.done() for t in self._tasks)
            firm = len(futures) + sum(not t.daemon for t in threads)
            self.left_running = daemons + firm
            if firm or (self.state and self.state.running):
                return waited > _LINGER
            return not daemons or waited > _DAEMON_LINGER

        return WaitUntil(settled)


class Deliveries:
    """All the deliveries of one run. They share a delivery id."""

    def __init__(self, subject: Subject, plan: FaultPlan, run: Run, loop: Loop) -> None:
        self._subject = subject
        self._plan = plan
        self._run = run
        self._loop = loop
        self._delivery_id = new_id()
        self._abandoned = False
        self.made: list[Delivery] = []

    def _new(self) -> Delivery:
        self.made.append(Delivery(self._subject, self._delivery_id, self._run))
        return self.made[-1]

    def deliver_all(self) -> None:
        self._new().deliver(self._loop)
        while not self._abandoned and self._plan.delivers_again():
            self._new().deliver(self._loop)

    def abandon(self) -> None:
        """Whatever is left of a hung run may write nothing more."""
        self._abandoned = True
        for delivery in self.made:
            if delivery.state is not None:
                delivery.state.dead = True
        self._loop.abandon()
