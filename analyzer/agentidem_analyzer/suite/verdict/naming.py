"""A run's place among the cases: its name, whether it kept to its parent, and which to rerun."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import zip_longest

from ...model.records import Record
from ...model.report import Case, CaseResult, Fault, OperationRecord
from ...targets.runs import RunPlan
from ..cases import BASELINE, attempts_in, begun_at_last_fault, is_at_a_step, spec_of


def straying(
    plan: RunPlan, operations: list[OperationRecord], parent: CaseResult | None, *, fired: bool
) -> str | None:
    """Up to its last fault, a run should do what the run without that fault did. Where it does
    not, this says where the two part."""
    if parent is None or len(plan.faults) != len(parent.case.faults) + 1 or not operations:
        return None
    if is_at_a_step(plan.faults[-1]):
        return None
    attempts = attempts_in(operations)
    did = [attempt.name for attempt in attempts]
    expected = [attempt.name for attempt in attempts_in(parent.operations)]
    if fired:
        did = did[: begun_at_last_fault(plan, attempts)]
        # A fault between deliveries marks no attempt, and comes after all that the parent did.
        if any(attempt.fault for attempt in attempts):
            expected = expected[: len(did)]
    for position, (here, there) in enumerate(zip_longest(did, expected)):
        if here != there:
            return (
                f"This run differed from the baseline before its fault: operation {position} was "
                f"{here or 'nothing'}, not {there or 'nothing'}. "
                "Faults are aimed by name and occurrence."
            )
    return None


def case_of(plan: RunPlan, records: list[Record]) -> Case:
    faults = list(plan.faults)
    if faults and faults[0].operation_index is None:
        # It was aimed by name, or not at all, so say which operation it struck.
        struck = next((each for each in records if each.fault == faults[0].scenario), None)
        if struck is not None:
            faults[0] = replace(faults[0], operation_index=struck.index, operation_name=struck.name)
    first = asdict(faults[0]) if faults else {"scenario": BASELINE}
    return Case(
        **first,
        faults=[Fault(**asdict(fault)) for fault in faults],
        error=plan.error,
        spec=spec_of(plan),
    )


def rerun(result: CaseResult, earlier: Sequence[CaseResult]) -> str | None:
    """The spec of the case with the fewest faults that shows what is wrong, if anything is."""
    if result.safe:
        return None
    if result.safety == "unsafe":
        for simpler in earlier:
            if _faults(simpler) < _faults(result) and _bugs(result) <= _bugs(simpler):
                return simpler.case.spec
    return result.case.spec


def _faults(result: CaseResult) -> Counter[tuple[str, str | None]]:
    # Without the occurrence, which shifts when an earlier fault is taken away.
    return Counter((fault.scenario, fault.operation_name) for fault in result.case.faults)


def _bugs(result: CaseResult) -> set[tuple[str, str | None]]:
    errors = {(each.code, each.operation) for each in result.findings if each.severity == "ERROR"}
    return errors | {(each.name, None) for each in result.invariants if each.outcome == "failed"}
