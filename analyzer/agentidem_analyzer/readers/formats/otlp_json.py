"""OTLP JSON. Spans spelled as the specification says take a typed path that is much faster."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, count
from operator import add
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct, field

from ...model import Span
from ..read_state import BadRecord, ReadState, environment_of, may_hide_markers
from . import otlp_variants
from .values import load_json


class _Value(Struct, gc=False, forbid_unknown_fields=True):
    text: str | None = field(default=None, name="stringValue")
    integer: int | None = field(default=None, name="intValue")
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


_Time = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _Span(Struct, gc=False, rename="camel"):
    trace_id: Annotated[str, Meta(min_length=32, max_length=32)]
    span_id: Annotated[str, Meta(min_length=16, max_length=16)]
    start_time_unix_nano: _Time
    end_time_unix_nano: _Time
    parent_span_id: Annotated[str, Meta(max_length=16)] = ""
    name: str = ""
    attributes: list[_Attribute] = []
    events: tuple[_Event, ...] = ()
    status: _Status = _Status()


class _Scope(Struct, gc=False):
    spans: list[Raw] | None = None


class _Resource(Struct, gc=False):
    resource: Raw = Raw(b"null")
    scopes: list[_Scope] | None = field(default=None, name="scopeSpans")
    scope_spans: list[_Scope] | None = None
    libraries: list[_Scope] | None = field(default=None, name="instrumentationLibrarySpans")
    instrumentation_library_spans: list[_Scope] | None = None


class _Request(Struct, gc=False):
    resources: list[_Resource] | None = field(default=None, name="resourceSpans")
    resource_spans: list[_Resource] | None = None
    batches: list[_Resource] | None = None


_decode_outline = msgspec.json.Decoder(_Request).decode
_decode_span = msgspec.json.Decoder(_Span, strict=False).decode
_UNUSUAL = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, BadRecord)
_HEAD_BYTES = 4096
_SPAN_MARK = re.compile(rb'"(?:startTimeUnixNano|start_time_unix_nano)"')
_VALUE_MARK = re.compile(rb'"(?:agentidem\.\w+\.\w+|gen_ai\.tool\.name)"')


def matches(keys: dict[str, Raw]) -> bool:
    return "resourceSpans" in keys or "resource_spans" in keys or "batches" in keys


def read(document: bytes, reading: ReadState, causes: list[str]) -> list[Span]:
    """The wanted spans of one export request. Why any span was unreadable goes to `causes`."""
    prefilter = reading.prefilter
    sifts = prefilter.markers is not None and not reading.dense and not may_hide_markers(document)
    request = _decode_outline(document)
    scopes, total = list(_scopes(request)), 0
    spans: list[Span] = []
    for environment, raws in scopes:
        total += len(raws)
        rest = list(_holding(prefilter.markers or (), raws, document)) if sifts else raws
        if not sifts and prefilter.markers is not None:
            rest = [raw for raw in rest if prefilter.wants_json(bytes(raw))]
        try:
            spans += _convert(map(_decode_usual, rest), environment)
        except _UNUSUAL:
            spans += [span for raw in rest for span in read_span(bytes(raw), environment, causes)]
    hollow = len(scopes) < len(request.resources or ()) or not all(raws for _, raws in scopes)
    if hollow and len(_SPAN_MARK.findall(document)) > total:
        causes.append("it holds spans, but under a name that is not OTLP's")
    reading.spans += total
    reading.dense = 2 * len(spans) > total
    return spans


def _decode_usual(data: Raw | bytes) -> _Span:
    wire = _decode_span(data)
    if not wire.attributes and _VALUE_MARK.search(data):
        raise BadRecord("it needs a closer look")
    return wire


def read_span(data: bytes, environment: str, causes: list[str]) -> list[Span]:
    """One span, however it is spelled; or none, and the cause."""
    with suppress(*_UNUSUAL):
        return _convert([_decode_usual(data)], environment)
    try:
        span = otlp_variants.read_span(data, environment)
        if not span.attributes and _VALUE_MARK.search(data) and not span.events:
            raise BadRecord("it holds attributes, but not under that name")
        return [span]
    except BadRecord as error:
        causes.append(f"a span cannot be read: {error}")
        return []


def _holding(markers: tuple[bytes, ...], raws: list[Raw], document: bytes) -> Iterator[Raw]:
    """One search of the whole document is several times faster than one of each span."""
    ends = list(map(add, accumulate(map(len, raws)), count()))
    first = document.find(raws[0], 0, _HEAD_BYTES + ends[0]) if len(raws) > 8 else -1
    # The offsets hold only where nothing but commas lies between the spans.
    if (
        len(markers) > 1
        or first < 0
        or not document.startswith(raws[-1], first + ends[-1] - len(raws[-1]))
    ):
        yield from (raw for raw in raws if any(map(bytes(raw).__contains__, markers)))
        return
    at, last = first, first + ends[-1]
    while (at := document.find(markers[0], at, last)) >= 0:
        number = bisect_right(ends, at - first)
        yield raws[number]
        at = first + ends[number]


def _scopes(request: _Request) -> Iterator[tuple[str, list[Raw]]]:
    for each in request.resources or request.resource_spans or request.batches or ():
        scopes = each.scopes or each.scope_spans or each.libraries
        for scope in scopes or each.instrumentation_library_spans or ():
            yield _environment(bytes(each.resource)), scope.spans or []


@lru_cache(maxsize=64)
def _environment(resource: bytes) -> str:
    return environment_of(otlp_variants.attributes_of(load_json(resource)))


def _convert(wires: Iterable[_Span], environment: str) -> list[Span]:
    return [
        Span(
            wire.trace_id.lower(),
            wire.span_id.lower(),
            wire.parent_span_id.lower(),
            wire.name,
            wire.start_time_unix_nano // 1000,
            wire.end_time_unix_nano // 1000,
            {a.key: a.value.text or a.value.integer or _other(a.value) for a in wire.attributes},
            environment,
            wire.status.code == 2,
            wire.status.message,
            tuple(map(_event, wire.events)) if wire.events else (),
        )
        for wire in wires
    ]


def _event(event: _Event) -> tuple[str, dict[str, Any]]:
    return event.name, {a.key: a.value.text or _other(a.value) for a in event.attributes}


def _other(value: _Value) -> Any:
    if value.boolean is not None:
        return value.boolean
    if value.array is not None:
        return otlp_variants.value_of({"arrayValue": value.array})
    return next(
        (each for each in (value.text, value.integer, value.double) if each is not None), None
    )
