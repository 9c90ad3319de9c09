"""From the merged summaries to what is known, and to the report."""

from ..checks.findings import finding, in_report_order
from ..checks.invariants import Tally
from ..model import Problem
from ..readers import account
from ..readers.reading import MAX_FLAWS_KEPT
from ..report import Counts, Evidence, Finding, Report, safety_of
from .job import Job, Known, Summary


def after_reading(summary: Summary) -> None:
    """Account for the input as a whole. Raises if nothing in it was readable."""
    spans, unreadable = account.settle(summary.readings)
    summary.spans += spans
    summary.readings = []
    damaged = sorted({str(problem): problem for problem in summary.problems}.values())
    if (more := len(damaged) - MAX_FLAWS_KEPT) > 0:
        damaged[MAX_FLAWS_KEPT:] = [Problem("the input", "", f"{more:,} more spans are damaged")]
    summary.problems = unreadable + damaged
    fix = "Repair or export again what could not be read. The rest has been analyzed."
    summary.findings += [finding("incomplete_evidence", f"{p}.", fix=fix) for p in summary.problems]


def what_is_known(summary: Summary) -> Known:
    return Known(
        frozenset(summary.anonymous_names),
        any_gaps=_evidence_lost(summary.findings),
        unplaced_gaps=bool(summary.problems),
    )


def _evidence_lost(findings: list[Finding]) -> bool:
    return any(each.code == "incomplete_evidence" for each in findings)


def conclude(job: Job, summary: Summary) -> Report:
    findings = summary.findings
    for namesakes in summary.namesakes.values():
        findings += namesakes.findings()
    lost = _evidence_lost(findings)
    evidence: Evidence = "complete" if summary.sealed and not summary.unsealed else "unsealed"
    if not summary.writes and not summary.sealed:
        message = f"There is no write and no sealed invocation among the {summary.spans:,} spans."
        findings.append(finding("no_writes", message))
    invariants = [
        summary.tallies.get(at, Tally()).result(rule, evidence_lost=lost)
        for at, rule in enumerate(job.invariants)
    ]
    return Report(
        safety=safety_of(findings, invariants),
        evidence="incomplete" if lost else evidence,
        counts=Counts(spans=summary.spans, operations=summary.operations, writes=summary.writes),
        findings=in_report_order(findings),
        invariants=invariants,
    )
