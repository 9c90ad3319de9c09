"""The second reduce stage: one partition of logical writes, keys and histories."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from agentidem_otel import attributes as attr

from ..checks.anonymous import Namesake, Namesakes, namesake, probably_meant, unmatched
from ..checks.duplicates import check_identity
from ..checks.effects import in_order, is_live
from ..checks.history import History
from ..checks.invariants import Tally, evaluate
from ..checks.keys import check_key
from ..checks.layers import without_outer_layers
from ..checks.respelling import check_spellings
from ..model import Operation, Settings
from .job import HistoryRows, Job, Known, Summary, WriteRows

_Groups = defaultdict[tuple[str, ...], list[Operation]]


def reduce_writes(job: Job, known: Known, parts: Iterable[WriteRows]) -> Summary:
    settings, summary = job.settings, Summary()
    by_identity: _Groups = defaultdict(list)
    by_key: _Groups = defaultdict(list)
    by_spelling: _Groups = defaultdict(list)
    histories: defaultdict[tuple[str, str], list[HistoryRows]] = defaultdict(list)
    where = ("name", "run_id", "environment", *["trace_id"] * settings.per_trace)
    for part in parts:
        for groups, rows_of_kind, shared in (
            (by_identity, part.writes, attrgetter("identity_hash", *where)),
            (by_key, part.keyed, attrgetter("key_hash", *where)),
            (by_spelling, part.spelled, attrgetter("loose_hash", *where)),
        ):
            for operation in rows_of_kind:
                groups[shared(operation)].append(operation)
        for rows in part.histories:
            histories[rows.per, rows.key].append(rows)

    for (identity_hash, name, *_), records in by_identity.items():
        first = records[0]
        plain = first.kind == attr.WRITE and first.status != attr.UNKNOWN and not first.wraps_writes
        if len(records) == 1 and plain and name not in known.anonymous_names:
            summary.writes += 1  # nearly every write: made once, with nothing to say about it
            continue
        distinct = in_order(records)
        records = without_outer_layers(distinct)
        summary.operations -= len(distinct) - len(records)
        summary.writes += sum(record.kind == attr.WRITE for record in records)
        looks = [record for record in records if record.kind != attr.WRITE]
        unnameable = len(looks) == len(records) and (first.run_id, name) in known.unnameable
        if looks and (unnameable or not identity_hash):
            summary.findings.append(unmatched(looks))
        elif looks and (meant := probably_meant(name, known.write_names)):
            summary.findings.append(unmatched(looks, meant))
        elif identity_hash and records:
            summary.findings += check_identity(records, settings)
        if name in known.anonymous_names:
            _count_namesakes(records, settings, summary)
    for records in by_key.values():
        if len(records) > 1:
            summary.findings += check_key(_attempts(records), settings)
    for records in by_spelling.values():
        if any(record.identity_hash != records[0].identity_hash for record in records):
            summary.findings += check_spellings(_attempts(records), settings)
    for (per, key), pieces in histories.items():
        _check_history(job, known, per, key, pieces, summary)
    return summary


def _attempts(records: Iterable[Operation]) -> list[Operation]:
    return without_outer_layers(in_order(records))


def _count_namesakes(records: list[Operation], settings: Settings, summary: Summary) -> None:
    groups: defaultdict[Namesake, list[Operation]] = defaultdict(list)
    for record in records:
        if record.kind == attr.WRITE:
            groups[namesake(record, settings)].append(record)
    for key, group in groups.items():
        if group[0].identity_hash:
            found = Namesakes(identified=sum(map(is_live, group)))
        else:
            found = Namesakes.of_anonymous(group, settings)
        summary.namesakes.setdefault(key, Namesakes()).merge(found)


def _check_history(
    job: Job, known: Known, per: str, key: str, pieces: list[HistoryRows], summary: Summary
) -> None:
    records = _attempts(operation for piece in pieces for operation in piece.operations)
    if per == "identity" and not records:
        return
    outcomes = {piece.outcome for piece in pieces} - {None}
    # A crash counts as a failure only if the work was not delivered again.
    succeeded = outcomes - {"crashed"} == {"succeeded"} if outcomes else None
    if per == "identity":
        has_gaps, where = known.any_gaps, f"identity {records[0].identity or key[:32]}"
    else:
        has_gaps = any(p.has_gaps or (known.unplaced_gaps and not p.sealed) for p in pieces)
        where = key
    history = History(records, job.settings, succeeded, has_gaps)
    anonymous = per == "identity" and not records[0].identity_hash
    for at, rule in enumerate(job.invariants):
        if rule.per != per:
            continue
        tally = summary.tallies.setdefault(at, Tally())
        if anonymous and not rule.handles_anonymous:
            tally.add("inconclusive", f"{records[0].name} has no identity", where, records)
        else:
            tally.add(*evaluate(rule, history), where, records)
