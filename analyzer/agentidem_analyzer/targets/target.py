"""The seam for a kind of agent. The suite gives work to a `Target`, and knows no more of it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

from opentelemetry.sdk.trace import TracerProvider

from agentidem_otel.channels.guard import Guard
from agentidem_otel.faults.plan import FaultPlan
from agentidem_otel.recording.context import RunContext
from agentidem_otel.recording.waiting import POLL_INTERVAL, WaitUntil

from ..world.discovery import Discovery
from .runs import RaceOutcome, RunPlan, RunRecord, Steps


class StartAgain(Exception):
    """The run may have failed through the suite's own fault, which has been put right."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """What one run gives its target."""

    plan: RunPlan
    faults: FaultPlan
    provider: TracerProvider
    run: RunContext
    guard: Guard
    # The target tells it of all that the agent touches.
    discovery: Discovery
    # By step. All the deliveries of one share it, as a queue's redeliveries do.
    delivery_ids: tuple[str, ...]
    timeout: float
    # Seconds for which a race holds its first delivery. They are not taken from the timeout.
    hold: float


class Deliveries(Protocol):
    """All the deliveries of one run."""

    def in_time(self, work: Callable[[], None]) -> bool:
        """Do the work, which calls `deliver`. False if it had to be ended."""

    def deliver(self, step: int) -> bool:
        """Make one, wait for all that it sets going, and say whether it succeeded."""

    def move_the_clock(self, seconds: float) -> None:
        """The agent's and its Redis keys', if that can be done. Spans and services keep theirs."""

    def race(self, hold: float) -> "Race":
        """For the delivery whose write is starting now."""

    def describe(self, record: RunRecord) -> RunRecord:
        """Add how they ended."""


class Target(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def steps(self) -> Steps: ...

    def deliveries(self, stage: Stage) -> AbstractContextManager[Deliveries]:
        """When the block ends, nothing more of the run is sent."""


class Race(ABC):
    """A `Wait` that holds one delivery while a second runs, until that ends or is blocked.

    The order of the two never depends on timing. The clock only serves to notice a block.

    Args:
        patience: The seconds at rest and without progress that count as a block.
    """

    def __init__(self, stage: Stage, *, hold: float, patience: float) -> None:
        self.is_holding = False
        self._hold = hold
        self._patience = min(patience, stage.timeout / 3)
        self._most_patience = stage.timeout / 3
        # With more operations than the baseline had, it is polling for a lock.
        self._most_progress = 2 * (stage.plan.baseline.operations + 1)
        self._last_progress: int | None = None
        self._last_look = time.monotonic()
        self._skipped = 0.0
        # Since its last progress: the real seconds, and those for which it has rested.
        self._waited = self._idle = 0.0
        self._reason: Literal["finished", "blocked"] | None = None

    def run(self) -> None:
        with self.holding():
            try:
                self._hold_time().run()
            finally:
                self.start(caller_blocks=True)
            WaitUntil(self._is_due).run()

    async def run_async(self) -> None:
        with self.holding():
            try:
                await self._hold_time().run_async()
            finally:  # the second delivery comes even if the first gives up waiting
                self.start(caller_blocks=False)
            await WaitUntil(self._is_due).run_async()

    @contextmanager
    def holding(self) -> Iterator[None]:
        self.is_holding = True
        try:
            yield
        finally:
            self.is_holding = False

    def _hold_time(self) -> WaitUntil:
        end = time.monotonic() + self._hold
        return WaitUntil(lambda: self.is_called_off() or time.monotonic() >= end)

    def _is_due(self) -> bool:
        if self.is_called_off():
            return True
        progress, now, skipped = self.progress(), time.monotonic(), self.skipped()
        progress = progress and min(progress, self._most_progress)
        # A long gap between two looks means that the whole process stalled, and the second
        # delivery with it, so it counts only as a short one.
        gap = min(now - self._last_look, 3 * POLL_INTERVAL)
        # On a busy machine it may only be slow. One that spins on a lock is given up on in the end.
        is_spinning = self._waited > self._most_patience
        is_at_rest = is_spinning or not self.is_computing()
        if progress is None or progress != self._last_progress:
            self._waited = self._idle = 0.0
        else:
            self._waited += gap
            self._idle += gap * is_at_rest + skipped - self._skipped
        self._last_progress, self._last_look, self._skipped = progress, now, skipped
        if is_at_rest and self.has_ended():
            self._reason = "finished" if is_spinning or not self.is_computing() else None
        elif is_at_rest and (is_spinning or self._idle > self._patience):
            self._reason = None if self.has_returned() else "blocked"
        return self._reason is not None

    @property
    def patience_left(self) -> float:
        """No seconds until the second delivery has started. Any thread may ask."""
        if self._last_progress is None:
            return 0
        return self._patience - (self.skipped() - self._skipped) - self._idle

    def outcome(self) -> RaceOutcome:
        return RaceOutcome(second_delivery=self._reason, error=self.error(), held_for=self._hold)

    def is_called_off(self) -> bool:
        return False

    def skipped(self) -> float:
        """The seconds by which the agent's clock has been moved."""
        return 0

    @abstractmethod
    def is_computing(self) -> bool:
        """The second delivery is on a processor, or waiting for one."""

    @abstractmethod
    def start(self, *, caller_blocks: bool) -> None:
        """Start the second delivery. The other methods speak of that one."""

    @abstractmethod
    def progress(self) -> int | None:
        """How many of its operations have begun, plus how many have ended. None until it starts."""

    @abstractmethod
    def has_returned(self) -> bool:
        """Its own work is over, so it cannot be blocked."""

    @abstractmethod
    def has_ended(self) -> bool:
        """So has all that it set going."""

    @abstractmethod
    def error(self) -> str | None: ...
