"""Known findings, kept by fingerprint, so that a team fails only on new ones.

Accepting changes the exit code and never `safety`: a known duplicate is still a duplicate.

A test makes its attempts afresh, so an entry accepts its finding in any run. An export's attempts
really happened, so there an entry accepts only those that it names.

An entry that names a suite of the config holds for that suite alone, and only that suite's results
rewrite it.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from agentidem_otel import attributes as attr

from ..errors import InputError
from ..files import replacing
from ..model.records import PROBE
from ..model.report import (
    CaseResult,
    Finding,
    InvariantResult,
    OperationRecord,
    Report,
    SuiteReport,
    fingerprint_of,
    runs_of,
)

MAX_BYTES = 64 << 20
# In place of an entry's list of attempts.
_ANY = "any"

# The entries of the file, by fingerprint.
Entries = dict[str, dict[str, Any]]
Acceptable = Finding | InvariantResult
RunT = TypeVar("RunT", Report, CaseResult)


def read_accepted(path: Path, suite: str = "") -> Entries:
    """The entries that name no suite, and those that name this one."""
    listed = sorted((x for x in _listed_in(path) if suite_of(x) in ("", suite)), key=suite_of)
    return {entry["fingerprint"].lower(): entry for entry in listed}


def suite_of(entry: dict[str, Any]) -> str:
    return str(entry.get("suite") or "")


def _listed_in(path: Path) -> list[dict[str, Any]]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: it is larger than the limit of {MAX_BYTES >> 20} MiB")
        data = path.read_bytes()
        content = json.loads(data) if data.strip() else {"accepted": []}
        if content.get("schema_version", 1) != 1:
            raise InputError(f"{path}: its version is newer; upgrade agentidem-otel")
        if any(type(entry.get("effects", 0)) is not int for entry in content["accepted"]):
            raise InputError(f'{path}: an entry\'s "effects" is not a whole number')
        for entry in content["accepted"]:
            if not _is_strings(entry.get("effect_ids", [])):
                raise InputError(f'{path}: an entry\'s "effect_ids" is not a list of strings')
            if entry.get("attempts") != _ANY and not _is_strings(entry.get("attempts", [])):
                raise InputError(
                    f'{path}: an entry\'s "attempts" is not "any" or a list of strings'
                )
        return [x | {"fingerprint": x["fingerprint"].strip()} for x in content["accepted"]]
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


def _is_strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def update_accepted(
    path: Path, earlier: Entries, report: Report | SuiteReport, suite: str = ""
) -> Entries:
    """Rewrite the file to list just what this report shows, so a fixed bug is new if it returns."""
    entries: Entries = {}
    seen = _seen_in(report)
    for fingerprint, item in sorted(dict(_acceptable(report)).items()):
        # What people have added to an entry, such as a reason, stays.
        entry = earlier.get(fingerprint, {}) | {"fingerprint": fingerprint}
        entry.pop("effect_ids", None)
        if suite:
            entry["suite"] = suite
        if isinstance(item, InvariantResult):
            entry["invariant"] = item.name
        else:
            shown = {"code", "operation", "identity", "cause"}
            entry |= item.model_dump(include=shown, exclude_none=True)
            if item.effects:
                entry["effects"] = seen[fingerprint].effects
        if seen[fingerprint].attempts and entry.get("attempts") != _ANY:
            entry["attempts"] = sorted(seen[fingerprint].attempts)
        entries[fingerprint] = entry
    others = [x for x in _listed_in(path) if suite_of(x) != suite] if path.is_file() else []
    content = {"schema_version": 1, "accepted": sorted([*others, *entries.values()], key=suite_of)}
    with replacing(path, is_private=False) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")
    return entries


def mark_accepted(report: Report | SuiteReport, entries: Entries) -> Report | SuiteReport:
    """A copy of the report in which what `entries` lists is accepted, and counted."""
    seen = _seen_in(report)
    entries = {k: entry for k, entry in entries.items() if k in seen and seen[k].fits(entry)}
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


def marked_alone(run: CaseResult, entries: Entries) -> CaseResult:
    """`mark_accepted` for one run of a suite that is still going on."""
    seen = _seen_in(run)
    return _marked(run, {k: x for k, x in entries.items() if k in seen and seen[k].fits(x)})


def is_accepted(finding: Finding, entries: Entries) -> bool:
    """For a finding that comes alone, with no report."""
    seen = _Seen()
    seen.add(finding)
    return finding.fingerprint in entries and seen.fits(entries[finding.fingerprint])


def warnings(report: Report | SuiteReport, entries: Entries) -> Iterator[str]:
    """About entries that say too little. Each follows the file's name."""
    met = [(seen, entries[k]) for k, seen in _seen_in(report).items() if k in entries]
    if any("attempts" not in entry and not seen.names_fit(entry) for seen, entry in met):
        yield (
            "does not say which attempts were accepted, so these count as new. Check that they "
            "are the known ones; --update-accepted adds that."
        )
    if any(seen.effects and "effects" not in entry and seen.fits(entry) for seen, entry in met):
        yield (
            "does not say how many effects were accepted, so a further one would pass. "
            "--update-accepted adds that."
        )


