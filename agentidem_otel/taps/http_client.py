"""http.client, which urllib, urllib3, requests, botocore and stripe send through.

The hook is on the base class and reads a request from the bytes that are given to `send`, since
each subclass builds them in its own way.
"""

import copy
import errno
import io
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPResponse, RemoteDisconnected, ResponseNotReady
from typing import Any
from urllib.parse import urlsplit

from ..channels.http import HTTP, Request, boundary_in
from ..channels.messages import MAX_BODY, Answer, Body, Break, Headers, Reply, headers_from
from ..contract.errors import SimulatedCrash
from ..recording.send import Send, start_send
from ..recording.unseen import never_raises
from ..recording.watch import Watch
from .http_download import Playback, cut_short, watch_reply
from .http_framing import END_OF_HEAD, Framing, read_head, reply_as_bytes
from .patching import Method, patch, watching

# The connection's attribute for its request, from `putrequest` until `getresponse`.
_EXCHANGE = "_agentidem_exchange"
_HAS_CONNECTED = "_agentidem_has_connected"
# Until the head is read. With no length it has no state, so all exchanges share it.
_UNKNOWN_FRAMING = Framing(length=None, is_chunked=False)
# For a client that has sent `Expect`, and waits.
_GO_ON = b"HTTP/1.1 100 Continue\r\n\r\n"


def install(library: Any) -> None:
    patch(library.HTTPConnection, "connect", _hook_connect)
    patch(library.HTTPConnection, "putrequest", _hook_putrequest)
    patch(library.HTTPConnection, "send", _hook_send)
    patch(library.HTTPConnection, "getresponse", _hook_getresponse)
    patch(library.HTTPConnection, "close", _hook_close)


def _hook_connect(original: Method) -> Method:
    def connect(connection: Any) -> Any:
        vars(connection)[_HAS_CONNECTED] = True
        return original(connection)

    return connect


def is_sending(connection: Any) -> bool:
    """Whether a request of it is on its way through this hook."""
    return _EXCHANGE in vars(connection)


