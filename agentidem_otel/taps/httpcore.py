"""httpcore and httpcore2, which httpx, httpx2, openai, anthropic and mcp send through.

The hook is on the connection pool. Redirects, authentication and every SDK's retries are above it.
"""

import errno
import os
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from types import AsyncGeneratorType
from typing import Any

from ..channels.cuts import BodyCut
from ..channels.http import HTTP, Http, Request, boundary_in
from ..channels.messages import MAX_BODY, Answer, Body, Break, Reply, headers_from
from ..recording.send import Send, start_send, start_send_async
from ..recording.unseen import never_raises
from ..recording.watch import Watch
from .patching import Method, as_a_client, patch, watching

_NEVER_SENT = ("ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol", "ProxyError")
_USUAL_BACKENDS = ("SyncBackend", "AutoBackend", "AnyIOBackend", "TrioBackend")
# The settings of a pool that decide how it reaches a service.
_ROUTE = ("ssl_context", "uds", "local_address", "http1", "http2")


def install(library: Any) -> None:
    patch(library.ConnectionPool, "handle_request", partial(_hook, library))
    if "handle_async_request" in vars(library.AsyncConnectionPool):  # not without anyio or trio
        patch(library.AsyncConnectionPool, "handle_async_request", partial(_async_hook, library))


def _hook(library: Any, original: Method) -> Method:
    def handle_request(pool: Any, request: Any) -> Any:
        seen = _see(library, pool, request)
        if seen is None or (send := start_send(*seen)) is None:
            return original(pool, request)
        _copy_upload(send, request)
        response = None
        try:
            if send.is_stood_in and send.request.body.is_streamed:
                for piece in request.stream:
                    send.request.body.add(piece)
                send.note_whole_body()
            for wait in send.waits():
                wait.run()
            answer = send.instead()
            if answer is None:
                response = original(pool, request)
        except BaseException as error:
            send.failed(error, was_sent=type(error).__name__ not in _NEVER_SENT)
            raise
        if response is not None:
            stream = _watch_reply(send, response)
            if stream is not None and send.must_read_ahead:
                stream.read_ahead()
                answer = send.after()
        response = response if answer is None else _give(library, send, answer)
        return _cut_short(library, send, response)

    return handle_request


def _async_hook(library: Any, original: Method) -> Method:
    async def handle_async_request(pool: Any, request: Any) -> Any:
        seen = _see(library, pool, request)
        if seen is None or (send := await start_send_async(*seen)) is None:
            return await as_a_client(original(pool, request))
        _copy_upload(send, request)
        response = None
        try:
            if send.is_stood_in and send.request.body.is_streamed:
                async for piece in request.stream:
                    send.request.body.add(piece)
                send.note_whole_body()
            for wait in send.waits():
                await wait.run_async()
            answer = send.instead()
            if answer is None:
                response = await as_a_client(original(pool, request))
                await send.sent()
        except BaseException as error:
            await send.failed_async(error, was_sent=type(error).__name__ not in _NEVER_SENT)
            if response is not None:
                await response.aclose()
            raise
        if response is not None:
            stream = _watch_reply(send, response)
            if stream is not None and send.must_read_ahead:
                await stream.read_ahead_async()
                answer = send.after()
        response = response if answer is None else _give(library, send, answer)
        return _cut_short(library, send, response)

    return handle_async_request


@never_raises
def _see(library: Any, pool: Any, request: Any) -> tuple[Watch, Http, Request] | None:
    if (watch := watching()) is None:
        return None
    headers, content = headers_from(request.headers), _content_of(request.stream)
    seen = Request(
        method=request.method.decode(),
        host=request.url.host.decode(),
        port=request.url.port,
        target=request.url.target.decode("latin-1"),
        headers=headers,
        body=Body(content, boundary=boundary_in(headers)),
        is_over_a_unix_socket=getattr(pool, "_uds", None) is not None,
    )
    if watch.run is not None and content is not None and len(content) <= MAX_BODY:
        seen.send_again = _resender(library, pool, request, content)
    return watch, HTTP, seen


def _copy_upload(send: Send, request: Any) -> None:
    if send.request.body.is_streamed and send.exchange.writes and not send.is_stood_in:
        request.stream = _Upload(request.stream, send)


def _content_of(stream: Any) -> bytes | None:
    """None for a stream, which only the client may read."""
    if type(stream).__name__ != "ByteStream":
        return None
    content = getattr(stream, "_stream", getattr(stream, "_content", None))
    return content if isinstance(content, bytes) else None


def _resender(library: Any, pool: Any, request: Any, content: bytes) -> Callable[[], Reply] | None:
    """None if only the app's own pool knows the way to the service."""
    has_proxy = getattr(pool, "_proxy_url", None) or getattr(pool, "_proxy", None)
    if has_proxy or type(pool._network_backend).__name__ not in _USUAL_BACKENDS:
        return None
    return partial(_send_again, library, pool, request, content)


def _send_again(library: Any, pool: Any, request: Any, content: bytes) -> Reply:
    # A pool of its own, since the client's may be closed by now, or belong to an event loop.
    with library.ConnectionPool(**{name: getattr(pool, f"_{name}") for name in _ROUTE}) as own:
        response = own.request(
            request.method,
            request.url,
            headers=request.headers,
            content=content,
            extensions={k: v for k, v in request.extensions.items() if k != "trace"},
        )
    return Reply(
        status=response.status, headers=headers_from(response.headers), body=response.content
    )


