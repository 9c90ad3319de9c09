"""Spans that follow our own contract (docs/reference.md), from any language."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct, ValidationError, convert, field
from msgspec.structs import fields

from agentidem_otel import attributes as attr
from agentidem_otel.contract.canonical import DIGEST_LENGTH, digest
from agentidem_otel.contract.errors import SimulatedCrash
from agentidem_otel.contract.masking.stand_ins import masked_ids

from ..model.records import APPROVAL, PROBE, Execution, Problem, Record, RequestFacts, Seal, Span

_LARGEST_COUNT = 2**53
_LONGEST_SECONDS = 1e12
_KINDS = frozenset({attr.READ, attr.WRITE, attr.COMMIT, attr.REQUEST})
_OBSERVATIONS = frozenset(attr.USUAL_OBSERVATION.values())
# What gives a read more meaning than its place in an invocation.
BEYOND_A_PLAIN_READ = frozenset(
    {attr.RUN_ID, attr.PENDING, attr.HOOK, attr.IDENTITY_HASH, attr.UNHOOKED}
)

_Count = Annotated[int, Meta(ge=0, le=_LARGEST_COUNT)]
_Seconds = Annotated[float, Meta(ge=0, le=_LONGEST_SECONDS)]
# Zipkin turns every value into text, so a flag may be "true".
_Flag = bool | str


class _Attributes(Struct, gc=False):
    """The contract's attributes. One conversion picks them out and checks their types, in C.

    It is quickest with the fields in the order in which our spans have them.
    """

    file: str | None = field(default=None, name=attr.CODE_FILE)
    line: _Count | None = field(default=None, name=attr.CODE_LINE)
    kind: str | None = field(default=None, name=attr.KIND)
    name: str = field(default="", name=attr.NAME)
    ledger_id: str = field(default="", name=attr.LEDGER_ID)
    sequence: _Count | None = field(default=None, name=attr.LEDGER_SEQUENCE)
    invocation_id: str = field(default="", name=attr.INVOCATION_ID)
    delivery_id: str = field(default="", name=attr.DELIVERY_ID)
    index: _Count | None = field(default=None, name=attr.INDEX)
    identity: str | None = field(default=None, name=attr.IDENTITY)
    identity_hash: str = field(default="", name=attr.IDENTITY_HASH)
    key: str = field(default="", name=attr.KEY)
    key_hash: str = field(default="", name=attr.KEY_HASH)
    effect_id: str = field(default="", name=attr.EFFECT_ID)
    effect_hash: str = field(default="", name=attr.EFFECT_ID_HASH)
    status: str | None = field(default=None, name=attr.STATUS)
    observation: str = field(default="", name=attr.OBSERVATION)
    operation_count: _Count | None = field(default=None, name=attr.OPERATION_COUNT)
    unsettled_count: _Count | None = field(default=None, name=attr.UNSETTLED_COUNT)
    run_id: str = field(default="", name=attr.RUN_ID)
    replayed: _Flag = field(default=False, name=attr.REPLAYED)
    idempotent: _Flag = field(default=False, name=attr.IDEMPOTENT)
    harmless: _Flag = field(default=False, name=attr.HARMLESS)
    scope: str = field(default="", name=attr.SCOPE)
    pending: _Flag = field(default=False, name=attr.PENDING)
    key_lifetime: _Seconds | None = field(default=None, name=attr.KEY_LIFETIME)
    basis: str = field(default="", name=attr.BASIS)
    transactional: _Flag = field(default=False, name=attr.TRANSACTIONAL)
    started: _Flag = field(default=True, name=attr.STARTED)
    fault: str | None = field(default=None, name=attr.FAULT_SCENARIO)
    error: str | None = field(default=None, name=attr.ERROR_TYPE)
    arguments: str | None = field(default=None, name=attr.ARGUMENTS)
    result: str | None = field(default=None, name=attr.RESULT)
    layer: str = field(default="", name=attr.HOOK)
    wraps_writes: _Flag = field(default=False, name=attr.WRAPS_WRITES)
    currency: str = field(default="", name=attr.CURRENCY)
    loose_hash: str = field(default="", name=attr.LOOSE_HASH)
    matching: str = field(default="", name=attr.MATCH)
    probe_count: _Count | None = field(default=None, name=attr.PROBE_COUNT)
    settled: _Flag = field(default=False, name=attr.PROBE_SETTLED)
    decision: str = field(default="", name=attr.DECISION)
    key_sent_in: str = field(default="", name=attr.KEY_SENT_IN)
    key_changed: _Flag = field(default=False, name=attr.KEY_CHANGED)
    request_count: _Count | None = field(default=None, name=attr.REQUEST_COUNT)


class _RequestAttributes(Struct, gc=False):
    """Those that only a request has."""

    kind: str = field(default="", name=attr.REQUEST_KIND)
    index: _Count | None = field(default=None, name=attr.REQUEST_INDEX)
    rule: str = field(default="", name=attr.REQUEST_RULE)
    in_operation: _Flag = field(default=False, name=attr.IN_OPERATION)
    recipient_hashes: str = field(default="", name=attr.RECIPIENT_HASHES)
    reply_figures: str = field(default="", name=attr.REPLY_FIGURES)
    calls_a_tool: bool = field(default=False, name=attr.CALLS_A_TOOL)
    call_site: str = field(default="", name=attr.CALL_SITE)
    can_be_resent: _Flag = field(default=True, name=attr.CAN_BE_RESENT)
    reply_form: str = field(default="", name=attr.REPLY_FORM)
    call_hash: str = field(default="", name=attr.CALL_HASH)
    upsert_ids: str = field(default="", name=attr.UPSERT_IDS)
    service: str = field(default="", name=attr.SERVICE)
    operation: str = field(default="", name=attr.REQUEST_OPERATION)
    key_place: str = field(default="", name=attr.KEY_PLACE)
    method: str = field(default="", name=attr.HTTP_METHOD)
    path: str = field(default="", name=attr.URL_PATH)
    host: str = field(default="", name=attr.SERVER_ADDRESS)
    port: _Count | None = field(default=None, name=attr.SERVER_PORT)
    http_status: _Count | None = field(default=None, name=attr.HTTP_STATUS)


# By attribute, the name of its field.
FIELD_NAMES = {each.encode_name: each.name for each in fields(_Attributes)}
FIELD_NAMES |= {each.encode_name: f"request_{each.name}" for each in fields(_RequestAttributes)}

_A = TypeVar("_A", _Attributes, _RequestAttributes)


def parse(span: Span, problems: list[Problem]) -> Record | Seal | None:
    """The span's meaning, if it has one for us. What is wrong with it goes to `problems`."""
    attributes = span.attributes
    if attr.KIND in attributes:
        return _attempt(span, _typed(attributes), problems)
    if attr.OPERATION_COUNT in attributes:
        return _seal(span, _typed(attributes), problems)
    if attr.PROBE_COUNT in attributes or attr.DECISION in attributes:
        return _probe_or_approval(span, _typed(attributes), problems)
    if attr.STATUS in attributes or attr.IDENTITY_HASH in attributes:
        problems.append(_problem(span, f"it has no {attr.KIND}"))
    return None


