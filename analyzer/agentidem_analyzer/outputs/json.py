"""Reports as JSON."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

import msgspec
from pydantic import BaseModel, ConfigDict, ValidationError

from ..errors import InputError
from ..model.report import CaseResult, Finding, Report, SuiteReport, worst

# JSON allows these raw, but a terminal may act on them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_encode = msgspec.json.Encoder(enc_hook=vars).encode


class Suites(BaseModel):
    """What `pieces_of_suites` writes."""

    model_config = ConfigDict(defer_build=True)

    schema_version: Literal[1]
    suites: dict[str, SuiteReport]
    errors: dict[str, str]


def read(path: Path) -> Report | SuiteReport | Suites:
    data = path.read_bytes()
    try:
        keys = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        if "suites" in keys:
            return Suites.model_validate_json(data)
        if "baseline" in keys:
            return SuiteReport.model_validate_json(data)
        return Report.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is not a report: {place}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a report: {error}") from None


def _escaped(text: str) -> bytes:
    if not text.isascii() or "\x7f" in text:
        text = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return text.encode()


def line_of(item: Finding | CaseResult) -> bytes:
    if type(item) is not Finding:
        return _escaped(item.model_dump_json())
    # The same, several times as fast: there may be a hundred thousand.
    return _escaped(_encode(vars(item) | {"fingerprint": item.fingerprint}).decode())


def pieces(report: Report | SuiteReport) -> Iterator[bytes]:
    """The report, a finding or a case to a line, so that a large one is never held twice."""
    listed = "findings" if isinstance(report, Report) else "results"
    unclosed = report.model_dump_json(exclude={listed}).removesuffix("}")
    yield _escaped(f'{unclosed},"{listed}":[')
    for number, item in enumerate(getattr(report, listed)):
        yield (b",\n" if number else b"\n") + line_of(item)
    yield b"]}\n"


def pieces_of_suites(
    reports: Mapping[str, SuiteReport], errors: Mapping[str, str]
) -> Iterator[bytes]:
    """Both are by name. A suite that could not run has an error, and leaves the whole in doubt."""
    verdicts = [each.safety for each in reports.values()]
    safety = worst([*verdicts, "inconclusive"] if errors else verdicts)
    unclosed = json.dumps({"schema_version": 1, "safety": safety, "errors": errors})[:-1]
    yield _escaped(f'{unclosed}, "suites": {{\n')
    for number, (name, report) in enumerate(reports.items()):
        yield _escaped(f"{',' * bool(number)}{json.dumps(name)}:")
        yield from pieces(report)
    yield b"}}\n"
