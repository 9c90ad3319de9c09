"""Putting the readings of all splits together: what was read, and what could not be."""

from collections import defaultdict
from collections.abc import Iterable

from ..errors import InputError
from ..model import Problem
from .read_state import MAX_PROBLEMS_KEPT, ReadState
from .sources.files import InputFile

FORMATS = "OTLP (JSON or protobuf), Jaeger, Zipkin or console exporter output"


def summarize(readings: Iterable[tuple[InputFile, int, ReadState]]) -> tuple[int, list[Problem]]:
    """The number of spans and the problems. Raises if nothing at all was readable."""
    by_source: defaultdict[InputFile, list[ReadState]] = defaultdict(list)
    for source, _, reading in sorted(readings, key=lambda each: (each[0].name, each[1])):
        by_source[source].append(reading)
    problems = [problem for item in by_source.items() for problem in _problems(*item)]
    parts = [reading for each in by_source.values() for reading in each]
    if by_source and not any(reading.records for reading in parts):
        first = next(iter(by_source))
        cause = "no spans in it" if first.size else "the file is empty"
        others = f" No spans in the {len(by_source) - 1} other files either." * (len(by_source) > 1)
        reason = problems[0] if problems else Problem(first.name, "", cause)
        raise InputError(f"{reason}.{others} Expected {FORMATS}.")
    return sum(reading.spans for reading in parts), problems


def _problems(source: InputFile, parts: list[ReadState]) -> list[Problem]:
    tolerant = any(part.among_other_output for part in parts)
    total = sum(part.flaw_counts[0] + part.flaw_counts[1] * (not tolerant) for part in parts)
    problems = [Problem(source.name, "", cause) for cause in source.lacks]
    readable = any(part.records for part in parts)
    if not readable and not total and any(part.foreign for part in parts):
        return [Problem(source.name, "", "it is JSON, but holds no spans")]
    before = {"line": 0, "byte": 0, "": 0}
    for part in parts:
        problems += [
            Problem(
                source.name,
                flaw.unit and f"{flaw.unit} {before[flaw.unit] + flaw.position}",
                flaw.cause,
            )
            for flaw in part.flaws
            if not (flaw.is_noise and tolerant)
        ]
        before["line"] += part.lines
        before["byte"] += part.bytes
    shown = MAX_PROBLEMS_KEPT if readable else 1
    if total > shown > 1:
        rest = Problem(source.name, "", f"{total - shown:,} more records cannot be read")
        return [*problems[:shown], rest]
    return problems[:shown]
