"""The entry point for the whole input: what is missing from it, and the report's findings."""

from collections.abc import Callable
from dataclasses import dataclass

from ..dialects.tools import names_are_related
from ..model.records import Problem
from ..model.report import Evidence, Finding
from . import assumptions
from .anomalies.ledger import check_ledger
from .anomalies.tool_rules import check_crews, check_tool_rules
from .findings import finding, in_report_order
from .totals import Context, Totals

_MAX_DAMAGED_SPANS_NAMED = 20

_REPAIR = "Repair or export again what could not be read. The rest has been analyzed."
_HOOK_IT = (
    "Correct that setting, or upgrade that library. To accept that no request is recorded, use "
    "configure(clients=False), or --no-clients under test."
)
_NOT_SEALED = "Nothing is known to be lost, but no seal proves it, and sealed evidence is required."
_SEAL_IT = "Run each delivery in `with invocation(...)`, and export from the start of the process."
_NEEDS_RULES = (
    "There are tool spans or requests here, and no rule says which are writes. Run `agentidem-otel "
    "init INPUT` for a starter agentidem.toml, or name one: --write refund:payment_id."
)


@dataclass
class Conclusion:
    findings: list[Finding]
    evidence: Evidence
    notes: list[str]
    assumptions: list[str]
    not_covered: list[str]


def unreadable(problem: Problem) -> Finding:
    return finding("incomplete_evidence", f"{problem}.", fix=_REPAIR)


def _unhooked(service: str, why: str) -> Finding:
    message = (
        f"A hook or a setting could not be used{f' in {service}' if service else ''} ({why}). "
        "What needs it was not recorded, so a repeat could be hidden."
    )
    return finding("incomplete_evidence", message, fix=_HOOK_IT, service=service or None)


def check_input(totals: Totals, unread: list[Problem], context: Context) -> Totals:
    """Once everything is read: find the losses that could lie in any trace."""
    result = Totals()
    damaged = sorted({str(problem): problem for problem in totals.input.damaged_spans}.values())
    problems = unread + damaged[:_MAX_DAMAGED_SPANS_NAMED]
    if more := len(damaged[_MAX_DAMAGED_SPANS_NAMED:]):
        problems.append(Problem("the input", "", f"{more:,} more spans are damaged"))
    result.findings += map(unreadable, problems)
    result.findings += (_unhooked(*each) for each in sorted(totals.input.unhooked))
    # With `--scope trace` nothing is compared across traces, so a lost trace does not matter.
    if not context.settings.per_trace:
        for key, ranges in totals.input.ledgers.items():
            ledger = check_ledger(key, ranges, context.edges)
            result.completeness.unsealed += ledger.unsealed
            result.completeness.excused_writes += ledger.excused
            if ledger.finding:
                result.findings.append(ledger.finding)
    result.completeness.unplaced_gaps = len(result.findings)
    return result


def check_whole(totals: Totals, context: Context, has_tool_spans: Callable[[], bool]) -> Conclusion:
    """Once every part is checked: add the findings that only the totals can show.

    `has_tool_spans` reads the input again, so it is asked only if there is no write at all.
    """
    findings, counted, rules = list(totals.findings), totals.counted, context.tools.rules
    for writes in totals.same_name_writes.values():
        findings += writes.findings()
    findings += check_tool_rules(rules, totals.tools)
    findings += check_crews(rules, totals.tools)
    evidence = _evidence(totals)
    if context.settings.require_sealed and evidence == "unsealed":
        findings.append(finding("incomplete_evidence", _NOT_SEALED, fix=_SEAL_IT))
    has_writes = bool(totals.write_names.all)
    needs_rules = not rules and not has_writes and has_tool_spans()
    if not has_writes and not totals.completeness.seals:
        message = f"There is no write and no sealed invocation among the {counted.spans:,} spans."
        findings.append(finding("no_writes", message, fix=_NEEDS_RULES if needs_rules else None))
    tools = totals.tools
    return Conclusion(
        findings=in_report_order(findings),
        evidence=evidence,
        notes=[_NEEDS_RULES] if needs_rules else [],
        assumptions=_assumptions(totals, context, evidence),
        not_covered=sorted(totals.not_covered)
        + assumptions.not_covered(
            context.settings,
            writes=totals.write_names.live - totals.write_names.seen_sending,
            tools_without_rule={
                name
                for name, seen in tools.items()
                if seen.dialects
                and not seen.own_records
                and not any(names_are_related(name, x) for x in rules)
            },
        ),
    )


def _assumptions(totals: Totals, context: Context, evidence: Evidence) -> list[str]:
    """Those about the evidence come first, since they bear on every write."""
    settings, completeness = context.settings, totals.completeness
    sentences = list(
        assumptions.of_grace(
            settings,
            writes=completeness.excused_writes,
            invocations=completeness.excused_invocations,
            length=context.edges.last - context.edges.first,
        )
    )
    if evidence == "unsealed" and not sentences and not settings.require_sealed:
        sentences.append(assumptions.PARTLY_SEALED if completeness.seals else assumptions.UNSEALED)
    return sentences + sorted(totals.assumptions)


def _evidence(totals: Totals) -> Evidence:
    completeness = totals.completeness
    if completeness.something_is_lost:
        return "incomplete"
    return "complete" if completeness.seals and not completeness.unsealed else "unsealed"
