"""Which of an endpoint's calls a request is. One path, such as `/rpc`, may serve many.

No name says which field chooses the call. So two requests are one call if they have the same
fields, and the same words in them. Numbers, ids and sentences are what a call is about.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import Any

from ...contract.canonical import digest
from ..channel import Exchange
from ..paths import read_path
from . import graphql
from .request import Request

_WORD = re.compile(r"[A-Za-z](?:[A-Za-z_.:/-]|(?<=[vV])\d){0,127}")
_ELEMENT = re.compile(r"<([\w:.-]++)[^<>]*+>([^<]*+)")
# What chooses a call is near the top, and a large body must cost little.
_MAX_DEPTH, _MAX_ITEMS, _MAX_MARKUP = 3, 64, 4096


def call_hash(request: Request, exchange: Exchange, query: Any, body: Any) -> str:
    """`query` and `body` are without the key."""
    if isinstance(request.fields, list):  # a batch's own fields may leave out its methods
        body = request.fields
    elif body is None and (start := request.body.start[:_MAX_MARKUP].lstrip()).startswith(b"<"):
        body = [{name: text} for name, text in _ELEMENT.findall(start.decode(errors="replace"))]
    marks: set[str] = set()
    if query:
        _add_marks(marks, query, "?", 0)
    _add_marks(marks, body, "", 0)
    if exchange.protocol == graphql.PROTOCOL:
        for each in body if isinstance(body, list) else [body]:
            marks.update(filter(_is_a_word, graphql.words_in(str(each.get("query")))))
    return _hash_of(frozenset(marks)) if len(marks) <= _MAX_ITEMS else _hash_of.__wrapped__(marks)


@lru_cache(maxsize=256)
def _hash_of(marks: Iterable[str]) -> str:
    return digest(" ".join(sorted(marks)))[:16]


def _add_marks(marks: set[str], data: Any, place: str, depth: int) -> None:
    if isinstance(data, dict) and depth < _MAX_DEPTH:
        places = _places_of(place, *islice(data, _MAX_ITEMS))
        marks.update(places)
        values: Iterable[tuple[str, Any]] = zip(places, data.values(), strict=False)
        depth += 1
    elif isinstance(data, list):
        values = [(place, each) for each in data[:_MAX_ITEMS] if not isinstance(each, list)]
    else:
        values = [(place, data)] if isinstance(data, str) else ()
    for inner, value in values:
        if isinstance(value, str):
            if _is_a_word(value):
                marks.add(f"{inner}={value}")
        elif isinstance(value, (dict, list)):
            _add_marks(marks, value, inner, depth)


@lru_cache(maxsize=256)
def _places_of(place: str, *names: str) -> list[str]:
    return [f"{place}.{name}" if _is_a_word(name) else place for name in names]


def _is_a_word(text: str) -> bool:
    """Random letters are none."""
    if text.isalpha():
        return text.isascii() and (len(text) < 16 or (len(text) <= 128 and not read_path(text).ids))
    return _WORD.fullmatch(text) is not None
