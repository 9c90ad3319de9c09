"""The Python SDK's console exporter: indented JSON objects, among whatever else was printed.

any-agent's spans differ only in that ids and times are numbers, and the parent is an object.
"""

from collections.abc import Collection
from typing import Any

from msgspec import Struct, field

from ...model.records import Span
from ..read_state import ReadState, origin_of
from .values import SPAN_ID_DIGITS, TRACE_ID_DIGITS, hex_id, is_server, moment, typed


class _Context(Struct):
    trace_id: str | int | None
    span_id: str | int | None


class _Parent(Struct):
    span_id: str | int | None = None


class _Status(Struct):
    status_code: str = ""
    description: str | None = None


class _Named(Struct):
    """The fields that a span, an event and a resource have in common."""

    name: str = ""
    attributes: dict[str, Any] | None = None


class SdkSpan(_Named, kw_only=True):
    context: _Context
    kind: str = ""
    start_time: str | int | None = None
    end_time: str | int | None = None
    parent_id: str | None = None
    parent: _Parent | None = None
    status: _Status = field(default_factory=_Status)
    events: list[_Named] | None = None
    resource: _Named = field(default_factory=_Named)


def matches(fields: Collection[str]) -> bool:
    return "context" in fields and "start_time" in fields and "name" in fields


def read(document: bytes, state: ReadState, problems: list[str]) -> list[Span]:
    state.spans += 1
    state.among_other_output = True
    if not state.prefilter.wants_json(document):
        return []
    return [span_of(typed(document, SdkSpan))]


def span_of(decoded: SdkSpan) -> Span:
    parent_id = decoded.parent.span_id if decoded.parent else decoded.parent_id
    origin = origin_of(decoded.resource.attributes or {})
    return Span(
        trace_id=_id(decoded.context.trace_id, TRACE_ID_DIGITS),
        span_id=_id(decoded.context.span_id, SPAN_ID_DIGITS),
        parent_id=_id(parent_id, SPAN_ID_DIGITS),
        name=decoded.name,
        start=moment(decoded.start_time),
        end=moment(decoded.end_time or decoded.start_time),
        attributes=decoded.attributes or {},
        **origin._asdict(),
        failed=decoded.status.status_code.upper() == "ERROR",
        message=decoded.status.description or "",
        events=tuple((event.name, event.attributes or {}) for event in decoded.events or ()),
        is_server=is_server(decoded.kind),
    )


def _id(value: str | int | None, digits: int) -> str:
    return hex_id(f"{value:x}" if isinstance(value, int) else value, digits)
