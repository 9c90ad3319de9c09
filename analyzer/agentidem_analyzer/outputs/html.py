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
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from agentidem_otel import attributes as attr

from ..checks.findings import plural
from ..report import CaseResult, Finding, OperationRecord, Report, SuiteReport
from . import text

_ENTRIES_ON_A_PAGE = 25
_ENTRIES_IN_A_PACK = 200
_FIRST_TIME_COLUMN = 2  # a timeline's first column holds the labels of its rows
_WORST_FIRST = ("ERROR", "unsafe", "WARNING", "inconclusive", "INFO", "safe")


@dataclass(frozen=True, kw_only=True)
class _TimelineCell:
    """An operation's place in a timeline, which is a CSS grid."""

    operation: OperationRecord
    delivery: int
    row: int
    # The grid lines that it lies between.
    start: int
    end: int
    # It began while another was in flight.
    overlaps: bool
    # Its success may be an earlier attempt's effect, and not a further one.
    repeats: bool


class _Track(NamedTuple):
    """A row of a timeline. A delivery has one for each operation that it has in flight at once."""

    delivery: int
    number: int


class _IndexRow(NamedTuple):
    """What the page's filters know of an entry. report.js reads the fields in this order."""

    level: str
    codes: list[str]
    accepted: bool
    searched_text: str


class _NumberedCase(NamedTuple):
    # Its place among the page's entries.
    number: int
    run: CaseResult


@dataclass(frozen=True, kw_only=True)
class _Grid:
    """A suite's overview: each case under the scenario and the operation of its first fault."""

    rows: list[str]
    columns: list[str]
    cells: dict[tuple[str, str], list[_NumberedCase]]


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
    levels = Counter(row.level for row in index)
    style, script = _asset("report.css"), _asset("report.js")
    return environment.get_template("report.html").render(
        report=report,
        grid=grid,
        total=len(entries),
        first=drawn(0, _ENTRIES_ON_A_PAGE),
        page=_ENTRIES_ON_A_PAGE,
        pack_size=_ENTRIES_IN_A_PACK,
        packs=[
            _pack(drawn(first, _ENTRIES_IN_A_PACK))
            for first in range(0, len(entries), _ENTRIES_IN_A_PACK)
        ],
        index=_pack(index),
        levels={level: levels[level] for level in _WORST_FIRST if levels[level]},
        codes=Counter(code for row in index for code in row.codes),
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
    environment.globals |= {"text": text, "plural": plural, "timeline_of": _timeline}
    environment.filters |= {"clock": text.clock, "duration": _duration, "shell": shlex.quote}
    environment.tests["web_address"] = lambda link: bool(re.match("(?i)https?://", link or ""))
    return environment


def _shown(value: object) -> object:
    """Spell out control characters in every value that a template prints, so none is missed."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return text.visible(str(value)) if is_text else value


def _asset(name: str) -> Markup:
    return Markup((files(__package__) / "templates" / name).read_text(encoding="utf-8"))


def _hash(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _pack(data: object) -> Markup:
    """Gzipped JSON in base64, which has no character that could end the element that holds it."""
    return Markup(base64.b64encode(gzip.compress(json.dumps(data).encode(), 6, mtime=0)).decode())


def _index_row(entry: Finding | CaseResult) -> _IndexRow:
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
    codes = sorted({text.visible(each.code) for each in findings})
    return _IndexRow(level=level, codes=codes, accepted=accepted, searched_text=searched)


def _grid(report: SuiteReport, runs: list[CaseResult]) -> _Grid:
    cells = defaultdict(list)
    for number, run in enumerate(runs):
        cells[run.case.scenario, text.target_of(run.case)].append(_NumberedCase(number, run))
    in_order = sorted(report.runs, key=lambda run: run.case.operation_index or 0)
    columns = dict.fromkeys(text.target_of(run.case) for run in in_order)
    rows = [report.baseline.case.scenario, *report.coverage.scenarios]
    rows += [scenario for scenario, _ in cells]
    return _Grid(
        rows=list(dict.fromkeys(rows)),
        # The column with no name, for faults that strike no one operation, comes last.
        columns=sorted(columns, key=lambda column: not column),
        cells=dict(cells),
    )


def _timeline(operations: list[OperationRecord]) -> list[_TimelineCell]:
    lines = _grid_lines(operations)
    busy_until: dict[_Track, int] = {}
    tracks = []
    for delivery, (start, end) in zip(text.deliveries_of(operations), lines, strict=True):
        track = _Track(delivery=delivery, number=0)
        while busy_until.get(track, 0) > start:
            track = _Track(delivery=delivery, number=track.number + 1)
        busy_until[track] = end
        tracks.append(track)
    rows = {track: row for row, track in enumerate(sorted(busy_until), 1)}
    return [
        _TimelineCell(
            operation=operations[number],
            delivery=track.delivery,
            row=rows[track],
            start=start,
            end=end,
            overlaps=any(began < start < ended for began, ended in lines),
            repeats=any(_repeats(operations[number], each) for each in operations[:number]),
        )
        for number, (track, (start, end)) in enumerate(zip(tracks, lines, strict=True))
    ]


def _grid_lines(operations: list[OperationRecord]) -> list[tuple[int, int]]:
    """The grid lines at which each operation starts and ends.

    Each start and each end takes one column, in order of time. Drawn to scale, a day's wait
    between two calls would hide the calls.
    """
    moments = []
    for number, each in enumerate(operations):
        moments.append((each.start_us, number, False))
        moments.append((max(each.start_us, each.end_us), number, True))
    starts, ends = {}, {}
    for column, (_, number, is_end) in enumerate(sorted(moments), _FIRST_TIME_COLUMN):
        if is_end:
            ends[number] = column + 1  # the line to the right of its column
        else:
            starts[number] = column
    return [(starts[number], ends[number]) for number in range(len(operations))]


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
