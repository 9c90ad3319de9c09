"""OTLP JSON. Spans spelled as the specification says take a typed path that is much faster."""

from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from ..model import Span
from . import otlp_variants
from .reading import BadRecord, Reading, environment_of, may_hide_needles
from .values import hex_id


class _Value(Struct, gc=False, forbid_unknown_fields=True):
    text: str | None = field(default=None, name="stringValue")
    integer: str | int | None = field(default=None, name="intValue")
    boolean: bool | None = field(default=None, name="boolValue")
    double: float | str | None = field(default=None, name="doubleValue")
    array: Any = field(default=None, name="arrayValue")


class _Attribute(Struct, gc=False):
    key: str
    value: _Value


class _Event(Struct, gc=False):
    name: str = ""
    attributes: tuple[_Attribute, ...] = ()


class _Status(Struct, gc=False, frozen=True):
    code: int = 0
    message: str = ""


class _Span(Struct, gc=False, rename="camel"):
    trace_id: str
    span_id: str
    start_time_unix_nano: int
    end_time_unix_nano: int
    parent_span_id: str = ""
    name: str = ""
    attributes: tuple[_Attribute, ...] = ()
    events: tuple[_Event, ...] = ()
    status: _Status = _Status()


class _Scope(Struct, gc=False):
    spans: list[Raw] | None = None


class _Resource(Struct, gc=False):
    resource: Any = None
    scopes: list[_Scope] | None = field(default=None, name="scopeSpans")
    snake_scopes: list[_Scope] | None = field(default=None, name="scope_spans")
    libraries: list[_Scope] | None = field(default=None, name="instrumentationLibrarySpans")
    snake_libraries: list[_Scope] | None = field(default=None, name="instrumentation_library_spans")


class _Request(Struct, gc=False):
    resources: list[_Resource] | None = field(default=None, name="resourceSpans")
    snake_resources: list[_Resource] | None = field(default=None, name="resource_spans")
    batches: list[_Resource] | None = None


_decode_request = msgspec.json.Decoder(_Request).decode
_decode_span = msgspec.json.Decoder(_Span, strict=False).decode


def matches(keys: dict[str, Raw]) -> bool:
    return "resourceSpans" in keys or "resource_spans" in keys or "batches" in keys


def read(document: bytes, reading: Reading, causes: list[str]) -> list[Span]:
    """The wanted spans of one export request. Why any span was unreadable goes to `causes`."""
    request = _decode_request(document)
    needles = None if may_hide_needles(document) else reading.sieve.needles
    spans, total = [], 0
    for resource in request.resources or request.snake_resources or request.batches or ():
        environment = environment_of(otlp_variants.attributes_of(resource.resource))
        scopes = resource.scopes or resource.snake_scopes
        for scope in scopes or resource.libraries or resource.snake_libraries or ():
            wanted = [bytes(raw) for raw in scope.spans or ()]
            total += len(wanted)
            if needles is not None:
                wanted = [data for data in wanted if any(needle in data for needle in needles)]
            for data in wanted:
                try:
                    spans.append(_read_span(data, environment))
                except BadRecord as error:
                    causes.append(f"a span cannot be read: {error}")
    reading.spans += total
    return spans


def _read_span(data: bytes, environment: str) -> Span:
    try:
        return _convert(_decode_span(data), environment)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return otlp_variants.read_span(data, environment)


def _convert(wire: _Span, environment: str) -> Span:
    trace_id, span_id, parent_id = wire.trace_id, wire.span_id, wire.parent_span_id
    start, end = wire.start_time_unix_nano, wire.end_time_unix_nano
    if not (0 <= start < 2**64 and 0 <= end < 2**64):
        raise BadRecord(f"its times, {start} and {end}, are out of range")
    return Span(
        trace_id.lower() if len(trace_id) == 32 else hex_id(trace_id, 32),
        span_id.lower() if len(span_id) == 16 else hex_id(span_id, 16),
        parent_id.lower() if len(parent_id) == 16 else hex_id(parent_id, 16),
        wire.name,
        start // 1000,
        end // 1000,
        _attributes(wire.attributes),
        environment,
        wire.status.code == 2,
        wire.status.message,
        tuple([(e.name, _attributes(e.attributes)) for e in wire.events]) if wire.events else (),
    )


def _attributes(attributes: tuple[_Attribute, ...]) -> dict[str, Any]:
    return {a.key: a.value.text or a.value.integer or _other(a.value) for a in attributes}


def _other(value: _Value) -> Any:
    if value.array is not None:
        return otlp_variants.value_of({"arrayValue": value.array})
    scalars = (value.boolean, value.text, value.integer, value.double)
    return next((scalar for scalar in scalars if scalar is not None), None)
