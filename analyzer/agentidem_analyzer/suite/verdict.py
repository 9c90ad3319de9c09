"""The verdict on one run, from its `RunRecord`. Nothing here runs an agent or changes its input.

The spans are analyzed as `analyze` would analyze them. To that, this module adds what only the
suite knows: whether the run ended, whether its faults were really put to the test, and how it
differs from the baseline.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import zip_longest
from typing import NamedTuple

from msgspec import structs

from agentidem_otel import attributes as attr
from agentidem_otel.faults.scenarios import find
from agentidem_otel.internal.harness import FaultOutcome

from ..checks.effects import Bounds, Effect, count_effects, is_live
from ..checks.findings import (
    DEFAULT_IDENTITY_NOTE,
    finding,
    has_default_identity,
    plural,
    report_record,
)
from ..checks.grouping import logical_writes
from ..engine.in_memory import analyze_spans, folded_records_in, records_in
from ..model import Record, Settings, Span
from ..report import Case, CaseResult, Fault, Finding, InvariantResult, OperationRecord, Report
from .cases import BASELINE, attempts_in, begun_at_last_fault, spec_of
from .runs import BaselineProfile, Ending, RunPlan, RunRecord

_RACE_NOTES = {
    "finished": "The second delivery ran to its end while the first was held before its write.",
    "blocked": "The second delivery was blocked, as by a lock, so the first was released.",
}
_NEVER_FIRED = "The fault never fired, so this run shows nothing about it."
_SPARED_A_REPEAT = (
    "The faulted write failed when it was run late, as when its connection has been "
    "closed. Had it landed, the retry that followed would have repeated it."
)
_RACE_NOT_RUN = (
    "The second delivery runs on another thread, and could not use something that is "
    "tied to the first. Make that inside the agent, as a second worker would."
)
# Errors from using an object on the wrong thread or event loop. One from an `asyncio.Lock` is
# left out, since there the lock has kept the second delivery out, which is its job.
_TIED_TO_A_THREAD = re.compile(
    r"^(?!.*asyncio\.locks).*((same|main|different) thread|different (event )?loop|loop is already)"
)


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The result to report, and what later runs need to know of this one."""

    result: CaseResult
    # One for each call, however many layers saw it.
    records: list[Record]
    # Meaningful for the baseline.
    profile: BaselineProfile
    # Client timeouts that the agent might catch, where it did nothing about the default error.
    errors_to_try: list[str]
    # Sentences for the report's lists of the same names.
    assumptions: list[str]
    not_covered: list[str]


def judge(
    plan: RunPlan,
    run: RunRecord,
    settings: Settings,
    *,
    baseline: Verdict | None = None,
    parent: CaseResult | None = None,
    earlier: Sequence[CaseResult] = (),
) -> Verdict:
    """Judge a run, wherever it was made and however it ended.

    Args:
        baseline: The verdict on the run with no fault; None when judging that run.
        parent: The result of the same case without its last fault.
        earlier: The results so far, among which a simpler case may show the same bug.
    """
    analysis = analyze_spans(run.spans, settings)
    records = records_in(run.spans)
    folded = folded_records_in(run.spans)
    operations = [report_record(record) for record in records]

    findings = list(analysis.findings)
    if run.cut_short:  # it may not have got as far as its writes
        findings = [each for each in findings if each.code != "no_writes"]
    findings += _about_the_run(plan, run, folded, findings)
    if baseline is not None:
        if plan.separates_invocations:
            findings += _repeats_across_invocations(folded, baseline.records, settings, findings)
        findings += _repeats_with_other_arguments(folded, baseline.records, settings, findings)

    untested = list(_why_untested(run, folded, settings))
    fired = bool(plan.faults) and not untested
    straying = _straying(plan, operations, parent, fired=fired)
    notes = untested or list(_remarks(plan, run))
    if straying:
        notes.append(straying)

    errors = [each.error for each in run.deliveries if each.ending is Ending.RAISED]
    result = CaseResult(
        case=_case(plan, records),
        fired=fired,
        execution="failed" if errors or run.cut_short else "succeeded",
        evidence="incomplete" if run.cut_short else analysis.evidence,
        findings=findings,
        invariants=_invariants(run, baseline),
        operations=operations,
        error=run.process_lost if run.cut_short else next(iter(errors), None),
        notes=notes,
        strayed=straying is not None,
        second_delivery=run.races[0].second_delivery if run.races else None,
    )
    return Verdict(
        # `rerun` depends on `safety`, which only a whole result has.
        result=result.model_copy(update={"rerun": _rerun(result, earlier)}),
        records=folded,
        assumptions=analysis.assumptions,
        not_covered=analysis.not_covered,
        profile=_profile(run, records),
        errors_to_try=run.client_timeouts if _ignored_the_default_error(run, records) else [],
    )


