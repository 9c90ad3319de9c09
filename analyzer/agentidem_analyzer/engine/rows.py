"""The rows that travel between stages, and the partition that each goes to.

A partition holds every row with some hashes, so a group is never divided between two tasks.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Any, NamedTuple
from zlib import crc32

from msgspec import Raw, Struct, field, msgpack

from ..checks.anomalies.redeliveries import delivery_of, may_be_redelivered
from ..checks.invocation import Invocation
from ..checks.trust import may_count
from ..checks.write import matters_only_if_repeated, with_key_on_the_wire
from ..dialects.context import Labelled
from ..dialects.requests import as_a_write, writes
from ..invariants.grouping import HistoryPart
from ..model.records import Record, Seal

# A record waits for its stage as bytes, since a large heap of objects slows everything down.
_encode = msgpack.Encoder().encode
decode_record = msgpack.Decoder(Record).decode


def _as_bytes(record: Record) -> Raw:
    return Raw(_encode(record))


class Stage(StrEnum):
    """The stages that take rows, in their order, by what each groups them on."""

    TRACES = "traces"
    INVOCATIONS = "invocations"
    KEYS = "keys"
    WRITES = "writes"


class Partition(NamedTuple):
    stage: Stage
    # Its number; or the key of its one group, with `ONE_FOR_EACH_GROUP`.
    place: int | str


# In place of a number of partitions.
ONE_FOR_EACH_GROUP = 0

EncodedRows = dict[Partition, bytes]
# The compiled module's rows, which only it can read, by their name.
Packed = dict[str, bytes]


class TraceRows(Struct, gc=False, array_like=True):
    # By trace id.
    records: dict[str, list[Raw]] = {}
    # Those of other instrumentations' requests, which mostly turn out not to matter.
    client_spans: list[Record] = []
    # By trace id, the parent of each span that was decoded and is no record.
    parents: dict[str, dict[str, str]] = {}
    labelled: dict[str, list[Labelled]] = {}
    packed: Packed = {}
    # Those with a delivery id, which the tool spans inside them lack. Only with tool rules.
    seals: list[Seal] = []


class Trace(Struct, gc=False):
    """All the rows of one trace."""

    encoded: list[Raw] = []
    records: list[Record] = []
    client_spans: list[Record] = []
    parents: dict[str, str] = {}
    labelled: list[Labelled] = []
    seals: list[Seal] = []

    def add_parents(self, more: dict[str, str]) -> None:
        """Of spans with one id, the same one counts in whatever order they were read."""
        known = self.parents
        if known:
            more = more | {x: max(known[x], more[x]) for x in known.keys() & more.keys()}
        known |= more


class InvocationRows(Struct, gc=False, array_like=True):
    # By invocation id, or else by trace id.
    invocations: dict[str, Invocation] = {}
    packed: Packed = {}


class Hashed(Struct, gc=False, array_like=True):
    """Records, each beside a hash of it, so that only those whose hash repeats need decoding."""

    hashes: list[str] = []
    records: list[Raw] = []

    def add(self, its_hash: str, record: Raw) -> None:
        self.hashes.append(its_hash)
        self.records.append(record)


class Delivered(Struct, gc=False, array_like=True):
    """A write beside its delivery, so that only those of a redelivered id need decoding."""

    delivery_id: str
    delivery: str
    record: Raw


class WriteRows(Struct, gc=False, array_like=True):
    """Those of the keys stage too, which has only `by_key` and `keyed_sends`."""

    # Records that may have a finding even alone, such as an UNKNOWN write or a probe.
    always_checked: list[Record] = []
    by_identity: Hashed = field(default_factory=Hashed)
    by_key: Hashed = field(default_factory=Hashed)
    by_spelling: Hashed = field(default_factory=Hashed)
    unmarked: Hashed = field(default_factory=Hashed)
    histories: list[HistoryPart] = []
    packed: Packed = {}
    by_delivery: list[Delivered] = []
    # The ids of the invocations that ran to their end, beside the writes of their delivery ids.
    finished: list[str] = []
    # The attempts that a reused key swallowed, beside the others of their identities.
    swallowed: list[Record] = []
    # By their keys: the requests whose replies may show that a service honours keys.
    keyed_sends: Hashed = field(default_factory=Hashed)

    @property
    def hashed(self) -> tuple[Hashed, ...]:
        return self.by_identity, self.by_spelling, self.unmarked, self.by_key, self.keyed_sends

    def hashes(self) -> Iterator[str]:
        """Each that it has a row for."""
        yield from (record.identity_hash for record in (*self.always_checked, *self.swallowed))
        for each in self.hashed:
            yield from each.hashes


_DECODERS: dict[Stage, msgpack.Decoder[Any]] = {
    Stage.TRACES: msgpack.Decoder(TraceRows),
    Stage.INVOCATIONS: msgpack.Decoder(InvocationRows),
    Stage.KEYS: msgpack.Decoder(WriteRows),
    Stage.WRITES: msgpack.Decoder(WriteRows),
}


class Outbox:
    """The rows that one task makes for later stages."""

    def __init__(self, partitions: int) -> None:
        self._partitions = partitions
        self._traces: defaultdict[int | str, TraceRows] = defaultdict(TraceRows)
        self._invocations: defaultdict[int | str, InvocationRows] = defaultdict(InvocationRows)
        self._keys: defaultdict[int | str, WriteRows] = defaultdict(WriteRows)
        self._writes: defaultdict[int | str, WriteRows] = defaultdict(WriteRows)
        self._stages: dict[Stage, dict[int | str, Any]] = {
            Stage.TRACES: self._traces,
            Stage.INVOCATIONS: self._invocations,
            Stage.KEYS: self._keys,
            Stage.WRITES: self._writes,
        }
        self._open_traces: dict[str, list[Raw]] = {}
        self._open_invocations: dict[str, Invocation] = {}

    def _place(self, key: str) -> int | str:
        return crc32(key.encode()) % self._partitions if self._partitions else key

    def for_trace(self, trace_id: str) -> TraceRows:
        return self._traces[self._place(trace_id)]

    def send_to_trace(self, record: Record) -> None:
        records = self._open_traces.get(record.trace_id)
        if records is None:
            records = self.for_trace(record.trace_id).records[record.trace_id] = []
            self._open_traces[record.trace_id] = records
        records.append(_as_bytes(record))

    def send_client_span(self, record: Record) -> None:
        self.for_trace(record.trace_id).client_spans.append(record)

    def send_link(
        self, trace_id: str, span_id: str, parent_id: str, labelled: Labelled | None
    ) -> None:
        """A span's place in its trace."""
        if labelled:
            self.for_trace(trace_id).labelled.setdefault(trace_id, []).append(labelled)
        self.note_parent(trace_id, span_id, parent_id)

    def note_parent(self, trace_id: str, span_id: str, parent_id: str) -> None:
        parents = self.for_trace(trace_id).parents.setdefault(trace_id, {})
        parents[span_id] = max(parent_id, parents.get(span_id, ""))

    def for_invocation(self, invocation_id: str, trace_id: str, run_id: str) -> Invocation:
        key = invocation_id or trace_id
        invocation = self._open_invocations.get(key)
        if invocation is None:
            invocation = Invocation(invocation_id=invocation_id, trace_id=trace_id, run_id=run_id)
            self._open_invocations[key] = invocation
            self._invocations[self._place(key)].invocations[key] = invocation
        elif trace_id != invocation.trace_id or run_id or key == trace_id:
            invocation.note_ids(invocation_id, trace_id, run_id)
        return invocation

    def invocation_of(self, record: Record) -> Invocation:
        return self.for_invocation(record.invocation_id, record.trace_id, record.run_id)

    def for_writes(self, key: str) -> WriteRows:
        return self._writes[self._place(key)]

    def send_write(self, record: Record, encoded: Raw | None = None) -> None:
        """Send a write, probe or approval to each check of `checks.write` that takes it."""
        identity, encoded = record.identity_hash, encoded or _as_bytes(record)
        rows = self.for_writes(identity or record.name)
        if matters_only_if_repeated(record):
            rows.by_identity.add(identity, encoded)
        else:
            rows.always_checked.append(record)
        if record.loose_hash:
            self.for_writes(record.loose_hash).by_spelling.add(record.loose_hash, encoded)
        self._send_by_delivery(record, encoded)
        if record.sends:
            encoded = _as_bytes(record := with_key_on_the_wire(record))
        if may_count(record):
            self._send_by_key(record.key_hash, encoded)

    def send_keyed(self, send: Record) -> None:
        self._keys[self._place(send.key_hash)].keyed_sends.add(send.key_hash, _as_bytes(send))

    def send_unmarked(self, request: Record) -> None:
        """Send a request that is not judged, so that a repeat of it can at least be named."""
        if writes(request) and request.identity_hash:
            encoded = _as_bytes(request)
            self.for_writes(request.identity_hash).unmarked.add(request.identity_hash, encoded)
            self._send_by_delivery(request, encoded)
            if may_count(request):
                self._send_by_key(request.key_hash, _as_bytes(as_a_write(request)))

    def _send_by_delivery(self, record: Record, encoded: Raw) -> None:
        if may_be_redelivered(record):
            delivered = Delivered(record.delivery_id, delivery_of(record), encoded)
            self.for_writes(record.delivery_id).by_delivery.append(delivered)

    def _send_by_key(self, key_hash: str, encoded: Raw) -> None:
        self._keys[self._place(key_hash)].by_key.add(key_hash, encoded)

    def add_packed(self, stage: Stage, packed: dict[str, list[bytes]]) -> None:
        """Each list has the rows of every partition. A task adds rows of one name only once."""
        for name, partitions in packed.items():
            for number, content in enumerate(partitions):
                if content:
                    self._stages[stage][number].packed[name] = content

    def rows(self) -> Iterator[tuple[Partition, Any]]:
        """The rows for each partition that has any."""
        for stage, partitions in self._stages.items():
            for place, rows in partitions.items():
                yield Partition(stage, place), rows

    def encode(self) -> EncodedRows:
        return {partition: _encode(rows) for partition, rows in self.rows()}


def redelivered_in(parts: Iterable[WriteRows]) -> set[str]:
    """The delivery ids under which more than one delivery has written."""
    first: dict[str, str] = {}
    rows = (each for part in parts for each in part.by_delivery)
    return {
        x.delivery_id for x in rows if first.setdefault(x.delivery_id, x.delivery) != x.delivery
    }


def decode_rows(stage: Stage, encoded: Iterable[bytes]) -> Iterator[Any]:
    return map(_DECODERS[stage].decode, encoded)
