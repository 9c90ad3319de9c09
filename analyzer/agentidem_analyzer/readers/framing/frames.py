"""The Collector's framing: a 4-byte length, then protobuf or JSON, perhaps as one zstd frame."""

import re
from collections.abc import Iterator
from typing import IO

from ...model import Span
from ..formats import documents, otlp_protobuf
from ..read_state import MAX_RECORD_BYTES, MIB, TOO_LARGE, BadRecord, ReadState
from .compression import ZSTD, unpack_message

_HEADER = re.compile(rb'(?=[\x00-\x0f]...(?:\n|\{"|' + re.escape(ZSTD) + b"))", re.DOTALL)
_HEAD_BYTES = 516


def starts_frame(head: bytes) -> bool:
    payload = head[4:]
    if payload.startswith(ZSTD):
        return True
    return otlp_protobuf.starts_request(payload) or (head[:1] < b"\t" and payload[:1] == b"{")


def _is_sound(head: bytes) -> bool:
    length, inner = int.from_bytes(head[:4]), otlp_protobuf.header(head[4:])
    fits = inner is None or sum(inner) <= length
    return 0 < length <= MAX_RECORD_BYTES and fits and starts_frame(head)


def next_cut(file: IO[bytes], start: int, at_least: int) -> int | None:
    while True:
        file.seek(start)
        if not _is_sound(head := file.read(_HEAD_BYTES)):
            return None
        if start >= at_least:
            return start
        start += 4 + int.from_bytes(head[:4])


def read(stream: IO[bytes], reading: ReadState) -> Iterator[list[Span]]:
    data, lost = b"", False
    while data := data + stream.read(max(0, 4 - len(data))):
        size = 4 + int.from_bytes(data[:4])
        try:
            if size > MAX_RECORD_BYTES + 4:
                raise BadRecord(f"{TOO_LARGE}: its length says {size - 4:,} bytes")
            data += stream.read(max(0, size - len(data)))
            if len(data) < size:
                raise BadRecord(f"a record of {size:,} bytes is cut short after {len(data):,}")
            if size == 4:
                raise BadRecord("a record has a length of zero")
            yield _read_payload(data[4:size], reading)
            data, lost = data[size:], False
            reading.bytes += size
        except BadRecord as error:
            if not lost:
                reading.flaw("byte", reading.bytes, str(error))
            data, lost = _find_next(data, stream, reading), True


def _find_next(data: bytes, stream: IO[bytes], reading: ReadState) -> bytes:
    """After damage the length cannot be trusted, so look for the next thing like a header."""
    start = 1
    while True:
        more = stream.read(MIB) if len(data) < MIB else b""
        data += more
        at_end = not more and len(data) < MIB
        end = len(data) if at_end else len(data) - _HEAD_BYTES
        for found in _HEADER.finditer(data, start):
            if (at := found.start()) < end and _is_sound(data[at : at + _HEAD_BYTES]):
                reading.bytes += at
                return data[at:]
        end = max(0, end)
        reading.bytes += end
        data, start = data[end:], 0 if end else start
        if at_end:
            return b""


def _read_payload(payload: bytes, reading: ReadState) -> list[Span]:
    if payload.startswith(ZSTD):
        payload = unpack_message(payload)
    if not payload.startswith(b"{"):
        return otlp_protobuf.read_message(payload, reading)
    causes: list[str] = []
    try:
        spans = documents.read(payload, reading, causes)
    except documents.NotJson:
        raise BadRecord("a JSON record is corrupt") from None
    for cause in causes:
        reading.flaw("byte", reading.bytes, cause)
    return spans
