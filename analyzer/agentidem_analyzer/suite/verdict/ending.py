"""How a run ended: whether it was cut short, and what it left running."""

from collections.abc import Iterator

from agentidem_otel.contract.masking import mask_error

from ...checks.effects import is_live
from ...checks.findings import finding, plural
from ...model.records import Record
from ...model.report import CaseResult, Finding, InvariantResult
from ...targets.runs import Ending, Job, RunPlan, RunRecord, pending_jobs

_RACE_NOTES = {
    "finished": "The second delivery ran to its end while the first was held before its write.",
    "blocked": "The second delivery was blocked, as by a lock, so the first was released.",
}
_END_THE_JOBS = (
    "Stop a job that never writes, such as a heartbeat, in a `finally` block, so that it also ends "
    "when the agent raises. Wait for a job that does write, or name it with inv.own(...)."
)
_SHOW_THE_WRITES = (
    "Name the requests that write with --write, or print each effect with --effects-command."
)
_MARK_THE_WRITES = "Otherwise mark the functions that make effects with @write."
_MAX_RESULT_SHOWN = 300
_END_THE_PROCESSES = "Have the command wait for the processes that it starts, or raise --settle."


def findings(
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
    found = []
    known_codes = {each.code for each in known}
    has_written = any(map(is_live, records)) or run.has_witnessed_effects
    if not plan.faults and "no_writes" not in known_codes and not has_written:
        message = "The baseline made no write, so nothing was tested."
        fix = _SHOW_THE_WRITES if run.relay else ""
        if result := run.world.stood_in.last_tool_result:
            shown = " ".join(mask_error(result).split())[:_MAX_RESULT_SHOWN]
            message += f" The model's last tool call gave: {shown}"
            fix = "If that is an error or a refusal, mend its cause. " + (fix or _MARK_THE_WRITES)
        found.append(finding("no_writes", message, fix=fix or None))
    left = most_jobs_left(run)
    usual = plan.baseline.permanent_jobs if plan.faults else left
    unsettled = any(pending_jobs(delivery.jobs_left, usual) for delivery in run.deliveries)
    if unsettled and "unsettled_work" not in known_codes:
        jobs = plural(len(left), "background program" if run.relay else "job")
        raised = any(each.jobs_left and each.ending is Ending.RAISED for each in run.deliveries)
        ended = "raised" if raised else "returned"
        message = f"The agent {ended} with {jobs} still running, which may write."
        fix = _END_THE_PROCESSES if run.relay else _END_THE_JOBS
        found.append(finding("unsettled_work", message, fix=fix))
    return found


def is_over(known: list[Finding]) -> bool:
    """Whether the spans show all that the run did, and it can do no more."""
    return not any(each.code in ("incomplete_evidence", "unsettled_work") for each in known)


def last_delivery_succeeded(run: RunRecord) -> bool:
    """A queue would then take the work for done."""
    is_whole = bool(run.deliveries) and not run.steps_left
    return is_whole and run.deliveries[-1].ending is Ending.RETURNED


def most_jobs_left(run: RunRecord) -> tuple[Job, ...]:
    return max((delivery.jobs_left for delivery in run.deliveries), key=len, default=())


def invariants(run: RunRecord, baseline: CaseResult | None) -> list[InvariantResult]:
    """In a run that was cut short, only a violation that nothing later could undo counts."""
    if not run.cut_short:
        return [each.result for each in run.invariants]
    if not run.invariants and baseline is not None:  # the runner could not even load them
        return [_undecided(each) for each in baseline.invariants]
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


def remarks(plan: RunPlan, run: RunRecord) -> Iterator[str]:
    if run.races and run.races[0].second_delivery:
        yield _RACE_NOTES[run.races[0].second_delivery]
    if not plan.faults and (left := most_jobs_left(run)):
        yield f"{plural(len(left), 'background job')} outlived the agent, and went unseen."
