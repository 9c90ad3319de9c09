"""The verdict on one run, from its `RunRecord`. Nothing here runs an agent or changes its input.

The spans are analyzed as `analyze` would analyze them. To that, this package adds what only the
suite knows: whether the run ended, whether its faults were really put to the test, how it differs
from the baseline, and what the sandbox holds.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from msgspec import structs

from agentidem_otel import attributes as attr

from ...checks.effects import Role, is_live, roles_of
from ...checks.findings import finding, report_record
from ...checks.grouping import logical_writes
from ...checks.trust import Replay
from ...engine.in_memory import analyze_spans, folded_records_in, records_in
from ...model.records import Record, Settings, Span
from ...model.report import CaseResult, OperationRecord, Report
from ...targets.runs import BaselineProfile, Ending, RunPlan, RunRecord
from ...world.effects import Sandbox
from ..cases import attempts_in
from ..request_cases import RequestTarget, request_targets
from . import batches, ending, limits, naming, redelivery, stood_in, untested, witnessing
from .extra_writes import ExtraWrites, blamed_on_the_delivery
from .ground_truth import GroundTruth
from .late_retries import jobs_left, late_retries, replays_in
from .lost_writes import lost_writes, with_its_cause
from .owned_places import owners_in, said_once
from .skipped_time import outlived_keys
from .stores import Run, StoreChanges, places_in
from .tool_calls import Tools, tools_in
from .unnamed_invocations import is_repeated_across_invocations, repeats_across_invocations

_NO_ROLES: Mapping[str, Role] = {}


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The result to report, and what later runs need to know of this one."""

    result: CaseResult
    # One for each call, however many layers saw it.
    records: list[Record]
    # Every read, write, commit and request, in order; and the requests as places for faults.
    attempts: list[Record]
    requests: list[RequestTarget]
    # These two are meaningful for the baseline.
    profile: BaselineProfile
    sandbox: Sandbox | None
    run: Run = field(compare=False)
    items: batches.Items = field(compare=False)
    tools: Tools = field(compare=False)
    # The names of its writes, and of the places that it changed.
    writes: list[str]
    # By each place that is all that one write changes, that write.
    owners: dict[str, str]
    # A second baseline could show that what is unusual in it is only noise.
    needs_another_baseline: bool
    # Those that it showed; and whether it is in a doubt which another run's might clear.
    replays: set[Replay]
    may_retry_late: bool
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
    again: Sequence[Verdict] = (),
    parent: CaseResult | None = None,
    earlier: Sequence[CaseResult] = (),
    replays: Set[Replay] = frozenset(),
) -> Verdict:
    """Judge a run, wherever it was made and however it ended.

    Args:
        baseline: The verdict on the run with no fault; None when judging that run.
        again: Those on further runs with no fault.
        parent: The result of the same case without its last fault.
        earlier: The results so far, among which a simpler case may show the same bug.
        replays: Those that other runs have shown.
    """
    # The baseline decides, since a fault may keep a run from reaching its marked writes.
    judges_requests = not baseline.profile.marks_writes if baseline else None
    settings = structs.replace(settings, under_test=True, judge_requests=judges_requests)
    tools = tools_in(run, settings, baseline.tools if baseline else Tools())
    run = tools.applied_to(run)
    analysis = analyze_spans(run.spans, settings)
    records = records_in(run.spans)
    folded = folded_records_in(run.spans, settings)
    skipped = redelivery.skipped_from_memory(run, records, folded)
    world, of_bookkeeping = witnessing.what_counts(run.world, records, settings)
    run, seen = replace(run, world=world), Run(world, records, folded, settings)
    writes = list(logical_writes(folded, settings))
    roles = {span: role for write in writes for span, role in roles_of(write.effects).items()}
    operations = operations_in(records, folded, roles)
    why_untested = list(untested.reasons(run, folded, settings))
    fired = bool(plan.faults) and not why_untested

    findings = list(analysis.findings)
    # One that was cut short may not have got as far as its writes.
    if run.cut_short or run.has_witnessed_effects:
        findings = [each for each in findings if each.code != "no_writes"]
    findings += ending.findings(plan, run, folded, findings)
    findings += jobs_left(run, seen, is_baseline=not plan.faults)
    usual_runs = [each.run for each in (baseline, *again) if each]
    late = baseline and late_retries(run, seen, usual_runs, findings, replays)
    findings += late or []
    errors = [each.error for each in run.deliveries if each.ending is Ending.RAISED]
    is_over, is_unusual = ending.is_over(findings), False
    if baseline is not None:
        if plan.separates_invocations:
            findings += repeats_across_invocations(folded, baseline.records, settings, findings)
        usual = [each.records for each in (baseline, *again)]
        extra = ExtraWrites(
            records=tools.with_lost_calls(folded),
            baselines=usual,
            settings=settings,
            parent=parent,
            has_raised=bool(errors),
        )
        is_unusual = not again and extra.any_is_unusual()
        findings += [x for x in extra.findings(findings) if x.operation not in tools.seen_at_work]
        findings = [blamed_on_the_delivery(x, run, folded, baseline.result) for x in findings]
    findings = witnessing.without_settled(findings, records)

    truth = None
    if run.sandbox is not None:
        truth = GroundTruth(
            sandbox=run.sandbox,
            records=folded,
            baseline_sandbox=baseline.sandbox if baseline else None,
            baseline_records=baseline.records if baseline else folded,
            settings=settings,
            is_over=is_over,
        )
        findings = truth.applied_to(findings)
    is_done = fired and is_over and ending.last_delivery_succeeded(run)
    if baseline is not None and is_done:
        findings += lost_writes(folded, baseline.records, settings, truth)
    if baseline is not None:
        findings = batches.by_item(findings, run, folded, baseline.items, settings, is_done=is_done)
    baselines = [baseline.run if baseline else seen, *(each.run for each in again)][-2:]
    owners = owners_in(seen, baselines[0], baselines[-1])
    if baseline is not None and not run.cut_short:
        stores = StoreChanges(run=seen, record=run, baselines=baselines, settings=settings)
        findings += [*stores.repeats(), *(stores.losses() if is_done else ())]
        findings = said_once(findings, dict(owners.items() & baseline.owners.items()))
    elif again:
        findings += [*witnessing.not_reset(seen, again[0].run), *witnessing.not_faulted(seen)]
    # Effects that nothing else accounts for show that --effects looks where we cannot.
    accounted_for = len(writes) + sum(len(each.changes) for each in world.seen)
    is_listed = run.sandbox is not None and run.sandbox.total > accounted_for
    if not is_listed:
        findings += witnessing.unwitnessed(world, baseline.run.world if baseline else None)

    doubts = (
        redelivery.doubts(skipped, run, records, baseline.records) if baseline and skipped else []
    )
    findings += doubts
    findings += list(outlived_keys(run, folded, settings, findings))
    findings = [with_its_cause(x, run) for x in stood_in.with_doubts(findings, world.stood_in)]
    findings = [redelivery.with_the_delay(x, run) for x in findings]
    findings = [stood_in.with_the_models_part(x, world.stood_in) for x in findings]

    assumptions = limits.assumptions(analysis, run, folded, findings, settings, truth)
    assumptions += [*of_bookkeeping, *stood_in.assumptions(world.stood_in)]
    assumptions += (
        f"The agent changes nothing at {each.name} outside a @write. --store checks that."
        for each in world.unseen
        if each.is_marked
    )
    if skipped and not doubts:
        assumptions.append(redelivery.ASSUMED)
    if is_listed and baseline is None:
        assumptions += (f"--effects lists what the agent did as it {x.what}." for x in world.unseen)

    # A fault at a request is marked on no operation, so there is no telling where it came.
    at_a_request = any(fault.struck_a_request for fault in run.faults)
    straying = None if at_a_request else naming.straying(plan, operations, parent, fired=fired)
    notes = why_untested or list(ending.remarks(plan, run))
    if straying:
        notes.append(straying)

    result = CaseResult(
        case=naming.case_of(plan, records),
        fired=fired,
        execution="failed" if errors or run.cut_short else "succeeded",
        evidence="incomplete" if run.cut_short else analysis.evidence,
        findings=findings,
        invariants=ending.invariants(run, baseline.result if baseline else None),
        operations=operations,
        requests=[report_record(x, roles.get(x.span_id)) for x in records if x.request],
        error=run.process_lost if run.cut_short else next(iter(errors), None),
        notes=notes,
        strayed=straying is not None,
        second_delivery=run.races[0].second_delivery if run.races else None,
    )
    ignored_error = untested.ignored_the_default_error(run, records)
    attempts = attempts_in(records)
    targets = list(request_targets(attempts, folded, run.spans))
    targets = witnessing.worth_faults(targets, seen, settings)
    not_covered = limits.not_covered(analysis, run, folded, settings, truth)
    return Verdict(
        # `rerun` depends on `safety`, which only a whole result has.
        result=result.model_copy(update={"rerun": naming.rerun(result, earlier)}),
        records=folded,
        attempts=attempts,
        requests=targets,
        assumptions=tools.reworded(assumptions),
        not_covered=[*world.blind_spots, *not_covered],
        profile=_profile(run, records, settings),
        sandbox=run.sandbox,
        run=seen,
        items=batches.items_in(run),
        tools=tools,
        writes=[
            *(x.name for x in folded if is_live(x) and not settings.excuses(x)),
            *(() if baseline else places_in(seen, again[0].run if again else seen)),
        ],
        owners=owners,
        needs_another_baseline=is_unusual,
        replays=replays_in(folded),
        may_retry_late=bool(late),
        errors_to_try=run.client_timeouts if ignored_error else [],
    )


