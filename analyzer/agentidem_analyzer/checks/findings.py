"""Making findings: their severities, their usual fixes and their order."""

import json
import shlex
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from agentidem_otel import attributes as attr
from agentidem_otel.channels.rules import KEY_FIELD
from agentidem_otel.contract.canonical import NoCanonicalForm, plain, without_surrogates
from agentidem_otel.contract.capture import mask

from ..dialects.client_spans import LAYER as CLIENT_LAYER
from ..dialects.requests import LAYER as REQUEST_LAYER
from ..model.records import APPROVAL, PROBE, Record, given_delivery_id
from ..model.report import MAX_ATTEMPTS_LISTED, Effects, Finding, OperationRecord, Severity, Source
from .advice import for_its_service, with_a_key
from .effects import Bounds, Effect, Role, attempts_among, is_live, roles_of

_MAX_TRACES_LISTED = 1000
_MAX_VALUES_LISTED = 1000


class _Code(NamedTuple):
    severity: Severity
    # None where the fix depends on the cause, or where there is nothing to fix.
    fix: str | None


# Every finding's code, in the order in which reports list them.
_CODES = {
    "duplicate_write": _Code("ERROR", None),
    "denied_write_executed": _Code(
        "ERROR",
        "Check the decision inside the step that makes the write, on every path that reaches it.",
    ),
    "key_reused": _Code(
        "ERROR",
        "Make the idempotency key of the operation's name and the write's identity, so that "
        "different writes never share one.",
    ),
    "possible_duplicate_write": _Code("WARNING", None),
    "unknown_outcome": _Code(
        "WARNING",
        "Before anyone repeats this write, look at the real resource and call "
        "record_probe(..., settled=True). "
        + with_a_key("Or retry it under the same idempotency key.", otherwise=""),
    ),
    "uncertain_order": _Code(
        "WARNING",
        "Record the probe or the approval in the process that makes the write, or in the same "
        "invocation, so that their order does not rest on two clocks.",
    ),
    "identity_missing": _Code(
        "WARNING",
        "Say what makes two calls one effect: @write(identity=lambda payment_id: payment_id).",
    ),
    "incomplete_evidence": _Code(
        "WARNING",
        "Export these spans unsampled, and flush them before the process ends. "
        "configure(file=...) does both.",
    ),
    "unrecorded_effect": _Code(
        "WARNING",
        "Look for what else makes this effect: a retry inside the write's body, code that is not "
        "instrumented, or a run from before these spans.",
    ),
    "unwitnessed_effect": _Code("WARNING", None),
    "missing_effect": _Code(
        "WARNING",
        "Check that the write's success is real, and that the probe looks in the right place. If "
        "the service deduplicated it, declare its "
        + with_a_key("idempotency_key or effect_id.", otherwise="effect_id."),
    ),
    "unsettled_work": _Code(
        "WARNING",
        "Wait for the work before the invocation closes: name it with inv.own(...), and give it "
        "time with settle_timeout=.",
    ),
    "no_writes": _Code(
        "WARNING",
        "Put @write on the functions that make effects, and check that their spans reach "
        "this input.",
    ),
    "unmatched_rule": _Code(
        "WARNING", "Correct the name. `agentidem-otel init INPUT` lists them all."
    ),
    "lost_write": _Code(
        "INFO",
        "Work that is claimed before its write is lost when the write then fails. "
        + with_a_key(
            "Send an idempotency key, and let the redelivery make the write again.",
            otherwise="Release the claim only after a definite refusal, and have a person look at "
            "each claim that stays unfinished.",
        ),
    ),
    "deduplicated_write": _Code("INFO", None),
}
_RANK = {code: rank for rank, code in enumerate(_CODES)}

# A report can be large, so its findings share what recurs.
_shared: Callable[[Any], Any] = lru_cache(1024)(lambda text: text)
_effects, _source = lru_cache(256)(Effects), lru_cache(256)(Source)

DEFAULT_IDENTITY_NOTE = (
    "This rests on the default identity, which is all of the arguments; "
    "set one with @write(identity=lambda payment_id: payment_id)."
)


