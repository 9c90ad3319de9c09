"""The stages that follow: each gathers one partition's rows into groups, and calls a check."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any

from msgspec import msgpack

from agentidem_otel import attributes as attr

from ..checks.grouping import group_by, is_about_a_write, needs_delivery_id
from ..checks.invocation import Invocation, check_invocation, member_of
from ..checks.totals import Context
from ..checks.write import check_writes, needs_every_write, note_attempts
from ..dialects import client_spans
from ..dialects.context import Labelled, with_context
from ..dialects.folding import fold
from ..dialects.requests import reached_a_model
from ..dialects.survey import ToolSeen
from ..invariants.grouping import HistoryPart, check_history, check_repeats, history_parts
from ..model import Record
from ..resends import in_order
from . import compiled
from .job import Job, Summary
from .rows import Hashed, InvocationRows, Outbox, Stage, TraceRows, WriteRows

_decode_record = msgpack.Decoder(Record).decode


def reduce(job: Job, stage: Stage, context: Context, rows: Iterable[Any]) -> tuple[Summary, Outbox]:
    """Run a stage on all the rows of one of its partitions."""
    summary, outbox = Summary(), Outbox(job.partitions)
    _STAGES[stage](job, context, list(rows), summary, outbox)
    return summary, outbox


def _reduce_traces(
    job: Job, context: Context, parts: list[TraceRows], summary: Summary, outbox: Outbox
) -> None:
    """Fold the layers of each call, and pass the attempts on."""
    records = _without_idle_client_spans([record for part in parts for record in part.records])
    wanted = chain((record.trace_id for record in records), *(part.parents for part in parts))
    handed = compiled.sift_traces(job, parts, wanted, summary.totals, outbox)
    records = list(_folded(records + handed.records, [*parts, handed], context, summary, outbox))
    note_attempts(records, summary.totals)
    needs_histories = job.needs_histories
    for record in records:
        if record.kind == attr.REQUEST:
            outbox.send_unmarked(record)
            continue
        needs_seal = needs_delivery_id(record)
        if needs_seal or needs_histories:
            outbox.invocation_of(record).records.append(record)
        if not needs_seal and is_about_a_write(record):
            outbox.send_write(record)


def _without_idle_client_spans(records: list[Record]) -> list[Record]:
    of_clients = group_by(
        (x for x in records if x.layer == client_spans.LAYER), attrgetter("trace_id")
    )
    telling = {trace for trace, spans in of_clients.items() if client_spans.could_matter(spans)}
    return [x for x in records if x.layer != client_spans.LAYER or x.trace_id in telling]


def _folded(
    records: list[Record],
    parts: list[TraceRows],
    context: Context,
    summary: Summary,
    outbox: Outbox,
) -> Iterator[Record]:
    parents = _parents(parts, {x.trace_id for x in records if x.layer or x.request})
    records = _with_context(records, parts)
    layered = {record.trace_id for record in records if record.layer or record.request}
    yield from (record for record in records if record.trace_id not in layered)
    tools: defaultdict[str, ToolSeen] = defaultdict(ToolSeen)
    traces = group_by(
        (each for each in records if each.trace_id in layered), attrgetter("trace_id")
    )
    for trace_id, trace in traces.items():
        attempts = fold(trace, parents[trace_id], context.tools, tools)
        # The next stage counts each invocation's members. Our own records are members already,
        # whether or not they were folded away, and those of tool spans become members here.
        ours = in_order(record for record in trace if not record.foreign)
        counted = summary.totals.counted
        counted.operations += sum(not x.foreign and x.kind != attr.REQUEST for x in attempts)
        counted.operations -= sum(record.kind != attr.REQUEST for record in ours)
        counted.model_calls += sum(map(reached_a_model, ours))
        for record in attempts:
            if record.foreign and record.kind != attr.REQUEST:
                outbox.invocation_of(record).members.append(member_of(record))
        yield from attempts
    summary.totals.tools = dict(tools)


def _parents(parts: list[TraceRows], traces: set[str]) -> defaultdict[str, dict[str, str]]:
    parents: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for part in parts:
        for trace_id in part.parents.keys() & traces:
            known, more = parents[trace_id], part.parents[trace_id]
            # Of spans with one id, the same one counts in whatever order they were read.
            known |= more | {x: max(known[x], more[x]) for x in known.keys() & more.keys()}
    return parents


def _with_context(records: list[Record], parts: list[TraceRows]) -> list[Record]:
    labelled: defaultdict[str, list[Labelled]] = defaultdict(list)
    for part in parts:
        for trace_id, spans in part.labelled.items():
            labelled[trace_id] += spans
    if not labelled:
        return records
    parents = _parents(parts, set(labelled))
    result = [record for record in records if record.trace_id not in labelled]
    traces = group_by((x for x in records if x.trace_id in labelled), attrgetter("trace_id"))
    for trace_id, trace in traces.items():
        result += with_context(trace, labelled[trace_id], parents[trace_id])
    return result


def _reduce_invocations(
    job: Job, context: Context, parts: list[InvocationRows], summary: Summary, outbox: Outbox
) -> None:
    """Check each invocation against its seal, and pass on what had to wait for that."""
    invocations: dict[str, Invocation] = {}
    for part in (*parts, compiled.sift_invocations(job, parts, summary.totals, outbox)):
        for key, piece in part.invocations.items():
            if invocations.setdefault(key, piece) is not piece:
                invocations[key].merge(piece)
    for invocation in invocations.values():
        result = check_invocation(invocation, context.edges)
        summary.totals.add_invocation(result)
        for record in filter(needs_delivery_id, invocation.records):
            record.delivery_id = result.seal.delivery_id if result.seal else ""
            if is_about_a_write(record):
                outbox.send_write(record)
        if job.needs_histories:
            for history in history_parts(job.invariants, invocation, result, job.settings):
                outbox.for_writes(history.key).histories.append(history)


def _reduce_writes(
    job: Job, context: Context, parts: list[WriteRows[Any]], summary: Summary, _outbox: Outbox
) -> None:
    """Check the writes, and run the invariants."""
    sifted = compiled.sift_writes(parts, context.write_names.without_identity)
    parts = [*parts, sifted.rows]
    always = [record for part in parts for record in part.always_checked]
    by_identity = [part.by_identity for part in parts]
    if needs_every_write(context):
        repeated = [_decoded(record) for each in by_identity for record in each.records]
    else:
        repeated = _repeated(by_identity, also=[record.identity_hash for record in always])
    summary.totals = check_writes(
        context,
        by_identity=always + repeated,
        by_key=_repeated([part.by_key for part in parts]),
        by_spelling=_repeated([part.by_spelling for part in parts]),
        unmarked=_repeated([part.unmarked for part in parts]),
    )
    never_decoded = sum(len(each.records) for each in by_identity) - len(repeated)
    summary.totals.counted.writes += never_decoded + sifted.writes
    plain = never_decoded + sifted.identities
    check_repeats(job.invariants, always + repeated, plain, context, summary.tallies)
    histories: defaultdict[tuple[str, str], list[HistoryPart]] = defaultdict(list)
    for part in parts:
        for piece in part.histories:
            histories[piece.per, piece.key].append(piece)
    for pieces in histories.values():
        check_history(job.invariants, pieces, context, summary.tallies)


def _repeated(parts: list[Hashed[Any]], also: Iterable[str] = ()) -> list[Record]:
    """The records whose hash occurs more than once, counting the hashes in `also`."""
    times = Counter(also)
    for part in parts:
        times.update(part.hashes)
    return [
        _decoded(record)
        for part in parts
        for its_hash, record in zip(part.hashes, part.records, strict=True)
        if times[its_hash] > 1
    ]


def _decoded(record: Any) -> Record:
    return record if isinstance(record, Record) else _decode_record(record)


_STAGES: dict[Stage, Callable[[Job, Context, list[Any], Summary, Outbox], None]] = {
    Stage.TRACES: _reduce_traces,
    Stage.INVOCATIONS: _reduce_invocations,
    Stage.WRITES: _reduce_writes,
}
