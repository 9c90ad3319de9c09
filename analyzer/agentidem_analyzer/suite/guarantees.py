"""What a whole suite shows of each write: whether a fault can repeat it, and whether lose it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from agentidem_otel.attributes import FAILED
from agentidem_otel.channels.stores import FILES, GIT, POSTGRESQL, REDIS, SQLITE

from ..checks.effects import BY_IDEMPOTENCE, BY_KEY, BY_METHOD
from ..checks.findings import plural, sharing_the_work
from ..checks.grouping import group_by
from ..dialects.requests import facts_of, writes
from ..model.records import Record
from ..model.report import (
    SEVERITIES,
    CaseResult,
    Finding,
    Guarantee,
    SuiteReport,
    Write,
    simplest_first,
)
from .verdict.stores import Run

_Found = list[tuple[Finding, CaseResult]]

# By whether it can be repeated, and whether it can be lost.
_GUARANTEES: dict[tuple[bool, bool], Guarantee] = {
    (False, False): "exactly_once",
    (False, True): "at_most_once",
    (True, False): "at_least_once",
    (True, True): "none",
}
_STORES = {POSTGRESQL: "PostgreSQL", REDIS: "Redis", SQLITE: "SQLite", FILES: "Files", GIT: "Git"}
_MOST_LIKE_FILES = 5
# By code. Any other warning leaves it "In doubt".
_HAPPENED = {
    "duplicate_write": "Repeated",
    "possible_duplicate_write": "Perhaps repeated",
    "lost_write": "Lost",
    "key_reused": "Skipped for a reused key",
    "denied_write_executed": "Made although denied",
}


def destinations_in(run: Run) -> dict[str, str]:
    """By each write and each place that the run changed, its service or its store."""
    found: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for record in run.folded:
        for send in filter(writes, record.sends or [record]):
            found[record.name][_service_of(send)] = None
    for store in run.world.seen:
        title = f"{_STORES.get(store.kind, store.kind)} ({store.name})"
        for name in {x for each in store.changes for x in (each.place, each.family) if x}:
            found[name][title] = None
    return {name: ", ".join(filter(None, titles)) for name, titles in found.items()}


def _service_of(send: Record) -> str:
    facts = facts_of(send)
    host, _, port = facts.server.rpartition(":")
    address = host if port in ("", "80", "443") else facts.server
    return facts.remedy.title if facts.remedy and facts.remedy.title else address


def with_guarantees(
    report: SuiteReport,
    names: Iterable[str],
    owners: Mapping[str, str],
    destinations: Mapping[str, str],
    *,
    ran_every_scenario: bool,
) -> SuiteReport:
    """`owners` pairs a place with its write. A finding about either is about both."""
    is_whole = ran_every_scenario and not report.notes and all(x.fired for x in report.results)
    about: defaultdict[str | None, _Found] = defaultdict(list)
    for run in simplest_first(report.runs):
        for finding in run.findings:
            for name in _subjects_of(finding, owners):
                about[name].append((finding, run))
    named = {each.operation for each in report.findings if each.code in _HAPPENED}
    guarantees = {
        name: _guarantee(about[name], is_sure=is_whole and not about[None])
        for name in sorted({*names, *filter(None, named | _paired_with(named, owners))})
    }
    rows = []
    for name, guarantee in guarantees.items():
        if owners.get(name) in guarantees.keys() - {name}:
            continue
        places = (place for place, write in owners.items() if write == name)
        where = next(filter(None, map(destinations.get, (name, *places))), None)
        row = _row(name, where, guarantee, about[name], report.results)
        if guarantee == "unknown" and not is_whole:
            row.evidence += " Not everything was tested."
        elif guarantee == "unknown" and about[None]:
            row.evidence += " A finding about the whole run leaves it in doubt."
            row.fix = row.fix or about[None][0][0].fix
        rows.append(row)
    rows.sort(key=lambda row: ((*SEVERITIES, None).index(row.severity), row.guarantee != "unknown"))
    return report.model_copy(update={"guarantees": guarantees, "writes": _folded(rows)})


def _folded(rows: list[Write]) -> list[Write]:
    """A program that sets up its folder makes dozens of files, which would bury the rest."""
    in_files = (
        x for x in rows if not x.severity and f"{x.destination}".startswith(_STORES[FILES] + " (")
    )
    alike = group_by(in_files, lambda row: (row.destination, row.guarantee, row.evidence))
    for group in (each for each in alike.values() if len(each) > _MOST_LIKE_FILES):
        name = f"{group[0].name} and {len(group) - 1:,} more"
        rows = [*(x for x in rows if x not in group), group[0].model_copy(update={"name": name})]
    return rows


def _subjects_of(finding: Finding, owners: Mapping[str, str]) -> set[str | None]:
    """With None, it is about no one write, and leaves all of them in doubt."""
    names = {finding.operation, *sharing_the_work(finding)}
    if finding.operation is None and finding.severity == "INFO" and finding.code != "lost_write":
        return set()
    if finding.severity == "WARNING" or finding.operation is None:
        names.update(attempt.name for attempt in finding.operations)
    return names | _paired_with(names, owners)


def _paired_with(names: set[str | None], owners: Mapping[str, str]) -> set[str | None]:
    return {name for pair in owners.items() if not names.isdisjoint(pair) for name in pair}


def _guarantee(found: _Found, *, is_sure: bool) -> Guarantee:
    codes = {each.code for each, _ in found if each.operation}
    is_repeated = "duplicate_write" in codes
    guarantee = _GUARANTEES[is_repeated, not codes.isdisjoint(("lost_write", "key_reused"))]
    is_doubted = not is_repeated and any(each.severity == "WARNING" for each, _ in found)
    return guarantee if guarantee == "none" or (is_sure and not is_doubted) else "unknown"


def _row(
    name: str, where: str | None, guarantee: Guarantee, found: _Found, cases: list[CaseResult]
) -> Write:
    harms = [(x, run) for x, run in found if x.severity != "INFO" or x.code == "lost_write"]
    harms.sort(key=lambda pair: (SEVERITIES.index(pair[0].severity), not pair[0].cause))
    sentences = _harms(name, harms, len(cases)) if harms else _no_harm(name, found, cases)
    row = Write(name=name, destination=where, guarantee=guarantee, evidence=" ".join(sentences))
    if harms:
        worst, run = harms[0]
        row.severity, row.fix, row.case = worst.severity, worst.fix, run.case.spec
    return row


def _harms(name: str, found: _Found, cases: int) -> Iterator[str]:
    # For each thing that happened, the runs that show it, and whether each has a fault.
    runs: defaultdict[str, dict[int, bool]] = defaultdict(dict)
    for finding, run in found:
        runs[_what_happened(name, finding)][id(run)] = bool(run.case.faults)
    for what, its in runs.items():
        count = sum(its.values())
        when = ["with no fault"] * (count < len(its))
        when += [f"in {count:,} of {plural(cases, 'case')}"] * bool(count)
        yield f"{what} {', and '.join(when)}."


def _what_happened(name: str, finding: Finding) -> str:
    if name in (names := sharing_the_work(finding)):
        others = " and ".join(each for each in names if each != name)
        return (
            f"{'Did' if finding.severity == 'ERROR' else 'Perhaps did'} the same work as {others}"
        )
    return _HAPPENED.get(finding.code, "In doubt")


def _no_harm(name: str, found: _Found, cases: list[CaseResult]) -> Iterator[str]:
    yield f"No repeat or loss in {plural(len(cases), 'case')}."
    absorbed = sum(
        any((x.name, x.effect) == (name, "none") and x.status != FAILED for x in run.operations)
        for run in cases
    )
    if absorbed:
        yield f"In {absorbed:,}, a further attempt made nothing new."
    messages = " ".join(each.message for each, _ in found if each.code == "deduplicated_write")
    if grounds := [each for each in (BY_KEY, BY_IDEMPOTENCE, BY_METHOD) if each in messages]:
        yield f"That rests on {' and '.join(grounds)}."
