"""Reports for a terminal. Everything is `Text`, so nothing is ever read as markup."""

import shlex
from collections import Counter

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ..checks.findings import plural
from ..report import CaseResult, Finding, InvariantResult, Report, SuiteReport
from .text import (
    clock,
    coverage_of,
    deliveries_of,
    details_of,
    facts_of,
    summary_of,
    title_of,
    visible,
)

MAX_FINDINGS_SHOWN = 20
# How many findings of one code are shown, so that one kind cannot crowd out the rest.
_MAX_SHOWN = {"ERROR": 10, "WARNING": 5, "INFO": 1}
_MAX_LIMITS_SHOWN = 3
_MAX_TEXT = 2000

_STYLES = {
    **dict.fromkeys(("unsafe", "ERROR", "failed", "DENIED"), "bold red"),
    **dict.fromkeys(("inconclusive", "WARNING", "LOST", "UNKNOWN"), "bold yellow"),
    **dict.fromkeys(("safe", "passed"), "green"),
    "INFO": "cyan",
}


def as_text(
    report: Report | SuiteReport, console: Console | None = None, *, case_option: str = "--case"
) -> str:
    """The report as `console` would show it; by default, plain and 110 columns wide."""
    console = console or Console(width=110, color_system=None)
    parts = _suite(report, case_option) if isinstance(report, SuiteReport) else _analysis(report)
    verdict = Text(report.safety.upper(), style=f"{_STYLES[report.safety]} reverse")
    with console.capture() as captured:
        for part in parts:
            # A line outside a table is never wrapped, so that a command can be copied from it.
            console.print(part, soft_wrap=isinstance(part, Text))
            console.print()
        console.print(Text.assemble(verdict, " ", _text(summary_of(report))), soft_wrap=True)
        for line in _limits_of_verdict(report):
            console.print(_text(line, "dim"), soft_wrap=True)
    return "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def _limits_of_verdict(report: Report | SuiteReport) -> list[str]:
    """The first few assumptions and things not covered, a line each."""
    lines = []
    for heading, sentences in (
        ("Assumed", report.assumptions),
        ("Not covered", report.not_covered),
    ):
        lines += [f"{heading}: {sentence}" for sentence in sentences[:_MAX_LIMITS_SHOWN]]
        if hidden := len(sentences[_MAX_LIMITS_SHOWN:]):
            lines.append(f"{heading}: {hidden:,} more; --json has them all.")
    return lines


def _text(words: str, style: str = "") -> Text:
    return Text(visible(words if len(words) <= _MAX_TEXT else words[:_MAX_TEXT] + "…"), style=style)


def _word(word: str) -> Text:
    return _text(word, _STYLES.get(word, ""))


def _table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headers))
    for header in headers:
        table.add_column(header, overflow="fold")
    return table


def _analysis(report: Report) -> list[RenderableType]:
    parts = _findings(report.findings)
    if report.invariants:
        parts.append(_invariants(report.invariants))
    fixes = {finding.fix for finding in report.findings}
    return parts + [_text(note) for note in report.notes if note not in fixes]


def _findings(findings: list[Finding]) -> list[RenderableType]:
    parts: list[RenderableType] = []
    shown: Counter[str] = Counter()
    for finding in sorted(findings, key=lambda each: each.accepted):  # the new ones first
        if len(parts) < MAX_FINDINGS_SHOWN and shown[finding.code] < _MAX_SHOWN[finding.severity]:
            shown[finding.code] += 1
            parts.append(_finding(finding))
    if hidden := len(findings) - len(parts):
        parts.append(_text(f"… and {plural(hidden, 'more finding')}; --json has them all.", "dim"))
    return parts


def _finding(finding: Finding) -> RenderableType:
    body: list[RenderableType] = [_text(finding.message)]
    if finding.operations:
        body.append(_attempts(finding))
    facts = _table("", "")
    for name, value in facts_of(finding).items():
        facts.add_row(Text(name, style="bold"), _text(value))
    heading = Text.assemble(_word(finding.severity), " ", _text(finding.code, "bold"))
    if finding.accepted:
        heading.append(" (accepted)")
    return Group(heading, Padding(Group(*body, facts), (0, 0, 0, 2), expand=False))


