"""A report as one HTML file that loads nothing.

The first entries are plain markup. Every entry is also packed into the page, already escaped, for
the script to unpack a page at a time: so one template draws them all, and the file stays small.
"""

import base64
import gzip
import hashlib
import json
import re
import shlex
from collections import Counter, defaultdict
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from agentidem_otel import attributes as attr

from ..checks.findings import plural
from ..report import CaseResult, Finding, OperationRecord, Report, SuiteReport
from . import text

_PAGE = 25
_ENTRIES_IN_A_PACK = 200
_WORST_FIRST = ("ERROR", "unsafe", "WARNING", "inconclusive", "INFO", "safe")


@dataclass(frozen=True)
class _Step:
    """An operation's place in a timeline, in grid lines."""

    operation: OperationRecord
    delivery: int
    row: int
    start: int
    end: int
    overlaps: bool
    repeats: bool


def render(report: Report | SuiteReport) -> str:
    environment = _environment()
    parts: Any = environment.get_template("parts.html").module
    entries: list[Finding] | list[CaseResult]
    if isinstance(report, SuiteReport):
        entries = sorted(
            report.runs, key=lambda run: (_WORST_FIRST.index(run.safety), run.new_safety == "safe")
        )
        draw, grid = parts.case_entry, _grid(report, entries)
    else:
        entries = sorted(
            report.findings, key=lambda each: (each.accepted, _WORST_FIRST.index(each.severity))
        )
        draw, grid = parts.finding_entry, None

    def drawn(first: int, count: int) -> list[Markup]:
        return [draw(entries[n], n) for n in range(first, min(first + count, len(entries)))]

    index = [_index_row(entry) for entry in entries]
    levels = Counter(level for level, _, _, _ in index)
    style, script = _asset("report.css"), _asset("report.js")
    return environment.get_template("report.html").render(
        report=report,
        grid=grid,
        total=len(entries),
        first=drawn(0, _PAGE),
        page=_PAGE,
        pack_size=_ENTRIES_IN_A_PACK,
        packs=[
            _pack(drawn(first, _ENTRIES_IN_A_PACK))
            for first in range(0, len(entries), _ENTRIES_IN_A_PACK)
        ],
        index=_pack(index),
        levels={level: levels[level] for level in _WORST_FIRST if levels[level]},
        codes=Counter(code for _, codes, _, _ in index for code in codes),
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
    )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.globals |= {"text": text, "plural": plural, "steps_of": _steps}
    environment.filters |= {"clock": text.clock, "duration": _duration, "shell": shlex.quote}
    environment.tests["web_address"] = lambda link: bool(re.match("(?i)https?://", link or ""))
    return environment


def _shown(value: object) -> object:
    """Applied to every value that a template prints, so that none can be forgotten."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return text.visible(str(value)) if is_text else value


def _asset(name: str) -> Markup:
    return Markup((files(__package__) / "templates" / name).read_text(encoding="utf-8"))


def _hash(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _pack(data: object) -> Markup:
    """Base64 has no character that could end the element that holds it."""
    return Markup(base64.b64encode(gzip.compress(json.dumps(data).encode(), 6, mtime=0)).decode())


def _index_row(entry: Finding | CaseResult) -> tuple[str, list[str], bool, str]:
    """What the filters look at: the level, the codes, whether it is accepted, and the words."""
    level: str
    words: list[str | None] = []
    if isinstance(entry, Finding):
        level, findings, accepted = entry.severity, [entry], entry.accepted
    else:
        level, findings = entry.safety, entry.findings
        accepted = entry.new_safety == "safe" and not entry.safe
        words += [text.title_of(entry.case), entry.case.spec, entry.error, *entry.notes]
        words += [f"{each.name} {each.message}" for each in entry.invariants]
    for each in findings:
        words += [each.code, each.message, each.operation, each.identity, each.cause]
        words += [each.fingerprint, each.trace_id, each.environment, text.source_of(each)]
        for attempt in each.operations:
            words += [attempt.trace_id, text.details_of(attempt)]
    searched = text.visible(" ".join(dict.fromkeys(filter(None, words)))).lower()
    return level, sorted({text.visible(each.code) for each in findings}), accepted, searched


def _grid(report: SuiteReport, runs: list[CaseResult]) -> dict[str, Any]:
    """Each case and its entry's number, under the scenario and operation of its first fault."""
    cells = defaultdict(list)
    for number, run in enumerate(runs):
        cells[run.case.scenario, text.target_of(run.case)].append((number, run))
    in_order = sorted(report.runs, key=lambda run: run.case.operation_index or 0)
    columns = dict.fromkeys(text.target_of(run.case) for run in in_order)
    rows = [report.baseline.case.scenario, *report.coverage.scenarios, *(s for s, _ in cells)]
    return {
        "rows": list(dict.fromkeys(rows)),
        "columns": sorted(columns, key=lambda column: not column),
        "cells": dict(cells),
    }


def _steps(operations: list[OperationRecord]) -> list[_Step]:
    """Columns follow the order of starts and ends: to scale, a day's wait would hide the calls."""
    moments = sorted(
        (moment, number, is_end)
        for number, each in enumerate(operations)
        for is_end, moment in enumerate((each.start_us, max(each.start_us, each.end_us)))
    )
    line = {(number, is_end): at + is_end for at, (_, number, is_end) in enumerate(moments, 2)}
    deliveries = text.deliveries_of(operations)
    # A delivery takes a further row for each operation that it has in flight at once.
    busy_until: dict[tuple[int, int], int] = {}
    tracks = []
    for number, delivery in enumerate(deliveries):
        track = (delivery, 0)
        while busy_until.get(track, 0) > line[number, 0]:
            track = (delivery, track[1] + 1)
        busy_until[track] = line[number, 1]
        tracks.append(track)
    rows = {track: row for row, track in enumerate(sorted(busy_until), 1)}
    spans = [(line[number, 0], line[number, 1]) for number in range(len(operations))]
    return [
        _Step(
            operations[number],
            delivery=track[0],
            row=rows[track],
            start=start,
            end=end,
            overlaps=any(began < start < ended for began, ended in spans),
            repeats=any(_repeats(operations[number], each) for each in operations[:number]),
        )
        for number, (track, (start, end)) in enumerate(zip(tracks, spans, strict=True))
    ]


def _repeats(attempt: OperationRecord, earlier: OperationRecord) -> bool:
    """Whether a success may be the earlier one's, so must not be drawn as a further effect."""
    if (earlier.name, earlier.kind, earlier.status) != (attempt.name, attr.WRITE, attr.SUCCESS):
        return False
    if attempt.effect_id and earlier.effect_id:
        return attempt.effect_id == earlier.effect_id
    return bool(attempt.idempotency_key) and attempt.idempotency_key == earlier.idempotency_key


def _duration(microseconds: int) -> str:
    for unit, size in (("d", 86_400e6), ("h", 3_600e6), ("min", 60e6), ("s", 1e6)):
        if microseconds >= size:
            return f"{microseconds / size:,.1f} {unit}"
    return f"{microseconds / 1e3:.1f} ms"
