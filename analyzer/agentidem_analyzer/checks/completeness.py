"""Is all of an invocation here? Its seal says how many records it had."""

from dataclasses import dataclass, field
from typing import Any, Final

from msgspec import Struct

from ..model import TIME_ROUNDING, Seal
from ..report import Finding
from .findings import finding, plural

FINISHED: Final = 0
PENDING: Final = 1
NOT_AN_OPERATION: Final = 2

# A record's index, span id, start time, and one of the three above.
Mark = tuple[int | None, str, int, int]


class Members(Struct, gc=False, array_like=True):
    """Some of the records of one invocation or, where there is none, of one trace."""

    invocation_id: str
    trace_id: str
    run_id: str
    # Marks, end to end: millions of small tuples would cost more than all the checks.
    marks: list[Any]


@dataclass(frozen=True)
class Edges:
    """When a live export began and ended, and how near to that a gap is excused."""

    first: int = 0
    last: int = 0
    grace: int = 0

    def near_start(self, time: int) -> bool:
        return bool(self.grace) and time <= self.first + self.grace

    def near_end(self, time: int) -> bool:
        return bool(self.grace) and time >= self.last - self.grace


@dataclass(slots=True)
class Completeness:
    operations: int = 0
    sealed: bool = False
    has_gaps: bool = False
    findings: list[Finding] = field(default_factory=list)


def _is_plainly_whole(flat: list[Any], seal: Seal) -> bool:
    """The usual case, told quickly: each operation is here once, and has finished."""
    expected = seal.operation_count
    if len(flat) != 4 * expected or seal.unsettled_count or any(flat[3::4]):
        return False
    return set(flat[::4]) == set(range(expected))


def _distinct(flat: list[Any]) -> set[Mark]:
    found: set[Mark] = set(zip(flat[::4], flat[1::4], flat[2::4], flat[3::4], strict=True))
    if len({mark[1] for mark in found}) == len(found):
        return found
    starts = {(span_id, start) for _, span_id, start, _ in found}
    return {
        (
            index,
            span_id,
            start - TIME_ROUNDING * ((span_id, start - TIME_ROUNDING) in starts),
            state,
        )
        for index, span_id, start, state in found
    }


def check_invocation(members: Members, seal: Seal | None, edges: Edges) -> Completeness:
    if seal is not None and _is_plainly_whole(members.marks, seal):
        return Completeness(seal.operation_count, sealed=True)
    marks = _distinct(members.marks)
    finished = {mark[:3] for mark in marks if mark[3] != PENDING}
    unfinished = {mark[:3] for mark in marks if mark[3] == PENDING} - finished
    result = Completeness(sum(mark[3] == FINISHED for mark in marks) + len(unfinished))
    if not members.invocation_id:
        return result
    indexes = {mark[0] for mark in marks if mark[0] is not None}

    def report(code: str, message: str, missing: int = 0) -> None:
        result.findings.append(
            finding(
                code,
                message,
                missing=missing or None,
                run_id=members.run_id or None,
                trace_id=members.trace_id,
                invocation_id=members.invocation_id,
            )
        )

    if seal is None:
        result.has_gaps = True
        if not edges.near_end(max(mark[2] for mark in marks)):
            missing = max(indexes, default=-1) + 1 - len(indexes)
            lost = f", and at least {plural(missing, 'record')} missing" if missing else ""
            name = f"Invocation {members.invocation_id} (trace {members.trace_id})"
            why = "it was killed, is still running, or its span was lost"
            report("incomplete_evidence", f"{name} has no seal{lost}: {why}.", missing)
        return result

    name = f"Invocation {seal.name} ({seal.invocation_id}, trace {seal.trace_id})"
    expected = seal.operation_count
    late = sum(index >= expected for index in indexes)
    # An emitter in another language may seal with a count and give no indexes.
    unindexed = sum(mark[0] is None for mark in finished | unfinished)
    absent = max(0, expected - (len(indexes) - late) - unindexed)
    # A start record proves only the start: under a settled seal, the rest was lost.
    missing = absent + max(0, len(unfinished) - seal.unsettled_count - late)
    result.sealed, result.has_gaps = not missing, bool(missing or seal.unsettled_count)
    if edges.near_start(seal.start):  # the export began after its first records had gone by
        missing -= min(absent, min(indexes, default=expected))
    if missing:
        lacks = f"is missing {missing:,} of its {plural(expected, 'record')}"
        report("incomplete_evidence", f"{name} {lacks}.", missing)
    if unsettled := seal.unsettled_count or late:
        report("unsettled_work", f"{name} closed with {plural(unsettled, 'job')} not yet done.")
    return result
