"""A second delivery that runs while the first is held."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextvars import Context
from typing import Literal

from agentidem_otel._steps import TICK, WaitUntil

from .delivery import Delivery
from .loops import CallersLoop, SpareLoop
from .trial import Pace

_LEAST_GRACE = 0.25


class Race:
    """The step that holds a delivery. Order comes from operations; time only detects a block."""

    def __init__(
        self, held: Delivery, rival: Delivery, context: Context, pace: Pace, timeout: float
    ) -> None:
        self.rival = rival
        self.outcome: Literal["finished", "blocked"] | None = None
        self._held = held
        self._context = context
        self._grace = min(max(_LEAST_GRACE, 3 * pace.seconds), timeout / 3)
        # Past this it is polling for the lock, which is no progress.
        self._most_progress = 2 * (pace.operations + 1)
        self._ended = threading.Event()

    def run(self) -> None:
        blocks_its_loop = self._held.loop is asyncio._get_running_loop()
        self._start(None if blocks_its_loop else self._held.loop).run()

    async def run_async(self) -> None:
        await self._start(self._held.loop).run_async()

    def ended(self) -> bool:
        return self._ended.is_set()

    def _start(self, shared_loop: asyncio.AbstractEventLoop | None) -> WaitUntil:
        def deliver() -> None:
            try:
                self.rival.deliver(CallersLoop(shared_loop) if shared_loop else SpareLoop())
            except BaseException as error:
                self.rival.error = error
            finally:
                self._ended.set()

        # From the suite's context, so that it inherits nothing of the held delivery's.
        thread = threading.Thread(target=self._context.copy().run, args=(deliver,), daemon=True)
        self._context.copy().run(thread.start)
        return WaitUntil(self._released())

    def _released(self) -> Callable[[], bool]:
        progress, idle, last_look = -1, 0.0, time.monotonic()

        def released() -> bool:
            nonlocal progress, idle, last_look
            state, now = self.rival.state, time.monotonic()
            made = (
                min(2 * state.operation_count - state.running, self._most_progress) if state else -1
            )
            # A stall of the whole process counts for little: the rival could not run either.
            idle = idle + min(now - last_look, 3 * TICK) if made == progress and state else 0
            progress, last_look = made, now
            if self.ended() or (idle > self._grace and not self.rival.returned):
                self.outcome = "finished" if self.ended() else "blocked"
            return self.outcome is not None

        return released
