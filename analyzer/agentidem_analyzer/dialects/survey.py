"""Which tools an input holds, and which fields their arguments and results have."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from agentidem_otel import attributes as attr
from agentidem_otel.tools.rules import ABSENT, ToolRule, find, paths_in

from ..merging import Mergeable
from ..model import Record, Span
from . import tools

_MAX_PATHS = 200


@dataclass
class ToolSeen(Mergeable):
    """What the calls of one tool have shown. `arguments` and `results` hold dotted paths."""

    calls: int = 0
    dialects: set[str] = field(default_factory=set)
    arguments: set[str] = field(default_factory=set)
    results: set[str] = field(default_factory=set)
    # How many of its calls have a span of ours, from a decorator or a hook.
    own_records: int = 0
    # How many requests have its name, and how many of those lack the body that its rule needs.
    requests: int = 0
    without_body: int = 0

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._trim()

    def note_fields(self, call: Record, rule: ToolRule | None = None) -> None:
        """Note the call's paths, and any of the rule's that it has but are too deep to list."""
        wanted = [*(rule.identity or ()), rule.idempotency_key, rule.effect_id] if rule else []
        self.arguments.update(_paths(call.arguments, wanted))
        if call.status == attr.SUCCESS:
            self.results.update(_paths(call.result, wanted))
        self._trim()

    def _trim(self) -> None:
        # Ids used as keys make paths without end. The shortest are the same in any order.
        for paths in (self.arguments, self.results):
            if len(paths) > _MAX_PATHS:
                paths.intersection_update(sorted(paths, key=lambda p: (len(p), p))[:_MAX_PATHS])


def _paths(captured: str | None, wanted: list[str | None]) -> list[str]:
    value: Any = json.loads(captured or "null")
    if value is None:
        return []
    return paths_in(value) + [path for path in wanted if path and find(value, path) is not ABSENT]


def survey(spans: Iterable[Span]) -> dict[str, ToolSeen]:
    """Every tool in these spans, for `init`."""
    seen: defaultdict[str, ToolSeen] = defaultdict(ToolSeen)
    for span in spans:
        if found := tools.recognise(span):
            layer, tool = found
            if not tool.name.startswith("(merged"):  # Google ADK's summary of parallel calls
                seen[tool.name].calls += 1
                seen[tool.name].dialects.add(layer)
                seen[tool.name].note_fields(tools.as_record(span, layer, tool))
    return dict(sorted(seen.items()))
