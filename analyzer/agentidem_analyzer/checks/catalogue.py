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
        suspect = rule.from_command_line or _is_slip(name, tools.keys() - rules.keys())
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


def weaken_partial_matches(
    findings: list[Finding], rules: Mapping[str, ToolRule], tools: Mapping[str, ToolSeen]
) -> None:
    """With a field that no call has, an identity is coarser than was meant, and proves less."""
    partial = {
        name
        for name, rule in rules.items()
        if name in tools
        and tools[name].arguments
        and not tools[name].arguments.issuperset(rule.identity or ())
    }
    for each in findings if partial else ():
        differ = any(o.arguments != each.operations[0].arguments for o in each.operations)
        if each.code == "duplicate_write" and each.operation in partial and differ:
            each.code, each.severity = "possible_duplicate_write", "WARNING"
            each.message += " But their arguments differ, and part of the identity is missing."


def _is_slip(name: str, known: Iterable[str]) -> bool:
    return bool(get_close_matches(name.lower(), [k.lower() for k in known], 1, _LOOKS_LIKE_A_SLIP))


def _unmatched(name: str, message: str, *, suspect: bool) -> Finding:
    found = finding("unmatched_rule", message, operation=name)
    found.severity = "WARNING" if suspect else "INFO"
    return found
