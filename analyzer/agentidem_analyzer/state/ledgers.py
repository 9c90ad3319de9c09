"""The stored ledgers. Writes end out of order, so gaps come and go, and each has its own grace."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from sqlite3 import Connection

from msgspec import Struct

from ..checks.anomalies.ledger import LedgerKey, SequenceRange, check_ledger, join_ranges
from ..checks.invocation import Edges
from .database import packed, unpacked
from .findings import AT_ONCE, Findings, Found, Moment
from .memory import Memory


class _Stored(Struct, array_like=True):
    key: LedgerKey
    ranges: list[SequenceRange] = []
    # When each gap was first seen, by the sequence number that follows it.
    gaps: dict[int, Moment] = {}
    is_unsealed: bool = False


@dataclass
class Ledgers:
    _database: Connection
    _memory: Memory
    _findings: Findings
    # They are kept even while their gaps do not matter, since a later run may ask.
    _gaps_matter: bool

    def note_options(self) -> None:
        if self._memory.note_change("ledgers", str(self._gaps_matter)):
            select = "SELECT time, content FROM ledgers"
            for time, content in self._database.execute(select).fetchall():
                ledger = unpacked(content, _Stored)
                self._count_if_unsealed(ledger)
                self._save(ledger, time, is_waiting=True)

    def add(self, key: LedgerKey, ranges: list[SequenceRange], since: Moment) -> None:
        select = "SELECT content, is_waiting FROM ledgers WHERE key = ?"
        row = self._database.execute(select, [_name(key)]).fetchone()
        ledger = unpacked(row[0], _Stored) if row else _Stored(key)
        firsts = [each.first for each in ledger.ranges]
        ledger.ranges = join_ranges(ledger.ranges + ranges)
        had_gaps, ledger.gaps = ledger.gaps, {}
        for each in ledger.ranges[1:]:
            # What is left of a gap that was partly filled is as old as that gap.
            at = bisect_left(firsts, each.first)
            earlier = had_gaps.get(firsts[at]) if 0 < at < len(firsts) else None
            time = min(max(since.span_time, each.first_time), self._memory.newest)
            ledger.gaps[each.first] = earlier or since._replace(span_time=time)
        self._count_if_unsealed(ledger)
        is_waiting = bool(had_gaps or ledger.gaps or (row and row[1]))
        self._save(ledger, self._memory.newest, is_waiting=is_waiting)

    def judge(self, forget_before: int) -> None:
        """Report the gaps whose grace has run out."""
        select = "SELECT time, content FROM ledgers WHERE is_waiting"
        for time, content in self._database.execute(select).fetchall():
            ledger = unpacked(content, _Stored)
            young = self._young(ledger)
            result = check_ledger(ledger.key, _bridged(ledger.ranges, young), Edges())
            oldest = min((since.span_time for since in ledger.gaps.values()), default=None)
            gap = result.finding if self._gaps_matter else None
            found = [Found(gap, AT_ONCE, oldest=oldest)] if gap else []
            self._findings.replace(f"ledger {_name(ledger.key)}", found)
            for first in ledger.gaps.keys() - young if gap else ():
                # It stays reported, even under a longer grace.
                ledger.gaps[first] = ledger.gaps[first]._replace(wall_time=AT_ONCE.wall_time)
            old = {first for first, since in ledger.gaps.items() if since.span_time < forget_before}
            ledger.ranges = _bridged(ledger.ranges, old - young)
            self._save(ledger, time, is_waiting=bool(young))
        self._database.execute("DELETE FROM ledgers WHERE time < ?", [forget_before])

    def waiting(self) -> Iterator[int]:
        """For each gap that is within its grace, when the write after it began."""
        for [content] in self._database.execute("SELECT content FROM ledgers WHERE is_waiting"):
            ledger = unpacked(content, _Stored)
            young = self._young(ledger)
            yield from (each.first_time for each in ledger.ranges if each.first in young)

    def _count_if_unsealed(self, ledger: _Stored) -> None:
        is_unsealed = check_ledger(ledger.key, ledger.ranges[:1], Edges()).unsealed
        is_unsealed &= self._gaps_matter
        self._memory.unsealed += is_unsealed - ledger.is_unsealed
        ledger.is_unsealed = is_unsealed

    def _young(self, ledger: _Stored) -> set[int]:
        if not self._gaps_matter:
            return set()
        ripe_until = self._findings.ripe_until
        return {first for first, since in ledger.gaps.items() if not since.is_before(ripe_until)}

    def _save(self, ledger: _Stored, time: int, *, is_waiting: bool) -> None:
        row = (_name(ledger.key), time, is_waiting, packed(ledger))
        self._database.execute("REPLACE INTO ledgers VALUES (?, ?, ?, ?)", row)


def _name(key: LedgerKey) -> str:
    return ascii(tuple(key))


def _bridged(ranges: list[SequenceRange], gaps: set[int]) -> list[SequenceRange]:
    """As if the writes of these gaps were there."""
    bridges = [
        SequenceRange(before.last + 1, after.first - 1, before.last_time, after.first_time)
        for before, after in pairwise(ranges)
        if after.first in gaps
    ]
    return join_ranges(ranges + bridges)
