"""Reports as JUnit XML: a test for each case of a suite, or for each finding of an analysis."""

from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ..report import CaseResult, Finding, InvariantResult, Report, Safety, SuiteReport, safety_of
from .text import details_of, source_of, summary_of, title_of, visible


class _Test(NamedTuple):
    name: str
    safety: Safety
    # The same, leaving out what has been accepted.
    new: Safety
    lines: list[str]


def render(report: Report | SuiteReport, *, inconclusive_fails: bool = True) -> bytes:
    name = visible(report.target if isinstance(report, SuiteReport) else "analyze")
    root = Element("testsuites", name="agentidem-otel")
    suite = SubElement(root, "testsuite", name=name, errors="0")
    for test in _cases(report) if isinstance(report, SuiteReport) else _findings(report):
        element = SubElement(suite, "testcase", classname=name, name=visible(test.name))
        if test.safety != "safe":
            fails = test.new == "unsafe" or (test.new == "inconclusive" and inconclusive_fails)
            label = "accepted" if test.new == "safe" else test.new
            lines = [visible(line) for line in test.lines] or [label]
            outcome = SubElement(
                element, "failure" if fails else "skipped", message=f"{label}: {lines[0]}"
            )
            outcome.text = "\n".join(lines)
    for attribute, tag in (
        ("tests", "testcase"),
        ("failures", "*/failure"),
        ("skipped", "*/skipped"),
    ):
        for element in (suite, root) if attribute != "skipped" else (suite,):
            element.set(attribute, str(len(suite.findall(tag))))
    indent(root)
    return bytes(tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _cases(report: SuiteReport) -> Iterator[_Test]:
    for run in report.runs:
        yield _Test(title_of(run.case), run.safety, run.new_safety, _lines_of_run(run))
    if report.notes:
        yield _Test("coverage", "inconclusive", "inconclusive", report.notes)


def _findings(report: Report) -> Iterator[_Test]:
    troubles = [finding for finding in report.findings if finding.severity != "INFO"]
    for finding in troubles:
        safety = safety_of([finding], [])
        name = " ".join(filter(None, (finding.code, finding.operation, finding.fingerprint)))
        yield _Test(name, safety, "safe" if finding.accepted else safety, _lines(finding))
    for each in report.invariants:
        safety = safety_of([], [each])
        yield _Test(
            f"invariant {each.name}", safety, "safe" if each.accepted else safety, [_line(each)]
        )
    if not troubles:
        yield _Test("no write took effect twice", "safe", "safe", [summary_of(report)])


def _lines_of_run(run: CaseResult) -> list[str]:
    lines = [line for each in run.findings if each.severity != "INFO" for line in _lines(each)]
    lines += [_line(each) for each in run.invariants if each.outcome != "passed"]
    return lines + run.notes + [f"rerun: --case {run.rerun}"] * bool(run.rerun)


def _lines(finding: Finding) -> list[str]:
    facts = {
        "cause": finding.cause,
        "fix": finding.fix,
        "at": source_of(finding),
        "trace": finding.link,
    }
    return [
        f"{finding.code}: {finding.message}",
        *(
            f"  {a.status or a.kind} {a.observation} {details_of(a)}".rstrip()
            for a in finding.operations
        ),
        *(f"{name}: {value}" for name, value in facts.items() if value),
    ]


def _line(invariant: InvariantResult) -> str:
    return f"invariant {invariant.name} {invariant.outcome}: {invariant.message}"
