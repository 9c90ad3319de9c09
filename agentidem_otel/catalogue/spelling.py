"""When two spellings of an argument mean the same."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

from ..contract.canonical import decimal_text

_NUMBER = re.compile(r"(?<![\d.,])\d(?:[\d.,']*\d)?")
_SEPARATOR = re.compile(r"\d[.,']")
# Whole digits, then decimals: 1,234.50 or 1,00,000; then 1.234,50; then 12,50.
_NOTATIONS = (
    re.compile(r"(\d+|[1-9]\d{0,2}(?:[,']\d{2,3})*[,']\d{3})(?:\.(\d+))?"),
    re.compile(r"([1-9]\d{0,2}(?:\.\d{3})+)(?:,(\d+))"),
    re.compile(r"(\d+),(\d{1,2})"),
)


def exact(value: Any) -> Any:
    """Plain data in which 2500 and "2500" are alike."""
    if isinstance(value, dict):
        return {name: exact(item) for name, item in value.items()}
    if isinstance(value, list):
        return [exact(item) for item in value]
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value) if isinstance(value, int) else decimal_text(Decimal(repr(value)))
    return value


def loose(value: Any, currencies: list[str]) -> Any:
    """The result of `exact`, without case, spacing, thousands separators and final decimal zeros.

    Currency signs are taken out too, and appended to `currencies`: one entry for each text.
    """
    if isinstance(value, dict):
        return {name: loose(value[name], currencies) for name in sorted(value)}
    if isinstance(value, list):
        return [loose(item, currencies) for item in value]
    if not isinstance(value, str):
        return value
    text = "".join(unicodedata.normalize("NFKC", value).casefold().split())
    signs = "" if text.isascii() and "$" not in text else "".join(filter(_is_currency, text))
    currencies.append(signs)
    if signs:
        text = "".join(character for character in text if character not in signs)
    return _NUMBER.sub(_plain_number, text) if _SEPARATOR.search(text) else text


def _is_currency(character: str) -> bool:
    return unicodedata.category(character) == "Sc"


def _plain_number(found: re.Match[str]) -> str:
    for notation in _NOTATIONS:
        if number := notation.fullmatch(found[0]):
            decimals = (number[2] or "").rstrip("0")
            return re.sub(r"\D", "", number[1]) + (f".{decimals}" if decimals else "")
    return found[0]


def merge_currencies(one: str, other: str) -> str | None:
    """Combine two calls' currency signs, each the `currencies` of `loose` joined by "|".

    A missing sign agrees with any. None if two signs differ, since $5 is never €5.
    """
    if not one or not other or one == other:
        return one or other
    pairs = list(zip(one.split("|"), other.split("|"), strict=False))
    return None if any(a and b and a != b for a, b in pairs) else "|".join(a or b for a, b in pairs)