def with_untested_faults(report: Report, run: RunRecord, settings: Settings) -> Report:
    """For faults injected by hand. A `Report` has no `fired`, so each reason becomes a finding."""
    fix = "Aim the case at an operation that the test reaches, and that can take effect."
    reasons = dict.fromkeys(_why_untested(run, folded_records_in(run.spans), settings))
    added = [finding("incomplete_evidence", reason, fix=fix) for reason in reasons]
    return report.model_copy(update={"findings": [*report.findings, *added]})


# How the run ended


def _about_the_run(
    plan: RunPlan, run: RunRecord, records: list[Record], known: list[Finding]
) -> list[Finding]:
    if run.process_lost is not None:
        message = f"The run did not end: {run.process_lost}."
        fix = "Find why the agent does this after the fault."
        return [finding("incomplete_evidence", message, fix=fix)]
    if run.timed_out:
        message = f"The run did not finish within {run.timed_out_after:g} s, and was ended."
        fix = "Find what the agent waits for after this fault, or raise --timeout."
        return [finding("incomplete_evidence", message, fix=fix)]
    findings = []
    known_codes = {each.code for each in known}
    if not plan.faults and "no_writes" not in known_codes and not any(map(is_live, records)):
        findings.append(finding("no_writes", "The baseline made no write, so nothing was tested."))
    left = _most_jobs_left(run)
    permanent = plan.baseline.permanent_jobs if plan.faults else left
    unsettled = any(delivery.jobs_left.exceed(permanent) for delivery in run.deliveries)
    if unsettled and "unsettled_work" not in known_codes:
        message = f"The agent returned with {plural(left, 'job')} still running, which may write."
        findings.append(finding("unsettled_work", message))
    return findings


def _most_jobs_left(run: RunRecord) -> int:
    return max((delivery.jobs_left.total for delivery in run.deliveries), default=0)


def _invariants(run: RunRecord, baseline: Verdict | None) -> list[InvariantResult]:
    """In a run that was cut short, only a violation that nothing later could undo counts."""
    if not run.cut_short:
        return [each.result for each in run.invariants]
    if not run.invariants and baseline is not None:  # the runner could not even load them
        return [_undecided(each) for each in baseline.result.invariants]
    return [
        each.result
        if each.monotonic and each.result.outcome == "failed"
        else _undecided(each.result)
        for each in run.invariants
    ]


def _undecided(result: InvariantResult) -> InvariantResult:
    return InvariantResult(
        name=result.name, outcome="inconclusive", message="the run was cut short"
    )


def _remarks(plan: RunPlan, run: RunRecord) -> Iterator[str]:
    if run.races and run.races[0].second_delivery:
        yield _RACE_NOTES[run.races[0].second_delivery]
    if not plan.faults and (left := _most_jobs_left(run)):
        yield f"{plural(left, 'background job')} outlived the agent, and went unseen."


# Whether the faults were put to the test


def _why_untested(run: RunRecord, records: list[Record], settings: Settings) -> Iterator[str]:
    for fault in run.faults:
        if not fault.fired:
            yield fault.obstacle or _NEVER_FIRED
        elif _spared_a_repeat(fault, records, settings):
            yield _SPARED_A_REPEAT
    if run.races:
        # An agent may swallow the error, but if it arose in an operation, that span still has it.
        errors = [race.error for race in run.races if race.error]
        errors += [span.message for span in run.spans]
        if any(map(_TIED_TO_A_THREAD.search, errors)):
            yield _RACE_NOT_RUN


def _spared_a_repeat(fault: FaultOutcome, records: list[Record], settings: Settings) -> bool:
    """The faulted write was meant to land and failed. Had it landed, would there be two effects?"""
    if not find(fault.case.scenario).needs_effect:
        return False
    records = _in_one_delivery(records)
    for failed in records:
        if failed.fault == fault.case.scenario and failed.status == attr.FAILED:
            landed = structs.replace(failed, status=attr.SUCCESS)
            supposed = [landed if record is failed else record for record in records]
            for write in logical_writes(supposed, settings):
                if landed in write.records and len(write.effects) > 1:
                    return True
    return False


