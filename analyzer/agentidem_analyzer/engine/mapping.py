"""The first stage: spans become rows, each addressed to the stage that needs it."""

from collections import defaultdict
from functools import cache, lru_cache, partial
from hashlib import blake2b

from msgspec.structs import replace

from agentidem_otel import attributes as attr

from ..checks import assumptions
from ..checks.anomalies.ledger import LedgerKey, ranges_of
from ..checks.grouping import is_about_a_write
from ..checks.invocation import Member, member_of
from ..dialects import client_spans, context, contract, requests, tools, unknown
from ..dialects.frameworks import openinference
from ..dialects.services import Services
from ..dialects.survey import ToolSeen
from ..dialects.tool_span import ToolSpan
from ..model.records import Problem, Record, Seal, Span
from ..readers.formats.jaeger_json import WARNINGS, cut_off_in
from ..readers.framing import splits
from ..readers.framing.splits import Split
from ..readers.read_state import ReadState
from . import decoding, forms, units
from .job import Job, Summary
from .rows import Outbox


def map_splits(job: Job, task: list[Split]) -> tuple[Summary, Outbox]:
    mapper = _Mapper(job)
    decoder = decoding.decoder_for(job, mapper.sort_of, mapper.form_of) if job.compiled else None
    if decoder and job.packs_all:
        mapper.outbox = decoding.PackingOutbox(job, decoder)
    dense = False
    for split in task:
        state = ReadState(job.prefilter, dense=dense, decoder=decoder)
        for spans in splits.read(split, state):
            mapper.add(spans)
        dense, state.decoder = state.dense, None
        mapper.summary.splits_read.append((split.source, split.order, state))
    summary, outbox = mapper.finish()
    if decoder is not None:
        decoding.finish_mapping(decoder, job, summary.totals, outbox)
    return summary, outbox


def map_spans(job: Job, spans: list[Span]) -> tuple[Summary, Outbox]:
    mapper = _Mapper(job)
    mapper.add(spans)
    mapper.summary.totals.counted.spans = len(spans)
    return mapper.finish()


