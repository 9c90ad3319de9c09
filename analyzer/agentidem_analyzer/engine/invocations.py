"""The first reduce stage: one partition of invocations."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from agentidem_otel import attributes as attr

from ..checks.completeness import FINISHED, Completeness, Members, check_invocation
from ..model import Record, Seal
from .job import HistoryRows, InvocationRows, Job, Outbox, Overview, Summary
from .mapping import waits_for_seal
from .traces import operations_in


def reduce_invocations(
    job: Job, overview: Overview, parts: Iterable[InvocationRows]
) -> tuple[Summary, Outbox]:
    summary, outbox = Summary(), Outbox(job.partitions)
    parts = list(parts)
    members, seals, held = _gather(parts)
    traces = (trace for part in parts for trace in part.traces)
    for operation in operations_in(job, overview.records_results, traces, summary):
        trace_id = operation.trace_id
        mark = (None, operation.span_id, operation.start, FINISHED)
        members.setdefault(trace_id, Members("", trace_id, "", [])).marks.extend(mark)
        if operation.kind == attr.WRITE:
            summary.note_writes([operation])
            outbox.send_writes([operation])
        if job.invariants:
            held.setdefault(trace_id, []).append(operation)
    for group, present in members.items():
        seal = seals.get(group)
        state = check_invocation(present, seal, overview.edges)
        summary.operations += state.operations
        summary.findings += state.findings
        summary.sealed += seal is not None
        summary.unsealed += not state.sealed
        operations = held.get(group, [])
        for operation in operations:
            if operation.kind != attr.READ and waits_for_seal(operation):
                operation.delivery_id = seal.delivery_id if seal else ""
                outbox.send_writes([operation])
        if job.invariants:
            for rows in _history_rows(job, present, seal, state, operations):
                outbox.for_writes(rows.key).histories.append(rows)
    return summary, outbox


def _gather(
    parts: Iterable[InvocationRows],
) -> tuple[dict[str, Members], dict[str, Seal], dict[str, list[Record]]]:
    members: dict[str, Members] = {}
    seals: dict[str, Seal] = {}
    held: defaultdict[str, list[Record]] = defaultdict(list)
    for part in parts:
        for some in part.members:
            known = members.setdefault(some.invocation_id or some.trace_id, some)
            if known is not some:
                known.marks += some.marks
                known.trace_id = min(known.trace_id, some.trace_id)
        for seal in part.seals:
            other = seals.setdefault(seal.invocation_id, seal)
            if other is not seal:
                seals[seal.invocation_id] = max(other, seal, key=_strictness)
        for operation in part.held:
            held[operation.invocation_id or operation.trace_id].append(operation)
    for key, seal in seals.items():
        if key not in members:
            members[key] = Members(key, seal.trace_id, seal.run_id, [])
    return members, seals, held


def _strictness(seal: Seal) -> tuple[int, int, str]:
    return (seal.operation_count, seal.unsettled_count, seal.span_id)


def _history_rows(
    job: Job, members: Members, seal: Seal | None, state: Completeness, operations: list[Record]
) -> Iterator[HistoryRows]:
    for per in {rule.per for rule in job.invariants}:
        groups: defaultdict[str, list[Record]] = defaultdict(list)
        if per == "invocation":
            kind = "invocation" if members.invocation_id else "trace"
            groups[f"{kind} {members.invocation_id or members.trace_id}"] = operations
        elif per == "run":
            if seal is not None:  # an invocation that did nothing is a history too
                groups[_run_key(seal.run_id, seal.trace_id)] = []
            for operation in operations:
                groups[_run_key(operation.run_id, operation.trace_id)].append(operation)
        else:
            for operation in operations:
                if operation.kind != attr.READ or operation.identity_hash:
                    groups[_identity_key(job, operation)].append(operation)
        outcome = seal.outcome if seal else None
        for key, some in groups.items():
            yield HistoryRows(per, key, some, outcome, state.sealed, state.has_gaps)


def _run_key(run_id: str, trace_id: str) -> str:
    return f"run {run_id}" if run_id else f"trace {trace_id}"


def _identity_key(job: Job, operation: Record) -> str:
    trace = operation.trace_id if job.settings.per_trace else ""
    return "\0".join((operation.identity_hash, operation.run_id, operation.environment, trace))
