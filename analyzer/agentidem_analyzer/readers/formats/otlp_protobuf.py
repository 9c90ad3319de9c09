"""OTLP protobuf: one export request, as an HTTP body or an object store holds it."""

import re
from collections.abc import Iterator
from typing import IO, Any

from ...model import Span
from ..read_state import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, ReadState, environment_of

_TAG = b"\n"  # field 1 with a length: all that a request holds
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1a]")


def header(data: bytes) -> tuple[int, int] | None:
    """The size of the first field's header, and the size of its content."""
    length = 0
    for at, byte in enumerate(data[1:11] if data.startswith(_TAG) else b""):
        length |= (byte & 0x7F) << (7 * at)
        if byte < 0x80:
            return at + 2, length
    return None


def starts_request(head: bytes) -> bool:
    """Its first byte is also a line break, so it takes a byte that text never has as well."""
    found = header(head)
    begins = found is not None and head[found[0] : found[0] + 1] in (b"\n", b"\x12", b"\x1a")
    return begins and _NOT_TEXT.search(head[:512]) is not None


def read(stream: IO[bytes], reading: ReadState) -> Iterator[list[Span]]:
    """One resource at a time, so that memory is bounded and a torn end spares the rest."""
    data = b""
    while data := data + stream.read(max(0, 11 - len(data))):
        found = header(data)
        if found is None or found[1] > MAX_RECORD_BYTES:
            cause = TOO_LARGE if found else "it is not OTLP protobuf from here on"
            reading.flaw("byte", reading.bytes, cause)
            return
        size = sum(found)
        data += stream.read(max(0, size - len(data)))
        try:
            if len(data) < size:
                raise BadRecord(f"a record of {size:,} bytes is cut short after {len(data):,}")
            yield read_message(data[:size], reading)
        except BadRecord as error:
            reading.flaw("byte", reading.bytes, str(error))
        reading.bytes += size
        data = data[size:]


def next_cut(file: IO[bytes], start: int, at_least: int) -> int | None:
    while True:
        file.seek(start)
        if not starts_request(head := file.read(512)) or (found := header(head)) is None:
            return None
        if start >= at_least:
            return start
        start += sum(found)


def read_message(data: bytes, reading: ReadState) -> list[Span]:
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    try:
        resources = TracesData.FromString(data).resource_spans
    except DecodeError:
        resources = None
    scopes = [(each.resource, scope) for each in resources or () for scope in each.scope_spans]
    first = next((scope.spans[0] for _, scope in scopes if scope.spans), None)
    if first is None or (len(first.trace_id), len(first.span_id)) != (16, 8):
        if b"agentidem.operation." not in data and _is_another_signal(data):
            return []
        if first is None and (data or resources is None):
            raise BadRecord("a protobuf record is corrupt")
    reading.records += 1
    spans = []
    for resource, scope in scopes:
        environment = environment_of(_attributes(resource.attributes))
        reading.spans += len(scope.spans)
        for span in scope.spans:
            if reading.prefilter.wants(span.SerializeToString()):
                spans.append(_convert(span, environment))
    return spans


def _is_another_signal(data: bytes) -> bool:
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
    from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData

    for signal in (LogsData, MetricsData):
        try:
            signal.FromString(data)
        except DecodeError:
            continue
        return data.startswith(_TAG)
    return False


def _convert(span: Any, environment: str) -> Span:
    return Span(
        span.trace_id.hex(),
        span.span_id.hex(),
        span.parent_span_id.hex(),
        span.name,
        span.start_time_unix_nano // 1000,
        span.end_time_unix_nano // 1000,
        _attributes(span.attributes),
        environment,
        span.status.code == 2,
        span.status.message,
        tuple([(event.name, _attributes(event.attributes)) for event in span.events]),
    )


def _attributes(pairs: Any) -> dict[str, Any]:
    return {pair.key: (value := pair.value).string_value or _value(value) for pair in pairs}


def _value(value: Any) -> Any:
    match kind := value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _attributes(value.kvlist_value.values)
        case "bytes_value":
            return value.bytes_value.hex()
    return getattr(value, kind)
