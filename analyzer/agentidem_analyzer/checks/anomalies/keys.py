"""One idempotency key on different writes: the service swallows all but the first."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.spelling import loose, merge_currencies

from ...model.records import Record, Settings, given_delivery_id
from ...model.report import Finding
from ...model.volatile import without_volatile
from ..effects import ids_differ, is_live
from ..findings import finding, has_default_identity, label
from ..grouping import content_among, scope_of, write_key

_MAX_OWNERS_COMPARED = 16  # keeps the work on a hot key linear


class Reuse(NamedTuple):
    """The write that a key belongs to, and the attempts at other writes that carried it too."""

    first: Record
    swallowed: list[Record]
    # Its own write had succeeded before any of those.
    was_taken: bool


def reuses_in(records: list[Record], settings: Settings) -> Iterator[Reuse]:
    """Among the ordered writes of one name that carry one key."""
    uses = [record for record in records if record.identity_hash]
    for first, *later in _by_lifetime(uses, settings.key_lifetime):
        # The attempts at the write that the key belongs to. Each may say more of it than the first.
        owners = deque([first], maxlen=_MAX_OWNERS_COMPARED)
        owners_effect = first.effect_hash
        other_effects: dict[str, Record] = {}
        swallowed: list[Record] = []
        was_taken = first.status == attr.SUCCESS
        for use in later:
            if not _is_another_write(use, owners):
                owners.append(use)
                owners_effect = owners_effect or use.effect_hash
                was_taken |= use.status == attr.SUCCESS and not swallowed
            elif not ids_differ(owners_effect, use.effect_hash):
                swallowed.append(use)
            elif _are_different_writes(other_effects.setdefault(use.effect_hash, use), use):
                swallowed.append(use)  # it got an effect, but one that a third write had made
        if swallowed:
            yield Reuse(first, swallowed, was_taken)


def with_their_true_status(reuse: Reuse) -> Iterator[Record]:
    """An attempt that got the answer to another write has made no effect of its own.

    That is in doubt where the other write may never have reached the service.
    """
    for use in filter(is_live, reuse.swallowed):
        yield replace(use, status=attr.FAILED if reuse.was_taken or use.replayed else attr.UNKNOWN)


def as_swallowed(
    records: list[Record], swallowed: list[Record], settings: Settings
) -> list[Record]:
    """Whole identities, with the statuses of `with_their_true_status`."""
    statuses = {(each.trace_id, each.span_id): each.status for each in swallowed}
    others = (x for x in records if is_live(x) and (x.trace_id, x.span_id) not in statuses)
    tried_otherwise = {write_key(each, settings) for each in others}

    def judged(record: Record) -> Record:
        status = statuses.get((record.trace_id, record.span_id))
        # Doubt matters only beside an attempt that it could have repeated.
        if status == attr.FAILED or (status and write_key(record, settings) in tried_otherwise):
            return replace(record, status=status, basis="", sends=())
        return record

    return list(map(judged, records))


def _is_another_write(use: Record, owners: Iterable[Record]) -> bool:
    def described(record: Record) -> tuple[str, str, str]:
        return record.identity_hash, record.currency, scope_of(record)

    if any(described(owner) == described(use) for owner in owners):
        return False
    return any(_are_different_writes(owner, use) for owner in owners)


def _by_lifetime(uses: list[Record], key_lifetime: int) -> list[list[Record]]:
    """A key is honoured for a time from its first use. The next use after that starts afresh."""
    groups: list[list[Record]] = []
    for use in uses:
        if groups and not _has_expired(groups[-1][0], use, key_lifetime):
            groups[-1].append(use)  # even if it failed: Stripe refuses a key that is in use
        elif is_live(use):
            groups.append([use])
    return groups


def _has_expired(first_use: Record, use: Record, key_lifetime: int) -> bool:
    # Where no lifetime is known, a key that comes back after days need not be a mistake.
    lifetime = key_lifetime if first_use.key_lifetime is None else first_use.key_lifetime
    return use.start - first_use.start > lifetime


def _are_different_writes(one: Record, other: Record) -> bool:
    """Whether they are certainly two logical writes, and not a retry that was described anew."""
    if _are_for_different_deliveries(one, other):
        return True
    if merge_currencies(one.currency, other.currency) is None:
        return True
    if one.identity_hash == other.identity_hash:
        return False
    if one.loose_hash and one.loose_hash == other.loose_hash:
        return False
    if one.identity is not None and other.identity is not None:
        signs: list[str] = []
        spelled_alike = loose(one.identity, signs) == loose(other.identity, signs)
        return not spelled_alike or merge_currencies(*signs) is None
    # A default identity changes with any argument, even a retry's timestamp or counter. So the
    # second call must have been meant as a new write, and its arguments must be seen to differ.
    if not _is_meant_as_new(one, other) or not one.arguments or not other.arguments:
        return False
    return without_volatile(one.arguments) != without_volatile(other.arguments)


def _is_meant_as_new(earlier: Record, later: Record) -> bool:
    same_work = (earlier.invocation_id or earlier.trace_id) == (
        later.invocation_id or later.trace_id
    )
    return same_work and earlier.observation == attr.RECEIVED


def possible_reuse(records: list[Record]) -> Finding | None:
    """For the same records as `reuses_in`, where their spans do not show how requests differ.

    A key that a write declares is the user's word for what makes two calls the same.
    """
    requests = (each for each in records if each.request and is_live(each))
    unseen = (each for each in requests if has_default_identity(each) and not each.arguments)
    for one, other in pairwise(unseen):
        content_of = content_among([one, other])
        is_swallowed = not ids_differ(one.effect_hash, other.effect_hash)
        if content_of(one) != content_of(other) and _is_meant_as_new(one, other) and is_swallowed:
            message = (
                f"{other.name} was answered, and was then called with other content under the same "
                f"idempotency key, {one.key!r}. If that was another write, it was swallowed."
            )
            return finding("key_reused", message, [one, other], severity="WARNING")
    return None


def _are_for_different_deliveries(one: Record, other: Record) -> bool:
    """Without delivery ids, a second invocation may be a redelivery, whose key should be equal."""
    both_have_ids = bool(given_delivery_id(one) and given_delivery_id(other))
    return both_have_ids and scope_of(one) != scope_of(other)


def key_reused(first: Record, swallowed: list[Record]) -> Finding:
    earlier = label(first)
    if _are_for_different_deliveries(first, swallowed[0]):
        earlier += " for another delivery"
    fate = "A service that honours the key swallowed the later write."
    if not is_live(swallowed[0]):
        fate = "The later write failed, as it does where the service refuses a reused key."
    message = (
        f"{label(swallowed[0])} carried the idempotency key {first.key!r}, which an earlier "
        f"{earlier} had used. {fate}"
    )
    return finding("key_reused", message, [first, *swallowed])