def unhooked_in(span: Span) -> list[str]:
    """What a span that has the attribute says of each library that could not be hooked."""
    given = span.attributes[attr.UNHOOKED]
    return [text(each) for each in (given if isinstance(given, list | tuple) else [given])]


def index_of_plain_read(span: Span) -> int | None:
    """For a read with nothing `BEYOND_A_PLAIN_READ`: its index, if `parse` would find no fault."""
    attributes = span.attributes
    index = attributes.get(attr.INDEX)
    if type(index) is int and 0 <= index <= _LARGEST_COUNT and span.span_id:
        return index if type(attributes.get(attr.INVOCATION_ID)) is str else None
    return None


def describe_write(record: Record, attributes: Mapping[str, Any]) -> None:
    """Give a new record the identity, key and effect id that a tool rule has worked out."""
    _describe_write(record, _typed({**attributes, **masked_ids(attributes)}))


def _typed(attributes: Mapping[str, Any]) -> _Attributes:
    return _converted(attributes, _Attributes)


def _converted(attributes: Mapping[str, Any], into: type[_A]) -> _A:
    try:
        return convert(attributes, into, strict=False)
    except ValidationError:
        # Some value has another type than the contract's, such as a number for an identity.
        coerced = {
            name: coerce(attributes[name])
            for name, coerce in _COERCIONS.items()
            if attributes.get(name) is not None
        }
        return convert(coerced, into)