def _ignored_the_default_error(run: RunRecord, records: list[Record]) -> bool:
    """The injected error escaped, or some catch-all swallowed it with no retry."""
    if run.cut_short or not any(fault.used_default_error for fault in run.faults):
        return False
    if any(delivery.error_was_injected for delivery in run.deliveries):
        return True
    last_attempts = {(record.invocation_id, record.name): record for record in records}
    return any(record.fault and record.error for record in last_attempts.values())


# What shows only beside the baseline


def _repeats_with_other_arguments(
    records: list[Record], baseline: list[Record], settings: Settings, known: list[Finding]
) -> list[Finding]:
    """A default identity is all the arguments, so a timestamp makes a retry look like new work.

    What gives it away is that the write has more effects than it had in the baseline.
    """
    fix = (
        "Give the write an identity= that leaves out what changes between attempts, such as a "
        "timestamp. The suite can then tell a repeat from a new write."
    )
    reported = {each.operation for each in known if each.effects and each.effects.most > 1}
    in_baseline = _effects_with_default_identity(baseline, settings)
    findings = []
    for name, made in _effects_with_default_identity(records, settings).items():
        allowed = max(in_baseline[name], 1)
        if made > allowed and name not in reported:
            message = (
                f"{name} took effect up to {made} times here and {in_baseline[name]} in the "
                f"baseline, with arguments that differ. {DEFAULT_IDENTITY_NOTE}"
            )
            repeat = finding(
                "possible_duplicate_write",
                message,
                [record for record in records if record.name == name],
                bounds=Bounds(1, made - allowed + 1),
                about_identity=False,
                default_identity=True,
                cause="respelled",
                fix=fix,
                environment=None,  # files of accepted findings hold its fingerprint without one
            )
            findings.append(repeat)
    return findings


def _effects_with_default_identity(records: list[Record], settings: Settings) -> Counter[str]:
    by_name: defaultdict[str, list[Record]] = defaultdict(list)
    for record in filter(has_default_identity, records):
        by_name[record.name].append(record)
    return Counter(
        {name: len(count_effects(group, settings.key_lifetime)) for name, group in by_name.items()}
    )


class _WriteName(NamedTuple):
    name: str
    identity_hash: str


def _repeats_across_invocations(
    records: list[Record], baseline: list[Record], settings: Settings, known: list[Finding]
) -> list[Finding]:
    """Repeats of a `scope="invocation"` write, by an agent that gives no delivery ids.

    Such an agent may rightly make the write once in each invocation, and no span says whether an
    invocation is a retry or the next piece of work. But a fault brings no new work, so an effect
    beyond the baseline's number is a repeat.
    """
    fix = (
        "Give each invocation its delivery_id=, so that a retry can be told from new work, and "
        "send an idempotency key derived from that id."
    )
    reported = {
        _WriteName(name=each.operation or "", identity_hash=each.identity_hash or "")
        for each in known
        if each.code == "duplicate_write"
    }
    in_baseline = _effects_scoped_by_the_suite(baseline, settings)
    findings = []
    for write, effects in _effects_scoped_by_the_suite(records, settings).items():
        usual = in_baseline.get(write, [])
        allowed = max(len(usual), 1)
        least = 1 + max(0, sum(effect.confirmed for effect in effects) - allowed)
        most = 1 + max(0, len(effects) - allowed)
        if most == 1 and _may_hide_a_retry(effects, usual):
            most = 2
        if most == 1 or write in reported:
            continue
        attempts = [attempt for effect in effects for attempt in effect.attempts]
        message = (
            f"{write.name} took effect up to {plural(len(effects), 'time')} here and {len(usual)} "
            "in the baseline, in invocations with no delivery id. "
            f"One of them {'repeated' if least > 1 else 'may have repeated'} another."
        )
        repeat = finding(
            "duplicate_write" if least > 1 else "possible_duplicate_write",
            message,
            attempts,
            bounds=Bounds(least, most),
            cause="redelivery",
            fix=fix,
        )
        findings.append(repeat)
    return findings


def _may_hide_a_retry(effects: list[Effect], usual: list[Effect]) -> bool:
    """An agent that retries and then stops early has no more effects than the baseline had.

    That is possible if a fault left an effect unacknowledged and another effect followed, unless
    the later one has a key from the baseline, which marks it as other work.
    """
    usual_keys = {attempt.key_hash for effect in usual for attempt in effect.attempts} - {""}
    unacknowledged = False
    for effect in effects:
        if unacknowledged and effect.attempts[0].key_hash not in usual_keys:
            return True
        faulted = any(attempt.fault for attempt in effect.attempts)
        if faulted and all(attempt.observation == attr.LOST for attempt in effect.attempts):
            unacknowledged = True
    return False


