"""Writes with no identity. They cannot be compared, so any two of a name may be one repeated."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..model import Record, Settings
from ..report import Finding
from .duplicates import judge_effects
from .effects import bounds_of, count_effects, in_order, is_live, scope_of
from .findings import MAX_ATTEMPTS_LISTED, finding

_CHECK_THE_RULE = "Name identity fields that every call has, and that no scrubber hides."

Namesake = tuple[str, str, str, str, str]


def namesake(operation: Record, settings: Settings) -> Namesake:
    """A logical write's key, less its identity."""
    trace = operation.trace_id if settings.per_trace else ""
    return (operation.run_id, operation.environment, operation.name, trace, scope_of(operation))


def probably_meant(name: str, write_names: frozenset[str]) -> str | None:
    """A method's write is named `Class.method`, which is easy to forget."""
    methods = () if name in write_names else (n for n in write_names if n.endswith(f".{name}"))
    return min(methods, default=None)


def unmatched(records: list[Record], meant: str | None = None) -> Finding:
    """Probes or approvals that cannot be told which write they are about."""
    first = records[0]
    why = (
        "the write has no identity= for it to name" if first.identity_hash else "it has no identity"
    )
    why = f"the write is named {meant}" if meant else why
    message = f"The {first.kind.lower()} of {first.name} cannot be matched to a write: {why}."
    return finding("identity_missing", message, records)


@dataclass
class Namesakes:
    """A summary of the writes that share a name. Those with an identity are in any partition."""

    identified: int = 0
    anonymous: int = 0
    anonymous_effects: int = 0
    examples: list[Record] = field(default_factory=list)
    if_alone: list[Finding] = field(default_factory=list)

    @classmethod
    def of_anonymous(cls, records: list[Record], settings: Settings) -> "Namesakes":
        live = list(filter(is_live, records))
        effects = count_effects(live, settings.key_lifetime)
        alone = judge_effects(records, effects, bounds_of(effects)) if len(effects) == 1 else ()
        return cls(0, len(live), len(effects), live[:MAX_ATTEMPTS_LISTED], list(alone))

    def merge(self, other: "Namesakes") -> None:
        self.identified += other.identified
        self.anonymous += other.anonymous
        self.anonymous_effects += other.anonymous_effects
        self.examples += other.examples
        self.if_alone += other.if_alone

    def findings(self, setting_for: Callable[[str], str | None]) -> Iterator[Finding]:
        if not self.anonymous or self.anonymous_effects + self.identified < 2:
            yield from self.if_alone
            return
        examples = in_order(self.examples)
        message = (
            f"{self.anonymous:,} of {self.anonymous + self.identified:,} writes named "
            f"{examples[0].name} had no identity, so a repeat cannot be told from a new write."
        )
        found = finding(
            "identity_missing", message, examples, about_identity=False, attempts=self.anonymous
        )
        if examples[0].layer:
            settings = {setting_for(each.layer) for each in examples if each.arguments is None}
            how = "; ".join(sorted(filter(None, settings)))
            found.fix = f"To record the arguments, {how}." if how else _CHECK_THE_RULE
        yield found
