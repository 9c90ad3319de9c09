"""A redelivery that makes the same call with other content, and so under another identity.

A redelivery brings no new work. So where it makes a new call, and leaves out one of that name that
an earlier delivery made, the new one may be the old one with a new timestamp. It may also be the
rest of the work, which the spans cannot tell.

A declared identity is the user's word that two calls differ. It is doubted only where there was no
rest to do: an earlier delivery had run to its end, and none of its identities came again.
"""

import shlex
from collections.abc import Iterable, Set
from dataclasses import dataclass, field

from msgspec.structs import replace

from agentidem_otel import attributes as attr

from ...dialects.requests import as_a_write, writes
from ...model.records import Record, Settings, given_delivery_id
from ...model.report import Finding
from ...model.resends import in_order
from .. import assumptions
from ..advice import with_a_key
from ..effects import (
    Bounds,
    Effect,
    count_effects,
    is_idempotent,
    is_live,
    place_put_to,
    with_own_errors_in_doubt,
)
from ..findings import finding, has_default_identity, label, plural
from ..grouping import across_scopes, by_window, content_among, group_by
from ..sends import with_sends
from ..trust import FOR_EVER
from .causes import EXPLANATIONS

_LEAVE_IT_OUT = (
    "Take the content from the message or the business record. "
    f"{with_a_key('Send an idempotency key that is made of those.')} "
    "If the calls are different writes, an identity says so."
)
_IF_IT_IS_NEW = "If each delivery takes new work, give each its own delivery_id."


def may_be_redelivered(record: Record) -> bool:
    is_a_write = record.kind == attr.WRITE or writes(record)
    return is_a_write and bool(record.identity_hash and given_delivery_id(record))


def delivery_of(record: Record) -> str:
    """What tells apart the deliveries that have one id."""
    return record.invocation_id or record.delivered_in or record.trace_id


@dataclass
class Redeliveries:
    findings: list[Finding] = field(default_factory=list)
    assumptions: set[str] = field(default_factory=set)


def check_redeliveries(
    calls: Iterable[Record], finished: Set[str], settings: Settings
) -> Redeliveries:
    """`finished` has the ids of the invocations that ran to their end."""
    result = Redeliveries()
    # Two services that get one message are two subscribers, and each has work of its own.
    for same_call in across_scopes(calls, settings, lambda x: f"{x.service}\0{x.delivery_id}"):
        for attempts in by_window(in_order(same_call), settings.window):
            _compare(attempts, finished, settings, result)
    return result


def _compare(
    attempts: list[Record], finished: Set[str], settings: Settings, result: Redeliveries
) -> None:
    """Compare each delivery's calls of one name with those of the deliveries before it."""
    attempts = with_own_errors_in_doubt(
        [as_a_write(x) if x.kind == attr.REQUEST else x for x in attempts]
    )
    effects_of = _effects_by_attempt(attempts, settings)
    content_of = content_among(attempts)  # a new spelling has a finding of its own
    # Of the deliveries so far: each content that they tried, and the one that made each effect.
    tried: set[str] = set()
    makers: dict[Effect, str] = {}
    made: dict[str, Record] = {}
    doubted: dict[str, Record] = {}
    # Kept apart, so that an id that is delivered very often takes linear time.
    not_yet_doubted: set[str] = set()
    repeats, has_finished = 0, False
    for delivery, calls in group_by(attempts, delivery_of).items():
        again = tried.intersection(map(content_of, calls))
        new: dict[str, Record] = {}
        for call in calls:
            effects = effects_of[id(call)]
            if all(each in makers for each in effects):
                again.update(makers[each] for each in effects)
            elif content_of(call) not in tried:
                new.setdefault(content_of(call), call)
        left_out = len(made) - len(made.keys() & again)
        if new and left_out:
            if has_default_identity(calls[0]) or (has_finished and not again):
                repeats += min(len(new), left_out)
                doubted |= {each: made[each] for each in not_yet_doubted - again} | new
                not_yet_doubted &= again
            else:
                result.assumptions.add(assumptions.of_resumed_delivery(calls[0]))
        for call in calls:
            tried.add(content := content_of(call))
            for effect in effects_of[id(call)]:
                if makers.setdefault(effect, content) == content:
                    made.setdefault(content, call)
                    not_yet_doubted.add(content)
        has_finished |= delivery in finished
    if repeats:
        result.findings.append(_finding(in_order(doubted.values()), repeats))


def _effects_by_attempt(attempts: list[Record], settings: Settings) -> dict[int, list[Effect]]:
    """By the id of each attempt: what it made, or joined by a key or an effect id, if anything."""
    owners: dict[int, int] = {}
    parts: list[Record] = []
    for attempt in attempts:
        for each in filter(is_live, with_sends([attempt])):
            part = replace(each, request=None, idempotent=False)
            if is_idempotent(each):  # as if all that go to one place had one key
                part.key_hash, part.key_lifetime = f"to {place_put_to(each)}", FOR_EVER
                part.key_basis = ""
            owners[id(part)] = id(attempt)
            parts.append(part)
    found: dict[int, list[Effect]] = {id(each): [] for each in attempts}
    for effect in count_effects(parts, settings.key_lifetime):
        for part in effect.attempts:
            found[owners[id(part)]].append(effect)
    return found


def _finding(calls: list[Record], repeats: int) -> Finding:
    first, last = calls[0], calls[-1]
    delivered = f"{first.delivery_id!r} was delivered again"
    if has_default_identity(first):
        story = (
            f"{first.name} may have been repeated {plural(repeats, 'time')}: {delivered}, and made "
            "that call with other content, such as a new timestamp."
        )
        fix = _LEAVE_IT_OUT
        if first.request and not first.request.rule:
            fix += f" If it changes nothing, say --read {shlex.quote(first.name)}."
    else:
        story = (
            f"{label(first)} and {label(last)} may be one write: {delivered} after its work had "
            "ended, and made that call under a new identity."
        )
        fix = f"{EXPLANATIONS['identity_changed'].fix} {_IF_IT_IS_NEW}"
    return finding(
        "possible_duplicate_write",
        story,
        calls,
        bounds=Bounds(int(any(each.status == attr.SUCCESS for each in calls)), repeats + 1),
        cause="identity_changed",
        fix=fix,
    )
