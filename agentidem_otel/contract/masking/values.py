"""Secrets that are known by their value, wherever they turn up.

Settings, from the environment or a command line, are the same all through a process's life and in
its peers. The credentials that requests have carried depend on what the process happened to do.
"""

import json
import os
import re
from base64 import b64encode
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from html import escape
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus

from ...attributes import MASKED
from .credentials import Sent, in_variable
from .named_values import end_of
from .randomness import is_opaque

SHORTEST = 8
_LONGEST = 4096
_UNRESERVED = re.compile(r"[\w.~-]*", re.ASCII)
_REST_OF_WORD = re.compile("[A-Za-z0-9]*")
_ESCAPE = re.compile("%[0-9A-F]{2}")
# Roughly what Python needs to keep a value, beside its characters.
_OVERHEAD = 300


class _Memory:
    """The latest values, in twice `size` bytes at most.

    It has no lock, which a fork or a signal handler could find taken.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self.additions = 0
        self.clear()

    def clear(self) -> None:
        # Each spelling, by its last characters. Keys of one kind share their first.
        self._newer: dict[str, set[str]] = {}
        self._older: dict[str, set[str]] = {}
        self._room = self._size
        self.additions += 1
        # Most ids are shorter than any key, and then need no search.
        self.shortest = _LONGEST + 1

    def add(self, value: str) -> None:
        is_known = value in self._newer.get(value[-SHORTEST:], ())
        if is_known or not SHORTEST <= len(value) <= _LONGEST or _is_common(value):
            return
        self.add_spellings(spellings_of(value))

    def spellings(self) -> list[str]:
        """For another process to add."""
        groups = (*tuple(self._older.values()), *tuple(self._newer.values()))
        return [each for group in groups for each in tuple(group)]

    def add_spellings(self, spellings: Iterable[str]) -> None:
        if self._room < 0:
            self._older, self._newer, self._room = self._newer, {}, self._size
        new = [x for x in spellings if x not in self._newer.get(x[-SHORTEST:], ())]
        for spelling in new:
            self._newer.setdefault(spelling[-SHORTEST:], set()).add(spelling)
            self._room -= len(spelling) + _OVERHEAD
            self.shortest = min(self.shortest, len(spelling))
        self.additions += bool(new)

    def found_in(self, text: str) -> list[str]:
        found: list[str] = []
        for known in filter(None, (self._newer, self._older)):
            if 2 * len(text) < len(known):
                pieces = (text[at : at + SHORTEST] for at in range(len(text) - SHORTEST + 1))
                endings = (each for each in pieces if each in known)
            else:
                endings = (each for each in tuple(known) if each in text)
            found += (each for ending in endings for each in tuple(known[ending]) if each in text)
        return found


def _is_common(value: str) -> bool:
    """To mask `postgres`, `test-key` or a number wherever it stands would shred a report."""
    is_plain = re.fullmatch(r"[A-Z]?[a-z_. -]*|[A-Z_]*|[\d.]*", value) is not None
    return MASKED in value or (is_plain and len(value) < 14 and not is_opaque(value))


def spellings_of(value: str) -> set[str]:
    """As it is, and in a URL, a form, JSON, XML and a `repr`."""
    if _UNRESERVED.fullmatch(value):
        return {value}
    data = value.encode(errors="replace")
    in_urls = {quote(data), quote(data, safe=""), quote_plus(data)}
    in_urls.add(quote(data, safe="!#$%&'()*+,/:;=?@[]"))
    in_json = json.dumps(value)[1:-1]
    return {
        *(value, repr(value)[1:-1], repr(data)[2:-1], escape(value), escape(value, quote=False)),
        *(in_json, in_json.replace("/", "\\/"), json.dumps(in_json)[1:-1]),
        json.dumps(value, ensure_ascii=False)[1:-1],
        *in_urls,
        *(_ESCAPE.sub(lambda found: found[0].lower(), each) for each in in_urls),
    }


_settings = _Memory(1 << 20)
carried = _Memory(1 << 18)
latest_requests: deque[Sent] = deque(maxlen=64)
_environment: Mapping[object, object] = {}
_only_settings = ContextVar("agentidem_only_settings", default=False)


class Carried(NamedTuple):
    """What requests had carried at some moment. Later requests push that out of the memory."""

    secrets: _Memory
    requests: tuple[Sent, ...]


_earlier: ContextVar[Carried | None] = ContextVar("agentidem_carried_earlier", default=None)


def carried_now() -> Carried:
    return Carried(copy(carried), tuple(latest_requests.copy()))


@contextmanager
def also_knowing(earlier: Carried) -> Iterator[None]:
    """For an error that is masked some time after it was raised."""
    token = _earlier.set(earlier)
    try:
        yield
    finally:
        _earlier.reset(token)


def known_for_an_error(text: str) -> list[str]:
    """`known_in`, and the random parts of recent requests."""
    known, requests = known_in(text), [*latest_requests.copy()]
    if earlier := _earlier.get():
        known += earlier.secrets.found_in(text)
        requests += earlier.requests
    suspects = {each for request in requests for each in request.suspects}
    return known + [each for each in suspects if each in text]


def forget() -> None:
    """Know no secret but those in the environment, as a new process does."""
    global _environment
    _environment = {}
    for memory in (_settings, carried, latest_requests):
        memory.clear()


def remember_carried(values: Iterable[str]) -> None:
    for value in values:
        carried.add(value)


def remember_settings(values: Iterable[str]) -> None:
    for value in values:
        if len(value) >= SHORTEST and not _is_common(value):
            _settings.add(value)
            for login in (value, f"{value}:"):
                _settings.add(b64encode(login.encode(errors="replace")).decode())


def remember_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        remember_settings(in_variable(name, value))


def _read_the_environment(now: Mapping[Any, Any]) -> None:
    global _environment
    changed = (item for item in now.items() if _environment.get(item[0]) != item[1])
    remember_variables({os.fsdecode(name): os.fsdecode(value) for name, value in changed})
    _environment = now


@contextmanager
def only_settings() -> Iterator[None]:
    """For text that is compared between processes, and so must be masked alike in each."""
    token = _only_settings.set(True)
    try:
        yield
    finally:
        _only_settings.reset(token)


def settings_version() -> int:
    """It changes when the settings do."""
    # A variable may be set at any time. Reading `os.environ` is slow, and comparing it is not.
    if (stored := getattr(os.environ, "_data", os.environ)) != _environment:
        _read_the_environment(dict(stored))
    return _settings.additions


def known_in(text: str) -> list[str]:
    """The known secrets in this text, as it spells them."""
    if len(text) < SHORTEST:
        return []
    settings_version()
    found = _settings.found_in(text) if len(text) >= _settings.shortest else []
    if len(text) >= carried.shortest and not _only_settings.get():
        found += carried.found_in(text)
    return found


def hidden_spans(text: str, masked: str) -> list[tuple[int, int]]:
    """Where in `text` each `[masked]` stands. Nowhere, if more than that was changed."""
    first, *kept = masked.split(MASKED)
    if not kept or not text.startswith(first) or not text.endswith(kept[-1]):
        return []
    spans, start = [], len(first)
    for piece in kept[:-1]:
        if (end := text.find(piece, start + 1)) < 0:
            return []
        spans.append((start, end))
        start = end + len(piece)
    return [*spans, (start, len(text) - len(kept[-1]))]


def hidden_parts(text: str, masked: str) -> list[str]:
    return [text[start:end] for start, end in hidden_spans(text, masked)]


def mask_values(text: str, values: Iterable[str], masked: str = "") -> str:
    """The text without these values, and without all that `masked`, a copy of it, hides.

    Each is found in the text as it was given. Hiding one first could leave a part of another.
    """
    spans = hidden_spans(text, masked)
    for value in values:
        start = -1
        while (start := text.find(value, start + 1)) >= 0:
            spans.append((start, start + len(value)))
    pieces, copied = [], 0
    for start, end in sorted(spans):
        if start >= copied:
            pieces += [text[copied:start], MASKED]
        if end > copied:  # the rest of its word may be the rest of a longer secret
            copied = end_of(_REST_OF_WORD, text, end)
    return "".join(pieces) + text[copied:]
