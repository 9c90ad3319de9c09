"""The report of what is new in a state, and that of all that it holds."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ..checks.findings import in_report_order, plural
from ..checks.totals import Counted
from ..checks.whole import check_whole
from ..durations import spell
from ..engine.job import Job
from ..model.report import About, Counts, Evidence, Finding, InvariantResult, Report, Retraction
from . import breaches, database
from .findings import Findings, News
from .groups import context_in
from .memory import Memory
from .queries import SWEEP
from .reading import Reading
from .state import State


def report_of_news(
    state: State, news: list[News], retracted: list[News], reading: Reading
) -> Report:
    memory, before, conclusion = state.memory, reading.counted_before, state.conclusion()
    assumptions, not_covered = conclusion.assumptions, [*blind_spots(state, reading)]
    if waiting := state.doubts_waiting:
        assumptions.insert(
            0,
            f"Spans that are still to come will settle {plural(waiting, 'open question')}. Any "
            f"that is still open after --grace {spell(state.grace)} becomes a finding.",
        )
    earlier = sum(n for (_, severity, *_), n in memory.told.items() if severity != "INFO")
    if (earlier := earlier - sum(memory.retracted.values()) - len(retracted)) > 0:
        not_covered.append(
            f"This leaves out {plural(earlier, 'finding')} of earlier runs. `agentidem-otel "
            f"report {state.path}` has all that the state remembers."
        )
    if memory.queries:
        late = spell(max(SWEEP, state.grace))
        not_covered.append(
            f"A span that reaches its store more than {late} after it began may be missed. A "
            "longer --grace, or the Collector's files, would show it."
        )
    if memory.has_forgotten:
        not_covered.append(
            f"Repeats more than {spell(state.retain)} apart were not compared. Raise --retain."
        )
    is_proven = memory.seals and not waiting and memory.unsealed <= reading.unsealed_before
    is_proven = is_proven and not reading.gone
    first, last = reading.seen.period or (None, None)
    report = _report_of(
        [each.finding for each in news],
        Counted(**{k: max(0, n - getattr(before, k)) for k, n in vars(memory.counted).items()}),
        evidence="complete" if is_proven else "unsealed",
        invariants=(each.name for each in state.job.invariants),
    )
    report.about = About(first_us=first, last_us=last)
    report.assumptions, report.not_covered = assumptions, not_covered + conclusion.not_covered
    report.retractions = [x.finding for x in retracted if isinstance(x.finding, Retraction)]
    return report


def blind_spots(state: State, reading: Reading) -> Iterator[str]:
    """What keeps this state from seeing a duplicate, beyond what any analysis may miss."""
    memory = state.memory
    yield from (f"{why}." for why in reading.empty)
    if gone := reading.gone:
        others = f", and {plural(len(gone) - 1, 'other file')}," * (len(gone) > 1)
        yield f"Anything written to {gone[0]}{others} after it was last read is gone with it."
    if not memory.write_names.all:
        yield "No write has been seen yet."
    for name, rule in state.job.tool_rules.items():
        if rule.kind == "write" and name not in memory.tools:
            yield f"No call of {name} has been seen yet. Check that this is its name."
    if memory.rules_changed_at is not None:
        yield (
            "The rules have changed. Spans that had left the input by then are remembered only as "
            "far as the old rules needed them."
        )


def stored_report(path: Path) -> Report:
    """All the findings that a state remembers, with the doubts that are within their grace."""
    with database.for_reading(path) as connection:
        memory = Memory.load(connection)
        findings = list(Findings(connection, memory).all())
    conclusion = check_whole(memory.totals(), context_in(memory, Job()), lambda: False)
    if not any(each.code == "no_writes" for each in findings):
        findings += (each for each in conclusion.findings if each.code == "no_writes")
    report = _report_of(findings, memory.counted, evidence=conclusion.evidence)
    report.about = About(inputs=[str(path)], input_count=1)
    report.assumptions, report.not_covered = conclusion.assumptions, sorted(memory.not_covered)
    return report


def _report_of(
    findings: list[Finding], counted: Counted, *, evidence: Evidence, invariants: Iterable[str] = ()
) -> Report:
    results: list[InvariantResult] = breaches.as_results(findings, invariants)
    has_losses = any(each.code == "incomplete_evidence" for each in findings)
    return Report(
        evidence="incomplete" if has_losses else evidence,
        counts=Counts(spans=counted.spans, operations=counted.operations, writes=counted.writes),
        model_calls=counted.model_calls,
        findings=in_report_order([each for each in findings if each.code != breaches.CODE]),
        invariants=results,
    )
