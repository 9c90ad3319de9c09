"""Work on large data that lets other threads run.

A thread keeps the GIL for the whole of a call into C, such as a parse or a search, and for 5 ms of
Python. Either would hold an event loop in another thread. So while any thread is `giving_way`,
these functions make several short calls in place of a long one, with the same result.
"""

import heapq
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from json import JSONDecodeError, JSONDecoder, JSONEncoder, decoder
from typing import Any

# No hook takes more than a millisecond or two over data of this many characters.
SMALL = 4096
# The characters that one call into C may look at.
_STEP = 4096
_KEYS_IN_A_STEP = 2048
_SWITCH_INTERVAL = 0.0002
# A value counts as so many characters, since it takes as long.
_VALUE = 8
_PLAIN = JSONDecoder()
_readable = JSONEncoder(ensure_ascii=False).encode

# One item for each thread that is giving way. A lock could be found taken after a fork.
_givers: list[None] = []
_usual_interval = sys.getswitchinterval()


@contextmanager
def giving_way() -> Iterator[None]:
    global _usual_interval
    _givers.append(None)
    if (interval := sys.getswitchinterval()) > 2 * _SWITCH_INTERVAL:
        _usual_interval = interval
        sys.setswitchinterval(_SWITCH_INTERVAL)
        time.sleep(0)  # a thread that is waiting already would wait out the old interval
    try:
        yield
    finally:
        del _givers[-1:]
        if not _givers:
            _restore_interval()


def _restore_interval() -> None:
    if abs(sys.getswitchinterval() - _SWITCH_INTERVAL) < 2e-6:  # unless the app has set its own
        sys.setswitchinterval(_usual_interval)


def is_large(data: object, room: int = SMALL) -> bool:
    """Whether its text would be longer than `room`, roughly. It looks no further than that."""
    left: list[Any] = [data]
    with suppress(Exception):  # whoever reads the data will meet the same fault, and report it
        for value in left:
            cls = type(value)  # `isinstance` would wake a lazy proxy
            if issubclass(cls, (str, bytes, bytearray)):
                room -= len(value)
            elif issubclass(cls, (dict, list, tuple, set, frozenset)):
                room -= _VALUE * len(value)
                if room >= 0:
                    left += value
                    left += value.values() if issubclass(cls, dict) else ()
            elif hasattr(cls, "model_dump") or hasattr(cls, "__dataclass_fields__"):
                slots = getattr(cls, "__slots__", ())
                left.append(getattr(value, "__dict__", None) or [getattr(value, x) for x in slots])
            if room < 0:
                return True
    return False


def loads(text: str, reader: JSONDecoder = _PLAIN) -> Any:
    """As `reader.decode`."""
    if not _givers or len(text) <= _STEP:
        return reader.decode(text)
    return _loads_in_steps(text, reader)


def _loads_in_steps(text: str, reader: JSONDecoder) -> Any:
    scan_whole, parts = vars(reader)["scan_once"], vars(decoder)

    def scan(text: str, at: int) -> Any:
        if not text.startswith(("{", "["), at):
            return scan_whole(text, at)
        try:
            value, length = scan_whole(text[at : at + _STEP], 0)
        except (JSONDecodeError, StopIteration):  # it goes on beyond this step
            if text[at] == "[":
                return parts["JSONArray"]((text, at + 1), scan)
            return parts["JSONObject"]((text, at + 1), True, scan, None, _as_dict)
        return value, at + length

    in_steps = JSONDecoder()
    vars(in_steps)["scan_once"] = scan
    try:
        return in_steps.decode(text)
    except RecursionError:  # the steps take more of the stack
        return reader.decode(text)


def _as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    while pairs:  # each step also frees its pairs
        fields.update(pairs[:_KEYS_IN_A_STEP])
        del pairs[:_KEYS_IN_A_STEP]
    return fields


def dumps(
    data: object,
    encode: Callable[[object], str] = _readable,
    *,
    spaced: bool = True,
    sort_keys: bool = False,
) -> str:
    """As `encode`, whose form the two keywords describe."""
    comma, colon = (", ", ": ") if spaced else (",", ":")

    def text_of(value: object) -> str:
        if type(value) is str and len(value) > 4 * _STEP:
            pieces = [encode(value[at : at + _STEP])[1:-1] for at in range(0, len(value), _STEP)]
            return "".join(['"', *pieces, '"'])
        if type(value) is list and is_large(value, 4 * _STEP):
            return f"[{comma.join([text_of(each) for each in value])}]"
        if type(value) is dict and is_large(value, 4 * _STEP):
            names = list(value)
            if all(type(name) is str for name in names):
                ordered = _sorted(names) if sort_keys else names
                return f"{{{comma.join([encode(x) + colon + text_of(value[x]) for x in ordered])}}}"
        return encode(value)

    try:
        return text_of(data) if _givers else encode(data)
    except RecursionError:
        return encode(data)


def _sorted(names: list[str]) -> Iterator[str]:
    starts = range(0, len(names), _KEYS_IN_A_STEP)
    return heapq.merge(*(sorted(names[at : at + _KEYS_IN_A_STEP]) for at in starts))


def is_wanted() -> bool:
    return bool(_givers)


def search(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str] | None:
    if not _givers or len(text) - at <= _STEP:
        return pattern.search(text, at)
    for start in range(at, len(text), _STEP):
        if before := _up_to(pattern).match(text, start):
            return pattern.match(text, before.end())
    return None


@cache
def _up_to(pattern: re.Pattern[str]) -> re.Pattern[str]:
    """It limits where a match may start. The match itself still sees all of the text."""
    end = "\n" if pattern.flags & re.VERBOSE else ""
    return re.compile(f"(?s:.){{0,{_STEP}}}?(?={pattern.pattern}{end})", pattern.flags)


def matches(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """As `pattern.finditer`, for a pattern that never matches nothing."""
    at = 0
    while found := search(pattern, text, at):
        yield found
        at = max(found.end(), found.start() + 1)


def sub(pattern: re.Pattern[str], replace: Callable[[re.Match[str]], str], text: str) -> str:
    if not _givers or len(text) <= _STEP:
        return pattern.sub(replace, text)
    pieces, copied = [], 0
    for found in matches(pattern, text):
        pieces += [text[copied : found.start()], replace(found)]
        copied = found.end()
    return "".join(pieces) + text[copied:]


def _leave_parent() -> None:
    _givers.clear()
    _restore_interval()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_parent)
