"""One JSON document: which format is it, by its shape?"""

import json
import re
from types import ModuleType

import msgspec
from msgspec import Raw

from ...model import Span
from ..read_state import TOO_DEEP, BadRecord, ReadState
from . import console, jaeger_json, otlp_json, zipkin
from .values import load_json

_FORMATS = (otlp_json, console, zipkin, jaeger_json)
# Jaeger's /api/v3, Tempo's v2 API, and Jaeger's older API.
_WRAPPERS = ("result", "trace", "data")
_MAX_WRAPPING = 6
_OTHER_SIGNALS = ("resourceLogs", "resourceMetrics", "resource_logs", "resource_metrics")
_UNKNOWN_FORMAT = "it seems to hold spans, but in no known format"
_SPAN_MARKS = re.compile(
    rb'"(agentidem\.(operation|invocation)\.\w+"|(scopeS|s)pans"\s*:\s*[\[{"]|endTimeUnixNano")'
    rb'|"(agentidem\.operation\.kind|gen_ai\.tool\.name|resourceSpans)\\"'  # inside a string
)

_decode_outline = msgspec.json.Decoder(dict[str, Raw] | list[Raw]).decode


class NotJson(Exception):
    """The bytes are not exactly one JSON document."""


def looks_like_spans(data: bytes) -> bool:
    return _SPAN_MARKS.search(data) is not None


def read(document: bytes, reading: ReadState, causes: list[str]) -> list[Span]:
    """The wanted spans in a document. Why any part of it was unreadable goes to `causes`."""
    try:
        return _read_or_repair(document, reading, causes)
    except BadRecord as error:
        causes.append(str(error))
    except RecursionError:
        causes.append(TOO_DEEP)
    return []


def _read_or_repair(document: bytes, reading: ReadState, causes: list[str]) -> list[Span]:
    counted = (reading.spans, len(causes))
    try:
        return _read(document, reading, causes, 0)
    except (msgspec.DecodeError, UnicodeDecodeError):
        reading.spans = counted[0]
        del causes[counted[1] :]
    try:
        value = load_json(document)
    except BadRecord as error:
        if "valid JSON" in str(error):
            raise NotJson from None
        raise
    # msgspec is stricter than exporters are: write NaN and the like as text, and try again.
    repaired = json.loads(json.dumps(value), parse_constant=str)
    try:
        return _read(json.dumps(repaired).encode(), reading, causes, 0)
    except msgspec.DecodeError as error:
        raise BadRecord(f"it is not laid out as spans are: {error}") from None


def _read(document: bytes, reading: ReadState, causes: list[str], depth: int) -> list[Span]:
    if document.startswith(b'{"resourceSpans"'):
        return _read_as(otlp_json, document, reading, causes)
    if not document.startswith((b"{", b"[")):
        return []
    outline = _decode_outline(document) if depth <= _MAX_WRAPPING else {}
    if isinstance(outline, list):
        return [s for item in outline for s in _read(bytes(item), reading, causes, depth + 1)]
    for reader in _FORMATS:
        if reader.matches(outline):
            return _read_as(reader, document, reading, causes)
    if any(key in outline for key in _OTHER_SIGNALS):
        return []
    before = reading.records
    wrapped = (bytes(outline[key]) for key in _WRAPPERS if key in outline)
    spans = [span for inner in wrapped for span in _read(inner, reading, causes, depth + 1)]
    if complaint := _complaint(outline, holds_spans=reading.records > before):
        causes.append(
            f"the server that gave it reported {complaint[:200].decode(errors='replace')}"
        )
    elif reading.records == before:
        reading.foreign += 1
        if _UNKNOWN_FORMAT not in causes and looks_like_spans(document):
            causes.append(_UNKNOWN_FORMAT)
    return spans


def _read_as(
    reader: ModuleType, document: bytes, reading: ReadState, causes: list[str]
) -> list[Span]:
    try:
        spans: list[Span] = reader.read(document, reading, causes)
    except (msgspec.ValidationError, BadRecord) as error:
        causes.append(f"it is not laid out as spans are: {error}")
        return []
    reading.records += 1
    return spans


def _complaint(outline: dict[str, Raw], *, holds_spans: bool) -> bytes | None:
    """A saved reply may say that it is not the whole answer."""
    error, errors, status = (bytes(outline.get(key, b"")) for key in ("error", "errors", "status"))
    if b'"httpCode"' in error or b'"grpcCode"' in error:
        return error
    if b"{" in errors and (holds_spans or {"data", "total"} <= outline.keys()):
        return errors
    return status if holds_spans and status.upper() in (b'"PARTIAL"', b"1") else None
