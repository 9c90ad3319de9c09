"""What an invariant is given: the operations of a run, an invocation or an identity."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, overload

from agentidem_otel import attributes as attr

from ..checks.effects import Bounds
from ..checks.findings import has_default_identity
from ..checks.grouping import IdentityOf, LogicalWrite, logical_writes
from ..checks.tool_calls import KnownTools
from ..model.records import Record, Settings
from ..model.report import Effects


class Inconclusive(Exception):
    """Raise it from an invariant that cannot tell."""


def _withheld(value: Any) -> str | None:
    """The stand-in for what was left out of a value, such as the password in a URL.

    A dict has none of its own, since each of its values is checked when it is read.
    """
    if isinstance(value, list):
        return next(filter(None, map(_withheld, value)), None)
    if value == attr.TOO_LARGE:
        return attr.TOO_LARGE
    return attr.MASKED if isinstance(value, str) and attr.MASKED in value else None


class _Captured(dict[str, Any]):
    """Captured data. To read a value that was withheld makes the invariant inconclusive."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if stand_in := _withheld(value):
            raise Inconclusive(f"it needs {name!r}, which was recorded as {stand_in}")
        return value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def values(self) -> Any:
        return [self[name] for name in self]

    def items(self) -> Any:
        return [(name, self[name]) for name in self]


class Step:
    """One attempt at a read or a write, as an invariant sees it."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.kind = record.kind
        self.name = record.name
        self.status = record.status
        self.observation = record.observation
        self.identity = record.identity
        self.idempotency_key = record.key
        self.effect_id = record.effect_id
        self.index = record.index
        self.invocation_id = record.invocation_id or None
        self.trace_id = record.trace_id
        self.span_id = record.span_id
        self.start_us = record.start
        self.end_us = record.end

    @property
    def arguments(self) -> Any:
        """By name. Where they were not captured, the invariant is inconclusive."""
        return self._decode("arguments", self._record.arguments)

    @property
    def result(self) -> Any:
        """None if the operation did not succeed."""
        if self._record.result is None and self.status != attr.SUCCESS:
            return None
        return self._decode("result", self._record.result)

    def _decode(self, what: str, text: str | None) -> Any:
        if text is None:
            raise Inconclusive(
                f"the spans of {self.name} do not hold its {what}; set capture=True on it, "
                "or AGENTIDEM_CAPTURE=true"
            )
        try:
            value = json.loads(text, object_hook=_Captured)
        except ValueError:
            value = attr.TOO_LARGE
        if _withheld(value):
            raise Inconclusive(f"the {what} of {self.name} could not be recorded whole")
        return value

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}({self.identity or ''}) {self.status} {self.observation}>"


class History(Sequence[Step]):
    """Operations in start order, each span once.

    Attributes:
        succeeded: Whether execution succeeded; None where no invocation span says.
        has_gaps: Whether spans that may belong here are known to be missing.
    """

    def __init__(
        self,
        records: list[Record],
        settings: Settings,
        succeeded: bool | None = None,
        has_gaps: bool = False,
        tools: KnownTools | None = None,
    ) -> None:
        self.has_gaps = has_gaps
        self.succeeded = succeeded
        self._records = records
        self._settings = settings
        self._tools = tools
        self._steps = [Step(each) for each in records if each.kind in (attr.READ, attr.WRITE)]

    @overload
    def __getitem__(self, at: int) -> Step: ...
    @overload
    def __getitem__(self, at: slice) -> list[Step]: ...
    def __getitem__(self, at: int | slice) -> Step | list[Step]:
        return self._steps[at]

    def __len__(self) -> int:
        return len(self._steps)

    def reads(self, name: str | None = None) -> list[Step]:
        return [s for s in self._steps if s.kind == attr.READ and name in (None, s.name)]

    def writes(self, name: str | None = None) -> list[Step]:
        """Every attempt, failed and deduplicated ones included."""
        return [s for s in self._steps if s.kind == attr.WRITE and name in (None, s.name)]

    def effects(self, name: str | None = None) -> list[Step]:
        """One attempt for each effect, in order. Inconclusive if one is in doubt."""
        made = []
        for write in writes_in(self, name):
            real = write.effects
            # A probe can show that all the doubtful effects exist. Else only the confirmed count.
            if write.bounds.least != len(real):
                real = [effect for effect in real if effect.confirmed]
            if write.bounds != Bounds(least=len(real), most=len(real)):
                raise Inconclusive(f"the effects of {name or 'a write'} are not known for certain")
            made += [min(e.attempts, key=lambda a: a.status != attr.SUCCESS) for e in real]
        return [Step(each) for each in sorted(made, key=lambda each: each.start)]

    def effect_count(self, name: str | None = None) -> Effects:
        """Bounds on the number of effects, over all identities."""
        bounds = [write.bounds for write in writes_in(self, name)]
        return Effects(least=sum(b.least for b in bounds), most=sum(b.most for b in bounds))


def writes_in(history: History, name: str | None) -> Iterator[LogicalWrite]:
    """The logical writes of a history, with their effects counted."""
    records = [record for record in history._records if name in (None, record.name)]
    return logical_writes(records, history._settings, _joined_by_key(records), history._tools)


def _joined_by_key(records: list[Record]) -> IdentityOf:
    """Take default identities that share an idempotency key as one identity.

    A default identity changes with any argument, such as a retry's timestamp, while the key shows
    that the service saw one write. A key can only join identities. It never divides one, so a
    retry under a fresh key is still a repeat.
    """
    joined: dict[tuple[str, str], str] = {}

    def identity_of(record: Record) -> str:
        identity, path = record.identity_hash, []
        while (record.name, identity) in joined:
            path.append((record.name, identity))
            identity = joined[path[-1]]
        joined.update(dict.fromkeys(path, identity))  # so that the next look is quick
        return identity

    first_with_key: dict[tuple[str, str], Record] = {}
    for record in records:
        if record.key_hash and has_default_identity(record):
            first = first_with_key.setdefault((record.name, record.key_hash), record)
            if identity_of(record) != identity_of(first):
                joined[record.name, identity_of(record)] = identity_of(first)
    return identity_of
