"""Writes that took effect more than once, or may have."""

from collections.abc import Iterator
from operator import attrgetter

from agentidem_otel import attributes as attr

from ...dialects.client_spans import LAYER as CLIENT_LAYER
from ...dialects.requests import LAYER as REQUEST_LAYER
from ...dialects.requests import facts_of
from ...model.records import Record, Settings, given_delivery_id
from ...model.report import Finding
from ..advice import with_a_key
from ..effects import (
    Bounds,
    Effect,
    attempts_among,
    bounds_of,
    count_effects,
    is_idempotent,
    is_live,
    refutes_its_mark,
    turn_of,
    unproven_repeat,
)
from ..findings import finding, label, plural, without_probes
from ..grouping import LogicalWrite, group_by, logical_writes, scope_of
from ..tool_calls import ANOTHER_EVENT, GUESSED, SENT_NO_WRITE
from .causes import DECLARE_IT, EXPLANATIONS, KEY_EXPIRED, cause_of, unproven_key
from .requests import why_unproven

GIVE_AN_IDENTITY = "Give the write an identity= that a retry cannot change. " + with_a_key(
    "Send a key made from it."
)
_UNREAD = (attr.UNCLASSIFIED, attr.OWN_ERROR)
_IF_HARMLESS = "If its repeats mean nothing, give it harmless=True, or name it with --harmless."
_NOT_IDEMPOTENT = "It was taken to be idempotent, but its replies have different ids."
# By `Effect.doubt`: why a call that returned proves nothing, and what would settle that.
_DOUBTS = {
    SENT_NO_WRITE: (
        "A call sent none of the tool's usual writes, so it found its work done, or wrote in a way "
        "that the client hooks do not see.",
        "If the tool returns the id of what it made or found, name that in its rule with "
        "effect_id. If it never acts twice, say idempotent = true.",
    ),
    GUESSED: (
        "Its rule is only a guess.",
        "Check the rule's kind and identity in the config, and then delete its guess = true.",
    ),
    ANOTHER_EVENT: (
        "But the attempts were made for different events.",
        "If two events may each mean it, name it with --harmless. If never, with --write.",
    ),
}


def check_effects(write: LogicalWrite, *, identity_is_partial: bool = False) -> Iterator[Finding]:
    """Judge a logical write by the bounds on its effects.

    `identity_is_partial`: its tool rule names an identity field that no call has. The identity is
    then broader than was meant, so it proves a duplicate only of calls that are alike throughout.
    """
    least, most = write.bounds
    first = write.records[0]
    name = label(first)
    if least >= 2 and first.per_invocation and not scope_of(first):
        message = (
            f'{name} ran {least:,} times with scope="invocation", but in no invocation. Open one '
            "with `with invocation(...)`, so that a repeat can be told from a new delivery."
        )
        yield _duplicate("possible_duplicate_write", message, write, bounds=Bounds(1, most))
    elif least >= 2:
        times = plural(least, "time") if least == most else f"{least:,} to {most:,} times"
        message = f"{name} took effect {times}."
        if identity_is_partial and any(x.arguments != first.arguments for x in write.records):
            but = "But their arguments differ, and part of the identity is missing."
            yield _duplicate("possible_duplicate_write", message, write, caveat=but)
        else:
            caveat = _NOT_IDEMPOTENT if all(map(is_idempotent, write.records)) else ""
            yield _duplicate("duplicate_write", message, write, caveat=caveat)
    elif most >= 2:
        yield _possible_duplicate(write)
    elif least < most:
        live = filter(is_live, write.records)
        if not all(is_idempotent(each) or is_merely_unrecognised(each) for each in live):
            message = f"{name} may or may not have taken effect: its outcome never came back."
            yield finding(
                "unknown_outcome",
                message,
                write.records,
                bounds=write.bounds,
                effects=write.effects,
            )
    elif most == 1 and len(write.effects) == 1 and write.effects[0].rests_on:
        [effect] = write.effects
        attempts, basis = (
            plural(attempts_among(effect.attempts), "attempt"),
            sorted(effect.rests_on),
        )
        message = f"{name} took effect once in {attempts}. That rests on {' and '.join(basis)}."
        yield finding(
            "deduplicated_write", message, write.records, bounds=write.bounds, effects=write.effects
        )


def is_merely_unrecognised(attempt: Record) -> bool:
    """It is UNKNOWN because we could not read it, not because a reply was lost.

    That doubt is raised only where it could hide a duplicate, which a single effect cannot.
    """
    return attempt.basis in _UNREAD or attempt.maybe_same_as is not None


def _possible_duplicate(write: LogicalWrite) -> Finding:
    least, most = write.bounds
    first = write.records[0]
    message = f"{label(first)} may have taken effect {most:,} times; the evidence confirms {least}."
    doubts = {effect.doubt for effect in write.effects}
    if doubt := next((each for each in _DOUBTS if each in doubts), None):
        why, settle = _DOUBTS[doubt]
        found = _duplicate("possible_duplicate_write", message, write, caveat=why)
        return found.model_copy(update={"fix": f"{settle} If it is a duplicate: {found.fix}"})
    inner = next((record.maybe_same_as for record in write.records if record.maybe_same_as), None)
    if inner is None:
        unclassified = next((x for x in write.records if is_live(x) and x.basis in _UNREAD), None)
        caveat = _how_to_classify(unclassified) if unclassified else ""
        has_repeated = sum(each.status == attr.SUCCESS for each in write.records) > 1
        rule = None
        if has_repeated and not unproven_repeat(write.effects):
            caveat, rule = why_unproven(write.records) or (caveat, None)
        found = _duplicate("possible_duplicate_write", message, write, caveat=caveat)
        return found.model_copy(update={"settled_by": rule})
    caveat = f"The tool called {inner}, which may or may not be the effect that its rule describes."
    settle = (
        f'If {inner} is that effect, say so with @write(name="{first.name}"), or drop the rule.'
    )
    found = _duplicate("possible_duplicate_write", message, write, caveat=f"{caveat} {settle}")
    return found.model_copy(update={"fix": f"{settle} If not: {found.fix}"})


