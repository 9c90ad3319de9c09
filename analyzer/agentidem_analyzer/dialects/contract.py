"""Spans that follow our own contract, from any language."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, ValidationError, convert, field

from agentidem_otel import attributes as attr
from agentidem_otel.internal.canonical import DIGEST_LENGTH, digest
from agentidem_otel.internal.errors import SimulatedCrash

from ..model import APPROVAL, PROBE, Problem, Record, Seal, Span

_LARGEST_COUNT = 2**53
_OBSERVATIONS = frozenset(attr.USUAL_OBSERVATION.values())

_Count = Annotated[int, Meta(ge=0, le=_LARGEST_COUNT)]


class _Usual(Struct, gc=False):
    """An operation's common attributes. Converting to this checks them all at once, in C."""

    kind: Literal["READ", "WRITE"] = field(name=attr.KIND)
    name: Annotated[str, Meta(min_length=1)] = field(name=attr.NAME)
    status: Literal["SUCCESS", "FAILED", "UNKNOWN"] = field(name=attr.STATUS)
    observation: Literal["RECEIVED", "FAILED", "LOST", ""] = field(
        default="", name=attr.OBSERVATION
    )
    index: _Count | None = field(default=None, name=attr.INDEX)
    invocation_id: str = field(default="", name=attr.INVOCATION_ID)
    identity: str | None = field(default=None, name=attr.IDENTITY)
    identity_hash: str = field(default="", name=attr.IDENTITY_HASH)
    ledger_id: str = field(default="", name=attr.LEDGER_ID)
    sequence: _Count | None = field(default=None, name=attr.LEDGER_SEQUENCE)
    file: str | None = field(default=None, name=attr.CODE_FILE)
    line: _Count | None = field(default=None, name=attr.CODE_LINE)
    run_id: str = field(default="", name=attr.RUN_ID)


# The attributes that most writes lack, so that one test can skip them all.
_RARE = frozenset(
    {
        attr.DELIVERY_ID,
        attr.KEY,
        attr.KEY_HASH,
        attr.EFFECT_ID,
        attr.EFFECT_ID_HASH,
        attr.REPLAYED,
        attr.IDEMPOTENT,
        attr.SCOPE,
        attr.PENDING,
        attr.STARTED,
        attr.FAULT_SCENARIO,
        attr.ERROR_TYPE,
        attr.ARGUMENTS,
        attr.RESULT,
        attr.HOOK,
    }
)


def parse(span: Span, problems: list[Problem]) -> Record | Seal | None:
    """The span's meaning, if it has one for us. What is wrong with it goes to `problems`."""
    attributes = span.attributes
    if attr.KIND in attributes:
        return _operation(span, problems)
    if attr.OPERATION_COUNT in attributes:
        return _seal(span, problems)
    if attr.PROBE_COUNT in attributes or attr.DECISION in attributes:
        return _probe_or_approval(span, problems)
    if attr.STATUS in attributes or attr.IDENTITY_HASH in attributes:
        _complain(problems, span, f"it has no {attr.KIND}")
    return None


def _operation(span: Span, problems: list[Problem]) -> Record | None:
    try:
        usual = convert(span.attributes, _Usual, strict=False)
    except ValidationError:
        usual = _tidied(span)
        if usual.kind not in (attr.READ, attr.WRITE):
            _complain(problems, span, f"its {attr.KIND} is {usual.kind!r}, not READ or WRITE")
            return None
    operation = _record(span, usual, problems)
    if not _RARE.isdisjoint(span.attributes):
        _add_rare(operation, span)
    return operation


def _tidied(span: Span) -> _Usual:
    """The same from any case and type, and with gaps."""
    get = span.attributes.get
    words: list[Any] = [
        text(get(name)).upper() for name in (attr.KIND, attr.STATUS, attr.OBSERVATION)
    ]
    kind, status, observation = words
    return _Usual(
        kind,
        text(get(attr.NAME)) or span.name,
        status if status in attr.USUAL_OBSERVATION else attr.UNKNOWN,
        observation if observation in _OBSERVATIONS else "",
        count(get(attr.INDEX)),
        text(get(attr.INVOCATION_ID)),
        _text_or_none(get(attr.IDENTITY)),
        text(get(attr.IDENTITY_HASH)),
        text(get(attr.LEDGER_ID)),
        count(get(attr.LEDGER_SEQUENCE)),
        _text_or_none(get(attr.CODE_FILE)),
        count(get(attr.CODE_LINE)),
        text(get(attr.RUN_ID)),
    )


def _probe_or_approval(span: Span, problems: list[Problem]) -> Record | None:
    get = span.attributes.get
    found, decision = count(get(attr.PROBE_COUNT)), text(get(attr.DECISION)).upper()
    if found is None and decision not in (attr.APPROVED, attr.DENIED):
        _complain(problems, span, "its count is not a number, or its decision is unknown")
        return None
    record = _record(span, _tidied(span), problems)
    record.kind = APPROVAL if found is None else PROBE
    record.delivery_id = text(get(attr.DELIVERY_ID))
    record.status, record.observation = decision if found is None else "", ""
    record.count, record.settled = found or 0, flag(get(attr.PROBE_SETTLED))
    return record


