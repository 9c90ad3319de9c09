"""The first table: each cost beside what it is compared with, and our target for it."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from .clients import CONTRIB
from .contenders import analyze, duckdb, imports
from .inputs import Input
from .measure import run, side_by_side
from .serving import CLIENTS
from .suite_cost import side_by_side_costs
from .table import Line, Row, short

COLUMNS = ["Benchmark", "Measured", "Against", "Ratio"]
# Short measurements are the noisiest, and more of them cost little.
_MORE_RUNS = 5
# Turns of a few milliseconds, so that a busy spell of the machine falls on both sides.
_MANY_TURNS = 100
_FORMATS = {"protobuf": ("binpb", "protobuf"), "journal": ("journal", "our journal")}
_INVARIANT = ["--invariants", "benchmarks.rules"]


@dataclass(frozen=True, kw_only=True)
class Target:
    """Two upper limits: one that must be reached, and one to aim for."""

    must: float
    aim: float

    def compare(self, value: float) -> str:
        def outcome(limit: float) -> str:
            return f"{limit:g} {'met' if value <= limit else 'MISSED'}"

        return f"{value:.2f}; target {outcome(self.must)}, aim {outcome(self.aim)}"


# By the shape of the input: what the table calls it, and the target.
_AGAINST_DUCKDB = {
    "hooks": ("recorded with no edit", Target(must=0.8, aim=0.5)),
    "openinference": ("recorded tool spans with a rule", Target(must=1.0, aim=0.5)),
    "everything": ("recorded with every instrumentation", Target(must=1.5, aim=1.0)),
    "tools": ("generated tool spans with a rule", Target(must=1.0, aim=0.5)),
    "mixed": ("mixed", Target(must=0.8, aim=0.5)),
    "dense": ("dense", Target(must=0.6, aim=0.5)),
}
_ANOTHER_FORMAT = Target(must=1.5, aim=1.0)
_AGAINST_PURE_PYTHON = Target(must=0.5, aim=0.25)
_PURE_PYTHON = Target(must=3.0, aim=2.0)
_HOT_IDENTITY = Target(must=2, aim=1.5)
_TEST_COMMAND = Target(must=2, aim=1.2)
_TEN_TIMES_THE_INPUT = Target(must=11, aim=10)
_MEGABYTES = Target(must=300, aim=250)
_WRITE = Target(must=1.2, aim=1.0)
_WRITE_WITH_NO_SDK = Target(must=1.0, aim=0.5)
_HOOK = Target(must=1.1, aim=0.75)
_LEAST_THROUGHPUT = 0.9
_HOLD_IN_MS = Target(must=5, aim=2)
_START_UP = Target(must=2.5, aim=1.5)


def rows(folder: Path, spans: int, frameworks: str) -> list[Row]:
    mixed, dense = Input(folder, "mixed", spans), Input(folder, "dense", spans)
    calls = max(10, spans // 2000)
    return [
        *(Row(each, [Input(folder, each, spans)], _against_duckdb) for each in _AGAINST_DUCKDB),
        *(
            Row(
                f"{name}-{each.shape}",
                [each, replace(each, format=suffix)],
                partial(_format, label),
            )
            for name, (suffix, label) in _FORMATS.items()
            for each in (mixed, dense)
        ),
        Row("grace", [dense], partial(_pure, "dense with `--grace`", ["--grace", "1m"])),
        Row("at-most-once", [dense], partial(_pure, "dense with `at_most_once`", _INVARIANT)),
        Row("pure", [dense], _pure_against_duckdb),
        Row("hot-identity", [Input(folder, "identity", spans), dense], _hot_identity),
        Row("scale-mixed", [mixed, Input(folder, "mixed", 10 * spans)], _scale),
        Row("scale-dense", [dense, Input(folder, "dense", 10 * spans)], _scale),
        Row("test", [], partial(_test_command, frameworks)),
        Row("write", [], partial(_write, "sdk", calls)),
        Row("write-no-sdk", [], partial(_write, "none", calls)),
        Row("clients", [], partial(_clients, max(2, spans // 20_000))),
        Row("serving", [], partial(_serving, max(1, spans // 150_000))),
        Row("loop-hold", [], _loop_hold),
        Row("start-up", [Input(folder, "dense", 10)], _start_up),
    ]


def ratio(label: str, ours: float, theirs: float, unit: str, target: Target) -> Line:
    cells = [label, f"{ours:.2f} {unit}", f"{theirs:.2f} {unit}", f"{ours / theirs:.2f}"]
    return Line(cells, target.compare(ours / theirs))


def _against_duckdb(runs: int, given: Input) -> Iterator[Line]:
    ours, theirs = side_by_side(runs, partial(analyze, given), partial(duckdb, given))
    gigabytes = given.path.stat().st_size / 1e9
    shape, target = _AGAINST_DUCKDB[given.shape]
    label = f"`analyze --json` ÷ DuckDB, {short(given.spans)} spans, {shape} ({gigabytes:.1f} GB)"
    yield ratio(label, ours.seconds, theirs.seconds, "s", target)


def _format(label: str, runs: int, lines: Input, other: Input) -> Iterator[Line]:
    inputs = (other, lines)
    costs = side_by_side(runs, *(partial(analyze, each) for each in inputs))
    ours, theirs = (x.seconds / y.truth.spans * 1e6 for x, y in zip(costs, inputs, strict=True))
    label = f"time per span, {lines.shape}: {label} ÷ JSON lines"
    yield ratio(label, ours, theirs, "µs", _ANOTHER_FORMAT)


def _pure(label: str, options: list[str], runs: int, given: Input) -> Iterator[Line]:
    sides = (partial(analyze, given, *options, pure=pure) for pure in (False, True))
    ours, theirs = side_by_side(runs, *sides)
    label = f"compiled ÷ pure Python, {short(given.spans)} spans, {label}"
    yield ratio(label, ours.seconds, theirs.seconds, "s", _AGAINST_PURE_PYTHON)


def _pure_against_duckdb(runs: int, given: Input) -> Iterator[Line]:
    ours, theirs = side_by_side(runs, partial(analyze, given, pure=True), partial(duckdb, given))
    label = f"pure Python ÷ DuckDB, {short(given.spans)} spans, {given.shape}"
    yield ratio(label, ours.seconds, theirs.seconds, "s", _PURE_PYTHON)


def _hot_identity(runs: int, hot: Input, dense: Input) -> Iterator[Line]:
    ours, theirs = side_by_side(runs, partial(analyze, hot), partial(analyze, dense))
    label = f"one identity ÷ dense, {short(hot.spans)} spans"
    yield ratio(label, ours.seconds, theirs.seconds, "s", _HOT_IDENTITY)


def _test_command(python: str, runs: int) -> Iterator[Line]:
    label = "`test` on the LangGraph example: the command ÷ `test_agent` in one process"
    yield ratio(label, *side_by_side_costs(python, runs), "s", _TEST_COMMAND)


def _scale(runs: int, small: Input, large: Input) -> Iterator[Line]:
    less, more = side_by_side(runs, *(partial(analyze, i, memory=True) for i in (small, large)))
    sizes = f"{short(large.spans)} spans ÷ {short(small.spans)}, {large.shape}"
    yield ratio(f"time for {sizes}", more.seconds, less.seconds, "s", _TEN_TIMES_THE_INPUT)
    megabytes = [f"{more.megabytes:.0f} MB", f"{less.megabytes:.0f} MB"]
    yield Line(
        [f"peak memory for {sizes}", *megabytes, f"{more.megabytes / less.megabytes:.2f}"],
        _MEGABYTES.compare(more.megabytes),
    )


def _write(mode: str, calls: int, runs: int) -> Iterator[Line]:
    words = [mode, str(calls), str(runs * _MANY_TURNS)]
    output = run([sys.executable, "-m", "benchmarks.overhead", *words])[1]
    ours, theirs = (seconds * 1e6 for seconds in json.loads(output))
    if mode == "sdk":
        label = "a `@write` call ÷ a plain span that is handed the same attributes"
        yield ratio(label, ours, theirs, "µs", _WRITE)
    else:
        label = "a `@write` call with no SDK ÷ a no-op span"
        yield ratio(label, ours, theirs, "µs", _WRITE_WITH_NO_SDK)


def _clients(rounds: int, runs: int) -> Iterator[Line]:
    for client in CONTRIB:
        output = run([sys.executable, "-m", "benchmarks.clients", client, str(rounds * runs)])[1]
        ours, theirs = (seconds * 1e6 for seconds in json.loads(output))
        label = f"CPU time added to a POST by {client}: our hook ÷ the contrib instrumentation"
        yield ratio(label, ours, theirs, "µs", _HOOK)


def _serving(rounds: int, runs: int) -> Iterator[Line]:
    for client in CLIENTS:
        output = run([sys.executable, "-m", "benchmarks.serving", client, str(rounds * runs)])[1]
        ours, theirs = json.loads(output)
        label = f"an async server's throughput with {client}: our journal and hooks ÷ contrib's"
        cells = [label, f"{ours:.0f}/s", f"{theirs:.0f}/s", f"{ours / theirs:.2f}"]
        is_met = ours / theirs >= _LEAST_THROUGHPUT
        yield Line(
            cells, f"{cells[-1]}; target {_LEAST_THROUGHPUT} {'met' if is_met else 'MISSED'}"
        )


def _loop_hold(runs: int) -> Iterator[Line]:
    holds = json.loads(run([sys.executable, "-m", "benchmarks.loop_hold", str(runs + 2)])[1])
    worst = max(holds, key=holds.get)
    label, longest = f"the longest hold of an event loop, of {len(holds)} loads", holds[worst] * 1e3
    yield Line([label, f"{longest:.2f} ms", "", ""], f"{_HOLD_IN_MS.compare(longest)} ({worst})")


def _start_up(runs: int, tiny: Input) -> Iterator[Line]:
    ours, theirs = side_by_side(runs * _MORE_RUNS, partial(analyze, tiny), imports)
    label = "`analyze` on a tiny file ÷ importing pydantic, typer and rich"
    yield ratio(label, ours.seconds, theirs.seconds, "s", _START_UP)