def operations_in(
    records: list[Record], folded: list[Record], roles: Mapping[str, Role] = _NO_ROLES
) -> list[OperationRecord]:
    """What a result lists as operations: of the requests, only those that are judged as writes."""
    listed = [each for each in records if each.request is None]
    listed += [each for each in folded if each.request and each.kind == attr.WRITE]
    return [
        report_record(x, roles.get(x.span_id)) for x in sorted(listed, key=lambda each: each.start)
    ]


def with_untested_faults(report: Report, run: RunRecord, settings: Settings) -> Report:
    """For faults injected by hand. A `Report` has no `fired`, so each reason becomes a finding."""
    fix = "Aim the case at an operation that the test reaches, and that can take effect."
    reasons = dict.fromkeys(untested.reasons(run, folded_records_in(run.spans, settings), settings))
    added = [finding("incomplete_evidence", reason, fix=fix) for reason in reasons]
    return report.model_copy(update={"findings": [*report.findings, *added]})


def _profile(run: RunRecord, records: list[Record], settings: Settings) -> BaselineProfile:
    return BaselineProfile(
        seconds=max(0, _seconds(run.spans) - run.seconds_waited_for_jobs - run.skips.seconds),
        operations=len(records),
        permanent_jobs=ending.most_jobs_left(run),
        repeats_across_invocations=is_repeated_across_invocations(records),
        marks_writes=any(x.kind == attr.WRITE and not settings.excuses(x) for x in records),
    )


def _seconds(spans: list[Span]) -> float:
    if not spans:
        return 0
    return (max(span.end for span in spans) - min(span.start for span in spans)) / 1e6
