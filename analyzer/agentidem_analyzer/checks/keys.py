"""One idempotency key on different writes: the service swallows all but the first."""

from collections.abc import Iterator

from agentidem_otel import attributes as attr
from agentidem_otel.tools.spelling import loose, merge_currencies

from ..model import Record, Settings
from ..report import Finding
from ..volatile import without_volatile
from .effects import is_live
from .findings import finding, label


def check_key(records: list[Record], settings: Settings) -> Iterator[Finding]:
    """Judge the ordered writes of one name that carry one key."""
    uses = [r for r in records if is_live(r) and r.identity_hash]
    first: Record | None = None
    effect_hash = ""
    swallowed: list[Record] = []
    for use in uses:
        if first is None or use.start - first.start > settings.key_lifetime:
            if first and swallowed:
                yield _key_reused(first, swallowed)
            first, effect_hash, swallowed = use, use.effect_hash, []
        elif not _clearly_different(first, use):
            effect_hash = effect_hash or use.effect_hash
        elif not (effect_hash and use.effect_hash not in ("", effect_hash)):
            swallowed.append(use)
    if first and swallowed:
        yield _key_reused(first, swallowed)


def _clearly_different(one: Record, other: Record) -> bool:
    if merge_currencies(one.currency, other.currency) is None:
        return True
    if one.identity_hash == other.identity_hash or one.loose_hash == (other.loose_hash or None):
        return False
    if one.identity is not None and other.identity is not None:
        signs: list[str] = []
        alike = loose(one.identity, signs) == loose(other.identity, signs)
        return not alike or merge_currencies(*signs) is None
    # Default identities can differ by a timestamp or a counter alone. It takes two acknowledged
    # calls of one delivery, with arguments that are seen to differ otherwise.
    meant_apart = one.observation == attr.RECEIVED and (one.invocation_id or one.trace_id) == (
        other.invocation_id or other.trace_id
    )
    seen = (
        one.arguments
        and other.arguments
        and without_volatile(one.arguments) != without_volatile(other.arguments)
    )
    return meant_apart and bool(seen)


def _key_reused(first: Record, swallowed: list[Record]) -> Finding:
    message = (
        f"{label(swallowed[0])} carried the idempotency key {first.key!r}, which an earlier "
        f"{label(first)} had used. A service that honours the key swallowed the later write."
    )
    return finding("key_reused", message, [first, *swallowed])
