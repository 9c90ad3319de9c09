"""Alerts wait in the state until their receiver has taken them.

A finding is queued in the transaction that marks it as told. Queued findings are then composed into
a message, which is saved before it is first sent. So after a crash the same message is sent again,
under the same key.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct

from ..durations import spell
from ..model import HOUR
from ..report import Finding
from ..state import State
from ..state.database import now, packed, unpacked
from ..state.findings import News

MOST_IN_A_MESSAGE = 500
_LONGEST_PAUSE = 60
_KEPT_AT_LEAST = 30 * 24 * HOUR
# So that a slow receiver does not keep the input from being read.
_SECONDS_FOR_SENDING = 5


class Alert(Struct, array_like=True):
    """`News` has the meaning of these fields."""

    key: str
    time: int
    finding_json: bytes

    @property
    def finding(self) -> Finding:
        return Finding.model_validate_json(self.finding_json)


class Message(Struct, array_like=True):
    key: str
    body: bytes


@dataclass
class NotTaken(Exception):
    why: str
    # It may be something about this one message, so the others are still tried.
    is_a_refusal: bool = False
    retry_after: float = 0


class Receiver(Protocol):
    # The option that names it.
    name: str

    def topic_of(self, finding: Finding) -> str:
        """Alerts are composed together only if they have one topic."""

    def compose(self, topic: str, alerts: list[Alert]) -> list[Message]:
        """Messages for all of these; or none, to have them wait."""

    def send(self, message: Message) -> None:
        """Raises `NotTaken`."""


@dataclass
class _Pause:
    """Twice as long after each failure."""

    seconds: float = 0
    until: float = 0

    def lengthen(self, at_least: float) -> None:
        self.seconds = min(max(0.5, 2 * self.seconds), _LONGEST_PAUSE)
        self.until = time.monotonic() + max(self.seconds, at_least)

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self.until


class Queue:
    """The alerts for one receiver."""

    def __init__(self, state: State, receiver: Receiver, warn: Callable[[str], None]) -> None:
        self.receiver = receiver
        self._state, self._warn = state, warn
        self._execute = state.database.execute
        self._pause = _Pause()
        self._refused: dict[int, _Pause] = {}
        # Those that could not be deleted yet, as on a full disk. Slack would show each resend.
        self._taken: set[int] = set()

    def __len__(self) -> int:
        select = "SELECT count(*) FROM alerts WHERE receiver = ?"
        return int(self._execute(select, [self.receiver.name]).fetchone()[0])

    def add(self, news: News) -> None:
        """Within the caller's transaction."""
        finding = news.finding.model_dump_json(exclude_defaults=True).encode()
        self._insert(self.receiver.topic_of(news.finding), Alert(news.key, news.time, finding))

    def deliver(self) -> None:
        deadline = time.monotonic() + _SECONDS_FOR_SENDING
        while True:
            self._send(deadline)
            with self._state.transaction():
                self._give_up_on_the_oldest()
                has_composed = self._compose()
            if not has_composed:
                return

    def _insert(self, topic: str, content: Alert | Message) -> None:
        row = (self.receiver.name, topic, isinstance(content, Message), now(), packed(content))
        self._execute("INSERT INTO alerts VALUES (NULL, ?, ?, ?, ?, ?)", row)

    def _compose(self) -> bool:
        """Not for a topic whose last message is still here, so that an outage ends in no flood."""
        name, has_composed = self.receiver.name, False
        topics = (
            "SELECT topic FROM alerts WHERE receiver = ? GROUP BY topic HAVING NOT max(is_composed)"
        )
        for [topic] in self._execute(topics, [name]).fetchall():
            select = "SELECT id, content FROM alerts WHERE receiver = ? AND topic = ? ORDER BY id"
            rows = self._execute(f"{select} LIMIT ?", (name, topic, MOST_IN_A_MESSAGE)).fetchall()
            if messages := self.receiver.compose(topic, [unpacked(x, Alert) for _, x in rows]):
                for message in messages:
                    self._insert(topic, message)
                self._delete([row for row, _ in rows])
                has_composed = True
        return has_composed

    def _send(self, deadline: float) -> None:
        select = "SELECT id, content FROM alerts WHERE receiver = ? AND is_composed ORDER BY id"
        for row, content in self._execute(select, [self.receiver.name]).fetchall():
            if row not in self._taken:
                is_due = self._pause.is_over and self._refused.get(row, self._pause).is_over
                if not is_due or time.monotonic() > deadline or not self._try(row, content):
                    continue
                self._taken.add(row)
            with self._state.transaction():
                self._delete([row])
            self._taken.remove(row)

    def _try(self, row: int, content: bytes) -> bool:
        try:
            self.receiver.send(unpacked(content, Message))
        except NotTaken as error:
            pause = self._refused.setdefault(row, _Pause()) if error.is_a_refusal else self._pause
            pause.lengthen(error.retry_after)
            self._warn(f"--{self.receiver.name}: {error.why}; the alert is kept, and sent again")
            return False
        self._pause = _Pause()
        self._refused.pop(row, None)
        return True

    def _delete(self, rows: list[int]) -> None:
        self._state.database.executemany("DELETE FROM alerts WHERE id = ?", zip(rows, strict=True))

    def _give_up_on_the_oldest(self) -> None:
        """Or a receiver that never comes back would fill the disk."""
        kept = max(self._state.retain, _KEPT_AT_LEAST)
        delete = "DELETE FROM alerts WHERE receiver = ? AND wall_time < ?"
        if self._execute(delete, (self.receiver.name, now() - kept)).rowcount:
            self._warn(f"--{self.receiver.name}: gave up on alerts not taken in {spell(kept)}")