def _attempts(finding: Finding) -> Table:
    in_test = finding.run_id is not None
    table = _table("#", "delivery" if in_test else "time and trace", "status", "observation", "")
    deliveries = deliveries_of(finding.operations)
    for number, (attempt, delivery) in enumerate(
        zip(finding.operations, deliveries, strict=True), 1
    ):
        where = str(delivery) if in_test else f"{clock(attempt.start_us)}\n{attempt.trace_id}"
        table.add_row(
            str(number),
            Text("\n").join(map(_text, where.split("\n"))),
            _word(attempt.status or attempt.kind),
            _word(attempt.observation),
            _text(details_of(attempt), "dim"),
        )
    if more := finding.attempts - len(finding.operations):
        table.add_row("", f"… and {more:,} more")
    return table


def _invariants(results: list[InvariantResult]) -> Table:
    table = _table("invariant", "outcome", "")
    for result in results:
        message = f"{result.message} (accepted)" if result.accepted else result.message
        table.add_row(_text(result.name), _word(result.outcome), _text(message))
    return table


def _suite(report: SuiteReport, case_option: str) -> list[RenderableType]:
    parts: list[RenderableType] = [_text(report.target, "bold"), _case_table(report.runs)]
    # New and unsafe first, and accepted last.
    not_safe = sorted(
        (run for run in report.runs if not run.safe),
        key=lambda run: ("unsafe", "inconclusive", "safe").index(run.new_safety),
    )
    for run in not_safe[:MAX_FINDINGS_SHOWN]:
        parts.append(_case(run))
        if run.rerun:
            parts.append(_text(f"  Rerun only this: {case_option} {shlex.quote(run.rerun)}"))
    if hidden := len(not_safe[MAX_FINDINGS_SHOWN:]):
        parts.append(_text(f"… and {plural(hidden, 'more case')}; --json has them all.", "dim"))
    return [*parts, Group(*(_text(remark, "dim") for remark in _closing_remarks(report)))]


def _case_table(runs: list[CaseResult]) -> Table:
    """A row for each run. Safe cases with several faults share one, unless the suite is tiny."""
    rows = [run for run in runs if len(run.case.faults) < 2 or not run.safe or len(runs) < 4]
    table = _table("case", "execution", "safety", "")
    for run in rows:
        remarks = []
        if run.second_delivery:
            remarks.append(f"second delivery {run.second_delivery}")
        if run.strayed:
            remarks.append("strayed from the baseline")
        if run.case.faults and not run.fired:
            remarks.append("never fired")
        remark = Text(", ".join(remarks), style="dim")
        table.add_row(_text(title_of(run.case)), Text(run.execution), _word(run.safety), remark)
    if folded := len(runs) - len(rows):
        table.add_row(f"{plural(folded, 'case')} with several faults", "", _word("safe"))
    return table


def _closing_remarks(report: SuiteReport) -> list[str]:
    remarks = []
    broken = {each.name for each in report.invariants if each.outcome != "passed"}
    held = [
        f"{each.name} ({each.message})" if each.message else each.name
        for each in report.baseline.invariants
        if each.name not in broken
    ]
    if held:
        remarks.append(f"Invariants that held in every run: {', '.join(held)}.")
    if info := next((each for each in report.findings if each.severity == "INFO"), None):
        remarks.append(info.message)
    if report.baseline.safe:  # otherwise its notes have been shown with it
        remarks += report.baseline.notes
    return [*remarks, coverage_of(report), *report.notes]


def _case(run: CaseResult) -> RenderableType:
    body = _findings([finding for finding in run.findings if finding.severity != "INFO"])
    if broken := [each for each in run.invariants if each.outcome != "passed"]:
        body.append(_invariants(broken))
    body += [_text(note) for note in run.notes]
    heading = Text.assemble(_text(title_of(run.case), "bold underline"), " is ", _word(run.safety))
    return Group(heading, Padding(Group(*body), (0, 0, 0, 2), expand=False))
