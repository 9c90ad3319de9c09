"""The faults that a run's operations allow."""

from collections import Counter
from collections.abc import Iterator

from agentidem_otel import attributes as attr
from agentidem_otel.faults.case import FaultCase
from agentidem_otel.faults.scenario import Scenario

from ..report import OperationRecord


def numbered(operations: list[OperationRecord]) -> Iterator[tuple[OperationRecord, int]]:
    """Each operation, with which call of its name it is."""
    calls: Counter[str] = Counter()
    for operation in operations:
        if operation.kind in (attr.READ, attr.WRITE):
            calls[operation.name] += 1
            yield operation, calls[operation.name]


def faults_for(operations: list[OperationRecord], scenarios: list[Scenario]) -> Iterator[FaultCase]:
    for scenario in scenarios:
        if not scenario.kinds:
            yield FaultCase(scenario.name)
        for operation, occurrence in numbered(operations):
            fits = operation.status != attr.FAILED or not scenario.needs_effect
            if operation.kind in scenario.kinds and fits:
                yield FaultCase(
                    scenario.name, operation.index, operation.name, occurrence=occurrence
                )