def _record(span: Span, usual: _Usual, problems: list[Problem]) -> Record:
    if not span.span_id:
        _complain(problems, span, "it has no span id, so a resend cannot be told from a repeat")
    identity, identity_hash = usual.identity, usual.identity_hash
    if not identity_hash:
        if identity is not None and not attr.is_scrubbed(identity):
            identity_hash = digest(identity)
    elif len(identity_hash) != DIGEST_LENGTH or not identity_hash.isalnum():
        cause = f"its identity hash is not {DIGEST_LENGTH} hex digits"
        _complain(problems, span, f"{cause}; a length limit or a scrubber has changed it")
        identity_hash = ""
    return Record(
        span.trace_id,
        span.span_id,
        span.start,
        span.end,
        usual.kind,
        usual.name,
        usual.status,
        usual.observation or attr.USUAL_OBSERVATION[usual.status],
        usual.index,
        usual.invocation_id,
        usual.run_id,
        span.environment,
        span.parent_id,
        identity,
        identity_hash.lower(),
        usual.ledger_id,
        usual.sequence,
        usual.file,
        usual.line,
    )


def _add_rare(operation: Record, span: Span) -> None:
    get = span.attributes.get
    operation.delivery_id = text(get(attr.DELIVERY_ID))
    operation.key, operation.key_hash = identifier(get(attr.KEY), get(attr.KEY_HASH))
    operation.effect_id, operation.effect_hash = identifier(
        get(attr.EFFECT_ID), get(attr.EFFECT_ID_HASH)
    )
    operation.replayed = flag(get(attr.REPLAYED))
    operation.idempotent = flag(get(attr.IDEMPOTENT))
    operation.per_invocation = get(attr.SCOPE) == attr.PER_INVOCATION
    operation.pending = flag(get(attr.PENDING))
    operation.fault = _text_or_none(get(attr.FAULT_SCENARIO))
    operation.error = _text_or_none(get(attr.ERROR_TYPE))
    operation.arguments = _text_or_none(get(attr.ARGUMENTS))
    operation.result = _text_or_none(get(attr.RESULT))
    if attr.HOOK in span.attributes:
        operation.layer = text(get(attr.HOOK))
        operation.wraps_writes = flag(get(attr.WRAPS_WRITES))
        operation.currency = text(get(attr.CURRENCY))
        loose_hash = identifier(None, get(attr.LOOSE_HASH))[1]
        if get(attr.MATCH) == "loose" and loose_hash:
            operation.identity_hash, operation.exact_hash = loose_hash, operation.identity_hash
        else:
            operation.loose_hash = loose_hash
    if attr.STATUS not in span.attributes and text(get(attr.STARTED)).lower() == "false":
        operation.status = operation.observation = attr.FAILED


def _seal(span: Span, problems: list[Problem]) -> Seal | None:
    get = span.attributes.get
    operation_count = count(get(attr.OPERATION_COUNT))
    if operation_count is None or not get(attr.INVOCATION_ID):
        _complain(problems, span, "its seal has no invocation id, or its count is not a number")
        return None
    crashed = get(attr.ERROR_TYPE) == SimulatedCrash.__name__
    return Seal(
        text(get(attr.INVOCATION_ID)),
        span.trace_id,
        span.span_id,
        span.name,
        span.start,
        span.end,
        text(get(attr.RUN_ID)),
        text(get(attr.DELIVERY_ID)),
        operation_count,
        count(get(attr.UNSETTLED_COUNT)) or 0,
        "crashed" if crashed else "failed" if span.failed else "succeeded",
    )


def _complain(problems: list[Problem], span: Span, cause: str) -> None:
    problems.append(Problem(f"span {span.span_id} ({span.name})", f"trace {span.trace_id}", cause))


def identifier(value: Any, value_hash: Any = None) -> tuple[str | None, str]:
    """A key or effect id as it is shown, and the digest that is compared."""
    shown = text(value) or None
    if isinstance(value_hash, str) and len(value_hash) == DIGEST_LENGTH and value_hash.isalnum():
        return shown, value_hash.lower()
    # With a digest that is damaged, the text beside it has been cut too.
    usable = shown is not None and not value_hash and not attr.is_scrubbed(shown)
    return shown, digest(shown) if shown and usable else ""


def text(value: Any) -> str:
    if type(value) is str:
        return value
    if value is None:
        return ""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def _text_or_none(value: Any) -> str | None:
    return None if value is None else text(value)


def count(value: Any) -> int | None:
    if value is None:
        return None
    try:
        number = int(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number <= _LARGEST_COUNT else None


def flag(value: Any) -> bool:
    return value is True or (isinstance(value, str) and value.lower() == "true")
