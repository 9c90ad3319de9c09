"""The entry point for writes: what happened to each logical write, and to each key."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from agentidem_otel import attributes as attr

from ..dialects.overlap import without_other_views
from ..dialects.requests import writes as is_a_write
from ..durations import spell
from ..model.records import Record, Settings
from ..model.report import Finding, safety_of
from ..model.resends import in_order
from . import assumptions
from .anomalies.approvals import check_approvals
from .anomalies.duplicates import check_effects, check_probes, check_respelling
from .anomalies.keys import key_reused, possible_reuse, reuses_in, with_their_true_status
from .anomalies.missing_identity import SameNameWrites, check_unmatched
from .anomalies.redeliveries import check_redeliveries
from .anomalies.requests import check_resent, check_unmarked
from .anomalies.rewording import check_reworded, may_be_reworded
from .findings import finding, label
from .grouping import across_scopes, group_by, logical_writes, write_key
from .ordering import CLOCK_TOLERANCE, in_causal_order, other_possible_orders
from .sends import acting_sends
from .totals import Context, Totals
from .trust import with_replays


def check_keys(context: Context, writes: Iterable[Record]) -> tuple[Totals, list[Record]]:
    """Check whole groups by `key_hash`. Also gives the attempts that a reused key swallowed."""
    settings, totals = context.settings, Totals()
    swallowed: list[Record] = []
    for same_key in group_by(writes, attrgetter("key_hash")).values():
        totals.assumptions.update(assumptions.of_key(in_order(same_key)))
        for records in across_scopes(same_key, settings, identity_of=attrgetter("key_hash")):
            reuses = list(reuses_in(ordered := in_order(records), settings))
            if not reuses and (doubt := possible_reuse(ordered)):
                totals.findings.append(doubt)
            for reuse in reuses:
                totals.findings.append(key_reused(reuse.first, reuse.swallowed))
                swallowed += with_their_true_status(reuse)
    return totals, swallowed


def check_writes(
    context: Context,
    *,
    by_identity: Iterable[Record],
    by_spelling: Iterable[Record],
    unmarked: Iterable[Record] = (),
    by_delivery: Iterable[Record] = (),
    finished: Set[str] = frozenset(),
) -> Totals:
    """Check writes, with their probes and approvals. The records may come in any order.

    Each argument holds whole groups: if it has one record with some hash, it has them all.

    Args:
        by_identity: Records selected by `identity_hash`; those without one, by name.
        by_spelling: Writes selected by `loose_hash`.
        unmarked: Requests that are not judged, selected by `identity_hash`.
        by_delivery: Writes and such requests, selected by `delivery_id`.
        finished: The ids of the invocations among those that ran to their end.
    """
    settings, totals = context.settings, Totals()
    by_spelling, unmarked, by_delivery = (
        with_replays(_not_excused(each, settings), context.replays)
        for each in (by_spelling, unmarked, by_delivery)
    )
    for records in across_scopes(with_replays(by_identity, context.replays), settings):
        _check_identity(without_other_views(in_order(records)), context, totals)
    totals.findings += check_respelling(in_order(by_spelling), settings)
    for found in check_unmarked(in_order(unmarked), settings):
        if isinstance(found, Finding):
            totals.findings.append(found)
        else:
            totals.not_covered.add(found)
    if not settings.under_test:  # there the baseline tells a repeat from the rest of the work
        redeliveries = check_redeliveries(by_delivery, finished, settings)
        totals.findings += redeliveries.findings
        totals.assumptions |= redeliveries.assumptions
    return totals


def note_attempts(records: list[Record], settings: Settings, totals: Totals) -> None:
    """The part of the checks that needs a whole trace, and sees each write before it is grouped."""
    writes = [record for record in records if record.kind == attr.WRITE]
    note_writes(writes, settings, totals)
    if any(map(may_be_reworded, writes)):
        totals.findings += check_reworded(in_order(_not_excused(writes, settings)), settings)
    if len(writes) < len(records):
        totals.findings += check_resent(_not_excused(records, settings), settings)
    for record in records:
        if record.kind == attr.REQUEST or (record.sends and not record.harmless):
            excused = (x for x in record.sends or [record] if x.harmless and is_a_write(x))
            totals.assumptions.update(assumptions.of_harmless(each.name) for each in excused)


def _not_excused(records: Iterable[Record], settings: Settings) -> list[Record]:
    return [each for each in records if not settings.excuses(each)]


def note_writes(writes: list[Record], settings: Settings, totals: Totals) -> None:
    """What each write shows by itself.

    Of writes that are alike in all that this reads, the compiled module passes on only one: see
    `sort_of` in compiled/src/traces.rs.
    """
    for write in writes:
        if settings.excuses(write):
            totals.write_names.note(replace(write, harmless=True))
            totals.assumptions.add(assumptions.of_harmless(write.name))
            continue
        totals.write_names.note(write)
        is_inferred = write.stands_for or write.is_a_guess
        if write.identity is None or write.per_invocation or is_inferred:
            totals.assumptions.update(assumptions.of_attempt(write))


def matters_only_if_repeated(record: Record) -> bool:
    """A write with a known outcome has no finding if its identity is seen only once.

    That is nearly every write, so the engine does not even decode these unless it has to.
    """
    if record.sends:
        sends = acting_sends(record)
        ids = {each.effect_hash for each in record.sends if each.effect_hash}
        if len(sends) > 1 or len(ids) > 1 or any(each.status == attr.UNKNOWN for each in sends):
            return False
    is_known = record.status in (attr.SUCCESS, attr.FAILED) and record.basis != attr.UNCLASSIFIED
    return is_known and bool(record.identity_hash)


def with_key_on_the_wire(record: Record) -> Record:
    """For the check of reused keys: a write that declares none has that of its one request."""
    sends = acting_sends(record)
    if sends and all(each.key_basis == "absent" for each in sends):
        return replace(record, key_basis="absent")
    if record.key_hash or len({each.key_hash for each in sends}) != 1:
        return record
    return replace(record, key=sends[0].key, key_hash=sends[0].key_hash, sends=())


def needs_every_write(context: Context) -> bool:
    """The exception to `matters_only_if_repeated`: a write with no identity may repeat any."""
    return bool(context.write_names.without_identity)


def _check_identity(records: list[Record], context: Context, totals: Totals) -> None:
    """Check the ordered records of one name and identity."""
    settings, first = context.settings, records[0]
    writes = [record for record in records if record.kind == attr.WRITE]
    others = [record for record in records if record.kind != attr.WRITE]
    # A call that may be the same as a write inside it has been counted as that write.
    totals.counted.writes += sum(write.times for write in writes if write.maybe_same_as is None)
    if others and (found := check_unmatched(others, context.write_names, has_writes=bool(writes))):
        totals.findings.append(found)
    elif first.identity_hash:
        # An approval that was given changes nothing, wherever it stands.
        order_matters = any(each.status != attr.APPROVED for each in others)
        judged = (_judge_in_any_order if order_matters else _judge)(records, context)
        totals.findings += judged.findings
        totals.assumptions |= judged.assumptions
    if first.name in context.write_names.without_identity:
        for key, group in group_by(
            _not_excused(writes, settings),
            lambda write: write_key(write, settings, identity_hash=""),
        ).items():
            same_name = totals.same_name_writes.setdefault(key, SameNameWrites())
            same_name.merge(SameNameWrites.of(group, settings))


@dataclass
class _Judged:
    findings: list[Finding]
    assumptions: set[str] = field(default_factory=set)
    # How many probes found a number of effects that the spans cannot explain.
    disagreements: int = 0


def _judge(records: list[Record], context: Context) -> _Judged:
    """Judge the records of one name and identity, taking their order as certain."""
    settings = context.settings
    judged = _Judged(list(check_approvals(records, settings)))
    partial = records[0].name in context.tools_with_partial_identity
    for write in logical_writes(records, settings, tools=context.known_tools):
        if _is_excused(write.records, settings):
            judged.findings += (x for x in check_probes(write) if x.code == "missing_effect")
            continue
        disagreements = list(check_probes(write))
        judged.findings += [*check_effects(write, identity_is_partial=partial), *disagreements]
        judged.disagreements += len(disagreements)
        judged.assumptions.update(assumptions.of_write(write, settings))
    return judged


def _is_excused(records: list[Record], settings: Settings) -> bool:
    """A probe or an approval has no mark of its own."""
    writes = [each for each in records if each.kind == attr.WRITE] or records
    return all(map(settings.excuses, writes))


def _judge_in_any_order(records: list[Record], context: Context) -> _Judged:
    """The same where there are probes or denials, whose place among the writes matters."""
    records = in_causal_order(records)
    judged = _judge(records, context)
    verdict = safety_of(judged.findings, [])
    if verdict == "inconclusive":
        return judged
    for order in other_possible_orders(records):
        other = _judge(order, context)
        # An order in which a probe finds what was not yet made is ruled out by that probe.
        if other.disagreements <= judged.disagreements and safety_of(other.findings, []) != verdict:
            doubtful = next(x for x in judged.findings + other.findings if x.severity != "INFO")
            message = (
                f"The verdict on {label(records[0])} depends on the order of records that "
                f"different processes made within {spell(CLOCK_TOLERANCE)} of each other, and "
                f"their clocks may differ by that much. In one order: {doubtful.message}"
            )
            return _Judged([finding("uncertain_order", message, records)])
    return judged
