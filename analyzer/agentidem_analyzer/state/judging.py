"""One group as it is stored, and what its stage makes of it. Nothing here touches the file."""

from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

from msgspec import Struct, msgpack

from agentidem_otel import attributes as attr

from ..checks.grouping import across_scopes
from ..checks.totals import Totals
from ..engine.rows import Outbox, Stage, TraceRows, WriteRows, decode_record, redelivered_in
from ..model.records import Record, Settings
from ..model.resends import in_order
from . import version1

# For each stage, by a group's key and then by sender: encoded rows, or None to take them back.
Incoming = dict[Stage, dict[str, dict[str, bytes | None]]]

_encode = msgpack.Encoder().encode
# An enum is slow to look its members up.
TRACES, INVOCATIONS, WRITES = Stage.TRACES, Stage.INVOCATIONS, Stage.WRITES


class Part(Struct, array_like=True, gc=False):
    time: int
    rows: bytes


class Counted(Struct, array_like=True, frozen=True, gc=False):
    """A group's share of the totals, which is taken back when it is judged again."""

    operations: int = 0
    model_calls: int = 0
    seals: int = 0
    unsealed: int = 0


class StoredGroup(Struct, array_like=True, gc=False):
    # By the group that sent each. One from the input goes by its digest, so a copy adds nothing.
    parts: dict[str, Part] = {}
    sent_to: list[tuple[Stage, str]] = []
    counted: Counted = Counted()
    has_findings: bool = False
    # That of its parts. A group that version 1 stored has no number.
    layout: int = version1.LAYOUT_NUMBER


def nothing_incoming() -> Incoming:
    return {stage: {} for stage in Stage}


def incoming_from(outbox: Outbox) -> Incoming:
    """What the map stage has made."""
    incoming = nothing_incoming()
    for (stage, key), rows in sent_by(outbox).items():
        incoming[stage][key] = {blake2b(rows, digest_size=8).hexdigest(): rows}
    return incoming


def sent_by(outbox: Outbox) -> dict[tuple[Stage, str], bytes]:
    return {(stage, str(place)): _encode(rows) for (stage, place), rows in outbox.rows()}


def counted_in(totals: Totals) -> Counted:
    counted, whole = totals.counted, totals.completeness
    unsealed = whole.unsealed - whole.incomplete_invocations
    return Counted(counted.operations, counted.model_calls, whole.seals, unsealed)


def is_plain(stage: Stage, parts: list[Any], *, needs_every_write: bool) -> bool:
    """A trace with no record; or what matters only if repeated, and was seen once."""
    if stage is TRACES:
        return not any(map(_records_of_trace, parts))
    if stage is INVOCATIONS or needs_every_write:
        return False
    identities = keys = spellings = unmarked = sends = deliveries = 0
    for rows in parts:
        if rows.always_checked or rows.histories:
            return False
        identities += len(rows.by_identity.hashes)
        keys += len(rows.by_key.hashes)
        spellings += len(rows.by_spelling.hashes)
        unmarked += len(rows.unmarked.hashes)
        sends += len(rows.keyed_sends.hashes)
        deliveries += len(rows.by_delivery)
    is_repeated = identities > 1 or keys > 1 or spellings > 1 or unmarked > 1 or sends > 1
    return not (is_repeated or (deliveries > 1 and redelivered_in(parts)))


def _records_of_trace(rows: TraceRows) -> object:
    return rows.records or rows.client_spans


def is_sensitive(stage: Stage, parts: list[Any]) -> bool:
    """A trace that has something to fold, or an identity that has a probe or an approval."""
    if stage is TRACES:
        for rows in parts:
            for encoded in rows.records.values():
                for record in map(decode_record, encoded):
                    if record.layer or record.request:
                        return True
            if rows.client_spans:
                return True
    return stage is WRITES and any(x.kind != attr.WRITE for y in parts for x in y.always_checked)


def records_in(parts: list[WriteRows]) -> list[Record]:
    """Those that are there by their identity."""
    records = []
    for rows in parts:
        records += rows.always_checked
        records += map(decode_record, rows.by_identity.records)
    return records


def writes_in(rows: WriteRows, settings: Settings) -> list[str]:
    """The name of each write that one part counts for."""
    if not (rows.by_identity.records or rows.always_checked):
        return []
    records = records_in([rows])
    if len(records) > 1:  # some may be copies of one span
        records = [x for group in across_scopes(records, settings) for x in in_order(group)]
    return [x.name for x in records if x.kind == attr.WRITE and x.maybe_same_as is None]


def times_in(parts: list[Any]) -> Iterator[int]:
    for invocation in (each for rows in parts for each in rows.invocations.values()):
        yield from (each.start for each in (*invocation.members, *invocation.requests))
        yield from (time for seal in invocation.seals for time in (seal.start, seal.end))
