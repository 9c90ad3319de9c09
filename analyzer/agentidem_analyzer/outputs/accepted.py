"""Known findings, kept by fingerprint, so that a team fails only on new ones.

Accepting changes the exit code and never `safety`: a known duplicate is still a duplicate.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ..errors import InputError
from ..files import replacing
from ..report import CaseResult, Finding, InvariantResult, Report, SuiteReport, fingerprint_of

MAX_BYTES = 64 << 20

# The entries of the file, by fingerprint.
Entries = dict[str, dict[str, Any]]
Acceptable = Finding | InvariantResult
RunT = TypeVar("RunT", Report, CaseResult)


def read_accepted(path: Path) -> Entries:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: it is larger than the limit of {MAX_BYTES >> 20} MiB")
        data = path.read_bytes()
        content = json.loads(data) if data.strip() else {"accepted": []}
        if content.get("schema_version", 1) != 1:
            raise InputError(f"{path}: its version is newer; upgrade agentidem-otel")
        if any(type(entry.get("effects", 0)) is not int for entry in content["accepted"]):
            raise InputError(f'{path}: an entry\'s "effects" is not a whole number')
        ids = [entry.get("effect_ids", []) for entry in content["accepted"]]
        if any(type(each) is not list or any(type(x) is not str for x in each) for each in ids):
            raise InputError(f'{path}: an entry\'s "effect_ids" is not a list of strings')
        return {entry["fingerprint"].strip().lower(): entry for entry in content["accepted"]}
    except FileNotFoundError:
        advice = "--update-accepted, on analyze or test, makes it"
        raise InputError(f"{path}: there is no such file; {advice}") from None
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: it is not valid JSON: {error}") from None
    except (TypeError, KeyError, AttributeError):
        shape = '{"accepted": [{"fingerprint": "..."}]}'
        raise InputError(f"{path}: it is not a list of accepted findings, as in {shape}") from None


def update_accepted(path: Path, earlier: Entries, report: Report | SuiteReport) -> Entries:
    """Rewrite the file to list just what this report shows, so a fixed bug is new if it returns."""
    entries: Entries = {}
    made = _effects_made(report)
    for fingerprint, item in sorted(_acceptable(report), key=lambda each: each[0]):
        if isinstance(item, InvariantResult):
            about: dict[str, Any] = {"invariant": item.name}
        else:
            shown = {"code", "operation", "identity", "cause"}
            about = item.model_dump(include=shown, exclude_none=True)
            if item.effects:
                about["effects"] = made[fingerprint].count
                about |= {"effect_ids": sorted(ids)} if (ids := made[fingerprint].ids) else {}
        # What people have added to an entry, such as a reason, stays.
        entries[fingerprint] = earlier.get(fingerprint, {}) | {"fingerprint": fingerprint, **about}
    content = {"schema_version": 1, "accepted": list(entries.values())}
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")
    return entries


def mark_accepted(report: Report | SuiteReport, entries: Entries) -> Report | SuiteReport:
    """A copy of the report in which what `entries` lists is accepted, and counted."""
    made = _effects_made(report)
    entries = {k: entry for k, entry in entries.items() if k not in made or made[k].fit(entry)}
    count = sum(each in entries for each, _ in _acceptable(report))
    if isinstance(report, Report):
        return _marked(report, entries).model_copy(update={"accepted": count})
    return report.model_copy(
        update={
            "baseline": _marked(report.baseline, entries),
            "results": [_marked(run, entries) for run in report.results],
            "accepted": count,
        }
    )


def is_accepted(finding: Finding, entries: Entries) -> bool:
    """For a finding that comes alone, with no report."""
    made = _Made()
    made.add(finding)
    return finding.fingerprint in entries and made.fit(entries[finding.fingerprint])


@dataclass
class _Made:
    """The effects that the findings with one fingerprint show."""

    count: int = 0
    ids: set[str] = field(default_factory=set)

    def add(self, finding: Finding, earlier_in_its_run: int = 0) -> None:
        if finding.effects:
            self.count = max(self.count, earlier_in_its_run + finding.effects.most)
            if finding.run_id is None:  # a test makes its effects afresh
                self.ids.update(x.effect_id for x in finding.operations if x.effect_id)

    def fit(self, entry: dict[str, Any]) -> bool:
        """An entry that does not say how many effects it accepts, or which, accepts any."""
        known = self.ids <= set(entry.get("effect_ids", self.ids))
        return known and self.count <= entry.get("effects", self.count)


def _effects_made(report: Report | SuiteReport) -> dict[str, _Made]:
    """The parts of a write that `--window` divides add up. The runs of a suite do not."""
    made: defaultdict[str, _Made] = defaultdict(_Made)
    in_run: Counter[tuple[str, str | None]] = Counter()
    for fingerprint, item in _acceptable(report):
        if isinstance(item, Finding) and item.effects:
            made[fingerprint].add(item, in_run[fingerprint, item.run_id])
            in_run[fingerprint, item.run_id] += item.effects.most
    return made


def lacks_counts(report: Report | SuiteReport, entries: Entries) -> bool:
    counted = (each for each in report.findings if each.accepted and each.effects)
    return any("effects" not in entries[each.fingerprint] for each in counted)


def _marked(run: RunT, entries: Entries) -> RunT:
    def mark(item: Acceptable) -> Acceptable:
        accepted = _fingerprint(item, run) in entries
        if accepted == item.accepted:
            return item
        return item.model_copy(update={"accepted": accepted})

    return run.model_copy(
        update={
            "findings": [mark(each) for each in run.findings],
            "invariants": [mark(each) for each in run.invariants],
        }
    )


def _acceptable(report: Report | SuiteReport) -> Iterator[tuple[str, Acceptable]]:
    """Each finding and invariant result that counts against the verdict, with its fingerprint."""
    runs = report.runs if isinstance(report, SuiteReport) else [report]
    for run in runs:
        items: list[Acceptable] = [*run.findings, *run.invariants]
        for item in items:
            if fingerprint := _fingerprint(item, run):
                yield fingerprint, item


def _fingerprint(item: Acceptable, run: Report | CaseResult) -> str | None:
    """None where there is nothing to accept: an INFO finding, or an invariant that held."""
    if isinstance(item, Finding):
        return None if item.severity == "INFO" else item.fingerprint
    if item.outcome == "passed":
        return None
    if isinstance(run, CaseResult):
        return fingerprint_of(item.name, item.outcome, run.case.spec)
    # The message has an example and how many histories broke the invariant, so one more is new.
    # The number of histories in all is left out, since it grows with any input.
    return fingerprint_of(item.name, item.outcome, re.sub(r"of [\d,]+ histories", "", item.message))
