"""What a run changed in stores, against what the baseline did. Each place has its own findings."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil, inf

from agentidem_otel import attributes as attr
from agentidem_otel.channels.stores import FILES, GIT, POSTGRESQL, REDIS, SQLITE
from agentidem_otel.contract.canonical import digest
from agentidem_otel.contract.masking import mask_text

from ...checks.anomalies.causes import EXPLANATIONS
from ...checks.effects import Bounds, is_live
from ...checks.findings import finding, plural
from ...checks.grouping import group_by
from ...dialects.requests import facts_of, is_at_a_store, is_over_stdio
from ...model.records import Record, Settings, given_delivery_id
from ...model.report import Finding, Held
from ...model.volatile import without_volatile
from ...targets.runs import Ending, RunRecord
from ...world.witness import Seen, World
from .comparison import COUNT, Difference, Expected, compare, expected_from
from .extra_writes import category_of, if_it_is_harmless, is_unanswered
from .lost_writes import NOBODY_RETRIES
from .places import (
    NAME,
    Moved,
    StoreEffect,
    Witnessed,
    effects_in,
    is_whole,
    moment_of,
    moved_otherwise,
)

_MAX_FINDINGS_FOR_A_PLACE = 20
_MAX_SHOWN = 5
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# The catalogue's kinds of service that could do a store's work.
_LIKE_A_STORE = (None, "database", "queue", "storage")
# The scenarios that deliver the work again, and make nothing fail.
_ONLY_REPEAT = ("duplicate_delivery", "concurrent_delivery", "late_delivery")
# Each change to these has a span. A file that stays open is written unseen.
_WITH_COMMITS = (SQLITE, POSTGRESQL, REDIS)

_ADD_A_CONSTRAINT = (
    "Put a unique constraint on what says which work the row is for, such as the event's id, and "
    "insert with ON CONFLICT DO NOTHING. Looking before the insert does not stop a race."
)
_RECORD_THE_EVENT = (
    "In the same transaction, first insert the event's id under a unique constraint, and make the "
    "change only if that added a row."
)
_CLAIM_IN_A_SCRIPT = (
    "In one script, SET a key made of the event's id with NX, and make the change only if that "
    "succeeded. A client resends after a lost reply, so two separate commands are not enough."
)
_NAME_THE_FILE = (
    "Write a file of its own, named by the work's id, so that a repeat replaces it. Or keep the "
    "lines in a database, under a unique constraint."
)
_FIXES = {
    SQLITE: (_ADD_A_CONSTRAINT, _RECORD_THE_EVENT),
    POSTGRESQL: (_ADD_A_CONSTRAINT, _RECORD_THE_EVENT),
    REDIS: (_CLAIM_IN_A_SCRIPT, _CLAIM_IN_A_SCRIPT),
    FILES: (_NAME_THE_FILE, _NAME_THE_FILE),
    GIT: ("Commit only what has changed, on a branch that is named by the work's id.",) * 2,
}
NAME_THE_STORE = "Have the agent take its store from a variable, and give --store VAR."
_SEED_THE_STORE = (
    "To settle it, put {noun} in {store} before the test, as it would be before this work, so that "
    "the suite can measure how far it moves."
)


@dataclass(frozen=True, eq=False)
class Run:
    """What is needed of one run, the baseline included."""

    world: World
    # All that its spans show, and those with one record for each call.
    records: list[Record]
    folded: list[Record]
    settings: Settings

    @cached_property
    def effects(self) -> list[StoreEffect]:
        return effects_in(self.world, self.settings)

    @property
    def shape(self) -> Counter[Hashable]:
        """How many things it added, altered and removed in each place."""
        return Counter(each.place for each in self.effects)

    def commits_at(self, store: Seen) -> list[Record]:
        its = (x for x in self.records if is_at_a_store(x) and store_of(x) == store.name)
        return [each for each in its if each.status != attr.FAILED]

    def steps(self, until: float = inf) -> list[tuple[str, str]]:
        """What had ended by then, in order, and how."""
        ended = sorted((x for x in self.records if x.end <= until), key=lambda each: each.end)
        return [(each.name, each.status) for each in ended]

    @property
    def pieces_of_work(self) -> int:
        return len({given_delivery_id(each) for each in self.folded} - {""}) or 1


@dataclass(frozen=True, kw_only=True)
class StoreChanges:
    """`baselines` are the last two runs with no fault, or else the only one."""

    run: Run
    record: RunRecord
    baselines: Sequence[Run]
    settings: Settings

    def repeats(self) -> Iterator[Finding]:
        found = [*self._more_often(), *self._moved_further(), *self._lacking_in_the_baseline()]
        found += self._undone()
        for of_a_place in group_by(found, lambda each: each.operation).values():
            of_a_place.sort(key=lambda each: each.severity != "ERROR")
            yield from of_a_place[: _MAX_FINDINGS_FOR_A_PLACE - 1]
            if rest := of_a_place[_MAX_FINDINGS_FOR_A_PLACE - 1 :]:
                yield _as_one(rest)

    def losses(self) -> Iterator[Finding]:
        lost = (each for each in self._fell_short if self._can_be_lost(each))
        for place, missing in group_by(lost, _name_of).items():
            first = missing[0].effect.subject
            yield finding(
                "lost_write",
                f"The baseline {first.verb} {plural(len(missing), first.change.noun)} in {place} "
                f"that this run did not. {NOBODY_RETRIES}",
                operation=place,
                severity="ERROR" if self.settings.exactly_once else "INFO",
                held=_held(first.store, [each.effect for each in missing], []),
            )

    @cached_property
    def _fell_short(self) -> list[Expected[Witnessed]]:
        """The baseline's effects that are missing, or whose numbers moved less far."""
        found = [*self._difference.missing]
        for usual, effect in self._difference.variants:
            first = usual.effect.subject
            found += [usual] * any(
                first.store.name in self._stopped_at_the_fault
                or (times is not None and times < 1 and first.knows_the_start_of(field))
                for field, times, is_random in self._moved(usual, effect)
                if not is_random
            )
        return found

    def _can_be_lost(self, usual: Expected[Witnessed]) -> bool:
        """Only a failure loses work, unless the store began in another state."""
        return self._something_failed or not usual.effect.subject.store.is_named

    @cached_property
    def _something_failed(self) -> bool:
        record = self.record
        return (
            not self._is_repeated
            or any(each.case.scenario not in _ONLY_REPEAT for each in record.faults)
            or any(each.ending is not Ending.RETURNED for each in record.deliveries)
            or any(each.error for each in record.races)
            or any(each.status == attr.FAILED for each in self.run.records)
        )

    def _undone(self) -> Iterator[Finding]:
        """As a switch that is flipped twice is."""
        undone: dict[Expected[Witnessed], list[StoreEffect]] = {x: [] for x in self._fell_short}
        for usual, effect in self._difference.variants:
            changed = filter(usual.effect.subject.has_changed, usual.steady)
            is_back = effect.subject.verb == "altered" and not all(
                map(effect.subject.has_changed, changed)
            )
            if usual in undone or (usual.is_sure and is_back):
                undone[usual] = [effect]
        for usual, made in undone.items():
            if not self._can_be_lost(usual):
                message = (
                    f"Nothing failed, yet this run ended without the baseline's change to "
                    f"{_name_of(usual)}, as if doing it again undid it."
                )
                yield self._finding(message, usual, made, 2)

    def _moved(self, usual: Expected[Witnessed], effect: StoreEffect) -> Iterator[Moved]:
        seconds = self.run.world.ended - self.baselines[0].world.began
        return moved_otherwise(usual, effect, seconds + self.record.skips.seconds)

    @cached_property
    def _scale(self) -> int:
        """An agent that takes the next message in each delivery rightly makes more effects."""
        return ceil(self.run.pieces_of_work / self.baselines[-1].pieces_of_work)

    @property
    def _expected(self) -> list[Expected[Witnessed]]:
        return _expected_after(self.baselines[0], self.baselines[-1])

    @cached_property
    def _difference(self) -> Difference[Witnessed]:
        further = [replace(x, steady={}, is_sure=False) for x in self._expected * (self._scale - 1)]
        found = compare(self._expected + further, self.run.effects)
        # Another message's effect is not the very one that this run has made already.
        if others := set(further):
            made = {_but_for_times(x): its for its, x in found.same if its not in others}
            copies = (x for its, x in found.same if its in others and _but_for_times(x) in made)
            found.repeats += [(made[_but_for_times(each)], each) for each in copies]
        return found

    def _more_often(self) -> Iterator[Finding]:
        same = group_by(self._difference.same, lambda pair: _likeness(pair[0]))
        for pairs in group_by(self._difference.repeats, lambda pair: _likeness(pair[0])).values():
            usual = pairs[0][0]
            allowed = same[_likeness(usual)]
            made, first = [each for _, each in (*allowed, *pairs)], usual.effect.subject
            message = (
                f"The same {first.change.noun} was {first.verb} {plural(len(made), 'time')} in "
                f"{_name_of(usual)}, and {plural(len(allowed), 'time')} in the baseline."
            )
            is_certain = usual.is_sure and self._scale == 1
            yield self._finding(message, usual, made, len(pairs) + 1, is_certain=is_certain)

    def _moved_further(self) -> Iterator[Finding]:
        for usual, effect in (*self._difference.same, *self._difference.variants):
            if effect.subject.store.name in self._stopped_at_the_fault:
                continue
            for field, times, is_random in self._moved(usual, effect):
                did_more = self._did_more_at[effect.subject.store.name]
                values = (usual.effect.subject.after.get(field), effect.subject.after.get(field))
                # It may refer to a row whose serial id came later, as after a rollback.
                may_refer = values in self._serial_ids
                if (may_refer or is_random) and not did_more:
                    continue
                if is_random and str(values[1]) in self._effect_ids:
                    continue
                where = f"{_name_of(usual)}.{field}".removesuffix(".#")
                first, advice = usual.effect.subject, ""
                if times is not None and times > self._scale:
                    message = (
                        f"{where} was changed {float(times):.3g} times as much as in the baseline."
                    )
                elif (
                    self._scale > 1
                    or (times is not None and first.knows_the_start_of(field))
                    or (times == 0 and self._is_unfinished(effect.subject.store, usual=values[0]))
                ):
                    continue
                elif is_random:
                    message = f"{where} moves by another amount in each run, and may have twice."
                elif (
                    first.verb == "added"
                    and field in first.moves
                    and first.store.kind in _WITH_COMMITS
                ):
                    noun = f"the {first.change.noun}"
                    message = (
                        f"{where} differs from the baseline's, and may have been changed again. "
                        f"Each run made {noun}, so what it began at was not seen."
                    )
                    advice = _SEED_THE_STORE.format(noun=noun, store=mask_text(first.store.name))
                else:
                    message = f"{where} differs from the baseline's, as if it was changed again."
                # A state may be a number too, so only more work than usual shows a repeat.
                is_certain = did_more and usual.is_sure and not may_refer
                is_certain &= times is not None and times > 1 and is_whole(times)
                most = max(2, ceil(times or 2))
                yield self._finding(
                    message, usual, [effect], most, is_certain=is_certain, at=field, advice=advice
                )

    def _is_unfinished(self, store: Seen, *, usual: Hashable) -> bool:
        """Whether a 0 in a new row is one that the work did not get as far as setting."""
        if self._did_more_at[store.name]:
            return False
        is_a_flag = usual == 1
        return is_a_flag or self._did_less_at(store) or self._cause == "repeated_call"

    def _did_less_at(self, store: Seen) -> bool:
        return len(self.run.commits_at(store)) < len(self.baselines[-1].commits_at(store))

    @cached_property
    def _stopped_at_the_fault(self) -> set[str]:
        """The stores that nothing changed after a fault, so they hold a baseline's work half done.

        Fewer commits would not show that alone, as a retry may come before a later failure.
        """
        struck = [each for each in self.run.records if each.fault]
        planned = {each.case.scenario for each in self.record.faults}
        if self._is_repeated or not struck or planned - {each.fault for each in struck}:
            return set()
        # A failure that nobody planned may have brought a retry before the fault.
        so_far = self.run.steps(until=min(each.start for each in struck))
        if so_far != self.baselines[-1].steps()[: len(so_far)]:
            return set()
        return {
            store.name
            for store in self.run.world.seen
            if store.kind in _WITH_COMMITS
            and self._did_less_at(store)
            and all(x is y or x.end <= y.start for x in self.run.commits_at(store) for y in struck)
        }

    @cached_property
    def _did_more_at(self) -> dict[str, bool]:
        """By store. Where no span shows its commits, a repeated delivery stands for more."""
        return {
            each.name: len(self.run.commits_at(each)) > usual
            if (usual := len(self.baselines[-1].commits_at(each)))
            else self._is_repeated
            for each in self.run.world.seen
        }

    @cached_property
    def _effect_ids(self) -> set[str | None]:
        """A number that a service gave as an id is no sum."""
        return {each.effect_id for each in self.run.records if each.effect_id}

    @cached_property
    def _serial_ids(self) -> set[tuple[Hashable, Hashable]]:
        """Of each added row, the baseline's and this run's."""
        pairs = (*self._difference.same, *self._difference.variants)
        changes = ((usual.effect.subject.change, each.subject.change) for usual, each in pairs)
        return {
            (there.after.get(name), here.after.get(name))
            for there, here in changes
            if there.after and here.after and here.before is None
            for name in here.generated
        }

    def _lacking_in_the_baseline(self) -> Iterator[Finding]:
        difference = self._difference
        pairs = (*difference.same, *difference.variants, *difference.repeats)
        matched = {(its.effect.place, _name_of(its)): (its, each) for its, each in pairs}
        places = {place for place, _ in matched}

        def where(effect: StoreEffect) -> tuple[Hashable, str]:
            """Files and keys of one family are one place only if their names are made afresh."""
            change = effect.subject.change
            known = (x for x in (change.place, change.family) if (effect.place, x) in matched)
            return effect.place, next(known, None) or _steady_name(effect.subject)

        for (place, name), alike in group_by(difference.extra, where).items():
            usual, other = matched.get((place, name), (None, None))
            first = alike[0].subject
            # The name of a file or a key may be what has changed, as by the number of an attempt.
            if place not in places and not self._may_follow_other_work:
                continue
            # A folder is seen only while it is empty, and the baseline may have filled it.
            filled = (each.effect.subject.change.place for each in self._expected)
            if first.change.noun == "folder" and any(
                x.startswith(first.change.place) for x in filled
            ):
                continue
            message = (
                f"This run {first.verb} {plural(len(alike), first.change.noun)} in {name} that the "
                "baseline did not, which may be the same work again."
            )
            made = [other, *alike] if other else alike
            yield self._finding(message, usual, made, len(alike) + 1, name=name)

    @cached_property
    def _may_follow_other_work(self) -> bool:
        """After a write of unknown outcome, or in a repeated delivery, to a like service."""
        records = [x for x in self.run.folded if not self.settings.excuses(x)]
        done = [x for x in records if is_live(x) and (self._is_repeated or is_unanswered(x))]
        if any(category_of([each]) in _LIKE_A_STORE for each in done):
            return True
        at_stores = (x for x in self.run.records if is_at_a_store(x) or is_over_stdio(x))
        was_lost = any(each.observation == attr.LOST for each in at_stores)
        return (was_lost or self._is_repeated) and len(self.run.effects) > 1

    @cached_property
    def _is_repeated(self) -> bool:
        invocations = {each.invocation_id for each in self.run.records} - {""}
        steps = len(self.record.steps.names) - self.record.steps_left
        return max(len(self.record.deliveries), len(invocations)) > steps

    @cached_property
    def _cause(self) -> str:
        if self.record.races:
            return "race"
        if self._is_repeated:
            return "redelivery"
        was_lost = any(each.observation == attr.LOST for each in self.run.records)
        return "lost_acknowledgement" if was_lost else "repeated_call"

    def _finding(
        self,
        message: str,
        usual: Expected[Witnessed] | None,
        made: list[StoreEffect],
        most: int,
        *,
        is_certain: bool = False,
        at: str = "",
        name: str = "",
        advice: str = "",
    ) -> Finding:
        last, cause = (usual.effect if usual and not made else made[-1]).subject, self._cause
        name = name or (_name_of(usual) if usual else "")
        # A folder may hold a database or a repository.
        kind = {"row": SQLITE, "commit": GIT}.get(last.change.noun, last.store.kind)
        fix = _FIXES[kind][bool(at) or last.verb != "added"]
        if (is_certain or advice) and not last.store.is_named:
            fix += f" To be sure of it: {NAME_THE_STORE}"
        is_certain &= last.store.is_named
        column = f".{at.partition('.')[0]}" if at.strip(COUNT) and not at.isdigit() else ""
        # A digit in a name may be the minute's, which is the same in both baselines.
        like = _steady_name(last) if name == last.change.place else name
        like += column if like == name or len(last.after) > 1 else ""
        about = sorted(map(str, usual.steady.items())) if usual else []
        return finding(
            "duplicate_write" if is_certain else "possible_duplicate_write",
            f"{message} {EXPLANATIONS[cause].story}",
            bounds=Bounds(least=most if is_certain else 1, most=most),
            operation=name,
            identity_hash=digest(_DATE.sub("", without_volatile(f"{about} {at}"))),
            cause=cause,
            fix=f"{advice} {fix} {if_it_is_harmless(like)}".lstrip(),
            held=_held(last.store, [usual.effect] if usual else [], made),
        )


