"""Arguments and results as JSON text: secrets masked, size capped, always valid."""

import os
import re
from typing import Any

from .. import attributes as attr
from .canonical import NoCanonicalForm, encodable, plain, to_json

MAX_CHARACTERS = 8192

_SECRET = re.compile(
    r"passw|passphrase|secret|token(?!s)|(api|access|private|signing).?key|authorization|cookie"
    r"|credential|card.?number|(^|[^a-z])(auth|pwd|pin|cvv|cvc|ssn|jwt|bearer)($|[^a-z])",
    re.IGNORECASE,
)


def enabled_by_environment() -> bool:
    """Asked at each call and never cached, so that the variable can be set at any time."""
    return os.environ.get("AGENTIDEM_CAPTURE", "").strip().lower() in ("true", "1", "yes")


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
    """Plain data with each value hidden whose name suggests a secret."""
    if isinstance(data, dict):
        return {k: attr.MASKED if _SECRET.search(k) else mask(v) for k, v in data.items()}
    if isinstance(data, list):
        return [mask(item) for item in data]
    return data
