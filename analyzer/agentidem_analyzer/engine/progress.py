"""How far a large analysis has got."""

from collections.abc import Callable

from .rows import Stage

# The work done, the work in all, and what is happening.
Progress = Callable[[int, int, str], None]

_READING_SHARE = 0.8


class Meter:
    def __init__(self, total_bytes: int, show: Progress | None) -> None:
        self._total = max(1, total_bytes)
        self._show = show or (lambda *_: None)
        self._read = 0
        self._checked = 0.0

    def read(self, size: int) -> None:
        self._read += size
        self._update(f"read {self._read / 1e6:,.0f} MB")

    def reduced(self, stage: Stage, of_tasks: int) -> None:
        self._read = self._total
        self._checked += 1 / of_tasks / len(Stage)
        self._update(f"checking {stage}")

    def _update(self, label: str) -> None:
        read = min(1, self._read / self._total)
        self._show(
            round(1000 * (_READING_SHARE * read + (1 - _READING_SHARE) * self._checked)),
            1000,
            label,
        )