def finding(
    code: str,
    message: str,
    records: Sequence[Record] = (),
    *,
    bounds: Bounds | None = None,
    effects: list[Effect] | None = None,
    about_identity: bool = True,
    fix: str | None = None,
    fix_for: Sequence[Record] = (),
    **fields: Any,
) -> Finding:
    """Make a finding, whole: nothing edits it afterwards.

    Args:
        records: What it is about, in order. The first write among them names the operation.
        effects: Those that the records made, where they are of one logical write.
        about_identity: False if the records do not share an identity.
        fix: In place of the code's usual fix.
        fix_for: Attempts that show which service the fix is for, where `records` may not.
        fields: Any other fields of the `Finding`.
    """
    usual = _CODES[code]
    fix_for = fix_for or _repeats(records, effects)
    attempts = without_probes(records)
    given: dict[str, Any] = {
        "severity": usual.severity,
        "fix": (text := fix or usual.fix) and for_its_service(text, fix_for),
        "attempts": attempts_among(attempts),
        "links": [],  # or pydantic would deep-copy the default
    }
    if records:
        first = next((each for each in records if each.kind == attr.WRITE), records[0])
        roles = roles_of(effects) if effects else {}
        if bounds and code != "duplicate_write":  # it has reasons of its own to doubt the repeats
            roles = {span: "possible" if role == "again" else role for span, role in roles.items()}
        trace_ids, own = {each.trace_id: None for each in records}, attempts or records
        given |= {
            "operation": _shared(first.name),
            "operations": [report_record(x, roles.get(x.span_id)) for x in _listed(records, roles)],
            "trace_ids": [*map(_shared, islice(trace_ids, _MAX_TRACES_LISTED))],
            "service": _shared(first.service) or None,
            "version": next((_shared(x.version) for x in reversed(own) if x.version), None),
            **_whom(own, first),
            "source": _source(file=first.file, line=first.line) if first.file else None,
            "run_id": first.run_id or None,
            "environment": _shared(first.environment) or None,
        }
        if about_identity:
            given |= {
                "identity": _shared(first.identity),
                "identity_hash": first.identity_hash or None,
            }
        if about_identity and has_default_identity(first):
            given["default_identity"] = True
            message = f"{message} {_how_to_set_an_identity(first)}"
    if bounds:
        given["effects"] = _effects(least=bounds.least, most=bounds.most)
    return Finding(code=code, message=message, **(given | fields))


def without_probes(records: Sequence[Record]) -> list[Record]:
    """And without approvals. Another service may record either, long before or after."""
    return [each for each in records if each.kind not in (PROBE, APPROVAL)]


def sharing_the_work(found: Finding) -> list[str]:
    """The writes of a repeat in which one did another's work, as a fallback does. Else none."""
    if found.held or not found.code.endswith("duplicate_write"):
        return []
    names = {x.name: None for x in found.operations if x.kind == attr.WRITE and not x.wraps_writes}
    return list(names) if len(names) > 1 and found.operation in (None, *names) else []


def longest_list() -> int:
    """In any finding. The compiled module keeps the attempts that `finding` could show."""
    return max(MAX_ATTEMPTS_LISTED, _MAX_TRACES_LISTED, _MAX_VALUES_LISTED)


def _repeats(records: Sequence[Record], effects: list[Effect] | None) -> Sequence[Record]:
    """Of a write that sends several requests, the effects have those of the one that repeats."""
    return effects[-1].attempts if effects else records


def _how_to_set_an_identity(write: Record) -> str:
    rule = rule_for(write.name)
    if write.layer == CLIENT_LAYER:
        return (
            "These spans have no body, so only their addresses were compared. If a part of the "
            "path is the identity, name it in the rule, as in {payment_id}."
        )
    if write.layer == REQUEST_LAYER:
        note = "The requests were compared by their whole content; to go by some fields, add"
        if write.arguments:
            return f"{note} --write {rule}."
        if not write.key:
            return (
                f"{note} --write {rule}. These spans hold no body, so give that rule to "
                "the app too, in agentidem.toml or instrument_clients(write=...), and export again."
            )
        return (
            "The requests were compared by their whole content. If each write has its own key, "
            f"the same on every attempt, add --write {rule_for(write.name, KEY_FIELD)}."
        )
    if write.layer:
        return (
            "This rests on the default identity, which is all of the arguments; "
            f"set one with --write {rule}, or with identity in agentidem.toml."
        )
    return DEFAULT_IDENTITY_NOTE


