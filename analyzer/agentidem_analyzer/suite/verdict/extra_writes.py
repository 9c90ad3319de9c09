"""Writes beyond the baseline's. A repeat under a new identity, or by a fallback, shows only so.

Writes are compared under one delivery id, since work under an id that had not been used is new.
"""

import json
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue import lookup
from agentidem_otel.catalogue.spelling import loose
from agentidem_otel.faults.scenarios import Redelivery, find

from ...checks.advice import for_its_service, with_a_key
from ...checks.anomalies.causes import EXPLANATIONS
from ...checks.effects import Bounds
from ...checks.findings import (
    DEFAULT_IDENTITY_NOTE,
    finding,
    has_default_identity,
    label,
    plural,
    report_record,
    rule_for,
)
from ...checks.grouping import group_by
from ...checks.sends import with_sends
from ...dialects.requests import LAYER as REQUEST_LAYER
from ...dialects.requests import writes
from ...model.records import Record, Settings, given_delivery_id
from ...model.report import CaseResult, Finding
from ...model.volatile import without_volatile
from ...targets.runs import RunRecord
from ..cases import scenario_of
from .comparison import COUNT, IDENTITY, Effect, Expected, compare, expected_from, flat
from .distinct_writes import DistinctWrite, distinct_writes
from .unnamed_invocations import in_one_delivery

_SET_AN_IDENTITY = (
    "Give the write an identity= that leaves out what changes between attempts, such as a "
    "timestamp. The suite can then tell a repeat from a new write."
)
_BUILD_IT_ONCE = "Build the request once, outside the retry. " + with_a_key(
    "Send it with an idempotency key that is the same each time."
)
_NAME_ITS_FIELDS = " If some of its fields may change, name the others with --write {rule}."
_NORMALISE = "Normalise the identity before the write." + with_a_key(
    " Do the same for any key that is made of it.", otherwise=""
)
_IF_REDELIVERY_IS_NEW = " If each delivery takes new work, give invocation(delivery_id=...)."
_SETTLE_IT_FIRST = (
    "A write that timed out may have landed. "
    + with_a_key("Repeat it with the same idempotency key, or look it up.", otherwise="Look it up.")
    + " Do the work in another way only after a definite refusal."
)
_SKIP_IT_ALL = "Have a delivery of finished work make no write."

Write = Effect[DistinctWrite]


