"""What a reader sees first, in every output: each bug as a sentence, and each doubt."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from agentidem_otel.contract.canonical import digest

from ..checks.findings import plural, sharing_the_work
from ..model.report import (
    CaseResult,
    Finding,
    Group,
    InvariantResult,
    Report,
    SuiteReport,
    fingerprint_of,
    group_key,
    runs_of,
)
from .text import period, title_of

# By code. `{}` is the operation.
_HEADINGS = {
    "duplicate_write": "{} took effect more than once",
    "denied_write_executed": "{} ran although it had been denied",
    "key_reused": "{} used one idempotency key for different writes",
    "possible_duplicate_write": "{} may have taken effect more than once",
    "unknown_outcome": "It is not known whether {} took effect",
    "uncertain_order": "The verdict on {} rests on clocks that may differ",
    "identity_missing": "Repeats of {} cannot be told from new writes",
    "incomplete_evidence": "Some of the evidence is missing",
    "unrecorded_effect": "{} has effects that no span accounts for",
    "unwitnessed_effect": "What the agent changed in {} was not checked",
    "missing_effect": "{} has fewer effects than its spans say",
    "unsettled_work": "Work was still going on at the end",
    "no_writes": "No write was seen, so nothing was checked",
    "unmatched_rule": "The rule for {} does not fit the spans",
    "lost_write": "A fault left {} undone",
    "deduplicated_write": "{} was repeated, and took effect once",
    "broken_invariant": "The invariant {} did not hold",
}
_OF_A_PLACE = {
    "duplicate_write": "{} got the same change more than once",
    "possible_duplicate_write": "{} may have got the same change more than once",
    "lost_write": "A fault left a change to {} undone",
}
_SETTLE_AN_INVARIANT = "Give the invariant the evidence that it lacks, or make it check less."
_SETTLE_A_CASE = "Remove what kept the fault from happening, or leave it out with --scenario."
_LIST_THE_EFFECTS = (
    "Give --effects a function, or --effects-command a command, that lists what the service "
    "holds, with one item for each effect. Two effects of the same work must give equal items"
)
_MAX_IDENTITY_QUOTED = 120
# A count of one write's effects says nothing of these, and their fix says what would.
_BEYOND_A_COUNT = ("identity_changed", "respelled", "key_unproven")


@dataclass(frozen=True, kw_only=True)
class Bug:
    """A group, with its findings. The first is its example; under `test`, that of `case`."""

    group: Group
    findings: list[Finding]
    case: CaseResult | None

    @property
    def id(self) -> str:
        return fingerprint_of(self.group.code, self.group.operation, self.group.service)

    @property
    def example(self) -> Finding:
        return self.findings[0]

    @property
    def is_accepted(self) -> bool:
        return self.group.accepted == self.group.count

    @property
    def heading(self) -> str:
        group = self.group
        headings = _OF_A_PLACE if self.example.held else _HEADINGS
        subject = group.operation or "a write"
        if all(map(sharing_the_work, self.findings)):
            subject = f"The work of {' and '.join(sharing_the_work(self.example))}"
        heading = headings.get(group.code, "{} has a finding").format(subject)
        # A test has one service, and whatever name the SDK gave it.
        return heading + (f", in {group.service}" if group.service and not self.case else "")

    @property
    def size(self) -> str:
        count, accepted = self.group.count, self.group.accepted
        size = plural(count, "finding")
        return f"{size}, {count - accepted:,} new" if 0 < accepted < count else size

    @property
    def when(self) -> str:
        """From its first attempt to its last. Under `test` that means nothing."""
        times = [time for each in self.findings for time in each.attempted_us if time is not None]
        return period(min(times), max(times)) if times and not self.case else ""

    @property
    def settled_by(self) -> str | None:
        """The finding's own way, or how to count a write's effects. Other doubts have their fix."""
        found = self.example
        if found.settled_by:
            return found.settled_by
        if found.code not in ("possible_duplicate_write", "unknown_outcome") or found.held:
            return None
        if self.case:
            return None if found.cause == "key_unproven" else _how_to_list_effects(found)
        if found.cause in _BEYOND_A_COUNT or any(x.kind == "REQUEST" for x in found.operations):
            return None
        if found.identity is None:
            return (
                "These attempts have no identity that a probe could name, so look in the service "
                "yourself. From now on, give the write an identity, and after an unclear error "
                "call record_probe(name, identity, count, settled=True)."
            )
        name, identity = (
            json.dumps(each, ensure_ascii=False) for each in (found.operation, found.identity)
        )
        is_as_given = digest(found.identity) == found.identity_hash  # and not masked
        if not is_as_given or len(identity) > _MAX_IDENTITY_QUOTED:
            identity = "identity"
        return (
            "Once no attempt can still land, count its effects in the service, call "
            f"record_probe({name}, {identity}, count, settled=True), and analyze that span with "
            "these." + " Do so for each identity." * (self.group.count > 1)
        )

    @property
    def fixes(self) -> dict[str, str]:
        """The fix for each cause, the commonest first."""
        fixes = {each.cause: each.fix for each in reversed(self.findings) if each.fix}
        return {cause: fixes[cause] for cause in self.group.causes if cause in fixes}


def _how_to_list_effects(found: Finding) -> str:
    if names := sharing_the_work(found):
        return (
            f"{_LIST_THE_EFFECTS}, whether {' or '.join(names)} made them. If those never do the "
            f"same work, give --harmless {shlex.quote(found.operation or '')}."
        )
    return f"{_LIST_THE_EFFECTS}, so leave out the ids and times that it adds."


def bugs_of(report: Report | SuiteReport) -> list[Bug]:
    """In the order of the report's groups, with those that are wholly accepted after the new."""
    members = defaultdict(list)
    for finding in report.findings:
        members[group_key(finding)].append(finding)
    runs = {run.case.spec: run for run in report.runs} if isinstance(report, SuiteReport) else {}
    bugs = []
    for group in report.groups:
        key, case = (group.code, group.operation, group.service), runs.get(group.case or "-")
        if runs and case is None:
            case = next(run for run in runs.values() if key in map(group_key, run.findings))
        own = {id(each) for each in case.findings} if case else set()
        findings = sorted(
            members[key], key=lambda x: (x.accepted, id(x) not in own, x.fix != group.fix)
        )
        bugs.append(Bug(group=group, findings=findings, case=case))
    return sorted(bugs, key=lambda bug: (bug.group.severity == "INFO", bug.is_accepted))


