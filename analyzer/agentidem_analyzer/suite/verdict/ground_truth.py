"""What the sandbox really got in a run (`--effects`), set against the spans.

What it shows exists, so an item that it got twice is always believed. What it does not show is
believed only of the operations that it is known to cover: those for whose every effect in the
baseline it got one item. Even then, items that differ prove nothing, since they may be ids. Doubt
is settled by counting: if all items but one are needed for other writes, this one happened once.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from agentidem_otel.contract.canonical import digest

from ...checks.anomalies.causes import EXPLANATIONS, cause_of
from ...checks.effects import Bounds
from ...checks.findings import finding, plural, sharing_the_work
from ...model.records import Record, Settings
from ...model.report import Finding
from ...model.volatile import without_volatile
from ...world.effects import Sandbox, SandboxItem
from .distinct_writes import DistinctWrite, distinct_writes, most_effects
from .extra_writes import if_it_is_harmless
from .item_owners import attempts_that_made, may_be_of, operation_behind, writes_behind

_DOUBTS = ("possible_duplicate_write", "unknown_outcome")
_MAX_ITEM_SHOWN = 120
_FIND_THE_REPEAT = (
    "Look for a retry inside a write's body, a key that the service ignores, or a write that has "
    "no @write. If the effects are different ones, have --effects return items that differ."
)
READ_AN_EMPTY_SANDBOX = (
    "Have --effects return no items, and not fail, while its file or table does not exist."
)


@dataclass(frozen=True, kw_only=True)
class GroundTruth:
    sandbox: Sandbox
    records: list[Record]
    # None when the run is the baseline, whose records are then given twice.
    baseline_sandbox: Sandbox | None
    baseline_records: list[Record]
    settings: Settings
    # No span is missing, and no work is left that could still write.
    is_over: bool

    def applied_to(self, findings: list[Finding]) -> list[Finding]:
        """The findings without those that are settled or overruled, and with the sandbox's own."""
        kept = [each for each in findings if not self._settles(each, findings)]
        if bool(self.sandbox.error_before) != bool(self._usual.error_before):
            # One of the two counts includes what was there already, and the other does not.
            if self._could_hold_a_repeat():
                message = f"The effects cannot be compared with the baseline's: {self.error}."
                kept.append(finding("incomplete_evidence", message, fix=READ_AN_EMPTY_SANDBOX))
            if self.sandbox.error_before:
                return kept
        # Even beside a duplicate in the spans, since nothing proves that the two are one.
        for item in filter(self._excess, self.sandbox.made):
            repeat = self._repeat_of(item)
            # One attempt does not explain a repeat, but another write that does its work may.
            if repeat.severity == "ERROR" and repeat.attempts < 2:
                doubts = (x for x in kept if x.code in _DOUBTS and sharing_the_work(x))
                if doubt := next((x for x in doubts if self._is_all_made_by(item, x)), None):
                    repeat = _explained(repeat, by=doubt)
            kept = [each for each in kept if not _is_overruled(each, by=repeat)]
            kept.append(repeat)
        if self._has_too_many():
            message = "The sandbox got more effects than the spans and the baseline account for."
            kept.append(finding("unrecorded_effect", message, fix=_FIND_THE_REPEAT))
        return kept

    @property
    def error(self) -> str | None:
        """Why the sandbox could not be read before this run, or before the baseline."""
        return self.sandbox.error_before or self._usual.error_before

    @cached_property
    def checked(self) -> set[str]:
        """The operations of which the sandbox would show any effect in this run."""
        # After an error, an item that was there already could pass for a write's effect.
        if not self.is_over or not self._is_comparable or self.error:
            return set()
        expected = most_effects(self.baseline_records, self.settings)
        writes = distinct_writes(self.baseline_records, self.settings)
        found: Counter[str] = Counter()
        for item in self._usual.made:
            if name := operation_behind(item, writes):
                found[name] += item.count
        # An attempt that is in doubt, as after the write's own error, may have made nothing.
        sure = Counter(each.first.name for each in writes if each.confirmed)
        totals = (expected.total(), sure.total()) if len(+expected) == 1 else (expected.total(),)
        if self._usual.total in totals and found <= expected:
            return set(+expected)
        return {name for name in found if found[name] in (expected[name], sure[name])}

    def has_too_few(self) -> bool:
        return self._is_comparable and self.sandbox.total < self._usual.total

    def trusts_a_repeat(self) -> bool:
        """The baseline got an item twice, and its spans have enough different writes for that."""
        return self.baseline_sandbox is None and any(
            1 < item.count <= self._allowed(item) for item in self.sandbox.made
        )

    @property
    def _usual(self) -> Sandbox:
        return self.baseline_sandbox or self.sandbox

    @cached_property
    def _writes(self) -> list[DistinctWrite]:
        return distinct_writes(self.records, self.settings)

    @cached_property
    def _is_comparable(self) -> bool:
        """In a sandbox that was not reset, a write may only have met an earlier run's effect."""
        if self.sandbox.held_before == self._usual.held_before:
            return True
        return not any(each.key_hash or each.idempotent or each.replayed for each in self.records)

    def _allowed(self, item: SandboxItem) -> int:
        if self.baseline_sandbox is None:
            named = [x for write in writes_behind(item, self._writes) for x in write.attempts]
            return max(most_effects(named or self.records, self.settings).values(), default=0)
        return self._usual_counts[item.text] or self._usual_counts[without_volatile(item.text)]

    @cached_property
    def _usual_counts(self) -> Counter[str]:
        """By each item's text, and by that text without the ids that each run makes afresh."""
        counts: Counter[str] = Counter()
        for item in self._usual.made:
            for text in (item.text, without_volatile(item.text)):
                counts[text] = max(counts[text], item.count)
        return counts

    def _settles(self, doubt: Finding, findings: list[Finding]) -> bool:
        if doubt.code not in _DOUBTS or doubt.operation not in self.checked:
            return False
        if doubt.effects is None or doubt.unlisted_attempts:
            return False
        # Where a finding says that several identities may be one write, they need not be several.
        involved = [doubt, *(each for each in findings if _spans_identities(each))]
        span_ids = {attempt.span_id for each in involved for attempt in each.operations}
        elsewhere = sum(
            write.confirmed
            and write.first.name in self.checked
            and span_ids.isdisjoint(attempt.span_id for attempt in write.attempts)
            for write in self._writes
        )
        return doubt.effects.least <= self.sandbox.total - elsewhere <= 1

    def _repeat_of(self, item: SandboxItem) -> Finding:
        attempts = self._attempts_behind(item)
        cause = _cause(attempts)
        shown = item.text[:_MAX_ITEM_SHOWN]
        message = f"The sandbox got {shown} {plural(item.count, 'time')}"
        if self.baseline_sandbox is None:
            # With nothing to compare, one write may rightly make two effects that look alike.
            code, least = "possible_duplicate_write", 1
            message += " with no fault, which is more often than the spans account for."
        else:
            code, least = "duplicate_write", item.count
            message += f" here and {self._allowed(item):,} in the baseline."
        return finding(
            code,
            f"{message} {EXPLANATIONS[cause].story}" if cause else message,
            attempts,
            bounds=Bounds(least=least, most=item.count),
            about_identity=False,
            identity=shown,
            identity_hash=digest(without_volatile(item.text)),
            cause=cause,
            fix=EXPLANATIONS[cause].fix if cause else _FIND_THE_REPEAT,
        )

    def _attempts_behind(self, item: SandboxItem) -> list[Record]:
        return attempts_that_made(item, self.sandbox.made, self._writes, self.checked)

    def _is_all_made_by(self, item: SandboxItem, doubt: Finding) -> bool:
        """It names one of the doubt's writes, and no other item could be their effect."""
        span_ids = {each.span_id for each in doubt.operations}
        own = [x for x in self._writes if any(each.span_id in span_ids for each in x.attempts)]
        others = (each for each in self.sandbox.made if each is not item)
        return bool(writes_behind(item, own)) and not any(
            may_be_of(each, own, self._writes) for each in others
        )

    def _excess(self, item: SandboxItem) -> int:
        """How many of its copies are repeats."""
        return max(0, item.count - max(self._allowed(item), 1)) if item.count > 1 else 0

    def _has_too_many(self) -> bool:
        """Some item is not the baseline's, nor a further write's, nor a repeat that is reported."""
        here = most_effects(self.records, self.settings)
        there = most_effects(self.baseline_records, self.settings)
        further = here - there
        not_made = sum(count for name, count in (there - here).items() if name in self.checked)
        expected = self._usual.total + further.total() - not_made
        items = self.sandbox.made
        usual_writes = distinct_writes(self.baseline_records, self.settings)
        if self._usual.made and all(writes_behind(x, usual_writes) for x in self._usual.made):
            # The items name their writes. One that names none is other work, and no repeat.
            items = [item for item in items if writes_behind(item, self._writes)]
        repeats: Counter[str] = Counter()
        for item in filter(self._excess, items):
            repeats[next((x.name for x in self._attempts_behind(item)), "")] += self._excess(item)
        return sum(item.count for item in items) > expected + (repeats - further).total()

    def _could_hold_a_repeat(self) -> bool:
        """Whatever was there before. Items that the baseline has too are not fresh ids."""
        usual = {item.text for item in self._usual.made}
        return self.sandbox.total > 1 and any(
            item.count > 1 or item.text not in usual for item in self.sandbox.made
        )


def _cause(attempts: list[Record]) -> str | None:
    if len(attempts) < 2:
        return None
    earlier, later = attempts[:2]
    if earlier.identity_hash != later.identity_hash:
        return "identity_changed"
    return cause_of(earlier, later)


def _is_overruled(found: Finding, *, by: Finding) -> bool:
    """It doubted or denied a repeat among the attempts that are now known to have made one."""
    if by.severity != "ERROR" or found.code not in (*_DOUBTS, "deduplicated_write"):
        return False
    span_ids = {attempt.span_id for attempt in by.operations}
    return any(attempt.span_id in span_ids for attempt in found.operations)


def _explained(repeat: Finding, *, by: Finding) -> Finding:
    """Its operation and cause stay, since accepted findings know it by those."""
    fix = by.fix and by.fix.removesuffix(f" {if_it_is_harmless(by.operation or '')}")
    told = {"message": f"{repeat.message} {by.message}", "fix": fix}
    return repeat.model_copy(update=told | {"operations": by.operations, "attempts": by.attempts})


def _spans_identities(found: Finding) -> bool:
    calls = {attempt.identity or str(attempt.arguments) for attempt in found.operations}
    return len(calls) > 1
