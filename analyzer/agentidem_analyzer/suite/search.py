"""The suite itself: the baseline, then every case, one depth at a time."""

from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, zip_longest
from typing import IO

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.rules import nearest
from agentidem_otel.channels.registry import FAILURES
from agentidem_otel.channels.rules import RequestRules
from agentidem_otel.faults import scenarios as registry
from agentidem_otel.faults.scenarios import READ_REQUEST, Redelivery, Scenario, find

from ..errors import InputError
from ..model.masking import without_secrets
from ..model.records import Record
from ..model.report import CaseResult, Coverage, Stop, SuiteReport
from ..targets.runs import RunPlan
from .alike import left_out_of
from .cases import (
    BASELINE,
    begun_at_last_fault,
    errors_of,
    parse_spec,
    scenario_of,
    spec_of,
    with_errors,
)
from .guarantees import destinations_in, with_guarantees
from .order import as_listed, likely_bugs_first
from .progress import WHY_STOPPED, StoppedEarly, SuiteProgress
from .rerun import Rerun
from .setup import Setup
from .trials import OutOfTime, Runner, Trial, Trials
from .variants import Pending, Variants


class _FoundABug(Exception):
    """With `--fail-fast`."""


_STOPS: dict[type, Stop] = {_FoundABug: "fail_fast", OutOfTime: "max_time"}


