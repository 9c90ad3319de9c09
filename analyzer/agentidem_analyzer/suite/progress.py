"""What a suite tells its caller while it runs, and its report if it does not get to its end."""

from ..checks.findings import finding
from ..engine.progress import Progress
from ..model.report import Case, CaseResult, Coverage, SuiteReport
from .cases import BASELINE

WHY_STOPPED = {
    "interrupted": "The suite was interrupted before all its cases had run.",
    "fail_fast": "The suite stopped at its first new bug. Drop --fail-fast to run every case.",
    "max_time": "The time ran out before all the cases had run. Raise --max-time, or drop it.",
}


class SuiteProgress:
    """`show` is given the cases done, the cases known so far, and the one that is starting."""

    def __init__(self, show: Progress | None = None) -> None:
        self.show = show or (lambda *_: None)
        # The report and the spans, once there are to be no more runs. An interrupt leaves them too.
        self.so_far: tuple[SuiteReport, bytes] | None = None

    def note(self, line: str) -> None:
        """For the user, and no part of the report."""

    def found(self, result: CaseResult) -> bool:
        """It is told of each unsafe run at once, and says whether that has a bug which is new."""
        return True


class StoppedEarly(Exception):
    def __init__(self, report: SuiteReport) -> None:
        self.report = report


def interrupted_at_once(target: str) -> SuiteReport:
    """Before the baseline was over. Without a report, an older one might be taken for this."""
    doubt = finding("incomplete_evidence", "The baseline did not finish.", fix="Run it again.")
    baseline = CaseResult(
        case=Case(scenario=BASELINE, spec=BASELINE),
        fired=False,
        execution="failed",
        evidence="incomplete",
        findings=[doubt],
        invariants=[],
        operations=[],
    )
    return SuiteReport(
        target=target,
        baseline=baseline,
        results=[],
        coverage=Coverage(depth=0, scenarios=[], stopped="interrupted"),
        notes=[WHY_STOPPED["interrupted"]],
    )
