"""The Python SDK's console exporter: indented JSON objects, among whatever else was printed."""

from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec import Raw, Struct, field

from ...model import Span
from ..read_state import BadRecord, ReadState, environment_of
from .values import hex_id, typed

_EPOCH = datetime.fromtimestamp(0, UTC)


class _Context(Struct):
    trace_id: str
    span_id: str


class _Status(Struct):
    status_code: str = ""
    description: str | None = None


class _Named(Struct):
    name: str = ""
    attributes: dict[str, Any] | None = None


class _Span(_Named, kw_only=True):
    context: _Context
    start_time: str | None = None
    end_time: str | None = None
    parent_id: str | None = None
    status: _Status = field(default_factory=_Status)
    events: list[_Named] | None = None
    resource: _Named = field(default_factory=_Named)


def matches(keys: dict[str, Raw]) -> bool:
    return "context" in keys and "start_time" in keys and "name" in keys


def read(document: bytes, reading: ReadState, causes: list[str]) -> list[Span]:
    reading.spans += 1
    reading.among_other_output = True
    if not reading.prefilter.wants_json(document):
        return []
    wire = typed(document, _Span)
    span = Span(
        hex_id(wire.context.trace_id, 32),
        hex_id(wire.context.span_id, 16),
        hex_id(wire.parent_id, 16),
        wire.name,
        _time(wire.start_time),
        _time(wire.end_time or wire.start_time),
        wire.attributes or {},
        environment_of(wire.resource.attributes or {}),
        wire.status.status_code == "ERROR",
        wire.status.description or "",
        tuple((event.name, event.attributes or {}) for event in wire.events or ()),
    )
    return [span]


def _time(text: str | None) -> int:
    try:
        moment = datetime.fromisoformat(text) if text else _EPOCH
        since = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
    except (ValueError, OverflowError):
        raise BadRecord(f"the time {str(text)[:40]!r} is not a time") from None
    return max(0, since // timedelta(microseconds=1))
