"""The stored groups: each trace, invocation, key, identity, delivery id and history.

A group is a partition of its own. When a batch touches one, the engine's stage runs on it again,
and what it now sends to later stages takes the place of what it sent before.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from sqlite3 import Connection
from typing import Any

from msgspec import Struct, msgpack
from msgspec.structs import replace

from ..checks.anomalies.missing_identity import SameNameWrites
from ..checks.grouping import WriteKey
from ..checks.totals import Context, context_of
from ..checks.write import needs_every_write
from ..engine.job import Job, Summary
from ..engine.reducing import reduce
from ..engine.rows import Stage, decode_rows
from ..model.report import Finding
from ..model.resends import in_order
from . import breaches
from .database import hash_of, packed, unpacked
from .drafts import Drafts
from .findings import AT_ONCE, Findings, Found, Moment
from .judging import (
    INVOCATIONS,
    TRACES,
    WRITES,
    Counted,
    Part,
    StoredGroup,
    counted_in,
    is_plain,
    is_sensitive,
    records_in,
    sent_by,
    times_in,
    writes_in,
)
from .layouts import Layouts
from .memory import Memory, lesson_of

# Raise it when a check changes, so that the groups in a stored state are judged again.
_CHECKS_VERSION = 10
_STALE_AT_ONCE = 5000
_MAX_NAMES_COUNTED = 200
# A statement for many rows is quicker. Each has one size, so that SQLite prepares it only once.
_AT_ONCE, _COLUMNS = 64, 7
_SELECT = (
    "SELECT key, id, time, content FROM groups"
    f" WHERE +stage = ? AND hash IN ({','.join('?' * _AT_ONCE)})"
)
_SAVE_ONE = "REPLACE INTO groups VALUES (?, ?, ?, ?, ?, ?, 0, ?)"
_SAVE_MANY = _SAVE_ONE + ", (?, ?, ?, ?, ?, ?, 0, ?)" * (_AT_ONCE - 1)


class _Group(Struct, gc=False):
    stored: StoredGroup
    row: int | None = None
    time: int = 0
    # Its findings can change with what is learned from other groups.
    is_sensitive: bool = False
    is_touched: bool = False
    # Its rows have changed, and not only what it is judged under.
    has_changed: bool = False


@dataclass
class Groups:
    """For one batch, or for some groups whose context has changed."""

    _database: Connection
    _layouts: Layouts
    _memory: Memory
    _findings: Findings
    _job: Job
    _forget_before: int
    _drafts: Drafts = field(default_factory=Drafts)
    _drafted_under: Context | None = None
    _stale: dict[Stage, set[str]] = field(default_factory=lambda: {x: set() for x in Stage})
    # These two are of the stage that is being judged.
    _loaded: dict[str, _Group] = field(default_factory=dict)
    _lessons: dict[bytes, None] = field(default_factory=dict)

    def add(self, drafts: Drafts, made_under: Context | None) -> None:
        self._drafts, self._drafted_under = drafts, made_under

    def add_stale(self) -> None:
        for stage, key in self._some_stale(_STALE_AT_ONCE):
            self._stale[Stage(stage)].add(key)
            self._drafts.open(Stage(stage), key)

    def has_stale(self) -> bool:
        return bool(self._some_stale(1))

    def _some_stale(self, limit: int) -> list[tuple[str, str]]:
        select = "SELECT stage, key FROM groups WHERE is_stale ORDER BY stage LIMIT ?"
        return self._database.execute(select, [limit]).fetchall()

    def judge(self, since: Moment) -> None:
        """Judge and save all that are touched. No grace begins before `since`."""
        for stage in Stage:
            context = context_in(self._memory, self._job)
            self._mark_stale(stage, context)
            if self._drafted_under:
                self._drafts.open_outdated(stage, self._drafted_under, context)
            self._take_in(stage)
            # Writes with no identity are compared with all the others of their name, so come last.
            last = context.write_names.without_identity if stage is WRITES else set()
            for key in [key for key in self._loaded if key not in last]:
                self._judge(stage, key, context, since)
            for key in sorted(last & self._loaded.keys()):
                self._judge(stage, key, context, since)
            self._save(stage)

    def _take_in(self, stage: Stage) -> None:
        """Load each group that has rows coming, and give it those."""
        drafts, incoming = self._drafts.by_stage[stage], self._drafts.incoming[stage]
        self._loaded, name = {}, stage.value
        hashes = [draft.hash for draft in drafts.values()] + [hash_of(name, x) for x in incoming]
        for key, group in self._stored(stage, hashes):
            if key in drafts or key in incoming:  # or else it only has the same hash
                self._drafts.open(stage, key)
                self._loaded[key] = group
                group.is_touched = key in self._stale[stage]
        newest, layout = self._memory.newest, self._layouts.present
        for key, sent in incoming.items():
            if key not in self._loaded:
                self._loaded[key] = _Group(StoredGroup(layout=layout))
            group = self._loaded[key]
            parts = group.stored.parts
            for sender, rows in sent.items():
                before = parts.get(sender)
                if (before.rows if before else None) == rows:
                    continue
                group.is_touched = group.has_changed = True
                if rows is None:
                    del parts[sender]
                else:
                    group.time, parts[sender] = newest, Part(newest, rows)
                if stage is WRITES:
                    self._count_writes_in(rows, 1)
                    self._count_writes_in(before.rows if before else None, -1)

    def _stored(self, stage: Stage, hashes: list[int]) -> Iterator[tuple[str, _Group]]:
        for at in range(0, len(hashes), _AT_ONCE):
            some = hashes[at : at + _AT_ONCE]
            rows = self._database.execute(
                _SELECT, [str(stage), *some, *[None] * (_AT_ONCE - len(some))]
            )
            for key, row, time, content in rows.fetchall():
                yield key, _Group(self._unpacked(content, stage), row, time)

    def _touch_name(self, name: str) -> None:
        if name not in self._loaded:
            stored = dict(self._stored(WRITES, [hash_of(WRITES, name)]))
            self._loaded[name] = stored.get(name) or _Group(
                StoredGroup(layout=self._layouts.present)
            )
        self._loaded[name].is_touched = True

    def _unpacked(self, content: bytes, stage: Stage) -> StoredGroup:
        stored, layouts = unpacked(content, StoredGroup), self._layouts
        if stage is not INVOCATIONS:  # part of one would look like a loss
            stored.parts = {k: x for k, x in stored.parts.items() if x.time >= self._forget_before}
        if stored.layout != layouts.present:
            for part in stored.parts.values():
                part.rows = layouts.updated(part.rows, stage, stored.layout)
            stored.layout = layouts.present
        return stored

    def _count_writes_in(self, encoded: bytes | None, times: int) -> None:
        if encoded:
            [rows] = decode_rows(WRITES, [encoded])
            self._count_writes(writes_in(rows, self._job.settings), times)

    def _count_writes(self, names: Iterable[str], times: int) -> None:
        counts = self._memory.writes_by_name
        for each in names:
            name = each if each in counts or len(counts) < _MAX_NAMES_COUNTED else "other"
            counts[name] = counts.get(name, 0) + times
            self._memory.counted.writes += times

    def _judge(self, stage: Stage, key: str, context: Context, since: Moment) -> None:
        group = self._loaded[key]
        if not group.is_touched:
            return
        stored, every_write = group.stored, needs_every_write(context)
        rows = list(decode_rows(stage, [part.rows for part in stored.parts.values()]))
        has_acted = stored.has_findings or stored.sent_to
        if not has_acted and is_plain(stage, rows, needs_every_write=every_write):
            return
        summary, outbox = reduce(self._job, stage, context, rows)
        sent, owner = sent_by(outbox), f"{stage.value} {key}"
        for target in stored.sent_to:
            self._drafts.open(*target)[owner] = None
        for target, encoded in sent.items():
            self._drafts.open(*target)[owner] = encoded
        stored.sent_to = list(sent)
        if stage is not INVOCATIONS:
            self._lessons[lesson_of(summary.totals)] = None
        if (counted := counted_in(summary.totals)) != stored.counted:
            self._count(stored.counted, -1)
            self._count(counted, 1)
            stored.counted = counted
        if stage is WRITES and every_write:
            summary.totals.findings += self._of_same_name(owner, summary.totals.same_name_writes)
        has_news = summary.totals.findings or summary.tallies
        found = list(self._found_in(summary, stage, rows, since)) if has_news else []
        if found or stored.has_findings:
            # An invocation, or a history, that is still being added to is not over.
            is_open = stage is INVOCATIONS or any(x.began is None for x in found)
            self._findings.replace(
                owner,
                found,
                restart=is_open and group.has_changed,
                records=lambda: in_order(records_in(rows)) if stage is WRITES else (),
            )
        stored.has_findings = bool(found)
        group.is_sensitive = bool(found) or is_sensitive(stage, rows)

    def _count(self, counted: Counted, times: int) -> None:
        memory = self._memory
        memory.counted.operations += times * counted.operations
        memory.counted.model_calls += times * counted.model_calls
        memory.seals += times * counted.seals
        memory.unsealed += times * counted.unsealed

    def _of_same_name(
        self, owner: str, counted: dict[WriteKey, SameNameWrites]
    ) -> Iterator[Finding]:
        """A group with an identity leaves its count, and that of the name adds them all up."""
        execute = self._database.execute
        earlier = execute("SELECT name FROM same_name WHERE owner = ?", [owner]).fetchall()
        for name in {name for [name] in earlier} | {key.name for key in counted}:
            self._touch_name(name)
        execute("DELETE FROM same_name WHERE owner = ?", [owner])
        for key, writes in counted.items():
            if writes.with_identity:
                row = (key.name, packed(key), owner, self._memory.newest, writes.with_identity)
                execute("INSERT INTO same_name VALUES (?, ?, ?, ?, ?)", row)
            elif writes.without_identity:
                select = "SELECT total(with_identity) FROM same_name WHERE write_key = ?"
                writes.with_identity = int(execute(select, [packed(key)]).fetchone()[0])
                yield from writes.findings()

    def _found_in(
        self, summary: Summary, stage: Stage, rows: list[Any], since: Moment
    ) -> Iterator[Found]:
        def after(time: int) -> Moment:
            return since._replace(span_time=min(max(since.span_time, time), self._memory.newest))

        for finding in summary.totals.findings:
            if stage is INVOCATIONS:
                times = list(times_in(rows))
                yield Found(finding, after(max(times)), began=min(times))
            else:
                yield Found(finding, after(finding.last_us or 0), began=finding.first_us or 0)
        for position, tally in summary.tallies.items():
            invariant = self._job.invariants[position]
            if finding_of_it := breaches.as_finding(invariant, tally):
                is_certain = invariant.only_counts_repeats and tally.failed
                records = [x for each in rows for part in each.histories for x in part.records]
                latest = after(max((x.end for x in records), default=self._memory.newest))
                starts = (x.start for x in (*records, *records_in(rows)))
                yield Found(
                    finding_of_it,
                    AT_ONCE if is_certain else latest,
                    number=tally.failed,
                    oldest=min(starts, default=self._memory.newest),
                )

    def _mark_stale(self, stage: Stage, context: Context) -> None:
        """When something that a stage is told of the whole input has changed."""
        job, names = self._job, context.write_names
        invariants = self._memory.judged_under.get("invariants")
        for_all: list[object] = [_CHECKS_VERSION, context.settings, job.tool_rules, invariants]
        for_sensitive: list[object] = []
        if stage is TRACES:
            for_sensitive += [context.tools]
        elif stage is WRITES:
            for_all += [names.without_identity]
            for_sensitive += [names.all, names.without_explicit_identity, names.seen_writing]
            for_sensitive += [context.tools_with_partial_identity, sorted(context.replays)]
        for name, told, condition in (
            (f"all {stage}", for_all, "1"),
            (f"sensitive {stage}", for_sensitive, "is_sensitive"),
        ):
            digest = digest_of(told)
            if self._memory.judged_under.get(name) != digest:
                self._memory.judged_under[name] = digest
                update = f"UPDATE groups SET is_stale = 1 WHERE stage = ? AND {condition}"
                self._database.execute(update, [str(stage)])

    def _save(self, stage: Stage) -> None:
        name, drafts, time = stage.value, self._drafts.by_stage[stage], self._drafts.time
        for place, times in Counter([draft.share for draft in drafts.values()]).items():
            share = self._drafts.shares[place]
            self._count(share.counted, times)
            self._count_writes(share.writes, times)
            self._lessons[share.lesson] = None
        for lesson in filter(None, self._lessons):
            self._memory.learn(lesson)
        self._lessons.clear()
        values: list[object] = []
        for key, draft in drafts.items():
            values += None, name, key, draft.hash, time, int(draft.is_sensitive), draft.content
        for key, group in self._loaded.items():
            if group.is_touched:
                values += group.row, name, key, hash_of(name, key), group.time
                values += int(group.is_sensitive), packed(group.stored)
        at = 0
        for statement, size in ((_SAVE_MANY, _AT_ONCE * _COLUMNS), (_SAVE_ONE, _COLUMNS)):
            while at + size <= len(values):
                self._database.execute(statement, values[at : at + size])
                at += size


def context_in(memory: Memory, job: Job) -> Context:
    """No gap is excused here. Its finding waits instead."""
    return context_of(memory.totals(), replace(job.settings, grace=0), job.tool_rules)


def options_of(job: Job, invariants: str) -> str:
    """A digest of all that a finding depends on besides the spans."""
    return digest_of([_CHECKS_VERSION, job.settings, job.tool_rules, invariants])


def digest_of(value: object) -> str:
    return blake2b(msgpack.encode(value, order="sorted"), digest_size=16).hexdigest()


def forget_groups(database: Connection, before: int) -> bool:
    """Whether there were any that old."""
    database.execute("DELETE FROM same_name WHERE time < ?", [before])
    return database.execute("DELETE FROM groups WHERE time < ?", [before]).rowcount > 0
