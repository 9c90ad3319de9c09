"""What counts as a secret, in data and in text, and how it is hidden.

The text may come from anyone, so the time taken is linear in its length: a pattern either has a
bounded length, or begins at the start of a word and never backtracks.
"""

import logging
import re
import traceback
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ...attributes import MASKED
from .. import in_steps
from ..canonical import MAX_DEPTH
from .addresses import mask_paths_and_queries
from .named_values import mask_elements, mask_named_values
from .names import HEADER, from_hex, is_secret_by_its_value, is_secret_field, is_secret_name
from .options import mask_command, mask_options
from .shapes import KNOWN_SHAPE, mask_credentials, mask_known_shapes, mask_logins
from .values import known_for_an_error, known_in, mask_values


def mask(data: Any, depth: int = 0) -> Any:
    """Plain data with its secrets hidden, be they known by name, by shape or by value."""
    if isinstance(data, str):
        return _mask_string(data, depth)
    if isinstance(data, dict):
        holds_secret = any(
            key.lower() in ("name", "key", "header") and is_secret_name(value)
            for key, value in data.items()
        )
        fields = {
            mask_text(key): MASKED
            if (is_secret_field(key) and not (key == "pass" and isinstance(value, bool)))
            or (is_secret_by_its_value(key, value))
            or (holds_secret and key.lower() in ("value", "values"))
            else mask(value, depth + 1)
            for key, value in data.items()
        }
        # A second large tree would take as long again to compare and to free, all in one step.
        return data if depth and fields == data else fields
    if isinstance(data, list):
        # Two words alone, as in ["token", "amount"], are a pair only if the first is a header.
        if _is_secret_pair(data) and HEADER.search(from_hex(data[0])):
            return [data[0], MASKED]
        items = mask_command(data)
        return [[x[0], MASKED] if _is_secret_pair(x) else mask(x, depth + 1) for x in items]
    return data


def mask_where(
    data: Any, is_secret: Callable[[str, str], bool], name: str = "", depth: int = 0
) -> Any:
    """Plain data without each text that is secret under the name of its field."""
    if isinstance(data, dict) and depth < MAX_DEPTH:
        return {key: mask_where(each, is_secret, key, depth + 1) for key, each in data.items()}
    if isinstance(data, list) and depth < MAX_DEPTH:
        return [mask_where(each, is_secret, name, depth + 1) for each in data]
    return MASKED if isinstance(data, str) and is_secret(name, data) else data


def _mask_string(text: str, depth: int) -> str:
    if (decoded := from_hex(text)) is not text:
        return mask_values(text, known_in(text)) if mask_text(decoded) == decoded else MASKED
    if depth < MAX_DEPTH and text.startswith(("{", "[")):
        try:
            data = in_steps.loads(text)
            masked = mask(data, depth + 1)
            return text if masked == data else in_steps.dumps(masked)
        except (ValueError, RecursionError):
            pass
    return mask_text(text)


def _is_secret_pair(item: object) -> bool:
    return isinstance(item, list) and len(item) == 2 and is_secret_name(item[0])


# An id or a key, such as `refund:pay_17`, is no header or address. Only a shape can give it away.
_PLAIN_ID = re.compile(
    rf"""(?: (?!{KNOWN_SHAPE.pattern}) \w++ (?i:(?<!authorization)(?<!cookie)) : )*+
    (?!{KNOWN_SHAPE.pattern}) \w[\w-]*+""",
    KNOWN_SHAPE.flags,
)
_MAX_REMEMBERED = 256


def mask_text(text: str) -> str:
    """The text with `[masked]` in place of each secret, and otherwise as it was."""
    if known := known_in(text):
        return _by_value_and(_by_look, text, known)
    return text if len(text) < 12 and text.isidentifier() else _by_look(text)


def _by_value_and(by_look: Callable[[str], str], text: str, values: list[str]) -> str:
    masked = by_look(text)
    return by_look(mask_values(text, values, masked)) if values else masked


def _by_look(text: str) -> str:
    if _PLAIN_ID.fullmatch(text):
        return text
    if len(text) > _MAX_REMEMBERED:
        return _by_each_rule(text)
    return text if (masked := _as_remembered(text)) == text else masked


def _by_each_rule(text: str) -> str:
    text = mask_known_shapes(text)
    if "/" in text or "@" in text:
        text = mask_logins(text)
    if "</" in text:
        text = mask_elements(text)
    if "-" in text:
        text = mask_options(text)
    text = mask_named_values(text)
    if "/" in text or "%" in text:
        text = mask_paths_and_queries(text)
    return mask_credentials(text) if " " in text else text


# Hosts, routes and the like come again in span after span.
_as_remembered = lru_cache(maxsize=1024)(_by_each_rule)


def mask_prose(text: str) -> str:
    """For a sentence of ours that quotes the user's text. Its advice names options and fields."""
    return _by_value_and(_by_shape, text, known_in(text))


def _by_shape(text: str) -> str:
    text = mask_known_shapes(text)
    return mask_paths_and_queries(mask_logins(text)) if "/" in text else text


def mask_error(text: str) -> str:
    """A service's error may quote any part of a request, with no name beside it."""
    return _by_value_and(_by_look, text, known_for_an_error(text))


def stack_trace(error: BaseException) -> str:
    """The error as Python would print it, with its causes and the members of a group."""
    return mask_error("".join(traceback.format_exception(error)))


def mask_log_record(record: logging.LogRecord) -> bool:
    """A logging filter that lets every record pass, without its secrets."""
    try:
        record.msg, record.args = mask_error(record.getMessage()), ()
        if record.exc_info and (error := record.exc_info[1]) is not None:
            record.exc_text = stack_trace(error).rstrip()
    except Exception:  # an argument cannot be printed
        record.args = ()
    record.exc_info = None  # or a handler could format the error anew
    return True