class Search:
    """Chooses the cases, has a runner run each, and gathers the verdicts into a report."""

    def __init__(
        self,
        runner: Runner,
        setup: Setup,
        spans_out: IO[bytes],
        progress: SuiteProgress,
        rerun: Rerun | None,
    ) -> None:
        self._options = options = setup.options
        self._rerun = rerun
        if options.depth < 1 or options.max_runs < 1:
            raise InputError("the depth and the cap on runs are at least 1")
        try:
            self._scenarios = registry.select(options.scenarios)
        except ValueError as error:
            raise InputError(str(error)) from None
        # The cases that the user asked for. With none, the search makes its own.
        self._chosen = [
            parse_spec(case) if isinstance(case, str) else RunPlan(faults=(case,))
            for case in options.cases
        ]
        self._spans_out = spans_out
        self._progress = progress
        self._rules = setup.rules or RequestRules()
        self._trials = Trials(
            runner,
            setup.settings,
            Coverage(depth=options.depth, scenarios=[each.name for each in self._scenarios]),
            max_runs=None if self._chosen else options.max_runs,
            max_time=setup.max_time,
            replay_model=options.replay_model,
        )
        self._variants = Variants(self._trials, self._scenarios, were_chosen=bool(self._chosen))
        self._cases_done = self._cases_known = 0
        # The scenario and the operation's name of each case so far.
        self._aimed_at: set[tuple[str, str | None]] = set()
        self._writes: list[str] = []
        self._owners: dict[str, str] = {}
        self._destinations: dict[str, str] = {}
        self._has_left_out_a_scenario = False
        self._assumptions: list[str] = []
        self._stood_in: set[str] = set()
        self._not_covered: list[str] = []

    def run(self, target: str) -> SuiteReport:
        """In a dry run only the baseline runs, and the report lists the cases that it gives.

        Raises:
            StoppedEarly: After the baseline: at a bug, at the time limit or from an interrupt.
        """
        self._progress.show(0, 1, BASELINE)
        baseline = self._trials.run_baseline(target, only_once=self._options.dry_run)
        self._writes, self._owners = baseline.verdict.writes, baseline.verdict.owners
        self._keep(baseline)
        if self._options.dry_run:
            self._trials.coverage.planned_cases = [
                spec_of(plan) for plan in self._first_cases(baseline)
            ]
            return self._report(target, why_no_case="This was a dry run, so no case ran.")
        try:
            self._run_cases(baseline)
            return self._last_report(target)
        except (_FoundABug, OutOfTime, KeyboardInterrupt) as stop:
            self._trials.coverage.stopped = _STOPS.get(type(stop), "interrupted")
            raise StoppedEarly(self._last_report(target)) from stop

    def _run_cases(self, baseline: Trial) -> None:
        self._tell_of(baseline.result)
        if self._chosen:
            self._trials.gaps.note_chosen_cases()
            chosen = (plan for plan in self._chosen if plan.faults)
            self._run_level(
                [Pending(p, baseline.result, baseline.request_of(p.faults[-1])) for p in chosen]
            )
        else:
            self._explore(baseline)

    def _last_report(self, target: str) -> SuiteReport:
        for verdict in self._trials.judge_again():
            self._assumptions += verdict.assumptions
        return self._report(target, why_no_case=self._why_no_case())

    def _first_cases(self, baseline: Trial) -> list[RunPlan]:
        return self._chosen or [case.plan for case in self._children([baseline])]

    def _explore(self, baseline: Trial) -> None:
        for scenario in registry.SCENARIOS.values():
            if scenario not in self._scenarios and baseline.extensions([scenario]).plans:
                self._trials.gaps.note_scenario_left_out(scenario)
                self._has_left_out_a_scenario |= scenario.by_default
        if registry.find("partial_batch") in self._scenarios:
            for request in baseline.record.world.stood_in.whole_batches:
                self._trials.gaps.note_whole_batch(request)
        if registry.find("model_repeats_call") in self._scenarios:
            self._trials.gaps.note_model_calls(baseline.verdict)
        parents = [baseline]
        for _ in range(self._trials.coverage.depth):
            parents = self._run_level(self._children(parents))
        for run in parents:
            for name in _retried_after_last_fault(run):
                self._trials.gaps.note_retry_not_faulted(name, depth=len(run.plan.faults) + 1)
        while parents:
            parents = self._run_level(self._cases_at_new_writes(parents))

    def _children(self, parents: list[Trial]) -> list[Pending]:
        """Taken from each parent in turn, so that the cap on runs leaves none without any."""
        families = []
        for parent in parents:
            found = parent.extensions(self._scenarios_after(parent))
            self._trials.coverage.equivalent += found.equivalent
            for scenario, request in found.impossible:
                self._trials.gaps.note_cannot_resend(scenario, request)
            if self._trials.twins.is_never_redelivered(parent.plan):
                self._trials.coverage.equivalent += len(found.plans)
                continue
            self._aimed_at.update(map(_aim, found.plans))
            families.append(self._a_few_of_each_kind(found.plans, parent))
        return [child for turn in zip_longest(*families) for child in turn if child is not None]

    def _cases_at_new_writes(self, parents: list[Trial]) -> list[Pending]:
        """For a write or its look-up that only a fault brings about, in the first run with it."""
        cases = []
        for parent in parents:
            attempts = parent.verdict.attempts
            writes = {each.name for each in attempts if each.kind in (attr.WRITE, attr.COMMIT)}
            writes |= {each.record.name for each in parent.verdict.requests if each.is_judged}
            plans = [
                plan
                for plan in parent.extensions(self._scenarios_after(parent)).plans
                if plan.faults[-1].operation_name in writes or _is_by_the_stand_in(plan)
                if _aim(plan) not in self._aimed_at
            ]
            self._aimed_at.update(map(_aim, plans))
            cases += self._a_few_of_each_kind(plans, parent)
        return cases

    def _a_few_of_each_kind(self, plans: list[RunPlan], parent: Trial) -> list[Pending]:
        alike = left_out_of(parent) if plans and not self._options.exhaustive else set()
        cases, left_out = [], {}
        for plan in plans:
            fault = plan.faults[-1]
            if scenario_of(fault).targets and (fault.operation_name, fault.occurrence) in alike:
                self._trials.coverage.alike += 1
                left_out[fault.operation_name, fault.occurrence] = fault.operation_name or ""
            else:
                cases.append(self._pending(plan, parent))
        times = Counter(each.name for each in parent.verdict.attempts)
        for name, count in Counter(left_out.values()).items():
            self._trials.gaps.note_alike(name, left_out=count, of=times[name])
        return cases

    def _scenarios_after(self, parent: Trial) -> list[Scenario]:
        """A fault strikes once, but a card that was declined would be declined again.

        So a second delivery after such an error would take a path that it never takes in
        production.
        """
        errors = filter(None, errors_of(parent.plan))
        at_a_commit = any(attr.COMMIT in scenario_of(f).targets for f in parent.plan.faults)
        if at_a_commit or all(
            self._variants.can_mean_lost_reply.get(name, True) for name in errors
        ):
            return self._scenarios
        return [each for each in self._scenarios if each.redelivery is Redelivery.NONE]

    def _pending(self, plan: RunPlan, parent: Trial) -> Pending:
        """The new fault raises what the one before it did, where it could."""
        earlier, new = errors_of(parent.plan), scenario_of(plan.faults[-1])
        carried = earlier[-1] if earlier else None
        request = parent.request_of(plan.faults[-1])
        if carried and new.raises and not request and carried not in FAILURES:
            last = next(s for s in map(scenario_of, reversed(parent.plan.faults)) if s.raises)
            if attr.COMMIT in (*new.targets, *last.targets):
                fits = new is last
            else:
                fits = not new.follows_effect or self._variants.can_mean_lost_reply.get(
                    carried, True
                )
            if fits:
                plan = with_errors(plan, [*earlier, carried])
        return Pending(plan, parent.result, request)

    def _run_level(self, level: list[Pending]) -> list[Trial]:
        """Run these cases, and give those of them that a further fault could still break."""
        first_number = self._cases_known + 1
        self._cases_known += len(level)
        # The user's order stands, and so does the one in which the cap is shared out.
        is_free = not self._chosen and all(len(case.plan.faults) == 1 for case in level)
        turns = deque((likely_bugs_first if is_free else as_listed)(level))
        unfinished = dict(enumerate(map(self._variants.of, level)))
        runs: list[list[Trial]] = [[] for _ in level]
        kept = 0
        try:
            while turns:
                at, to_the_end = turn = turns.popleft()
                if at not in unfinished:
                    continue
                self._trials.gaps.case_number = first_number + at
                coming = [(level[x], to_end) for x, to_end in (turn, *turns) if x in unfinished]
                self._trials.expected = partial(self._variants.likely, coming)
                if self._take_turn(level[at], unfinished[at], runs[at], to_the_end=to_the_end):
                    del unfinished[at]
                # The report lists them as the level does, whichever ran first.
                while kept < len(level) and kept not in unfinished:
                    kept += 1
                    self._keep(*runs[kept - 1])
        finally:
            self._keep(*chain.from_iterable(runs[kept:]))
            self._trials.gaps.case_number = self._cases_known
        return [
            run
            for run in chain.from_iterable(runs)
            if run.result.fired and not run.record.timed_out and run.result.safety != "unsafe"
        ]

    def _take_turn(
        self,
        case: Pending,
        variants: Iterator[Trial | None],
        runs: list[Trial],
        *,
        to_the_end: bool,
    ) -> bool:
        """Add to the case's `runs`, and say whether it is finished."""
        if self._trials.is_over_the_cap(case.plan):
            return True
        self._progress.show(self._cases_done, self._cases_known, spec_of(case.plan))
        for run in variants:
            if run is None:
                if not to_the_end:
                    return False
            elif run.has_faults_that_exclude_each_other and not self._chosen:
                self._trials.coverage.equivalent += 1
            elif self._has_a_simpler_case(run.result):
                self._trials.coverage.reduced += 1
            else:
                runs.append(run)
                self._tell_of(run.result)
        self._cases_done += 1
        return True

    def _has_a_simpler_case(self, result: CaseResult) -> bool:
        is_shown_by_another = result.rerun not in (None, result.case.spec)
        return is_shown_by_another and len(result.case.faults) > 1 and not self._chosen

    def _tell_of(self, result: CaseResult) -> None:
        if result.safety == "unsafe" and self._progress.found(result) and self._options.fail_fast:
            raise _FoundABug

    def _keep(self, *runs: Trial) -> None:
        for run in runs:
            self._spans_out.write(run.record.otlp_lines)
            self._trials.kept.append(run.result)
            self._assumptions += run.verdict.assumptions
            self._not_covered += run.verdict.not_covered
            self._destinations = destinations_in(run.verdict.run) | self._destinations
            self._stood_in.update(name for name, _ in run.record.world.stood_in.services)

    def _report(self, target: str, *, why_no_case: str) -> SuiteReport:
        baseline, *results = (
            each.model_copy(update={"command": self._rerun and self._rerun.command(each.case.spec)})
            for each in self._trials.kept
        )
        coverage, notes = self._trials.coverage, []
        faults = (fault for result in results if result.fired for fault in result.case.faults)
        struck = {each.operation_name for each in faults if find(each.scenario).targets}
        coverage.operations = sorted(filter(None, struck))
        if self._chosen:
            coverage.depth = max(len(plan.faults) for plan in self._chosen)
            coverage.scenarios = sorted({f.scenario for p in self._chosen for f in p.faults})
        coverage.chosen = bool(self._chosen) or not {*registry.select(None)} <= {*self._scenarios}
        if coverage.stopped:
            notes.append(WHY_STOPPED[coverage.stopped])
        elif not results:
            notes.append(why_no_case)
        for name, rule in self._rules.rules.items():
            if rule.from_command_line and rule.kind == "write" and name not in self._trials.names:
                near = nearest(name, self._trials.names)
                notes.append(f"No request matched --write {name!r}; the nearest are: {near}.")
        aimed_at = (x for plan in self._chosen for x in plan.faults if scenario_of(x).targets)
        for name in dict.fromkeys(each.operation_name or "" for each in aimed_at):
            if name and name not in self._trials.names and not self._options.dry_run:
                near = nearest(name, self._trials.names)
                notes.append(f"Nothing was named {name!r}, as in --case; the nearest are: {near}.")
        if coverage.left_out:
            self._trials.gaps.note_cap(left_out=coverage.left_out)
            notes.append(
                f"The cap of {self._options.max_runs:,} runs left out {coverage.left_out:,} cases, "
                f"such as {coverage.left_out_cases[0]}. Raise --max-runs, or choose fewer "
                "scenarios."
            )
        report = SuiteReport(
            target=target,
            baseline=baseline,
            results=results,
            coverage=coverage,
            stood_in=sorted(self._stood_in),
            notes=notes,
            assumptions=list(dict.fromkeys(self._assumptions)),
            not_covered=list(dict.fromkeys([*self._trials.gaps.sentences(), *self._not_covered])),
        )
        ran_all = not (self._chosen or self._options.dry_run or self._has_left_out_a_scenario)
        report = with_guarantees(
            report, self._writes, self._owners, self._destinations, ran_every_scenario=ran_all
        )
        return without_secrets(report)

    def _why_no_case(self) -> str:
        if self._chosen:
            return "No chosen case has a fault, so only the baseline ran."
        return "No chosen scenario applies to what the baseline did."


