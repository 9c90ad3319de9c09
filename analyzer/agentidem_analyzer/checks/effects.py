"""From records to effects: resends folded, attempts grouped, and each joined to its effect."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

from msgspec import msgpack

from agentidem_otel import attributes as attr
from agentidem_otel.tools.spelling import merge_currencies

from ..model import TIME_ROUNDING, Record

_MAX_CURRENCIES = 64  # keeps the grouping linear
_CERTAINTY = {attr.FAILED: 0, attr.UNKNOWN: 1, attr.SUCCESS: 2}


def in_order(records: Iterable[Record]) -> list[Record]:
    """Each span once, by start time. A finished record replaces a start record."""
    kept: list[Record] = []
    for record in sorted(records, key=attrgetter("span_id", "trace_id", "start")):
        other = kept[-1] if kept else None
        if other is None or not _is_same_span(other, record):
            kept.append(record)
        elif other != record:
            kept[-1] = max(other, record, key=_preference)
    return (
        kept
        if len(kept) < 2
        else sorted(kept, key=lambda o: (o.start, o.index or 0, o.trace_id, o.span_id))
    )


def _is_same_span(one: Record, other: Record) -> bool:
    # Ids alone will not do: after `random.seed`, the SDK makes the same ones again.
    same_ids = one.span_id == other.span_id and one.trace_id == other.trace_id
    return same_ids and abs(one.start - other.start) <= TIME_ROUNDING


def _preference(record: Record) -> tuple[bool, int, int, bytes]:
    # Copies that differ (one was scrubbed, say) must give one answer in any order.
    encoded = msgpack.encode(record)
    return (not record.pending, _CERTAINTY.get(record.status, 0), len(encoded), encoded)


def scope_of(operation: Record) -> str:
    """Within what the identity has to be unique: everywhere, unless `scope="invocation"`."""
    if not operation.per_invocation:
        return ""
    return operation.delivery_id or _home_of(operation)


def _home_of(record: Record) -> str:
    """Its invocation, or else its trace. A span with no parent is a trace that shows nothing."""
    return record.invocation_id or (record.trace_id if record.parent_id else "")


def by_scope(records: list[Record]) -> Iterable[list[Record]]:
    """Divide the records of one name and identity. Probes and approvals follow the writes."""
    scoped = {_home_of(r): scope_of(r) for r in records if r.per_invocation}
    if not scoped:
        return [records]
    scopes: defaultdict[str, list[Record]] = defaultdict(list)
    for record in records:
        home = _home_of(record)
        theirs = scoped.get(home, record.delivery_id or home)
        scopes[scope_of(record) if record.kind == attr.WRITE else theirs].append(record)
    return scopes.values()


def by_currency(records: list[Record]) -> list[list[Record]]:
    """A loose match leaves signs out. A write with none goes with the first that it fits."""
    if not any(record.currency for record in records):
        return [records]
    signs: list[str] = []
    placed: dict[str, list[Record]] = {}
    groups: list[list[Record]] = []
    for record in records:
        if record.currency in placed:
            placed[record.currency].append(record)
            continue
        for at, known in enumerate(signs[:_MAX_CURRENCIES]):
            if (merged := merge_currencies(known, record.currency)) is not None:
                signs[at] = merged
                placed[record.currency] = groups[at]
                groups[at].append(record)
                break
        else:
            signs.append(record.currency)
            groups.append(placed.setdefault(record.currency, [record]))
    return groups


def within_window(records: list[Record], window: int | None) -> Iterator[list[Record]]:
    begin = 0
    if window is not None:
        # Only an attempt that may have taken effect keeps a window open.
        live = [(at, each) for at, each in enumerate(records) if is_live(each)]
        for (_, earlier), (at, later) in pairwise(live):
            if later.start - earlier.start > window:
                yield records[begin:at]
                begin = at
    yield records[begin:]


def is_live(record: Record) -> bool:
    """A write that took effect, or may have."""
    return record.kind == attr.WRITE and record.status != attr.FAILED


@dataclass(slots=True, eq=False)
class Effect:
    """What one or more attempts made, or may have made."""

    attempts: list[Record] = field(default_factory=list)
    effect_hash: str = ""
    confirmed: bool = False
    rests_on: set[str] = field(default_factory=set)

    def accepts(self, attempt: Record) -> bool:
        return not (self.effect_hash and attempt.effect_hash not in ("", self.effect_hash))


def count_effects(records: Iterable[Record], key_lifetime: int) -> list[Effect]:
    """Each live attempt joins an earlier effect or makes a new one. Effects never merge."""
    ledger = _Effects(key_lifetime)
    # A replay is known only when it ends: it can overtake the attempt that did the work.
    live = sorted(filter(is_live, records), key=lambda o: max(o.start, o.end * o.replayed))
    for attempt in live:
        ledger.add(attempt)
    return ledger.effects


def bounds_of(effects: list[Effect]) -> tuple[int, int]:
    return sum(effect.confirmed for effect in effects), len(effects)


class _Effects:
    def __init__(self, key_lifetime: int) -> None:
        self.effects: list[Effect] = []
        self._key_lifetime = key_lifetime
        self._by_id: dict[str, Effect] = {}
        self._by_key: dict[str, tuple[int, Effect]] = {}
        # For attempts that may join any effect: a stack for each of confirmed and unconfirmed.
        self._without_id: tuple[list[Effect], list[Effect]] = ([], [])
        self._last_confirmed: Effect | None = None

    def add(self, attempt: Record) -> None:
        effect, reason = self._earlier(attempt)
        if effect is None:
            effect = Effect()
            self.effects.append(effect)
            self._without_id[1].append(effect)
        else:
            effect.rests_on.add(reason)
        effect.attempts.append(attempt)
        if attempt.status == attr.SUCCESS and not effect.confirmed:
            effect.confirmed = True
            self._last_confirmed = effect
            self._without_id[0].append(effect)
        if attempt.effect_hash:
            effect.effect_hash = attempt.effect_hash
            self._by_id[attempt.effect_hash] = effect
        if attempt.key_hash and self._holder_of_key(attempt) is None:
            self._by_key[attempt.key_hash] = (attempt.start, effect)

    def _holder_of_key(self, attempt: Record) -> Effect | None:
        first_use, effect = self._by_key.get(attempt.key_hash, (0, None))
        return effect if attempt.start - first_use <= self._key_lifetime else None

    def _earlier(self, attempt: Record) -> tuple[Effect | None, str]:
        if attempt.effect_hash in self._by_id:
            return self._by_id[attempt.effect_hash], "the same effect id"
        holder = self._holder_of_key(attempt)
        if holder is not None and holder.accepts(attempt):
            return holder, "the service honouring its idempotency key"
        if attempt.replayed:
            return self._any_earlier(attempt), "the service's word that it replayed"
        if attempt.idempotent:
            return self._any_earlier(attempt), "the write being marked idempotent"
        return None, ""

    def _any_earlier(self, attempt: Record) -> Effect | None:
        """A confirmed effect if one fits: the attempt is no proof of an unconfirmed one."""
        if not attempt.effect_hash:
            return self._last_confirmed or (self.effects[-1] if self.effects else None)
        for stack in self._without_id:
            while stack and stack[-1].effect_hash:
                stack.pop()
            if stack:
                return stack[-1]
        return None
