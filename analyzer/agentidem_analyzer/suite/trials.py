"""Making one run after another: each is judged, counted, and remembered for the next."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from typing import NamedTuple

from agentidem_otel.channels.messages import Reply
from agentidem_otel.channels.model_replay import Asked
from agentidem_otel.faults.case import FaultCase
from agentidem_otel.faults.handlers.reach import Reach
from agentidem_otel.faults.scenarios import Redelivery, Scenario

from ..checks.trust import Replay
from ..dialects.requests import is_model_call, reached_a_model
from ..engine.in_memory import records_in
from ..errors import BaselineError
from ..model.records import Record, Settings
from ..model.report import CaseResult, Coverage, safety_of, worst
from ..targets.runs import A_DAY_LATER, MINUTES_LATER, RunPlan, RunRecord
from .cases import Extensions, extend, scenario_of, spec_of
from .gaps import Gaps
from .request_cases import RequestTarget
from .twins import Twins
from .verdict import Verdict, judge
from .verdict.ending import last_delivery_succeeded
from .verdict.naming import rerun
from .verdict.redelivery import dated_key, keys_that_changed, resent_keys

# It is also given the plans that will probably be asked for next, in their order.
Runner = Callable[[RunPlan, Iterable[RunPlan]], RunRecord]

_MAX_LEFT_OUT_NAMED = 20


class OutOfTime(Exception):
    """With `--max-time`."""


class Trial(NamedTuple):
    """One run, and the verdict on it."""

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

    @property
    def has_faults_that_exclude_each_other(self) -> bool:
        """One made the other's target fail, which left no reply to lose. Nothing else is wrong.

        It is then the same as a run with fewer faults.
        """
        record, result = self.record, self.result
        unfired = [fault for fault in record.faults if not fault.fired]
        return (
            0 < len(unfired) < len(record.faults)
            and all(fault.has_target and not fault.obstacle for fault in unfired)
            and not record.suite_errors
            and safety_of(result.findings, result.invariants) == "safe"
        )

    def extensions(self, scenarios: list[Scenario]) -> Extensions:
        verdict = self.verdict
        return extend(self.plan, self.record.steps, verdict.attempts, verdict.requests, scenarios)

    def request_of(self, fault: FaultCase) -> RequestTarget | None:
        if not scenario_of(fault).targets:  # a step may have the name of a request
            return None
        aim = (fault.operation_name, fault.occurrence or 1)
        return next(
            (x for x in self.verdict.requests if (x.record.name, x.occurrence) == aim), None
        )


class Trials:
    """All the runs of one suite.

    Args:
        max_runs: The cap on cases with several faults; None for no cap.
        max_time: The seconds from now after which no case is run.
    """

    def __init__(
        self,
        runner: Runner,
        settings: Settings,
        coverage: Coverage,
        *,
        max_runs: int | None,
        max_time: float,
        replay_model: bool,
    ) -> None:
        self.settings = settings
        self.coverage = coverage
        self.gaps = Gaps()
        self.twins = Twins()
        # The results that the report is to list, the baseline's first.
        self.kept: list[CaseResult] = []
        # Of every operation and request so far.
        self.names: set[str] = set()
        # Gives the plans that are likely to be run from now on. It changes nothing.
        self.expected: Callable[[], Iterable[RunPlan]] = tuple
        self.has_found_a_bug = False
        self._runner = runner
        self._max_runs = max_runs
        self._deadline = time.monotonic() + max_time
        self._model_replies: dict[Asked, Reply] | None = {} if replay_model else None
        # The verdicts on the runs with no fault, after the first.
        self._again: list[Verdict] = []
        self._replays: set[Replay] = set()
        # By a key's hash, whether a redelivery a day later had another.
        self._is_dated: dict[str, bool] = {}
        # By its spec, how to judge again each run that a later replay might clear.
        self._in_doubt: dict[str, Callable[[], Verdict]] = {}

    def run_baseline(self, target: str, *, only_once: bool) -> Trial:
        plan = RunPlan()
        record = self._runner(self._with_replies(plan), ())
        self._baseline_ended = time.time()
        if record.timed_out:
            raise BaselineError(
                f"{target} hung with no fault injected, and was ended at the timeout"
            )
        self._baseline = verdict = judge(plan, record, self.settings)
        if verdict.result.execution == "failed":
            raise BaselineError(f"{target} failed with no fault injected: {verdict.result.error}")
        run = self._noted(Trial(plan, record, verdict))
        if only_once or not verdict.run.world.has_changed:
            return run
        self._run_baseline_again()
        # A store that is not reset may only now have settled.
        if verdict.run.shape != self._again[0].run.shape:
            self._run_baseline_again()
        self._baseline = judge(plan, record, self.settings, again=self._again)
        return run._replace(verdict=self._baseline)

    def _run_baseline_again(self) -> None:
        """In another second, so that any reading of the clock differs."""
        time.sleep(max(0, math.floor(self._baseline_ended) + 1 - time.time()))
        plan = RunPlan()
        record = self._runner(self._with_replies(plan), ())
        self._baseline_ended = time.time()
        verdict = self._noted(Trial(plan, record, judge(plan, record, self.settings))).verdict
        # One that fails, as on a constraint where nothing is reset, shows nothing of what is usual.
        self._again.append(verdict if verdict.result.execution == "succeeded" else self._baseline)

    def run(self, plan: RunPlan, parent: CaseResult) -> Trial:
        """A redelivery is tried at once, and later. Neither stands for the other: by then a claim
        may have run out, or a signature that lets the work through.
        """
        at_once = self._run(plan, parent)
        if not _may_come_later(at_once):
            return at_once
        if _may_differ_later(at_once):
            later = self._run(replace(plan, delay=MINUTES_LATER), parent)
            if worst([at_once.result.safety, later.result.safety]) != at_once.result.safety:
                return self._in_place_of(at_once, later)
            # Work that has never succeeded keeps coming back, and so outlasts any lease.
            is_owed = not scenario_of(plan.faults[0]).only_redelivers
            if is_owed and not last_delivery_succeeded(later.record):
                later = self._run(replace(plan, delay=A_DAY_LATER), parent)
                if _repeats_the_struck_write(later):
                    return self._in_place_of(at_once, later)
        return self._with_dated_keys(at_once)

    def _in_place_of(self, at_once: Trial, other: Trial) -> Trial:
        self._in_doubt.pop(spec_of(at_once.plan), None)
        return other._replace(plan=at_once.plan)

    def _with_dated_keys(self, run: Trial) -> Trial:
        """Of a run a day later only the keys are looked at, since much else may rightly differ."""
        attempts, usual = run.verdict.attempts, {x.key_hash for x in self._baseline.attempts}
        # One that differs in every run says nothing of the day.
        resent = {k: x for k, x in resent_keys(attempts, self.settings).items() if k in usual}
        if resent.keys() - self._is_dated.keys():
            plan = self._with_replies(replace(run.plan, delay=A_DAY_LATER))
            self._count(tomorrow := records_in(self._runner(plan, self._ahead()).spans))
            changed = keys_that_changed(attempts, tomorrow)
            self._is_dated |= {key: key in changed for key in resent}
        if not (doubts := [dated_key(uses) for key, uses in resent.items() if self._is_dated[key]]):
            return run
        result = run.result.model_copy(update={"findings": [*run.result.findings, *doubts]})
        result = result.model_copy(update={"rerun": rerun(result, self.kept)})
        return self._in_place_of(run, run._replace(verdict=replace(run.verdict, result=result)))

    def _run(self, plan: RunPlan, parent: CaseResult) -> Trial:
        if time.monotonic() > self._deadline:
            raise OutOfTime
        baseline = self._baseline
        plan = replace(plan, baseline=baseline.profile)
        record = self._runner(self._with_replies(plan), self._ahead())
        judged = partial(
            judge,
            plan,
            record,
            self.settings,
            baseline=baseline,
            again=self._again,
            parent=parent,
            earlier=self.kept,
            replays=self._replays,
        )
        verdict = judged()
        if verdict.needs_another_baseline:
            self._run_baseline_again()
            verdict = judged()
        if verdict.may_retry_late and not plan.delay:
            self._in_doubt[verdict.result.case.spec] = judged
        run = self._noted(Trial(plan, record, verdict))
        if (reach := run.reach) is not None:
            sends = any(each.sends for each in baseline.records if each.name == reach.operation)
            self.gaps.note_handlers(reach, plan=plan, deliveries=record.deliveries, sends=sends)
        return run

    def _with_replies(self, plan: RunPlan) -> RunPlan:
        return replace(plan, model_replies=self._model_replies)

    def _ahead(self) -> Iterator[RunPlan]:
        runs = self.coverage.runs
        for plan in filterfalse(self.twins.has_run, self.expected()):
            if self._max_runs is None or len(plan.faults) == 1 or runs < self._max_runs:
                runs += 1
                yield self._with_replies(replace(plan, baseline=self._baseline.profile))

    def judge_again(self) -> Iterator[Verdict]:
        """Once all have run, so that no result depends on which case was the first to replay."""
        for place, result in enumerate(self.kept):
            if self._replays and (judged := self._in_doubt.get(result.case.spec)):
                verdict = judged()
                self.kept[place] = verdict.result
                yield verdict

    def _noted(self, run: Trial) -> Trial:
        attempts, record = run.verdict.attempts, run.record
        self._count(attempts)
        self.has_found_a_bug |= run.result.safety == "unsafe"
        self.twins.note(*run)
        self._replays |= run.verdict.replays
        self.names.update(each.name for each in attempts)
        if record.relay:
            self.gaps.note_relay(record.relay, is_baseline=not run.plan.faults)
        else:
            for call in (each for each in run.record.tool_calls if each.was_sat_out):
                self.gaps.note_tool_call_sat_out(call.name)
        if self._model_replies is not None:
            self._model_replies = {**record.model_replies, **self._model_replies}
        return run

    def _count(self, attempts: list[Record]) -> None:
        coverage = self.coverage
        coverage.runs += 1
        coverage.model_calls += sum(map(reached_a_model, attempts))
        coverage.model_calls_replayed += sum(x.replayed for x in attempts if is_model_call(x))

    def is_over_the_cap(self, plan: RunPlan) -> bool:
        """If so, the case is counted as left out."""
        coverage = self.coverage
        if self._max_runs is None or len(plan.faults) == 1 or coverage.runs < self._max_runs:
            return False
        coverage.left_out += 1
        if len(coverage.left_out_cases) < _MAX_LEFT_OUT_NAMED:
            coverage.left_out_cases.append(spec_of(plan))
        return True


def _may_come_later(run: Trial) -> bool:
    """Its only fault brought a redelivery that repeated nothing, and its clock can be moved."""
    if len(run.plan.faults) != 1 or run.result.safety == "unsafe" or not run.result.fired:
        return False
    record = run.record
    if record.relay and record.relay.workers and not record.relay.workers.keep_our_time:
        return False
    came_again = len(record.deliveries) > len(record.steps.names) - record.steps_left
    return came_again and scenario_of(run.plan.faults[0]).redelivery is Redelivery.AFTERWARDS


def _may_differ_later(run: Trial) -> bool:
    """If a store or a key has kept its redelivery from a repeat. A crash adds nothing to a key."""
    if not scenario_of(run.plan.faults[0]).only_redelivers:
        return run.record.world.has_changed
    if run.record.steps.are_served:  # that is a `late_delivery`
        return False
    return run.record.world.has_changed or any(each.key_hash for each in run.verdict.attempts)


def _repeats_the_struck_write(run: Trial) -> bool:
    """Any other doubt may come of the date alone, as that of a row which holds it does."""
    doubted = {x.operation for x in run.result.findings if x.code == "possible_duplicate_write"}
    return run.result.safety == "unsafe" or run.plan.faults[0].operation_name in doubted
