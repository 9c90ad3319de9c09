"""SDK spans as OTLP JSON lines."""

from __future__ import annotations

import json
import math
from base64 import b64encode
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import TYPE_CHECKING, Any

from ..contract import in_steps
from ..contract.canonical import encodable
from ..contract.in_steps import SMALL

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import ReadableSpan


_to_json = json.JSONEncoder(separators=(",", ":")).encode


def encode_line(
    span: ReadableSpan,
    attributes: Mapping[str, Any] | None = None,
    resource: Resource | None = None,
) -> bytes:
    """An export request that holds one span, whose attributes and resource may be replaced."""
    ids, scope, status = span.get_span_context(), span.instrumentation_scope, span.status
    parent, start = span.parent, span.start_time or 0
    attributes = attributes_of(span) if attributes is None else attributes
    events = [
        f'{{"timeUnixNano":"{event.timestamp}","name":{_text(event.name)},'
        f'"attributes":{_attributes(event.attributes or {})}}}'
        for event in span.events
    ]
    links = [
        f'{{"traceId":"{link.context.trace_id:032x}","spanId":"{link.context.span_id:016x}",'
        f'"attributes":{_attributes(link.attributes or {})}}}'
        for link in span.links
    ]
    parts = (
        _head(resource or span.resource, scope.name if scope else ""),
        f'{{"traceId":"{ids.trace_id if ids else 0:032x}",',
        f'"spanId":"{ids.span_id if ids else 0:016x}",',
        f'"parentSpanId":"{parent.span_id:016x}",' if parent else "",
        f'"name":{_text(span.name)},' if span.name else "",
        f'"kind":{span.kind.value + 1},',  # OTLP keeps 0 for "unspecified"
        f'"startTimeUnixNano":"{start}","endTimeUnixNano":"{span.end_time or start}",',
        f'"attributes":{_attributes(attributes)},' if attributes else "",
        f'"droppedAttributesCount":{dropped},' if (dropped := span.dropped_attributes) else "",
        f'"events":[{",".join(events)}],' if events else "",
        f'"links":[{",".join(links)}],' if links else "",
        f'"status":{{"code":2,"message":{_text(status.description)}}}'
        if status.description
        else f'"status":{{"code":{status.status_code.value}}}',
        "}]}]}]}\n",
    )
    return "".join(parts).encode()


def attributes_of(span: ReadableSpan) -> dict[str, Any]:
    """As a dict. The SDK's own mapping takes a call for each value that is read."""
    attributes: Any = span.attributes or {}
    return dict(attributes.copy())


# By the resource's `id`, since it is slow to hash, and the scope's name. Each holds its resource.
_heads: dict[tuple[int, str], tuple[Resource, str]] = {}


def _head(resource: Resource, scope: str) -> str:
    if (known := _heads.get((id(resource), scope))) is None:
        if len(_heads) > 256:
            _heads.clear()
        text = (
            f'{{"resourceSpans":[{{"resource":{{"attributes":{_attributes(resource.attributes)}}},'
            f'"scopeSpans":[{{"scope":{{"name":{_to_json(scope)}}},"spans":['
        )
        known = _heads[id(resource), scope] = resource, text
    return known[1]


def _text(text: str) -> str:
    return (
        quoted(encodable(text)) if len(text) < SMALL else in_steps.dumps(encodable(text), _to_json)
    )


def _attributes(attributes: Mapping[str, Any]) -> str:
    """The JSON of `encode_attributes`, made sooner for the usual values."""
    items = [
        f'{{"key":{quoted(key)},"value":{{"stringValue":{quoted(value)}}}}}'
        if type(value) is str and value.isascii() and len(value) < SMALL
        else f'{{"key":{quoted(key)},"value":{{"intValue":"{value}"}}}}'
        if type(value) is int
        else in_steps.dumps({"key": key, "value": _value(value)}, _to_json, spaced=False)
        for key, value in attributes.items()
    ]
    return f"[{','.join(items)}]"


def encode_attributes(attributes: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def _value(value: object) -> dict[str, Any]:
    match value:
        case str():
            return {"stringValue": encodable(value)}
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value if math.isfinite(value) else json.dumps(value)}
        case bytes():
            return {"bytesValue": b64encode(value).decode()}
        case Mapping():
            return {"kvlistValue": {"values": encode_attributes(value)}}
        case Sequence():
            return {"arrayValue": {"values": [_value(item) for item in value]}}
    return {}
