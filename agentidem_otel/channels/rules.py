"""Which of the user's rules names a request, and what that rule makes of it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from .. import attributes as attr
from ..catalogue.lookup import Catalogue
from ..catalogue.rules import ToolRule, is_http_name
from .paths import ID, hidden, read_path

# In a rule's identity, it stands for the request's key, wherever that was sent.
KEY_FIELD = "Idempotency-Key"

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


class Matched(NamedTuple):
    name: str
    rule: ToolRule
    # The values of the rule's named placeholders.
    parameters: dict[str, str]

    @property
    def label(self) -> str:
        """What a span says of the rule that it was described under."""
        return f"{self.rule.kind} {hidden(self.name)}:{','.join(self.rule.identity or ())}"

    @property
    def needs_the_body(self) -> bool:
        rule = self.rule
        wanted = {*(rule.identity or ()), rule.idempotency_key} - {None}
        return rule.kind == "write" and not wanted <= self.parameters.keys()

    def attributes_for(self, fields: Any) -> dict[str, Any]:
        """The identity, and the key if the rule names one. Empty for what it leaves as it was."""
        fields = (fields if isinstance(fields, dict) else {}) | self.parameters
        attributes = self.rule.attributes_for(fields)
        if self.rule.identity is None and self.rule.idempotency_key is None:
            for name in (attr.IDENTITY_HASH, attr.LOOSE_HASH, attr.CURRENCY, attr.MATCH):
                attributes.pop(name, None)
        return attributes


class RequestRules:
    """The rules that can name a request, which are all but `[tools]`; and the catalogue."""

    def __init__(
        self, rules: Mapping[str, ToolRule] | None = None, catalogue: Catalogue | None = None
    ) -> None:
        self.catalogue = catalogue or Catalogue()
        self.rules = {
            name: rule
            for name, rule in (rules or {}).items()
            if rule.for_requests or rule.from_command_line
        }
        # The rule with the fewest placeholders is the most exact, and so comes first.
        names = sorted(filter(is_http_name, self.rules), key=lambda name: name.count("{"))
        self._patterns = {name: _pattern(name) for name in names}

    def __bool__(self) -> bool:
        return bool(self.rules)

    def has_paths_for(self, method: str) -> bool:
        return any(name.upper().split()[0] == method for name in self._patterns)

    def match(
        self, name: str, *, method: str, shown_path: str, or_a_guess: bool = False
    ) -> Matched | None:
        """A guess is only for spans with no body. It knows less than a hook that saw one."""
        # An AWS action may be given with its service, as in `SQS.SendMessage`.
        for known, rule in self.rules.items():
            is_named = not is_http_name(known) and name in (known, known.rpartition(".")[2])
            if is_named and (or_a_guess or not rule.guess):
                return Matched(known, rule, {})
        for known, pattern in self._patterns.items():
            if self.rules[known].guess and not or_a_guess:
                continue
            if found := pattern.fullmatch(f"{method} {shown_path}"):
                names = _PLACEHOLDER.findall(known)
                values = zip(names, found.groups(), strict=True)
                parameters = {name: value for name, value in values if f"{{{name}}}" != ID}
                rule = self.rules[known]
                identity = rule.identity or tuple(parameters) or None
                return Matched(known, replace(rule, identity=identity), parameters)
        return None


def _pattern(name: str) -> re.Pattern[str]:
    method, path = name.split(maxsplit=1)
    # Paths are compared as spans show them, where an id that may be secret is a digest.
    # A span hides some more, so a segment may be given in either way.
    shown = [segment and read_path(segment).shown for segment in path.rstrip("/").split("/")]
    in_a_span = hidden("/".join(shown)).split("/")
    segments = [
        "([^/]+?)".join(map(re.escape, _PLACEHOLDER.split(segment)[::2]))
        if "{" in segment
        else f"(?:{re.escape(one)}|{re.escape(other)})"
        for segment, one, other in zip(path.rstrip("/").split("/"), shown, in_a_span, strict=False)
    ]
    return re.compile(f"{method.upper()} {'/'.join(segments)}/?")
