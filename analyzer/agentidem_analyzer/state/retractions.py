"""What is said when later spans overturn an alert, and which findings leave it standing."""

from collections.abc import Iterable, Iterator

from agentidem_otel import attributes as attr

from ..checks.findings import plural
from ..model.masking import without_secrets
from ..model.records import APPROVAL, PROBE, Record
from ..model.report import Finding, OperationRecord, Retraction
from . import breaches

_MAX_SPANS_NAMED = 3
_MAX_ALERTS_NAMED = 100
_NO_REPEAT = "With the spans that came later, these attempts no longer count as a repeat"
_REASONS = {
    "duplicate_write": _NO_REPEAT,
    "possible_duplicate_write": _NO_REPEAT,
    "unknown_outcome": "Later spans show how the write ended",
    "denied_write_executed": "Later spans show that no denied write took effect",
    "incomplete_evidence": "What was missing has arrived",
    breaches.CODE: "With the spans that came later, the invariant holds",
}


def reason_for(finding: Finding, records: Iterable[Record]) -> str:
    """`records` are those of its group, in order, now that it is no longer found there."""
    reason = _REASONS.get(finding.code, "With the spans that came later, it no longer holds")
    news = list(dict.fromkeys(_news_in(records, finding)))[-_MAX_SPANS_NAMED:]
    return f"{reason}: {'; '.join(news)}." if news else f"{reason}."


def _news_in(records: Iterable[Record], finding: Finding) -> Iterator[str]:
    if not finding.operations or finding.unlisted_attempts:
        return
    known = {(each.span_id, each.status) for each in finding.operations}
    for each in records:
        if each.name != finding.operation or (each.span_id, each.status) in known:
            continue
        if each.kind == PROBE:
            yield f"a probe found {plural(each.count, 'effect')}"
        elif each.kind == APPROVAL:
            yield f"it was {each.status.lower()}"
        elif each.kind == attr.WRITE:
            ending = "was replayed" if each.replayed else f"ended as {each.status}"
            yield f"attempt {each.span_id} {ending}"


def retraction_of(finding: Finding, reason: str, alerts: list[str]) -> Retraction:
    """`finding` is as it was last told."""
    shown = without_secrets(finding)
    kept = {"operation", "identity", "identity_hash", "service", "environment"}
    kept |= {"invocation_id", "ledger_id"}
    return Retraction(
        code="retraction",
        severity="INFO",
        message=f"{reason} It was: {shown.message}",
        trace_id=repeat.trace_id if (repeat := repeat_in(finding)) else finding.trace_id,
        trace_ids=shown.all_trace_ids,
        reason=reason,
        retracted_code=shown.code,
        retracted_fingerprint=shown.fingerprint,
        retracted_alerts=alerts[-_MAX_ALERTS_NAMED:],
        **shown.model_dump(include=kept),
    )


def repeat_in(finding: Finding) -> OperationRecord | None:
    """The attempt in whose trace an alert is shown, and so is its retraction."""
    repeats = [each for each in finding.operations if each.effect in ("again", "possible")]
    return next(reversed(repeats or finding.operations), None)


def is_about_the_same(one: Finding, other: Finding) -> bool:
    """For two findings of one group."""
    names = ("operation", "identity_hash", "invocation_id", "ledger_id")
    return all(getattr(one, name) == getattr(other, name) for name in names)


def shares_a_call(one: Finding, other: Finding) -> bool:
    """A call's finding moves to another identity when the write inside its tool span arrives."""
    return any(
        x.span_id == y.span_id
        or (x.layer != y.layer and x.start_us <= y.end_us and y.start_us <= x.end_us)
        for x in one.operations
        for y in other.operations
        if x.trace_id == y.trace_id
    )
