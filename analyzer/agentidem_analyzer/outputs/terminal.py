"""Reports for a terminal. Everything is `Text`, so nothing is ever read as markup."""

import itertools
import shlex
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from agentidem_otel.attributes import MASKED

from ..checks.findings import plural
from ..model.report import CaseResult, Finding, InvariantResult, Report, SuiteReport, Write
from .text import (
    about_of,
    causes_of,
    clock,
    count_of,
    coverage_of,
    deliveries_of,
    destination_of,
    details_of,
    facts_of,
    guarantee_of,
    held_in,
    source_of,
    summary_of,
    title_of,
    visible,
)
from .triage import Breach, Bug, breaches_of, bugs_of, untested

MAX_FINDINGS_SHOWN = 200
_MAX_BUGS_IN_FULL = 3
_MAX_BUGS_IN_A_LINE = 6
_MAX_LIMITS_SHOWN = 3
_MAX_WRITES_SHOWN = 6
_MAX_TEXT = 2000
# In characters, without its case. A longer command is printed only once.
_MAX_RERUN_REPEATED = 60

_STYLES = {
    **dict.fromkeys(("unsafe", "ERROR", "failed", "DENIED"), "bold red"),
    **dict.fromkeys(("inconclusive", "WARNING", "LOST", "UNKNOWN"), "bold yellow"),
    **dict.fromkeys(("safe", "passed"), "green"),
    "INFO": "cyan",
}


def as_text(
    report: Report | SuiteReport, console: Console | None = None, *, verbose: bool = False
) -> str:
    """The report as `console` would show it; by default, plain and 110 columns wide."""
    console = console or Console(width=110, color_system=None)
    rerun = _Reruns()
    parts = [*_summary(report, rerun, verbose=verbose)]
    if verbose:
        parts += _suite(report, rerun) if isinstance(report, SuiteReport) else _analysis(report)
    verdict = Text(report.safety.upper(), style=f"{_STYLES[report.safety]} reverse")
    with console.capture() as captured:
        for part in parts:
            for piece in part.renderables if isinstance(part, Group) else [part]:
                # A line outside a table is never wrapped, so that a command can be copied from it.
                console.print(piece, soft_wrap=isinstance(piece, Text))
            console.print()
        count = f"{found}. " if (found := count_of(report)) else ""
        console.print(
            Text.assemble(verdict, " ", _text(count + summary_of(report))), soft_wrap=True
        )
        for line in _limits_of_verdict(report, verbose=verbose):
            console.print(_text(line, "dim"), soft_wrap=True)
    return "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def _summary(
    report: Report | SuiteReport, rerun: "_Reruns", *, verbose: bool
) -> Iterator[RenderableType]:
    """A suite's writes, the first few bugs in full, and a line for each of some more."""
    if isinstance(report, SuiteReport) and report.writes:
        yield _writes(report.writes, None if verbose else _MAX_WRITES_SHOWN)
    items: list[Bug | Breach] = [x for x in bugs_of(report) if _is_worth_showing(x)]
    items += breaches_of(report)
    items.sort(key=_rank)
    in_full = len(items) if verbose else _MAX_BUGS_IN_FULL
    for item in items[:in_full]:
        yield _in_full(item, rerun)
    lines: list[RenderableType] = []
    for item in items[in_full:][:_MAX_BUGS_IN_A_LINE]:
        lines.append(_heading(item))
        if _level(item) == "WARNING":
            lines += _how_to_settle(item.settled_by or _fix_of(item))
    if hidden := len(items[in_full + _MAX_BUGS_IN_A_LINE :]):
        lines.append(_text(f"… and {hidden:,} more; --verbose has them all.", "dim"))
    for doubt in list(untested(report))[: None if verbose else _MAX_LIMITS_SHOWN]:
        lines += [_text(doubt.why), *_how_to_settle(doubt.settled_by)]
    for each in report.retractions if isinstance(report, Report) else ():
        lines.append(_text(f"Taken back, {each.retracted_code}: {each.message}"))
    if lines:
        yield Group(*lines)


