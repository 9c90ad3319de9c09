"""One JSON document: which format is it, by its shape?"""

import json

import msgspec
from msgspec import Raw

from ..model import Span
from . import otlp_json
from .reading import TOO_DEEP, BadRecord, Reading
from .values import load_json

_MAX_WRAPPING = 4
_OTHER_SIGNALS = ("resourceLogs", "resourceMetrics", "resource_logs", "resource_metrics")
_SPAN_MARKS = (
    b'"agentidem.operation.',
    b'"agentidem.invocation.',
    b'"spans"',
    b'"scopeSpans"',
    b'"endTimeUnixNano"',
    b'"end_time_unix_nano"',
)

_decode_outline = msgspec.json.Decoder(dict[str, Raw] | list[Raw]).decode


class NotJson(Exception):
    """The bytes are not exactly one JSON document."""


def looks_like_spans(data: bytes) -> bool:
    return any(mark in data for mark in _SPAN_MARKS)


def read(document: bytes, reading: Reading, causes: list[str]) -> list[Span]:
    """The wanted spans in a document. Why any part of it was unreadable goes to `causes`."""
    try:
        return _read_or_repair(document, reading, causes)
    except msgspec.ValidationError as error:
        causes.append(f"it is not laid out as spans are: {error}")
    except BadRecord as error:
        causes.append(str(error))
    except RecursionError:
        causes.append(TOO_DEEP)
    return []


def _read_or_repair(document: bytes, reading: Reading, causes: list[str]) -> list[Span]:
    counted = (reading.spans, len(causes))
    try:
        return _read(document, reading, causes, 0)
    except msgspec.ValidationError:
        raise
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
    return _read(json.dumps(repaired).encode(), reading, causes, 0)


def _read(document: bytes, reading: Reading, causes: list[str], depth: int) -> list[Span]:
    if document.startswith(b'{"resourceSpans"'):
        return _counted(otlp_json.read(document, reading, causes), reading)
    if depth > _MAX_WRAPPING or not document.startswith((b"{", b"[")):
        return []
    outline = _decode_outline(document)
    if isinstance(outline, list):
        return [s for item in outline for s in _read(bytes(item), reading, causes, depth + 1)]
    if any(key in outline for key in otlp_json.KEYS):
        return _counted(otlp_json.read(document, reading, causes), reading)
    if not any(key in outline for key in _OTHER_SIGNALS) and looks_like_spans(document):
        causes.append("it seems to hold spans, but in no known format")
    return []


def _counted(spans: list[Span], reading: Reading) -> list[Span]:
    reading.records += 1
    return spans
