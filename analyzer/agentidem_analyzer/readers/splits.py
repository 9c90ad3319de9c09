"""Dividing the input into splits that can be read apart, and reading one."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import InputError
from ..model import Span
from . import text
from .reading import Reading, Sieve
from .sources import Source


@dataclass(frozen=True)
class Split:
    source: Source
    order: int = 0


def plan(sources: list[Source]) -> Iterator[list[Split]]:
    """The work of the map stage, a list of splits for each task."""
    for source in sources:
        yield [Split(source)]


def read(split: Split, reading: Reading) -> Iterator[list[Span]]:
    try:
        with split.source.open() as stream:
            yield from text.read(stream, reading)
    except OSError as error:
        raise InputError(f"{split.source.name}: {error.strerror or error}") from None


def read_all(sources: list[Source], sieve: Sieve) -> Iterator[Span]:
    """Every wanted span in turn, for a second look at input that has been accounted for."""
    for task in plan(sources):
        for split in task:
            for spans in read(split, Reading(sieve)):
                yield from spans