@dataclass(frozen=True, kw_only=True)
class ExtraWrites:
    """`baselines` are the records of one or two runs with no fault."""

    records: list[Record]
    baselines: Sequence[list[Record]]
    settings: Settings
    parent: CaseResult | None
    # Some delivery ended in an error, and so did not take its work for done.
    has_raised: bool

    def any_is_unusual(self) -> bool:
        """If so, a second baseline may show that only its noise makes it so."""
        return any(True for _ in self._surplus())

    def findings(self, known: list[Finding]) -> Iterator[Finding]:
        """At most one for each operation, and none where a repeat is `known` already."""
        reported = {each.operation for each in known if each.effects and each.effects.most > 1}
        doubted = []
        for write, others, is_a_repeat in self._surplus():
            earlier = [x for x in others if x is not write and _may_repeat(write, x, self.records)]
            if not earlier and not self.has_raised:
                earlier = [x for x in others if _stood_in_for(write, x, self.records)]
            if is_a_repeat:
                earlier = [x for x in others if x is not write and x.first.name == write.first.name]
            if earlier and write.first.name not in reported and not self._is_meant(write, earlier):
                doubted.append((write, earlier))
        for name, alike in group_by(doubted, lambda each: each[0].first.name).items():
            reported.add(name)
            yield _finding([write for write, _ in alike], alike[0][1], self._tally(name))
        yield from _changed_requests(self._judged(self.records), self.baselines[0], reported)

    def _tally(self, name: str) -> str:
        here, usual = (
            sum(each.first.name == name for each in distinct_writes(records, self.settings))
            for records in (self.records, self.baselines[0])
        )
        if not usual:
            return "The baseline had no such write."
        return f"This run made {plural(here, 'distinct call')} of it, and the baseline {usual:,}."

    def _surplus(self) -> Iterator[tuple[DistinctWrite, list[DistinctWrite], bool]]:
        """Each, beside all the writes of its work, and whether the baseline has its like."""
        usual = [self._by_work(each) for each in self.baselines]
        for work, effects in self._by_work(self.records).items():
            its_records = [each for each in self.records if given_delivery_id(each) == work]
            if work and not _met_a_fault(its_records):
                continue
            # An id may be made afresh for each run. The largest piece of work then stands for it.
            first, *rest = (x.get(work) or max(x.values(), key=len, default=[]) for x in usual)
            expected = expected_from(first, rest[0] if rest else first)
            difference = compare(expected, effects)
            # It is another message's, which only a second baseline can tell from noise.
            if rest and work and work not in usual[0] and not difference.same:
                difference = compare([replace(x, steady={}) for x in expected], effects)
            made = [each.subject for each in effects]
            yield from ((each.subject, made, True) for _, each in difference.repeats)
            pairs = (*difference.same, *difference.variants)
            taken_over = (x for its, x in pairs if _takes_over(x, its, effects))
            yield from ((each.subject, made, False) for each in (*difference.extra, *taken_over))

    def _by_work(self, records: list[Record]) -> dict[str, list[Write]]:
        made = distinct_writes(in_one_delivery(self._judged(records)), self.settings)
        return group_by(map(_effect_of, made), lambda x: given_delivery_id(x.subject.first))

    def _judged(self, records: list[Record]) -> list[Record]:
        return [each for each in records if not self.settings.excuses(each)]

    def _is_meant(self, write: DistinctWrite, earlier: list[DistinctWrite]) -> bool:
        """The same case without its last fault made these very calls, and was safe."""
        parent = self.parent
        if parent is None or not parent.safe or not parent.case.faults:
            return False
        made = [
            (x.name, x.identity, x.arguments) for x in parent.operations if x.status == attr.SUCCESS
        ]
        calls = (report_record(each.first) for each in (write, *earlier))
        return all((call.name, call.identity, call.arguments) in made for call in calls)


def blamed_on_the_delivery(
    found: Finding, run: RunRecord, records: list[Record], baseline: CaseResult
) -> Finding:
    """Where one process serves two deliveries, its spans do not show which of them made a write."""
    scenarios = [scenario_of(each.case) for each in run.faults]
    is_usual = any(each.operation == found.operation for each in baseline.findings if each.cause)
    if found.cause != "repeated_call" or is_usual or not (run.relay and run.relay.workers):
        return found
    if not all(each.only_redelivers for each in scenarios):
        return found
    cause = "race" if run.races else "redelivery"
    story, fix = EXPLANATIONS[cause]
    message = found.message.replace(EXPLANATIONS["repeated_call"].story, story)
    fix = for_its_service(fix, (each for each in records if each.name == found.operation))
    return found.model_copy(update={"cause": cause, "message": message, "fix": fix})


def is_unanswered(attempt: Record) -> bool:
    return attempt.observation == attr.LOST or attempt.status == attr.UNKNOWN


def category_of(attempts: list[Record]) -> str | None:
    """The kind of service that the catalogue shows all of their requests to be for."""
    sends = [each for x in attempts for each in x.sends or [x] if not x.sends or writes(each)]
    services = (lookup.named(x.request.service) if x.request else None for x in sends)
    kinds = {each.category if each else "other" for each in services}
    return kinds.pop() if len(kinds) == 1 and kinds != {"other"} else None


def _are_unlike(*pair: list[Record]) -> bool:
    kinds = set(map(category_of, pair))
    return len(kinds) == 2 and None not in kinds


def _effect_of(write: DistinctWrite) -> Write:
    first, arguments = write.first, None
    with suppress(ValueError, RecursionError):
        arguments = json.loads(first.arguments or "null")
    given = {"identity": first.identity, "arguments": arguments}
    fields = {name: value for name, value in flat(given).items() if value not in (None, "")}
    return Effect(first.name, fields | {IDENTITY: first.identity_hash}, write)


