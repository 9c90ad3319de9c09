"""Copying the body of an http.client response.

The copy is made at the response's file, `fp`, since urllib3 reads chunks straight from there.
"""

import errno
import io
import os
from collections.abc import Callable
from contextlib import suppress
from http.client import IncompleteRead
from typing import Any

from ..channels.cuts import BodyCut
from ..channels.messages import Answer, Break, headers_from
from ..recording.send import Send
from ..recording.unseen import never_raises
from .http_framing import Framing

# Under test a body up to this size is read at once, since many callers never read it.
SMALL_BODY = 1 << 16


def watch_reply(send: Send, response: Any) -> Answer | None:
    """What the client is to get in the response's place, if anything."""
    send.replied(response.status, lambda: headers_from(response.headers.raw_items()))
    if not send.wants_body and not send.must_read_ahead:
        return None
    download = _download_of(send, response)
    if download is None:
        send.end()
    elif download.is_over:
        return download.end_ahead()
    elif send.must_read_ahead or (send.watch.run and 0 < (response.length or 0) <= SMALL_BODY):
        response.fp = download.read_ahead()
        return download.end_ahead()
    else:
        response.fp = download
    return None


@never_raises
def _download_of(send: Send, response: Any) -> "_Download":
    framing = Framing(length=response.length, is_chunked=response.chunked)
    return _Download(response.fp, send, framing, owns_socket=response.will_close)


def cut_short(send: Send, connection: Any, response: Any) -> Any:
    """The response, which will end part-way if a fault says so."""
    if not isinstance(send.cut, BodyCut) or response.fp is None:
        return response
    framing = Framing(length=response.length, is_chunked=response.chunked)
    response.fp = _CutFile(response.fp, send, send.cut, framing, response.chunked).makefile()
    if send.cut.is_a_stream:
        del response.headers["content-length"]
        response.length = None
    # The rest of the reply must not be taken for the next one. The response's file stays open.
    if connection.sock is not None:
        connection.sock.close()
    connection.sock, response.will_close = None, True
    return response


class Playback(io.RawIOBase):
    """Gives `data`, and then raises `error`. It stands in for a socket, or for a socket's file."""

    def __init__(self, data: bytes, error: Exception | None = None, file: Any = None) -> None:
        self._data = io.BytesIO(data)
        self._error = error
        self._file = file

    @property
    def _sock(self) -> Any:
        """Apps reach the socket as `response.fp.raw._sock`."""
        return self._file.raw._sock

    def makefile(self, *_: Any) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._data.readinto(buffer)
        if not size and self._error is not None:
            raise self._error
        return size

    def fileno(self) -> int:
        return super().fileno() if self._file is None else int(self._file.fileno())

    def close(self) -> None:
        super().close()
        if self._file is not None:
            self._file.close()


class _CutFile(Playback):
    def __init__(
        self, file: Any, send: Send, cut: BodyCut, framing: Framing, is_chunked: bool
    ) -> None:
        super().__init__(b"", file=file)
        self._send, self._cut, self._framing = send, cut, framing
        self._is_chunked = is_chunked
        self._is_over = False

    def readinto(self, buffer: Any) -> int:
        if (size := super().readinto(buffer)) or self._is_over:
            return size
        while (piece := self._cut.next_piece()) is None:
            self._feed()
        self._is_over = not piece
        if self._cut.ending is Break.RESET:
            reset = ConnectionResetError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
            raise self._send.injected(reset)
        if self._is_chunked and (piece or self._cut.ends_cleanly):
            piece = b"%x\r\n%s\r\n" % (len(piece), piece)
        self._data = io.BytesIO(piece)
        return super().readinto(buffer)

    def _feed(self) -> None:
        piece = b"" if self._framing.is_complete else self._file.read1(SMALL_BODY)
        if (content := self._framing.content_in(piece)) or not piece:
            self._cut.feed(content)


class _Download:
    """A response's file, copied as the app reads it."""

    def __init__(self, file: Any, send: Send, framing: Framing, *, owns_socket: bool) -> None:
        self._file = file
        self._send = send
        self._framing = framing
        self._owns_socket = owns_socket
        self._error: BaseException | None = None
        self.is_over = framing.is_complete

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_file"), name)

    def read(self, size: int | None = -1, /) -> Any:
        piece = self._call(self._file.read, size)
        if piece is not None:
            self._pass_on(piece, is_last=size is None or size < 0 or len(piece) < size)
        return piece

    def read1(self, size: int = -1, /) -> Any:
        piece = self._call(self._file.read1, size)
        self._pass_on(piece, is_last=not piece and size != 0)
        return piece

    def readline(self, size: int | None = -1, /) -> Any:
        piece = self._call(self._file.readline, size)
        self._pass_on(piece, is_last=not piece and size != 0)
        return piece

    def readinto(self, buffer: Any, /) -> Any:
        size = self._call(self._file.readinto, buffer)
        if size is not None and not self.is_over:
            with memoryview(buffer) as view:
                self._pass_on(bytes(view.cast("B")[:size]), is_last=size < view.nbytes)
        return size

    def peek(self, size: int = 0, /) -> Any:
        return self._call(self._file.peek, size)

    def close(self) -> None:
        if not self.is_over:
            with suppress(Exception):
                self._take_what_has_come()
            self.is_over = True
            self._send.end(is_whole=self._framing.is_complete)
        self._file.close()

    def read_ahead(self) -> io.BufferedReader:
        """Read it all, and give a file that behaves as this one would have."""
        pieces, failure = [], None
        try:
            while not self.is_over:
                pieces.append(piece := self._file.read1(SMALL_BODY))
                self._note(piece, is_last=not piece)
        except Exception as error:
            self._error = failure = error
        return Playback(b"".join(pieces), failure, self._file).makefile()

    def end_ahead(self) -> Answer | None:
        answer = self._send.after() if self._send.must_read_ahead else None
        self._end()
        return answer

    def _call(self, method: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return method(argument)
        except BaseException as error:
            self.is_over = True
            self._send.end(error)
            raise

    def _pass_on(self, piece: bytes, *, is_last: bool) -> None:
        if not self.is_over:
            self._note(piece, is_last=is_last)
            if self.is_over:
                self._end()

    def _note(self, piece: bytes, *, is_last: bool) -> None:
        try:
            self._copy(self._framing.content_in(piece))
        except ValueError as error:
            self._error = error
        if is_last and not self._framing.may_end_here:
            self._error = IncompleteRead(b"")
        self.is_over = is_last or self._framing.is_complete or self._error is not None

    @never_raises
    def _copy(self, content: bytes) -> None:
        self._send.received(content)

    def _end(self) -> None:
        self._send.end(self._error, is_whole=self._error is None)

    def _take_what_has_come(self) -> None:
        """Without waiting, and leaving alone a socket that the next request will use."""
        if self._owns_socket:
            self._file.raw._sock.settimeout(0)
        else:
            self._file.raw.readinto = lambda _: None
        while (
            self._send.wants_body and not self.is_over and (piece := self._file.read1(SMALL_BODY))
        ):
            self._note(piece, is_last=False)
