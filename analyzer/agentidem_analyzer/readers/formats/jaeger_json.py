"""Jaeger's JSON, as its UI downloads it and its older HTTP API serves it."""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from ...model import Span
from ..read_state import BadRecord, ReadState, environment_of
from .values import hex_id, microseconds, typed

_CUT_OFF = re.compile(r"truncat|more than \d+ spans|incomplete", re.IGNORECASE)


class _Tag(Struct):
    key: str
    value: Any = None


class _Process(Struct):
    tags: list[_Tag] | None = None


class _Reference(Struct):
    kind: str = field(default="CHILD_OF", name="refType")
    span_id: str = field(default="", name="spanID")


class _Log(Struct):
    fields: list[_Tag] | None = None


class _Span(Struct):
    trace_id: str = field(name="traceID")
    span_id: str = field(name="spanID")
    name: str = field(default="", name="operationName")
    parent_id: str = field(default="", name="parentSpanID")
    start: int | float = field(default=0, name="startTime")
    duration: int | float = 0
    references: list[_Reference] | None = None
    tags: list[_Tag] | None = None
    logs: list[_Log] | None = None
    process_id: str = field(default="", name="processID")
    process: _Process | None = None
    warnings: list[str] | None = None


class _Trace(Struct):
    spans: list[Raw] | None = None
    processes: dict[str, _Process] | None = None
    warnings: list[str] | None = None


def matches(keys: dict[str, Raw]) -> bool:
    return "spans" in keys and ("traceID" in keys or "processes" in keys)


def read(document: bytes, reading: ReadState, causes: list[str]) -> list[Span]:
    trace = msgspec.json.decode(document, type=_Trace)
    warnings = list(trace.warnings or ())
    spans = []
    for data in map(bytes, trace.spans or ()):
        if (
            reading.prefilter.wants_json(data)
            or b'"warnings":[' in data
            or b'"warnings": [' in data
        ):
            try:
                wire = typed(data, _Span)
                warnings += wire.warnings or ()
                process = wire.process or (trace.processes or {}).get(wire.process_id)
                spans.append(_convert(wire, environment_of(_tags(process and process.tags))))
            except BadRecord as error:
                causes.append(f"a span cannot be read: {error}")
    causes += [f"Jaeger cut a trace off: {each}" for each in warnings if _CUT_OFF.search(each)][:1]
    reading.spans += len(trace.spans or ())
    return spans


def _tags(tags: Any) -> dict[str, Any]:
    return {tag.key: tag.value for tag in tags or ()}


def _convert(wire: _Span, environment: str) -> Span:
    tags, start = _tags(wire.tags), microseconds(wire.start)
    parents = [each.span_id for each in wire.references or () if each.kind == "CHILD_OF"]
    logs = (_tags(log.fields) for log in wire.logs or ())
    return Span(
        hex_id(wire.trace_id, 32),
        hex_id(wire.span_id, 16),
        hex_id(parents[0] if parents else wire.parent_id, 16),
        wire.name,
        start,
        start + microseconds(max(0, wire.duration)),
        tags,
        environment,
        tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR",
        str(tags.get("otel.status_description") or ""),
        tuple((str(fields.get("event", "")), fields) for fields in logs),
    )
