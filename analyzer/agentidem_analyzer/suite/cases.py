"""The faults that can be added to a run."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from agentidem_otel import attributes as attr
from agentidem_otel.faults.case import FaultCase
from agentidem_otel.faults.scenario import Scenario
from agentidem_otel.faults.scenarios import find

from ..report import OperationRecord
from .trial import Trial


def steps_of(operations: list[OperationRecord]) -> list[OperationRecord]:
    return [each for each in operations if each.kind in (attr.READ, attr.WRITE)]


def undisturbed(trial: Trial, steps: list[OperationRecord]) -> int:
    """How many of a run's steps had begun when its last fault struck."""
    if not trial.faults:
        return 0
    if find(trial.faults[-1].scenario).kinds:
        return max((at + 1 for at, step in enumerate(steps) if step.fault), default=0)
    # It struck between deliveries. Where the added one did nothing, that is after every step.
    deliveries = list(dict.fromkeys(step.invocation_id for step in steps))
    return sum(step.invocation_id != deliveries[-1] or len(deliveries) == 1 for step in steps)


def extensions(
    trial: Trial, operations: list[OperationRecord], scenarios: list[Scenario]
) -> Iterator[Trial | None]:
    """The trial with each further fault; None for one that is the same as another case.

    A fault earlier than the trial's last gives a run that is reached the other way round.
    """
    steps = steps_of(operations)
    start = undisturbed(trial, steps)
    used = {fault.scenario for fault in trial.faults}
    for scenario in scenarios:
        # A second extra delivery of the same kind meets the state that the first one met.
        repeats = scenario.needs_suite and scenario.name in used
        for at, fault in _faults(steps, scenario):
            yield None if at < start or repeats else replace(trial, faults=(*trial.faults, fault))


def _faults(steps: list[OperationRecord], scenario: Scenario) -> Iterator[tuple[int, FaultCase]]:
    if not scenario.kinds:
        yield len(steps), FaultCase(scenario.name)
    calls: Counter[str] = Counter()
    for at, step in enumerate(steps):
        calls[step.name] += 1
        if (
            not step.wraps_writes
            and step.kind in scenario.kinds
            and (step.status != attr.FAILED or not scenario.needs_effect)
        ):
            yield at, FaultCase(scenario.name, step.index, step.name, occurrence=calls[step.name])
