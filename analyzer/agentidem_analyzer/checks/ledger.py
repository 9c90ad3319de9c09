"""Gaps in the running count of each process's writes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from ..report import Finding
from .completeness import Edges
from .findings import finding, plural

# Sequence numbers with no gap: the first, the last, and the start times of those two writes.
Stretch = tuple[int, int, int, int]

_MAX_GAPS_NAMED = 3


def stretches(pieces: Iterable[Stretch]) -> list[Stretch]:
    ordered = sorted(pieces)
    joined: list[Stretch] = []
    first, last, began, ended = ordered[0]
    for piece in ordered:
        if piece[0] > last + 1:
            joined.append((first, last, began, ended))
            first, last, began, ended = piece
        elif piece[1] > last:
            last, ended = piece[1], piece[3]
    return [*joined, (first, last, began, ended)]


@dataclass
class LedgerState:
    findings: list[Finding] = field(default_factory=list)
    # It starts late, or has gaps only where the export was cut.
    unsealed: bool = False


def check_ledger(ledger_id: str, run_id: str, pieces: list[Stretch], edges: Edges) -> LedgerState:
    present = stretches(pieces)
    gaps = [
        (before[1] + 1, after[0] - 1)
        for before, after in pairwise(present)
        if not edges.near_start(after[2]) and not edges.near_end(before[3])
    ]
    state = LedgerState(unsealed=present[0][0] > 0 or len(gaps) < len(present) - 1)
    if gaps:
        missing = sum(last - first + 1 for first, last in gaps)
        named = [str(a) if a == b else f"{a}-{b}" for a, b in gaps[:_MAX_GAPS_NAMED]]
        named += ["…"] * (len(gaps) > _MAX_GAPS_NAMED)
        message = (
            f"{plural(missing, 'write')} {'is' if missing == 1 else 'are'} missing between those "
            f"that are here (ledger {ledger_id}, sequence {', '.join(named)}): lost to sampling, "
            "a full queue or a filter."
        )
        state.findings.append(
            finding(
                "incomplete_evidence",
                message,
                missing=missing,
                run_id=run_id or None,
                ledger_id=ledger_id,
            )
        )
    return state
