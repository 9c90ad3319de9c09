"""The stages that follow: each gathers one partition's rows into groups, and calls a check."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from ..checks.anomalies.keys import as_swallowed
from ..checks.grouping import is_about_a_write, needs_delivery_id
from ..checks.invocation import Invocation, check_invocation
from ..checks.totals import Context
from ..checks.trust import replays_among
from ..checks.write import check_keys, check_writes, needs_every_write
from ..invariants.grouping import HistoryPart, check_history, check_repeats, history_parts
from ..model.records import Record
from . import sifting
from .job import Job, Summary
from .rows import (
    Hashed,
    InvocationRows,
    Outbox,
    Stage,
    TraceRows,
    WriteRows,
    decode_record,
    redelivered_in,
)
from .traces import TraceStage, traces_in


def reduce(job: Job, stage: Stage, context: Context, rows: Iterable[Any]) -> tuple[Summary, Outbox]:
    """Run a stage on all the rows of one of its partitions."""
    summary, outbox = Summary(), Outbox(job.partitions)
    _STAGES[stage](job, context, list(rows), summary, outbox)
    return summary, outbox


def _reduce_traces(
    job: Job, context: Context, parts: list[TraceRows], summary: Summary, outbox: Outbox
) -> None:
    traces, stage = traces_in(parts), TraceStage(job, context)
    sifting.sift_traces(job, stage, parts, traces, summary.totals, outbox)
    while traces:
        stage.pass_on(traces.popitem()[1], summary.totals, outbox)


def _reduce_invocations(
    job: Job, context: Context, parts: list[InvocationRows], summary: Summary, outbox: Outbox
) -> None:
    """Check each invocation against its seal, and pass on what had to wait for that."""
    invocations: dict[str, Invocation] = {}
    for part in (*parts, sifting.sift_invocations(job, parts, summary.totals, outbox)):
        for key, piece in part.invocations.items():
            if invocations.setdefault(key, piece) is not piece:
                invocations[key].merge(piece)
    for invocation in invocations.values():
        result = check_invocation(invocation, context.edges)
        summary.totals.add_invocation(result)
        if (seal := result.seal) and seal.delivery_id and seal.outcome == "succeeded":
            outbox.for_writes(seal.delivery_id).finished.append(seal.invocation_id)
        for record in filter(needs_delivery_id, invocation.records):
            record.delivery_id = result.seal.delivery_id if result.seal else ""
            if is_about_a_write(record):
                outbox.send_write(record)
        if job.needs_histories:
            for history in history_parts(job.invariants, invocation, result, job.settings):
                outbox.for_writes(history.key).histories.append(history)


def _reduce_keys(
    job: Job, context: Context, parts: list[WriteRows], summary: Summary, outbox: Outbox
) -> None:
    """Check each key, and tell the next stage of replays, and of what a reused one swallowed."""
    sifting.sift_units(job, Stage.KEYS, context, parts)
    sifted = sifting.sift_keys(parts)
    repeated = _repeated([part.by_key for part in parts], also=[x.key_hash for x in sifted])
    summary.totals, swallowed = check_keys(context, sifted + repeated)
    summary.totals.replays.update(replays_among(_repeated([x.keyed_sends for x in parts])))
    for record in swallowed:
        outbox.for_writes(record.identity_hash).swallowed.append(record)


def _reduce_writes(
    job: Job, context: Context, parts: list[WriteRows], summary: Summary, _outbox: Outbox
) -> None:
    """Check the writes, and run the invariants."""
    never_folded = sifting.sift_units(job, Stage.WRITES, context, parts)
    sifted = sifting.sift_writes(job, parts, context.write_names.without_identity)
    always = [record for part in parts for record in part.always_checked] + sifted.by_identity
    by_identity = [part.by_identity for part in parts]
    if needs_every_write(context):
        repeated = [decode_record(record) for each in by_identity for record in each.records]
    else:
        repeated = _repeated(by_identity, also=[record.identity_hash for record in always])
    records = always + repeated
    if swallowed := [record for part in parts for record in part.swallowed]:
        records = as_swallowed(records, swallowed, context.settings)
    redelivered = redelivered_in(parts) | {record.delivery_id for record in sifted.by_delivery}
    delivered = (x for part in parts for x in part.by_delivery if x.delivery_id in redelivered)
    summary.totals = check_writes(
        context,
        by_identity=records,
        by_spelling=_repeated([part.by_spelling for part in parts]),
        unmarked=_repeated([part.unmarked for part in parts]),
        by_delivery=sifted.by_delivery + [decode_record(each.record) for each in delivered],
        finished={*sifted.finished, *(each for part in parts for each in part.finished)},
    )
    never_decoded = never_folded + sum(len(each.records) for each in by_identity) - len(repeated)
    summary.totals.counted.writes += never_decoded + sifted.writes
    plain = never_decoded + sifted.identities
    check_repeats(job.invariants, records, plain, context, summary.tallies)
    histories: defaultdict[tuple[str, str], list[HistoryPart]] = defaultdict(list)
    for part in parts:
        for piece in part.histories:
            histories[piece.per, piece.key].append(piece)
    for pieces in histories.values():
        check_history(job.invariants, pieces, context, summary.tallies)


def _repeated(parts: list[Hashed], also: Iterable[str] = ()) -> list[Record]:
    """The records whose hash occurs more than once, counting the hashes in `also`."""
    times = Counter(also)
    for part in parts:
        times.update(part.hashes)
    return [
        decode_record(record)
        for part in parts
        for its_hash, record in zip(part.hashes, part.records, strict=True)
        if times[its_hash] > 1
    ]


_STAGES: dict[Stage, Callable[[Job, Context, list[Any], Summary, Outbox], None]] = {
    Stage.TRACES: _reduce_traces,
    Stage.INVOCATIONS: _reduce_invocations,
    Stage.KEYS: _reduce_keys,
    Stage.WRITES: _reduce_writes,
}
