"""Masking for text that is compared later, where two different secrets must not look alike."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any
from urllib.parse import unquote

from ... import attributes as attr
from ...attributes import MASKED
from .. import in_steps
from ..canonical import digest, encodable
from . import mask, mask_error, mask_text
from .for_sharing import shared_argv
from .names import is_secret_name
from .randomness import is_random
from .values import hidden_parts, only_settings, settings_version

# Each has its hash beside it, which the checks go by.
_HASH_OF = {
    attr.IDENTITY: attr.IDENTITY_HASH,
    attr.KEY: attr.KEY_HASH,
    attr.EFFECT_ID: attr.EFFECT_ID_HASH,
}
_ON_OUR_SPANS = (attr.CODE_FUNCTION, attr.CODE_FILE, attr.CODE_LINE, attr.URL_PATH)
_MAX_REMEMBERED = 256
_GUESSABLE = re.compile(
    r"(?i)(pass|pw|secret|authorization|basic|card.?number|(\b|_)(number|pin|cv[vc]|ssn)\b)"
    r"[^&,]*\Z|:\Z"
)


def shown_id(text: str) -> str:
    """An identity, a key or an effect id, with the start of its hash in place of any secret."""
    masked = mask_text(text)
    return text if masked == text else masked.replace(MASKED, f"~{digest(text)[:16]}")


def set_id(attributes: dict[str, Any], name: str, text: str) -> None:
    """With its hash, since two ids that a back end cuts or scrubs alike would pass for one."""
    attributes[name] = shown_id(text if text.isascii() else encodable(text))
    attributes[_HASH_OF[name]] = digest(text)


def masked_ids(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """What to lay over our own attributes, so that no id holds a secret. Mostly nothing."""
    changes: dict[str, Any] = {}
    for name, hash_name in _HASH_OF.items():
        text = attributes.get(name)
        if type(text) is str and (shown := shown_id(text)) is not text:
            changes |= {name: shown, hash_name: attributes.get(hash_name) or digest(text)}
    return changes


def masked_attributes(attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Those that are not ours. The same object, if none holds a secret."""
    changes, names = {}, _not_ours(tuple(attributes))
    version = settings_version() if names else 0
    for name in names:
        value = attributes[name]
        if type(value) is str and len(value) <= _MAX_REMEMBERED and _is_open(name, value, version):
            continue
        if (shown := with_stand_ins(name, value)) is not value:
            changes[name] = shown
    return {**attributes, **changes} if changes else attributes


def masked_name(name: str) -> str:
    return name if _is_open("", name, settings_version()) else str(with_stand_ins("", name))


@lru_cache(maxsize=2048)
def _is_open(name: str, value: str, _settings_version: int) -> bool:
    """Hosts, routes and the like come again in span after span."""
    return with_stand_ins(name, value) is value


@lru_cache(maxsize=256)
def _not_ours(names: tuple[str, ...]) -> list[str]:
    ours = _ON_OUR_SPANS if attr.KIND in names else ()
    return [name for name in names if not name.startswith(attr.PREFIX) and name not in ours]


def masked_event(name: str, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    """An error is never compared. Other events may hold a tool's arguments."""
    if name != "exception":
        return masked_attributes(attributes)
    return {k: mask_error(v) if isinstance(v, str) else v for k, v in attributes.items()}


def with_stand_ins(name: str, value: Any) -> Any:
    """An attribute of any span. Equal secrets get equal stand-ins, in any process."""
    if not isinstance(value, str | list | tuple | dict):
        return value
    data = list(value) if isinstance(value, tuple) else value
    with only_settings():
        if is_secret_name(name):
            masked = [MASKED] * len(data) if isinstance(data, list) else MASKED
        elif name in ("url.path", "url.query", "http.target") and isinstance(data, str):
            start = "GET /?" if name == "url.query" else "GET "
            masked = mask_text(start + data).removeprefix(start)
        elif name == "process.command_args" and isinstance(data, list):
            masked = shared_argv(list(map(str, data)))
        else:
            masked = mask(data)
    return value if masked == data else _told_apart(name, data, masked)


def _told_apart(name: str, data: Any, masked: Any) -> Any:
    if masked == data:
        return data
    if isinstance(data, dict) and isinstance(masked, dict) and len(data) == len(masked):
        values = map(_told_apart, data, data.values(), masked.values())
        return dict(zip(masked, values, strict=True))
    if isinstance(data, list) and isinstance(masked, list):
        return list(map(partial(_told_apart, name), data, masked))
    if masked == MASKED:
        return _stand_in(name, data if isinstance(data, str) else json.dumps(data, default=repr))
    if not isinstance(data, str):
        return masked
    with suppress(ValueError, RecursionError):
        shown = _told_apart(name, in_steps.loads(data), in_steps.loads(masked))
        return in_steps.dumps(shown)
    *kept, last = masked.split(MASKED)
    if not (hidden := hidden_parts(data, masked)):
        return masked
    return "".join(x + _stand_in(x[-40:], y) for x, y in zip(kept, hidden, strict=True)) + last


def _stand_in(before: str, secret: str) -> str:
    """A token may be all that tells two writes apart. A password gets too little to be guessed."""
    if MASKED in secret:
        return MASKED
    is_guessable = _GUESSABLE.search(before) and not is_random(secret)
    return f"~{digest(unquote(secret))[: min(4, len(secret) // 2) if is_guessable else 16]}"
