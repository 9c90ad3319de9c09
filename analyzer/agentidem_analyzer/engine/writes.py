"""The second reduce stage: one partition of logical writes, keys and histories."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, compress
from operator import attrgetter

from msgspec import msgpack

from agentidem_otel import attributes as attr

from ..checks.anonymous import Namesake, Namesakes, namesake, probably_meant, unmatched
from ..checks.duplicates import check_identity
from ..checks.effects import in_order, is_live
from ..checks.keys import check_key
from ..checks.layers import without_outer_layers
from ..checks.respelling import check_spellings
from ..invariants.evaluation import Tally, evaluate
from ..invariants.history import History
from ..model import Record, Settings
from .job import HistoryRows, Job, Known, Summary, WriteRows

_decode = msgpack.Decoder(Record).decode


def reduce_writes(job: Job, known: Known, parts: Iterable[WriteRows]) -> Summary:
    settings, summary = job.settings, Summary()
    rows = WriteRows()
    for part in parts:
        rows.writes += part.writes
        rows.quiet_hashes += part.quiet_hashes
        rows.quiet += part.quiet
        rows.keyed += part.keyed
        rows.spelled += part.spelled
        rows.histories += part.histories

    # Nearly every write was made once, and there is nothing to say about it.
    repeated = _repeated(chain(rows.quiet_hashes, (each.identity_hash for each in rows.writes)))
    wanted = map(repeated.__contains__, rows.quiet_hashes)
    chosen = rows.quiet if known.anonymous_names else compress(rows.quiet, wanted)
    woken = [each if isinstance(each, Record) else _decode(each) for each in chosen]
    summary.writes = len(rows.quiet) - len(woken)
    for records in _groups(rows.writes + woken, "identity_hash", settings):
        _check_write(records, settings, known, summary)
    for field, check, given in (
        ("key_hash", check_key, rows.keyed),
        ("loose_hash", check_spellings, rows.spelled),
    ):
        repeated = _repeated(map(attrgetter(field), given))
        for records in _groups(
            (o for o in given if getattr(o, field) in repeated), field, settings
        ):
            if len({(record.identity_hash, record.currency) for record in records}) > 1:
                summary.findings += check(_attempts(records), settings)
    histories: defaultdict[tuple[str, str], list[HistoryRows]] = defaultdict(list)
    for piece in rows.histories:
        histories[piece.per, piece.key].append(piece)
    for (per, key), pieces in histories.items():
        _check_history(job, known, per, key, pieces, summary)
    return summary


def _repeated(values: Iterable[str]) -> set[str]:
    return {value for value, times in Counter(values).items() if times > 1}


def _groups(records: Iterable[Record], field: str, settings: Settings) -> Iterable[list[Record]]:
    shared = attrgetter(field, "name", "run_id", "environment", *["trace_id"] * settings.per_trace)
    groups: defaultdict[tuple[str, ...], list[Record]] = defaultdict(list)
    for record in records:
        groups[shared(record)].append(record)
    return groups.values()


def _check_write(records: list[Record], settings: Settings, known: Known, summary: Summary) -> None:
    first, distinct = records[0], in_order(records)
    records = without_outer_layers(distinct)
    looks = [record for record in records if record.kind != attr.WRITE]
    summary.operations -= len(distinct) - len(records)
    summary.writes += len(records) - len(looks)
    unnameable = len(looks) == len(records) and (first.run_id, first.name) in known.unnameable
    if looks and (unnameable or not first.identity_hash):
        summary.findings.append(unmatched(looks))
    elif looks and (meant := probably_meant(first.name, known.write_names)):
        summary.findings.append(unmatched(looks, meant))
    elif first.identity_hash:
        summary.findings += check_identity(records, settings)
    if first.name in known.anonymous_names:
        _count_namesakes(records, settings, summary)


def _attempts(records: Iterable[Record]) -> list[Record]:
    return without_outer_layers(in_order(records))


def _count_namesakes(records: list[Record], settings: Settings, summary: Summary) -> None:
    groups: defaultdict[Namesake, list[Record]] = defaultdict(list)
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
