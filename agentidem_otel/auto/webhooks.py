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
from .delivery import Delivery, is_recorded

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


class Webhook(Delivery):
    """It watches the app read the body, and never reads any itself.

    A middleware may have read it already, and one more read would then never end.
    """

    def __init__(self, sources: list[Source], headers: Mapping[str, str]) -> None:
        self._sources = [each for each in sources if each.header or _may_be_searched(headers)]
        self._headers = headers
        self._pieces: list[bytes] = []
        self._size = 0
        self.wants_body = any(each.path for each in self._sources)
        super().__init__(sources[-1].name if sources else "request", self._id_in(b""))

    def was_read(self, piece: bytes, *, is_last: bool) -> None:
        if not self.wants_body:
            return
        self._size += len(piece)
        self._pieces.append(piece)
        if self._size > MAX_BODY:
            self.wants_body, self._pieces = False, []
        elif is_last or str(self._size) == self._headers.get("content-length"):
            body, self.wants_body, self._pieces = b"".join(self._pieces), False, []
            if found := self._id_in(body):
                self.identify(found)

    def _id_in(self, body: bytes) -> str | None:
        for source in self._sources:
            found = self._headers[source.header] if source.header else _field(body, source.path)
            if 0 < len(found) <= _MAX_ID:
                return encodable(found)
        return None


def _may_be_searched(headers: Mapping[str, str]) -> bool:
    return "json" in headers.get("content-type", "").lower()


class Webhooks:
    def __init__(self, is_on: Callable[[], bool] = lambda: True) -> None:
        self._is_on = is_on
        self._own = _own_sources()
        self._excluded = _excluded_urls()
        # By a header that gives its sender away.
        self._by_sign = {
            sign: _source(f"{entry.name} webhook", place)
            for entry in senders.entries().values()
            for sign, place in entry.id_by_sign.items()
        }
        self._id_headers = {x.header for x in (*self._own, *self._by_sign.values())} - {""}

    def delivery(
        self, method: str, headers: Mapping[str, str], url: Callable[[], str]
    ) -> Webhook | None:
        """None for a request that is no delivery, though what it writes is still recorded.

        The headers' names are in lower case.
        """
        if method in _SAFE_METHODS and self._id_headers.isdisjoint(headers):
            return None
        if self._excluded and any(each.search(url()) for each in self._excluded):
            return None
        sources = [each for each in self._own if each.path or each.header in headers]
        sources += [source for sign, source in self._by_sign.items() if sign in headers]
        return Webhook(sources, headers) if self._is_on() and is_recorded() else None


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
    if not body:
        return ""
    try:
        found = _decoder(path).decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError):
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
