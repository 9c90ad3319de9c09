"""One call of the agent, in a sealed invocation."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Iterator
from typing import Any
from weakref import WeakSet

from agentidem_otel._context import Run
from agentidem_otel._invocation import Invocation, OpenInvocation
from agentidem_otel._owned import is_done
from agentidem_otel._steps import Step, WaitUntil, due, postponed
from agentidem_otel.internal.errors import SimulatedCrash

from ..errors import AgentidemError
from .background import Work, started_work
from .deadline import Overdue
from .loops import Loop
from .trial import Pace, Subject

# Seconds to wait for what the agent leaves running: less for what the baseline left too.
LINGER = 2.0
_BRIEF_LINGER = 0.25

_deliveries: WeakSet[Any] = WeakSet()


class Delivery:
    def __init__(self, subject: Subject, delivery_id: str, run: Run, pace: Pace) -> None:
        self._pace = pace
        self._subject = subject
        self._run = run
        self._invocation = Invocation(subject.name, delivery_id)
        self._work: list[Work] = []
        self._tasks: set[asyncio.Task[object]] = set()
        self.state: OpenInvocation | None = None
        self.error: BaseException | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        self.returned = False

    def deliver(self, loop: Loop) -> None:
        self.state = self._run.delivery = self._invocation.open(self._run)
        self.state.by_suite = True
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
            for _ in due(self.state):  # a late write must not land in a later run
                pass
            raise
        else:
            if self.state.dead:  # whatever the agent made of the crash
                self.error = SimulatedCrash()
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
        self.loop = asyncio.get_running_loop()
        _deliveries.add(asyncio.current_task())
        before = asyncio.all_tasks()
        try:
            await result
        except BaseException as error:
            self._caught(error)
        self._tasks = {t for t in asyncio.all_tasks() - before if t not in _deliveries}
        for step in self._closing(blocks=False):
            await step.run_async()

    def _closing(self, *, blocks: bool) -> Iterator[Step]:
        self.returned = True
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
            left = self.left_running()
            late = sum(owner is self.state for owner, _ in postponed)
            if self.unsettled(self._pace.left_running) or (
                self.state and self.state.running > late
            ):
                return waited > LINGER
            return not left or waited > _BRIEF_LINGER

        return WaitUntil(settled)

    def unsettled(self, permanent: int) -> bool:
        """Work is left beyond the daemon threads and tasks that the agent always keeps."""
        left = self.left_running()
        daemons = sum(isinstance(w, asyncio.Task) or getattr(w, "daemon", False) for w in left)
        return len(left) > min(daemons, permanent)

    def left_running(self) -> list[Any]:
        return [work for work in (*self._work, *self._tasks) if not is_done(work)]
