"""Counting effects: which attempts made something new, and which repeated an earlier effect.

Attempts are taken in order. One that failed made nothing. Any other joins an earlier effect if
something ties it to that effect: the same effect id, the same idempotency key as far as that is
trusted (see `trust`), the service's word that it replayed, or the write being idempotent. Otherwise
it makes an effect of its own. An effect is confirmed once one of its attempts has succeeded, so the
true number lies between the confirmed effects and all of them.

Where a write sends several different requests, each such step is counted apart (see `sends`), and
the write has the effects of its worst step.

This is the only definition of an attempt that repeats an effect.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec.structs import replace

from agentidem_otel import attributes as attr

from ..dialects.requests import facts_of
from ..model.records import Record
from . import trust
from .sends import acting_sends

Role = Literal["first", "again", "possible", "none"]

BY_KEY = "the service honouring its idempotency key"
BY_IDEMPOTENCE = "the write being declared idempotent"
BY_METHOD = "the request being idempotent"

_likeliest_maker_first = attrgetter("replayed", "end")


class Bounds(NamedTuple):
    """How many times a write took effect."""

    least: int
    most: int


@dataclass(slots=True, eq=False)
class Effect:
    """What one or more attempts made, or may have made."""

    # Its first attempt came with a key that had been used before, and had run out.
    after_key_expired: bool = False
    # Its first attempt came with an earlier effect's key, which may have held.
    has_an_unproven_key: bool = False
    # That key had succeeded before, so a success of its own confirms nothing.
    may_be_a_replay: bool = False
    attempts: list[Record] = field(default_factory=list)
    effect_hash: str = ""
    confirmed: bool = False
    # Why it is not confirmed, though a tool's call returned: see `tool_calls`.
    doubt: str = ""
    # Why its later attempts are taken to have made nothing new, in words for the report.
    rests_on: set[str] = field(default_factory=set)
    # It stands for this many effects, as its attempt does for that many attempts.
    times: int = 1


@dataclass(slots=True)
class _KeyUse:
    first: Record
    # The one that a repeat would be joined to.
    effect: Effect
    has_succeeded: bool = False
    all_replied: bool = True


def is_live(record: Record) -> bool:
    """Whether this is a write that took effect, or may have."""
    return record.kind == attr.WRITE and record.status != attr.FAILED


def with_own_errors_in_doubt(records: list[Record]) -> list[Record]:
    """Ordered records, in which a write that raised its own error and was retried is UNKNOWN.

    Its span does not show whether the `raise` came before the effect or after it. Nor does the same
    error on every attempt, so the last of those is in doubt with the others.
    """
    if not any(each.basis == attr.OWN_ERROR for each in records):
        return records
    tries = [each for each in records if is_live(each) or _raised_its_own_error(each)]
    doubted = {
        id(one)
        for one, retry in pairwise(tries)
        # A transactional write's span ends with its transaction, which that error rolls back.
        if _raised_its_own_error(one) and not (one.transactional and one.end <= retry.start)
    }
    if doubted and _raised_its_own_error(tries[-1]) and not tries[-1].transactional:
        doubted.add(id(tries[-1]))
    return [
        replace(each, status=attr.UNKNOWN, observation=attr.LOST) if id(each) in doubted else each
        for each in records
    ]


def _raised_its_own_error(record: Record) -> bool:
    return (record.kind, record.status, record.basis) == (attr.WRITE, attr.FAILED, attr.OWN_ERROR)


def refutes_its_mark(attempt: Record) -> bool:
    """It is marked idempotent, but sent a request that is known to make something each time."""
    if not attempt.idempotent:
        return False
    if attempt.request:
        return attempt.request.call is not None and attempt.request.is_listed
    return any(facts_of(each).is_listed for each in acting_sends(attempt))


def is_idempotent(attempt: Record) -> bool:
    return attempt.idempotent and not refutes_its_mark(attempt)


def place_put_to(record: Record) -> str:
    """That of a PUT or an upsert which nobody has marked."""
    return record.request.place if record.request and _is_bare_request(record) else ""


def _is_bare_request(record: Record) -> bool:
    """No mark and no rule says anything of it."""
    facts = record.request
    return facts is not None and not (facts.call or facts.rule or facts.only_idempotent)


def count_effects(
    records: Iterable[Record],
    key_lifetime: int,
    doubt: Callable[[list[Effect]], None] | None = None,
) -> list[Effect]:
    """The effects of some ordered records. Two effects are never merged afterwards.

    `doubt` is given those of each step, and may take back the confirmation of some.
    """

    def effects_of(attempts: list[Record]) -> list[Effect]:
        effects = _effects_of(attempts, key_lifetime)
        if doubt:
            doubt(effects)
        return effects

    attempts = sorted(filter(is_live, records), key=turn_of)
    if not any(attempt.request for attempt in attempts):
        return effects_of(attempts)
    steps: dict[int | None, list[Record]] = {}
    for attempt in _without_ids_of_containers(attempts):
        steps.setdefault(attempt.request.step if attempt.request else None, []).append(attempt)
    # An attempt that was seen to send nothing may have made its effect in another way.
    unseen = steps.pop(None, [])
    groups = [sorted(each + unseen, key=turn_of) for each in steps.values()] or [unseen]
    counted = (_without_unproven(effects_of(each)) for each in groups)
    return max(counted, key=_gravity)


def _without_ids_of_containers(attempts: list[Record]) -> Iterator[Record]:
    """A reply may give the id of what was added to, such as a wallet, and not of what was made.

    Where one id comes back with a changed balance or count, it does not tie the two attempts.
    """
    first_figures: dict[str, str] = {}
    for attempt in attempts:
        facts = attempt.request
        figures = facts.reply_figures if facts else ""
        if facts and figures and first_figures.setdefault(attempt.effect_hash, figures) != figures:
            yield replace(attempt, effect_hash="", request=replace(facts, needs_proof=True))
        else:
            yield attempt


def _effects_of(attempts: list[Record], key_lifetime: int) -> list[Effect]:
    counter = _EffectCounter(key_lifetime)
    for attempt in attempts:
        counter.add(attempt)
    return counter.effects


def _without_unproven(effects: list[Effect]) -> list[Effect]:
    """A request that nobody has called a write may only look something up (`needs_proof`).

    Its second success confirms a second effect only if both replies have an id.
    """
    confirmed = [effect for effect in effects if effect.confirmed]
    first = next((effect for effect in confirmed if effect.effect_hash), None)
    for effect in confirmed:
        needs_proof = all(each.request and each.request.needs_proof for each in effect.attempts)
        if needs_proof and not effect.effect_hash and effect is not (first or confirmed[0]):
            effect.confirmed = False
    return effects


def _gravity(effects: list[Effect]) -> tuple[bool, int, int, int]:
    least, most = bounds_of(effects)
    return least > 1, most, most - least, sum(len(effect.attempts) for effect in effects)


def bounds_of(effects: list[Effect]) -> Bounds:
    least = most = 0
    for effect in effects:
        least += effect.times * effect.confirmed
        most += effect.times
    return Bounds(least, most)


def attempts_among(records: Iterable[Record]) -> int:
    return sum(map(attrgetter("times"), records))


def unproven_repeat(effects: list[Effect]) -> Record | None:
    """An attempt that a key would join to another, if no repeat among these is certain."""
    repeats = (each.attempts[0] for each in effects if each.has_an_unproven_key)
    return next((x for x in repeats if x.request), None) if bounds_of(effects).least < 2 else None


def roles_of(effects: list[Effect]) -> dict[str, Role]:
    """What each attempt made, by its span id. An attempt has taken effect by the time it ends."""
    roles: dict[str, Role] = {}
    makers = []
    for effect in effects:
        attempts = effect.attempts
        successes = [each for each in attempts if each.status == attr.SUCCESS and effect.confirmed]
        maker = min(successes, key=_likeliest_maker_first, default=None)
        for attempt in attempts:
            is_open = maker is None or (attempt.status != attr.SUCCESS and attempt.end < maker.end)
            roles[attempt.span_id] = "possible" if is_open else "none"
        makers += [maker] if maker else []
    for number, maker in enumerate(sorted(makers, key=attrgetter("end"))):
        roles[maker.span_id] = "again" if number else "first"
    return roles


def turn_of(attempt: Record) -> int:
    # A replay takes its turn when it ends: it may have started before the attempt that it replays.
    return max(attempt.start, attempt.end) if attempt.replayed else attempt.start


class _EffectCounter:
    def __init__(self, key_lifetime: int) -> None:
        self.effects: list[Effect] = []
        self._key_lifetime = key_lifetime
        self._by_id: dict[str, Effect] = {}
        self._by_key: dict[str, _KeyUse] = {}
        self._last_confirmed: Effect | None = None
        # Stacks of the effects that may still lack an id, so that finding one takes no search.
        self._confirmed_without_id: list[Effect] = []
        self._any_without_id: list[Effect] = []

    def add(self, attempt: Record) -> None:
        has_succeeded, use = attempt.status == attr.SUCCESS, self._use_of_its_key(attempt)
        if use is not None:
            use.all_replied &= has_succeeded
        # The use of its key that it may be a repeat of, unless the replies show otherwise.
        keyed = use if use and not ids_differ(use.effect.effect_hash, attempt.effect_hash) else None
        effect, reason = self._earlier_effect(attempt, keyed)
        if effect is None:
            effect = self._new_effect(attempt, keyed)
            is_known = trust.may_count(attempt) and attempt.key_hash in self._by_key
            effect.after_key_expired = is_known and use is None
        else:
            effect.rests_on.add(reason)
        effect.attempts.append(attempt)
        if has_succeeded and not effect.confirmed and not effect.may_be_a_replay:
            effect.confirmed = True
            self._last_confirmed = effect
            self._confirmed_without_id.append(effect)
        if attempt.effect_hash:
            effect.effect_hash = attempt.effect_hash
            self._by_id[attempt.effect_hash] = effect
        if use is not None:
            use.has_succeeded |= has_succeeded
        elif trust.may_count(attempt):
            self._by_key[attempt.key_hash] = _KeyUse(attempt, effect, has_succeeded, has_succeeded)

    def _new_effect(self, attempt: Record, keyed: _KeyUse | None) -> Effect:
        effect = Effect(times=attempt.times)
        self.effects.append(effect)
        self._any_without_id.append(effect)
        if keyed is not None:
            effect.has_an_unproven_key, effect.may_be_a_replay = True, keyed.has_succeeded
            if attempt.effect_hash:  # so that a third attempt's id is compared with this one
                keyed.effect = effect
        return effect

    def _earlier_effect(self, attempt: Record, use: _KeyUse | None) -> tuple[Effect | None, str]:
        if attempt.effect_hash in self._by_id:
            return self._by_id[attempt.effect_hash], "the same effect id"
        if use and trust.joins(
            attempt, use.first, all_replied=use.all_replied, default_lifetime=self._key_lifetime
        ):
            return use.effect, BY_KEY
        if attempt.replayed:
            effect = use.effect if use else self._any_earlier_effect(attempt)
            return effect, "the service's word that it replayed"
        if attempt.idempotent:
            effect = self._any_earlier_effect(attempt)
            # The mark still holds for a write that looks first, and so sends only once.
            if effect and refutes_its_mark(attempt) and any(map(refutes_its_mark, effect.attempts)):
                return None, ""
            return effect, BY_METHOD if _is_bare_request(attempt) else BY_IDEMPOTENCE
        return None, ""

    def _use_of_its_key(self, attempt: Record) -> _KeyUse | None:
        use = self._by_key.get(attempt.key_hash) if trust.may_count(attempt) else None
        lifetime = trust.lifetime_of(use.first, self._key_lifetime) if use else 0
        return use if use and attempt.start - use.first.start <= lifetime else None

    def _any_earlier_effect(self, attempt: Record) -> Effect | None:
        """For an attempt that repeats some effect without saying which.

        A confirmed effect is preferred. Joining an unconfirmed one would confirm it, and this
        attempt is no proof that it was that one which landed.
        """
        if not attempt.effect_hash:
            return self._last_confirmed or (self.effects[-1] if self.effects else None)
        # Its effect id is new, so only an effect that has none yet can be its own.
        for stack in (self._confirmed_without_id, self._any_without_id):
            while stack and stack[-1].effect_hash:
                stack.pop()
            if stack:
                return stack[-1]
        return None


def ids_differ(one: str, other: str) -> bool:
    """Different effect ids always mean different effects. A missing one says nothing."""
    return bool(one and other) and one != other
