"""Jaeger as a source, on `/api/v3`. It does not page, and cuts a reply off without saying so."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from io import BytesIO
from pathlib import Path
from typing import IO, TYPE_CHECKING
from urllib.parse import urlsplit

from ...durations import Duration, microseconds
from ...errors import InputError
from ..framing import text
from ..read_state import MAX_RECORD_BYTES, TOO_LARGE, Prefilter, ReadState
from .files import InputFile

if TYPE_CHECKING:
    import httpx

_CLOCK_SKEW = 60_000_000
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
        window = (max(0, now - microseconds(self.since, "since")), now + _CLOCK_SKEW)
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
                search.lacks.append(f"the query broke off: {error}")
        return InputFile(
            f"Jaeger at {name}",
            str(into),
            into.stat().st_size,
            tuple(search.lacks),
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
    pass


class _TooLarge(_Failed):
    pass


class _Search:
    def __init__(self, query: Jaeger, client: httpx.Client, file: IO[bytes]) -> None:
        self._query = query
        self._client = client
        self._file = file
        self._full = self._depth = max(2, query.page_size)
        self.found = False
        self.lacks: list[str] = []

    def run(self, whole: tuple[int, int]) -> None:
        windows = [whole]
        while windows:
            first, last = window = windows.pop()
            try:
                body, starts = self._ask(window, self._depth)
            except _TooLarge:
                if last - first < 2:
                    raise
            else:
                if window == whole and 1 < len(starts) < self._full:
                    self._notice_a_lower_cap(window, starts)
                if len(starts) < self._full:
                    self._keep(body)
                    continue
                if last - first < 2:
                    self._take_an_instant(window, body, len(starts))
                    continue
            middle = (first + last) // 2
            windows += [(middle, last), (first, middle)]  # overlapping, so that none falls between
        if not self.found:
            raise _Failed(self._why_nothing())

    def _notice_a_lower_cap(self, window: tuple[int, int], starts: dict[str, int]) -> None:
        """A server or a proxy may allow fewer than was asked for. Then the halves hold more."""
        middle = min(max(sorted(starts.values())[len(starts) // 2], window[0] + 1), window[1] - 1)
        for half in ((window[0], middle), (middle, window[1])):
            if self._ask(half, self._depth)[1].keys() - starts.keys():
                self._full = len(starts)

    def _take_an_instant(self, window: tuple[int, int], body: bytes, count: int) -> None:
        """A window that cannot be split. All that is left is to ask for more."""
        try:
            deeper, starts = self._ask(window, _DEEPEST_SEARCH)
        except _Failed:
            deeper, starts = body, {}
        self._keep(deeper)
        if not count < len(starts) < _DEEPEST_SEARCH:
            self.lacks.append(f"the reply for {_timestamp(window[0])} is full, and may be cut off")

    def _keep(self, body: bytes) -> None:
        if body:
            self.found = True
            self._file.write(body.rstrip() + b"\n")

    def _ask(self, window: tuple[int, int], depth: int) -> tuple[bytes, dict[str, int]]:
        """A reply, and when each of its traces starts."""
        # Both names of the limit, in the snake_case that every version reads.
        parameters = {
            "query.service_name": self._query.service,
            "query.start_time_min": _timestamp(window[0]),
            "query.start_time_max": _timestamp(window[1]),
            "query.num_traces": str(depth),
            "query.search_depth": str(depth),
        }
        body = self._get("/api/v3/traces", parameters)
        reading = ReadState(Prefilter(None))
        starts = {s.trace_id: s.start for spans in text.read(BytesIO(body), reading) for s in spans}
        if reading.flaws and not starts:
            raise _Failed(f"its reply is not spans: {body[:120].decode(errors='replace')}")
        return body if starts else b"", starts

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
