"""The stored groups: each trace, invocation, key, identity, delivery id and history.

A group is a partition of its own. When a batch touches one, the engine's stage runs on it again,
and what it now sends to later stages takes the place of what it sent before.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from sqlite3 import Connection
from typing import Any, NamedTuple

from msgspec import Struct, msgpack
from msgspec.structs import replace

from agentidem_otel import attributes as attr

from ..checks.anomalies.missing_identity import SameNameWrites
from ..checks.grouping import WriteKey, across_scopes
from ..checks.totals import Context, Totals, context_of
from ..checks.write import needs_every_write
from ..engine.job import Job, Summary
from ..engine.reducing import reduce
from ..engine.rows import Outbox, Stage, WriteRows, decode_record, decode_rows, redelivered_in
from ..model.records import Record
from ..model.report import Finding
from ..model.resends import in_order
from . import breaches, version1
from .database import hash_of, packed, unpacked
from .findings import AT_ONCE, Findings, Found, Moment
from .layouts import Layouts
from .memory import Memory

# Raise it when a check changes, so that the groups in a stored state are judged again.
_CHECKS_VERSION = 7
_STALE_AT_ONCE = 5000
_MAX_NAMES_COUNTED = 200


class _Part(NamedTuple):
    time: int
    rows: bytes


class _Counted(NamedTuple):
    """A group's share of the totals, which is taken back when it is judged again."""

    operations: int = 0
    model_calls: int = 0
    seals: int = 0
    unsealed: int = 0


class _Stored(Struct, array_like=True):
    # By the group that sent each. One from the input goes by its digest, so a copy adds nothing.
    parts: dict[str, _Part] = {}
    sent_to: list[tuple[Stage, str]] = []
    counted: _Counted = _Counted()
    has_findings: bool = False
    # That of its parts. A group that version 1 stored has no number.
    layout: int = version1.LAYOUT_NUMBER


@dataclass(slots=True)
class _Group:
    stored: _Stored
    row: int | None = None
    time: int = 0
    is_touched: bool = False
    # Its rows have changed, and not only what it is judged under.
    has_changed: bool = False
    # Its findings can change with what is learned from other groups.
    is_sensitive: bool = False


