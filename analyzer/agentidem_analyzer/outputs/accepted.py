"""Known findings, kept by fingerprint, so that a team fails only on new ones.

Accepting changes the exit code and never `safety`: a known duplicate is still a duplicate.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import replacing
from ..report import CaseResult, Finding, InvariantResult, Report, SuiteReport, fingerprint_of

MAX_BYTES = 64 << 20

Entries = dict[str, dict[str, Any]]


def read_accepted(path: Path) -> Entries:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: it is larger than the limit of {MAX_BYTES >> 20} MiB")
        data = path.read_bytes()
        content = json.loads(data) if data.strip() else {"accepted": []}
        if content.get("schema_version", 1) != 1:
            raise InputError(f"{path}: its version is newer; upgrade agentidem-otel")
        return {entry["fingerprint"].strip().lower(): entry for entry in content["accepted"]}
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file; --update-accepted makes it") from None
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: it is not valid JSON: {error}") from None
    except (TypeError, KeyError, AttributeError):
        shape = '{"accepted": [{"fingerprint": "..."}]}'
        raise InputError(f"{path}: it is not a list of accepted findings, as in {shape}") from None


def update_accepted(path: Path, earlier: Entries, report: Report | SuiteReport) -> Entries:
    """Exactly what this report shows, so that a bug which was fixed is new if it comes back."""
    entries = {}
    for fingerprint, item in sorted(_acceptable(report), key=lambda each: each[0]):
        about = (
            {"invariant": item.name}
            if isinstance(item, InvariantResult)
            else item.model_dump(
                include={"code", "operation", "identity", "cause"}, exclude_none=True
            )
        )
        # What people have added to an entry, such as a reason, stays.
        entries[fingerprint] = earlier.get(fingerprint, {}) | {"fingerprint": fingerprint, **about}
    content = {"schema_version": 1, "accepted": list(entries.values())}
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")
    return entries


def mark_accepted(report: Report | SuiteReport, entries: Entries) -> None:
    for fingerprint, item in _acceptable(report):
        item.accepted = fingerprint in entries
        report.accepted += item.accepted


def _acceptable(report: Report | SuiteReport) -> Iterator[tuple[str, Finding | InvariantResult]]:
    for run in report.runs if isinstance(report, SuiteReport) else [report]:
        yield from ((each.fingerprint, each) for each in run.findings if each.severity != "INFO")
        for each in run.invariants:
            if each.outcome != "passed":
                # Its message holds the example and how many histories broke it, and of how many.
                about = (
                    run.case.spec
                    if isinstance(run, CaseResult)
                    else re.sub(r"of [\d,]+ histories", "", each.message)
                )
                yield fingerprint_of(each.name, each.outcome, about), each
