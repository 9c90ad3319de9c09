"""aiohttp, which aiobotocore, aiohttp-retry and litellm send through.

The hook is the last client middleware of each request. Redirects, the session's own retry on a
stale connection and the app's middlewares are above it.
"""

import asyncio
import errno
import inspect
import os
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http_writer import StreamWriter

from ..channels.cuts import BodyCut
from ..channels.http import HTTP, Http, Request, boundary_in
from ..channels.messages import MAX_BODY, Answer, Body, Break, Headers, Reply, headers_from
from ..recording.background import Pending
from ..recording.send import Send, start_send, start_send_async
from ..recording.unseen import never_raises
from ..recording.watch import Watch
from .aiohttp_middleware import add_middleware
from .http_download import SMALL_BODY
from .patching import Method, as_a_client, patch, watching

_ReadTimeout = getattr(aiohttp, "SocketTimeoutError", aiohttp.ServerTimeoutError)  # since 3.10


def install(library: Any) -> None:
    if hasattr(library, "ClientMiddlewareType"):
        patch(library.ClientSession, "_request", _hook)
    else:
        add_middleware(library, _middleware)


def _hook(original: Method) -> Method:
    async def _request(session: Any, *args: Any, **kwargs: Any) -> Any:
        theirs, decompresses = kwargs.get("middlewares"), kwargs.get("auto_decompress")
        if theirs is None:
            theirs = getattr(session, "_middlewares", None) or ()
        if decompresses is None:
            decompresses = getattr(session, "_auto_decompress", True)
        kwargs["middlewares"] = (*theirs, partial(_middleware, decompresses))
        return await original(session, *args, **kwargs)

    return _request


async def _middleware(decompresses: bool, request: Any, handler: Method) -> Any:
    seen = _see(request)
    if "upgrade" in request.headers:  # what follows is no reply, so it is only guarded
        if seen is not None:
            start_send(seen[0]._replace(tracer=None), *seen[1:])
        return await handler(request)
    if seen is None or (send := await start_send_async(*seen)) is None:
        return await as_a_client(handler(request))
    if send.request.body.is_streamed and send.exchange.writes:
        _copy_upload(send, request)
    # A request gets its response as it goes out. A middleware may have sent it before.
    earlier, response = request.response, None
    try:
        if send.is_stood_in and send.request.body.is_streamed:
            if request.body is not None:
                await request.body.write(_Copier(send.request.body))
            send.note_whole_body()
        for wait in send.waits():
            await wait.run_async()
        answer = send.instead()
        if answer is None:
            response = await as_a_client(handler(request))
            await send.sent()
    except BaseException as error:
        if response is not None:
            response.close()
        await send.failed_async(error, was_sent=request.response is not earlier)
        raise
    finally:
        vars(request).pop("write_bytes", None)
    if response is not None:
        send.replied(response.status, partial(_headers_of, response, decompresses))
        if not _reads_at_once(send, response):
            _watch_body(send, response)
            if send.reading:
                await _wait_for(send.reading, response)
        else:
            await _read_ahead(send, response)
            answer = send.after() if send.must_read_ahead else None
            if answer is None:
                send.end(response.content.exception(), is_whole=True)
            else:
                response.close()
    response = response if answer is None else await _give(send, request, answer, decompresses)
    return _cut_short(send, response)


async def _wait_for(reading: Pending, response: Any) -> None:
    try:
        await reading.wait()
    except BaseException:
        response.close()
        raise


def _cut_short(send: Send, response: Any) -> Any:
    if isinstance(send.cut, BodyCut):
        response.content = _CutStream(response, send, send.cut)
    return response


@never_raises
def _see(request: Any) -> tuple[Watch, Http, Request] | None:
    if (watch := watching()) is None:
        return None
    headers = {name.lower(): value for name, value in request.headers.items()}
    if request.compress:  # the body is seen before aiohttp compresses it
        headers.pop("content-encoding", None)
    url, content = request.url, _content_of(request.body)
    seen = Request(
        method=request.method,
        host=url.raw_host,
        port=url.explicit_port,
        target=url.raw_path_qs,
        headers=headers,
        body=Body(content, boundary=boundary_in(headers)),
        is_over_a_unix_socket=isinstance(request._session.connector, aiohttp.UnixConnector),
    )
    if watch.run is not None and content is not None and len(content) <= MAX_BODY:
        seen.send_again = _resender(request, content)
    return watch, HTTP, seen


