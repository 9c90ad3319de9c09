"""The map stage: spans to rows, each sent to the partition of the check that needs it."""

from agentidem_otel import attributes as attr

from ..checks.completeness import FINISHED, NOT_AN_OPERATION, PENDING, Members
from ..checks.ledger import stretches
from ..dialects import contract
from ..model import Operation, Seal, Span
from ..readers import splits
from ..readers.reading import Reading
from ..readers.splits import Split
from .job import Job, Outbox, Summary
from .traces import ToolMapper


def map_splits(job: Job, task: list[Split]) -> tuple[Summary, Outbox]:
    mapper = Mapper(job)
    for split in task:
        reading = Reading(job.sieve)
        for spans in splits.read(split, reading):
            mapper.add(spans)
        mapper.summary.readings.append((split.source, split.order, reading))
    return mapper.finish()


def map_spans(job: Job, spans: list[Span]) -> tuple[Summary, Outbox]:
    mapper = Mapper(job)
    mapper.add(spans)
    mapper.summary.spans = len(spans)
    return mapper.finish()


def waits_for_seal(operation: Operation) -> bool:
    """Its scope is the delivery, whose id may be on the invocation's span alone."""
    return operation.per_invocation and not operation.delivery_id


class Mapper:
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
        problems = self.summary.problems
        for span in spans:
            row = contract.parse(span, problems)
            if isinstance(row, Operation):
                self._add_operation(row)
                if row.ledger_id:
                    self._add_to_ledger(row, span)
            elif isinstance(row, Seal):
                self.outbox.for_invocation(row.invocation_id).seals.append(row)
            if self._tools:
                self._tools.add(span, row if isinstance(row, Operation) else None)

    def finish(self) -> tuple[Summary, Outbox]:
        self.summary.ledgers = {k: stretches(v) for k, v in self.summary.ledgers.items()}
        return self.summary, self.outbox

    def _add_to_ledger(self, write: Operation, span: Span) -> None:
        if (at := contract.count(span.attributes.get(attr.LEDGER_SEQUENCE))) is not None:
            ledger = self.summary.ledgers.setdefault((write.ledger_id, write.run_id), [])
            ledger.append((at, at, write.start, write.start))

    def _add_operation(self, operation: Operation) -> None:
        group = operation.invocation_id or operation.trace_id
        members = self._members.get(group)
        if members is None:
            members = Members(operation.invocation_id, operation.trace_id, operation.run_id, [])
            self._members[group] = members
            self.outbox.for_invocation(group).members.append(members)
        elif operation.trace_id < members.trace_id:
            members.trace_id = operation.trace_id
        state = PENDING if operation.pending else FINISHED
        if operation.kind not in (attr.READ, attr.WRITE):
            state = NOT_AN_OPERATION
        members.marks.append((operation.index, operation.span_id, operation.start, state))
        waits = False
        if operation.kind != attr.READ:
            if operation.kind == attr.WRITE:
                self.summary.note_write(operation)
            waits = waits_for_seal(operation)
            if not waits:
                self.outbox.send_write(operation)
        if waits or self._keeps_histories:
            self.outbox.for_invocation(group).held.append(operation)