def _how_to_classify(attempt: Record) -> str:
    if attempt.has_a_wrapper:
        return (
            f"One span of {attempt.name} lies inside another, as when a tool retries by calling "
            "itself. If the outer is only a wrapper, put @write on the function to show that."
        )
    if attempt.request is not None and not attempt.request.only_idempotent:
        host = attempt.request.server.rpartition(":")[0]
        return (
            f"One reply to {attempt.request.name} did not show whether it took effect. If such a "
            f'reply means that nothing was done, say so with failed under [services."{host}"].'
        )
    if attempt.transactional:
        named = f", or name {attempt.error} in failed_on=" if attempt.error else ""
        return (
            "Nothing shows that one attempt was undone. Wrap its transaction in transaction(...), "
            "and leave the commit to that. If its connection cannot be watched, add "
            f"trust_rollback=True{named}."
        )
    if attempt.error is None:
        return (
            "One attempt returned a result with no effect id, or a future that never resolved. If "
            'that means that nothing was done, call annotate(status="FAILED") or raise an error '
            "that failed_on= names."
        )
    return (
        f"One attempt raised {attempt.error}, which may have come after its effect. If it never "
        f"does, say so with failed_on={attempt.error.rpartition('.')[2]}."
    )


def check_probes(write: LogicalWrite) -> Iterator[Finding]:
    """Report the probes that the spans cannot explain."""
    for code, verb, disagreement in (
        ("unrecorded_effect", "account for at most", write.surplus),
        ("missing_effect", "confirm", write.shortfall),
    ):
        if disagreement:
            probe = disagreement.probe
            found = f"A probe found {plural(probe.count, 'effect')} of {label(probe)}"
            message = f"{found}, where the spans {verb} {disagreement.expected:,}."
            yield finding(code, message, write.records, bounds=write.bounds, effects=write.effects)


def check_respelling(records: list[Record], settings: Settings) -> Iterator[Finding]:
    """Find ordered writes that differ only in spelling, under a rule that matches exactly."""
    for write in logical_writes(records, settings, identity_of=attrgetter("loose_hash")):
        live = filter(is_live, write.records)
        spellings = list(group_by(live, attrgetter("identity_hash")).values())
        # A repeat within one spelling has a finding of its own.
        alone = (len(count_effects(each, settings.key_lifetime)) for each in spellings)
        least, most = write.bounds
        if most > max(alone, default=0):
            one, other = label(spellings[0][0]), label(spellings[1][0])
            message = f"{one} and {other} may be one write that took effect {most:,} times."
            bounds = Bounds(min(least, 1), most)
            first = write.records[0]
            if first.layer or first.request:
                yield _duplicate(
                    "possible_duplicate_write", message, write, bounds=bounds, cause="respelled"
                )
                continue
            yield finding(
                "possible_duplicate_write",
                f"{first.name} may have taken effect {most:,} times: after an error, it was called "
                "again with another key and otherwise the same arguments.",
                write.records,
                bounds=bounds,
                cause="respelled",
                fix=GIVE_AN_IDENTITY,
            )


def _duplicate(
    code: str,
    message: str,
    write: LogicalWrite,
    *,
    bounds: Bounds | None = None,
    cause: str | None = None,
    caveat: str = "",
) -> Finding:
    bounds, cause = bounds or write.bounds, cause or _cause(write.effects)
    has_expired = cause == "key_ignored" and any(x.after_key_expired for x in write.effects[:2])
    story, fix = KEY_EXPIRED if has_expired else EXPLANATIONS[cause]
    if cause == "key_ignored" and not has_expired and (repeat := unproven_repeat(write.effects)):
        cause, (story, fix) = "key_unproven", unproven_key(repeat)
    if write.records[0].layer in (REQUEST_LAYER, CLIENT_LAYER):
        fix = fix.replace(DECLARE_IT, "")
    if bounds_of(write.effects).most < bounds.least:
        story = "A probe of the real resource shows it."
    if refuted := next(filter(refutes_its_mark, write.records), None):
        story += (
            f" It is declared idempotent, but {facts_of(refuted).name} makes something each time."
        )
        fix += f" {_IF_HARMLESS}"
    if cause == "key_changed" and (delivery_id := _delivered_again(without_probes(write.records))):
        story = f"{delivery_id!r} was delivered again. {story}"
    message = f"{message} {story} {caveat}".rstrip()
    return finding(
        code, message, write.records, bounds=bounds, effects=write.effects, cause=cause, fix=fix
    )


def _delivered_again(records: list[Record]) -> str:
    """The id of all these attempts' deliveries, if they had one, and were several."""
    ids = set(map(given_delivery_id, records))
    return ids.pop() if len(ids) == 1 and len({x.invocation_id for x in records}) > 1 else ""


def _cause(effects: list[Effect]) -> str:
    """The cause of the first repeat, going by confirmed effects where there are two."""
    if len(effects) < 2:  # a probe has shown more effects than the spans do
        attempts = effects[0].attempts if effects else []
        return cause_of(attempts[0], attempts[1]) if len(attempts) > 1 else "unseen_repeat"
    confirmed = [effect for effect in effects if effect.confirmed]
    first, second = (confirmed if len(confirmed) >= 2 else effects)[:2]
    repeat = second.attempts[0]
    before = [attempt for attempt in first.attempts if attempt.start <= turn_of(repeat)]
    return cause_of(before[-1] if before else first.attempts[0], repeat)
