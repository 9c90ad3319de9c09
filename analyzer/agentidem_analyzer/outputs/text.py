"""Wording that every rendering shares, and users' text made harmless."""

import json
import os
import re
import sys
import unicodedata
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

from agentidem_otel.contract.masking import mask_text
from agentidem_otel.faults.scenarios import SCENARIOS

from ..checks.anomalies.causes import KEY_EXPIRED
from ..checks.findings import plural
from ..dialects.client_spans import LAYER as CLIENT_LAYER
from ..dialects.requests import LAYER as REQUEST_LAYER
from ..model.report import (
    About,
    Case,
    CaseResult,
    Coverage,
    Fault,
    Finding,
    Group,
    OperationRecord,
    Report,
    SuiteReport,
    Write,
)

_MAX_INPUTS_SHOWN = 5
_LEAST_GIST = 70
_SPANS_ARE_MISSING = " Some spans are missing."
_BEYOND_PLAIN = re.compile(r"[^ -~]")
_INVISIBLE = ("Cc", "Cf", "Cs", "Cn", "Zl", "Zp")


def visible(text: str) -> str:
    """Control characters, terminal escapes and direction overrides, spelled out."""

    def spell(found: re.Match[str]) -> str:
        hidden = unicodedata.category(found[0]) in _INVISIBLE
        return found[0].encode("unicode_escape").decode() if hidden else found[0]

    return _BEYOND_PLAIN.sub(spell, text)


def say(line: str) -> None:
    """On stderr, with no secret and no control character."""
    print(visible(mask_text(line)), file=sys.stderr)


def clock(microseconds: int) -> str:
    try:
        moment = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=microseconds)
    except OverflowError:
        return str(microseconds)
    return f"{moment:%Y-%m-%d %H:%M:%S}.{moment.microsecond // 1000:03} UTC"


def target_of(case: Fault) -> str:
    """The operation that a fault strikes; nothing, if it applies to the whole run."""
    if case.operation_name is None:
        return "" if case.operation_index is None else f"operation {case.operation_index}"
    if (case.occurrence or 1) > 1:
        return f"{case.operation_name} (call {case.occurrence})"
    return case.operation_name


def _title_of_fault(fault: Fault) -> str:
    """A scenario that has two phases gives two cases at one place, which must not read alike."""
    title = " at ".join(filter(None, (fault.scenario, target_of(fault))))
    scenario = SCENARIOS.get(fault.scenario)
    if scenario and scenario.repeats_a_call:
        return f"{title} ({str(fault.phase).replace('_', ' ')})"
    if scenario and scenario.other_phase and fault.phase == scenario.other_phase.phase:
        return f"{title} ({str(fault.phase).removesuffix('_operation')} it)"
    return title


def title_of(case: Case) -> str:
    title = " + ".join(map(_title_of_fault, case.faults or [case]))
    return f"{title}, as {case.error}" if case.error else title


def details_of(attempt: OperationRecord) -> str:
    if attempt.count is not None:
        return f"found {attempt.count}, {'with' if attempt.settled else 'without'} settled=True"
    arguments = None
    if attempt.arguments and attempt.identity is None:  # else the identity says which write it is
        arguments = json.dumps(attempt.arguments, ensure_ascii=False)[:200]
    parts = {
        "with": arguments,
        "key": attempt.idempotency_key,
        "returned" if attempt.effect == "none" else "made": attempt.effect_id,
        "delivery id": attempt.delivery_id,
        "injected": attempt.fault,
        "error": None if attempt.fault else attempt.error,
    }
    return ", ".join(f"{name} {value}" for name, value in parts.items() if value)


def deliveries_of(records: list[OperationRecord]) -> list[int | None]:
    """For each attempt, the number of its delivery, from 1. A probe or an approval has none."""
    numbers: dict[str, int] = {}
    return [
        numbers.setdefault(x.invocation_id or x.trace_id, len(numbers) + 1)
        if x.is_an_attempt
        else None
        for x in records
    ]


def place_of(case: Case) -> str:
    """A case's title without its first scenario."""
    return (
        title_of(case).removeprefix(case.scenario).removeprefix(" at ").strip(", ") or "whole run"
    )


def period(first_us: int | None, last_us: int | None) -> str:
    if first_us is None or last_us is None:
        return ""
    began, ended = clock(first_us), clock(last_us)
    return began if began == ended else f"{began.removesuffix(' UTC')} to {ended}"


