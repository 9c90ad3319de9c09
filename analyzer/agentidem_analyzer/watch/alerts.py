"""Alerts wait in the state until their receiver has taken them.

A finding is queued in the transaction that marks it as told. Queued findings are then composed into
a message, which is saved before it is first sent. So after a crash the same message is sent again,
under the same key.

No message holds up another. One that has not been tried goes first, one that is slow is left to
finish in the background, and one of several alerts that keeps failing is cut in two.

The one exception is a retraction, which waits until its alerts have gone. If it is certain that the
receiver has seen none of them, they are dropped, and so is the retraction.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Protocol

from msgspec import Struct

from ..model.report import Finding
from ..state import State
from ..state.database import now, packed, unpacked
from ..state.findings import RETRACTIONS, Alert, News
from .sending import Failure, NotTaken, in_the_background

MOST_IN_A_MESSAGE = 500
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 60
# So that a slow receiver keeps neither the input from being read, nor another receiver waiting.
_SECONDS_FOR_SENDING, _SECONDS_FOR_A_REPLY = 5, 1
_MOST_AT_ONCE = 8
_TRIES_BEFORE_A_CUT = 3
# Enough to get from a full message to one alert. More would make a flood of an outage.
_MOST_CUTS_IN_VAIN = MOST_IN_A_MESSAGE.bit_length()


class Message(Struct, array_like=True):
    key: str
    body: bytes
    alerts: list[Alert] = []


class Receiver(Protocol):
    # The option that names it.
    name: str

    def topic_of(self, finding: Finding) -> str:
        """Alerts are composed together only if they have one topic."""

    def groups(self, topic: str, alerts: list[Alert]) -> list[list[Alert]]:
        """All of these, divided among messages; or nothing, to have them wait."""

    def compose(self, alerts: list[Alert]) -> Message: ...

    def send(self, message: Message) -> None:
        """Raises `NotTaken`. Several threads may call it at once."""


@dataclass
class _Pause:
    """Twice as long after each failure."""

    seconds: float = 0
    until: float = 0

    def lengthen(self) -> None:
        self.seconds = min(max(_SHORTEST_PAUSE, 2 * self.seconds), _LONGEST_PAUSE)
        self.last_for(self.seconds)

    def last_for(self, seconds: float) -> None:
        self.until = max(self.until, time.monotonic() + seconds)

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self.until


@dataclass
class _Tries:
    """How one message has fared."""

    failures: int = 0
    # How often it was cut from a larger one.
    cuts: int = 0
    pause: _Pause = field(default_factory=_Pause)


class Queue:
    """The alerts for one receiver."""

    def __init__(self, state: State, receiver: Receiver, warn: Callable[[str], None]) -> None:
        self.receiver = receiver
        self._state, self._warn = state, warn
        self._execute = state.database.execute
        # One holds back every message, and the other those that have failed before.
        self._pause, self._pause_of_resends = _Pause(), _Pause()
        self._cuts_in_vain = 0
        self._tries: defaultdict[int, _Tries] = defaultdict(_Tries)
        # A row stays here until its outcome is saved, as on a full disk. Slack shows each resend.
        self._sending: dict[int, Future[NotTaken | None]] = {}
        # The messages that the receiver cannot have seen. After a restart it may have seen any.
        self._unseen: set[int] = set()
        # What `_queued` has read, by a row's number, which may be used again, and its time.
        self._keys: dict[tuple[int, int], dict[str, list[str]]] = {}

    def add(self, news: list[News]) -> None:
        """Within the caller's transaction."""
        here = set(chain(*self._queued().values())) if any(x.follows for x in news) else set()
        for each in news:
            alert = each.as_alert()
            alert.follows = [key for key in alert.follows if key in here]
            self._insert(self.receiver.topic_of(each.finding), alert)

    def deliver(self) -> None:
        deadline = time.monotonic() + _SECONDS_FOR_SENDING
        while True:
            for row in [row for row, outcome in self._sending.items() if outcome.done()]:
                self._settle(row)
            with self._state.transaction():
                self._drop_the_undone()
            is_quick = self._send(deadline)
            with self._state.transaction():
                has_composed = self._compose()
            if not is_quick or not (has_composed or self._due()):
                return

    def _messages(self) -> dict[int, str]:
        """The topic of each, by its row."""
        select = "SELECT id, topic FROM alerts WHERE receiver = ? AND is_composed"
        return dict(self._execute(select, [self.receiver.name]))

    def _message(self, row: int) -> Message:
        [content] = self._execute("SELECT content FROM alerts WHERE id = ?", [row]).fetchone()
        return unpacked(content, Message)

    def _alerts_in(self, row: int) -> list[Alert]:
        select = "SELECT is_composed, content FROM alerts WHERE id = ?"
        is_composed, content = self._execute(select, [row]).fetchone()
        return unpacked(content, Message).alerts if is_composed else [unpacked(content, Alert)]

    def _queued(self) -> dict[int, dict[str, list[str]]]:
        """For each row, the keys of its alerts, with those that each follows.

        Nothing, unless a retraction is among them, since it takes a look at every row.
        """
        name, known = self.receiver.name, self._keys
        select = "SELECT 1 FROM alerts WHERE receiver = ? AND is_composed IN (0, 1) AND topic = ?"
        rows = []
        if self._execute(select, (name, RETRACTIONS)).fetchone():
            select = "SELECT id, wall_time FROM alerts WHERE receiver = ?"
            rows = self._execute(select, [name]).fetchall()
        self._keys = {
            row: known.get(row) or {each.key: each.follows for each in self._alerts_in(row[0])}
            for row in rows
        }
        return {row: keys for (row, _), keys in self._keys.items()}

    def _followers(self) -> dict[int, dict[int, set[str]]]:
        """The alerts yet to be composed that undo others here: the keys of those, by their row."""
        queued, messages, places = self._queued(), self._messages(), defaultdict(list)
        for row, keys in queued.items():
            for key in keys:
                places[key].append(row)
        followers: dict[int, dict[int, set[str]]] = {}
        for row in queued.keys() - messages:
            for key in chain(*queued[row].values()):
                for place in places.get(key, ()):
                    followers.setdefault(row, {}).setdefault(place, set()).add(key)
        return followers

    def _drop_the_undone(self) -> None:
        """An alert that nobody has seen, and any retraction whose finding is back."""
        followers, messages, queued = self._followers(), self._messages(), self._queued()
        dropped: defaultdict[int, set[str]] = defaultdict(set)
        for row, places in followers.items():
            [alert] = self._alerts_in(row)
            free = {place: keys for place, keys in places.items() if place not in self._sending}
            if alert.is_a_retraction:
                free = {k: x for k, x in free.items() if k in self._unseen or k not in messages}
                # An alert that followed a retraction has dropped it, so an earlier alert stands.
                is_first = not any(queued[k][key] for k, keys in free.items() for key in keys)
                if is_first and set().union(*free.values()) >= set(alert.follows):
                    dropped[row].add(alert.key)
            for place, keys in free.items():
                dropped[place] |= keys
        for row, keys in dropped.items():
            if rest := [each for each in self._alerts_in(row) if each.key not in keys]:
                smaller = self._insert(messages[row], self.receiver.compose(rest))
                if row in self._unseen:
                    self._unseen.add(smaller)
            self._delete([row])
            self._tries.pop(row, None)

    def _compose(self) -> bool:
        """Not for a topic whose last message has yet to go, so that an outage ends in no flood."""
        receiver, has_composed = self.receiver, False
        waiting = {
            topic
            for row, topic in self._messages().items()
            if not self._tries[row].failures and row not in self._sending
        }
        rest = "FROM alerts WHERE receiver = ? AND is_composed = 0"
        topics = self._execute(f"SELECT DISTINCT topic {rest}", [receiver.name]).fetchall()
        held = self._followers()
        for topic in (topic for [topic] in topics if topic not in waiting):
            select = f"SELECT id, content {rest} AND topic = ? ORDER BY id LIMIT ?"
            rows = self._execute(select, (receiver.name, topic, MOST_IN_A_MESSAGE + len(held)))
            free = [(row, content) for row, content in rows if row not in held][:MOST_IN_A_MESSAGE]
            if free and (groups := receiver.groups(topic, [unpacked(x, Alert) for _, x in free])):
                for alerts in groups:
                    self._unseen.add(self._insert(topic, receiver.compose(alerts)))
                self._delete([row for row, _ in free])
                has_composed = True
        return has_composed

    def _is_due(self, row: int) -> bool:
        tries = self._tries[row]
        if row in self._sending or len(self._sending) >= _MOST_AT_ONCE or not self._pause.is_over:
            return False
        # Resends that hang leave room for new messages.
        has_room = 2 * len(self._sending) < _MOST_AT_ONCE
        is_rested = tries.pause.is_over and self._pause_of_resends.is_over
        return not tries.failures or (has_room and is_rested)

    def _due(self) -> list[int]:
        def place(row: int) -> tuple[int, int, int]:
            return self._tries[row].failures, -self._tries[row].cuts, row

        return sorted(filter(self._is_due, self._messages()), key=place)

    def _send(self, deadline: float) -> bool:
        """Until the order changes. False if time ran out."""
        for row in filter(self._is_due, self._due()):
            if time.monotonic() > deadline:
                return False
            outcome = in_the_background(partial(self.receiver.send, self._message(row)))
            self._sending[row] = outcome
            if wait([outcome], _SECONDS_FOR_A_REPLY).not_done:
                return False
            self._settle(row)
            if outcome.result():
                break
        return True

    def _settle(self, row: int) -> None:
        if error := self._sending[row].result():
            del self._sending[row]
            self._note_failure(row, error)
            return
        with self._state.transaction():
            self._delete([row])
        del self._sending[row], self._tries[row]
        self._pause.seconds, self._pause_of_resends, self._cuts_in_vain = 0, _Pause(), 0

    def _note_failure(self, row: int, error: NotTaken) -> None:
        tries, failure, alerts = self._tries[row], error.failure, self._message(row).alerts
        what = "the alert"
        if failure is not Failure.UNREACHABLE and len(alerts) == 1:
            found = alerts[0].finding
            what += f" ({' of '.join(filter(None, (found.code, found.operation)))})"
        self._warn(f"--{self.receiver.name}: {error.why}; {what} is kept, and sent again")
        if failure is Failure.UNREACHABLE:
            self._pause.lengthen()
            return
        self._unseen.discard(row)
        if tries.failures:
            self._pause_of_resends.lengthen()
        tries.failures += 1
        tries.pause.lengthen()
        if failure is Failure.BUSY:
            self._pause.last_for(max(error.retry_after, _SHORTEST_PAUSE))
        elif failure is Failure.REFUSED or tries.cuts or tries.failures >= _TRIES_BEFORE_A_CUT:
            self._cut(row, alerts)

    def _cut(self, row: int, alerts: list[Alert]) -> None:
        """It may be too large, or hold one alert that the receiver cannot take."""
        if len(alerts) < 2 or self._cuts_in_vain >= _MOST_CUTS_IN_VAIN:
            return
        topic, middle = self._messages()[row], len(alerts) // 2
        halves = map(self.receiver.compose, (alerts[:middle], alerts[middle:]))
        with self._state.transaction():
            rows = [self._insert(topic, half) for half in halves]
            self._delete([row])
        cuts = self._tries.pop(row).cuts + 1
        self._tries.update({each: _Tries(cuts=cuts) for each in rows})
        self._cuts_in_vain += 1

    def _insert(self, topic: str, content: Alert | Message) -> int:
        row = (self.receiver.name, topic, isinstance(content, Message), now(), packed(content))
        added = self._execute("INSERT INTO alerts VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid or 0
        self._unseen.discard(added)  # a row that was rolled back may have had its number
        return added

    def _delete(self, rows: list[int]) -> None:
        self._state.database.executemany("DELETE FROM alerts WHERE id = ?", zip(rows, strict=True))
        self._unseen.difference_update(rows)


def undelivered(state: State) -> dict[str, int]:
    """How many alerts and messages wait, by receiver."""
    return dict(state.database.execute("SELECT receiver, count(*) FROM alerts GROUP BY receiver"))
