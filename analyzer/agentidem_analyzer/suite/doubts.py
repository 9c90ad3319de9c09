"""Reasons why a run did not really put its faults to the test."""

import re
from collections.abc import Iterator

from agentidem_otel import attributes as attr
from agentidem_otel.faults.plan import FaultPlan
from agentidem_otel.internal.errors import describe

from ..checks.effects import is_live
from ..model import Record, Span
from .deliveries import Deliveries

# Not a lock's complaint, though: there the lock has done its job.
_TIED_TO_A_THREAD = re.compile(
    r"^(?!.*asyncio\.locks).*((same|main|different) thread|different (event )?loop|loop is already)"
)


def doubts(
    plan: FaultPlan, deliveries: Deliveries, spans: list[Span], operations: list[Record]
) -> Iterator[str]:
    for fault in plan.faults:
        if not fault.fired:
            yield fault.note or "The fault never fired, so this run shows nothing about it."
        elif fault.scenario.needs_effect and _spared_a_repeat(fault.case.scenario, operations):
            yield (
                "The faulted write failed when it was run late, as when its connection has been "
                "closed. Had it landed, the retry that followed would have repeated it."
            )
    # An agent may swallow the error, but if it arose in an operation, that span still has it.
    errors = [describe(race.rival.error) for race in deliveries.races if race.rival.error]
    if deliveries.races and any(
        map(_TIED_TO_A_THREAD.search, [*errors, *(s.message for s in spans)])
    ):
        yield (
            "The second delivery runs on another thread, and could not use something that is "
            "tied to the first. Make that inside the agent, as a second worker would."
        )


def _spared_a_repeat(scenario: str, operations: list[Record]) -> bool:
    failed = (o for o in operations if o.fault == scenario and o.status == attr.FAILED)
    return any(
        (other.name, other.identity_hash) == (write.name, write.identity_hash)
        and not (other.idempotent or (other.key_hash and other.key_hash == write.key_hash))
        for write in failed
        for other in filter(is_live, operations)
    )
