"""The stored findings: which are new or have grown, and which must wait for their grace.

A finding is *news* until it has been *told*, and again whenever it grows. What is certain is told
at once. A doubt waits, since the spans that settle it are usually just behind it.

One that was told and is no longer found is *overturned*, unless it only went with what was
forgotten or with other options. If another finding stands about the same thing, as when a doubt has
become certain, that is its *heir* and answers for its alerts. Otherwise they are *retracted*.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from sqlite3 import Connection
from typing import NamedTuple

from msgspec import Struct

from agentidem_otel import attributes as attr
from agentidem_otel.contract.canonical import digest, to_json

from ..model.records import Record
from ..model.report import Finding, Retraction
from . import retractions
from .database import now, packed, unpacked
from .memory import Memory

NEVER = 2**62
# The owner of the findings about the input as a whole. They last for as long as they hold.
WHOLE = "whole"
# The topic of the retractions among the alerts that wait.
RETRACTIONS = "retractions"
# Before the owner of a finding that is gone: while its alerts stand, and afterwards.
_OVERTURNED, _CLOSED = "~overturned ", "~closed "
_IS_OVERTURNED = f"owner >= '{_OVERTURNED}'"
_STANDS = "owner < '~'"
_MAX_COUNTED_APART = 1000


class Moment(NamedTuple):
    """A time on two clocks: that of the spans, and the wall's. A grace can run out on either."""

    span_time: int
    wall_time: int

    def is_before(self, other: "Moment") -> bool:
        return self.span_time <= other.span_time or self.wall_time <= other.wall_time


AT_ONCE = Moment(0, 0)


class Found(NamedTuple):
    finding: Finding
    # When its grace begins.
    since: Moment
    # When the spans that it is about began, if it is about any.
    began: int | None = None
    # How many things it is about, if the finding does not say.
    number: int = 0
    # The time of the oldest thing that it rests on, where `began` does not say.
    oldest: int | None = None


class _Size(NamedTuple):
    """With the start of the latest repeat: one attempt may be forgotten just as another comes."""

    least: int = -1
    latest_certain: int = 0
    most: int = -1
    latest_possible: int = 0


class _Alerts(Struct, array_like=True):
    """Those of one finding."""

    # As it was last told.
    finding: bytes
    keys: list[str] = []
    # The keys that each receiver was given. None if an earlier release did not note that.
    given: dict[str, list[str]] | None = {}


class _Stored(Struct, array_like=True):
    finding: bytes
    # Of those of one owner, findings with one subject and some attempt in common are the same.
    subject: str
    spans: list[str]
    size: _Size
    told: _Size
    # It was marked as told only because it was accepted.
    is_accepted: bool = False
    # Those that stand, its own and those that it is heir to, by their subject.
    alerts: dict[str, _Alerts] = {}
    # A digest of the options that it was last found under. Earlier releases kept none.
    options: str = ""
    oldest: int = NEVER
    # Why it was overturned.
    reason: str = ""
    # The key of its last retraction, if it was gone for a while.
    follows: str = ""


class Alert(Struct, array_like=True):
    """As it waits for a receiver. `News` has the meaning of these fields."""

    key: str
    time: int
    finding_json: bytes
    follows: list[str] = []
    is_a_retraction: bool = False

    @property
    def finding(self) -> Finding:
        kind = Retraction if self.is_a_retraction else Finding
        return kind.model_validate_json(self.finding_json)


@dataclass(frozen=True)
class News:
    row: int
    finding: Finding
    # The same whenever this finding is told at this size, by this state or by another.
    key: str
    # A time at which some span of the input ended, near to what it is about.
    time: int
    # The keys of what it undoes: a retraction's alerts, or the retraction of one that is back.
    follows: Sequence[str] = ()

    def as_alert(self) -> Alert:
        finding = self.finding.model_dump_json(exclude_defaults=True).encode()
        is_a_retraction = isinstance(self.finding, Retraction)
        return Alert(self.key, self.time, finding, list(self.follows), is_a_retraction)