def _takes_over(write: Write, usual: Expected[DistinctWrite], others: list[Write]) -> bool:
    """What is new in it comes from a write whose outcome is unknown."""
    noise = usual.effect.fields.keys() - usual.steady.keys()
    new = {v for k, v in write.fields.items() if k not in noise and not k.endswith(COUNT)}
    new -= set(usual.effect.fields.values())
    lost = (x for x in others if x is not write and is_unanswered(x.subject.attempts[-1]))
    return bool(new) and any(not new.isdisjoint(each.fields.values()) for each in lost)


def _met_a_fault(records: list[Record]) -> bool:
    """One of these was faulted, or they were delivered twice."""
    return any(each.fault or each.invocation_id != records[0].invocation_id for each in records)


def _may_repeat(write: DistinctWrite, earlier: DistinctWrite, records: list[Record]) -> bool:
    ours, theirs = write.first, earlier.first
    before = [each for each in earlier.attempts if each.start < ours.start]
    if not before or _are_unlike(write.attempts, earlier.attempts) or _are_one(write, earlier):
        return False
    if all(map(is_unanswered, before)):
        return True
    # One that an earlier delivery had tried to make is no news of this one.
    tries = (x for x in records if (x.name, x.identity_hash) == (ours.name, ours.identity_hash))
    if next(tries, ours).invocation_id != theirs.invocation_id:
        return True
    # By its end, so that a faulted write or commit counts for what was written inside it.
    errors = [x for x in records if x.end >= theirs.start and x.start < ours.start]
    if not _look_alike(write, earlier):  # an answered retry has made up for its own errors
        errors = [x for x in errors if all(x.span_id != each.span_id for each in before)]
    # A default identity changes with any argument, so it shows no new work.
    is_suspect = has_default_identity(theirs) or any(map(_got_an_error, errors))
    return ours.name == theirs.name and is_suspect


def _stood_in_for(write: DistinctWrite, usual: DistinctWrite, records: list[Record]) -> bool:
    """It followed a refusal of the usual write, which a later delivery then made after all."""
    ours, theirs = write.first, usual.attempts[-1]
    if theirs.invocation_id == ours.invocation_id or _are_unlike(write.attempts, usual.attempts):
        return False
    tries = (x for x in records if x.name == theirs.name and x.invocation_id == ours.invocation_id)
    was_refused = any(each.status == attr.FAILED and each.start < ours.start for each in tries)
    return was_refused and ours.start < theirs.start and not _are_one(write, usual)


def _look_alike(*pair: DistinctWrite) -> bool:
    """Their identities differ only in spelling, or they share an argument that is in neither."""
    ours, theirs = (without_volatile(each.first.identity or "") for each in pair)
    shared = _effect_of(pair[0]).fields.items() & _effect_of(pair[1]).fields.items()
    others = (v for k, v in shared if not k.endswith(COUNT) and str(v) not in ours + theirs)
    return loose(ours, []) == loose(theirs, []) or any(True for _ in others)


def _are_one(write: DistinctWrite, earlier: DistinctWrite) -> bool:
    """They have one effect id, or it upserts nothing but what an earlier upsert was given."""
    ours, theirs = ({x.effect_hash for x in each.attempts} for each in (write, earlier))
    if any(ours & theirs):
        return True
    new, old = (
        {item for item in _effect_of(x).fields.items() if item[0] != IDENTITY}
        for x in (write, earlier)
    )
    return write.first.idempotent and earlier.first.idempotent and bool(new) and new <= old


def _got_an_error(record: Record) -> bool:
    """An injected one. A write that was only held for a race may have raised its own."""
    if not record.fault or not record.error:
        return False
    return find(record.fault).redelivery is not Redelivery.CONCURRENT


