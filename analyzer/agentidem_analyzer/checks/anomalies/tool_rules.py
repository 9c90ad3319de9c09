"""Tool rules that name a tool or a field which the input does not have."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches

from agentidem_otel.catalogue.rules import ToolRule, nearest

from ...dialects.survey import ToolSeen
from ...model.report import Finding
from ..findings import finding

# How alike two names must be, from 0 to 1, for one to pass as a misspelling of the other.
_TYPO_SIMILARITY = 0.75
_NO_BODY = (
    "The spans of {name} hold no body, so the rule's fields cannot be read, and only identical "
    "requests were compared."
)
_CREW_IN_TEXT_MODE = (
    "With a model that has no native tool calling, CrewAI has no setting that records calls. "
    "Put @write on the tool."
)
_GIVE_IT_TO_THE_HOOKS = "Give the rule to instrument_clients() too, or set AGENTIDEM_CAPTURE."


def check_tool_rules(
    rules: Mapping[str, ToolRule], tools: Mapping[str, ToolSeen]
) -> Iterator[Finding]:
    for name, rule in rules.items():
        if name in tools:
            yield from _check_paths(name, rule, tools[name])
            if tools[name].without_body:
                message, fix = _NO_BODY.format(name=name), _GIVE_IT_TO_THE_HOOKS
                yield finding(
                    "unmatched_rule", message, operation=name, severity="WARNING", fix=fix
                )
            continue
        # A config lists every tool, and not each is called in every export. So an absent tool is
        # a mistake only if it was asked for by name, or if a tool with no rule is spelled like it.
        # `init` copied the name of a guess from a span.
        is_misspelt = not rule.guess and _is_typo(name, tools.keys() - rules.keys())
        is_mistake = rule.from_command_line or is_misspelt
        what = "request" if rule.for_requests else "tool"
        message = f"No span is of a {what} named {name!r}; the nearest are: {nearest(name, tools)}."
        yield _unmatched(name, message, could_hide_a_duplicate=is_mistake and rule.kind == "write")


def check_crews(rules: Mapping[str, ToolRule], tools: Mapping[str, ToolSeen]) -> Iterator[Finding]:
    """CrewAI records no tool call at all when its model asks for tools in plain text."""
    if any(seen.calls_by_crews for seen in tools.values()):
        return
    for name, seen in tools.items():
        if seen.crews and rules[name].kind == "write" and not seen.own_records:
            message = f"CrewAI was given {name}, and none of its tool calls has a span."
            yield finding("incomplete_evidence", message, operation=name, fix=_CREW_IN_TEXT_MODE)


def has_partial_identity(rule: ToolRule, seen: ToolSeen) -> bool:
    """Whether the rule's identity has a field that no call of the tool has."""
    return bool(seen.arguments) and not seen.arguments.issuperset(rule.identity or ())


def _check_paths(name: str, rule: ToolRule, seen: ToolSeen) -> Iterator[Finding]:
    wanted: list[tuple[str, str | None]] = [("identity", path) for path in rule.identity or ()]
    wanted += [("idempotency_key", rule.idempotency_key), ("effect_id", rule.effect_id)]
    for setting, path in wanted:
        known = seen.results if setting == "effect_id" else seen.arguments
        if path and known and path not in known:
            near = nearest(path, known)
            message = f"No call of {name} has the {setting} {path!r}; the nearest are: {near}."
            # A key is often optional, so calls without one need not be a mistake.
            is_mistake = setting != "idempotency_key" or _is_typo(path, known)
            yield _unmatched(name, message, could_hide_a_duplicate=is_mistake)


def _is_typo(name: str, known: Iterable[str]) -> bool:
    candidates = [each.lower() for each in known]
    return bool(get_close_matches(name.lower(), candidates, n=1, cutoff=_TYPO_SIMILARITY))


def _unmatched(name: str, message: str, *, could_hide_a_duplicate: bool) -> Finding:
    severity = "WARNING" if could_hide_a_duplicate else "INFO"
    return finding("unmatched_rule", message, operation=name, severity=severity)
