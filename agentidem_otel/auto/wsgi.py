"""Each request to a WSGI app as a delivery. A hook further in opens its invocation."""

import io
from collections.abc import Iterable, Iterator
from typing import Any
from wsgiref.util import request_uri

from ..taps.patching import Method
from .delivery import Delivery, is_recorded, is_within_a_delivery
from .webhooks import MAX_BODY, Webhooks

Environ = dict[str, Any]


def around(webhooks: Webhooks, original: Method) -> Method:
    def call(app: Any, environ: Environ, start_response: Method) -> Any:
        arrival = webhooks.arrival(
            environ.get("REQUEST_METHOD", "GET"),
            _headers(environ),
            lambda: request_uri(environ, include_query=False),
        )
        if arrival is None or is_within_a_delivery() or not is_recorded():
            return original(app, environ, start_response)
        delivery = arrival.delivery(_read_ahead(environ) if arrival.needs_body else b"")

        def start_reply(status: str, *args: Any, **kwargs: Any) -> Any:
            delivery.has_failed = status.startswith("5")
            return start_response(status, *args, **kwargs)

        with delivery.running():
            return _Reply(delivery, original(app, environ, start_reply))

    return call


def _headers(environ: Environ) -> dict[str, str]:
    return {
        name.removeprefix("HTTP_").replace("_", "-").lower(): value
        for name, value in environ.items()
        if name.startswith(("HTTP_", "CONTENT_"))
    }


def _read_ahead(environ: Environ) -> bytes:
    """The body, unless it is too large. The app can still read all of it."""
    length = environ.get("CONTENT_LENGTH", "")
    if not length.isdecimal() and not environ.get("wsgi.input_terminated"):
        return b""  # reading might never end
    wanted = int(length) if length.isdecimal() else MAX_BODY + 1
    stream, body, error = environ["wsgi.input"], bytearray(), None
    try:
        while len(body) < wanted and (piece := stream.read(wanted - len(body))):
            body += piece
    except Exception as failure:
        error = failure
    is_whole = len(body) <= MAX_BODY
    environ["wsgi.input"] = io.BufferedReader(_Input(body, None if is_whole else stream, error))
    return bytes(body) if is_whole else b""


class _Input(io.RawIOBase):
    """What was read ahead; then the error that stopped us, or the rest of the stream."""

    def __init__(self, start: bytearray, rest: Any, error: Exception | None) -> None:
        self._start, self._rest, self._error = io.BytesIO(start), rest, error

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._start.readinto(buffer):
            return size
        if self._error is not None:
            raise self._error
        piece = b"" if self._rest is None else self._rest.read(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)


class _Reply:
    """The app goes on working while its reply is iterated, and when that is closed."""

    def __init__(self, delivery: Delivery, pieces: Iterable[bytes]) -> None:
        self._delivery = delivery
        self._pieces = pieces

    def __iter__(self) -> Iterator[bytes]:
        with self._delivery.running():
            pieces = iter(self._pieces)
        while True:
            with self._delivery.running():
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece

    def close(self) -> None:
        with self._delivery.running():
            if hasattr(self._pieces, "close"):
                self._pieces.close()
            self._delivery.end()
