"""Jaeger as a source, on `/api/v3`. It does not page, and cuts a reply off without saying so."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from io import BytesIO
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from ...durations import Duration, microseconds
from ...errors import InputError
from ..framing import text
from ..read_state import MAX_RECORD_BYTES, TOO_LARGE, Prefilter, ReadState
from .files import InputFile

if TYPE_CHECKING:
    import httpx

_CLOCK_SKEW = 60_000_000  # how many microseconds an agent's clock may be ahead of ours
_DEEPEST_SEARCH = 10_000  # some back ends refuse more
_TRANSIENT = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class Jaeger:
    """An input for `analyze`: a service's recent traces.

    Attributes:
        url: The address of Jaeger's UI and HTTP API, such as http://127.0.0.1:16686.
        since: How far back to look.
        headers: Sent with each request, for authentication.
        timeout: Seconds to wait for each reply.
        retries: How often to repeat a request that failed for a passing reason.
        page_size: The traces to ask for at once. A reply this full has its window split.
    """

    url: str
    service: str
    _: KW_ONLY
    since: Duration = "1h"
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout: float = 30
    retries: int = 3
    page_size: int = 100

    def fetch(self, into: Path) -> InputFile:
        import httpx

        name = public_address(self.url)
        now = time.time_ns() // 1000
        window = _Window(
            first=max(0, now - microseconds(self.since, "since")), last=now + _CLOCK_SKEW
        )
        try:
            client = httpx.Client(
                base_url=self.url.rstrip("/").removesuffix("/api/v3"),
                headers=dict(self.headers),
                timeout=self.timeout,
            )
        except (ValueError, httpx.InvalidURL) as error:
            raise InputError(f"{name}: the address or a header is not valid: {error}") from None
        with client, into.open("wb") as file:
            search = _Search(self, client, file)
            try:
                search.run(window)
            except _Failed as error:
                if not search.found:
                    raise InputError(f"Jaeger at {name}: {error}") from None
                search.problems.append(f"the query broke off: {error}")
        return InputFile(
            name=f"Jaeger at {name}",
            location=str(into),
            size=into.stat().st_size,
            problems=tuple(search.problems),
            is_temporary=True,
        )


def public_address(url: str) -> str:
    """The address with no password in it, for messages and links."""
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise InputError("Jaeger's address must be like http://127.0.0.1:16686")
    path = parts.path.rstrip("/").removesuffix("/api/v3")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"


class _Failed(Exception):
    """A request gave no usable answer."""


class _TooLarge(_Failed):
    """A reply is over the size limit. One for a shorter window may not be."""


class _Window(NamedTuple):
    """A stretch of time in which traces start, in microseconds since the epoch."""

    first: int
    last: int

    @property
    def can_be_halved(self) -> bool:
        return self.last - self.first >= 2

    def split_at(self, middle: int) -> tuple[_Window, _Window]:
        """Both parts include `middle`, so that no trace falls between them."""
        return _Window(self.first, middle), _Window(middle, self.last)


class _Reply(NamedTuple):
    body: bytes
    # When each of its traces starts, by trace id.
    starts: dict[str, int]


class _Search:
    """Fetches all of a window's traces, by halving the window until no reply is full."""

    def __init__(self, query: Jaeger, client: httpx.Client, file: IO[bytes]) -> None:
        self._query = query
        self._client = client
        self._file = file
        self._page_size = max(2, query.page_size)
        # A reply with this many traces may have been cut off.
        self._full_at = self._page_size
        self.found = False
        self.problems: list[str] = []

    def run(self, whole: _Window) -> None:
        windows = [whole]
        while windows:
            window = windows.pop()
            try:
                reply = self._ask(window, self._page_size)
            except _TooLarge:
                if not window.can_be_halved:
                    raise
            else:
                if window == whole and 1 < len(reply.starts) < self._full_at:
                    self._detect_lower_limit(window, reply)
                if len(reply.starts) < self._full_at:
                    self._keep(reply)
                    continue
                if not window.can_be_halved:
                    self._ask_for_more(window, reply)
                    continue
            earlier, later = window.split_at((window.first + window.last) // 2)
            windows += [later, earlier]
        if not self.found:
            raise _Failed(self._why_nothing())

    def _detect_lower_limit(self, window: _Window, reply: _Reply) -> None:
        """A server or a proxy may allow fewer traces than were asked for.

        It has, if either half of the window gives a trace that the whole did not.
        """
        median = sorted(reply.starts.values())[len(reply.starts) // 2]
        for half in window.split_at(min(max(median, window.first + 1), window.last - 1)):
            if self._ask(half, self._page_size).starts.keys() - reply.starts.keys():
                self._full_at = len(reply.starts)

    def _ask_for_more(self, window: _Window, full: _Reply) -> None:
        """For a full reply whose window cannot be halved, all that is left is a higher limit."""
        try:
            reply = self._ask(window, _DEEPEST_SEARCH)
        except _Failed:
            reply = full
        self._keep(reply)
        if not len(full.starts) < len(reply.starts) < _DEEPEST_SEARCH:
            moment = _timestamp(window.first)
            self.problems.append(f"the reply for {moment} is full, and may be cut off")

    def _keep(self, reply: _Reply) -> None:
        if reply.starts:
            self.found = True
            self._file.write(reply.body.rstrip() + b"\n")

    def _ask(self, window: _Window, depth: int) -> _Reply:
        # Both names of the limit, in the snake_case that every version reads.
        parameters = {
            "query.service_name": self._query.service,
            "query.start_time_min": _timestamp(window.first),
            "query.start_time_max": _timestamp(window.last),
            "query.num_traces": str(depth),
            "query.search_depth": str(depth),
        }
        body = self._get("/api/v3/traces", parameters)
        state = ReadState(Prefilter(None))
        starts = {s.trace_id: s.start for spans in text.read(BytesIO(body), state) for s in spans}
        if state.problems and not starts:
            raise _Failed(f"its reply is not spans: {body[:120].decode(errors='replace')}")
        return _Reply(body, starts)

    def _get(self, path: str, parameters: dict[str, str]) -> bytes:
        """The body of the reply; nothing for a 404, which is how Jaeger says "no match"."""
        import httpx

        for attempt in range(max(0, self._query.retries) + 1):
            time.sleep(0.2 * (2**attempt - 1))
            try:
                with self._client.stream("GET", path, params=parameters) as reply:
                    body = _bounded(reply)
            except httpx.LocalProtocolError:  # its own text would show the header's value
                raise _Failed("a header is not valid") from None
            except httpx.RequestError as error:
                reason = f"{type(error).__name__}: {error}"
                continue
            if reply.status_code in (200, 404):
                return body if reply.status_code == 200 else b""
            reason = f"HTTP {reply.status_code}: {body[:200].decode(errors='replace').strip()}"
            if reply.status_code in (401, 403) or reply.is_redirect:
                reason += " (authenticate with --header 'Authorization: Bearer ...')"
            if reply.status_code not in _TRANSIENT:
                break
        raise _Failed(reason)

    def _why_nothing(self) -> str:
        import json

        service, body = self._query.service, self._get("/api/v3/services", {})
        try:
            known = [str(name) for name in json.loads(body).get("services") or ()]
        except (ValueError, AttributeError, TypeError):
            return f"no traces of {service!r}, and no /api/v3/services: is this Jaeger's UI port?"
        if service in known:
            return f"no traces of {service!r} in the last {self._query.since}"
        near = ", ".join(get_close_matches(service, known, 5, 0)) or "none"
        return f"it knows no service {service!r}; the nearest are: {near}"


def _bounded(reply: httpx.Response) -> bytes:
    body = bytearray()
    for chunk in reply.iter_bytes():
        body += chunk
        if len(body) > MAX_RECORD_BYTES:
            raise _TooLarge(TOO_LARGE)
    return bytes(body)


def _timestamp(time: int) -> str:
    moment = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=time)
    return f"{moment:%Y-%m-%dT%H:%M:%S.%f}Z"
