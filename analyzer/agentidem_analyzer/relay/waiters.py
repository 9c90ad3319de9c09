"""Whether the command is waiting for the relay, and if so, whether the relay means it to."""

import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from agentidem_otel.recording.send import Send
from agentidem_otel.recording.waiting import POLL_INTERVAL

from .wire import Wire

# How long the command is given to act on one event of a stream, and on all of them.
_SECONDS_TO_ACT, _SECONDS_IN_ALL = 0.1, 3.0


class Waiting(Protocol):
    def has_ended(self, *, within: float = 0) -> bool:
        """Whether the client has stopped waiting for its reply."""


class Stall(NamedTuple):
    began: float
    seconds: float
    # It lasts up to so much longer, as far as that time can be skipped.
    extra: float = 0


class Waiters:
    def __init__(self) -> None:
        # The seconds for which the command has had nothing to do since a reading of our clock.
        self.rested_since: Callable[[float], float] = lambda moment: time.monotonic() - moment
        self.skipped_since: Callable[[float], float] = lambda _moment: 0
        self._lock = threading.Lock()
        self._stalled: dict[Waiting, Stall] = {}
        # Those whose request a race, or a late write, keeps waiting.
        self._kept: set[Waiting] = set()
        self._kept_calls: set[Send] = set()
        self._in_transit = self._closed = self.closed_elsewhere = 0
        self.is_racing: Callable[[], bool] = lambda: False
        self.listeners: list[socket.socket] = []
        # The command's open connections.
        self.clients: set[Wire] = set()
        # Those that are kept alive between two requests, and since when.
        self.kept_alive: dict[Wire, float] = {}
        # A request came on one that we had closed, which is a fault that nobody planned.
        self.closed_too_soon = False

    @contextmanager
    def in_transit(self) -> Iterator[None]:
        """Around the accepting of a connection, and around each request."""
        with self._lock:
            self._in_transit += 1
        try:
            yield
        finally:
            with self._lock:
                self._in_transit -= 1

    @contextmanager
    def keeping(self, client: Waiting) -> Iterator[None]:
        self._kept.add(client)
        try:
            yield
        finally:
            self._kept.discard(client)

    @contextmanager
    def keeping_call(self, write: Send) -> Iterator[None]:
        """The same for a write to a file or to SQLite, whose call waits for the tracer."""
        self._kept_calls.add(write)
        try:
            yield
        finally:
            self._kept_calls.discard(write)

    @property
    def held_calls(self) -> int:
        """How many of those a race is holding."""
        return len(self._kept_calls) if self.is_racing() else 0

    @contextmanager
    def stalling(self, client: Waiting, seconds: float, extra: float = 0) -> Iterator[Stall]:
        stall = self._stalled[client] = Stall(time.monotonic(), seconds, extra)
        try:
            yield stall
        finally:
            del self._stalled[client]

    def keep_alive(self, client: Wire) -> bool:
        """Wait for its next request. False if either side closes it first."""
        self.kept_alive[client] = time.monotonic()
        try:
            has_more = client.has_more()
        finally:
            is_open = self.kept_alive.pop(client, None) is not None
        if has_more and not is_open:
            self.closed_too_soon = True
        return has_more and is_open

    def close_if_idle(self, client: Wire) -> None:
        if self.kept_alive.pop(client, None) is not None:
            client.stop_writing()

    def note_closed(self, client: Wire) -> None:
        with self._lock:
            self._closed += 1
            self.closed_elsewhere += not client.keeps_our_time
        self.clients.discard(client)

    def heard(self) -> object:
        """It changes whenever the command sends anything."""
        return self._closed, sum(each.received() + 1 for each in list(self.clients))

    def is_awaited(self) -> bool:
        """Whether the command waits for something that the relay is not keeping from it."""
        kept = {*self._stalled, *(self._kept if self.is_racing() else ())}
        arrivals = select.poll()
        for each in self.listeners:
            arrivals.register(each, select.POLLIN)
        if arrivals.poll(0) or self._in_transit > len(kept):
            return True
        return any(each.awaits_an_answer() for each in self.clients.copy() - kept)

    @property
    def stalled_since(self) -> float:
        return max((each.began for each in list(self._stalled.values())), default=0)

    @property
    def stall_left(self) -> float | None:
        """The seconds until the first stall is over, if there is one."""
        stalls = list(self._stalled.values())
        return min(map(self.left_of, stalls), default=None)

    def left_of(self, stall: Stall) -> float:
        rested = self.rested_since(stall.began)  # first, or a step in between would end it early
        return self.length_of(stall) - rested

    def length_of(self, stall: Stall) -> float:
        return stall.seconds + min(stall.extra, self.skipped_since(stall.began))


class Pauses:
    """A stream is cut once the command has acted on an event, so it must not be sent too fast."""

    def __init__(self, waiters: Waiters, client: Waiting) -> None:
        self._waiters = waiters
        self._client = client
        self._left = _SECONDS_IN_ALL

    def for_a_write(self, is_awaited: Callable[[], bool]) -> None:
        """While the stream counts as in transit."""
        if self._left <= 0 or not is_awaited():
            return
        seconds, end = min(self._left, _SECONDS_TO_ACT), time.monotonic() + _SECONDS_IN_ALL
        with self._waiters.stalling(self._client, seconds) as stall:
            while is_awaited() and self._waiters.left_of(stall) > 0 and time.monotonic() < end:
                time.sleep(POLL_INTERVAL)
        # A command that never rests gets one long pause.
        self._left -= seconds if time.monotonic() < end else self._left
