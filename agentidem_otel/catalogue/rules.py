"""One tool's rule, and what it makes of a call's arguments and result."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import attributes as attr
from ..contract import in_steps
from ..contract.canonical import NoCanonicalForm, canonical_text, digest, encodable, plain
from ..contract.identity import is_key_name
from .spelling import exact, loose

# What `find` gives for a path that leads nowhere, since None is a value that data can hold.
ABSENT: Any = object()

# A dict is a Mapping, but is recognised far sooner by its own name.
_OBJECTS = (dict, Mapping)
_HTTP_NAME = re.compile(r"[A-Za-z]+\s+/")


def is_http_name(name: str) -> bool:
    """Whether it has the form of "POST /v1/refunds"."""
    return _HTTP_NAME.match(name) is not None


def words_in(name: str) -> list[str]:
    """Those of `get_user` or of `getUser`, in lower case."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


@dataclass(frozen=True, kw_only=True)
class ToolRule:
    """How to take a tool's calls, or a request. The fields are the keys of its config table."""

    kind: str = "write"
    # Dotted paths into the arguments; None for all of them.
    identity: tuple[str, ...] | None = None
    idempotency_key: str | None = None
    effect_id: str | None = None
    match: str = "exact"
    idempotent: bool = False
    # In seconds.
    key_lifetime: float | None = None
    # Nobody has checked it, so it may raise doubt, but proves nothing and clears nothing.
    guess: bool = False
    # Named by `--write` or `write=`, and not only in a file, so it is expected in this very input.
    from_command_line: bool = False
    # It names a request, and no tool.
    for_requests: bool = False

    def attributes_for(self, arguments: Any) -> dict[str, Any]:
        """The contract's attributes for a write with these arguments (None: not recorded)."""
        attributes: dict[str, Any] = {attr.IDEMPOTENT: True} if self.idempotent else {}
        if self.key_lifetime is not None:
            attributes[attr.KEY_LIFETIME] = self.key_lifetime
        try:
            arguments = plain(arguments)
        except NoCanonicalForm:
            return attributes
        key = self.idempotency_key and _text(find(arguments, self.idempotency_key))
        if key and not attr.is_scrubbed(key):
            attributes |= {attr.KEY: encodable(key), attr.KEY_HASH: digest(key)}
        chosen = exact(self._identity_in(arguments))
        if chosen is None or _has_scrubbed(chosen):
            return attributes
        text = canonical_text(chosen)
        currencies: list[str] = []
        attributes[attr.IDENTITY_HASH] = hashed = digest(text)
        loosely = canonical_text(loose(chosen, currencies))
        attributes[attr.LOOSE_HASH] = hashed if loosely == text else digest(loosely)
        if self.identity is not None:
            attributes[attr.IDENTITY] = encodable(text)
        if any(currencies):
            attributes[attr.CURRENCY] = "|".join(currencies)
        if self.match == "loose":
            attributes[attr.MATCH] = self.match
        return attributes

    def _identity_in(self, arguments: Any) -> Any:
        """The part of the arguments that is the identity, or None if they do not show it."""
        if not isinstance(arguments, dict):
            if not self.identity:
                return arguments
            # Some instrumentations record a tool's only argument without its name. Take it for
            # the identity's one field only if it is a single word, as an id is.
            is_word = not isinstance(arguments, list) and len(str(arguments).split()) == 1
            return arguments if len(self.identity) == 1 and is_word else None
        if self.identity is None:
            return _without_key_and_nulls(arguments, (self.idempotency_key or "").split("."))
        values = {path: find(arguments, path) for path in self.identity}
        values = {path: v for path, v in values.items() if v is not ABSENT and v is not None}
        if not values:
            return None
        return values[self.identity[0]] if len(self.identity) == 1 else values

    def effect_id_in(self, result: Any) -> str | None:
        if isinstance(result, dict | list) or self.effect_id == ".":
            return _text(find(result, self.effect_id or ""))
        return None


def _has_scrubbed(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_scrubbed, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and attr.is_scrubbed(value)


def _text(value: Any) -> str | None:
    return None if value is ABSENT or value is None else canonical_text(value)


def _without_key_and_nulls(arguments: dict[str, Any], key_path: list[str]) -> dict[str, Any]:
    """The arguments without the idempotency key, and without nulls.

    A model may spell out a null default in one call and leave it out of the next.
    """
    kept = {}
    for name, value in arguments.items():
        if value is None or key_path == [name] or is_key_name(name):
            continue
        if isinstance(value, dict):
            rest_of_path = key_path[1:] if key_path[:1] == [name] else []
            value = _without_key_and_nulls(value, rest_of_path)
        kept[name] = value
    return kept


def find(data: Any, path: str) -> Any:
    """Follow a dotted path through objects and lists. "." is the whole value."""
    if isinstance(data, _OBJECTS) and path in data:
        return data[path]
    for step in filter(None, path.split(".")):
        if isinstance(data, _OBJECTS) and step in data:
            data = data[step]
        elif isinstance(data, list) and step.isdecimal() and int(step) < len(data):
            data = data[int(step)]
        else:
            return ABSENT
    return data


def paths_in(data: Any, depth: int = 3) -> list[str]:
    """The dotted paths that `find` could follow through objects, to this depth."""
    if not isinstance(data, dict) or not depth:
        return []
    paths = list(map(str, data))
    for name, item in data.items():
        if isinstance(item, dict):
            paths += (f"{name}.{path}" for path in paths_in(item, depth - 1))
    return paths


def parsed(value: Any) -> Any:
    """Plain data, from an object or from JSON text. Other text stays as it is."""
    try:
        if not isinstance(value, str):
            return plain(value, lambda other: f"<{type(other).__qualname__}>")
        return in_steps.loads(value) if value.lstrip()[:1] in ("{", "[") else value
    except (ValueError, RecursionError, NoCanonicalForm):
        return value


def structured(result: Any) -> Any:
    """A result's data, out of the content blocks that frameworks put it in."""
    value = parsed(result)
    for _ in range(2):  # a block's text may itself be the JSON of a block
        if isinstance(value, list) and len(value) == 1 and _is_block(value[0]):
            value = parsed(value[0].get("text", value[0].get("json")))
        elif _is_block(value) and value.get("type") == "text":
            value = parsed(value.get("text"))
    return value


def _is_block(value: Any) -> bool:
    names = {"type", "text", "json", "id", "annotations", "meta", "_meta"}
    return (
        isinstance(value, dict) and ("text" in value or "json" in value) and value.keys() <= names
    )


def nearest(name: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    return ", ".join(get_close_matches(name, sorted(set(known)), 5, 0)) or "none"