class _Mapper:
    def __init__(self, job: Job) -> None:
        self.summary = Summary()
        self._job = job
        self.outbox = Outbox(job.partitions)
        # By ledger and run: each write's sequence number and start.
        self._ledgers: defaultdict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
        self._request_rules = job.request_rules
        self._client_spans = client_spans.Reader(self._request_rules)
        self._services = Services(job.settings)
        self._tools: defaultdict[str, ToolSeen] = defaultdict(ToolSeen)
        self._reads_all = job.prefilter.markers is None
        self._keeps_reads = job.keeps_reads
        self._keeps_parents = job.keeps_parents
        self._needs_every_span = job.keeps_reads or job.keeps_parents
        self._context_names = context.names_of(job.attributes)
        self._beyond_a_plain_read = contract.BEYOND_A_PLAIN_READ | {*self._context_names, WARNINGS}
        self._respelled = lru_cache(4096)(partial(unknown.respelled, rules=job.tool_rules))
        self._ruled_name = lru_cache(4096)(partial(unknown.ruled_name, rules=job.tool_rules))
        self._may_have_a_rule = cache(
            lambda name: any(tools.names_are_related(name, rule) for rule in job.tool_rules)
        )

    def add(self, spans: list[Span]) -> None:
        outbox, seen = self.outbox, self.summary.totals.input
        if self._job.settings.grace:
            seen.note_end_times([span.end for span in spans if span.end])
        times: list[int] = []
        has_rules, context_names = bool(self._job.tool_rules), self._context_names
        for span in spans if self._needs_every_span else self._after_counting_reads(spans, times):
            row = contract.parse(span, seen.damaged_spans)
            if isinstance(row, Record):
                self._add_record(row)
            elif row is not None:
                outbox.for_invocation(row.invocation_id, row.trace_id, row.run_id).seals.append(row)
                if has_rules and row.delivery_id:
                    outbox.for_trace(row.trace_id).seals.append(row)
            else:
                row = self._add_client_span(span)
            labelled = context.labelled(span, context_names)
            if labelled or self._keeps_parents or type(row) is Seal:
                outbox.send_link(span.trace_id, span.span_id, span.parent_id, labelled)
            if has_rules:
                row = self._add_for_tool_rules(span, row)
            if row is not None:
                times += row.start, row.end
            if attr.UNHOOKED in span.attributes:
                texts = map(context.label_text, contract.unhooked_in(span))
                seen.unhooked.update((span.service, each) for each in texts)
            if WARNINGS in span.attributes and (problem := cut_off_in(span.attributes[WARNINGS])):
                seen.damaged_spans.append(Problem(f"trace {span.trace_id}", "", problem))
        seen.note_period(times)

    def _after_counting_reads(self, spans: list[Span], times: list[int]) -> list[Span]:
        """Most spans are reads that only need counting, so no record is made of those."""
        others = []
        for span in spans:
            attributes = span.attributes
            if (
                attributes.get(attr.KIND) == attr.READ
                and self._beyond_a_plain_read.isdisjoint(attributes)
                and (index := contract.index_of_plain_read(span)) is not None
            ):
                trace_id = span.trace_id
                invocation = self.outbox.for_invocation(
                    attributes[attr.INVOCATION_ID], trace_id, ""
                )
                invocation.members.append(Member(trace_id, span.span_id, span.start, index))
                times += span.start, span.end
            else:
                others.append(span)
        return others

    def _add_record(self, record: Record) -> None:
        if record.request:
            self._add_request(record)
            return
        self.outbox.invocation_of(record).members.append(member_of(record))
        if self._keeps_reads or record.layer or is_about_a_write(record):
            self.outbox.send_to_trace(record)
            if record.kind == attr.WRITE:
                if not record.harmless:
                    self.summary.totals.input.marked_writes.add(record.name)
                self._note_in_ledger(record)

    def _note_in_ledger(self, write: Record) -> None:
        if write.ledger_id and write.sequence is not None:
            self._ledgers[write.ledger_id, write.run_id].append((write.sequence, write.start))

    def _add_client_span(self, span: Span) -> Record | None:
        request = self._client_spans.read(span)
        # A reader may give spans that the prefilter would not, which must make no difference.
        catalogue = self._job.settings.catalogue
        if request is None or not (self._reads_all or client_spans.is_marked(span, catalogue)):
            return None
        if request.key_basis and request.key_lifetime is None:
            request.key_lifetime = self._job.settings.given_key_lifetime
        self.outbox.send_client_span(request)
        if requests.facts_of(request).rule:
            self._tools[request.name].requests += 1
        return request

    def _add_request(self, request: Record) -> None:
        facts = requests.facts_of(request)
        if requests.is_at_a_store(request):
            return
        if facts.index is not None:
            self.outbox.invocation_of(request).requests.append(member_of(request))
        self._note_in_ledger(request)
        self._describe(request)
        if facts.kind != attr.READ or facts.in_operation:
            self.outbox.send_to_trace(request)

    def _describe(self, request: Record) -> None:
        self._services.correct_kind(request, requests.facts_of(request))
        if self._job.tool_rules:
            requests.apply_rule(request, self._request_rules, self._tools)
        if request.basis == attr.BY_NAME:
            self.summary.totals.assumptions.add(assumptions.of_guessed_read(request))

    def sort_of(self, record: Record) -> tuple[bytes | None, bool]:
        """For the compiled module, which asks once for all the records that are like this one.

        None if they must be added here. And whether that holds only for this request's own path.
        """
        is_by_path = False
        if facts := record.request:
            is_by_path = self._services.goes_by_its_path(facts)
            is_by_path |= self._request_rules.has_paths_for(facts.method)
            as_read = replace(record, request=replace(facts))
            self._describe(record)
            if record != as_read or (self._job.tool_rules and record.arguments):
                return None, is_by_path
        self._services.describe([record])
        return blake2b(units.sort_of(record), digest_size=16).digest(), is_by_path

    def _add_for_tool_rules(self, span: Span, row: Record | Seal | None) -> Record | Seal | None:
        if isinstance(row, Record) and row.kind in (attr.READ, attr.WRITE):
            self._tools[row.name].own_records += 1
        elif row is None and (found := self._call_in(span)):
            layer, tool = found
            self._note_call(span, layer, tool)
            if self._may_have_a_rule(tool.name):
                row = tools.as_record(span, layer, tool)
                self.outbox.send_to_trace(row)
        elif openinference.CREW in span.attributes:
            for name in openinference.tools_of_a_crew(span) & self._job.tool_rules.keys():
                self._tools[name].crews += 1
        return row

    def _note_call(self, span: Span, layer: str, tool: ToolSpan) -> None:
        self._tools[tool.name].dialects.add(layer)
        self._tools[tool.name].calls_by_crews += openinference.is_called_by_a_crew(span, tool)
        if tool.result is not None and tool.is_a_tool:
            self.summary.totals.layers_with_results.add(layer)

    def form_of(self, span: Span) -> forms.Form | None:
        """For the compiled module, which asks once for all the spans that are like this one."""
        is_more = attr.UNHOOKED in span.attributes or WARNINGS in span.attributes
        if is_more or not self._job.tool_rules or client_spans.is_of_a_request(span):
            return None
        if not (found := self._call_in(span)) or not found[1].is_a_tool:
            return None
        layer, tool = found
        self._note_call(span, layer, tool)
        rule, makes_a_record = self._job.tool_rules.get(tool.name), self._may_have_a_rule(tool.name)
        return forms.form_of(span, layer, tool, rule, makes_a_record=makes_a_record)

    def _call_in(self, span: Span) -> tuple[str, ToolSpan] | None:
        found = tools.recognise(span)
        if found and (found[1].is_a_tool or not found[1].is_a_call):
            found[1].name = self._respelled(found[1].name)
            return found if found[1].is_a_call else None
        name = self._ruled_name(found[1].name if found else span.name)
        guess = unknown.read(span, self._job.tool_rules, name)
        if guess is None:
            return None
        if found and name and not unknown.is_a_node(span):
            found[1].name = name
            found[1].arguments = found[1].arguments or guess.arguments
            return found
        return unknown.LAYER, guess

    def finish(self) -> tuple[Summary, Outbox]:
        for key, writes in self._ledgers.items():
            self.summary.totals.input.ledgers[LedgerKey(*key)] = list(ranges_of(writes))
        self.summary.totals.tools = dict(self._tools)
        return self.summary, self.outbox
