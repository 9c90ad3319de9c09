"""The traces stage: the layers of each call are folded, and the attempts are passed on."""

from collections import defaultdict
from itertools import zip_longest

from agentidem_otel import attributes as attr

from ..checks.grouping import is_about_a_write, needs_delivery_id
from ..checks.invocation import member_of
from ..checks.totals import Context, Totals
from ..checks.trust import keyed_sends_in, replays_among
from ..checks.write import note_attempts
from ..dialects import client_sends
from ..dialects.context import with_context
from ..dialects.deliveries import with_deliveries
from ..dialects.folding import Layers, fold
from ..dialects.requests import reached_a_model
from ..dialects.services import Services
from ..dialects.survey import ToolSeen
from ..model.records import Record
from ..model.resends import in_order
from .job import Job
from .rows import Outbox, Trace, TraceRows, decode_record


def traces_in(parts: list[TraceRows]) -> defaultdict[str, Trace]:
    traces: defaultdict[str, Trace] = defaultdict(Trace)
    for part in parts:
        for trace_id, encoded in part.records.items():
            traces[trace_id].encoded += encoded
        for trace_id, parents in part.parents.items():
            traces[trace_id].add_parents(parents)
        for trace_id, labelled in part.labelled.items():
            traces[trace_id].labelled += labelled
        for seal in part.seals:
            traces[seal.trace_id].seals.append(seal)
        for span in part.client_spans:
            traces[span.trace_id].client_spans.append(span)
    return traces


class TraceStage:
    def __init__(self, job: Job, context: Context) -> None:
        self.context = context
        self.services = Services(job.settings)
        self._settings = job.settings
        self._needs_histories = job.needs_histories

    def pass_on(
        self, trace: Trace, totals: Totals, outbox: Outbox, layers: Layers | None = None
    ) -> list[Record]:
        """Also returns the attempts. With `layers`, it is only a part of a trace that has those."""
        records = as_read = [*map(decode_record, trace.encoded), *trace.records]
        if trace.client_spans and client_sends.could_matter(trace.client_spans):
            records += trace.client_spans
        if trace.labelled:
            records = with_context(records, trace.labelled, trace.parents)
        if layers or any(record.layer or record.request for record in records):
            # Not in the map stage, whose rows a state keeps while options and the catalogue change.
            self.services.describe(records)
            records = self._folded(records, trace.parents, layers, totals, outbox)
            records = with_deliveries(records, trace.seals, trace.parents, as_read)
            for send in keyed_sends_in(records):
                outbox.send_keyed(send)
                totals.replays.update(replays_among([send]) if send.replayed else ())
        if any(map(needs_delivery_id, records)):
            records = in_order(records)  # or two copies of one span could go on by different ways
        note_attempts(records, self._settings, totals)
        for record, encoded in zip_longest(records, trace.encoded if records is as_read else ()):
            if record.kind == attr.REQUEST:
                outbox.send_unmarked(record)
                continue
            needs_seal = needs_delivery_id(record)
            if needs_seal or self._needs_histories:
                outbox.invocation_of(record).records.append(record)
            if not needs_seal and is_about_a_write(record):
                outbox.send_write(record, encoded)
        return records

    def _folded(
        self,
        records: list[Record],
        parents: dict[str, str],
        layers: Layers | None,
        totals: Totals,
        outbox: Outbox,
    ) -> list[Record]:
        tools = defaultdict(ToolSeen, totals.tools)
        attempts = fold(records, parents, self.context.tools, tools, layers)
        totals.tools |= tools
        # The next stage counts each invocation's members. Our own records are members already,
        # whether or not they were folded away, and those of tool spans become members here.
        ours = in_order(record for record in records if not record.foreign)
        counted = totals.counted
        counted.operations += sum(not x.foreign and x.kind != attr.REQUEST for x in attempts)
        counted.operations -= sum(record.kind != attr.REQUEST for record in ours)
        counted.model_calls += sum(map(reached_a_model, ours))
        for record in attempts:
            if record.foreign and record.kind != attr.REQUEST:
                outbox.invocation_of(record).members.append(member_of(record))
        return attempts
