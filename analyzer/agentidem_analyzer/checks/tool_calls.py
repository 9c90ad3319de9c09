"""A call that returned, and when that is no proof of an effect.

- The client hooks saw the tool write at other times, and not in this call. It may have found its
  work done, or have written in a way that they do not see. Of a tool that they never saw write they
  say nothing, so there the user's rule stands.
- Its rule is only a guess, so the tool may change nothing, and the calls may be different writes.
  A repeat is then certain only if the same request, or the same call, plainly made two things.
- Nothing but a guess marks it, and the same was done for another event. Two events may well be
  answered in the same words.

In each case the call stays a possible effect.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Set
from dataclasses import dataclass, field

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.rules import ToolRule, find, parsed, paths_in, words_in

from ..dialects import client_spans, requests
from ..model.records import Record, given_delivery_id
from .effects import Effect

SENT_NO_WRITE = "sent no write"
GUESSED = "guessed"
ANOTHER_EVENT = "another event"


def was_seen_writing(call: Record) -> bool:
    """Another instrumentation's spans do not count: nothing would show that one was missing."""
    return any(requests.writes(x) and not (x.foreign or x.harmless) for x in call.sends)


@dataclass(frozen=True)
class KnownTools:
    """What the whole input and the config say of each tool."""

    rules: Mapping[str, ToolRule] = field(default_factory=dict)
    # The names of those that have a call which `was_seen_writing`.
    seen_writing: Set[str] = frozenset()

    def doubt(self, calls: list[Record], effects: list[Effect]) -> None:
        """Take back the confirmation of each of these calls' effects that nothing proves."""
        if len(effects) < 2:  # the doubt could hide no duplicate
            return
        name = calls[0].name
        if name in self.seen_writing:
            has_acted = any(_acts(x) for each in effects for x in each.attempts)
            for effect in effects:
                is_silent = all(_is_silent(x, others_act=has_acted) for x in effect.attempts)
                if effect.confirmed and is_silent and not effect.effect_hash:
                    effect.confirmed, effect.doubt = False, SENT_NO_WRITE
        if (rule := self.rules.get(name)) and rule.guess:
            confirmed = [each for each in effects if each.confirmed]
            proven = _proven_under_a_guess(confirmed, calls, rule) or set(confirmed[:1])
            for effect in set(confirmed) - proven:
                effect.confirmed, effect.doubt = False, GUESSED
        if (rule and rule.guess) or all(map(_is_a_bare_request, calls)):
            _doubt_those_of_other_events([each for each in effects if each.confirmed])


def _is_a_bare_request(call: Record) -> bool:
    return call.layer == requests.LAYER and not requests.facts_of(call).rule


def _doubt_those_of_other_events(effects: list[Effect]) -> None:
    """The event with the most effects keeps them. One with no delivery id may be of any."""
    events = [given_delivery_id(each.attempts[0]) for each in effects]
    for kept, _ in Counter(filter(None, events)).most_common(1):
        for effect, event in zip(effects, events, strict=True):
            if event not in (kept, ""):
                effect.confirmed, effect.doubt = False, ANOTHER_EVENT


def _is_a_tools(attempt: Record) -> bool:
    return attempt.layer not in ("", requests.LAYER, client_spans.LAYER)


def _acts(attempt: Record) -> bool:
    return attempt.request is not None and not attempt.request.only_idempotent


def _is_silent(attempt: Record, *, others_act: bool) -> bool:
    """A request that is harmless to repeat is not how a tool that has others makes its effect."""
    return _is_a_tools(attempt) and not _acts(attempt) and (others_act or not attempt.request)


def _proven_under_a_guess(
    effects: list[Effect], calls: list[Record], rule: ToolRule
) -> set[Effect]:
    """The most of them that would be repeats of one another whatever the rule said."""
    bodies: dict[str, str] = {}
    for call in calls:
        for send in filter(lambda each: not each.foreign, call.sends):
            bodies[send.span_id] = send.identity_hash
            if requests.writes(send) and not (send.idempotent or send.harmless):
                bodies[call.span_id] = send.identity_hash  # a single send goes by its call's id
    alike: defaultdict[Hashable, dict[Hashable, Effect]] = defaultdict(dict)
    for effect in effects:
        for asked, made in _signs_of(effect, bodies, rule):
            alike[asked].setdefault(made, effect)
    return max((set(each.values()) for each in alike.values()), key=len, default=set())


def _signs_of(
    effect: Effect, bodies: Mapping[str, str], rule: ToolRule
) -> Iterator[tuple[Hashable, Hashable]]:
    """Pairs of what was asked for, and what tells the thing that it made from any other."""
    for attempt in effect.attempts:
        if attempt.status != attr.SUCCESS:
            continue
        if not _is_a_tools(attempt):
            yield "", effect
            continue
        facts, body = attempt.request, bodies.get(attempt.span_id)
        if facts and body and _acts(attempt):
            if effect.effect_hash or facts.is_listed or facts.rule:
                yield body, effect
        # With no id among its arguments, a tool may well give the next of something each time.
        elif rule.identity and (asked := _all_arguments_of(attempt)):
            if effect.effect_hash:
                yield asked, effect
            yield from (((asked, path), made) for path, made in _ids_made_by(attempt))


def _all_arguments_of(call: Record) -> str | None:
    return ToolRule().attributes_for(parsed(call.arguments)).get(attr.IDENTITY_HASH)


def _ids_made_by(call: Record) -> Iterator[tuple[str, str]]:
    """`id` or `refund_id` in the result of `create_refund`, but not `request_id`."""
    result, own_words = parsed(call.result), set(words_in(call.name))
    for path in paths_in(result):
        words, value = words_in(path), find(result, path)
        if words[-1:] == ["id"] and own_words.issuperset(words[:-1]) and type(value) in (str, int):
            yield path, str(value)
