"""The map stage: spans to rows, each sent to the partition of the check that needs it."""

from itertools import filterfalse, groupby, repeat
from operator import attrgetter

from agentidem_otel import attributes as attr

from ..checks.completeness import FINISHED, NOT_AN_OPERATION, PENDING, Members
from ..checks.ledger import stretches
from ..dialects import contract
from ..model import Record, Seal, Span
from ..readers.framing import splits
from ..readers.framing.splits import Split
from ..readers.read_state import ReadState
from .job import Job, Outbox, Summary
from .traces import ToolMapper


def map_splits(job: Job, task: list[Split]) -> tuple[Summary, Outbox]:
    mapper = Mapper(job)
    reading = ReadState(job.prefilter)
    for split in task:
        reading = ReadState(job.prefilter, dense=reading.dense)
        for spans in splits.read(split, reading):
            mapper.add(spans)
        mapper.summary.readings.append((split.source, split.order, reading))
    return mapper.finish()


def map_spans(job: Job, spans: list[Span]) -> tuple[Summary, Outbox]:
    mapper = Mapper(job)
    mapper.add(spans)
    mapper.summary.spans = len(spans)
    return mapper.finish()


def waits_for_seal(operation: Record) -> bool:
    """Its scope is the delivery, whose id may be on the invocation's span alone."""
    return operation.per_invocation and not operation.delivery_id


class Mapper:
    """It works a batch at a time, to make as few calls for each span as it can."""

    def __init__(self, job: Job) -> None:
        self.summary = Summary()
        self.outbox = Outbox(job.partitions)
        self._keeps_histories = bool(job.invariants)
        self._needs_extent = bool(job.settings.grace)
        self._tools = ToolMapper(job, self.summary, self.outbox) if job.rules else None
        self._members: dict[str, Members] = {}

    def add(self, spans: list[Span]) -> None:
        if self._needs_extent and (ends := [span.end for span in spans if span.end]):
            self.summary.merge(Summary(extent=[min(ends), max(ends)]))
        rows = list(map(contract.parse, spans, repeat(self.summary.problems)))
        operations = [row for row in rows if isinstance(row, Record)]
        self._add_marks(operations)
        self._add_writes([each for each in operations if each.kind != attr.READ])
        for seal in (row for row in rows if isinstance(row, Seal)):
            self._add_seal(seal)
        for operation in operations if self._keeps_histories else ():
            self._hold(operation)
        if self._tools:
            for span, row in zip(spans, rows, strict=True):
                self._tools.add(span, row if isinstance(row, Record) else None)

    def finish(self) -> tuple[Summary, Outbox]:
        self.summary.ledgers = {k: stretches(v) for k, v in self.summary.ledgers.items() if v}
        return self.summary, self.outbox

    def _add_seal(self, seal: Seal) -> None:
        self.outbox.for_invocation(seal.invocation_id).seals.append(seal)

    def _add_marks(self, operations: list[Record]) -> None:
        for o in operations:
            members = self._members_of(o.invocation_id, o.trace_id, o.run_id)
            state = PENDING if o.pending else FINISHED
            if o.kind not in (attr.READ, attr.WRITE):
                state = NOT_AN_OPERATION
            members.marks += (o.index, o.span_id, o.start, state)

    def _members_of(self, invocation_id: str, trace_id: str, run_id: str) -> Members:
        group = invocation_id or trace_id
        members = self._members.get(group)
        if members is None:
            members = self._members[group] = Members(invocation_id, trace_id, run_id, [])
            self.outbox.for_invocation(group).members.append(members)
        elif trace_id < members.trace_id:
            members.trace_id = trace_id
        return members

    def _add_writes(self, records: list[Record]) -> None:
        """Probes and approvals go where their writes do."""
        if not records:
            return
        self.summary.note_writes([each for each in records if each.kind == attr.WRITE])
        for ledger, writes in groupby(records, attrgetter("ledger_id", "run_id")):
            if ledger[0]:
                entries = [
                    (w.sequence, w.sequence, w.start, w.start)
                    for w in writes
                    if w.sequence is not None
                ]
                self.summary.ledgers.setdefault(ledger, []).extend(entries)
        waiting = [each for each in records if each.per_invocation and waits_for_seal(each)]
        self.outbox.send_writes(list(filterfalse(waits_for_seal, records)) if waiting else records)
        for operation in () if self._keeps_histories else waiting:
            self._hold(operation)

    def _hold(self, operation: Record) -> None:
        self.outbox.for_invocation(operation.invocation_id or operation.trace_id).held.append(
            operation
        )