@never_raises
def _copy_upload(send: Send, request: Any) -> None:
    request.write_bytes = partial(_write_and_copy, request.write_bytes, send)


def _content_of(body: Any) -> bytes | None:
    """None for a stream, which only the client may read."""
    if isinstance(body, aiohttp.BytesPayload):  # text, JSON and forms too
        body = body._value
    return bytes(body) if isinstance(body, bytes | bytearray | memoryview) else None


class _Copier:
    """What a payload is written to, in place of a connection."""

    def __init__(self, copy: Body) -> None:
        self._copy = copy

    async def write(self, piece: bytes) -> None:
        self._copy.add(piece)


def _write_and_copy(write_bytes: Method, send: Send, writer: Any, *args: Any, **kwargs: Any) -> Any:
    write = writer.write

    async def write_piece(piece: bytes, *args: Any, **kwargs: Any) -> Any:
        await send.sending_async(piece)
        return await write(piece, *args, **kwargs)

    writer.write = write_piece  # each send has a writer of its own
    return write_bytes(writer, *args, **kwargs)


def _resolves_as_usual(connector: Any) -> bool:
    is_its_own: bool = getattr(connector, "_resolver_owner", True)  # since 3.12
    return is_its_own and type(connector._resolver) is aiohttp.DefaultResolver


def _resender(request: Any, content: bytes) -> Callable[[], Reply] | None:
    """None if only the app's own connector knows the way to the service."""
    connector = request._session.connector
    connect: Callable[[], aiohttp.BaseConnector]
    if request.proxy is not None:
        return None
    if type(connector) is aiohttp.UnixConnector:
        connect = partial(aiohttp.UnixConnector, connector.path)
    elif type(connector) is aiohttp.TCPConnector and _resolves_as_usual(connector):
        connect = partial(aiohttp.TCPConnector, ssl=connector._ssl)
    else:
        return None
    headers = request.headers.copy()
    headers.popall("transfer-encoding", None)  # aiohttp insists on setting these two itself
    if request.compress:
        headers.popall("content-encoding", None)

    async def send() -> Reply:
        # A session of its own, since the app's belongs to another event loop and may be closed.
        async with (
            aiohttp.ClientSession(connector=connect(), auto_decompress=False) as session,
            session.request(
                request.method,
                request.url,
                headers=headers,
                skip_auto_headers=request.skip_auto_headers,
                data=content or None,
                compress=request.compress or False,
                chunked=None if request.compress else request.chunked or None,
                ssl=request.ssl,
                server_hostname=request.server_hostname,
                allow_redirects=False,
            ) as response,
        ):
            body = await response.read()
        return Reply(status=response.status, headers=headers_from(response.raw_headers), body=body)

    return lambda: asyncio.run(send())


@never_raises
def _watch_body(send: Send, response: Any) -> None:
    if not send.wants_body:
        return
    content = response.content
    for piece in getattr(content, "_buffer", ()):  # what came with the head
        send.received(piece)
    if content.is_eof():
        send.end(is_whole=True)
    elif content.exception() is not None or type(content) is not aiohttp.StreamReader:
        send.end(content.exception())
    else:
        content.__class__ = _Download
        _downloads[id(content)] = send


def _reads_at_once(send: Send, response: Any) -> bool:
    """Under test a small body is read too, or a verdict would depend on how soon it arrives."""
    if send.watch.run is None:
        return send.must_read_ahead
    length = response.headers.get("content-length", "")
    is_small = send.cut is None and length.isdigit() and int(length) <= SMALL_BODY
    return send.must_read_ahead or (is_small and send.wants_body)


def _headers_of(response: Any, decompresses: bool) -> Headers:
    headers = {name.lower(): value for name, value in response.headers.items()}
    if decompresses:
        headers.pop("content-encoding", None)
    return headers


# By the id of a `_Download`, which has no room for an attribute and takes no weak reference.
_downloads: dict[int, Send] = {}