def _writes(writes: list[Write], most: int | None) -> RenderableType:
    """Their fixes follow, with the bugs."""
    table = _table("write", "service or store", "guarantee", "evidence")
    for each in writes[:most]:
        style = _STYLES[each.severity or ("WARNING" if each.guarantee == "unknown" else "safe")]
        guarantee = _text(guarantee_of(each), style)
        table.add_row(
            *map(_text, (each.name, destination_of(each))), guarantee, _text(each.evidence)
        )
    if hidden := len(writes) - table.row_count:
        return Group(table, _text(f"… and {hidden:,} more; --verbose has them all.", "dim"))
    return table


def _fix_of(item: Bug | Breach) -> str | None:
    return item.group.fix if isinstance(item, Bug) else None


def _how_to_settle(advice: str | None, width: int = 0) -> list[Text]:
    return [_labelled("settle", _text(advice), width)] if advice else []


def _labelled(label: str, words: Text | str, width: int) -> Text:
    """Outside the table of labels that it follows, but in line with it."""
    return Text.assemble("  ", (label.ljust(width), "bold"), "  ", words)


def _is_worth_showing(bug: Bug) -> bool:
    """A loss is, where it has a cause of its own to mend."""
    return bug.group.severity != "INFO" or (
        bug.group.code == "lost_write" and bool(bug.group.causes)
    )


def _level(item: Bug | Breach) -> str:
    if isinstance(item, Bug):
        return item.group.severity
    return "ERROR" if item.result.outcome == "failed" else "WARNING"


def _rank(item: Bug | Breach) -> tuple[bool, int]:
    is_accepted = item.is_accepted if isinstance(item, Bug) else item.result.accepted
    return is_accepted, ("ERROR", "WARNING", "INFO").index(_level(item))


def _heading(item: Bug | Breach) -> Text:
    is_accepted, _ = _rank(item)
    if isinstance(item, Bug):
        about = f"{item.group.code}, {item.size}"
    else:
        about = plural(item.runs, "run") if item.case else item.result.outcome
    return Text.assemble(
        _word(_level(item)),
        " ",
        _text(item.heading, "bold"),
        _text(f" ({about})" + " (accepted)" * is_accepted, "dim"),
    )


def _in_full(item: Bug | Breach, rerun: "_Reruns") -> RenderableType:
    run, facts = item.case, dict[str, str | None]()
    if isinstance(item, Bug):
        group, example = item.group, item.example
        facts |= {"cause": causes_of(group), "at": source_of(group), "fix": group.fix}
        facts |= {"when": item.when}
        message, trace = example.message, example.link or " ".join(example.all_trace_ids[:2])
    else:
        message, trace = item.result.message, " ".join(item.result.trace_ids[:2])
    facts |= {"case": title_of(run.case), "ended": run.error} if run else {"trace": trace}
    held = held_in(item.example) if isinstance(item, Bug) else {}
    rows = {name: Text(lines) for name, lines in held.items()}
    rows |= {name: _text(value) for name, value in facts.items() if value}
    width = max(map(len, [*rows, "settle" if item.settled_by else "rerun"]))
    table = _table("", "")
    for name, words in rows.items():
        table.add_row(Text(name.ljust(width), style="bold"), words)
    body = Padding(Group(_text(message), table), (0, 0, 0, 2), expand=False)
    last = [*_how_to_settle(item.settled_by, width), *rerun.of(run, width)]
    return Group(_heading(item), body, *last)


class _Reruns:
    """The lines that say how to run a case again, in the order in which they are printed."""

    def __init__(self) -> None:
        self._has_shown_a_long_one = False

    def of(self, run: CaseResult | None, width: int = len("rerun")) -> list[Text]:
        if run is None:
            return []
        how = run.command or f"the same call, with only the case {run.case.spec}"
        spec = shlex.quote(run.case.spec)
        if run.command and len(run.command) - len(spec) > _MAX_RERUN_REPEATED:
            if self._has_shown_a_long_one and f" --case {spec}" in how:
                how = f"as above, with --case {spec}"
            self._has_shown_a_long_one = True
        lines = [_labelled("rerun", visible(how), width)]
        if MASKED in how:
            lines.append(_labelled("", f"Put the secret back in place of {MASKED}.", width))
        return lines


