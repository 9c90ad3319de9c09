"""What an invariant is given: the operations of a run, an invocation or an identity."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, overload

from agentidem_otel import attributes as attr

from ..checks.effects import Effect
from ..checks.probes import logical_writes
from ..model import Record, Settings
from ..report import Effects


class Inconclusive(Exception):
    """Raise it from an invariant that cannot tell."""


class _Captured(dict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if value in (attr.MASKED, attr.TOO_LARGE):
            raise Inconclusive(f"it needs {name!r}, which was recorded as {value}")
        return value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class Step:
    """One attempt at a read or a write."""

    def __init__(self, operation: Record) -> None:
        self._operation = operation
        self.kind = operation.kind
        self.name = operation.name
        self.status = operation.status
        self.observation = operation.observation
        self.identity = operation.identity
        self.idempotency_key = operation.key
        self.effect_id = operation.effect_id
        self.index = operation.index
        self.invocation_id = operation.invocation_id or None
        self.trace_id = operation.trace_id
        self.span_id = operation.span_id
        self.start_us = operation.start
        self.end_us = operation.end

    @property
    def arguments(self) -> Any:
        """By name. Where they were not captured, the invariant is inconclusive."""
        return self._decode("arguments", self._operation.arguments)

    @property
    def result(self) -> Any:
        """None if the operation did not succeed."""
        if self._operation.result is None and self.status != attr.SUCCESS:
            return None
        return self._decode("result", self._operation.result)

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
        if value == attr.TOO_LARGE:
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
    ) -> None:
        self.has_gaps = has_gaps
        self.succeeded = succeeded
        self._records = records
        self._settings = settings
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
        for effects, bounds in logical_effects(self, name):
            # A probe can show that all the doubtful attempts took effect, or that none did.
            real = effects if bounds[0] == len(effects) else [e for e in effects if e.confirmed]
            if bounds != (len(real), len(real)):
                raise Inconclusive(f"the effects of {name or 'a write'} are not known for certain")
            made += [min(e.attempts, key=lambda a: a.status != attr.SUCCESS) for e in real]
        return [Step(each) for each in sorted(made, key=lambda each: each.start)]

    def effect_count(self, name: str | None = None) -> Effects:
        """Bounds on the number of effects, over all identities."""
        bounds = [each for _, each in logical_effects(self, name)]
        return Effects(least=sum(b[0] for b in bounds), most=sum(b[1] for b in bounds))


def logical_effects(
    history: History, name: str | None
) -> Iterator[tuple[list[Effect], tuple[int, int]]]:
    """The effects of each logical write in a history, with their bounds."""
    groups: defaultdict[tuple[str, str, str], list[Record]] = defaultdict(list)
    for record in history._records:
        if record.kind != attr.READ and name in (None, record.name):
            # A default identity may drift between attempts, and then the key tells more.
            same = record.key_hash if record.identity is None and record.key_hash else None
            groups[record.environment, record.name, same or record.identity_hash].append(record)
    for records in groups.values():
        for write in logical_writes(records, history._settings):
            yield write.effects, write.bounds
