"""Arguments and results as JSON text: secrets masked, size capped, always valid."""

import os
import re
from typing import Any

from .. import attributes as attr
from .canonical import NoCanonicalForm, encodable, plain, to_json

MAX_CHARACTERS = 8192

_VARIABLE = "AGENTIDEM_CAPTURE"
_UNDER_ENVIRON = getattr(os.environ, "_data", None) if os.name == "posix" else None
_SECRET = re.compile(
    r"passw|passphrase|secret|token(?!s)|(api|access|private|signing).?key|authorization|cookie"
    r"|credential|card.?number|(^|[^a-z])(auth|pwd|pin|cvv|cvc|ssn|jwt|bearer)($|[^a-z])",
    re.IGNORECASE,
)


def enabled_by_environment() -> bool:
    # Asked on every call, and a miss in `os.environ` costs an exception: look under it first.
    if _UNDER_ENVIRON is not None and _VARIABLE.encode() not in _UNDER_ENVIRON:
        return False
    return os.environ.get(_VARIABLE, "").strip().lower() in ("true", "1", "yes")


def capture(value: object) -> str:
    try:
        data = mask(plain(value, lambda other: f"<{type(other).__qualname__}>"))
    except NoCanonicalForm:
        data = attr.TOO_LARGE
    text = to_json(data)
    if len(text) > MAX_CHARACTERS and isinstance(data, dict):
        # Give up the large values only, so that an id beside a document is still there.
        share = MAX_CHARACTERS // len(data) // 2
        text = to_json(
            {k: v if len(to_json(v)) < share else attr.TOO_LARGE for k, v in data.items()}
        )
    return encodable(text if len(text) <= MAX_CHARACTERS else to_json(attr.TOO_LARGE))


def mask(data: Any) -> Any:
    if isinstance(data, dict):
        return {k: attr.MASKED if _SECRET.search(k) else mask(v) for k, v in data.items()}
    if isinstance(data, list):
        return [mask(item) for item in data]
    return data