class Findings:
    def __init__(self, database: Connection, memory: Memory, options: str = "") -> None:
        self._database = database
        self._memory = memory
        self._options = options
        # What was overturned by this time, on the wall clock, has no heir and is due.
        self.overturned_until = 0
        # A grace that began by then has run out.
        self.ripe_until = AT_ONCE
        # When the grace begins of an error that is unlikely to be overturned, but could be.
        self.shaky_since = AT_ONCE

    def replace(
        self,
        owner: str,
        found: Iterable[Found],
        *,
        restart: bool = False,
        can_overturn: bool = True,
        records: Callable[[], Iterable[Record]] = tuple,
    ) -> None:
        """Give a group, a ledger or a file its present findings.

        Args:
            restart: Renews their grace.
            can_overturn: False if a finding's absence says nothing about it.
            records: Gives those that may show why one is absent.
        """
        rows = self._database.execute(
            "SELECT id, owner, time, is_news, span_time, wall_time, content FROM findings"
            " WHERE owner IN (?, ?, ?) ORDER BY owner, id",
            (owner, _OVERTURNED + owner, _CLOSED + owner),
        )
        earlier, standing, places = {}, set(), defaultdict(list)
        for row, its_owner, time, is_news, span_time, wall_time, content in rows.fetchall():
            stored = _with_alerts(row, time, unpacked(content, _Stored))
            earlier[row] = stored, Moment(span_time, wall_time) if is_news else None
            if its_owner == owner:
                standing.add(row)
            for span in stored.spans:
                places[stored.subject, span].append(row)
        for each in found:
            stored = _stored(each, self._options, self._memory.newest)
            same = (x for span in stored.spans for x in places.get((stored.subject, span), ()))
            row = next((x for x in same if x in earlier), None)
            before, since = earlier.pop(row, (None, None))
            if before:
                stored.told = _Size(*map(min, before.told, stored.size))
                stored.is_accepted, stored.follows = before.is_accepted, before.follows
                stored.alerts = before.alerts
                if before.alerts:
                    stored.oldest = min(stored.oldest, before.oldest)
                is_the_same = (before.finding, before.size) == (stored.finding, stored.size)
                if row is not None and is_the_same and row in standing and not (restart and since):
                    if stored != before:
                        self._save(row, stored)
                    continue
            if _is_certain(each.finding, stored):
                soon = self.shaky_since if _is_shaky(each.finding) else AT_ONCE
                since = since if since and since.wall_time < soon.wall_time else soon
            elif restart or since is None:
                since = each.since
            is_news = stored.size != stored.told
            self._database.execute(
                "REPLACE INTO findings VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (row, owner, self._memory.newest, is_news, *since, each.began, packed(stored)),
            )
        for row in standing & earlier.keys():
            stored = earlier[row][0]
            is_remembered = stored.oldest >= self._memory.forgotten_before
            if stored.alerts and can_overturn and is_remembered and stored.options == self._options:
                stored.reason = retractions.reason_for(_finding_in(stored), records())
                self._set_aside(row, _OVERTURNED + owner, stored)
            elif stored.follows:
                self._close(row, owner, stored)
            else:
                self._database.execute("DELETE FROM findings WHERE id = ?", [row])

    def _set_aside(self, row: int, owner: str, stored: _Stored) -> None:
        self._database.execute(
            "UPDATE findings SET owner = ?, time = ?, is_news = 0, wall_time = ?, content = ?"
            " WHERE id = ?",
            (owner, self._memory.newest, now(), packed(stored), row),
        )

    def _close(self, row: int, owner: str, stored: _Stored) -> None:
        """It is kept, so that it has another key if it comes back."""
        if own := stored.alerts.get(stored.subject):
            stored.follows = _key_of_retraction(own)
        stored.alerts, stored.told = {}, _Size()
        self._set_aside(row, _CLOSED + owner.removeprefix(_OVERTURNED), stored)

    def find_heirs(self) -> None:
        """Once all is read and judged, since an heir may be in another group."""
        execute = self._database.execute
        rows = execute(f"SELECT id, owner, content FROM findings WHERE {_IS_OVERTURNED}").fetchall()
        overturned = [(row, owner, unpacked(content, _Stored)) for row, owner, content in rows]
        oldest = min((stored.oldest for *_, stored in overturned), default=NEVER)
        by_trace = defaultdict(set)
        select = f"SELECT id, content FROM findings WHERE time >= ? AND +{_STANDS}"
        for row, content in execute(select, [oldest]):
            for trace in _traces_of(unpacked(content, _Stored)):
                by_trace[trace].add(row)
        for row, owner, stored in overturned:
            select = "SELECT id FROM findings WHERE owner = ?"
            beside = {x for [x] in execute(select, [owner.removeprefix(_OVERTURNED)])}
            gone = _finding_in(stored)
            for other in sorted(beside.union(*(by_trace[x] for x in _traces_of(stored)))):
                found = _finding_in(heir := self._load(other))
                is_alike = other in beside and retractions.is_about_the_same(gone, found)
                if found.severity != "INFO" and (
                    is_alike or retractions.shares_a_call(gone, found)
                ):
                    _inherit(heir, stored)
                    self._save(other, heir)
                    self._close(row, owner, stored)
                    break

    def retractions(self, limit: int = -1) -> list[News]:
        """Those that are due to be told. `limit` counts the findings that were overturned."""
        rows = self._database.execute(
            f"SELECT id, time, content FROM findings WHERE {_IS_OVERTURNED} AND wall_time <= ?"
            " ORDER BY +id LIMIT ?",
            (self.overturned_until, limit),
        )
        return [
            _retraction(row, time, stored.reason, alerts)
            for row, time, content in rows.fetchall()
            for stored in [unpacked(content, _Stored)]
            for alerts in stored.alerts.values()
        ]

    def mark_as_retracted(self, news: list[News], receivers: Sequence[str] = ()) -> None:
        """Each is queued for those that were given its alerts, whether or not they are here now."""
        execute = self._database.execute
        by_key = {(each.row, each.key): each.as_alert() for each in news}
        for row in dict.fromkeys(each.row for each in news):
            stored = self._load(row)
            for alerts in stored.alerts.values():
                _count(self._memory.retracted, _finding_in(alerts))
                alert, given = by_key[row, _key_of_retraction(alerts)], alerts.given
                if given is None:
                    given = dict.fromkeys(receivers, alerts.keys)
                for receiver, alert.follows in given.items():
                    queued = (receiver, RETRACTIONS, now(), packed(alert))
                    execute("INSERT INTO alerts VALUES (NULL, ?, ?, 0, ?, ?)", queued)
            [owner] = execute("SELECT owner FROM findings WHERE id = ?", [row]).fetchone()
            self._close(row, owner, stored)

    def news(self, limit: int = -1) -> list[News]:
        """Those that are due to be told."""
        rows = self._database.execute(
            "SELECT id, time, content FROM findings"
            " WHERE is_news AND (span_time <= ? OR wall_time <= ?) ORDER BY id LIMIT ?",
            (*self.ripe_until, limit),
        )
        return [_news(row, time, unpacked(x, _Stored)) for row, time, x in rows.fetchall()]

    def note_accepted(self, entries: Mapping[str, object]) -> None:
        """When the list of accepted findings changes, those that it kept quiet are news again."""
        if self._memory.note_change("accepted", digest(to_json(entries))):
            select = f"SELECT id, content FROM findings WHERE {_STANDS}"
            for row, content in self._database.execute(select).fetchall():
                if (stored := unpacked(content, _Stored)).is_accepted:
                    stored.told = _Size()
                    update = "UPDATE findings SET is_news = 1, content = ? WHERE id = ?"
                    self._database.execute(update, (packed(stored), row))

    def mark_as_told(
        self, news: list[News], counted: list[News], receivers: Sequence[str] = ()
    ) -> None:
        """`counted` are those among them that were not accepted beforehand."""
        reported = {each.row for each in counted}
        for each in news:
            stored = self._load(each.row)
            stored.told, stored.is_accepted = stored.size, each.row not in reported
            if each.row in reported and each.finding.severity != "INFO":
                given = {name: [each.key] for name in receivers}
                _add(stored, stored.subject, _Alerts(stored.finding, [each.key], given))
            update = "UPDATE findings SET is_news = 0, content = ? WHERE id = ?"
            self._database.execute(update, (packed(stored), each.row))
        for each in counted:
            _count(self._memory.told, each.finding)

    def waiting(self) -> tuple[int, int | None]:
        """How many doubts are within their grace, and when the spans of the earliest began."""
        return self._database.execute(  # type: ignore[no-any-return]
            "SELECT count(*), min(began) FROM findings"
            " WHERE is_news AND span_time > ? AND wall_time > ?",
            self.ripe_until,
        ).fetchone()

    def all(self) -> Iterator[Finding]:
        """Whether or not they are told, or still within their grace."""
        select = f"SELECT content FROM findings WHERE {_STANDS}"
        for [content] in self._database.execute(select).fetchall():
            yield Finding.model_validate_json(unpacked(content, _Stored).finding)

    def forget(self, before: int) -> None:
        delete = "DELETE FROM findings WHERE time < ? AND NOT is_news AND owner != ?"
        self._database.execute(f"{delete} AND NOT {_IS_OVERTURNED}", (before, WHOLE))

    def _load(self, row: int) -> _Stored:
        select = "SELECT content FROM findings WHERE id = ?"
        return unpacked(self._database.execute(select, [row]).fetchone()[0], _Stored)

    def _save(self, row: int, stored: _Stored) -> None:
        update = "UPDATE findings SET content = ? WHERE id = ?"
        self._database.execute(update, (packed(stored), row))


