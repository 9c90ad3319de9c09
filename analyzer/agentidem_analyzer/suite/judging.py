"""The verdict on one run: the analyzer's, and what only the suite can know."""

import traceback
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from opentelemetry.sdk.trace import ReadableSpan

import agentidem_otel
from agentidem_otel._outcome import NEVER_RAN, chain
from agentidem_otel.faults.errors import imported_client_timeouts
from agentidem_otel.faults.plan import FaultPlan
from agentidem_otel.internal.errors import SimulatedCrash, describe

from ..checks.effects import count_effects, in_order, is_live
from ..checks.findings import finding, has_default_identity, plural, report_record
from ..checks.layers import without_outer_layers
from ..dialects import contract
from ..engine.executors.inline import run_inline
from ..engine.job import Job
from ..engine.mapping import map_spans
from ..invariants.history import History, Inconclusive
from ..model import Record, Span
from ..readers.framing.text import spans_in
from ..readers.sources.sdk import from_sdk
from ..report import CaseResult, Finding
from .deliveries import Deliveries
from .delivery import LINGER
from .doubts import doubts
from .recorder import as_json_lines
from .specs import case_of
from .trial import Pace, Subject, Trial, TrialResult

_OUR_FOLDERS = (str(Path(agentidem_otel.__file__).parent), str(Path(__file__).parents[1]))

_RACE_NOTES = {
    "finished": "The second delivery ran to its end while the first was held before its write.",
    "blocked": "The second delivery was blocked, as by a lock, so the first was released.",
}


def judge(
    subject: Subject,
    trial: Trial,
    plan: FaultPlan,
    deliveries: Deliveries,
    sdk_spans: list[ReadableSpan],
    *,
    hung: bool,
) -> TrialResult:
    spans = [from_sdk(span) for span in sdk_spans]
    rules = subject.invariants
    if hung:
        rules = tuple(r if r.monotonic else replace(r, check=_cut_short) for r in rules)
    job = Job(subject.settings, rules)
    report = run_inline(job, [map_spans(job, spans)])
    operations = _operations(spans)

    findings = report.findings
    if hung:
        findings = [each for each in findings if each.code != "no_writes"]
        findings.append(_hang(subject))
    elif not trial.faults and not any(map(is_live, operations)):
        findings.append(finding("no_writes", "The baseline made no write, so nothing was tested."))
    left = max(len(delivery.left_running()) for delivery in deliveries.made)
    permanent = trial.pace.left_running if trial.faults else left
    reported = hung or any(each.code == "unsettled_work" for each in findings)
    if not reported and any(delivery.unsettled(permanent) for delivery in deliveries.made):
        message = f"The agent returned with {plural(left, 'job')} still running, which may write."
        findings.append(finding("unsettled_work", message))
    errors = [
        d.error for d in deliveries.made if d.error and not isinstance(d.error, SimulatedCrash)
    ]
    race = deliveries.races[0] if deliveries.races else None
    notes = list(doubts(plan, deliveries, spans, operations))
    fired = not notes
    if race and race.outcome and fired:
        notes.append(_RACE_NOTES[race.outcome])
    if left and not trial.faults:
        notes.append(f"{plural(left, 'background job')} outlived the agent, and went unseen.")
    seconds = (max(s.end for s in spans) - min(s.start for s in spans)) / 1e6 if spans else 0
    result = CaseResult(
        case=case_of(trial, operations),
        fired=fired and bool(plan.faults),
        execution="failed" if errors or hung else "succeeded",
        evidence="incomplete" if hung else report.evidence,
        findings=findings,
        invariants=report.invariants,
        operations=[report_record(operation) for operation in operations],
        error=explain(errors[0]) if errors and not hung else None,
        notes=notes,
        second_delivery=race.outcome if race else None,
    )
    ignored = any(f.used_default_error for f in plan.faults) and _ignored(errors, operations)
    return TrialResult(
        result,
        spans=as_json_lines(sdk_spans),
        hung=hung,
        pace=Pace(max(0, seconds - LINGER * bool(left)), len(operations), left),
        errors_to_try=imported_client_timeouts() if ignored and not hung else [],
        default_effects=_default_effects(operations, subject),
    )


def judge_remains(trial: Trial, journal: bytes, reason: str) -> TrialResult:
    """A run whose process is gone. A duplicate in what it left is still a duplicate."""
    spans = list(spans_in(journal))
    findings = run_inline(Job(), [map_spans(Job(), spans)]).findings
    findings = [each for each in findings if each.code != "no_writes"]
    fix = "Find why the agent does this after the fault."
    findings.append(finding("incomplete_evidence", f"The run did not end: {reason}.", fix=fix))
    operations = _operations(spans)
    result = CaseResult(
        case=case_of(trial),
        fired=any(operation.fault for operation in operations),
        execution="failed",
        evidence="incomplete",
        findings=findings,
        invariants=[],
        operations=[report_record(operation) for operation in operations],
        error=reason,
    )
    return TrialResult(result, spans=journal)


def _operations(spans: list[Span]) -> list[Record]:
    rows = (contract.parse(span, []) for span in spans)
    return in_order(row for row in rows if isinstance(row, Record))


def _cut_short(_history: History) -> NoReturn:
    raise Inconclusive("the run was cut short")


def _hang(subject: Subject) -> Finding:
    return finding(
        "incomplete_evidence",
        f"The run did not finish within {subject.timeout:g} s, and was ended.",
        fix="Find what the agent waits for after this fault, or raise --timeout.",
    )


def explain(error: BaseException) -> str:
    """The error, and the innermost line outside this project that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if not f.filename.startswith((*_OUR_FOLDERS, "<"))]
    return describe(error) + (f" ({theirs[-1].filename}:{theirs[-1].lineno})" if theirs else "")


def _ignored(errors: list[BaseException], operations: list[Record]) -> bool:
    """The injected error escaped, or was swallowed with no retry by some catch-all."""
    if any(hasattr(link, NEVER_RAN) for error in errors for link in chain(error, None)):
        return True
    last = {(operation.invocation_id, operation.name): operation for operation in operations}
    return any(operation.fault and operation.error for operation in last.values())


def _default_effects(operations: list[Record], subject: Subject) -> dict[str, int]:
    by_name: defaultdict[str, list[Record]] = defaultdict(list)
    for operation in without_outer_layers(operations):
        if has_default_identity(operation):
            by_name[operation.name].append(operation)
    lifetime = subject.settings.key_lifetime
    return {name: len(count_effects(group, lifetime)) for name, group in by_name.items()}
