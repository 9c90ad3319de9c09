"""ReadState one split of the input, whatever it is packed in."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO

from ...errors import InputError
from ...model import Problem, Span
from ..formats import otlp_protobuf
from ..problems import summarize
from ..read_state import MIB, Prefilter, ReadState
from ..sources.files import InputFile
from . import compression, frames, text

LAYOUTS = {"text": text, "frames": frames, "protobuf": otlp_protobuf}
_MAX_LAYERS = 3
_HEAD_BYTES = 1024
_BLOCK_BYTES = 12 * MIB
_ARCHIVES = {b"PK\x03\x04": "zip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"7z\xbc\xaf": "7z"}


@dataclass(frozen=True)
class Split:
    """With no layout, a whole source. Else a range of its bytes, or `data` unpacked from it."""

    source: InputFile
    order: int = 0
    layout: str = ""
    start: int = 0
    end: int | None = None
    data: bytes | None = None
    flaws: tuple[str, ...] = ()
    weight: int = 0


@contextmanager
def unwrapped(source: InputFile, complain: compression.Complain) -> Iterator[tuple[IO[bytes], str]]:
    """A source's content, and how its records are laid out."""
    with source.open() as stream:
        head = stream.read(_HEAD_BYTES)
        stream.seek(0)
        for _ in range(_MAX_LAYERS):
            inner = compression.decoded(stream, head, compression.allowance(source.size), complain)
            if inner is None:
                break
            stream, head = inner, inner.peek(_HEAD_BYTES)[:_HEAD_BYTES]
        archive = next((name for sign, name in _ARCHIVES.items() if head.startswith(sign)), None)
        if archive or head[257:262] == b"ustar":
            complain(f"it is a {archive or 'tar'} archive; unpack it first")
            stream = io.BytesIO()
        yield stream, _layout_of(head)


def _layout_of(head: bytes) -> str:
    if otlp_protobuf.starts_request(head):
        return "protobuf"
    return "frames" if frames.starts_frame(head) else "text"


def read(split: Split, reading: ReadState) -> Iterator[list[Span]]:
    complain = partial(reading.flaw, "", 0)
    if not split.layout:
        with unwrapped(split.source, complain) as (stream, layout):
            yield from LAYOUTS[layout].read(stream, reading)
    elif split.data is not None:
        yield from LAYOUTS[split.layout].read(io.BytesIO(split.data), reading)
        for cause in split.flaws:
            complain(cause)
    else:
        with split.source.open(buffer=0) as file:
            yield from LAYOUTS[split.layout].read(_range_of(file, split), reading)


def _range_of(file: IO[bytes], split: Split) -> IO[bytes]:
    def blocks() -> Iterator[bytes]:
        left = sys.maxsize if split.end is None else split.end - split.start
        while left and (block := file.read(min(left, _BLOCK_BYTES))):
            left -= len(block)
            yield block
        if file.tell() < (split.end or split.source.size):
            raise InputError(f"{split.source.name}: it shrank or was rotated while being read")

    file.seek(split.start)
    if split.end is not None and split.end - split.start <= _BLOCK_BYTES:
        return io.BytesIO(b"".join(blocks()))  # spares a copy
    return io.BufferedReader(compression.Chunks(blocks()), MIB)


def read_all(
    sources: list[InputFile], prefilter: Prefilter, problems: list[Problem] | None = None
) -> Iterator[Span]:
    """Every wanted span in turn. With `problems`, it also accounts for what was unreadable."""
    readings = [(source, 0, ReadState(prefilter)) for source in sources]
    for source, _, reading in readings:
        for spans in read(Split(source), reading):
            yield from spans
    if problems is not None:
        problems += summarize(readings)[1]
