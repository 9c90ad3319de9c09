"""A report as one HTML file that loads nothing.

The bugs and the first entries are plain markup. Every finding and case is also packed into the
page, already escaped, for the script to unpack as it is needed: so one template draws them all, and
the file stays small.
"""

import base64
import gzip
import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from itertools import chain, islice
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from ..checks.findings import plural, sharing_the_work
from ..model.report import (
    SEVERITIES,
    CaseResult,
    Finding,
    Report,
    SuiteReport,
    fingerprint_of,
    simplest_first,
)
from . import text, timeline, triage
from .csv import Table

_ENTRIES_ON_A_PAGE = 25
_ENTRIES_IN_A_PACK = 200
_OPTION = re.compile(r"(?<!\S)--[a-z][a-z-]{1,24}")
_WORST_FIRST = ("unsafe", "inconclusive", "safe")


@dataclass(frozen=True, kw_only=True)
class _Entry:
    """A line of the page's list: a finding, and under `test` the run that it is of."""

    # The same in every report that has it, so that a link to it lasts.
    id: str
    finding: Finding
    run: CaseResult | None


def render(report: Report | SuiteReport) -> str:
    entries, table, bugs = _entries(report), Table(report), triage.bugs_of(report)
    runs = report.runs if isinstance(report, SuiteReport) else []
    ids = {id(each.finding): each.id for each in entries}
    environment = _environment()
    environment.globals["finding_id"] = lambda finding: ids[id(finding)]
    parts: Any = environment.get_template("parts.html").module
    # Each one's markup, and a finding's row of CSV. The cases follow the findings.
    packed = chain(
        ([parts.entry(each), table.row(each.finding, each.run)] for each in entries),
        ([parts.case(run), ""] for run in runs),
    )
    writes = report.writes if isinstance(report, SuiteReport) else []
    destinations = {each.name: each.destination for each in writes}
    index = [_index_row(each, destinations) for each in entries]
    style, script = _asset("report.css"), _asset("report.js")
    return environment.get_template("report.html").render(
        report=report,
        is_a_suite=isinstance(report, SuiteReport),
        bugs=bugs,
        breaches=triage.breaches_of(report),
        doubts=list(triage.doubts_of(report, bugs)),
        grid=_grid(report) if isinstance(report, SuiteReport) else None,
        by_spec={run.case.spec: run for run in runs},
        total=len(entries),
        first=[parts.entry(each) for each in entries[:_ENTRIES_ON_A_PAGE]],
        first_cases=[parts.case(run) for run in _worst_first(runs)[:_ENTRIES_ON_A_PAGE]],
        page=_ENTRIES_ON_A_PAGE,
        pack_size=_ENTRIES_IN_A_PACK,
        packs=list(map(_pack, iter(lambda: list(islice(packed, _ENTRIES_IN_A_PACK)), []))),
        index=_pack({"entries": index, "cases": list(map(case_id, runs)), "header": table.header}),
        choices={
            name: _choices(index, name)
            for name in ("level", "code", "operation", "cause", "service")
        },
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
    )


def case_id(run: CaseResult) -> str:
    return f"case-{fingerprint_of(run.case.spec)}"


def _entries(report: Report | SuiteReport) -> list[_Entry]:
    entries = []
    # One write has several findings where `--window` or its scope divides it.
    times: Counter[str] = Counter()
    for each in simplest_first(report.runs) if isinstance(report, SuiteReport) else [report]:
        run = each if isinstance(each, CaseResult) else None
        for finding in each.findings:
            name = f"f-{finding.fingerprint}" + (f"-{case_id(run)}" if run else "")
            times[name] += 1
            name += f"-{times[name]}" * (times[name] > 1)
            entries.append(_Entry(id=name, finding=finding, run=run))

    def rank(entry: _Entry) -> tuple[bool, bool, int]:
        found = entry.finding
        return found.severity == "INFO", found.accepted, SEVERITIES.index(found.severity)

    return sorted(entries, key=rank)