@dataclass
class Groups:
    """For one batch."""

    _database: Connection
    _layouts: Layouts
    _memory: Memory
    _findings: Findings
    _job: Job
    _forget_before: int
    _loaded: dict[Stage, dict[str, _Group]] = field(default_factory=lambda: {x: {} for x in Stage})

    def add(self, outbox: Outbox) -> None:
        for (stage, key), rows in _encoded(outbox).items():
            self._put(stage, key, blake2b(rows, digest_size=8).hexdigest(), rows)

    def add_stale(self) -> None:
        """Take some of those whose context has changed."""
        for stage, key in self._stale(_STALE_AT_ONCE):
            self._load(Stage(stage), key).is_touched = True

    def has_stale(self) -> bool:
        return bool(self._stale(1))

    def _stale(self, limit: int) -> list[tuple[str, str]]:
        select = "SELECT stage, key FROM groups WHERE is_stale ORDER BY stage LIMIT ?"
        return self._database.execute(select, [limit]).fetchall()

    def judge(self, since: Moment) -> None:
        """Judge and save all that are touched. No grace begins before `since`."""
        for stage, groups in self._loaded.items():
            context = context_in(self._memory, self._job)
            self._mark_stale(stage, context)
            # Writes with no identity are compared with all the others of their name, so come last.
            last = context.write_names.without_identity if stage is Stage.WRITES else set()
            for key in [key for key in groups if key not in last]:
                self._judge(stage, key, context, since)
            for key in sorted(last & groups.keys()):
                self._judge(stage, key, context, since)
            self._save(stage)

    def _load(self, stage: Stage, key: str) -> _Group:
        if (group := self._loaded[stage].get(key)) is None:
            select = "SELECT id, time, content FROM groups WHERE hash = ? AND key = ? AND stage = ?"
            place = (hash_of(stage, key), key, str(stage))
            if found := self._database.execute(select, place).fetchone():
                group = _Group(self._unpacked(found[2], stage), row=found[0], time=found[1])
            else:
                group = _Group(_Stored(layout=self._layouts.present))
            self._loaded[stage][key] = group
        return group

    def _unpacked(self, content: bytes, stage: Stage) -> _Stored:
        stored, layouts = unpacked(content, _Stored), self._layouts
        if stage is not Stage.INVOCATIONS:  # part of one would look like a loss
            stored.parts = {k: x for k, x in stored.parts.items() if x.time >= self._forget_before}
        if stored.layout != layouts.present:
            for sender, (time, rows) in stored.parts.items():
                stored.parts[sender] = _Part(time, layouts.updated(rows, stage, stored.layout))
            stored.layout = layouts.present
        return stored

    def _put(self, stage: Stage, key: str, sender: str, rows: bytes | None) -> None:
        group = self._load(stage, key)
        before = group.stored.parts.get(sender)
        if (before.rows if before else None) == rows:
            return
        group.is_touched = group.has_changed = True
        if rows is None:
            del group.stored.parts[sender]
        else:
            group.time = self._memory.newest
            group.stored.parts[sender] = _Part(group.time, rows)
        if stage is Stage.WRITES:
            self._count_writes(rows, 1)
            self._count_writes(before.rows if before else None, -1)

    def _count_writes(self, encoded: bytes | None, sign: int) -> None:
        counts = self._memory.writes_by_name
        for rows in decode_rows(Stage.WRITES, [encoded] if encoded else []):
            records = _records_in([rows])
            if records[1:]:  # some may be copies of one span
                groups = across_scopes(records, self._job.settings)
                records = [record for group in groups for record in in_order(group)]
            for record in records:
                if record.kind == attr.WRITE and record.maybe_same_as is None:
                    has_room = record.name in counts or len(counts) < _MAX_NAMES_COUNTED
                    name = record.name if has_room else "other"
                    counts[name] = counts.get(name, 0) + sign
                    self._memory.counted.writes += sign

    def _judge(self, stage: Stage, key: str, context: Context, since: Moment) -> None:
        group = self._loaded[stage][key]
        if not group.is_touched:
            return
        stored, owner = group.stored, f"{stage} {key}"
        rows = list(decode_rows(stage, [part.rows for part in stored.parts.values()]))
        if not (stored.has_findings or stored.sent_to) and _is_plain(stage, rows, context):
            return
        summary, outbox = reduce(self._job, stage, context, rows)
        sent = _encoded(outbox)
        for target in {*stored.sent_to, *sent}:
            self._put(*target, owner, sent.get(target))
        stored.sent_to = list(sent)
        if stage is not Stage.INVOCATIONS:
            self._memory.learn(summary.totals)
        self._recount(stored, summary.totals)
        if stage is Stage.WRITES and needs_every_write(context):
            summary.totals.findings += self._of_same_name(owner, summary.totals.same_name_writes)
        found = list(self._found_in(summary, stage, rows, since))
        if found or stored.has_findings:
            # An invocation, or a history, that is still being added to is not over.
            is_open = stage is Stage.INVOCATIONS or any(x.began is None for x in found)
            self._findings.replace(
                owner,
                found,
                restart=is_open and group.has_changed,
                records=lambda: in_order(_records_in(rows)) if stage is Stage.WRITES else (),
            )
        stored.has_findings = bool(found)
        group.is_sensitive = bool(found) or _is_sensitive(stage, rows)

    def _recount(self, stored: _Stored, totals: Totals) -> None:
        memory, before, whole = self._memory, stored.counted, totals.completeness
        after = stored.counted = _Counted(
            operations=totals.counted.operations,
            model_calls=totals.counted.model_calls,
            seals=whole.seals,
            unsealed=whole.unsealed - whole.incomplete_invocations,
        )
        memory.counted.operations += after.operations - before.operations
        memory.counted.model_calls += after.model_calls - before.model_calls
        memory.seals += after.seals - before.seals
        memory.unsealed += after.unsealed - before.unsealed

    def _of_same_name(
        self, owner: str, counted: dict[WriteKey, SameNameWrites]
    ) -> Iterator[Finding]:
        """A group with an identity leaves its count, and that of the name adds them all up."""
        execute = self._database.execute
        earlier = execute("SELECT name FROM same_name WHERE owner = ?", [owner]).fetchall()
        for name in {name for [name] in earlier} | {key.name for key in counted}:
            self._load(Stage.WRITES, name).is_touched = True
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
            if stage is Stage.INVOCATIONS:
                times = list(_times_in(rows))
                yield Found(finding, after(max(times)), began=min(times))
            else:
                yield Found(finding, after(finding.last_us or 0), began=finding.first_us or 0)
        for position, tally in summary.tallies.items():
            invariant = self._job.invariants[position]
            if finding_of_it := breaches.as_finding(invariant, tally):
                is_certain = invariant.only_counts_repeats and tally.failed
                records = [x for each in rows for part in each.histories for x in part.records]
                latest = after(max((x.end for x in records), default=self._memory.newest))
                starts = (x.start for x in (*records, *_records_in(rows)))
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
        if stage is Stage.TRACES:
            for_sensitive += [context.tools]
        elif stage is Stage.WRITES:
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
        name = stage.value
        rows = (
            (x.row, name, key, hash_of(name, key), x.time, x.is_sensitive, packed(x.stored))
            for key, x in self._loaded[stage].items()
            if x.is_touched
        )
        self._database.executemany("REPLACE INTO groups VALUES (?, ?, ?, ?, ?, ?, 0, ?)", rows)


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


