"""One text for equal values, and the digest that stands for it."""

import dataclasses
import json
import math
from _json import encode_basestring, make_encoder
from collections.abc import Callable, Mapping, Set
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from hashlib import sha256
from pathlib import PurePath
from typing import Any, NoReturn
from uuid import UUID

from . import in_steps

DIGEST_LENGTH = 32
MAX_DEPTH = 64
_PLAIN = frozenset({str, int, bool, type(None)})

# `JSONEncoder.encode` makes this anew for each value, which costs more than a small value does.
# It sorts keys, puts in no spaces, and leaves what is not ASCII as it is.
_encode = make_encoder(
    None, json.JSONEncoder().default, encode_basestring, None, ":", ",", True, False, True
)


def to_json(data: object) -> str:
    if in_steps.is_wanted():
        return in_steps.dumps(data, _in_one_step, spaced=False, sort_keys=True)
    return "".join(_encode(data, 0))


def _in_one_step(data: object) -> str:
    return "".join(_encode(data, 0))


class NoCanonicalForm(Exception):
    """The value has no text that would be the same in another process."""


def digest(text: str) -> str:
    return sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:DIGEST_LENGTH]


def encodable(text: str) -> str:
    """Spell out lone surrogates, for which protobuf would drop the whole attribute."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def without_surrogates(value: Any) -> Any:
    if isinstance(value, dict):
        return {encodable(key): without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_surrogates(item) for item in value]
    return encodable(value) if isinstance(value, str) else value


def canonical_text(value: object) -> str:
    """A string as it is, and likewise what reduces to one (a UUID); else canonical JSON."""
    if type(value) is str:
        return value
    data = plain(value)
    return data if isinstance(data, str) else to_json(data)


def _refuse(value: object) -> NoReturn:
    raise NoCanonicalForm(type(value).__qualname__)


def plain(value: Any, unknown: Callable[[object], Any] = _refuse, depth: int = 0) -> Any:
    """Reduce a value to JSON's types. `unknown` decides for what has no canonical form."""
    if type(value) in _PLAIN:
        return value
    if depth > MAX_DEPTH:
        raise NoCanonicalForm(f"nested more than {MAX_DEPTH} levels deep")
    if type(value) is dict and _holds_only_plain_values(value):
        return dict(value)

    def inner(item: object) -> Any:
        return plain(item, unknown, depth + 1)

    def key(item: object) -> str:
        data = inner(item)
        return data if isinstance(data, str) else to_json(data)

    match value:
        case Enum():
            return inner(value.value)
        case Mapping():
            return {key(name): inner(item) for name, item in value.items()}
        case list() | tuple():
            return [inner(item) for item in value]
        case Set():
            return sorted(map(inner, value), key=to_json)
        case type():
            return unknown(value)
    if dataclasses.is_dataclass(value):
        return {f.name: inner(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if hasattr(type(value), "model_dump"):
        return inner(value.model_dump())
    scalar = _scalar(value)
    return unknown(value) if scalar is None else scalar


def _holds_only_plain_values(fields: dict[object, object]) -> bool:
    if len(fields) > in_steps.SMALL:  # the check would be one long call into C
        return False
    return {str} >= set(map(type, fields)) and _PLAIN.issuperset(map(type, fields.values()))


def _scalar(value: object) -> str | int | float | None:
    match value:
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case float() if not math.isfinite(value):
            return str(float(value))
        case float():
            return int(value) if value.is_integer() else float(value)
        case Decimal():
            return decimal_text(value)
        case datetime() if value.utcoffset() is not None:
            return value.astimezone(UTC).isoformat()
        case date() | time():
            return value.isoformat()
        case timedelta() | UUID() | PurePath():
            return str(value)
        case bytes() | bytearray():
            return value.hex()
    return None


def decimal_text(value: Decimal) -> str:
    """10.50 and 10.5 alike, without the rounding of `Decimal.normalize`."""
    if not value.is_finite() or abs(value.adjusted()) > 1000:
        return str(value)
    text = format(value, "f")
    return text.rstrip("0").rstrip(".") if "." in text else text