def _finding(extra: list[DistinctWrite], earlier: list[DistinctWrite], tally: str) -> Finding:
    later = extra[0].first
    namesakes = [each for each in earlier if each.first.name == later.name]
    lost = [each for each in earlier if is_unanswered(each.first)]
    involved = dict.fromkeys([*(namesakes or lost[-1:] or earlier[-1:]), *extra])
    other, cause = next(iter(involved)).first, "identity_changed"
    is_by_default = bool(namesakes) and any(has_default_identity(x.first) for x in involved)
    how = "differ in some detail" if is_by_default else "have different identities"
    message = f"{len(involved):,} calls of {later.name} {how}, but may be the same work. {tally}"
    if not namesakes:
        when = "lost its reply" if lost else "was made in an earlier delivery"
        message = (
            f"{other.name} {when}, and then came {label(later)}, which may do the same work. "
            + tally
        )
        if other.start > later.start:
            message = (
                f"{other.name} was refused, and then came {label(later)}, which may do the same "
                f"work. A later delivery made {other.name} too."
            )
        fix = _SETTLE_IT_FIRST if lost else _SKIP_IT_ALL
    elif is_by_default and later.layer == REQUEST_LAYER:
        cause, fix = (
            "respelled",
            _BUILD_IT_ONCE + _NAME_ITS_FIELDS.format(rule=rule_for(later.name)),
        )
    elif is_by_default:
        cause, fix, message = "respelled", _SET_AN_IDENTITY, f"{message} {DEFAULT_IDENTITY_NOTE}"
    elif any(loose(x.first.identity, []) == loose(later.identity, []) for x in namesakes):
        cause, fix = "respelled", _NORMALISE
    else:
        is_redelivered = other.invocation_id != later.invocation_id
        fix = EXPLANATIONS[cause].fix + _IF_REDELIVERY_IS_NEW * is_redelivered
    return finding(
        "possible_duplicate_write",
        message,
        sorted((x for each in involved for x in each.attempts), key=lambda each: each.start),
        bounds=Bounds(least=1, most=len(extra) + 1),
        about_identity=False,
        # Not the earlier one's, or a sandbox that shows only the first provider would settle it.
        operation=later.name,
        default_identity=is_by_default,
        cause=cause,
        fix=f"{fix} {if_it_is_harmless(later.name)}",
        environment=None,  # files of accepted findings hold its fingerprint without one
    )


def if_it_is_harmless(name: str) -> str:
    return (
        f"If a repeat of it means nothing, give --harmless {shlex.quote(name)}, or put "
        f"harmless = {json.dumps([name], ensure_ascii=False)} in the config."
    )


def _changed_requests(
    records: list[Record], baseline: list[Record], reported: set[str | None]
) -> Iterator[Finding]:
    """After a lost reply, one call of a write sent more different requests than is usual."""
    usual: Counter[tuple[str, str]] = Counter()
    for attempt in baseline:
        usual |= Counter({(attempt.name, k): len(v) for k, v in _steps(attempt).items()})
    for attempt in records:
        by_name = _steps(attempt)
        sent = [each for steps in by_name.values() for each in steps]
        lost = next((each for each in sent if each.fault and each.observation == attr.LOST), None)
        for name, steps in by_name.items():
            allowed = max(usual[attempt.name, name], lost in steps)
            if not lost or len(steps) <= allowed or steps[-1].start <= lost.start:
                continue
            if attempt.name in reported or _are_unlike([lost], steps):
                continue
            reported.add(attempt.name)
            yield finding(
                "possible_duplicate_write",
                f"After a lost reply, {label(attempt)} sent {name} with other content, which may "
                f"be the same work. It sent {len(steps):,} different ones here, and {allowed:,} in "
                "the baseline.",
                steps if lost in steps else [lost, *steps],
                bounds=Bounds(least=1, most=len(steps) - allowed + 1),
                cause="respelled",
                fix=_BUILD_IT_ONCE if lost in steps else _SETTLE_IT_FIRST,
            )


def _steps(attempt: Record) -> dict[str, list[Record]]:
    """By name, the first send that took effect of each different request of this attempt."""
    firsts: dict[str, dict[object, Record]] = {}
    for send in with_sends([attempt]) if attempt.sends else ():
        facts = send.request
        if facts and facts.step is not None and send.status != attr.FAILED:
            firsts.setdefault(facts.name, {}).setdefault(facts.step, send)
    return {name: list(steps.values()) for name, steps in firsts.items()}