def _encoded(outbox: Outbox) -> dict[tuple[Stage, str], bytes]:
    return {(to.stage, str(to.place)): rows for to, rows in outbox.encode().items()}


def _records_in(parts: list[WriteRows]) -> list[Record]:
    """Those that are there by their identity."""
    encoded = (each for rows in parts for each in rows.by_identity.records)
    return [*(each for rows in parts for each in rows.always_checked), *map(decode_record, encoded)]


def _is_plain(stage: Stage, parts: list[Any], context: Context) -> bool:
    """A trace with no record; or what matters only if repeated, and was seen once."""
    if stage is Stage.TRACES:
        return not any(rows.records or rows.client_spans for rows in parts)
    if stage is Stage.INVOCATIONS or needs_every_write(context) or redelivered_in(parts):
        return False
    if any(rows.always_checked or rows.histories for rows in parts):
        return False
    hashed = ((x.by_identity, x.by_key, x.by_spelling, x.unmarked, x.keyed_sends) for x in parts)
    return all(sum(len(x.hashes) for x in alike) <= 1 for alike in zip(*hashed, strict=True))


def _is_sensitive(stage: Stage, parts: list[Any]) -> bool:
    """A trace that has something to fold, or an identity that has a probe or an approval."""
    if stage is Stage.TRACES:
        encoded = (x for rows in parts for each in rows.records.values() for x in each)
        has_layers = any(x.layer or x.request for x in map(decode_record, encoded))
        return has_layers or any(rows.client_spans for rows in parts)
    if stage is Stage.WRITES:
        return any(x.kind != attr.WRITE for rows in parts for x in rows.always_checked)
    return False


def _times_in(parts: list[Any]) -> Iterator[int]:
    for invocation in (each for rows in parts for each in rows.invocations.values()):
        yield from (each.start for each in (*invocation.members, *invocation.requests))
        yield from (time for seal in invocation.seals for time in (seal.start, seal.end))