def _count(counts: dict[tuple[str, str, str, str], int], found: Finding) -> None:
    kind = (found.code, found.severity, found.operation or "", found.cause or "")
    if kind not in counts and len(counts) >= _MAX_COUNTED_APART:
        kind = (found.code, found.severity, "other", found.cause or "")
    counts[kind] = counts.get(kind, 0) + 1


def _stored(found: Found, options: str, newest: int) -> _Stored:
    finding = found.finding
    oldest = found.began if found.oldest is None else found.oldest
    about = (finding.operation, finding.identity_hash, finding.invocation_id, finding.ledger_id)
    subject = (finding.code, finding.severity, finding.environment, finding.run_id, *about)
    return _Stored(
        finding=finding.model_dump_json(exclude_defaults=True).encode(),
        subject=ascii(subject),
        spans=[f"{each.trace_id} {each.span_id}" for each in finding.operations] or [""],
        size=_size_of(found),
        told=_Size(),
        options=options,
        # A span from the future is forgotten by the time at which it came.
        oldest=NEVER if oldest is None else min(oldest, newest),
    )


def _size_of(found: Found) -> _Size:
    finding = found.finding

    def latest(*roles: str | None) -> int:
        return max((x.start_us for x in finding.operations if x.effect in roles), default=0)

    if effects := finding.effects:
        return _Size(effects.least, latest("again"), effects.most, latest("again", "possible"))
    number = found.number or finding.missing or finding.attempts
    return _Size(number, latest(None), number, latest(None))


