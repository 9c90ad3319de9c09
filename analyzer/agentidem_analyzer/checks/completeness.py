"""Is all of an invocation here? Its seal says how many records it had."""

from dataclasses import dataclass, field
from typing import Final

from msgspec import Struct

from ..model import Seal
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
    marks: list[Mark]


@dataclass(slots=True)
class Completeness:
    operations: int = 0
    sealed: bool = False
    has_gaps: bool = False
    findings: list[Finding] = field(default_factory=list)


def check_invocation(members: Members, seal: Seal | None) -> Completeness:
    marks = set(members.marks)
    finished = {mark[:3] for mark in marks if mark[3] != PENDING}
    unfinished = {mark[:3] for mark in marks if mark[3] == PENDING} - finished
    result = Completeness(sum(mark[3] == FINISHED for mark in marks) + len(unfinished))
    if not members.invocation_id:
        return result
    indexes = {mark[0] for mark in marks if mark[0] is not None}
    run_id = members.run_id or None
    if seal is None:
        missing = max(indexes, default=-1) + 1 - len(indexes)
        lost = f", and at least {plural(missing, 'record')} missing" if missing else ""
        message = (
            f"Invocation {members.invocation_id} (trace {members.trace_id}) has no seal{lost}: "
            "it was killed, is still running, or its span was lost."
        )
        result.has_gaps = True
        result.findings = [
            finding("incomplete_evidence", message, missing=missing or None, run_id=run_id)
        ]
        return result

    name = f"Invocation {seal.name} ({seal.invocation_id}, trace {seal.trace_id})"
    late = sum(index >= seal.operation_count for index in indexes)
    # An emitter in another language may seal with a count and give no indexes.
    unindexed = sum(mark[0] is None for mark in finished | unfinished)
    missing = max(0, seal.operation_count - (len(indexes) - late) - unindexed)
    # A start record proves only the start: under a settled seal, the rest was lost.
    missing += max(0, len(unfinished) - seal.unsettled_count - late)
    if missing:
        message = f"{name} is missing {missing:,} of its {plural(seal.operation_count, 'record')}."
        result.findings.append(
            finding("incomplete_evidence", message, missing=missing, run_id=run_id)
        )
    if seal.unsettled_count or late:
        what = [f"{plural(seal.unsettled_count, 'piece')} of work still running"]
        what = what * bool(seal.unsettled_count) + [f"{plural(late, 'record')} to come"] * bool(
            late
        )
        message = f"{name} closed with {' and '.join(what)}."
        result.findings.append(finding("unsettled_work", message, run_id=run_id))
    result.sealed = not missing
    result.has_gaps = bool(missing) or seal.unsettled_count > late + len(unfinished)
    return result
