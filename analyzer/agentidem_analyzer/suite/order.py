"""In which order the cases with one fault run, so that a bug shows within a few runs.

A case is skipped if its twin has shown all that it would (see `Twins`), so with each failure the
twin must come first: a lost reply before an outage, and both before a redelivery after an error.
"""

from collections.abc import Sequence
from typing import NamedTuple

from agentidem_otel.faults.scenarios import READ_REQUEST, Effect

from .cases import scenario_of
from .variants import Pending


class Turn(NamedTuple):
    # The case's place in its level.
    case: int
    # It gets all the failures that it has left, and not only its default one.
    to_the_end: bool


# Each round has scenarios, and whether their cases run to the end. Those that find most come first.
_ROUNDS = (
    (("duplicate_delivery",), False),
    (("lost_acknowledgement",), False),
    (("crash_after_write", "concurrent_delivery", "model_repeats_call", "late_delivery"), False),
    (("lost_acknowledgement",), True),
    (("late_commit", "commit_failure", "tool_crash", "partial_batch", "cut_reply"), False),
    (("outage", "redelivery_after_error"), False),
)


def as_listed(level: Sequence[Pending]) -> list[Turn]:
    return [Turn(at, to_the_end=True) for at in range(len(level))]


def likely_bugs_first(level: Sequence[Pending]) -> list[Turn]:
    """A lesser case waits until the others have had the next round too. Reads come last."""
    turns = sorted(
        (number + 1.5 * _is_lesser(case), Turn(at, to_the_end))
        for number, (scenarios, to_the_end) in enumerate(_ROUNDS)
        for at, case in enumerate(level)
        if _is_likely(case) and case.plan.faults[-1].scenario in scenarios
    )
    return [turn for _, turn in turns] + as_listed(level)


def _is_lesser(case: Pending) -> bool:
    """It strikes a write's later call, or one whose own repeat does no harm."""
    is_idempotent = case.request is not None and case.request.record.idempotent
    return is_idempotent or (case.plan.faults[-1].occurrence or 1) > 1


def _is_likely(case: Pending) -> bool:
    scenario = scenario_of(case.plan.faults[-1])
    if case.request and case.request.kind == READ_REQUEST:
        return scenario.repeats_a_call
    return scenario.effect is not Effect.NEVER_HAPPENS
