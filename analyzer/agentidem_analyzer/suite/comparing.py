"""What a case shows only beside the baseline."""

from ..checks.findings import DEFAULT_IDENTITY_NOTE, MAX_ATTEMPTS_LISTED
from ..report import Effects, Finding, worst
from .trial import TrialResult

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
            result.safety = worst([result.safety, "inconclusive"])
