"""The second table: other formats and skewed inputs, on one core and on all."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .contenders import analyze
from .formats import SPANS_PER_SMALL_FILE
from .inputs import Input
from .measure import side_by_side
from .table import Cells, Row

COLUMNS = {"Input": 34, "Spans": 9, "--jobs 1": 8, "spans/s": 9, "All cores": 9, "spans/s ": 9}
_FORMATS = {
    "json": ("jsonl", "JSON lines"),
    "protobuf": ("binpb", "length-prefixed protobuf"),
    "gzip": ("jsonl.gz", "one gzip file"),
    "zstd": ("zst", "the Collector's per-message zstd"),
    "folder": ("folder", f"a folder of {SPANS_PER_SMALL_FILE}-span files"),
}
_SKEWS = {"identity": "one identity, written every time", "trace": "one trace"}


def rows(folder: Path, spans: int) -> list[Row]:
    formats = [
        Row(name, [Input(folder, "mixed", spans, suffix)], partial(_rates, label))
        for name, (suffix, label) in _FORMATS.items()
    ]
    tools = Row("tools", [Input(folder, "tools", spans)], partial(_rates, "tool spans, --write"))
    # Linear work keeps its rate as the input grows.
    skews = [
        Row(name, [Input(folder, name, spans * n) for n in (1, 2, 5)], partial(_rates, label))
        for name, label in _SKEWS.items()
    ]
    return [*formats, tools, *skews]


def _rates(label: str, runs: int, *inputs: Input) -> Iterator[Cells]:
    for given in inputs:
        spans = given.truth.spans
        cells = [label, f"{spans:,}"]
        sides = partial(analyze, given, "--jobs", "1"), partial(analyze, given)
        for cost in side_by_side(runs, *sides):
            cells += [f"{cost.seconds:.2f} s", f"{spans / cost.seconds:,.0f}"]
        yield cells