class _Download(aiohttp.StreamReader):
    """What a response's stream becomes while its body arrives. The parser already holds it."""

    __slots__ = ()

    def feed_data(self, data: bytes, *args: Any, **kwargs: Any) -> Any:
        _downloads[id(self)].received(data)
        return super().feed_data(data, *args, **kwargs)

    def feed_eof(self) -> None:
        _downloads[id(self)].end(is_whole=True)
        if _downloads[id(self)].reading is None:
            self._let_go()
        aiohttp.StreamReader.feed_eof(self)

    async def readany(self) -> bytes:
        """An app that reads to the end finds the span ended, though another thread ends it."""
        piece = await aiohttp.StreamReader.readany(self)
        if not piece and (send := _downloads.get(id(self))) and send.reading:
            await send.reading.wait()
        return piece

    def set_exception(self, exc: BaseException, *args: Any, **kwargs: Any) -> None:
        # With the plain class, aiohttp marks a response that the app has closed.
        self._let_go().end(None if type(exc) is aiohttp.ClientConnectionError else exc)
        self.set_exception(exc, *args, **kwargs)

    def __del__(self) -> None:
        _downloads.pop(id(self)).end()

    def _let_go(self) -> Send:
        self.__class__ = aiohttp.StreamReader  # type: ignore[assignment]
        return _downloads.pop(id(self))


class _CutStream(aiohttp.StreamReader):
    """A response's stream, which ends part-way. It takes a piece only when the app wants one."""

    def __init__(self, response: Any, send: Send, cut: BodyCut) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(ResponseHandler(loop), 1 << 62, loop=loop)
        self._response, self._source, self._send, self._cut = response, response.content, send, cut

    async def _wait(self, func_name: str) -> None:
        while (piece := self._cut.next_piece()) is None:
            self._cut.feed(await self._source.readany())
        if piece:
            self.feed_data(piece)
            return
        if connection := self._response.connection:
            connection.close()
        headers = self._response.headers
        is_framed = "content-length" in headers or "transfer-encoding" in headers
        if self._cut.ends_cleanly or not (is_framed or self._cut.ending is Break.RESET):
            self.feed_eof()
            return
        error = self._send.injected(aiohttp.ClientPayloadError("Response payload is not completed"))
        self.set_exception(error)
        raise error


async def _read_ahead(send: Send, response: Any) -> None:
    """Read the body to its end, and leave the response as if nobody had."""
    loop = asyncio.get_running_loop()
    unread = aiohttp.StreamReader(ResponseHandler(loop), 1 << 62, loop=loop)
    try:
        async for piece in response.content.iter_any():
            send.received(piece)
            unread.feed_data(piece)
        unread.feed_eof()
    except Exception as error:
        unread.set_exception(error)
    except BaseException as error:
        response.close()
        send.end(error)
        raise
    response.content = unread


async def _give(send: Send, request: Any, answer: Answer, decompresses: bool) -> Any:
    if answer is Break.TIMEOUT:
        raise send.injected(_ReadTimeout("Timeout on reading data from socket"))
    if answer is Break.CLOSED:
        raise send.injected(aiohttp.ServerDisconnectedError())
    if answer is Break.RESET:
        raise send.injected(aiohttp.ClientOSError(errno.ECONNRESET, os.strerror(errno.ECONNRESET)))
    connection = _NoConnection(answer, request.method, decompresses)
    arguments = {
        "writer": None,
        "continue100": None,
        "timer": request._timer,
        "request_info": request.request_info,
        "traces": request._traces,
        "loop": request.loop,
        "session": request._session,
    }
    if "stream_writer" in inspect.signature(aiohttp.ClientResponse).parameters:  # since 3.14
        arguments["stream_writer"] = StreamWriter(connection.protocol, request.loop)
    response = request.response_class(request.method, request.original_url, **arguments)
    await response.start(connection)
    return response


class _NoConnection:
    """Gives a reply through aiohttp's own parser, and leaves the connector's pool alone."""

    def __init__(self, reply: Reply, method: str, decompresses: bool) -> None:
        self.protocol = ResponseHandler(asyncio.get_running_loop())
        self.protocol.set_response_params(
            skip_payload=method == "HEAD", auto_decompress=decompresses, read_bufsize=1 << 30
        )
        headers = reply.headers | {"content-length": str(len(reply.body))}
        lines = [f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        head = "\r\n".join([*lines, "", ""]).encode("utf-8", "surrogateescape")
        self.protocol.data_received(head + (b"" if method == "HEAD" else reply.body))

    def release(self) -> None:
        """There is nothing to give back."""

    close = release
