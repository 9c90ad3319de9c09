"""Writes, probes and approvals that have no identity by which to compare them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from agentidem_otel import attributes as attr

from ...dialects.tool_span import POSITIONAL
from ...dialects.tools import setting_for
from ...model.merging import Mergeable
from ...model.records import Record, Settings
from ...model.report import MAX_ATTEMPTS_LISTED, Finding
from ...model.resends import in_order
from ..effects import bounds_of, count_effects, is_live, with_own_errors_in_doubt
from ..findings import finding
from ..grouping import LogicalWrite
from ..sends import with_sends
from ..tool_calls import was_seen_writing
from .duplicates import check_effects

_CHECK_THE_RULE = "Name identity fields that every call has, and that no scrubber hides."
_BY_POSITION = (
    "The tool was called by position, and no setting records the parameters' names. Call it with "
    f"keywords, or name a position in the rule, as in --write TOOL:{POSITIONAL}.0."
)


@dataclass
class WriteNames(Mergeable):
    """The names of the writes in the input."""

    all: set[str] = field(default_factory=set)
    # Those with some write that has no identity at all.
    without_identity: set[str] = field(default_factory=set)
    # The run and name of those that a probe cannot name: their identity is missing or the default.
    without_explicit_identity: set[tuple[str, str]] = field(default_factory=set)
    # Those with some call that may have taken effect; and those that were seen to send a request.
    live: set[str] = field(default_factory=set)
    seen_sending: set[str] = field(default_factory=set)
    # The tools in some call of which the client hooks saw a write.
    seen_writing: set[str] = field(default_factory=set)

    def note(self, write: Record) -> None:
        self.all.add(write.name)
        if write.sends or write.request:
            self.seen_sending.add(write.name)
        elif write.status != attr.FAILED and not write.harmless:
            self.live.add(write.name)
        if write.layer and was_seen_writing(write):
            self.seen_writing.add(write.name)
        if write.identity is None:
            self.without_explicit_identity.add((write.run_id, write.name))
        if not write.identity_hash:
            self.without_identity.add(write.name)


def check_unmatched(
    probes_and_approvals: list[Record], names: WriteNames, *, has_writes: bool
) -> Finding | None:
    """The finding, if these records of one name and identity cannot be tied to a write."""
    first = probes_and_approvals[0]
    if not first.identity_hash:
        why = "it has no identity"
    elif not has_writes and (first.run_id, first.name) in names.without_explicit_identity:
        why = "the write has no identity= for it to name"
    elif first.name not in names.all and (methods := _methods_named(first.name, names)):
        why = f"the write is named {min(methods)}"
    else:
        return None
    message = f"The {first.kind.lower()} of {first.name} cannot be matched to a write: {why}."
    return finding("identity_missing", message, probes_and_approvals)


def _methods_named(name: str, names: WriteNames) -> list[str]:
    """A method's write is named `Class.method`, which is easy to forget."""
    return [each for each in names.all if each.endswith(f".{name}")]


@dataclass
class SameNameWrites(Mergeable):
    """The live writes whose keys are equal but for the identity, where some have none.

    A write with no identity may repeat any other of its name. Those others are spread over all the
    partitions, so each partition counts its own, and `findings` is asked of the sum.
    """

    with_identity: int = 0
    without_identity: int = 0
    effects_without_identity: int = 0
    examples: list[Record] = field(default_factory=list)
    # What to report if there turns out to be just one effect, which cannot be a repeat.
    findings_if_alone: list[Finding] = field(default_factory=list)

    @classmethod
    def of(cls, writes: list[Record], settings: Settings) -> "SameNameWrites":
        """Count ordered writes that have one write key."""
        writes = with_own_errors_in_doubt(writes)
        # A call that failed may have sent a request that did not.
        live = [x for x in writes if is_live(x) or any(map(is_live, with_sends([x])))]
        if writes[0].identity_hash:
            return cls(with_identity=len(live))
        # Each alone, since nothing says that two of these calls are one write.
        writes = [each for write in writes for each in with_sends([write])]
        effects = count_effects(writes, settings.key_lifetime)
        counted = cls(
            without_identity=len(live),
            effects_without_identity=len(effects),
            examples=live[:MAX_ATTEMPTS_LISTED],
        )
        if len(effects) == 1:
            write = LogicalWrite(writes, effects, bounds_of(effects))
            counted.findings_if_alone += check_effects(write)
        return counted

    def findings(self) -> Iterator[Finding]:
        if not self.without_identity or self.effects_without_identity + self.with_identity < 2:
            yield from self.findings_if_alone
            return
        examples = in_order(self.examples)
        total = self.without_identity + self.with_identity
        message = (
            f"{self.without_identity:,} of {total:,} writes named {examples[0].name} had no "
            "identity, so a repeat cannot be told from a new write."
        )
        yield finding(
            "identity_missing",
            message,
            examples,
            about_identity=False,
            attempts=self.without_identity,
            fix=_fix_for_a_tool(examples)
            if examples[0].foreign or (examples[0].layer and not examples[0].request)
            else None,
        )


def _fix_for_a_tool(calls: list[Record]) -> str:
    settings = {setting_for(call.layer) for call in calls if call.arguments is None}
    how = "; ".join(sorted(filter(None, settings)))
    if how:
        return f"To record the arguments, {how}."
    is_by_position = any(f'"{POSITIONAL}":[' in (call.arguments or "") for call in calls)
    return _BY_POSITION if is_by_position else _CHECK_THE_RULE
