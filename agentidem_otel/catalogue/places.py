"""How an entry points into a request or a reply: places, conditions on them, and patterns.

A *place* is `status`, `header.NAME`, `query.NAME`, `body.PATH`, `xml.TAG` or
`directive.NAME.ARGUMENT`. In a body's dotted path, a number is an item of a list and `*` is every
item or field.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple

from .rules import ABSENT

# By place, a regular expression that all of its text must match. An absent place has no text.
Condition = dict[str, str]
# Gives one part of a message, such as "header", as data. A body is parsed only when asked for.
Parts = Callable[[str], Any]

_PLACE = re.compile(
    r"status|body|header\.[\w-]+|(query|xml|directive|body(?!.*\[\d*\]))\.[^\s.](.*[^\s.])?"
)
_PLACEHOLDER = re.compile(r"\{\w*\}|\*")


def is_place(text: str) -> bool:
    return _PLACE.fullmatch(text) is not None


def values_at(place: str, parts: Parts) -> list[Any]:
    """`ABSENT` stands for each item that lacks it."""
    part, _, path = place.partition(".")
    data = parts(part)
    if part == "xml":
        return re.findall(rf"<{re.escape(path)}>([^<]*)</", data or "") or [ABSENT]
    return list(_walk(data, path.lower() if part == "header" else path)) or [ABSENT]


def _walk(data: Any, path: str) -> Iterator[Any]:
    if not path:
        yield data
    elif names := _whole_names(data, path):
        yield from map(data.get, names)
    else:
        step, _, rest = path.partition(".")
        for name in _children(data, step) or [ABSENT]:
            yield from [ABSENT] if name is ABSENT else _walk(data[name], rest)


def without(data: Any, path: str) -> Any:
    """A copy of the data, less what is at this dotted path."""
    if names := _whole_names(data, path):
        return {name: value for name, value in data.items() if name not in names}
    step, _, rest = path.partition(".")
    if not rest or not (children := _children(data, step)):
        return data
    data = data.copy()
    for name in children:
        data[name] = without(data[name], rest)
    return data


def _whole_names(data: Any, path: str) -> list[str]:
    """A form's names have the dots in them, as in `Entries.member.1.Id`."""
    if not isinstance(data, dict):
        return []
    if path in data:
        return [path]
    return [name for name in data if "." in name and fnmatchcase(name, path)] if "*" in path else []


def _children(data: Any, step: str) -> Sequence[Any]:
    if isinstance(data, dict):
        return list(data) if step == "*" else [step] * (step in data)
    if isinstance(data, list):
        return [n for n in range(len(data)) if step in ("*", str(n))]
    return []


def text_of(value: Any) -> str:
    if value is ABSENT or value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def holds(conditions: Sequence[Condition], parts: Parts) -> bool:
    """Whether one of them does, in all its places. With a `*`, one item is enough."""
    for each in conditions:
        for place, wanted in each.items():
            if not any(map(expression(wanted).fullmatch, map(text_of, values_at(place, parts)))):
                break
        else:
            return True
    return False


@lru_cache(maxsize=1024)
def expression(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.DOTALL)


class Pattern(NamedTuple):
    """`POST /v1/charges/{id}/refunds`, or an operation's name such as `SendMessage`.

    `{name}` matches within one segment of a path, and `*` matches anything.
    """

    text: str
    # What any match has in it. Most patterns are ruled out by this, and never compiled.
    literal: str

    @staticmethod
    def of(text: str) -> "Pattern":
        pieces = _PLACEHOLDER.split(text.rstrip("/"))
        return Pattern(text, max(pieces, key=len))

    @property
    def is_http(self) -> bool:
        return " " in self.text

    def match(self, subject: str) -> Mapping[str, str] | None:
        """If it matches "METHOD /path" or an operation's name: the value of any `{secret}`."""
        found = self.literal in subject and _compiled(self.text).fullmatch(subject)
        return found.groupdict() if found else None


@lru_cache(maxsize=4096)
def _compiled(text: str) -> re.Pattern[str]:
    def gap(found: re.Match[str]) -> str:
        if found[0] == "{secret}":
            return "(?P<secret>[^/]+?)"
        return ".*" if found[0] == "*" else "[^/]+?" if found[0][0] == "{" else re.escape(found[0])

    method, space, rest = text.rstrip("/").rpartition(" ")
    start = r"\S+" if method == "*" else re.escape(method)
    return re.compile(start + space + re.sub(r"\{\w*\}|\*|[^{*]+|\{", gap, rest) + "/?")
