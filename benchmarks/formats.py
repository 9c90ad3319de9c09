"""Writing spans in each of the ways that they are found on disk."""

import gzip
import json
from base64 import b64encode
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import zstandard
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from .otlp_text import BATCH_SIZE, render_batch

SPANS_PER_SMALL_FILE = 20


def _requests(spans: Iterator[str], size: int = BATCH_SIZE) -> Iterator[bytes]:
    while batch := list(islice(spans, size)):
        yield render_batch(batch).encode()


def _framed(message: bytes) -> bytes:
    return len(message).to_bytes(4, "big") + message


def _as_protobuf(line: bytes) -> bytes:
    request = json.loads(line)
    for scope in request["resourceSpans"][0]["scopeSpans"]:
        for span in scope["spans"]:
            # Ids are hex in OTLP JSON, and base64 in protobuf's own JSON.
            for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
                span[key] = b64encode(bytes.fromhex(span[key])).decode()
    return ParseDict(request, ExportTraceServiceRequest()).SerializeToString()


def _lines(spans: Iterator[str], path: Path) -> None:
    with path.open("wb") as out:
        out.writelines(_requests(spans))


def _protobuf(spans: Iterator[str], path: Path) -> None:
    with path.open("wb") as out:
        out.writelines(_framed(_as_protobuf(line)) for line in _requests(spans))


def _gzip(spans: Iterator[str], path: Path) -> None:
    with gzip.open(path, "wb", compresslevel=6) as out:
        out.writelines(_requests(spans))


def _zstd(spans: Iterator[str], path: Path) -> None:
    with path.open("wb") as out:
        out.writelines(_framed(zstandard.compress(line.rstrip())) for line in _requests(spans))


def _folder(spans: Iterator[str], path: Path) -> None:
    path.mkdir(exist_ok=True)
    for number, line in enumerate(_requests(spans, SPANS_PER_SMALL_FILE)):
        (path / f"{number:07}.json").write_bytes(line)


WRITERS: dict[str, Callable[[Iterator[str], Path], None]] = {
    "jsonl": _lines,
    "binpb": _protobuf,
    "jsonl.gz": _gzip,
    "zst": _zstd,
    "folder": _folder,
}
