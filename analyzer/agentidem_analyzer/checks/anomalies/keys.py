"""One idempotency key on different writes: the service swallows all but the first."""

from collections.abc import Iterator

from agentidem_otel import attributes as attr
from agentidem_otel.tools.spelling import loose, merge_currencies

from ...model import Record, Settings
from ...report import Finding
from ...volatile import without_volatile
from ..effects import ids_differ, is_live, key_lifetime_of
from ..findings import finding, label
from ..grouping import given_delivery_id, scope_of


def check_key_reuse(records: list[Record], settings: Settings) -> Iterator[Finding]:
    """Judge the ordered writes of one name that carry one key."""
    uses = [record for record in records if record.identity_hash]
    for first, *later in _by_lifetime(uses, settings.key_lifetime):
        effect_hash = first.effect_hash
        swallowed: list[Record] = []
        for use in later:
            if not _are_different_writes(first, use):
                effect_hash = effect_hash or use.effect_hash
                if not swallowed and given_delivery_id(use) and not given_delivery_id(first):
                    first = use  # the same write, and now we know which delivery it is for
            elif not ids_differ(effect_hash, use.effect_hash):  # else it did get its own effect
                swallowed.append(use)
        if swallowed:
            yield _key_reused(first, swallowed)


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
    return use.start - first_use.start > key_lifetime_of(first_use, key_lifetime)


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
    same_work = (one.invocation_id or one.trace_id) == (other.invocation_id or other.trace_id)
    meant_as_new = same_work and one.observation == attr.RECEIVED
    if not meant_as_new or not one.arguments or not other.arguments:
        return False
    return without_volatile(one.arguments) != without_volatile(other.arguments)


def _are_for_different_deliveries(one: Record, other: Record) -> bool:
    """Without delivery ids, a second invocation may be a redelivery, whose key should be equal."""
    both_have_ids = bool(given_delivery_id(one) and given_delivery_id(other))
    return both_have_ids and scope_of(one) != scope_of(other)


def _key_reused(first: Record, swallowed: list[Record]) -> Finding:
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
