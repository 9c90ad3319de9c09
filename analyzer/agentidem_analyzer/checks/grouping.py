"""Which attempts are one logical write. Findings, invariants and the suite all group by this."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple, TypeVar

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.spelling import merge_currencies

from ..model.records import Record, Settings, given_delivery_id
from .effects import Bounds, Effect, count_effects, is_live, with_own_errors_in_doubt
from .probes import Disagreement, apply_probes
from .sends import with_sends
from .tool_calls import KnownTools

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
IdentityOf = Callable[[Record], str]

_MAX_CURRENCIES = 64  # keeps the grouping linear

_OTHER_KINDS = frozenset({attr.READ, attr.COMMIT, attr.REQUEST})
_own_identity: IdentityOf = attrgetter("identity_hash")


class WriteKey(NamedTuple):
    """Attempts with equal keys are tries at one write. A field that does not apply is empty."""

    # Test runs and deployment environments are never compared with each other.
    run_id: str
    environment: str
    name: str
    identity_hash: str
    # With `scope="invocation"`, the delivery within which the identity is unique.
    scope: str
    # Only with `--scope trace`.
    trace_id: str


@dataclass(slots=True)
class LogicalWrite:
    """One thing that should happen once: its attempts, probes and approvals, and its effects."""

    records: list[Record]
    effects: list[Effect]
    bounds: Bounds
    # A probe that found more effects than the spans allow, and one that found fewer.
    surplus: Disagreement | None = None
    shortfall: Disagreement | None = None


def is_about_a_write(record: Record) -> bool:
    """A write, a probe or an approval. The other kinds belong to no logical write."""
    return record.kind not in _OTHER_KINDS


def write_key(
    record: Record,
    settings: Settings,
    *,
    identity_hash: str | None = None,
    scope: str | None = None,
) -> WriteKey:
    """The keywords replace the record's own values, for a caller that wants a wider group."""
    return WriteKey(
        run_id=record.run_id,
        environment=record.environment,
        name=record.name,
        identity_hash=record.identity_hash if identity_hash is None else identity_hash,
        scope=scope_of(record) if scope is None else scope,
        trace_id=record.trace_id if settings.per_trace else "",
    )


def scope_of(record: Record) -> str:
    """The delivery that a `scope="invocation"` write belongs to. Empty means everywhere."""
    return (record.delivery_id or _enclosing_work(record)) if record.per_invocation else ""


def needs_delivery_id(record: Record) -> bool:
    """Its scope is a delivery whose id it lacks. The id may be on its invocation's span."""
    return record.per_invocation and not record.delivery_id


def _enclosing_work(record: Record) -> str:
    """The id of its invocation, or else of its trace.

    A span with no parent starts a trace of its own, and so does its retry. Such a trace is no
    unit of work, and is left out.
    """
    return record.invocation_id or (record.trace_id if record.parent_id else "")


def group_by(records: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: defaultdict[K, list[T]] = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return groups


def content_among(attempts: Iterable[Record]) -> IdentityOf:
    """Gives one value for those of these attempts that are the same but for their spelling.

    Only some attempts at a write may have its loose hash, such as those that met an error.
    """
    loose = {each.identity_hash: each.loose_hash for each in attempts if each.loose_hash}
    return lambda attempt: loose.get(attempt.identity_hash, attempt.identity_hash)


def across_scopes(
    records: Iterable[Record], settings: Settings, identity_of: IdentityOf = _own_identity
) -> Iterable[list[Record]]:
    """Group by write key, apart from the scope. `identity_of` can compare another hash."""

    def key(record: Record) -> tuple[str, ...]:
        # A plain tuple, since this runs for every record that is checked.
        trace_id = record.trace_id if settings.per_trace else ""
        return record.run_id, record.environment, record.name, identity_of(record), trace_id

    return group_by(records, key).values()


def by_scope(records: list[Record]) -> Iterable[list[Record]]:
    """Divide a group from `across_scopes`. A probe or an approval goes with the writes near it."""
    scopes = {_enclosing_work(each): scope_of(each) for each in records if each.per_invocation}
    if not scopes:
        return [records]
    with_writes = {scope_of(each) for each in records if each.per_invocation}

    def scope(record: Record) -> str:
        if record.kind == attr.WRITE:
            return scope_of(record)
        # One invocation can hold several deliveries, each in a nested one.
        if given_delivery_id(record) or (record.delivery_id and record.delivery_id in with_writes):
            return record.delivery_id
        work = _enclosing_work(record)
        return scopes.get(work, record.delivery_id or work)

    return group_by(records, scope).values()


def logical_writes(
    records: Iterable[Record],
    settings: Settings,
    identity_of: IdentityOf = _own_identity,
    tools: KnownTools | None = None,
) -> Iterator[LogicalWrite]:
    """Group ordered records by write key, currency and `--window`, and count their effects."""
    for same_identity in across_scopes(filter(is_about_a_write, records), settings, identity_of):
        for same_scope in by_scope(same_identity):
            for same_currency in _by_currency(same_scope):
                yield from _in_each_window(same_currency, settings, tools)


def _in_each_window(
    records: list[Record], settings: Settings, tools: KnownTools | None
) -> Iterator[LogicalWrite]:
    made_earlier = 0
    for in_window in by_window(records, settings.window):
        group = with_sends(with_own_errors_in_doubt(in_window))
        doubt = partial(tools.doubt, in_window) if tools else None
        effects = count_effects(group, settings.key_lifetime, doubt)
        if len(effects) == 1 and all(x.basis == attr.OWN_ERROR for x in effects[0].attempts):
            # One key ties those errors, so they hide no repeat, and stand as the spans give them.
            group = with_sends(in_window)
            effects = count_effects(group, settings.key_lifetime, doubt)
        probed = apply_probes(group, effects, made_earlier)
        made_earlier += probed.bounds.most
        yield LogicalWrite(group, effects, probed.bounds, probed.surplus, probed.shortfall)


def _by_currency(records: list[Record]) -> list[list[Record]]:
    """A loose match ignores currency signs, but $5 is never €5.

    A record with no sign joins the first group that it does not contradict.
    """
    if not any(record.currency for record in records):
        return [records]
    signs: list[str] = []
    groups: list[list[Record]] = []
    group_for: dict[str, list[Record]] = {}
    for record in records:
        if record.currency not in group_for:
            for at, known in enumerate(signs[:_MAX_CURRENCIES]):
                if (merged := merge_currencies(known, record.currency)) is not None:
                    signs[at] = merged
                    group_for[record.currency] = groups[at]
                    break
            else:
                signs.append(record.currency)
                groups.append(group_for.setdefault(record.currency, []))
        group_for[record.currency].append(record)
    return groups


def by_window(records: list[Record], window: int | None) -> list[list[Record]]:
    """Start a new group wherever more than `window` lies between two live attempts."""
    if window is None:
        return [records]
    groups: list[list[Record]] = [[]]
    last_start = None
    for record in records:
        if is_live(record):
            if last_start is not None and record.start - last_start > window:
                groups.append([])
            last_start = record.start
        groups[-1].append(record)
    return groups