def _watch_reply(send: Send, response: Any) -> "_Download | None":
    send.replied(response.status, lambda: headers_from(response.headers))
    if not send.wants_body and not send.must_read_ahead:
        return None
    response.stream = stream = _Download(response.stream, send)
    return stream


def _give(library: Any, send: Send, answer: Answer) -> Any:
    if answer is Break.TIMEOUT:
        raise send.injected(library.ReadTimeout("timed out"))
    if answer is Break.CLOSED:
        message = "Server disconnected without sending a response."
        raise send.injected(library.RemoteProtocolError(message))
    if answer is Break.RESET:
        cause = ConnectionResetError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
        raise send.injected(library.ReadError(cause))
    return library.Response(
        answer.status,
        headers=[(k.encode("latin-1"), v.encode("latin-1")) for k, v in answer.headers.items()],
        content=answer.body,
        extensions={"http_version": b"HTTP/1.1"},
    )


def _cut_short(library: Any, send: Send, response: Any) -> Any:
    if isinstance(send.cut, BodyCut):
        response.stream = _CutStream(library, response.stream, send, send.cut)
        if send.cut.is_a_stream:
            response.headers = [x for x in response.headers if x[0].lower() != b"content-length"]
        headers = headers_from(response.headers)
        response.stream.is_framed = "content-length" in headers or "transfer-encoding" in headers
    return response


async def _close(pieces: AsyncIterator[bytes]) -> None:
    """Closing our generator must close the one under it, as if ours were not there."""
    if isinstance(pieces, AsyncGeneratorType):
        await pieces.aclose()


class _Upload:
    """A request's stream, copied as the client reads it."""

    def __init__(self, stream: Any, send: Send) -> None:
        self._stream = stream
        self._send = send

    def __iter__(self) -> Iterator[bytes]:
        for piece in self._stream:
            self._send.sending(piece)
            yield piece

    async def __aiter__(self) -> AsyncIterator[bytes]:
        pieces = aiter(self._stream)
        try:
            async for piece in pieces:
                await self._send.sending_async(piece)
                yield piece
        finally:
            await _close(pieces)


class _CutStream:
    """A response's stream, which ends part-way."""

    def __init__(self, library: Any, stream: Any, send: Send, cut: BodyCut) -> None:
        self._library, self._stream, self._send, self._cut = library, stream, send, cut
        # Whether anything but the connection's end says where the body ends.
        self.is_framed = True

    def __iter__(self) -> Iterator[bytes]:
        pieces = filter(None, self._stream)
        while (piece := self._cut.next_piece()) != b"":
            if piece is None:
                self._cut.feed(next(pieces, b""))
            else:
                yield piece
        self._end()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        pieces = aiter(self._stream)
        try:
            while (piece := self._cut.next_piece()) != b"":
                if piece is not None:
                    yield piece
                elif (read := await anext(pieces, None)) != b"":
                    self._cut.feed(read or b"")
        finally:
            await _close(pieces)
        self._end()

    def _end(self) -> None:
        if self._cut.ending is Break.RESET:
            _give(self._library, self._send, Break.RESET)
        if self.is_framed and not self._cut.ends_cleanly:
            message = "peer closed connection without sending complete message body"
            raise self._send.injected(self._library.RemoteProtocolError(message))

    def close(self) -> None:
        if hasattr(self._stream, "close"):
            self._stream.close()

    async def aclose(self) -> None:
        if hasattr(self._stream, "aclose"):
            await self._stream.aclose()


class _Download:
    """A response's stream, copied as the app reads it."""

    def __init__(self, stream: Any, send: Send) -> None:
        self._stream = stream
        self._send = send
        # Where a fault has had it read already: its pieces, and the error that ended them.
        self._ahead: list[bytes] | None = None
        self._error: Exception | None = None

    def __iter__(self) -> Iterator[bytes]:
        try:
            for piece in self._stream if self._ahead is None else self._replayed():
                self._send.received(piece)
                yield piece
        except Exception as error:
            self._send.end(error)
            raise
        self._send.end(is_whole=True)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._ahead is not None:
            for piece in self:
                yield piece
            return
        pieces = aiter(self._stream)
        try:
            async for piece in pieces:
                self._send.received(piece)
                yield piece
        except Exception as error:
            self._send.end(error)
            raise
        finally:
            await _close(pieces)
        self._send.end(is_whole=True)
        if self._send.reading:
            await self._send.reading.wait()

    def _replayed(self) -> Iterator[bytes]:
        yield from self._ahead or ()
        if self._error is not None:
            raise self._error

    def read_ahead(self) -> None:
        self._ahead = []
        try:
            for piece in self._stream:
                self._keep(piece, self._ahead)
        except Exception as error:
            self._error = error
        except BaseException as error:
            self._send.end(error)
            raise
        finally:
            self._close_stream()

    async def read_ahead_async(self) -> None:
        self._ahead = []
        try:
            async for piece in self._stream:
                self._keep(piece, self._ahead)
        except Exception as error:
            self._error = error
        except BaseException as error:
            self._send.end(error)
            raise
        finally:
            await self._close_stream_async()

    def _keep(self, piece: bytes, pieces: list[bytes]) -> None:
        self._send.received(piece)
        pieces.append(piece)

    def close(self) -> None:
        self._send.end()
        self._close_stream()

    async def aclose(self) -> None:
        self._send.end()
        await self._close_stream_async()

    def _close_stream(self) -> None:
        if hasattr(self._stream, "close"):
            self._stream.close()

    async def _close_stream_async(self) -> None:
        if hasattr(self._stream, "aclose"):
            await self._stream.aclose()

    def __del__(self) -> None:
        self._send.end()