def cause_of(about: Finding | Group) -> str | None:
    """Its first. `key_ignored` also stands for a key that was honoured for as long as it lasted."""
    cause = about.cause if isinstance(about, Finding) else next(iter(about.causes), None)
    if KEY_EXPIRED.fix not in (about.fix or ""):
        return cause
    return f"{cause} (the key {'had' if about.severity == 'ERROR' else 'may have'} expired)"


def causes_of(group: Group) -> str:
    if len(group.causes) < 2:
        return cause_of(group) or ""
    return ", ".join(f"{cause} ({count:,})" for cause, count in group.causes.items())


def traces_of(finding: Finding) -> dict[str, str | None]:
    """Each trace's id, and its link if there is one."""
    ids = finding.all_trace_ids
    if len(finding.links) == len(ids):
        return dict(zip(ids, finding.links, strict=True))
    return {each: finding.link if finding.link and each in finding.link else None for each in ids}


def inputs_of(about: About) -> str:
    names = about.inputs[:_MAX_INPUTS_SHOWN]
    more = about.input_count - len(names)
    return ", ".join(names) + (f" and {plural(more, 'more file')}" if more > 0 else "")


def about_of(about: About) -> str:
    when = f", from {times}" if (times := period(about.first_us, about.last_us)) else ""
    options = f", with {' '.join(about.options)}" if about.options else ""
    return f"Read {inputs_of(about) or 'spans in memory'}{when}{options}."


def count_of(report: Report | SuiteReport) -> str:
    """How many bugs there are, as a sentence without its full stop."""
    groups = Counter(group.severity for group in report.groups)
    outcomes = Counter(outcome for outcome, _ in {(x.outcome, x.name) for x in report.invariants})
    counts = {
        "bug": groups["ERROR"],
        "broken invariant": outcomes["failed"],
        "open question": groups["WARNING"] + outcomes["inconclusive"],
    }
    parts = [plural(count, noun) for noun, count in counts.items() if count]
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    return listed and f"Found {listed}"


def source_of(about: Finding | Group) -> str | None:
    source = about.source
    if source is None:
        return None
    file = source.file.removeprefix(f"{Path.cwd()}{os.sep}")
    return f"{file}:{source.line}" if source.line else file


def attributes_of(finding: Finding) -> dict[str, str]:
    labels = {"service.name": "also in"} if "service.name" not in finding.attributes else {}
    return {labels.get(name, name): ", ".join(x) for name, x in finding.all_attributes.items()}


def whereabouts_of(finding: Finding) -> str:
    """What tells it from an export's other findings that have the same message."""
    ids = list(dict.fromkeys(x.delivery_id for x in finding.operations if x.delivery_id))
    delivery = f"delivery {ids[0]}{' and others' * (len(ids) > 1)}" if ids else None
    _, ended = finding.attempted_us
    return " · ".join(filter(None, (finding.service, delivery, clock(ended) if ended else None)))


def held_in(finding: Finding) -> dict[str, str]:
    """The rows or lines of a finding about a store, a line for each."""
    if (held := finding.held) is None:
        return {}
    both = {"baseline": held.baseline, "this run": held.here}
    return {name: "\n".join(map(visible, rows)) or "nothing" for name, rows in both.items()}


def facts_of(finding: Finding) -> dict[str, str]:
    """The labelled lines that follow a finding's attempts."""
    facts = {
        **held_in(finding),
        "cause": cause_of(finding),
        "fix": finding.fix,
        "at": source_of(finding),
        **attributes_of(finding),
        "trace": finding.link,
    }
    return {name: value for name, value in facts.items() if value}


def lines_of(finding: Finding) -> list[str]:
    """For a log."""
    _, ended = finding.attempted_us
    facts = {"when": clock(ended) if ended else "", **facts_of(finding)}
    facts["trace"] = finding.link or " ".join(finding.all_trace_ids[:2])
    first = f"{finding.severity} {finding.code}: {finding.message}"
    return [first, *(f"  {name}: {value}" for name, value in facts.items() if value)]


def coverage_of(report: SuiteReport, *, verbose: bool = False) -> str:
    coverage = report.coverage
    scenarios = {fault.scenario for result in report.results for fault in result.case.faults}
    places = coverage.operations
    at = f" at {', '.join(places) if verbose else plural(len(places), 'operation')}" * bool(places)
    depth = "one fault" if coverage.depth == 1 else f"up to {coverage.depth} faults"
    extras = {
        "that would test nothing new": coverage.equivalent,
        "much like one that ran": coverage.alike,
        "whose bug a simpler case shows": coverage.reduced,
        "over --max-runs": coverage.left_out,
    }
    rest = ", ".join(f"{plural(count, 'case')} {why}" for why, count in extras.items() if count)
    return (
        f"Covered {plural(len(scenarios), 'scenario')}{at}, with {depth} at a time."
        + f" Left out: {rest}." * bool(rest)
        + _model_calls(coverage)
    )


