"""Which requests to a server are deliveries, and where each has its id."""

import os
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import msgspec

from ..catalogue import senders
from ..contract.canonical import encodable
from ..contract.logs import log
from ..recording.unseen import note_unseen
from .delivery import Delivery

# A larger body is not searched for an id. One of this size takes about a millisecond.
MAX_BODY = 1 << 20
_MAX_ID = 256
_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
_PLACE = re.compile(r"header\.[\w-]+|body(\.[^\s.]+)+")


class Source(NamedTuple):
    """What its deliveries' spans are called, and where their id is."""

    name: str
    header: str = ""
    path: tuple[str, ...] = ()


class Arrival(NamedTuple):
    """A request of which only the head has been read. Its headers' names are in lower case."""

    sources: list[Source]
    headers: Mapping[str, str]

    @property
    def needs_body(self) -> bool:
        length = self.headers.get("content-length", "")
        is_too_large = length.isdecimal() and (len(length) > 9 or int(length) > MAX_BODY)
        is_json = "json" in self.headers.get("content-type", "").lower()
        return is_json and not is_too_large and any(each.path for each in self.sources)

    def delivery(self, body: bytes = b"") -> Delivery:
        for source in self.sources:
            found = self.headers[source.header] if source.header else _field(body, source.path)
            if 0 < len(found) <= _MAX_ID:
                return Delivery(source.name, encodable(found))
        return Delivery("request", None)


class Webhooks:
    def __init__(self) -> None:
        self._own = _own_sources()
        self._excluded = _excluded_urls()
        # By a header that gives its sender away.
        self._by_sign = {
            sign: _source(f"{entry.name} webhook", place)
            for entry in senders.entries().values()
            for sign, place in entry.id_by_sign.items()
        }
        self._id_headers = {x.header for x in (*self._own, *self._by_sign.values())} - {""}

    def arrival(
        self, method: str, headers: Mapping[str, str], url: Callable[[], str]
    ) -> Arrival | None:
        """None for a request that is no delivery. What it writes is recorded all the same."""
        if method in _SAFE_METHODS and self._id_headers.isdisjoint(headers):
            return None
        if self._excluded and any(each.search(url()) for each in self._excluded):
            return None
        sources = [each for each in self._own if each.path or each.header in headers]
        sources += [source for sign, source in self._by_sign.items() if sign in headers]
        return Arrival(sources, headers)


def _source(name: str, place: str) -> Source:
    part, _, path = place.partition(".")
    if part == "header":
        return Source(name, header=path.lower())
    return Source(name, path=tuple(path.split(".")))


def _own_sources() -> list[Source]:
    sources = []
    for place in listed(os.environ.get("AGENTIDEM_DELIVERY_ID", "")):
        if _PLACE.fullmatch(place):
            sources.append(_source("webhook", place))
        else:
            why = f"{place!r} is not header.NAME or body.PATH"
            note_unseen("AGENTIDEM_DELIVERY_ID", why, "ignoring a part of %s")
    return sources


def _excluded_urls() -> list[re.Pattern[str]]:
    general = os.environ.get("OTEL_PYTHON_EXCLUDED_URLS", "")
    patterns = []
    for text in listed(os.environ.get("OTEL_PYTHON_AGENTIDEM_EXCLUDED_URLS", general)):
        try:
            patterns.append(re.compile(text))
        except re.error as error:
            log.warning("ignoring the excluded URL %r: %s", text, error)
    return patterns


def listed(setting: str) -> list[str]:
    return [each.strip() for each in setting.split(",") if each.strip()]


def _field(body: bytes, path: tuple[str, ...]) -> str:
    """The text or the whole number at this path of a JSON body. Empty if there is none."""
    try:
        found = _decoder(path).decode(body)
    except (ValueError, RecursionError):
        return ""
    for _ in path:
        found = found.value
    return str(found)


@cache
def _decoder(path: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    """It skips the other fields, where building them would hold up the event loop."""
    shape: Any = str | int
    for name in reversed(path):
        shape = msgspec.defstruct("Part", [("value", shape)], rename={"value": name})
    return msgspec.json.Decoder(shape)