def _attempt(span: Span, given: _Attributes, problems: list[Problem]) -> Record | None:
    kind = (given.kind or "").upper()
    if kind not in _KINDS:
        problems.append(_problem(span, f"its {attr.KIND} is {kind!r}, not READ or WRITE"))
        return None
    status, observation = (given.status or "").upper(), given.observation.upper()
    if given.status is None and text(given.started).lower() == "false":
        status = observation = attr.FAILED
    elif status not in attr.USUAL_OBSERVATION:
        status = attr.UNKNOWN
    if observation not in _OBSERVATIONS:
        observation = attr.USUAL_OBSERVATION[status]
    record = _record(span, given, problems, kind=kind, status=status, observation=observation)
    if kind == attr.REQUEST:
        record.index, record.request = None, _request_facts(record, span)
    return record


def _request_facts(record: Record, span: Span) -> RequestFacts:
    given = _converted(span.attributes, _RequestAttributes)
    kind = given.kind.upper()
    return RequestFacts(
        name=record.name,
        kind=kind if kind in (attr.READ, attr.MODEL, attr.STORE) else attr.WRITE,
        method=given.method,
        path=given.path,
        server=server_of(given.host, given.port),
        http_status=given.http_status,
        index=given.index,
        in_operation=_is_true(given.in_operation),
        rule=given.rule,
        recipient_hashes=tuple(filter(_is_digest, given.recipient_hashes.split(","))),
        reply_figures=given.reply_figures,
        call_site=given.call_site,
        calls_a_tool=given.calls_a_tool,
        can_be_resent=_is_true(given.can_be_resent),
        reply_form=given.reply_form,
        call_hash=given.call_hash,
        upsert_ids=given.upsert_ids,
        service=given.service,
        operation=given.operation,
        key_place=given.key_place,
    )


def server_of(host: str, port: int | None) -> str:
    return f"{host}:{port or ''}"


def _probe_or_approval(span: Span, given: _Attributes, problems: list[Problem]) -> Record | None:
    if given.probe_count is not None:
        probe = _record(span, given, problems, kind=PROBE, status="", observation="")
        probe.count, probe.settled = given.probe_count, _is_true(given.settled)
        return probe
    decision = given.decision.upper()
    if decision in (attr.APPROVED, attr.DENIED):
        return _record(span, given, problems, kind=APPROVAL, status=decision, observation="")
    problems.append(_problem(span, "its count is not a number, or its decision is unknown"))
    return None


def _record(
    span: Span,
    given: _Attributes,
    problems: list[Problem],
    *,
    kind: str,
    status: str,
    observation: str,
) -> Record:
    if not span.span_id:
        reason = "it has no span id, so a resend cannot be told from a repeat"
        problems.append(_problem(span, reason))
    record = Record(
        trace_id=span.trace_id,
        span_id=span.span_id,
        start=span.start,
        end=span.end,
        kind=kind,
        name=given.name or span.name,
        status=status,
        observation=observation,
        index=given.index,
        invocation_id=given.invocation_id,
        environment=span.environment,
        process=span.process,
        service=span.service,
        parent_id=span.parent_id,
    )
    # Apart, since Python makes a dict for a call with more than 15 keywords, which is far slower.
    record.version, record.run_id, record.delivery_id = (
        span.version,
        given.run_id,
        given.delivery_id,
    )
    record.ledger_id, record.sequence = given.ledger_id, given.sequence
    record.file, record.line = given.file, given.line
    record.fault, record.error = given.fault, given.error
    record.arguments, record.result = given.arguments, given.result
    if given.basis or given.transactional:
        record.basis, record.transactional = given.basis, _is_true(given.transactional)
    if given.pending:
        record.pending = _is_true(given.pending)
    if given.layer:
        record.layer, record.wraps_writes = given.layer, _is_true(given.wraps_writes)
    if kind != attr.READ or given.identity is not None or given.identity_hash:
        _describe_write(record, given)
        if given.identity_hash and not record.identity_hash:
            reason = f"its identity hash is not {DIGEST_LENGTH} hex digits"
            problems.append(
                _problem(span, f"{reason}; a length limit or a scrubber has changed it")
            )
    return record


