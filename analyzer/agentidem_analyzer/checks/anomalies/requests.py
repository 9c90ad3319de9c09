"""What findings say about requests: why a repeat is in doubt, and the rule that would settle it."""

import shlex
from collections.abc import Iterable, Iterator

from agentidem_otel import attributes as attr
from agentidem_otel.contract.canonical import digest

from ...dialects.requests import as_a_write, facts_of
from ...model.records import Record, Settings
from ...model.report import Finding
from .. import assumptions
from ..effects import Bounds, count_effects, unproven_repeat
from ..findings import finding
from ..grouping import across_scopes, group_by
from .causes import DECLARE_IT, EXPLANATIONS, cause_of, unproven_key


def why_unproven(records: list[Record]) -> tuple[str, str | None] | None:
    """None unless some repeat among these is in doubt only for want of an id in the replies.

    Otherwise why, and the rule that would settle it, if one would.
    """
    doubted = next((x for x in records if x.request and x.request.needs_proof), None)
    if doubted is None or doubted.request is None:
        return None
    if doubted.request.only_idempotent:
        return (
            f"It was seen to send only {doubted.request.name}, which does no harm when repeated. "
            "If it does nothing else, give it idempotent=True, or harmless=True if it only reports."
        ), None
    facts = doubted.request
    why = f"The replies to {facts.name} do not show whether each made something."
    if facts.rule or facts.is_listed:  # it is known to write already
        return why, None
    return f"{why} {_give_a_rule(facts.name)}", _give_a_rule(facts.name)


def _give_a_rule(name: str) -> str:
    rule = shlex.quote(name)
    return f"If {name} makes an effect, say --write {rule}; if not, --read {rule}."


def check_resent(records: list[Record], settings: Settings) -> Iterator[Finding]:
    """For one trace: the client spans outside any write that `dialects.client_sends` has tied."""
    requests = (each for each in records if each.kind == attr.REQUEST and each.foreign)
    tied = (as_a_write(each) for each in requests if facts_of(each).step is not None)
    for sends in group_by(tied, lambda each: str(facts_of(each).step)).values():
        effects = count_effects(sends, settings.key_lifetime)
        if len(effects) < 2:
            continue
        cause = cause_of(effects[0].attempts[-1], effects[1].attempts[0])
        story, fix = EXPLANATIONS[cause]
        if repeat := unproven_repeat(effects):
            cause, (story, fix) = "key_unproven", unproven_key(repeat)
        message = (
            f"{sends[0].name} may have taken effect {len(effects):,} times: it was sent again "
            f"after an attempt whose outcome is unknown. {story} These spans have no body, so "
            "only their addresses were compared."
        )
        yield finding(
            "possible_duplicate_write",
            message,
            sends,
            bounds=Bounds(int(any(each.confirmed for each in effects)), len(effects)),
            effects=effects,
            cause=cause,
            fix=fix.replace(DECLARE_IT, ""),
            # So that one which is told or accepted does not stand for all of its endpoint's.
            identity_hash=digest(f"{sends[0].trace_id} {facts_of(sends[0]).address}"),
        )


def check_unmarked(requests: Iterable[Record], settings: Settings) -> Iterator[Finding | str]:
    """For the unmarked requests of an agent that marks other writes.

    Another instrumentation's spans do not show that two requests were alike, so a repeat among
    those gives only a sentence for `not_covered`.
    """
    for same in across_scopes(requests, settings):
        as_writes = list(map(as_a_write, same))
        effects = count_effects(as_writes, settings.key_lifetime)
        if len(effects) < 2:
            continue
        if same[0].foreign:
            yield assumptions.of_unjudged_repeat(same[0])
            continue
        name = same[0].name
        made = sum(bool(each.effect_hash) for each in effects)
        ids = f", and its replies have {made:,} different ids" if made > 1 else ""
        cause = cause_of(effects[0].attempts[-1], effects[1].attempts[0])
        fix = EXPLANATIONS[cause].fix.replace(DECLARE_IT, "")
        story = _give_a_rule(name)
        if repeat := unproven_repeat(effects):
            cause, (story, fix) = "key_unproven", unproven_key(repeat)
        yield finding(
            "possible_duplicate_write",
            f"{name} was repeated outside any @write{ids}. {story}",
            as_writes,
            bounds=Bounds(1, len(effects)),
            effects=effects,
            cause=cause,
            fix=fix,
            settled_by=None if repeat else story,
        )
