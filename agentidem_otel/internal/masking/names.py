"""The names under which a secret stands."""

import re
from functools import lru_cache

# The name of a field is a sure sign, so one of these anywhere in it is enough.
_SECRET_FIELD = re.compile(
    r"passw|passphrase|secret|token(?!s)|(api|access|private|signing).?key|authorization|cookie"
    r"|credential|card.?number|(^|[^a-z])(auth|pwd|pin|cvv|cvc|ssn|jwt|bearer)($|[^a-z])",
    re.IGNORECASE,
)
# What merely looks like a name must end in one of these, unlike "InvalidTokenError" or "token_7".
_SECRET_NAME = re.compile(
    r"(passw(or)?d|passphrase|secret|token|authorization|cookie|credentials?|card.?number"
    r"|(api|access|private|signing|secret|account|subscription|auth).?key"
    r"|(^|[^a-z])(auth|pwd|pin|cvv|cvc|ssn|jwt|bearer))\Z",
    re.IGNORECASE,
)
_HARMLESS_TOKEN = re.compile(r"(idempotency|page|next|continuation).?token\Z", re.IGNORECASE)
# These are secrets in a URL's query, and ordinary words elsewhere.
_SECRET_PARAMETER = re.compile(r"key|sig|pass|appid|(.*-)?signature", re.IGNORECASE)
# Ordinary names, under which a card's number or an authorization code may stand.
_SECRET_IF_SHAPED = {
    "number": re.compile(r"[2-6]\d{3}([ -]?\d){11,12}"),
    "code": re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[\w/+=.-]{20,512}"),
}
HEADER = re.compile(r"-|(authorization|cookie)\Z", re.IGNORECASE)
# Only so much of a name's end is looked at.
_NAME_LENGTH = 64
_HEX = re.compile(r"(?:[2-7][0-9a-f]){3}[0-9a-f]*+")


def from_hex(text: str) -> str:
    """Bytes are captured in hex, and raw headers and bodies are bytes. Other text is returned."""
    if len(text) % 2 == 0 and _HEX.fullmatch(text):
        return bytes.fromhex(text).decode("latin-1")
    return text


def is_secret_field(key: str) -> bool:
    return _SECRET_FIELD.search(key) is not None or is_secret_name(key)


def is_secret_by_its_value(key: str, value: object) -> bool:
    shape = _SECRET_IF_SHAPED.get(key)
    return shape is not None and isinstance(value, str) and shape.fullmatch(value) is not None


def is_secret_parameter(name: str) -> bool:
    return is_secret_name(name) or bool(_SECRET_PARAMETER.fullmatch(name[-_NAME_LENGTH:]))


def is_secret_name(name: object) -> bool:
    return isinstance(name, str) and _ends_like_a_secret(name[-_NAME_LENGTH:])


@lru_cache(maxsize=1024)
def _ends_like_a_secret(name: str) -> bool:
    name = from_hex(name)
    return " " not in name and bool(_SECRET_NAME.search(name)) and not _HARMLESS_TOKEN.search(name)