@dataclass(frozen=True, kw_only=True)
class Breach:
    """An invariant that did not hold, however many runs show that. `case` is the simplest."""

    result: InvariantResult
    runs: int
    case: CaseResult | None

    @property
    def heading(self) -> str:
        what = "was broken" if self.result.outcome == "failed" else "could not be decided"
        return f"The invariant {self.result.name} {what}"

    @property
    def settled_by(self) -> str | None:
        return None if self.result.outcome == "failed" else _SETTLE_AN_INVARIANT


def breaches_of(report: Report | SuiteReport) -> list[Breach]:
    seen: defaultdict[tuple[str, str], list[tuple[InvariantResult, CaseResult | None]]]
    seen = defaultdict(list)
    for run in runs_of(report):
        case = run if isinstance(run, CaseResult) else None
        for each in run.invariants:
            if each.outcome != "passed":
                seen[each.outcome, each.name].append((each, case))
    breaches = []
    for _, found in sorted(seen.items()):
        result, case = min(
            found, key=lambda x: (x[0].accepted, len(x[1].case.faults) if x[1] else 0)
        )
        breaches.append(Breach(result=result, runs=len(found), case=case))
    return breaches


@dataclass(frozen=True)
class Doubt:
    why: str
    settled_by: str | None
    # The id of the bug that it is.
    bug: str | None = None


def untested(report: Report | SuiteReport) -> Iterator[Doubt]:
    """The doubts that are no finding and no invariant."""
    if not isinstance(report, SuiteReport):
        return
    cases = defaultdict(list)
    for run in report.results:
        if not run.fired:
            cases[" ".join(run.notes[:1])].append(run)
    for why, runs in cases.items():
        more = f" and {plural(len(runs) - 1, 'other case')}" if len(runs) > 1 else ""
        yield Doubt(f"{title_of(runs[0].case)}{more} tested nothing. {why}", _SETTLE_A_CASE)
    yield from (Doubt(note, None) for note in report.notes)


def doubts_of(report: Report | SuiteReport, bugs: list[Bug]) -> Iterator[Doubt]:
    """All that keeps a report from being safe, short of making it unsafe."""
    for bug in bugs:
        if bug.group.severity == "WARNING":
            settled_by = bug.settled_by or bug.group.fix
            yield Doubt(f"{bug.heading}. {bug.example.message}", settled_by, bug.id)
    for breach in breaches_of(report):
        if breach.result.outcome == "inconclusive":
            yield Doubt(f"{breach.heading}: {breach.result.message}", breach.settled_by)
    yield from untested(report)