def _index_row(entry: _Entry, destinations: Mapping[str, str | None]) -> dict[str, Any]:
    """What the page's filters know of an entry. Each list is named after its filter."""
    it, run = entry.finding, entry.run
    # A test has one service, and whatever name the SDK gave it.
    service = None if run else it.service
    words = [it.code, it.message, it.cause, it.fingerprint, it.operation, it.identity]
    words += [it.service, it.version, it.environment, it.invocation_id, text.source_of(it)]
    words += [*text.attributes_of(it).values(), *text.held_in(it).values(), *it.all_trace_ids]
    for each in it.operations:
        words += [each.name, each.invocation_id, text.details_of(each)]
    if run:
        words += [text.title_of(run.case), run.case.spec, run.error]
        # A place that is all of one write has no row but that write's.
        has_a_row = it.operation in destinations
        others = sharing_the_work(it) if has_a_row else [each.name for each in it.operations]
        words += map(destinations.get, [it.operation or "", *others])
    _, ended = it.attempted_us

    def listed(*values: str | None) -> list[str]:
        return sorted({text.visible(each) for each in values if each})

    return {
        "id": entry.id,
        "level": [it.severity],
        "accepted": ["yes" if it.accepted else "no"],
        "code": listed(it.code),
        "operation": listed(it.operation),
        "cause": listed(it.cause),
        "service": listed(service),
        "identity": listed(it.identity, *chain(*it.all_attributes.values())),
        "time": None if run or ended is None else ended // 1000,
        "words": text.visible(" ".join(dict.fromkeys(filter(None, words)))).lower(),
    }


def _choices(index: list[dict[str, Any]], name: str) -> list[str]:
    """In the order of the entries, so the worst first."""
    return list(dict.fromkeys(value for row in index for value in row[name]))


def _worst_first(runs: list[CaseResult]) -> list[CaseResult]:
    return sorted(runs, key=lambda run: (_WORST_FIRST.index(run.safety), len(run.case.faults)))


def _grid(report: SuiteReport) -> dict[str, list[CaseResult]]:
    """The cases by the scenario of their first fault, the worst and the simplest first."""
    rows = defaultdict(list)
    for run in report.runs:
        rows[run.case.scenario].append(run)
    return {scenario: _worst_first(runs) for scenario, runs in rows.items()}


def render_index(pages: Mapping[str, tuple[str, SuiteReport]], errors: Mapping[str, str]) -> str:
    """For several suites. By name, each one's own file beside its report; or why it has none."""
    template = _environment().get_template("suites.html")
    return template.render(pages=pages, errors=errors)


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.globals |= {
        "text": text,
        "timeline": timeline,
        "plural": plural,
        "case_id": case_id,
        "SEVERITIES": SEVERITIES,
    }
    environment.filters |= {"clock": text.clock, "duration": _duration, "visible": text.visible}
    environment.filters["advice"] = _advice
    environment.tests["web_address"] = lambda link: bool(re.match("(?i)https?://", link or ""))
    return environment


def _shown(value: object) -> object:
    """Spell out control characters in every value that a template prints, so none is missed."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return text.visible(str(value)) if is_text else value


def _advice(words: str) -> Markup:
    """A browser would break a line after an option's dashes."""
    shown = str(escape(text.visible(words)))
    return Markup(_OPTION.sub(r'<code class="option">\g<0></code>', shown))


def _asset(name: str) -> Markup:
    return Markup((files(__package__) / "templates" / name).read_text(encoding="utf-8"))


def _hash(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _pack(data: object) -> Markup:
    """Gzipped JSON in base64, which has no character that could end the element that holds it."""
    return Markup(base64.b64encode(gzip.compress(json.dumps(data).encode(), 6, mtime=0)).decode())


def _duration(microseconds: int) -> str:
    """With its sign."""
    for unit, size in (("d", 86_400e6), ("h", 3_600e6), ("min", 60e6), ("s", 1e6)):
        if abs(microseconds) >= size:
            return f"{microseconds / size:+,.1f} {unit}"
    return f"{microseconds / 1e3:+.1f} ms"
