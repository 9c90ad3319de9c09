"""Zipkin v2 JSON. Every tag is text, and the resource's attributes are among the tags."""

import json
import re
from typing import Any

from msgspec import Raw, Struct

from ...model import Span
from ..read_state import ReadState, environment_of
from .values import hex_id, microseconds, typed

_TELLING_KEYS = ("localEndpoint", "remoteEndpoint", "tags", "annotations", "duration")
# Exporters fold an event into one string: {"name": {...}}, "name":{...} or name|{...}|0.
_EVENT = re.compile(r'\{?"?([^"|]+)"?\s*[:|]\s*(?=\{)')


class _Annotation(Struct):
    value: str = ""


class _Span(Struct, rename="camel"):
    trace_id: str
    id: str
    parent_id: str | None = None
    name: str | None = None
    timestamp: int | float | None = None
    duration: int | float | None = None
    tags: dict[str, Any] | None = None
    annotations: list[_Annotation] | None = None


def matches(keys: dict[str, Raw]) -> bool:
    return "traceId" in keys and "id" in keys and any(key in keys for key in _TELLING_KEYS)


def read(document: bytes, reading: ReadState, causes: list[str]) -> list[Span]:
    reading.spans += 1
    if not reading.prefilter.wants_json(document):
        return []
    wire = typed(document, _Span)
    tags, start = wire.tags or {}, microseconds(wire.timestamp)
    span = Span(
        hex_id(wire.trace_id, 32),
        hex_id(wire.id, 16),
        hex_id(wire.parent_id, 16),
        wire.name or "",
        start,
        start + microseconds(wire.duration),
        tags,
        environment_of(tags),
        "error" in tags or tags.get("otel.status_code") == "ERROR",
        str(tags.get("error") or ""),
        tuple(_event(annotation.value) for annotation in wire.annotations or ()),
    )
    return [span]


def _event(text: str) -> tuple[str, dict[str, Any]]:
    if found := _EVENT.match(text):
        try:
            return found[1], json.JSONDecoder().raw_decode(text, found.end())[0]
        except (ValueError, RecursionError):
            pass
    return text, {}