def _is_certain(finding: Finding, stored: _Stored) -> bool:
    """Whether what is new in it would stand, whatever spans are still to come."""
    size, told, attempts = stored.size, stored.told, finding.operations
    if not attempts or (size.least, size.latest_certain) == (told.least, told.latest_certain):
        return False
    if finding.severity == "INFO":
        return attempts[-1].status == attr.SUCCESS
    # These may be two layers of one call, and the span that joins them is on its way.
    may_be_one_call = any(
        one.layer != other.layer and other.start_us < one.end_us
        for one, other in pairwise(each for each in attempts if each.kind == attr.WRITE)
    )
    return finding.severity == "ERROR" and not may_be_one_call


def _is_shaky(finding: Finding) -> bool:
    """Another process may be about to export the write inside a tool, or a later approval."""
    is_a_denial = finding.code == "denied_write_executed" and len(finding.trace_ids) > 1
    return is_a_denial or any(each.layer for each in finding.operations)


def _finding_in(stored: _Stored | _Alerts) -> Finding:
    return Finding.model_validate_json(stored.finding)


def _traces_of(stored: _Stored) -> set[str]:
    return {span.partition(" ")[0] for span in stored.spans if span}


def _with_alerts(row: int, time: int, stored: _Stored) -> _Stored:
    """An earlier release noted only that a finding was told."""
    was_told = stored.told != _Size() and not stored.is_accepted
    if was_told and not (stored.options or stored.alerts):
        news = _news(row, time, stored)
        if news.finding.severity != "INFO":
            stored.alerts[stored.subject] = _Alerts(stored.finding, [news.key], given=None)
    return stored


def _add(stored: _Stored, subject: str, alerts: _Alerts) -> None:
    if earlier := stored.alerts.get(subject):
        alerts.keys = earlier.keys + alerts.keys
        if alerts.given is not None:
            before = earlier.given
            if before is None:
                before = dict.fromkeys(alerts.given, earlier.keys)
            alerts.given = before | {k: before.get(k, []) + x for k, x in alerts.given.items()}
    stored.alerts[subject] = alerts


def _inherit(heir: _Stored, gone: _Stored) -> None:
    heir.oldest, own = min(heir.oldest, gone.oldest), heir.alerts
    heir.alerts = dict(gone.alerts)
    for subject, alerts in own.items():
        _add(heir, subject, alerts)


def _news(row: int, time: int, stored: _Stored) -> News:
    finding = _finding_in(stored)
    # One that is about no span in particular may come back, and is then another alert.
    place = stored.spans if finding.operations or finding.invocation_id else (finding.message, time)
    follows = [stored.follows] if stored.follows else []
    key = digest(ascii((stored.subject, place, tuple(stored.size), *follows)))
    return News(row, finding, key, finding.last_us or time, follows)


def _key_of_retraction(alerts: _Alerts) -> str:
    return digest(f"retraction of {alerts.keys[-1]}")


def _retraction(row: int, time: int, reason: str, alerts: _Alerts) -> News:
    finding = _finding_in(alerts)
    retraction = retractions.retraction_of(finding, reason, alerts.keys)
    return News(row, retraction, _key_of_retraction(alerts), finding.last_us or time, alerts.keys)