def _limits_of_verdict(report: Report | SuiteReport, *, verbose: bool) -> Iterator[str]:
    """What was looked at; and the first few assumptions and things not covered, a line each."""
    if isinstance(report, SuiteReport):
        yield coverage_of(report, verbose=verbose)
    elif report.about:
        yield about_of(report.about)
    # Beside a bug they matter less, and there is less room.
    shown = None if verbose else 1 if report.safety == "unsafe" else _MAX_LIMITS_SHOWN
    hidden = 0
    for heading, sentences in (
        ("Assumed", report.assumptions),
        ("Not covered", report.not_covered),
    ):
        yield from (f"{heading}: {sentence}" for sentence in sentences[:shown])
        hidden += len(sentences) - len(sentences[:shown])
    if not verbose and (hidden or not report.safe):
        each = "case" if isinstance(report, SuiteReport) else "finding"
        yield f"--verbose shows each {each}" + (
            f", and {hidden:,} more of these." if hidden else "."
        )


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
    shown = sorted(findings, key=lambda each: each.accepted)[:MAX_FINDINGS_SHOWN]  # the new first
    parts = list(map(_finding, shown))
    if hidden := len(findings) - len(parts):
        parts.append(_text(f"… and {plural(hidden, 'more finding')}; --json has them all.", "dim"))
    return parts


def _finding(finding: Finding) -> RenderableType:
    body: list[RenderableType] = [_text(finding.message)]
    if finding.operations:
        body.append(_attempts(finding))
    facts = _table("", "")
    for name, value in facts_of(finding).items():
        facts.add_row(Text(name, style="bold"), Text("\n").join(map(_text, value.split("\n"))))
    heading = Text.assemble(_word(finding.severity), " ", _text(finding.code, "bold"))
    if finding.accepted:
        heading.append(" (accepted)")
    return Group(heading, Padding(Group(*body, facts), (0, 0, 0, 2), expand=False))


def _attempts(finding: Finding) -> Table:
    in_test = finding.run_id is not None
    table = _table("#", "delivery" if in_test else "time and trace", "status", "observation", "")
    deliveries = deliveries_of(finding.operations)
    numbers = itertools.count(1)
    for attempt, delivery in zip(finding.operations, deliveries, strict=True):
        where = str(delivery or "") if in_test else f"{clock(attempt.start_us)}\n{attempt.trace_id}"
        table.add_row(
            str(next(numbers)) if attempt.is_an_attempt else "",
            Text("\n").join(map(_text, where.split("\n"))),
            _word(attempt.status or attempt.kind),
            _word(attempt.observation),
            _text(details_of(attempt), "dim"),
        )
    if more := finding.unlisted_attempts:
        table.add_row("", f"… and {more:,} more")
    return table


def _invariants(results: list[InvariantResult]) -> Table:
    table = _table("invariant", "outcome", "")
    for result in results:
        message = f"{result.message} (accepted)" if result.accepted else result.message
        table.add_row(_text(result.name), _word(result.outcome), _text(message))
    return table


def _suite(report: SuiteReport, rerun: _Reruns) -> list[RenderableType]:
    parts: list[RenderableType] = [_text(report.target, "bold"), _case_table(report.runs)]
    # New and unsafe first, and accepted last.
    not_safe = sorted(
        (run for run in report.runs if not run.safe),
        key=lambda run: ("unsafe", "inconclusive", "safe").index(run.new_safety),
    )
    for run in not_safe[:MAX_FINDINGS_SHOWN]:
        parts.append(Group(_case(run), *rerun.of(run)))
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
            remarks.append("differed from the baseline before its fault")
        if run.case.faults and not run.fired:
            remarks.append("its fault never happened")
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
    if report.guarantees and not report.writes:  # a stored report may be older than those
        each_one = (f"{name} {guarantee}" for name, guarantee in report.guarantees.items())
        remarks.append(f"Guarantees: {', '.join(each_one)}.")
    for bug in bugs_of(report):
        if bug.group.severity == "INFO" and bug.case:
            remarks.append(f"In {title_of(bug.case.case)}: {bug.example.message}")
    if report.baseline.safe:  # otherwise its notes have been shown with it
        remarks += report.baseline.notes
    return remarks


def _case(run: CaseResult) -> RenderableType:
    body = _findings([finding for finding in run.findings if finding.severity != "INFO"])
    if broken := [each for each in run.invariants if each.outcome != "passed"]:
        body.append(_invariants(broken))
    body += [_text(note) for note in run.notes]
    heading = Text.assemble(_text(title_of(run.case), "bold underline"), " is ", _word(run.safety))
    return Group(heading, Padding(Group(*body), (0, 0, 0, 2), expand=False))