def _effects_scoped_by_the_suite(
    records: list[Record], settings: Settings
) -> dict[_WriteName, list[Effect]]:
    attempts = _in_one_delivery(list(filter(_is_scoped_by_the_suite, records)))
    effects: defaultdict[_WriteName, list[Effect]] = defaultdict(list)
    for write in logical_writes(attempts, settings):
        first = write.records[0]
        effects[_WriteName(name=first.name, identity_hash=first.identity_hash)] += write.effects
    return effects


def _is_scoped_by_the_suite(record: Record) -> bool:
    """A `scope="invocation"` write whose delivery id the suite made up, as the agent gave none."""
    return record.per_invocation and record.delivery_id.startswith(attr.SUITE_DELIVERY_PREFIX)


def _in_one_delivery(records: list[Record]) -> list[Record]:
    """The records as they would be if all the delivery ids that the suite made up were one."""
    return [
        structs.replace(record, delivery_id=attr.SUITE_DELIVERY_PREFIX)
        if record.delivery_id.startswith(attr.SUITE_DELIVERY_PREFIX)
        else record
        for record in records
    ]


def _straying(
    plan: RunPlan, operations: list[OperationRecord], parent: CaseResult | None, *, fired: bool
) -> str | None:
    """Up to its last fault, a run should do what the run without that fault did. Where it does
    not, this says where the two part."""
    if parent is None or len(plan.faults) != len(parent.case.faults) + 1 or not operations:
        return None
    attempts = attempts_in(operations)
    did = [attempt.name for attempt in attempts]
    expected = [attempt.name for attempt in attempts_in(parent.operations)]
    if fired:
        did = did[: begun_at_last_fault(plan, attempts)]
        # A fault between deliveries marks no attempt, and comes after all that the parent did.
        if any(attempt.fault for attempt in attempts):
            expected = expected[: len(did)]
    for position, (here, there) in enumerate(zip_longest(did, expected)):
        if here != there:
            return (
                f"This run strayed from the baseline before its fault: operation {position} was "
                f"{here or 'nothing'}, not {there or 'nothing'}. "
                "Faults are aimed by name and occurrence."
            )
    return None


def _profile(run: RunRecord, records: list[Record]) -> BaselineProfile:
    scopes: defaultdict[_WriteName, set[str]] = defaultdict(set)
    for record in filter(_is_scoped_by_the_suite, records):
        write = _WriteName(name=record.name, identity_hash=record.identity_hash)
        scopes[write].add(record.delivery_id)
    return BaselineProfile(
        seconds=max(0, _seconds(run.spans) - run.seconds_waited_for_jobs),
        operations=len(records),
        permanent_jobs=_most_jobs_left(run),
        repeats_across_invocations=any(len(ids) > 1 for ids in scopes.values()),
    )


def _seconds(spans: list[Span]) -> float:
    if not spans:
        return 0
    return (max(span.end for span in spans) - min(span.start for span in spans)) / 1e6


# Naming the case


def _case(plan: RunPlan, records: list[Record]) -> Case:
    faults = list(plan.faults)
    if faults and faults[0].operation_index is None:
        # It was aimed by name, or not at all, so say which operation it struck.
        struck = next((each for each in records if each.fault == faults[0].scenario), None)
        if struck is not None:
            faults[0] = replace(faults[0], operation_index=struck.index, operation_name=struck.name)
    first = asdict(faults[0]) if faults else {"scenario": BASELINE}
    return Case(
        **first,
        faults=[Fault(**asdict(fault)) for fault in faults],
        error=plan.error,
        spec=spec_of(plan),
    )


def _rerun(result: CaseResult, earlier: Sequence[CaseResult]) -> str | None:
    """The spec of the case with the fewest faults that shows what is wrong, if anything is."""
    if result.safe:
        return None
    if result.safety == "unsafe":
        for simpler in earlier:
            if _faults(simpler) < _faults(result) and _bugs(result) <= _bugs(simpler):
                return simpler.case.spec
    return result.case.spec


def _faults(result: CaseResult) -> Counter[tuple[str, str | None]]:
    # Without the occurrence, which shifts when an earlier fault is taken away.
    return Counter((fault.scenario, fault.operation_name) for fault in result.case.faults)


def _bugs(result: CaseResult) -> set[tuple[str, str | None]]:
    errors = {(each.code, each.operation) for each in result.findings if each.severity == "ERROR"}
    return errors | {(each.name, None) for each in result.invariants if each.outcome == "failed"}
