"""What a case shows only beside the baseline."""

from itertools import zip_longest

from ..checks.findings import DEFAULT_IDENTITY_NOTE, MAX_ATTEMPTS_LISTED
from ..report import CaseResult, Effects, Finding
from .cases import steps_of, undisturbed
from .trial import Trial, TrialResult

_FIX = (
    "Give the write an identity= that leaves out what changes between attempts, such as a "
    "timestamp. The suite can then tell a repeat from a new write."
)


def compare_with_baseline(run: TrialResult, baseline: TrialResult) -> None:
    result = run.result
    reported = {f.operation for f in result.findings if f.effects and f.effects.most > 1}
    for name, made in run.default_effects.items():
        expected = baseline.default_effects.get(name, 0)
        if made > max(expected, 1) and name not in reported:
            attempts = [each for each in result.operations if each.name == name]
            message = (
                f"{name} took effect up to {made} times here and {expected} in the baseline, with "
                f"arguments that differ. {DEFAULT_IDENTITY_NOTE}"
            )
            result.findings.append(
                Finding(
                    code="possible_duplicate_write",
                    severity="WARNING",
                    message=message,
                    operation=name,
                    default_identity=True,
                    cause="respelled",
                    fix=_FIX,
                    effects=Effects(least=1, most=made - max(expected, 1) + 1),
                    attempts=len(attempts),
                    operations=attempts[:MAX_ATTEMPTS_LISTED],
                )
            )


def note_straying(trial: Trial, result: CaseResult, parent: CaseResult) -> None:
    """Up to its last fault, a run should do what the run without that fault did."""
    if len(trial.faults) != len(parent.case.faults) + 1 or not result.operations:
        return
    steps = steps_of(result.operations)
    did = [step.name for step in steps]
    expected = [step.name for step in steps_of(parent.operations)]
    if result.fired:
        did = did[: undisturbed(trial, steps)]
        # A fault between deliveries comes after all that the parent did.
        expected = expected[: len(did)] if any(step.fault for step in steps) else expected
    if did != expected:
        at = next(n for n, pair in enumerate(zip_longest(did, expected)) if pair[0] != pair[1])
        here, there = ((names[at:] or ["nothing"])[0] for names in (did, expected))
        result.strayed = True
        result.notes.append(
            f"This run strayed from the baseline before its fault: operation {at} was {here}, "
            f"not {there}. Faults are aimed by name and occurrence."
        )
