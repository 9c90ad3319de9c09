"""Each request to a WSGI app as a delivery."""

from collections.abc import Iterable, Iterator
from typing import Any
from wsgiref.util import request_uri

from ..taps.patching import Method
from .delivery import Delivery, is_within_a_delivery
from .webhooks import Webhook, Webhooks

Environ = dict[str, Any]


def around(webhooks: Webhooks, original: Method) -> Method:
    def call(app: Any, environ: Environ, start_response: Method) -> Any:
        delivery = webhooks.delivery(
            environ.get("REQUEST_METHOD", "GET"),
            _headers(environ),
            lambda: request_uri(environ, include_query=False),
        )
        if delivery is None or is_within_a_delivery():
            return original(app, environ, start_response)
        if delivery.wants_body:
            environ["wsgi.input"] = _Input(delivery, environ["wsgi.input"])

        def start_reply(status: str, *args: Any, **kwargs: Any) -> Any:
            delivery.status = status[:3]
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


class _Input:
    """The request's body, which shows the delivery whatever the app reads of it."""

    def __init__(self, delivery: Webhook, stream: Any) -> None:
        self._delivery = delivery
        self._stream = stream

    def read(self, size: int | None = None) -> bytes:
        piece: bytes = self._stream.read() if size is None else self._stream.read(size)
        is_all = size is None or size < 0
        self._delivery.was_read(piece, is_last=is_all or (not piece and size != 0))
        return piece

    def readline(self, size: int | None = None) -> bytes:
        line: bytes = self._stream.readline() if size is None else self._stream.readline(size)
        self._delivery.was_read(line, is_last=not line and size != 0)
        return line

    def readinto(self, buffer: Any) -> int:
        piece = self.read(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Reply:
    """The app goes on working while its reply is iterated, and when that is closed."""

    def __init__(self, delivery: Delivery, pieces: Iterable[bytes]) -> None:
        self._delivery = delivery
        self._pieces = pieces

    def __iter__(self) -> Iterator[bytes]:
        with self._delivery.running():
            pieces = iter(self._pieces)
        while True:
            with self._delivery.running(), self._delivery.as_parent():
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pieces, name)

    def close(self) -> None:
        with self._delivery.running():
            if hasattr(self._pieces, "close"):
                self._pieces.close()
            self._delivery.end()
