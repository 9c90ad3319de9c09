"""The suite itself: the baseline, then every case, one depth at a time."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import IO

from agentidem_otel.faults import scenarios as registry
from agentidem_otel.faults.case import FaultCase

from ..engine.progress import Progress
from ..errors import BaselineError, InputError
from ..report import CaseResult, Coverage, SuiteReport, worst
from .cases import extensions, steps_of
from .comparing import compare_with_baseline, note_straying
from .specs import parse_spec, spec_of
from .trial import Trial, TrialResult

Runner = Callable[[Trial], TrialResult]

DEFAULT_MAX_RUNS = 1000
_MAX_LEFT_OUT_NAMED = 20


class Search:
    """One run of the suite."""

    def __init__(
        self,
        runner: Runner,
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
        given = [cases] if isinstance(cases, str | FaultCase) else cases or ()
        self._chosen = [parse_spec(c) if isinstance(c, str) else Trial((c,)) for c in given]
        self._runner = runner
        self._max_runs = max_runs
        self._spans_out = spans_out
        self._progress = progress or (lambda *_: None)
        self._coverage = Coverage(depth=depth, scenarios=[s.name for s in self._scenarios])
        self._kept: list[CaseResult] = []
        self._tried_with_other_errors: set[FaultCase] = set()
        self._done = self._known = 0

    def run(self, target: str) -> SuiteReport:
        self._baseline = self._run_baseline(target)
        self._keep(self._baseline)
        if self._chosen:
            self._run_level([(t, self._baseline.result) for t in self._chosen if t.faults])
        else:
            parents = [(Trial(), self._baseline.result)]
            for _ in range(self._coverage.depth):
                parents = self._run_level(self._children(parents))
                if not parents:
                    break
        return self._report(target)

    def _run_baseline(self, target: str) -> TrialResult:
        self._progress(0, 1, spec_of(Trial()))
        baseline = self._runner(Trial())
        self._coverage.runs += 1
        if baseline.hung:
            raise BaselineError(
                f"{target} hung with no fault injected, and was ended at the timeout"
            )
        if baseline.result.execution == "failed":
            raise BaselineError(f"{target} failed with no fault injected: {baseline.result.error}")
        return baseline

    def _children(self, parents: list[tuple[Trial, CaseResult]]) -> list[tuple[Trial, CaseResult]]:
        """In turns from each parent, so that a cap thins them all and starves none."""
        ranked = []
        for trial, result in parents:
            found = list(extensions(trial, result.operations, self._scenarios))
            self._coverage.equivalent += found.count(None)
            ranked += [(rank, child, result) for rank, child in enumerate(filter(None, found))]
        return [(child, result) for _, child, result in sorted(ranked, key=lambda each: each[0])]

    def _run_level(self, level: list[tuple[Trial, CaseResult]]) -> list[tuple[Trial, CaseResult]]:
        """Run these trials, and give those of them that a further fault could still break."""
        self._known += len(level)
        survivors = []
        for trial, parent in level:
            capped = len(trial.faults) > 1 and self._coverage.runs >= self._max_runs
            if capped and not self._chosen:
                self._coverage.left_out += 1
                if len(self._coverage.left_out_cases) < _MAX_LEFT_OUT_NAMED:
                    self._coverage.left_out_cases.append(spec_of(trial))
                continue
            self._progress(self._done, self._known, spec_of(trial))
            for variant, run in self._variants(trial):
                note_straying(variant, run.result, parent)
                self._keep(run)
                if run.result.fired and not run.hung and run.result.safety != "unsafe":
                    survivors.append((variant, run.result))
            self._done += 1
        return survivors

    def _variants(self, trial: Trial) -> list[tuple[Trial, TrialResult]]:
        """The case, and any rerun with a client's own timeout that the agent meets otherwise."""
        first = self._run(trial)
        variants = [(trial, first)]
        if trial.faults[-1] not in self._tried_with_other_errors and first.errors_to_try:
            self._tried_with_other_errors.add(trial.faults[-1])
            for error in first.errors_to_try:
                again = self._run(variant := replace(trial, error=error))
                if again.result.fired and all(_adds(again.result, v.result) for _, v in variants):
                    variants.append((variant, again))
        return variants

    def _run(self, trial: Trial) -> TrialResult:
        run = self._runner(replace(trial, pace=self._baseline.pace))
        self._coverage.runs += 1
        compare_with_baseline(run, self._baseline)
        return run

    def _keep(self, run: TrialResult) -> None:
        result = run.result
        if result.safety == "unsafe":
            # Every smaller case has run already, so reducing one takes no further run.
            smaller = next((each for each in self._kept if _shows_the_same(each, result)), None)
            if smaller and len(result.case.faults) > 1 and not self._chosen:
                self._coverage.reduced += 1
                return
            result.rerun = (smaller or result).case.spec
        elif not result.safe:
            result.rerun = result.case.spec
        self._kept.append(result)
        if self._spans_out:
            self._spans_out.write(run.spans)

    def _report(self, target: str) -> SuiteReport:
        baseline, *results = self._kept
        coverage, notes = self._coverage, []
        faults = (fault for result in results if result.fired for fault in result.case.faults)
        coverage.operations = sorted({f.operation_name for f in faults if f.operation_name})
        if self._chosen:
            coverage.depth = max(len(trial.faults) for trial in self._chosen)
            coverage.scenarios = sorted({f.scenario for t in self._chosen for f in t.faults})
        elif not results:
            notes.append("No chosen scenario applies to what the baseline did.")
        if coverage.left_out:
            notes.append(
                f"The cap of {self._max_runs:,} runs left out {coverage.left_out:,} cases, such as "
                f"{coverage.left_out_cases[0]}. Raise --max-runs, or choose fewer scenarios."
            )
        return SuiteReport(
            target=target,
            baseline=baseline,
            results=results,
            coverage=coverage,
            notes=notes,
        )


def _adds(result: CaseResult, known: CaseResult) -> bool:
    """It did something that the known run did not, or fared worse."""

    def did(of: CaseResult) -> Counter[tuple[str, str]]:
        return Counter((each.name, each.status) for each in steps_of(of.operations))

    return bool(did(result) - did(known)) or worst([result.safety, known.safety]) != known.safety


def _shows_the_same(smaller: CaseResult, result: CaseResult) -> bool:
    def faults(of: CaseResult) -> Counter[tuple[str, str | None]]:
        # Without the occurrence, which shifts when an earlier fault is taken away.
        return Counter((fault.scenario, fault.operation_name) for fault in of.case.faults)

    def wrongs(of: CaseResult) -> set[tuple[str, str | None]]:
        errors = {(f.code, f.operation) for f in of.findings if f.severity == "ERROR"}
        return errors | {(i.name, None) for i in of.invariants if i.outcome == "failed"}

    return faults(smaller) < faults(result) and wrongs(result) <= wrongs(smaller)
