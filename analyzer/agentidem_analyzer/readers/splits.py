"""Dividing the input into splits that can be read apart, and reading one."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from ..errors import InputError
from ..model import Problem, Span
from . import account, compression, frames, otlp_protobuf, text
from .reading import Reading, Sieve
from .sources import Source

_LAYOUTS = {"text": text, "frames": frames, "protobuf": otlp_protobuf}
_MAX_LAYERS = 3
_HEAD_BYTES = 1024
_ARCHIVES = {b"PK\x03\x04": "zip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"7z\xbc\xaf": "7z"}


@dataclass(frozen=True)
class Split:
    source: Source
    order: int = 0


def plan(sources: list[Source]) -> Iterator[list[Split]]:
    """The work of the map stage, a list of splits for each task."""
    for source in sources:
        yield [Split(source)]


@contextmanager
def _unwrapped(source: Source, complain: compression.Complain) -> Iterator[tuple[IO[bytes], str]]:
    """A source's content, and how its records are laid out."""
    try:
        with source.open() as stream:
            head = stream.read(_HEAD_BYTES)
            stream.seek(0)
            for _ in range(_MAX_LAYERS):
                inner = compression.decoded(
                    stream, head, compression.allowance(source.size), complain
                )
                if inner is None:
                    break
                stream, head = inner, inner.peek(_HEAD_BYTES)[:_HEAD_BYTES]
            archive = next(
                (name for sign, name in _ARCHIVES.items() if head.startswith(sign)), None
            )
            if archive or head[257:262] == b"ustar":
                complain(f"it is a {archive or 'tar'} archive; unpack it first")
                stream = io.BytesIO()
            yield stream, _layout_of(head)
    except OSError as error:
        raise InputError(f"{source.name}: {error.strerror or error}") from None


def _layout_of(head: bytes) -> str:
    if otlp_protobuf.starts_request(head):
        return "protobuf"
    return "frames" if frames.starts_frame(head) else "text"


def read(split: Split, reading: Reading) -> Iterator[list[Span]]:
    with _unwrapped(split.source, lambda cause: reading.flaw("", 0, cause)) as (stream, layout):
        yield from _LAYOUTS[layout].read(stream, reading)


def read_all(
    sources: list[Source], sieve: Sieve, problems: list[Problem] | None = None
) -> Iterator[Span]:
    """Every wanted span in turn. With `problems`, it also accounts for what was unreadable."""
    readings = [(source, 0, Reading(sieve)) for source in sources]
    for source, _, reading in readings:
        for spans in read(Split(source), reading):
            yield from spans
    if problems is not None:
        problems += account.settle(readings)[1]
