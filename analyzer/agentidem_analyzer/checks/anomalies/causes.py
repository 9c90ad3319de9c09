"""Why a write was repeated, and the usual fix."""

from typing import NamedTuple

from agentidem_otel import attributes as attr

from ...dialects.requests import facts_of
from ...model.records import Call, Record, RequestFacts
from ..advice import CLAIM, with_a_key
from ..trust import counts

_STABLE_KEY = "an idempotency key made of the operation's name and the write's identity"
_SEND_A_KEY = with_a_key(f"Send {_STABLE_KEY}.")
DECLARE_IT = ", and declare it with @write(idempotency_key=...)"


class Explanation(NamedTuple):
    story: str
    fix: str


# By cause: what happened, and what to do about it.
EXPLANATIONS = {
    "lost_acknowledgement": Explanation(
        "The caller never heard back from one attempt, and tried again.",
        with_a_key(
            f"Send {_STABLE_KEY}, the same on every attempt{DECLARE_IT}. Looking before the retry "
            "is not enough: the first attempt can still land."
        ),
    ),
    "redelivery": Explanation(
        "The work was delivered again, and the write ran again.",
        with_a_key(
            f"Send {_STABLE_KEY}. A 'done' flag is no substitute: one set after the write is lost "
            "in a crash, and one set before it loses the write if that fails, or repeats it if the "
            "flag expires."
        ),
    ),
    "race": Explanation(
        "Two attempts were in flight at once.",
        f"{_SEND_A_KEY} A lock around the check and the write also stops a race, but not a lease "
        "that can run out while its holder is still at work.",
    ),
    "key_changed": Explanation(
        "The attempts did not carry the same idempotency key.",
        with_a_key(
            "Derive the key from the write's identity, not from the attempt or the delivery, and "
            "send it on every path, fallbacks included."
        ),
    ),
    "key_ignored": Explanation(
        "The attempts carried the same idempotency key, and the service did not hold to it.",
        with_a_key(
            "Check that the key reaches the service, that this endpoint honours it, and for how "
            "long (key_lifetime=)."
        ),
    ),
    "key_not_sent": Explanation(
        "The write declares an idempotency key, and none of its requests carried that key.",
        "@write(idempotency_key=...) only records a key, and sends nothing. "
        + with_a_key("Pass the key on to the client, as its idempotency option or a header."),
    ),
    "duplicate_request": Explanation(
        "The network delivered one request twice.",
        with_a_key(
            f"Send {_STABLE_KEY}.",
            otherwise="Only the service could tell that copy from a new request. Use an upsert, if "
            "it has one, and turn off the retries of any proxy on the way.",
        ),
    ),
    "respelled": Explanation(
        "The same arguments were spelled in two ways.",
        f"Normalise the arguments before the write. {_SEND_A_KEY} If the spellings do mean the "
        'same, set match = "loose" for this tool.',
    ),
    "identity_changed": Explanation(
        "The same work was given a new identity, so its key may have changed too.",
        "Take the identity from the message or the business record, never from something made "
        "for each attempt or delivery, such as a new row's id or a timestamp. "
        + with_a_key("Send a key made from it."),
    ),
    "unseen_repeat": Explanation(
        "No span shows a second attempt.",
        "Look below the write and beside it: for a client, a proxy or a retry inside its body that "
        "sends again, or other code that makes this effect. The client hooks show each "
        f"request. {_SEND_A_KEY}",
    ),
    "repeated_call": Explanation(
        "The agent called the write again although it had been acknowledged.",
        f"{_SEND_A_KEY} Or resume after the steps that are done. If the repeat is meant, add what "
        "tells the two apart to the identity.",
    ),
}

# For `key_ignored`, where the service had no duty to remember the key.
KEY_EXPIRED = Explanation(
    "The attempts carried the same idempotency key, but it had expired before the repeat.",
    "Stop retrying and redelivering before the key expires, or keep your own record of finished "
    "work. If the service honours keys for longer, say so with key_lifetime= or --key-lifetime.",
)


def unproven_key(repeat: Record) -> Explanation:
    """For a possible duplicate whose attempts share a key that is not known to have held."""
    facts = facts_of(repeat)
    host = facts.server.rpartition(":")[0]
    story = "The attempts carried the same idempotency key, but nothing shows that"
    if counts(repeat) and repeat.key_basis != "lookalike":
        return Explanation(
            f"{story} {host} keeps a key for that long.",
            f"If {host} keeps a key until the repeat, say for how long with --key-lifetime, or "
            "with key_lifetime in its entry.",
        )
    settle = (
        f"If {host} honours idempotency keys, give --trust-keys {host}, or put "
        f'trust_keys = ["{host}"] in the config.'
    )
    if repeat.key_basis == "lookalike":
        settle = f"If {host} is a faithful fake, give --service {host}={facts.service}."
    return Explanation(f"{story} {host} honours it.", f"{settle} If not: {CLAIM}")


def cause_of(earlier: Record, later: Record) -> str:
    """Why `later` made an effect of its own after `earlier`."""
    if earlier.exact_hash != later.exact_hash:
        return "respelled"
    if cause := _cause_in_keys(earlier, later):
        return cause
    if "duplicate_request" in (earlier.fault, later.fault):
        return "duplicate_request"
    lost = earlier.observation == attr.LOST
    redelivered = _is_redelivery(earlier, later)
    if lost and not redelivered:
        return "lost_acknowledgement"
    # A transactional write's span stays open until the commit, long after its call has returned.
    only_held_open = earlier.transactional and not redelivered
    if _overlap(earlier, later) and later.parent_id != earlier.span_id and not only_held_open:
        return "race"
    return "redelivery" if redelivered else "repeated_call"


def _cause_in_keys(earlier: Record, later: Record) -> str | None:
    one, other = _call_of(earlier), _call_of(later)
    if earlier.key_hash == later.key_hash and later.key_hash:
        return "key_ignored"
    if other and other.key_not_sent:
        return "key_not_sent"
    if later.key_basis == "absent" and not (later.request and _takes_a_key(later.request)):
        return None
    # A client such as Stripe's makes up a key for each call that is given none.
    made_up = one and other and one.span_id != other.span_id and not other.declares_key
    return "key_changed" if earlier.key_hash != later.key_hash and not made_up else None


def _takes_a_key(request: RequestFacts) -> bool:
    return request.remedy is not None and request.remedy.fix == "key"


def _call_of(attempt: Record) -> Call | None:
    return attempt.request.call if attempt.request else None


def _overlap(earlier: Record, later: Record) -> bool:
    """Requests of two calls raced if those calls did."""
    one, other = _call_of(earlier), _call_of(later)
    if one and other and one.span_id != other.span_id:
        return other.start < one.end and one.start < other.end
    return later.start < earlier.end


def _is_redelivery(earlier: Record, later: Record) -> bool:
    if earlier.delivery_id and later.delivery_id and earlier.delivery_id != later.delivery_id:
        return False
    if earlier.invocation_id or later.invocation_id:
        return earlier.invocation_id != later.invocation_id
    if earlier.ledger_id != later.ledger_id:  # another process
        return True
    # A write with no parent starts a new trace even on a plain retry, so that proves nothing.
    return earlier.trace_id != later.trace_id and bool(earlier.parent_id and later.parent_id)