def _is_by_the_stand_in(plan: RunPlan) -> bool:
    return scenario_of(plan.faults[-1]).by_the_stand_in


def _aim(plan: RunPlan) -> tuple[str, str | None]:
    """A look-up after a lost reply and one in a second delivery each have code of their own."""
    *earlier, last = plan.faults
    scenario = scenario_of(last)
    if scenario.by_the_stand_in and READ_REQUEST in scenario.targets and earlier:
        is_redelivered = any(scenario_of(x).redelivery is not Redelivery.NONE for x in earlier)
        return f"{last.scenario} {is_redelivered}", last.operation_name
    return last.scenario, last.operation_name


def _retried_after_last_fault(run: Trial) -> Iterator[str]:
    """The names of the writes that the agent called again, in the same delivery, after an error."""
    if not scenario_of(run.plan.faults[-1]).raises:
        return
    attempts = run.verdict.attempts
    judged = {x.record.span_id for x in run.verdict.requests if x.stands_for_a_write}
    begun = begun_at_last_fault(run.plan, attempts)

    def call(each: Record) -> tuple[str, str, str | None]:
        return each.invocation_id, each.name, each.identity_hash if each.request else each.identity

    before = set(map(call, attempts[:begun]))
    for each in attempts[begun:]:
        if (each.kind == attr.WRITE or each.span_id in judged) and call(each) in before:
            yield each.name
