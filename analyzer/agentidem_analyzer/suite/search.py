"""The suite itself: the baseline, then every case, one depth at a time."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import zip_longest
from typing import IO, NamedTuple

from agentidem_otel.faults import scenarios as registry
from agentidem_otel.faults.case import FaultCase

from ..engine.progress import Progress
from ..errors import BaselineError, InputError
from ..model import Settings
from ..report import CaseResult, Coverage, SuiteReport, worst
from .cases import attempts_in, extend, parse_spec, spec_of
from .runs import RunPlan, RunRecord
from .verdict import Verdict, judge

Runner = Callable[[RunPlan], RunRecord]

DEFAULT_MAX_RUNS = 1000
_MAX_LEFT_OUT_NAMED = 20


class _Pending(NamedTuple):
    plan: RunPlan
    # The result of the same case without its last fault.
    parent: CaseResult


class _Judged(NamedTuple):
    plan: RunPlan
    record: RunRecord
    verdict: Verdict

    @property
    def result(self) -> CaseResult:
        return self.verdict.result


class Search:
    """Chooses the cases, has a runner run each, and gathers the verdicts into a report."""

    def __init__(
        self,
        runner: Runner,
        settings: Settings,
        *,
        scenarios: Iterable[str] | None = None,
        cases: Iterable[FaultCase | str] | None = None,
        depth: int = 1,
        max_runs: int = DEFAULT_MAX_RUNS,
        spans_out: IO[bytes] | None = None,
        progress: Progress | None = None,
    ) -> None:
        if depth < 1 or max_runs < 1:
            raise InputError("the depth and the cap on runs are at least 1")
        try:
            self._scenarios = registry.select(scenarios)
        except ValueError as error:
            raise InputError(str(error)) from None
        if isinstance(cases, str | FaultCase):
            cases = [cases]
        # The cases that the user asked for. With none, the search makes its own.
        self._chosen = [
            parse_spec(case) if isinstance(case, str) else RunPlan(faults=(case,))
            for case in cases or ()
        ]
        self._runner = runner
        self._settings = settings
        self._max_runs = max_runs
        self._spans_out = spans_out
        self._progress = progress or (lambda *_: None)
        self._coverage = Coverage(depth=depth, scenarios=[s.name for s in self._scenarios])
        self._kept: list[CaseResult] = []
        self._tried_with_other_errors: set[FaultCase] = set()
        self._cases_done = self._cases_known = 0

    def run(self, target: str) -> SuiteReport:
        baseline = self._run_baseline(target)
        self._baseline = baseline.verdict
        self._keep(baseline)
        if self._chosen:
            self._run_level([_Pending(p, baseline.result) for p in self._chosen if p.faults])
        else:
            parents = [baseline]
            for _ in range(self._coverage.depth):
                parents = self._run_level(self._children(parents))
                if not parents:
                    break
        return self._report(target)

    def _run_baseline(self, target: str) -> _Judged:
        plan = RunPlan()
        self._progress(0, 1, spec_of(plan))
        record = self._runner(plan)
        self._coverage.runs += 1
        if record.timed_out:
            raise BaselineError(
                f"{target} hung with no fault injected, and was ended at the timeout"
            )
        verdict = judge(plan, record, self._settings)
        if verdict.result.execution == "failed":
            raise BaselineError(f"{target} failed with no fault injected: {verdict.result.error}")
        return _Judged(plan, record, verdict)

    def _children(self, parents: list[_Judged]) -> list[_Pending]:
        """Taken from each parent in turn, so that the cap on runs leaves none without any."""
        families = []
        for parent in parents:
            found = extend(parent.plan, parent.result.operations, self._scenarios)
            self._coverage.equivalent += found.equivalent
            families.append([_Pending(plan, parent.result) for plan in found.plans])
        return [child for turn in zip_longest(*families) for child in turn if child is not None]

    def _run_level(self, level: list[_Pending]) -> list[_Judged]:
        """Run these cases, and give those of them that a further fault could still break."""
        self._cases_known += len(level)
        unbroken = []
        for case in level:
            capped = len(case.plan.faults) > 1 and self._coverage.runs >= self._max_runs
            if capped and not self._chosen:
                self._coverage.left_out += 1
                if len(self._coverage.left_out_cases) < _MAX_LEFT_OUT_NAMED:
                    self._coverage.left_out_cases.append(spec_of(case.plan))
                continue
            self._progress(self._cases_done, self._cases_known, spec_of(case.plan))
            for run in self._variants(case):
                self._keep(run)
                if run.result.fired and not run.record.timed_out and run.result.safety != "unsafe":
                    unbroken.append(run)
            self._cases_done += 1
        return unbroken

    def _variants(self, case: _Pending) -> list[_Judged]:
        """The case, and each rerun with a client's own timeout that the agent handles otherwise."""
        first = self._run(case.plan, case.parent)
        variants = [first]
        last_fault = case.plan.faults[-1]
        if first.verdict.errors_to_try and last_fault not in self._tried_with_other_errors:
            self._tried_with_other_errors.add(last_fault)
            for error in first.verdict.errors_to_try:
                again = self._run(replace(case.plan, error=error), case.parent)
                if again.result.fired and all(_adds(again.result, v.result) for v in variants):
                    variants.append(again)
        return variants

    def _run(self, plan: RunPlan, parent: CaseResult) -> _Judged:
        plan = replace(plan, baseline=self._baseline.profile)
        record = self._runner(plan)
        self._coverage.runs += 1
        verdict = judge(
            plan, record, self._settings, baseline=self._baseline, parent=parent, earlier=self._kept
        )
        return _Judged(plan, record, verdict)

    def _keep(self, run: _Judged) -> None:
        result = run.result
        has_simpler_case = result.rerun not in (None, result.case.spec)
        if has_simpler_case and len(result.case.faults) > 1 and not self._chosen:
            self._coverage.reduced += 1
            return
        self._kept.append(result)
        if self._spans_out:
            self._spans_out.write(run.record.otlp_lines)

    def _report(self, target: str) -> SuiteReport:
        baseline, *results = self._kept
        coverage, notes = self._coverage, []
        faults = (fault for result in results if result.fired for fault in result.case.faults)
        coverage.operations = sorted({f.operation_name for f in faults if f.operation_name})
        if self._chosen:
            coverage.depth = max(len(plan.faults) for plan in self._chosen)
            coverage.scenarios = sorted({f.scenario for p in self._chosen for f in p.faults})
        if not results:
            notes.append(self._why_no_case())
        if coverage.left_out:
            notes.append(
                f"The cap of {self._max_runs:,} runs left out {coverage.left_out:,} cases, such as "
                f"{coverage.left_out_cases[0]}. Raise --max-runs, or choose fewer scenarios."
            )
        return SuiteReport(
            target=target, baseline=baseline, results=results, coverage=coverage, notes=notes
        )

    def _why_no_case(self) -> str:
        if self._chosen:
            return "No chosen case has a fault, so only the baseline ran."
        if not self._scenarios:
            return "No scenario was chosen, so only the baseline ran."
        return "No chosen scenario applies to what the baseline did."


def _adds(result: CaseResult, known: CaseResult) -> bool:
    """It did something that the known run did not, or fared worse."""

    def did(run: CaseResult) -> Counter[tuple[str, str]]:
        return Counter((each.name, each.status) for each in attempts_in(run.operations))

    return bool(did(result) - did(known)) or worst([result.safety, known.safety]) != known.safety
