"""The ERROR and WARNING findings as CSV, to be opened in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping

from ..dialects.context import USUAL
from ..model.report import CaseResult, Finding, Report, SuiteReport
from .text import clock, source_of, visible

# Without it, Excel does not take the file for UTF-8.
_BYTE_ORDER_MARK = "\ufeff"
# A spreadsheet would run these as formulas, or rewrite them as a number or a date.
_NOT_LEFT_ALONE = re.compile(
    r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20].*|0\d+|\d{12,}|\d+[.,]\d*0|[\d.]+[eE][+-]?\d+"
    r"|\d+([-/:]\d+){1,2}|\d\d?\.\d\d?\.(\d\d){1,2}",
    re.DOTALL,
)


class Table:
    def __init__(self, *reports: Report | SuiteReport, has_suites: bool = False) -> None:
        found = {name for x in reports for finding in x.findings for name in finding.attributes}
        self._attributes = [*USUAL, *sorted(found - set(USUAL))]
        has_cases = any(isinstance(each, SuiteReport) for each in reports)
        self._where = ["suite", "case"] if has_suites else ["case"] * has_cases

    @property
    def header(self) -> str:
        names = ["fingerprint", "severity", "code", "operation", "identity", *self._attributes]
        names += ["cause", "effects_least", "effects_most", "attempts", "effect_ids", "service"]
        names += ["version", "environment", "first_time", "last_time", "trace_ids", "source"]
        return _BYTE_ORDER_MARK + _line(
            [*names, *self._where, "accepted", "message", "delivery_ids"]
        )

    def rows(
        self, findings: Iterable[Finding], run: CaseResult | None = None, suite: str = ""
    ) -> str:
        return "".join(self.row(x, run, suite) for x in findings if x.severity != "INFO")

    def row(self, finding: Finding, run: CaseResult | None = None, suite: str = "") -> str:
        return _line(self._cells(finding, [*filter(None, [suite]), run.case.spec] if run else []))

    def _cells(self, it: Finding, where: list[str]) -> Iterator[str | int | None]:
        yield from (it.fingerprint, it.severity, it.code, it.operation, it.identity)
        values = it.all_attributes
        yield from ("; ".join(values.get(name, ())) for name in self._attributes)
        yield it.cause
        yield from (it.effects.least, it.effects.most) if it.effects else (None, None)
        yield it.attempts
        yield " ".join(dict.fromkeys(x.effect_id for x in it.operations if x.effect_id))
        services = [it.service, *it.other_values.get("service.name", ())]
        yield from ("; ".join(filter(None, services)), it.version, it.environment)
        yield from (None if time is None else clock(time) for time in it.attempted_us)
        yield from (" ".join(it.all_trace_ids), source_of(it))
        yield from where
        yield from ("yes" if it.accepted else "no", it.message)
        yield " ".join(dict.fromkeys(x.delivery_id for x in it.operations if x.delivery_id))


def render(report: Report | SuiteReport) -> Iterator[bytes]:
    table = Table(report)
    yield table.header.encode()
    if isinstance(report, SuiteReport):
        yield from (table.rows(run.findings, run).encode() for run in report.runs)
    else:
        yield from (table.rows([finding]).encode() for finding in report.findings)


def render_suites(reports: Mapping[str, SuiteReport]) -> Iterator[bytes]:
    table = Table(*reports.values(), has_suites=True)
    yield table.header.encode()
    for name, report in reports.items():
        yield from (table.rows(run.findings, run, name).encode() for run in report.runs)


def _line(cells: Iterable[str | int | None]) -> str:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(map(_cell, cells))
    return line.getvalue()


def _cell(value: str | int | None) -> str | int:
    if isinstance(value, int):
        return value
    text = visible(value or "")
    return f"'{text}" if _NOT_LEFT_ALONE.fullmatch(text) else text
