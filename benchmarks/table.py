"""Markdown tables that are printed a line at a time, as their rows are measured."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .inputs import Input


@dataclass(frozen=True)
class Line:
    cells: Sequence[str]
    # For maintainers, so it is no part of the table.
    against_target: str = ""


@dataclass(frozen=True)
class Row:
    name: str
    inputs: Sequence[Input]
    # Given the number of runs, and then the inputs.
    measure: Callable[..., Iterator[Line]]


def show(columns: Sequence[str], rows: Sequence[Row], runs: int) -> list[Line]:
    if rows:
        print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    lines = []
    for row in rows:
        for given in row.inputs:
            given.warm_up()
        for line in row.measure(runs, *row.inputs):
            print(f"| {' | '.join(line.cells)} |", flush=True)
            lines.append(line)
    return lines


def short(count: int) -> str:
    return f"{count / 1e6:g}M" if count >= 1e6 else f"{count / 1e3:g}k"
