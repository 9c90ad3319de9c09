"""The first stage: spans become rows, each addressed to the stage that needs it."""

from collections import defaultdict
from functools import cache

from agentidem_otel import attributes as attr

from ..checks import assumptions
from ..checks.grouping import is_about_a_write
from ..checks.invocation import member_of
from ..dialects import contract, requests, tools
from ..dialects.survey import ToolSeen
from ..model import Record, Seal, Span
from ..readers.framing import splits
from ..readers.framing.splits import Split
from ..readers.read_state import ReadState
from .job import Job, Summary
from .rows import Outbox


def map_splits(job: Job, task: list[Split]) -> tuple[Summary, Outbox]:
    mapper = _Mapper(job)
    dense = False
    for split in task:
        state = ReadState(job.prefilter, dense=dense)
        for spans in splits.read(split, state):
            mapper.add(spans)
        dense = state.dense
        mapper.summary.splits_read.append((split.source, split.order, state))
    return mapper.finish()


def map_spans(job: Job, spans: list[Span]) -> tuple[Summary, Outbox]:
    mapper = _Mapper(job)
    mapper.add(spans)
    mapper.summary.totals.counted.spans = len(spans)
    return mapper.finish()


class _Mapper:
    def __init__(self, job: Job) -> None:
        self.summary = Summary()
        self._job = job
        self._outbox = Outbox(job.partitions)
        self._writes: list[Record] = []
        self._requests: list[Record] = []
        self._request_rules = job.request_rules
        self._tools: defaultdict[str, ToolSeen] = defaultdict(ToolSeen)
        # A read matters only for the count of its invocation, unless one of these looks at it.
        self._keeps_reads = bool(job.invariants or job.tool_rules)
        self._may_have_a_rule = cache(
            lambda name: any(tools.names_are_related(name, rule) for rule in job.tool_rules)
        )

    def add(self, spans: list[Span]) -> None:
        outbox, seen = self._outbox, self.summary.totals.input
        if self._job.settings.grace:
            seen.note_end_times([span.end for span in spans if span.end])
        for span in spans:
            row = contract.parse(span, seen.damaged_spans)
            if isinstance(row, Record) and row.request:
                self._add_request(row)
            elif isinstance(row, Record):
                outbox.invocation_of(row).members.append(member_of(row))
                if is_about_a_write(row) or row.layer or self._keeps_reads:
                    outbox.for_trace(row.trace_id).records.append(row)
                if row.kind == attr.WRITE:
                    self._writes.append(row)
            elif isinstance(row, Seal):
                outbox.for_invocation(
                    invocation_id=row.invocation_id, trace_id=row.trace_id, run_id=row.run_id
                ).seals.append(row)
            if self._job.tool_rules:
                self._add_for_tool_rules(span, row)

    def _add_request(self, request: Record) -> None:
        facts = requests.facts_of(request)
        if facts.index is not None:
            self._outbox.invocation_of(request).requests.append(member_of(request))
        if request.ledger_id:
            self._requests.append(request)
        if self._job.tool_rules:
            requests.apply_rule(request, self._request_rules, self._tools)
        if request.basis == attr.BY_NAME:
            self.summary.totals.assumptions.add(assumptions.of_guessed_read(request))
        if facts.kind != attr.READ or facts.in_operation:
            self._outbox.for_trace(request.trace_id).records.append(request)

    def _add_for_tool_rules(self, span: Span, row: Record | Seal | None) -> None:
        rows = self._outbox.for_trace(span.trace_id)
        if span.parent_id:
            rows.parents.setdefault(span.trace_id, {})[span.span_id] = span.parent_id
        if isinstance(row, Record):
            if row.kind in (attr.READ, attr.WRITE):
                self._tools[row.name].own_records += 1
        elif found := tools.recognise(span):
            layer, tool = found
            self._tools[tool.name].dialects.add(layer)
            if tool.result is not None:
                self.summary.totals.layers_with_results.add(layer)
            if self._may_have_a_rule(tool.name):
                rows.records.append(tools.as_record(span, layer, tool))

    def finish(self) -> tuple[Summary, Outbox]:
        self.summary.totals.input.note_ledgers(self._writes + self._requests)
        self.summary.totals.input.marked_writes = {each.name for each in self._writes}
        self.summary.totals.tools = dict(self._tools)
        return self.summary, self._outbox