def _whom(records: Sequence[Record], first: Record) -> dict[str, Any]:
    """`attributes` and `other_values`. An attempt that failed affected nobody."""
    live = [each for each in records if is_live(each)] or records
    values: dict[str, dict[str, None]] = {}
    for record in live:
        for name, value in (record.context or {}).items():
            values.setdefault(name, {})[value] = None
    others = {name: list(each)[1:_MAX_VALUES_LISTED] for name, each in values.items()}
    others["service.name"] = sorted({x.service for x in live} - {first.service, ""})
    return {
        "attributes": {name: next(iter(each)) for name, each in values.items()},
        "other_values": {name: more for name, more in others.items() if more},
    }


def _listed(records: Sequence[Record], roles: dict[str, Role]) -> Sequence[Record]:
    """Of too many, those that tell the story: the two ends, and each that made a difference."""
    if len(records) <= MAX_ATTEMPTS_LISTED:
        return records

    def rank(place: int) -> tuple[int, int]:
        each = records[place]
        role = roles.get(each.span_id)
        if place in (0, len(records) - 1) or role == "first" or each.status == attr.DENIED:
            return 0, place
        is_telling = role == "again" or each.kind != attr.WRITE
        return 1 if is_telling else 2 if role == "possible" else 3 if is_live(each) else 4, place

    kept = sorted(range(len(records)), key=rank)[:MAX_ATTEMPTS_LISTED]
    return [records[place] for place in sorted(kept)]


def rule_for(name: str, field: str = "FIELD") -> str:
    """What `--write` takes to give this tool or request an identity, as a shell needs it."""
    return shlex.quote(f"{name}:{field}")


def has_default_identity(record: Record) -> bool:
    return record.identity is None and bool(record.identity_hash)


def report_record(record: Record, effect: Role | None = None) -> OperationRecord:
    """A record as reports show it."""
    made = OperationRecord(
        trace_id=_shared(record.trace_id),
        span_id=record.span_id,
        kind=_shared(record.kind),
        name=_shared(record.name),
        status=_shared(record.status),
        observation=_shared(record.observation),
        start_us=record.start,
        end_us=record.end,
        identity=_shared(record.identity),
        index=record.index,
        invocation_id=_shared(record.invocation_id) or None,
        idempotency_key=_shared(record.key),
        effect_id=_shared(record.effect_id),
        fault=record.fault,
        error=_shared(record.error),
        arguments=_shown(record.arguments),
        result=_shown(record.result),
        layer=record.layer or None,
        wraps_writes=record.wraps_writes,
        effect=effect,
        delivery_id=_shared(given_delivery_id(record)) or None,
        count=record.count if record.kind == PROBE else None,
        settled=record.settled if record.kind == PROBE else None,
    )
    if record.request is not None:
        made.request, made.request_kind = record.request.name, record.request.kind
        made.http_status = record.request.http_status
    return made


def _shown(text: str | None) -> Any:
    """Captured JSON as data, with secrets masked. Text that is not JSON stays text."""
    if text is None:
        return None
    try:
        return without_surrogates(mask(plain(json.loads(text))))
    except ValueError:
        return text
    except (RecursionError, NoCanonicalForm):
        return attr.TOO_LARGE


def label(record: Record) -> str:
    """How messages name a logical write."""
    identity = record.identity
    if identity is None:
        return record.name
    return f"{record.name}({identity if len(identity) <= 120 else identity[:119] + '…'})"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_report_order(findings: list[Finding]) -> list[Finding]:
    """Worst first, and the same however the input was ordered or divided."""

    def key(each: Finding) -> tuple[Any, ...]:
        first = each.operations[0] if each.operations else None
        place = (first.start_us, first.trace_id, first.span_id) if first else (0, "", "")
        return (each.severity == "INFO", _RANK[each.code], *place, each.message)

    return sorted(findings, key=key)
