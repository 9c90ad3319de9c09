"""Reports as SARIF 2.1.0, pointing at each write's source line."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from urllib.parse import quote

from ..report import Finding, Report, Source, SuiteReport
from .text import title_of, visible

_LEVELS = {"ERROR": "error", "WARNING": "warning", "INFO": "note"}


def render(report: Report | SuiteReport, root: Path) -> bytes:
    """`root` is the checkout that source paths are made relative to."""
    results = list(_results(report, root))
    rules = [
        {"id": code, "shortDescription": {"text": code.replace("_", " ")}}
        for code in sorted({result["ruleId"] for result in results})
    ]
    run = {"tool": {"driver": {"name": "agentidem-otel", "rules": rules}}, "results": results}
    log = {"version": "2.1.0", "runs": [run | {"properties": {"safety": report.safety}}]}
    return json.dumps(log, indent=1).encode() + b"\n"


def _results(report: Report | SuiteReport, root: Path) -> Iterator[dict[str, Any]]:
    # A suite finds one bug in many cases, and an editor should show it once.
    findings = {each.fingerprint: each for each in reversed(report.findings)}  # the first stays
    invariants = {(each.name, each.outcome, each.accepted): each for each in report.invariants}
    for finding in findings.values():
        if finding.severity != "INFO":
            yield _result_of(finding, root)
    for each in invariants.values():
        if each.outcome != "passed":
            level = "error" if each.outcome == "failed" else "warning"
            text = f"{each.name}: {each.message}"
            yield _result(
                text, rule=f"invariant_{each.outcome}", level=level, accepted=each.accepted
            )
    if isinstance(report, SuiteReport):
        untested = [
            f"{title_of(run.case)}: {' '.join(run.notes)}"
            for run in report.results
            if not run.fired
        ]
        for note in untested + report.notes:
            yield _result(note, rule="not_tested", level="warning", accepted=False)


def _result_of(finding: Finding, root: Path) -> dict[str, Any]:
    text = finding.message + (f" Fix: {finding.fix}" if finding.fix else "")
    result = _result(
        text, rule=finding.code, level=_LEVELS[finding.severity], accepted=finding.accepted
    )
    result["partialFingerprints"] = {"agentidem/v1": finding.fingerprint}
    if finding.source:
        result["locations"] = [{"physicalLocation": _location(finding.source, root)}]
    return result


def _result(text: str, *, rule: str, level: str, accepted: bool) -> dict[str, Any]:
    # In SARIF's plain text, brackets make a link and braces a placeholder.
    escaped = re.sub(r"[{}]", r"\g<0>\g<0>", re.sub(r"[\[\]]", r"\\\g<0>", visible(text)))
    result: dict[str, Any] = {"ruleId": rule, "level": level, "message": {"text": escaped}}
    if accepted:
        result["suppressions"] = [{"kind": "external"}]
    return result


def _location(source: Source, root: Path) -> dict[str, Any]:
    path = PureWindowsPath(source.file) if "\\" in source.file else PurePosixPath(source.file)
    if not path.is_absolute():
        uri = quote(path.as_posix())
    elif path.is_relative_to(root):
        uri = quote(path.relative_to(root).as_posix())
    else:
        # Production runs from another folder: find the longest end of the path that is here.
        ends = ("/".join(path.parts[at:]) for at in range(1, len(path.parts)))
        here = next((end for end in ends if os.path.isfile(root / end)), None)  # noqa: PTH113
        uri = quote(here) if here else f"file:///{quote(path.as_posix().lstrip('/'), safe='/:')}"
    region = {"region": {"startLine": source.line}} if source.line else {}
    return {"artifactLocation": {"uri": uri}, **region}
