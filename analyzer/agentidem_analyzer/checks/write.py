"""The entry point for writes: what happened to each logical write, and to each key."""

from collections.abc import Iterable
from operator import attrgetter

from agentidem_otel import attributes as attr

from ..model import Record
from ..resends import in_order
from .anomalies.approvals import check_approvals
from .anomalies.duplicates import check_effects, check_probes, check_respelling
from .anomalies.keys import check_key_reuse
from .anomalies.missing_identity import SameNameWrites, check_unmatched
from .grouping import across_scopes, group_by, logical_writes, write_key
from .totals import Context, Totals


def check_writes(
    context: Context,
    *,
    by_identity: Iterable[Record],
    by_key: Iterable[Record],
    by_spelling: Iterable[Record],
) -> Totals:
    """Check writes, with their probes and approvals. The records may come in any order.

    Each argument is a selection that holds every record with any hash that it holds at all.

    Args:
        by_identity: Records selected by `identity_hash`; those without one, by name.
        by_key: Writes selected by `key_hash`.
        by_spelling: Writes selected by `loose_hash`.
    """
    settings, totals = context.settings, Totals()
    for records in across_scopes(by_identity, settings):
        _check_identity(in_order(records), context, totals)
    for records in across_scopes(by_key, settings, identity_of=attrgetter("key_hash")):
        totals.findings += check_key_reuse(in_order(records), settings)
    totals.findings += check_respelling(in_order(by_spelling), settings)
    return totals


def matters_only_if_repeated(record: Record) -> bool:
    """A write with a known outcome has no finding if its identity is seen only once.

    That is nearly every write, so the engine does not even decode these unless it has to.
    """
    return bool(record.identity_hash) and record.status in (attr.SUCCESS, attr.FAILED)


def needs_every_write(context: Context) -> bool:
    """The exception to the above: a write with no identity may repeat any other."""
    return bool(context.write_names.without_identity)


def _check_identity(records: list[Record], context: Context, totals: Totals) -> None:
    """Check the ordered records of one name and identity."""
    settings, first = context.settings, records[0]
    writes = [record for record in records if record.kind == attr.WRITE]
    others = [record for record in records if record.kind != attr.WRITE]
    # A call that may be the same as a write inside it has been counted as that write.
    totals.counted.writes += sum(write.maybe_same_as is None for write in writes)
    if others and (found := check_unmatched(others, context.write_names, has_writes=bool(writes))):
        totals.findings.append(found)
    elif first.identity_hash:
        totals.findings += check_approvals(records, settings)
        partial = first.name in context.tools_with_partial_identity
        for write in logical_writes(records, settings):
            totals.findings += check_effects(write, identity_is_partial=partial)
            totals.findings += check_probes(write)
    if first.name in context.write_names.without_identity:
        for key, group in group_by(writes, lambda write: write_key(write, settings)).items():
            same_name = totals.same_name_writes.setdefault(
                key._replace(identity_hash=""), SameNameWrites()
            )
            same_name.merge(SameNameWrites.of(group, settings))