def _describe_write(record: Record, given: _Attributes) -> None:
    record.identity = given.identity
    record.identity_hash = _hash_to_compare(given.identity, given.identity_hash)
    if given.key or given.key_hash:
        record.key = given.key or None
        record.key_hash = _hash_to_compare(record.key, given.key_hash)
        record.key_sent_in = given.key_sent_in
        record.key_changed = _is_true(given.key_changed)
        if given.key_lifetime is not None:
            record.key_lifetime = round(given.key_lifetime * 1e6)
    if given.effect_id or given.effect_hash:
        record.effect_id = given.effect_id or None
        record.effect_hash = _hash_to_compare(record.effect_id, given.effect_hash)
    if given.replayed or given.idempotent:
        record.replayed, record.idempotent = _is_true(given.replayed), _is_true(given.idempotent)
    if given.harmless:
        record.harmless = _is_true(given.harmless)
    record.per_invocation = given.scope == attr.PER_INVOCATION
    if record.layer or record.kind == attr.REQUEST or given.loose_hash:
        record.currency = given.currency
        loose_hash = _hash_to_compare(None, given.loose_hash)
        if given.matching == "loose" and loose_hash:
            record.identity_hash, record.exact_hash = loose_hash, record.identity_hash
        else:
            record.loose_hash = loose_hash


def _seal(span: Span, given: _Attributes, problems: list[Problem]) -> Seal | None:
    if given.operation_count is None or not given.invocation_id:
        reason = "its seal has no invocation id, or its count is not a number"
        problems.append(_problem(span, reason))
        return None
    outcome: Execution = "failed" if span.failed else "succeeded"
    if given.error == SimulatedCrash.__name__:
        outcome = "crashed"
    return Seal(
        invocation_id=given.invocation_id,
        trace_id=span.trace_id,
        span_id=span.span_id,
        name=span.name,
        start=span.start,
        end=span.end,
        run_id=given.run_id,
        delivery_id=given.delivery_id,
        operation_count=given.operation_count,
        unsettled_count=given.unsettled_count or 0,
        outcome=outcome,
        request_count=given.request_count or 0,
    )


def _problem(span: Span, reason: str) -> Problem:
    return Problem(f"span {span.span_id} ({span.name})", f"trace {span.trace_id}", reason)


def _hash_to_compare(value: str | None, its_hash: str) -> str:
    """The hash of an identity, key or effect id; or "" if it has none that can be trusted."""
    if its_hash:
        # Whatever damaged the hash will have cut or scrubbed the text beside it too.
        return its_hash.lower() if _is_digest(its_hash) else ""
    return "" if value is None or attr.is_scrubbed(value) else digest(value)


def _is_digest(value: str) -> bool:
    return len(value) == DIGEST_LENGTH and value.isascii() and value.encode().isalnum()


def _is_true(value: _Flag) -> bool:
    return value.lower() == "true" if isinstance(value, str) else value


def text(value: Any) -> str:
    """An attribute's value as text, whatever type it was given."""
    if type(value) is str:
        return value
    if value is None:
        return ""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def count(value: Any) -> int | None:
    try:
        number = int(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number <= _LARGEST_COUNT else None


def _seconds(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number <= _LONGEST_SECONDS else None


_COERCION_BY_TYPE: dict[Any, Callable[[Any], Any]] = {
    _Count | None: count,
    _Seconds | None: _seconds,
}
# By attribute: how to make any value fit its field.
_COERCIONS: dict[str, Callable[[Any], Any]] = {
    each.encode_name: _COERCION_BY_TYPE.get(each.type, text)
    for each in (*fields(_Attributes), *fields(_RequestAttributes))
}
