"""The suite itself: the baseline, then every case, one depth at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import IO, NamedTuple

from agentidem_otel import attributes as attr
from agentidem_otel.faults import scenarios as registry
from agentidem_otel.faults.case import FaultCase
from agentidem_otel.faults.scenarios import Redelivery, Scenario
from agentidem_otel.internal.harness import Reach

from ..engine.progress import Progress
from ..errors import BaselineError, InputError
from ..model import Settings
from ..report import CaseResult, Coverage, SuiteReport, worst
from .cases import (
    Extensions,
    attempts_in,
    begun_at_last_fault,
    errors_of,
    extend,
    parse_spec,
    scenario_of,
    spec_of,
    with_errors,
)
from .gaps import Gaps
from .runs import Ending, RunPlan, RunRecord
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

    @property
    def reach(self) -> Reach | None:
        """The handlers that its last fault met."""
        return self.record.faults[-1].reach if self.record.faults else None

    def extensions(self, scenarios: list[Scenario]) -> Extensions:
        transactional = {each.span_id for each in self.verdict.records if each.transactional}
        return extend(self.plan, self.result.operations, scenarios, transactional=transactional)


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
        # The scenario and the operation's name of each case so far.
        self._aimed_at: set[tuple[str, str | None]] = set()
        # The errors that were tried, by whether each can mean a lost reply.
        self._can_mean_lost_reply: dict[str, bool] = {}
        # The specs of the runs in which no delivery failed.
        self._never_failed: set[str] = set()
        self._assumptions: list[str] = []
        self._not_covered: list[str] = []
        self._gaps = Gaps()

    def run(self, target: str) -> SuiteReport:
        baseline = self._run_baseline(target)
        self._baseline = baseline.verdict
        self._keep(baseline)
        if self._chosen:
            self._run_level([_Pending(p, baseline.result) for p in self._chosen if p.faults])
            self._gaps.note_chosen_cases()
        else:
            self._explore(baseline)
        return self._report(target)

    def _explore(self, baseline: _Judged) -> None:
        for scenario in registry.SCENARIOS.values():
            if scenario not in self._scenarios and baseline.extensions([scenario]).plans:
                self._gaps.note_scenario_left_out(scenario.name)
        parents = [baseline]
        for _ in range(self._coverage.depth):
            parents = self._run_level(self._children(parents))
        for run in parents:
            for name in _retried_after_last_fault(run):
                self._gaps.note_retry_not_faulted(name, depth=len(run.plan.faults) + 1)
        while parents:
            parents = self._run_level(self._cases_at_new_writes(parents))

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
            found = parent.extensions(self._scenarios_after(parent))
            self._coverage.equivalent += found.equivalent
            if self._repeats_another_run(parent):
                self._coverage.equivalent += len(found.plans)
                continue
            self._aimed_at.update(map(_aim, found.plans))
            families.append([self._pending(plan, parent) for plan in found.plans])
        return [child for turn in zip_longest(*families) for child in turn if child is not None]

    def _cases_at_new_writes(self, parents: list[_Judged]) -> list[_Pending]:
        """For a write that only a fault brings about, in the first run that has it."""
        cases = []
        for parent in parents:
            attempts = attempts_in(parent.result.operations)
            writes = {each.name for each in attempts if each.kind != attr.READ}
            plans = [
                plan
                for plan in parent.extensions(self._scenarios_after(parent)).plans
                if plan.faults[-1].operation_name in writes and _aim(plan) not in self._aimed_at
            ]
            self._aimed_at.update(map(_aim, plans))
            cases += [self._pending(plan, parent) for plan in plans]
        return cases

    def _scenarios_after(self, parent: _Judged) -> list[Scenario]:
        """A fault strikes once, but a card that was declined would be declined again.

        So a second delivery after such an error would take a path that it never takes in
        production.
        """
        errors = filter(None, errors_of(parent.plan))
        at_a_commit = any(attr.COMMIT in scenario_of(f).targets for f in parent.plan.faults)
        if at_a_commit or all(self._can_mean_lost_reply.get(name, True) for name in errors):
            return self._scenarios
        return [each for each in self._scenarios if each.redelivery is Redelivery.NONE]

    def _pending(self, plan: RunPlan, parent: _Judged) -> _Pending:
        """The new fault raises what the one before it did, where it could."""
        earlier, new = errors_of(parent.plan), scenario_of(plan.faults[-1])
        carried = earlier[-1] if earlier else None
        if carried and new.raises:
            last = next(s for s in map(scenario_of, reversed(parent.plan.faults)) if s.raises)
            if attr.COMMIT in (*new.targets, *last.targets):
                fits = new is last
            else:
                fits = not new.follows_effect or self._can_mean_lost_reply.get(carried, True)
            if fits:
                plan = with_errors(plan, [*earlier, carried])
        return _Pending(plan, parent.result)

    def _repeats_another_run(self, run: _Judged) -> bool:
        return bool(run.plan.faults) and self._is_never_redelivered(run.plan)

    def _is_never_redelivered(self, plan: RunPlan) -> bool:
        """Its last fault redelivers only after a failure, and the same run without it had none."""
        *earlier, last = plan.faults
        if scenario_of(last).redelivery is not Redelivery.IF_FAILED:
            return False
        twin = replace(plan, faults=(*earlier, replace(last, scenario="lost_acknowledgement")))
        return spec_of(twin) in self._never_failed

    def _run_level(self, level: list[_Pending]) -> list[_Judged]:
        """Run these cases, and give those of them that a further fault could still break."""
        self._cases_known += len(level)
        unbroken = []
        for case in level:
            if self._is_over_the_cap(case.plan):
                continue
            self._progress(self._cases_done, self._cases_known, spec_of(case.plan))
            for run in self._variants(case):
                self._keep(run)
                if run.result.fired and not run.record.timed_out and run.result.safety != "unsafe":
                    unbroken.append(run)
            self._cases_done += 1
        return unbroken

    def _is_over_the_cap(self, plan: RunPlan) -> bool:
        """If so, the case is counted as left out."""
        if self._chosen or len(plan.faults) == 1 or self._coverage.runs < self._max_runs:
            return False
        self._coverage.left_out += 1
        if len(self._coverage.left_out_cases) < _MAX_LEFT_OUT_NAMED:
            self._coverage.left_out_cases.append(spec_of(plan))
        return True

    def _variants(self, case: _Pending) -> list[_Judged]:
        """The case, and each rerun with another error in which the agent does something new."""
        first = self._run(case.plan, case.parent)
        if first.reach is None:
            return [first]
        has_default = errors_of(case.plan)[-1] is None
        if self._chosen and not has_default:
            return [first]
        if first.reach.has_own_error:
            self._gaps.note_error_is_fixed(first.reach, by="its fault_error=")
            return [first]
        if has_default and not first.record.faults[-1].used_default_error:
            self._gaps.note_error_is_fixed(first.reach, by="--error")
            return [first]
        variants = [first]
        for again in self._reruns(first, case.parent):
            if all(_adds(again.result, known.result) for known in variants):
                variants.append(again)
        return variants

    def _reruns(self, first: _Judged, parent: CaseResult) -> Iterator[_Judged]:
        """With an error for each other route through the handlers. A rerun may show more routes."""
        assert first.reach is not None
        routes = {first.reach.route}
        tried = {errors_of(first.plan)[-1]}
        errors = list(first.reach.errors)
        for error in errors:  # which grows meanwhile
            if error.route in routes or error.name in tried:
                continue
            if not error.can_mean_lost_reply and not _may_be_refused(first.plan):
                continue
            routes.add(error.route)
            tried.add(error.name)
            self._can_mean_lost_reply.setdefault(error.name, error.can_mean_lost_reply)
            if again := self._rerun(first, error.name, parent):
                errors += again.reach.errors if again.reach else []
                yield again
        # Where the error went out of sight, the timeouts of the agent's clients are a fair guess.
        last_fault = first.plan.faults[-1]
        if not first.reach.is_partial or attr.COMMIT in scenario_of(last_fault).targets:
            return
        if first.verdict.errors_to_try and last_fault not in self._tried_with_other_errors:
            self._tried_with_other_errors.add(last_fault)
            for name in first.verdict.errors_to_try:
                again = None if name in tried else self._rerun(first, name, parent)
                if again and again.result.fired:
                    yield again

    def _rerun(self, first: _Judged, error: str, parent: CaseResult) -> _Judged | None:
        plan = with_errors(first.plan, [*errors_of(first.plan)[:-1], error])
        if self._is_never_redelivered(plan):
            self._coverage.equivalent += 1
            return None
        return None if self._is_over_the_cap(plan) else self._run(plan, parent)

    def _run(self, plan: RunPlan, parent: CaseResult) -> _Judged:
        plan = replace(plan, baseline=self._baseline.profile)
        record = self._runner(plan)
        self._coverage.runs += 1
        verdict = judge(
            plan, record, self._settings, baseline=self._baseline, parent=parent, earlier=self._kept
        )
        run = _Judged(plan, record, verdict)
        if all(delivery.ending is Ending.RETURNED for delivery in record.deliveries):
            self._never_failed.add(spec_of(plan))
        if run.reach is not None:
            self._gaps.note_handlers(run.reach, plan=plan, deliveries=record.deliveries)
        return run

    def _keep(self, run: _Judged) -> None:
        result = run.result
        has_simpler_case = result.rerun not in (None, result.case.spec)
        if has_simpler_case and len(result.case.faults) > 1 and not self._chosen:
            self._coverage.reduced += 1
            return
        self._kept.append(result)
        self._assumptions += run.verdict.assumptions
        self._not_covered += run.verdict.not_covered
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
            self._gaps.note_cap(left_out=coverage.left_out)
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
            assumptions=list(dict.fromkeys(self._assumptions)),
            not_covered=list(dict.fromkeys([*self._gaps.sentences(), *self._not_covered])),
        )

    def _why_no_case(self) -> str:
        if self._chosen:
            return "No chosen case has a fault, so only the baseline ran."
        if not self._scenarios:
            return "No scenario was chosen, so only the baseline ran."
        return "No chosen scenario applies to what the baseline did."


def _aim(plan: RunPlan) -> tuple[str, str | None]:
    return plan.faults[-1].scenario, plan.faults[-1].operation_name


def _may_be_refused(plan: RunPlan) -> bool:
    """Whether its last fault may be a refusal. A card that has paid is not declined on a replay."""
    *earlier, last = map(scenario_of, plan.faults)
    return attr.COMMIT in last.targets or all(s.redelivery is Redelivery.NONE for s in earlier)


def _retried_after_last_fault(run: _Judged) -> Iterator[str]:
    """The names of the writes that the agent called again, in the same delivery, after an error."""
    if not scenario_of(run.plan.faults[-1]).raises:
        return
    attempts = attempts_in(run.result.operations)
    begun = begun_at_last_fault(run.plan, attempts)
    before = {(each.invocation_id, each.name, each.identity) for each in attempts[:begun]}
    for each in attempts[begun:]:
        if each.kind == attr.WRITE and (each.invocation_id, each.name, each.identity) in before:
            yield each.name


def _adds(result: CaseResult, known: CaseResult) -> bool:
    """It did something that the known run did not, or fared worse."""

    def did(run: CaseResult) -> Counter[tuple[str, str]]:
        return Counter((each.name, each.status) for each in attempts_in(run.operations))

    return bool(did(result) - did(known)) or worst([result.safety, known.safety]) != known.safety
