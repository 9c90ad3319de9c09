"""The first table: each ratio beside what it must reach and what it aims for."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .contenders import analyze, duckdb, imports
from .inputs import Input
from .measure import run, side_by_side
from .table import Cells, Row, short

COLUMNS = {
    "Benchmark": 46,
    "Measured": 9,
    "Against": 15,
    "Result": 7,
    "Must reach": 16,
    "Aim": 14,
}
# Short measurements are the noisiest, and more of them cost little.
_MORE_RUNS = 5


def rows(folder: Path, spans: int) -> list[Row]:
    mixed, dense = Input(folder, "mixed", spans), Input(folder, "dense", spans)
    calls = max(100, spans // 100)
    return [
        Row("mixed", [mixed], partial(_against_duckdb, 1.0, 0.5)),
        Row("dense", [dense], partial(_against_duckdb, 1.5, 1.0)),
        Row("scale-mixed", [mixed, Input(folder, "mixed", 10 * spans)], _scale),
        Row("scale-dense", [dense, Input(folder, "dense", 10 * spans)], _scale),
        Row("write", [], partial(_write, "sdk", calls)),
        Row("write-no-sdk", [], partial(_write, "none", calls)),
        Row("start-up", [Input(folder, "dense", 10)], _start_up),
    ]


def _judged(value: float, *limits: float, unit: str = "") -> list[str]:
    return [f"<= {limit}{unit} {'met' if value <= limit else 'missed'}" for limit in limits]


def _ratio(label: str, ours: float, theirs: float, unit: str, must: float, aim: float) -> Cells:
    values = (f"{ours:.2f} {unit}", f"{theirs:.2f} {unit}", f"{ours / theirs:.2f}")
    return [label, *values, *_judged(ours / theirs, must, aim)]


def _against_duckdb(must: float, aim: float, runs: int, given: Input) -> Iterator[Cells]:
    ours, theirs = side_by_side(runs, partial(analyze, given), partial(duckdb, given))
    label = f"analyze --json / DuckDB, {short(given.spans)} {given.shape}"
    yield _ratio(label, ours.seconds, theirs.seconds, "s", must, aim)


def _scale(runs: int, small: Input, large: Input) -> Iterator[Cells]:
    less, more = side_by_side(runs, *(partial(analyze, i, memory=True) for i in (small, large)))
    label = f"time, {short(large.spans)} / {short(small.spans)} {large.shape}"
    yield _ratio(label, more.seconds, less.seconds, "s", 11, 10)
    yield [
        f"peak memory of all processes, {short(large.spans)} {large.shape}",
        f"{more.megabytes:.0f} MB",
        f"{less.megabytes:.0f} MB at {short(small.spans)}",
        f"{more.megabytes:.0f} MB",
        *_judged(more.megabytes, 500, 250, unit=" MB"),
    ]


def _write(mode: str, calls: int, runs: int) -> Iterator[Cells]:
    words = [mode, str(calls), str(runs * _MORE_RUNS)]
    output = run([sys.executable, "-m", "benchmarks.overhead", *words])[1]
    ours, theirs = (seconds * 1e6 for seconds in json.loads(output))
    if mode == "sdk":
        yield _ratio("@write / a hand-written SDK span", ours, theirs, "us", 1.25, 1.0)
    else:
        yield _ratio("@write with no SDK / a no-op span", ours, theirs, "us", 1.0, 0.5)


def _start_up(runs: int, tiny: Input) -> Iterator[Cells]:
    ours, theirs = side_by_side(runs * _MORE_RUNS, partial(analyze, tiny), imports)
    label = "tiny file / importing pydantic, typer and rich"
    yield _ratio(label, ours.seconds * 1e3, theirs.seconds * 1e3, "ms", 2.5, 1.5)
