"""Tables that are printed a line at a time, as their rows are measured."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .inputs import Input

Cells = Sequence[str]


@dataclass(frozen=True)
class Row:
    name: str
    inputs: Sequence[Input]
    # Given the number of runs, and then the inputs.
    measure: Callable[..., Iterator[Cells]]


def show(columns: dict[str, int], rows: Sequence[Row], runs: int) -> None:
    def line(cells: Cells) -> None:
        padded = (cell.ljust(width) for cell, width in zip(cells, columns.values(), strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)

    if rows:
        print()
        line(list(columns))
        line(["-" * width for width in columns.values()])
    for row in rows:
        for cells in row.measure(runs, *row.inputs):
            line(cells)


def short(count: int) -> str:
    return f"{count / 1e6:g}M" if count >= 1e6 else f"{count / 1e3:g}k"