def _model_calls(coverage: Coverage) -> str:
    if not coverage.model_calls:
        return ""
    replayed = coverage.model_calls_replayed
    more = f", and {replayed:,} more replayed" if replayed else ""
    return f" {plural(coverage.model_calls, 'model call')}{more}."


def guarantee_of(write: Write) -> str:
    return "no guarantee" if write.guarantee == "none" else write.guarantee.replace("_", " ")


def destination_of(write: Write) -> str:
    return write.destination or "not seen"


def fix_of(write: Write) -> str:
    return write.fix or ("none needed" if write.guarantee == "exactly_once" else "none known")


def gist_of(advice: str) -> tuple[str, str]:
    """Its first sentence or two, and the rest."""
    end = advice.find(". ", _LEAST_GIST)
    return (advice, "") if end < 0 else (advice[: end + 1], advice[end + 2 :])


def ending_of(run: CaseResult) -> str:
    return f"The agent {run.execution}." + _SPANS_ARE_MISSING * (run.evidence == "incomplete")


def plan_of(report: SuiteReport) -> list[str]:
    """The lines that a dry run prints."""
    coverage = report.coverage
    cases, calls = len(coverage.planned_cases), coverage.model_calls
    summary = (
        f"{plural(cases, 'case')}. The report may count fewer or more: a case is skipped if it "
        "proves the same as another, and one is added for each other error that could matter."
    )
    if coverage.alike:
        summary += f" {coverage.alike:,} more are like these, and run only with --exhaustive."
    if calls:
        summary += (
            f" The baseline made {plural(calls, 'model call')}, so one run of each would make "
            f"about {cases * calls:,}. --replay-model saves those that are identical."
        )
    if not report.baseline.safe:
        summary += f" The baseline is {report.baseline.safety}."
    return [*coverage.planned_cases, summary]


def summary_of(report: Report | SuiteReport) -> str:
    """The sentence that follows the verdict."""
    if not report.accepted:
        return _tally(report)
    new = "Nothing is new" if report.new_safety == "safe" else f"What is new is {report.new_safety}"
    return f"{_tally(report)} {report.accepted:,} accepted. {new}."


def _if_partial(coverage: Coverage) -> str:
    why = {
        "interrupted": "it was interrupted",
        "fail_fast": "--fail-fast met a bug",
        "max_time": "--max-time ran out",
    }
    stopped = f" Stopped early, as {why[coverage.stopped]}." if coverage.stopped else ""
    return " Only chosen cases ran." * coverage.chosen + stopped


def _extent_of(report: Report) -> str:
    """A request that is not known to write is in neither count, but may be doubted."""
    counts, spans = report.counts, plural(report.counts.spans, "span")
    doubted = (x for each in report.findings if each.severity == "WARNING" for x in each.operations)
    if any(each.layer in (REQUEST_LAYER, CLIENT_LAYER) for each in doubted):
        return spans
    return f"{plural(counts.writes, 'write')}, {plural(counts.operations, 'operation')} and {spans}"


def _tally(report: Report | SuiteReport) -> str:
    if isinstance(report, SuiteReport):
        verdicts = Counter(result.safety for result in report.results)
        parts = [f"{verdicts[v]:,} {v}" for v in ("unsafe", "inconclusive", "safe") if verdicts[v]]
        baseline = "" if report.baseline.safe else f" The baseline is {report.baseline.safety}."
        lost = dict.fromkeys(
            x.operation or "A write" for x in report.findings if x.code == "lost_write"
        )
        loss = f" {', '.join(list(lost)[:_MAX_INPUTS_SHOWN])} can be lost." if lost else ""
        cases = f"{plural(len(report.results), 'case')}: {', '.join(parts) or 'none'}"
        return f"{cases}.{baseline}{loss}{_if_partial(report.coverage)}"
    codes = Counter((finding.severity, finding.code) for finding in report.findings)

    def listed(*severities: str) -> str:
        pairs = ((n, code) for x in severities for (its, code), n in codes.items() if its == x)
        return ", ".join(f"{number:,} {code}" for number, code in pairs)

    found = listed("ERROR", "WARNING") or ("No errors or warnings" if codes else "No findings")
    remarks = listed("INFO")
    return (
        f"{found} in {_extent_of(report)}."
        + _SPANS_ARE_MISSING * (report.evidence == "incomplete")
        + f" For information: {remarks}." * bool(remarks)
        + f" {plural(report.model_calls, 'model call')}." * bool(report.model_calls)
    )