@dataclass
class _Seen:
    """What the findings with one fingerprint show."""

    effects: int = 0
    # In an export: the name of each attempt, and the id of its effect if it has one.
    attempts: dict[str, str | None] = field(default_factory=dict)

    def add(self, item: Acceptable, *, is_a_test: bool = False, earlier_effects: int = 0) -> None:
        if isinstance(item, Finding):
            is_a_test |= item.run_id is not None
            if item.effects:
                self.effects = max(self.effects, earlier_effects + item.effects.most)
        if not is_a_test:
            self.attempts |= _attempts_of(item)

    def fits(self, entry: dict[str, Any]) -> bool:
        return self.names_fit(entry) and self.effects <= entry.get("effects", self.effects)

    def names_fit(self, entry: dict[str, Any]) -> bool:
        """An entry names an attempt itself, or by the id of its effect."""
        if entry.get("attempts") == _ANY:
            return True
        unnamed = self.attempts.keys() - entry.get("attempts", ())
        return {self.attempts[name] for name in unnamed} <= set(entry.get("effect_ids", ()))


def _attempts_of(item: Acceptable) -> dict[str, str | None]:
    """Where it lists no span, whatever else says which part of the export it is about."""
    if isinstance(item, InvariantResult):
        return dict.fromkeys([item.spans_hash] if item.spans_hash else item.trace_ids)
    if not item.operations:
        place = item.invocation_id or item.ledger_id
        return dict.fromkeys([place] if place else item.all_trace_ids)
    listed = {f"{each.trace_id}/{each.span_id}": each for each in item.operations}
    found = {k: x.effect_id for k, x in listed.items() if not item.effects or _may_have_acted(x)}
    if unlisted := item.unlisted_attempts:
        found[f"{unlisted} more from {item.first_us} to {item.last_us}"] = None
    return found


def _may_have_acted(attempt: OperationRecord) -> bool:
    return attempt.kind != PROBE and attempt.status != attr.FAILED and attempt.effect != "none"


def _seen_in(report: Report | SuiteReport | CaseResult) -> dict[str, _Seen]:
    """The parts of a write that `--window` divides add up. The runs of a suite do not."""
    seen: defaultdict[str, _Seen] = defaultdict(_Seen)
    is_a_test = not isinstance(report, Report)
    for run in [report] if isinstance(report, CaseResult) else runs_of(report):
        effects: Counter[tuple[str, str | None]] = Counter()
        for fingerprint, item in _acceptable_in(run):
            key = fingerprint, item.run_id if isinstance(item, Finding) else None
            seen[fingerprint].add(item, is_a_test=is_a_test, earlier_effects=effects[key])
            if isinstance(item, Finding) and item.effects:
                effects[key] += item.effects.most
    return seen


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
    for run in runs_of(report):
        yield from _acceptable_in(run)


def _acceptable_in(run: Report | CaseResult) -> Iterator[tuple[str, Acceptable]]:
    """Each finding and invariant result that counts against the verdict, with its fingerprint."""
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
