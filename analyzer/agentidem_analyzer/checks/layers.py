"""One call seen by several hooks or instrumentations is one attempt."""

from collections import defaultdict

from msgspec.structs import replace

from agentidem_otel import attributes as attr

from ..model import Record

_LOOK_BACK = 32


def without_outer_layers(records: list[Record]) -> list[Record]:
    """The inner record knows the status, and the outer what the caller saw."""
    if not any(record.layer for record in records):
        return records
    kept: dict[int, Record] = {}
    open_calls: defaultdict[tuple[str, str, str], list[int]] = defaultdict(list)
    for at, record in enumerate(records):
        if record.wraps_writes:
            continue
        kept[at] = record
        if record.kind != attr.WRITE or not record.identity_hash:
            continue
        waiting = open_calls[record.trace_id, record.name, record.identity_hash]
        # Each outer record gives way to one inner record only, so no attempt can be lost.
        outer_at = next((n for n in waiting if _encloses(kept[n], record)), None)
        if outer_at is not None:
            waiting.remove(outer_at)
            if kept.pop(outer_at).observation == attr.LOST and record.status == attr.SUCCESS:
                kept[at] = replace(
                    record, observation=attr.LOST, fault=record.fault or records[outer_at].fault
                )
        if record.layer:
            waiting.append(at)
            del waiting[:-_LOOK_BACK]
    return list(kept.values())


def _encloses(outer: Record, inner: Record) -> bool:
    beside = not inner.layer and inner.parent_id == outer.parent_id
    if outer.effect_hash and inner.effect_hash not in ("", outer.effect_hash):
        return False
    # Two instrumentations that overlap may be two agents. Only one result shows one call.
    if not outer.ledger_id and (outer.result is None or outer.result != inner.result):
        return False
    return outer.layer != inner.layer and inner.start <= outer.end and not beside
