"""Making findings: their severities, their usual fixes and their order."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel

from agentidem_otel import attributes as attr
from agentidem_otel.internal.canonical import NoCanonicalForm, plain, without_surrogates
from agentidem_otel.internal.capture import mask

from ..model import PROBE, Record
from ..report import Effects, Finding, OperationRecord, Severity, Source

M = TypeVar("M", bound=BaseModel)

MAX_ATTEMPTS_LISTED = 20

_CODES: dict[str, tuple[Severity, str | None]] = {
    "duplicate_write": ("ERROR", None),
    "denied_write_executed": (
        "ERROR",
        "Check the decision inside the step that makes the write, on every path that reaches it.",
    ),
    "key_reused": (
        "ERROR",
        "Derive the idempotency key from the write's identity, so that different writes never "
        "share one.",
    ),
    "possible_duplicate_write": ("WARNING", None),
    "unknown_outcome": (
        "WARNING",
        "Look at the real resource and call record_probe(...) before anyone repeats this write, "
        "or retry it under the same idempotency key.",
    ),
    "identity_missing": (
        "WARNING",
        "Say what makes two calls one effect: @write(identity=lambda payment_id: payment_id).",
    ),
    "incomplete_evidence": (
        "WARNING",
        "Export these spans unsampled, and flush them before the process ends. "
        "configure(file=...) does both.",
    ),
    "unrecorded_effect": (
        "WARNING",
        "Look for what else makes this effect: a retry inside the write's body, code that is not "
        "instrumented, or a run from before these spans.",
    ),
    "missing_effect": (
        "WARNING",
        "Check that the write's success is real, and that the probe looks in the right place. If "
        "the service deduplicated it, declare its idempotency_key or effect_id.",
    ),
    "unsettled_work": (
        "WARNING",
        "Wait for the work before the invocation closes: name it with inv.own(...), and give it "
        "time with settle_timeout=.",
    ),
    "no_writes": (
        "WARNING",
        "Mark the functions that make effects with @write, and check that their spans reach "
        "this input.",
    ),
    "unmatched_rule": ("WARNING", "Correct the name. `agentidem-otel init INPUT` lists them all."),
    "deduplicated_write": ("INFO", None),
}
_RANK = {code: rank for rank, code in enumerate(_CODES)}

DEFAULT_IDENTITY_NOTE = (
    "This rests on the default identity, which is all of the arguments; "
    "set one with @write(identity=lambda payment_id: payment_id)."
)
_DEFAULT_RULE_NOTE = (
    "This rests on the default identity, which is all of the arguments; "
    "set one with --write {name}:FIELD, or with identity in agentidem.toml."
)


def finding(
    code: str,
    message: str,
    operations: Sequence[Record] = (),
    *,
    bounds: tuple[int, int] | None = None,
    about_identity: bool = True,
    **fields: Any,
) -> Finding:
    """A finding about `operations`, which are in order; the first says which write it is."""
    severity, fix = _CODES[code]
    given: dict[str, Any] = {"fix": fix, "attempts": len(operations)}
    if operations:
        first = next((each for each in operations if each.kind == attr.WRITE), operations[0])
        given |= {
            "operation": first.name,
            "operations": [report_record(each) for each in operations[:MAX_ATTEMPTS_LISTED]],
            "source": Source(file=first.file, line=first.line) if first.file else None,
            "run_id": first.run_id or None,
            "environment": first.environment or None,
        }
        if about_identity:
            given |= {"identity": first.identity, "identity_hash": first.identity_hash or None}
            if has_default_identity(first):
                given["default_identity"] = True
                note = (
                    _DEFAULT_RULE_NOTE.format(name=first.name)
                    if first.layer
                    else DEFAULT_IDENTITY_NOTE
                )
                message = f"{message} {note}"
    if bounds:
        given["effects"] = _compact(Effects(least=bounds[0], most=bounds[1]))
    return _compact(Finding(code=code, severity=severity, message=message, **(given | fields)))


def _compact(model: M) -> M:
    """Each model's own set of given fields would be most of a large report's memory."""
    object.__setattr__(model, "__pydantic_fields_set__", _all_fields(type(model)))
    return model


@cache
def _all_fields(model: type[BaseModel]) -> set[str]:
    return set(model.model_fields)


def has_default_identity(operation: Record) -> bool:
    return operation.identity is None and bool(operation.identity_hash)


def report_record(operation: Record) -> OperationRecord:
    made = OperationRecord(
        trace_id=operation.trace_id,
        span_id=operation.span_id,
        kind=operation.kind,
        name=operation.name,
        status=operation.status,
        observation=operation.observation,
        start_us=operation.start,
        end_us=operation.end,
        identity=operation.identity,
        index=operation.index,
        invocation_id=operation.invocation_id or None,
        idempotency_key=operation.key,
        effect_id=operation.effect_id,
        fault=operation.fault,
        error=operation.error,
        arguments=_shown(operation.arguments),
        result=_shown(operation.result),
        layer=operation.layer or None,
        wraps_writes=operation.wraps_writes,
        count=operation.count if operation.kind == PROBE else None,
        settled=operation.settled if operation.kind == PROBE else None,
    )
    return _compact(made)


def _shown(text: str | None) -> Any:
    """Captured JSON as data where a report can hold it so; else as the text that it is."""
    if text is None:
        return None
    try:
        return without_surrogates(mask(plain(json.loads(text))))
    except ValueError:
        return text
    except (RecursionError, NoCanonicalForm):
        return attr.TOO_LARGE


def label(operation: Record) -> str:
    """How messages name a logical write."""
    identity = operation.identity
    if identity is None:
        return operation.name
    return f"{operation.name}({identity if len(identity) <= 120 else identity[:119] + '…'})"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_report_order(findings: list[Finding]) -> list[Finding]:
    """Worst first, and the same however the input was ordered or divided."""

    def key(each: Finding) -> tuple[Any, ...]:
        first = each.operations[0] if each.operations else None
        place = (first.start_us, first.trace_id, first.span_id) if first else (0, "", "")
        return (each.severity == "INFO", _RANK[each.code], place, each.message)

    return sorted(findings, key=key)
