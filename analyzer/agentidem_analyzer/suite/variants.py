"""One case with each of the errors, or a request's failures, that could make a difference."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agentidem_otel import attributes as attr
from agentidem_otel.channels.channel import RESET
from agentidem_otel.faults.case import FaultCase
from agentidem_otel.faults.scenarios import Redelivery, Scenario

from ..model.report import CaseResult, worst
from ..targets.runs import RunPlan
from .cases import attempts_in, errors_of, scenario_of, with_errors
from .launchers import killed_the_agent
from .request_cases import RequestTarget, failures_to_try
from .trials import Trial, Trials


class Pending(NamedTuple):
    """A case that is yet to run."""

    plan: RunPlan
    # The result of the same case without its last fault.
    parent: CaseResult
    # The request that its last fault is aimed at, as that run sent it.
    request: RequestTarget | None = None


class Variants:
    """`were_chosen`: the user named the cases, so none is skipped or changed."""

    def __init__(self, trials: Trials, scenarios: list[Scenario], *, were_chosen: bool) -> None:
        self._trials = trials
        self._scenarios = scenarios
        self._were_chosen = were_chosen
        self._tried_with_other_errors: set[FaultCase] = set()
        # Each child that has turned out to be the agent itself, after the spec of its run.
        self._agents: set[tuple[str, int | None]] = set()
        # The errors that were tried, by whether each can mean a lost reply.
        self.can_mean_lost_reply: dict[str, bool] = {}

    def of(self, case: Pending) -> Iterator[Trial | None]:
        """The case, and each rerun with another error in which the agent does something new.

        None follows a request's default failure. Other cases may run before the rest is asked for.
        """
        if case.request is None:
            return self._at_an_operation(case)
        if scenario_of(case.plan.faults[-1]).kills_a_child and not self._were_chosen:
            return self._at_a_child(case, case.request)
        return self._at_a_request(case, case.request)

    def _at_an_operation(self, case: Pending) -> Iterator[Trial]:
        yield (first := self._trials.run(case.plan, case.parent))
        if first.reach is None:
            return
        has_default = errors_of(case.plan)[-1] is None
        if self._were_chosen and not has_default:
            return
        if first.reach.has_own_error:
            self._trials.gaps.note_error_is_fixed(first.reach, by="its fault_error=")
            return
        if has_default and not first.record.faults[-1].used_default_error:
            self._trials.gaps.note_error_is_fixed(first.reach, by="--error")
            return
        variants = [first]
        for again in self._reruns(first, case.parent):
            if all(_adds(again.result, known.result) for known in variants):
                variants.append(again)
                yield again

    def likely(self, turns: Iterable[tuple[Pending, bool]]) -> Iterator[RunPlan]:
        """The plans that `of` will probably run for these cases, each to its end or not. A wrong
        guess costs only a run.
        """
        trials = self._trials
        for case, to_the_end in turns:
            if case.request is None:
                yield case.plan
            elif not scenario_of(case.plan.faults[-1]).kills_a_child:
                plans = [
                    plan
                    for plan in self._failures_of(case.plan, case.request)
                    if (self._were_chosen and plan == case.plan)
                    or not trials.twins.may_be_like_another(plan, is_default=plan == case.plan)
                ]
                if not to_the_end:
                    plans = [plan for plan in plans if plan == case.plan]
                # A case ends at its first bug, and an agent that has one tends to have more.
                may_end = trials.has_found_a_bug and not any(map(trials.twins.has_run, plans))
                yield from plans[:1] if may_end else plans

    def _at_a_request(self, case: Pending, request: RequestTarget) -> Iterator[Trial | None]:
        """The same, with each way in which a request can fail. The first bug found is enough."""
        variants: list[Trial] = []
        for number, plan in enumerate(self._failures_of(case.plan, request)):
            if number == 1:
                yield None
            is_default = plan == case.plan
            may_be_skipped = not (is_default and self._were_chosen)
            if may_be_skipped and self._trials.twins.is_like_another(plan, is_default=is_default):
                self._trials.coverage.equivalent += 1
                continue
            if variants and self._trials.is_over_the_cap(plan):
                break
            run = self._trials.run(plan, case.parent)
            if _was_never_sent(run) and not (request.stands_for_a_write or self._were_chosen):
                self._trials.gaps.note_request_not_sent_again(
                    request.record.name, by_a_child=bool(request.child)
                )
                break
            if _had_no_next_turn(run) and not self._were_chosen:
                self._trials.coverage.equivalent += 1
                break
            if _had_nothing_to_cut(run) and not (request.is_judged or self._were_chosen):
                self._trials.coverage.equivalent += 1
                continue
            if all(_adds(run.result, known.result) for known in variants):
                variants.append(run)
                yield run
            if run.result.safety == "unsafe" or not run.result.fired or run.record.timed_out:
                break

    def _at_a_child(self, case: Pending, request: RequestTarget) -> Iterator[Trial]:
        """Nothing, if the child is the agent itself behind a launcher."""
        if (child := (case.parent.case.spec, request.child)) not in self._agents:
            runs = [x for x in self._at_a_request(case, request) if x is not None]
            if not any(map(killed_the_agent, runs)):
                yield from runs
                return
            self._agents.add(child)
        self._trials.coverage.equivalent += 1

    def _failures_of(self, plan: RunPlan, request: RequestTarget) -> list[RunPlan]:
        scenario, errors = scenario_of(plan.faults[-1]), errors_of(plan)
        if not scenario.raises or errors[-1] is not None:
            return [plan]
        among = [scenario] if self._were_chosen else self._scenarios
        exactly_once = self._trials.settings.exactly_once
        failures = failures_to_try(scenario, request, among=among, exactly_once=exactly_once)
        return [with_errors(plan, [*errors[:-1], None if x == RESET else x]) for x in failures]

    def _reruns(self, first: Trial, parent: CaseResult) -> Iterator[Trial]:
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
            self.can_mean_lost_reply.setdefault(error.name, error.can_mean_lost_reply)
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

    def _rerun(self, first: Trial, error: str, parent: CaseResult) -> Trial | None:
        plan = with_errors(first.plan, [*errors_of(first.plan)[:-1], error])
        if self._trials.twins.is_never_redelivered(plan):
            self._trials.coverage.equivalent += 1
            return None
        return None if self._trials.is_over_the_cap(plan) else self._trials.run(plan, parent)


def _is_clean(run: Trial) -> bool:
    return all(x.severity == "INFO" for x in run.result.findings) and not run.record.cut_short


def _was_never_sent(run: Trial) -> bool:
    """Its last fault met no request, as when a token is cached, and nothing else is wrong."""
    return _is_clean(run) and not run.record.faults[-1].struck_a_request


def _had_no_next_turn(run: Trial) -> bool:
    """The agent never told the model what came of its call, so the model could not repeat it."""
    last = run.record.faults[-1]
    is_owed = scenario_of(last.case).repeats_a_call and not (last.fired or last.obstacle)
    return is_owed and _is_clean(run)


def _had_nothing_to_cut(run: Trial) -> bool:
    """Its stream had no tool call, or led to no write, and so the run was like its parent."""
    fault = run.record.faults[-1] if run.record.faults else None
    is_uncut = fault is not None and scenario_of(fault.case).cuts and not fault.fired
    return is_uncut and _is_clean(run)


def _may_be_refused(plan: RunPlan) -> bool:
    """Whether its last fault may be a refusal. A card that has paid is not declined on a replay."""
    *earlier, last = map(scenario_of, plan.faults)
    return attr.COMMIT in last.targets or all(s.redelivery is Redelivery.NONE for s in earlier)


def _adds(result: CaseResult, known: CaseResult) -> bool:
    """It did or lost something that the known run did not, or fared worse."""

    def did(run: CaseResult) -> Counter[tuple[str, str]]:
        return Counter(
            (each.name, each.status) for each in attempts_in([*run.operations, *run.requests])
        )

    def loses(run: CaseResult) -> bool:
        return any(each.code == "lost_write" for each in run.findings)

    if loses(result) and not loses(known):
        return True
    return bool(did(result) - did(known)) or worst([result.safety, known.safety]) != known.safety