@lru_cache(maxsize=1)  # every run of a suite is held against the same two
def _expected_after(first: Run, second: Run) -> list[Expected[Witnessed]]:
    return expected_from(first.effects, second.effects)


def places_in(first: Run, second: Run) -> set[str]:
    """The names of those that the baselines changed."""
    return {_name_of(each) for each in _expected_after(first, second) if each.is_sure}


def places_by_store(first: Run, second: Run) -> dict[str, set[str]]:
    expected = group_by(_expected_after(first, second), lambda x: x.effect.subject.store.name)
    return {store: set(map(_name_of, its)) for store, its in expected.items()}


def _likeness(usual: Expected[Witnessed]) -> object:
    return usual.effect.place, frozenset(usual.steady.items())


def _name_of(usual: Expected[Witnessed]) -> str:
    change = usual.effect.subject.change
    return change.family if change.family and NAME not in usual.steady else change.place


def _steady_name(witnessed: Witnessed) -> str:
    """With no second sight of it, a name with a digit is taken to be made afresh."""
    change = witnessed.change
    return change.family if change.family and any(map(str.isdigit, change.place)) else change.place


def _but_for_times(effect: StoreEffect) -> object:
    return effect.place, frozenset(x for x in effect.fields.items() if moment_of(x[1]) is None)


def _as_one(findings: list[Finding]) -> Finding:
    """It counts the effects of all, so that accepting it hides no further one."""
    first, *rest = findings
    if not rest or first.effects is None:
        return first
    most = sum(each.effects.most for each in findings if each.effects)
    message = f"{first.message} There are {len(rest):,} more such findings in this place."
    effects = first.effects.model_copy(update={"most": most})
    return first.model_copy(update={"message": message, "effects": effects})


def _held(store: Seen, baseline: list[StoreEffect], here: list[StoreEffect]) -> Held:
    usual, made = ([x.subject.shown for x in each[:_MAX_SHOWN]] for each in (baseline, here))
    return Held(store=mask_text(store.name), baseline=usual, here=made)


def store_of(exchange: Record) -> str:
    return facts_of(exchange).server.rpartition(":")[0]