def _hook_putrequest(original: Method) -> Method:
    def putrequest(connection: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(connection, *args, **kwargs)
        _begin(connection)
        return result

    return putrequest


@never_raises
def _begin(connection: Any) -> None:
    vars(connection).pop(_EXCHANGE, None)
    if connection._method != "CONNECT" and (watch := watching()) is not None:
        vars(connection)[_EXCHANGE] = _Exchange(watch)


def _hook_send(original: Method) -> Method:
    def send(connection: Any, data: Any) -> None:
        exchange = vars(connection).get(_EXCHANGE)
        if exchange is None or exchange.lets_pass(data):
            original(connection, data)
        elif type(data) is bytes:
            exchange.take(connection, data, original)
        else:
            for piece in _pieces_of(data, connection.blocksize):
                if _is_bytes_like(piece):
                    exchange.take(connection, piece, original)
                else:
                    original(connection, piece)  # for its error

    return send


def _pieces_of(data: Any, size: int) -> Iterator[Any]:
    """As `send` would write them, one at a time."""
    if hasattr(data, "read"):
        while piece := data.read(size):
            yield piece.encode("iso-8859-1") if isinstance(data, io.TextIOBase) else piece
    elif _is_bytes_like(data) or not isinstance(data, Iterable):
        yield data
    else:
        yield from data


def _is_bytes_like(data: Any) -> bool:
    try:
        memoryview(data).release()
    except TypeError:
        return False
    return True


def _hook_getresponse(original: Method) -> Method:
    def getresponse(connection: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:  # urllib3 1.26 first tries Python 2's call, and expects its TypeError
            return original(connection, *args, **kwargs)
        # Taken off first, since the original closes the connection for a reply that says to.
        exchange = vars(connection).pop(_EXCHANGE, None)
        if exchange is None:
            return original(connection)
        return exchange.respond(connection, partial(original, connection))

    return getresponse


def _hook_close(original: Method) -> Method:
    def close(connection: Any) -> Any:
        exchange = vars(connection).get(_EXCHANGE)
        if exchange is not None and not exchange.is_connecting:
            del vars(connection)[_EXCHANGE]
            exchange.give_up()
        return original(connection)

    return close


class _Exchange:
    """One request on its way out.

    In production each piece goes at once. Under test the pieces are held until the request is
    whole: a fault is chosen by the body, and may have to keep all of it from the service.
    """

    def __init__(self, watch: Watch) -> None:
        self.is_connecting = False
        self._watch = watch
        self._is_a_test = watch.is_a_test
        self._request: Request | None = None
        self._framing = _UNKNOWN_FRAMING
        # Once the framing is lost, any piece may be the last.
        self._may_be_whole = False
        self._held: list[bytes] = []
        self._write: Method | None = None
        self._has_started = False
        self._send: Send | None = None
        self._answer: Answer | None = None
        # It is stood in, and the rest of its body is still to come.
        self._is_being_read = False
        self._opened_the_socket = False
        # Whether the service may have all of it.
        self._was_sent = False
        self._error: BaseException | None = None

    def lets_pass(self, data: Any) -> bool:
        """A tunnel is opened through `send` too."""
        if self._request is None and isinstance(data, bytes) and data.startswith(b"CONNECT "):
            return True
        return self.is_connecting or (self._has_started and self._send is None)

    def take(self, connection: Any, piece: Any, write: Method) -> None:
        if self._answer is not None:
            return
        self._write = write
        is_understood = self._note(connection, bytes(piece))
        self._may_be_whole |= not is_understood or self._framing.is_complete
        if self._is_being_read:
            return
        if self._has_started:
            self._put(connection, piece)
            return
        request = self._request
        if connection.sock is None and not (
            request and self._watch.may_hold_back(request.host, request.port)
        ):
            self._connect(connection)
        if self._is_a_test:
            self._held.append(bytes(piece))
            if self._may_be_whole or self._cannot_be_held():
                self._release(connection)
            return
        if self._may_be_whole:
            self._start()
        self._put(connection, piece)

    @never_raises
    def _note(self, connection: Any, piece: bytes) -> bool:
        if self._request is None:
            head, _, piece = piece.partition(END_OF_HEAD)
            self._request = _request_of(connection, *read_head(head))
            self._framing = Framing.of_request(self._request.headers)
        if piece:
            self._request.body.add(self._framing.content_in(piece))
        return True

    def _cannot_be_held(self) -> bool:
        request = self._request
        return request is None or len(request.body) > MAX_BODY or "expect" in request.headers

    def _connect(self, connection: Any) -> None:
        """When `send` would have, so that the client reports a failure as it always does."""
        if connection.sock is not None or not connection.auto_open:
            return
        self.is_connecting = True
        try:
            connection.connect()
        except BaseException as error:
            self._error = error
            self.give_up()
            raise
        finally:
            self.is_connecting = False
        self._opened_the_socket = True

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            if self._request is not None:
                self._request.body.is_streamed = not self._framing.is_complete
                self._send = start_send(self._watch, HTTP, self._request)

    def _release(self, connection: Any) -> None:
        held, self._held = self._held, []
        if self._request and self._framing.is_complete and len(self._request.body) <= MAX_BODY:
            self._request.send_again = self._resender(connection, b"".join(held))
        self._start()
        if (
            self._send is not None
            and self._send.is_stood_in
            and self._send.request.body.is_streamed
        ):
            self._is_being_read = True
            _cut_off(connection, _GO_ON)
            return
        if self._send is not None:
            self._answer = self._face_faults(connection, self._send)
        if self._answer is not None:
            _cut_off(connection)
            return
        for number, piece in enumerate(held, 1):
            self._put(connection, piece, more_follows=number < len(held))

    def _face_faults(self, connection: Any, send: Send) -> Answer | None:
        try:
            if self._is_being_read:
                send.note_whole_body()
            for wait in send.waits():
                # A service that takes one connection at a time would be stuck on this idle one.
                if self._opened_the_socket and connection.sock is not None:
                    connection.sock.close()
                    connection.sock = None
                wait.run()
            if not send.is_stood_in:
                self._connect(connection)
            return send.instead()
        except BaseException as error:
            self._error = error
            self.give_up()
            raise

    def _put(self, connection: Any, piece: Any, *, more_follows: bool = False) -> None:
        assert self._write is not None
        was_sent = self._was_sent
        self._was_sent |= self._may_be_whole and not more_follows
        try:
            self._write(connection, piece)
        except BaseException as error:
            self._error = error
            if isinstance(error, OSError):
                self._was_sent = was_sent
            # A service may answer early and hang up, and urllib3 then goes on to read the reply.
            if not isinstance(error, ConnectionError):
                self.give_up()
            raise

    @never_raises
    def _resender(self, connection: Any, wire: bytes) -> Callable[[], Reply] | None:
        if not _can_reconnect(connection):
            return None
        # Copied here, since urllib3 forgets its tunnel when it closes.
        twin = copy.copy(connection)
        vars(twin).pop(_EXCHANGE, None)
        twin.sock = twin._HTTPConnection__response = None
        return partial(_send_again, twin, wire)

    def respond(self, connection: Any, getresponse: Callable[[], Any]) -> Any:
        if self._held:  # the body is shorter than was announced
            with _sending(connection, self):
                self._release(connection)
        if self._is_being_read and self._send is not None:
            self._answer = self._face_faults(connection, self._send)
        if self._request is None:
            vars(connection)[_EXCHANGE] = self
            return getresponse()
        self._start()
        send, self._send = self._send, None
        if send is None:
            return getresponse()
        if self._answer is not None:
            return cut_short(send, connection, _give(connection, send, self._answer))
        try:
            response = getresponse()
        except ResponseNotReady:  # it may be asked for again, once the last reply has been read
            self._send, vars(connection)[_EXCHANGE] = send, self
            raise
        except BaseException as error:
            send.failed(error, was_sent=self._was_sent)
            raise
        try:
            answer = watch_reply(send, response)
        except BaseException as error:
            send.end(error)
            response.close()
            connection.close()
            raise
        if answer is None:
            return cut_short(send, connection, response)
        response.close()
        return _give(connection, send, answer)

    def give_up(self) -> None:
        """No reply will be read."""
        self._held = []
        with suppress(SimulatedCrash):  # nothing was sent, so there is nothing to stop
            self._start()
        send, self._send = self._send, None
        if send is not None and self._answer is None:
            error = self._error or ConnectionAbortedError("closed before the reply was read")
            send.failed(error, was_sent=self._was_sent)
        self._error = None

    def __del__(self) -> None:
        if self._send is not None:
            self.give_up()


@contextmanager
def _sending(connection: Any, exchange: _Exchange) -> Iterator[None]:
    vars(connection)[_EXCHANGE] = exchange
    try:
        yield
    finally:
        vars(connection).pop(_EXCHANGE, None)


def _request_of(connection: Any, method: str, target: str, headers: Headers) -> Request:
    host, port = connection.host, connection.port
    if connection._tunnel_host:
        host, port = connection._tunnel_host, connection._tunnel_port
    elif target[:1] != "/" and target.lower().startswith(
        ("http://", "https://")
    ):  # as a proxy is asked
        url = urlsplit(target)
        host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    return Request(
        method=method,
        host=host.strip("[]"),
        port=port,
        target=target,
        headers=headers,
        body=Body(boundary=boundary_in(headers)),
    )


def _can_reconnect(connection: Any) -> bool:
    """Not if the app has put in a socket of its own, since `connect` would then go elsewhere."""
    has_own_connect = type(connection).connect.__module__ != "http.client"
    return has_own_connect or _HAS_CONNECTED in vars(connection)


def _send_again(model: Any, wire: bytes) -> Reply:
    connection = copy.copy(model)
    try:
        connection.connect()
        connection.sock.sendall(wire)
        with HTTPResponse(connection.sock, method=connection._method) as response:
            response.begin()
            headers = headers_from(response.headers.items())
            return Reply(status=response.status, headers=headers, body=response.read())
    finally:
        connection.close()


def _cut_off(connection: Any, last_words: bytes = b"") -> None:
    """Leave the client a socket that leads nowhere, and that it need not wait on."""
    if connection.sock is not None:
        connection.sock.close()
    connection.sock, other_end = socket.socketpair()
    other_end.sendall(last_words)
    other_end.close()


def _give(connection: Any, send: Send, answer: Answer) -> Any:
    connection.close()
    if answer is Break.TIMEOUT:
        raise send.injected(TimeoutError("timed out"))
    if answer is Break.RESET:
        raise send.injected(ConnectionResetError(errno.ECONNRESET, os.strerror(errno.ECONNRESET)))
    wire = reply_as_bytes(answer) if isinstance(answer, Reply) else b""
    response = connection.response_class(Playback(wire), method=connection._method)
    try:
        response.begin()
    except RemoteDisconnected as error:
        raise send.injected(error) from None
    return response
