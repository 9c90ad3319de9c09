"""The suite itself: the baseline, then every case, one depth at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import IO, NamedTuple

from agentidem_otel import attributes as attr
from agentidem_otel.faults import scenarios as registry
from agentidem_otel.faults.case import FaultCase
from agentidem_otel.faults.failures import FAILURES, RESET, TOO_MANY_REQUESTS
from agentidem_otel.faults.scenarios import Redelivery, Scenario
from agentidem_otel.internal.harness import Reach
from agentidem_otel.network.messages import Reply
from agentidem_otel.network.model_replay import Asked
from agentidem_otel.network.rules import RequestRules
from agentidem_otel.tools.rules import nearest

from ..dialects.requests import is_model_call, reached_a_model
from ..engine.progress import Progress
from ..errors import BaselineError, InputError
from ..model import Record, Settings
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
from .request_cases import RequestTarget, failures_to_try
from .runs import Ending, RunPlan, RunRecord
from .verdict import Verdict, judge

Runner = Callable[[RunPlan], RunRecord]

DEFAULT_MAX_RUNS = 1000
_MAX_LEFT_OUT_NAMED = 20


class _Pending(NamedTuple):
    plan: RunPlan
    # The result of the same case without its last fault.
    parent: CaseResult
    # The request that its last fault is aimed at, as that run sent it.
    request: RequestTarget | None = None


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
        return extend(self.plan, self.verdict.attempts, self.verdict.requests, scenarios)

    def request_of(self, fault: FaultCase) -> RequestTarget | None:
        aim = (fault.operation_name, fault.occurrence or 1)
        return next(
            (x for x in self.verdict.requests if (x.record.name, x.occurrence) == aim), None
        )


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
        rules: RequestRules | None = None,
        replay_model: bool = False,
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
        # The specs of the runs in which no delivery failed; and in which nothing was resent.
        self._never_failed: set[str] = set()
        self._never_resent: set[str] = set()
        self._model_replies: dict[Asked, Reply] | None = {} if replay_model else None
        self._rules = rules or RequestRules()
        self._request_names: set[str] = set()
        self._assumptions: list[str] = []
        self._not_covered: list[str] = []
        self._gaps = Gaps()

    def run(self, target: str, *, dry: bool = False) -> SuiteReport:
        """With `dry`, only the baseline runs, and the report lists the cases that it gives."""
        baseline = self._run_baseline(target)
        self._baseline = baseline.verdict
        self._keep(baseline)
        if dry:
            self._coverage.planned_cases = [spec_of(plan) for plan in self._first_cases(baseline)]
            return self._report(target, why_no_case="This was a dry run, so no case ran.")
        if self._chosen:
            chosen = (plan for plan in self._chosen if plan.faults)
            self._run_level(
                [_Pending(p, baseline.result, baseline.request_of(p.faults[-1])) for p in chosen]
            )
            self._gaps.note_chosen_cases()
        else:
            self._explore(baseline)
        return self._report(target, why_no_case=self._why_no_case())

    def _first_cases(self, baseline: _Judged) -> list[RunPlan]:
        return self._chosen or [case.plan for case in self._children([baseline])]

    def _explore(self, baseline: _Judged) -> None:
        for scenario in registry.select(None):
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
        record = self._runner(replace(plan, model_replies=self._model_replies))
        if record.timed_out:
            raise BaselineError(
                f"{target} hung with no fault injected, and was ended at the timeout"
            )
        verdict = judge(plan, record, self._settings)
        if verdict.result.execution == "failed":
            raise BaselineError(f"{target} failed with no fault injected: {verdict.result.error}")
        return self._counted(_Judged(plan, record, verdict))

    def _counted(self, run: _Judged) -> _Judged:
        coverage, attempts = self._coverage, run.verdict.attempts
        coverage.runs += 1
        coverage.model_calls += sum(map(reached_a_model, attempts))
        coverage.model_calls_replayed += sum(x.replayed for x in attempts if is_model_call(x))
        self._request_names.update(each.name for each in attempts if each.request)
        if self._model_replies is not None:
            self._model_replies = {**run.record.model_replies, **self._model_replies}
        return run

    def _children(self, parents: list[_Judged]) -> list[_Pending]:
        """Taken from each parent in turn, so that the cap on runs leaves none without any."""
        families = []
        for parent in parents:
            found = parent.extensions(self._scenarios_after(parent))
            self._coverage.equivalent += found.equivalent
            for scenario, request in found.impossible:
                self._gaps.note_cannot_resend(scenario, request)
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
            attempts = parent.verdict.attempts
            writes = {each.name for each in attempts if each.kind in (attr.WRITE, attr.COMMIT)}
            writes |= {each.record.name for each in parent.verdict.requests if each.is_judged}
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
        request = parent.request_of(plan.faults[-1])
        if carried and new.raises and not request and carried not in FAILURES:
            last = next(s for s in map(scenario_of, reversed(parent.plan.faults)) if s.raises)
            if attr.COMMIT in (*new.targets, *last.targets):
                fits = new is last
            else:
                fits = not new.follows_effect or self._can_mean_lost_reply.get(carried, True)
            if fits:
                plan = with_errors(plan, [*earlier, carried])
        return _Pending(plan, parent.result, request)

    def _repeats_another_run(self, run: _Judged) -> bool:
        return bool(run.plan.faults) and self._is_never_redelivered(run.plan)

    def _is_never_redelivered(self, plan: RunPlan) -> bool:
        """Its last fault redelivers only after a failure, and the same run without it had none."""
        if scenario_of(plan.faults[-1]).redelivery is not Redelivery.IF_FAILED:
            return False
        # At a request, the same fault without its redelivery is an outage.
        is_a_request = plan.faults[-1].operation_name in self._request_names
        twin = _as(plan, "outage" if is_a_request else "lost_acknowledgement")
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
        if case.request is not None:
            return self._variants_at_a_request(case, case.request)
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

    def _variants_at_a_request(self, case: _Pending, request: RequestTarget) -> list[_Judged]:
        """The same, with each way in which a request can fail. The first bug found is enough."""
        variants: list[_Judged] = []
        for plan in self._failures_of(case.plan, request):
            if (plan != case.plan or not self._chosen) and self._is_like_another(plan, case.plan):
                self._coverage.equivalent += 1
                continue
            if variants and self._is_over_the_cap(plan):
                break
            run = self._run(plan, case.parent)
            if _was_never_sent(run) and not (request.stands_for_a_write or self._chosen):
                self._gaps.note_request_not_sent_again(request.record.name)
                break
            if all(_adds(run.result, known.result) for known in variants):
                variants.append(run)
            if run.result.safety == "unsafe" or not run.result.fired or run.record.timed_out:
                break
        return variants

    def _failures_of(self, plan: RunPlan, request: RequestTarget) -> list[RunPlan]:
        scenario, errors = scenario_of(plan.faults[-1]), errors_of(plan)
        if not scenario.raises or errors[-1] is not None:
            return [plan]
        among = [scenario] if self._chosen else self._scenarios
        exactly_once = self._settings.exactly_once
        failures = failures_to_try(scenario, request, among=among, exactly_once=exactly_once)
        return [with_errors(plan, [*errors[:-1], None if x == RESET else x]) for x in failures]

    def _is_like_another(self, plan: RunPlan, default: RunPlan) -> bool:
        """Whether a run that has been made shows all that this fault at a request would."""
        scenario = scenario_of(plan.faults[-1])
        if scenario.redelivery is Redelivery.IF_FAILED:
            return self._is_never_redelivered(plan)
        if not scenario.resends_fail or plan == default:
            return False
        # An outage is a single failure, where the client does not resend.
        is_refused = errors_of(plan)[-1] == TOO_MANY_REQUESTS
        once = spec_of(
            _as(plan, "before_operation_failure" if is_refused else "lost_acknowledgement")
        )
        if once in self._never_resent and once in self._never_failed:
            self._never_failed.add(spec_of(plan))
        return once in self._never_resent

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
        record = self._runner(replace(plan, model_replies=self._model_replies))
        verdict = judge(
            plan, record, self._settings, baseline=self._baseline, parent=parent, earlier=self._kept
        )
        run = self._counted(_Judged(plan, record, verdict))
        if record.faults and record.faults[-1].struck_a_request and not record.faults[-1].resends:
            self._never_resent.add(spec_of(plan))
        if all(delivery.ending is Ending.RETURNED for delivery in record.deliveries):
            self._never_failed.add(spec_of(plan))
        if run.reach is not None:
            sends = any(x.sends for x in self._baseline.records if x.name == run.reach.operation)
            self._gaps.note_handlers(
                run.reach, plan=plan, deliveries=record.deliveries, sends=sends
            )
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

    def _report(self, target: str, *, why_no_case: str) -> SuiteReport:
        baseline, *results = self._kept
        coverage, notes = self._coverage, []
        faults = (fault for result in results if result.fired for fault in result.case.faults)
        coverage.operations = sorted({f.operation_name for f in faults if f.operation_name})
        if self._chosen:
            coverage.depth = max(len(plan.faults) for plan in self._chosen)
            coverage.scenarios = sorted({f.scenario for p in self._chosen for f in p.faults})
        if not results:
            notes.append(why_no_case)
        for name, rule in self._rules.rules.items():
            if rule.from_command_line and rule.kind == "write" and name not in self._request_names:
                near = nearest(name, self._request_names)
                notes.append(f"No request matched --write {name!r}; the nearest are: {near}.")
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


def _as(plan: RunPlan, scenario: str) -> RunPlan:
    """The same plan with another scenario at its last fault's target."""
    *earlier, last = plan.faults
    return replace(plan, faults=(*earlier, replace(last, scenario=scenario, phase=None)))


def _was_never_sent(run: _Judged) -> bool:
    """Its last fault met no request, as when a token is cached, and nothing else is wrong."""
    is_clean = all(each.severity == "INFO" for each in run.result.findings)
    return is_clean and not run.record.cut_short and not run.record.faults[-1].struck_a_request


def _may_be_refused(plan: RunPlan) -> bool:
    """Whether its last fault may be a refusal. A card that has paid is not declined on a replay."""
    *earlier, last = map(scenario_of, plan.faults)
    return attr.COMMIT in last.targets or all(s.redelivery is Redelivery.NONE for s in earlier)


def _retried_after_last_fault(run: _Judged) -> Iterator[str]:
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


def _adds(result: CaseResult, known: CaseResult) -> bool:
    """It did something that the known run did not, or fared worse."""

    def did(run: CaseResult) -> Counter[tuple[str, str]]:
        return Counter(
            (each.name, each.status) for each in attempts_in([*run.operations, *run.requests])
        )

    return bool(did(result) - did(known)) or worst([result.safety, known.safety]) != known.safety
