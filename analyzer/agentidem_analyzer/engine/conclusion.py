"""From the merged summaries to what is known, and to the report."""

from ..checks.catalogue import check_rules, weaken_partial_matches
from ..checks.completeness import Edges
from ..checks.findings import finding, in_report_order
from ..checks.ledger import check_ledger
from ..dialects.tools import ALWAYS_RECORD_RESULTS, setting_for
from ..invariants.evaluation import Tally
from ..model import Problem
from ..readers.problems import summarize
from ..readers.read_state import MAX_PROBLEMS_KEPT
from ..report import Counts, Evidence, Finding, Report
from .job import Job, Known, Overview, Summary


def after_reading(job: Job, summary: Summary) -> Overview:
    """Account for the input as a whole. Raises if nothing in it was readable."""
    spans, unreadable = summarize(summary.readings)
    summary.spans += spans
    summary.readings = []
    damaged = sorted({str(problem): problem for problem in summary.problems}.values())
    if (more := len(damaged) - MAX_PROBLEMS_KEPT) > 0:
        damaged[MAX_PROBLEMS_KEPT:] = [Problem("the input", "", f"{more:,} more spans are damaged")]
    summary.problems = unreadable + damaged
    fix = "Repair or export again what could not be read. The rest has been analyzed."
    summary.findings += [finding("incomplete_evidence", f"{p}.", fix=fix) for p in summary.problems]
    extent = summary.extent or [0]
    edges = Edges(extent[0], extent[-1], job.settings.grace)
    if not job.settings.per_trace:
        for (ledger_id, run_id), pieces in summary.ledgers.items():
            ledger = check_ledger(ledger_id, run_id, pieces, edges)
            summary.findings += ledger.findings
            summary.ledger_gaps |= bool(ledger.findings)
            summary.unsealed += ledger.unsealed
    return Overview(edges, frozenset(summary.records_results | ALWAYS_RECORD_RESULTS))


def what_is_known(summary: Summary) -> Known:
    return Known(
        frozenset(summary.anonymous_names),
        frozenset(summary.unnameable),
        frozenset(summary.write_names),
        any_gaps=_evidence_lost(summary.findings),
        unplaced_gaps=bool(summary.problems) or summary.ledger_gaps,
    )


def _evidence_lost(findings: list[Finding]) -> bool:
    return any(each.code == "incomplete_evidence" for each in findings)


def conclude(job: Job, summary: Summary) -> Report:
    findings = summary.findings
    for namesakes in summary.namesakes.values():
        findings += namesakes.findings(setting_for)
    findings += check_rules(job.rules, summary.tools)
    weaken_partial_matches(findings, job.rules, summary.tools)
    lost = _evidence_lost(findings)
    evidence: Evidence = "complete" if summary.sealed and not summary.unsealed else "unsealed"
    if job.settings.require_sealed and evidence == "unsealed" and not lost:
        message = (
            "Nothing is known to be lost, but no seal proves it, and sealed evidence is required."
        )
        fix = (
            "Run each delivery in `with invocation(...)`, and export from the start of the process."
        )
        findings.append(finding("incomplete_evidence", message, fix=fix))
    if not summary.writes and not summary.sealed:
        message = f"There is no write and no sealed invocation among the {summary.spans:,} spans."
        findings.append(finding("no_writes", message))
    invariants = [
        summary.tallies.get(at, Tally()).result(rule, summary.write_names, evidence_lost=lost)
        for at, rule in enumerate(job.invariants)
    ]
    return Report(
        evidence="incomplete" if lost else evidence,
        counts=Counts(spans=summary.spans, operations=summary.operations, writes=summary.writes),
        findings=in_report_order(findings),
        invariants=invariants,
    )
