"""The suite itself: the baseline, then every case."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import IO

from agentidem_otel.faults import scenarios as registry
from agentidem_otel.faults.case import FaultCase

from ..errors import BaselineError, InputError
from ..report import CaseResult, Safety, SuiteReport, worst
from .cases import faults_for
from .comparing import compare_with_baseline
from .trial import Trial, TrialResult

Runner = Callable[[Trial], TrialResult]


class Search:
    def __init__(
        self, scenarios: Iterable[str] | None = None, cases: Iterable[FaultCase] | None = None
    ) -> None:
        try:
            self._scenarios = registry.select(scenarios)
        except ValueError as error:
            raise InputError(str(error)) from None
        self._chosen = [Trial((case,)) for case in cases or ()]

    def run(self, target: str, runner: Runner, spans_out: IO[bytes] | None = None) -> SuiteReport:
        runs = _Runs(runner, spans_out, run_baseline(target, runner))
        runs.keep(runs.baseline)
        faults = faults_for(runs.baseline.result.operations, self._scenarios)
        for trial in self._chosen or [Trial((fault,)) for fault in faults]:
            runs.run(trial)
        baseline, *results = runs.kept
        verdicts: list[Safety] = [result.safety for result in runs.kept]
        notes = []
        if not results:
            verdicts.append("inconclusive")
            notes.append("No chosen scenario applies to what the baseline did.")
        return SuiteReport(
            target=target, safety=worst(verdicts), baseline=baseline, results=results, notes=notes
        )


def run_baseline(target: str, runner: Runner) -> TrialResult:
    baseline = runner(Trial())
    if baseline.hung:
        raise BaselineError(f"{target} hung with no fault injected, and was ended at the timeout")
    if baseline.result.execution == "failed":
        raise BaselineError(f"{target} failed with no fault injected: {baseline.result.error}")
    return baseline


@dataclass
class _Runs:
    runner: Runner
    spans_out: IO[bytes] | None
    baseline: TrialResult

    def __post_init__(self) -> None:
        self.kept: list[CaseResult] = []

    def keep(self, run: TrialResult) -> None:
        self.kept.append(run.result)
        if self.spans_out:
            self.spans_out.write(run.spans)

    def run(self, trial: Trial) -> None:
        """Run a case, then again with each client's own timeout that the agent may catch."""
        first = self._compared(trial)
        self.keep(first)
        seen = {_behaviour(first.result)}
        for error in first.errors_to_try:
            again = self._compared(replace(trial, error=error))
            if again.result.fired and _behaviour(again.result) not in seen:
                seen.add(_behaviour(again.result))
                self.keep(again)

    def _compared(self, trial: Trial) -> TrialResult:
        run = self.runner(trial)
        compare_with_baseline(run, self.baseline)
        return run


def _behaviour(result: CaseResult) -> tuple[object, ...]:
    steps = sorted((each.name, each.status) for each in result.operations)
    return (result.safety, result.execution, *steps)
