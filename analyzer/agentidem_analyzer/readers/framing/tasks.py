"""Dividing the input into tasks of about one size, at places that lie between records."""

import io
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import IO

from ..read_state import MAX_RECORD_BYTES, MIB
from ..sources.files import InputFile
from .compression import GZIP, ZSTD
from .splits import LAYOUTS, Split, unwrapped

SPLIT_BYTES = 8 * MIB

_USUAL_EXPANSION = 10
_FILE_OVERHEAD = 16 * 1024


def weight_of(source: InputFile) -> int:
    """A guess at how much there is to read, which only decides how the work is divided."""
    if source.is_remote:  # a look at each of many objects would take longer than reading them
        packed = source.name.endswith((".gz", ".zst", ".zstd"))
    else:
        with source.open(buffer=0) as file:
            head = file.read(8)
        packed = head.startswith((GZIP, ZSTD)) or head[4:] == ZSTD
    return source.size * (_USUAL_EXPANSION if packed else 1) + _FILE_OVERHEAD


def tasks(
    weights: dict[InputFile, int], task_bytes: int, *, for_cluster: bool = False
) -> Iterator[list[Split]]:
    """With `for_cluster`, a split carries content only if no other machine could open its file."""
    task: list[Split] = []
    size = 0
    for source, weight in weights.items():
        for split in _splits(
            source, weight, task_bytes if for_cluster else SPLIT_BYTES, for_cluster
        ):
            task.append(split)
            size += split.weight
            if size >= task_bytes or split.data is not None:
                yield task
                task, size = [], 0
    if task:
        yield task


def _splits(source: InputFile, weight: int, step: int, for_cluster: bool) -> Iterator[Split]:
    must_send = for_cluster and source.is_temporary
    if weight <= step and not must_send:
        yield Split(source, weight=weight)
        return
    flaws: list[str] = []
    with unwrapped(source, flaws.append) as (stream, layout):
        if stream.seekable() and not flaws and not must_send:
            yield from _ranges(Split(source, layout=layout), stream, weight, step)
        elif for_cluster and not must_send:
            yield Split(source, weight=weight)
        else:
            # One compressed stream can only be unpacked from its start, so that happens here.
            order = 0
            for order, block in enumerate(_blocks(stream, layout, step)):
                yield Split(source, order, layout, data=block, weight=len(block))
            yield Split(source, order + 1, layout, data=b"", flaws=tuple(flaws))


def _ranges(whole: Split, file: IO[bytes], weight: int, step: int) -> Iterator[Split]:
    size, start = whole.source.size, 0
    expansion = max(1, weight // size)
    for order in count():
        at_least = start + max(1, step // expansion)
        cut = LAYOUTS[whole.layout].next_cut(file, start, at_least) if at_least < size else None
        # The last has no end: a live file may have grown, and is then read to a record's end.
        yield replace(
            whole, order=order, start=start, end=cut, weight=((cut or size) - start) * expansion
        )
        if cut is None:
            return
        start = cut


def _blocks(stream: IO[bytes], layout: str, step: int) -> Iterator[bytes]:
    data = b""
    while more := stream.read(max(step, len(data))):
        data += more
        cut = LAYOUTS[layout].next_cut(io.BytesIO(data), 0, len(data) - max(1, step // 8))
        if cut is None and len(data) > 2 * step:
            cut = LAYOUTS[layout].next_cut(io.BytesIO(data), 0, step // 2)
        if cut is None and len(data) > MAX_RECORD_BYTES:
            cut = len(data)  # no record is this long, and the reader will say so
        if cut:
            yield data[:cut]
            data = data[cut:]
    yield data
