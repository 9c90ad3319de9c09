"""The tools that the input shows, and the rules that match nothing in it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches

from agentidem_otel.tools.rules import ToolRule, nearest

from ..report import Finding
from .findings import finding

_MAX_PATHS = 200
_LOOKS_LIKE_A_SLIP = 0.75


@dataclass
class ToolSeen:
    calls: int = 0
    dialects: set[str] = field(default_factory=set)
    arguments: set[str] = field(default_factory=set)
    results: set[str] = field(default_factory=set)

    def merge(self, other: "ToolSeen") -> None:
        self.calls += other.calls
        self.dialects |= other.dialects
        self.note(other.arguments, other.results)

    def note(self, arguments: Iterable[str], results: Iterable[str]) -> None:
        for known, more in ((self.arguments, arguments), (self.results, results)):
            known.update(more)
            if len(known) > _MAX_PATHS:  # ids used as keys; keep the same ones in any order
                known.intersection_update(sorted(known, key=lambda p: (len(p), p))[:_MAX_PATHS])


def check_rules(rules: Mapping[str, ToolRule], tools: Mapping[str, ToolSeen]) -> Iterator[Finding]:
    for name, rule in rules.items():
        if name in tools:
            yield from _check_paths(name, rule, tools[name])
            continue
        # A config lists every tool, and not each is called in every export.
        suspect = rule.insisted or _is_slip(name, tools.keys() - rules.keys())
        message = f"No span is of a tool named {name!r}; the nearest are: {nearest(name, tools)}."
        yield _unmatched(name, message, suspect=suspect and rule.kind == "write")


def _check_paths(name: str, rule: ToolRule, seen: ToolSeen) -> Iterator[Finding]:
    wanted = [("identity", path, seen.arguments) for path in rule.identity or ()]
    wanted += [("idempotency_key", rule.idempotency_key or "", seen.arguments)]
    wanted += [("effect_id", rule.effect_id or "", seen.results)]
    for setting, path, known in wanted:
        if path and known and path not in known:
            near = nearest(path, known)
            message = f"No call of {name} has the {setting} {path!r}; the nearest are: {near}."
            yield _unmatched(
                name, message, suspect=setting != "idempotency_key" or _is_slip(path, known)
            )


def misspelt_identities(rules: Mapping[str, ToolRule], tools: Mapping[str, ToolSeen]) -> set[str]:
    """The tools whose identity is coarser than was meant, so that a match proves nothing."""
    return {
        name
        for name, rule in rules.items()
        for path in rule.identity or ()
        if name in tools
        and path not in tools[name].arguments
        and _is_slip(path, tools[name].arguments - set(rule.identity or ()))
    }


def _is_slip(name: str, known: Iterable[str]) -> bool:
    return bool(get_close_matches(name.lower(), [k.lower() for k in known], 1, _LOOKS_LIKE_A_SLIP))


def _unmatched(name: str, message: str, *, suspect: bool) -> Finding:
    found = finding("unmatched_rule", message, operation=name)
    found.severity = "WARNING" if suspect else "INFO"
    return found
