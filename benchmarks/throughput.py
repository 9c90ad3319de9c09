"""The second table: other formats and skewed inputs, on one core and on all."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .contenders import analyze
from .formats import SPANS_PER_SMALL_FILE
from .inputs import Input
from .measure import side_by_side
from .table import Line, Row

COLUMNS = ["Input", "Spans", "`--jobs 1`", "All cores"]
_FORMATS = {
    "json": ("jsonl", "JSON lines"),
    "gzip": ("jsonl.gz", "one gzip file"),
    "zstd": ("zst", "the Collector's per-message zstd"),
    "folder": ("folder", f"a folder of {SPANS_PER_SMALL_FILE}-span files"),
}
_SKEWS = {"identity": "one identity, written every time", "trace": "one trace"}


def rows(folder: Path, spans: int) -> list[Row]:
    formats = [
        Row(name, [Input(folder, "mixed", spans, suffix)], partial(_times, label))
        for name, (suffix, label) in _FORMATS.items()
    ]
    # Two sizes show whether the time grows faster than the input.
    skews = [
        Row(name, [Input(folder, name, spans * n) for n in (1, 5)], partial(_times, label))
        for name, label in _SKEWS.items()
    ]
    return [*formats, *skews]


def _times(label: str, runs: int, *inputs: Input) -> Iterator[Line]:
    for given in inputs:
        one, every = side_by_side(
            runs, partial(analyze, given, "--jobs", "1"), partial(analyze, given)
        )
        times = [f"{one.seconds:.2f} s", f"{every.seconds:.2f} s"]
        yield Line([label, f"{given.truth.spans:,}", *times])
