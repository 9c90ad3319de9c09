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
    source_of,
    summary_of,
    title_of,
    visible,
)

MAX_FINDINGS_SHOWN = 20
# Of each code, so that one kind cannot crowd out the rest.
_MAX_SHOWN = {"ERROR": 10, "WARNING": 5, "INFO": 1}
_MAX_TEXT = 2000

_STYLES = {
    word: style
    for style, words in {
        "bold red": "unsafe ERROR failed DENIED",
        "bold yellow": "inconclusive WARNING LOST UNKNOWN",
        "green": "safe passed",
        "cyan": "INFO",
    }.items()
    for word in words.split()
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
            # Bare text is never folded, so that a command can be copied from it.
            console.print(part, soft_wrap=isinstance(part, Text))
            console.print()
        console.print(Text.assemble(verdict, " ", _text(summary_of(report))), soft_wrap=True)
    return "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())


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
    for name, value in (
        ("cause", finding.cause),
        ("fix", finding.fix),
        ("at", source_of(finding)),
        ("trace", finding.link),
    ):
        if value:
            facts.add_row(Text(name, style="bold"), _text(value))
    heading = Text.assemble(
        _word(finding.severity), " ", _text(finding.code, "bold"), " (accepted)" * finding.accepted
    )
    return Group(heading, Padding(Group(*body, facts), (0, 0, 0, 2), expand=False))


def _attempts(finding: Finding) -> Table:
    in_test = finding.run_id is not None
    table = _table("#", "delivery" if in_test else "time and trace", "status", "observation", "")
    lanes = deliveries_of(finding.operations)
    for number, (attempt, lane) in enumerate(zip(finding.operations, lanes, strict=True), 1):
        where = str(lane) if in_test else f"{clock(attempt.start_us)}\n{attempt.trace_id}"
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
        table.add_row(
            _text(result.name),
            _word(result.outcome),
            _text(result.message + " (accepted)" * result.accepted),
        )
    return table


def _suite(report: SuiteReport, case_option: str) -> list[RenderableType]:
    runs = report.runs
    rows = [run for run in runs if len(run.case.faults) < 2 or not run.safe or len(runs) < 4]
    table = _table("case", "execution", "safety", "")
    for run in rows:
        remarks = [
            f"second delivery {run.second_delivery}" if run.second_delivery else "",
            "strayed from the baseline" if run.strayed else "",
            "never fired" if run.case.faults and not run.fired else "",
        ]
        remark = Text(", ".join(filter(None, remarks)), style="dim")
        table.add_row(_text(title_of(run.case)), Text(run.execution), _word(run.safety), remark)
    if folded := len(runs) - len(rows):
        table.add_row(f"{plural(folded, 'case')} with several faults", "", _word("safe"))
    parts: list[RenderableType] = [_text(report.target, "bold"), table]
    troubled = sorted(
        (run for run in runs if not run.safe),
        key=lambda r: (r.new_safety != "unsafe", r.new_safety == "safe"),
    )
    for run in troubled[:MAX_FINDINGS_SHOWN]:
        parts.append(_case(run))
        if run.rerun:
            parts.append(_text(f"  Rerun only this: {case_option} {shlex.quote(run.rerun)}"))
    if hidden := len(troubled[MAX_FINDINGS_SHOWN:]):
        parts.append(_text(f"… and {plural(hidden, 'more case')}; --json has them all.", "dim"))
    broken = {each.name for each in report.invariants if each.outcome != "passed"}
    held = [
        each.name + f" ({each.message})" * bool(each.message)
        for each in report.baseline.invariants
        if each.name not in broken
    ]
    remarks = [f"Invariants that held in every run: {', '.join(held)}."] if held else []
    remarks += [finding.message for finding in report.findings if finding.severity == "INFO"][:1]
    remarks += report.baseline.notes * report.baseline.safe
    remarks += [coverage_of(report.coverage), *report.notes]
    return [*parts, Group(*(_text(remark, "dim") for remark in remarks))]


def _case(run: CaseResult) -> RenderableType:
    body = _findings([finding for finding in run.findings if finding.severity != "INFO"])
    if broken := [each for each in run.invariants if each.outcome != "passed"]:
        body.append(_invariants(broken))
    body += [_text(note) for note in run.notes]
    heading = Text.assemble(_text(title_of(run.case), "bold underline"), " is ", _word(run.safety))
    return Group(heading, Padding(Group(*body), (0, 0, 0, 2), expand=False))
