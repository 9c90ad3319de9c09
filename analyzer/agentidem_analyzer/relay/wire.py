"""One connection, to the command or to a service, whatever is spoken on it."""

import selectors
import socket
import ssl
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

# The most that the relay takes of a request's or a reply's head, and of a request's body.
MAX_HEAD = 256 << 10
MAX_BODY = 64 << 20

_PIECE = 64 << 10
_POLL = 0.05
_HANDSHAKE_TIMEOUT = 30
# Linux's tcp_info, as far as tcpi_bytes_received.
_TCP_INFO = struct.Struct("128xQ")


class Hangup(Exception):
    """The command's connection is to be reset."""


class Wire:
    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._unread = b""
        self._has_ended = self.is_answering = False
        # What `received` gave when something was last written.
        self._answered = 0
        # Whether only time, or another client, can bring the answer that the other side awaits.
        self.is_excused: Callable[[], bool] = lambda: False
        # Its server keeps the time of the programs' clock, as far as they can tell.
        self.keeps_our_time = False
        # The other side's port, and ours. They tell which process has the other end.
        self.ports = (0, 0)
        if connected.family in (socket.AF_INET, socket.AF_INET6):
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.ports = connected.getpeername()[1], connected.getsockname()[1]

    def read(self, *, unless: Callable[[], bool] | None = None) -> bytes:
        """Empty at the end. While nothing comes, `unless` is asked whether to give up."""
        while not self._unread and not self._has_ended:
            if not self._take(_POLL if unless else None) and unless and unless():
                raise ConnectionAbortedError("nobody is waiting for the reply")
        piece, self._unread = self._unread, b""
        return piece

    def put_back(self, data: bytes) -> None:
        self._unread = data + self._unread

    def read_line(self) -> bytes:
        """With its line ending. A line that is longer than a head may be comes in parts."""
        while b"\n" not in self._unread and len(self._unread) < MAX_HEAD:
            if self._has_ended:
                raise ConnectionResetError("the connection was closed")
            self._take(None)
        line, ending, self._unread = self._unread.partition(b"\n")
        return line + ending

    def read_exactly(self, size: int) -> bytes:
        pieces = []
        while size > 0:
            if not (piece := self.read()):
                raise ConnectionResetError("the connection was closed")
            pieces.append(piece[:size])
            self._unread = piece[size:]
            size -= len(piece)
        return b"".join(pieces)

    def speaks_before(self, other: "Wire") -> bool:
        """Wait until either has something to read, or has ended. A tie goes to this one."""
        while True:
            for each in (self, other):
                if each._unread or each._has_ended or each._take(0):
                    return each is self
            with selectors.DefaultSelector() as selector:
                for each in (self, other):
                    selector.register(each._socket, selectors.EVENT_READ)
                selector.select()

    def peek(self, *, within: float | None = None) -> bytes:
        """The first bytes to come, left in the socket, where a TLS handshake can find them."""
        self._socket.settimeout(within)
        with suppress(TimeoutError):
            return self._unread or self._socket.recv(_PIECE, socket.MSG_PEEK)
        return b""

    def skip(self, size: int) -> None:
        """Take that much of what `peek` has shown, and no more. It needs no answer."""
        self._socket.recv(size)
        self._answered += size

    def write(self, data: bytes | None) -> None:
        if data:
            received = self.received()
            self._socket.settimeout(None)
            self._socket.sendall(data)
            self._answered = received

    def received(self) -> int:
        """How many bytes have come, by the kernel's count, which no slow thread can hold back."""
        if sys.platform == "linux":
            with suppress(OSError, struct.error):
                info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                return int(_TCP_INFO.unpack(info)[0])
        return 0

    def note_answered(self, received: int) -> None:
        """Nothing more is owed for that many bytes."""
        self._answered = received

    def note_greeting_owed(self) -> None:
        self._answered = -1

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Around an answer that may be written in parts."""
        self.is_answering = True
        try:
            yield
        finally:
            self.is_answering = False

    def awaits_an_answer(self) -> bool:
        """The other side spoke last, or is waiting to be greeted. Any thread may ask."""
        # In this order, since an answer's first part is written only once it has begun.
        is_owed = self.received() != self._answered or self.is_answering
        return is_owed and not self.is_excused()

    def write_while_reading(self, data: bytes) -> None:
        """For a side that may read nothing until it has sent all that it has."""
        rest = memoryview(data)
        while rest:
            self._socket.settimeout(_POLL)
            try:
                rest = rest[self._socket.send(rest) :]
            except TimeoutError:
                self.has_ended()

    def has_ended(self, *, within: float = 0) -> bool:
        """Whether the other side has closed it."""
        try:
            while not self._has_ended and len(self._unread) < MAX_BODY and self._take(within):
                pass
        except OSError:
            self._has_ended = True
        return self._has_ended

    def has_more(self) -> bool:
        """Wait for something to read. False at the end."""
        self.put_back(self.read())
        return bool(self._unread)

    def is_idle(self) -> bool:
        """Open, and with nothing to read."""
        return not self.has_ended() and not self._unread

    def _take(self, timeout: float | None) -> bool:
        self._socket.settimeout(timeout)
        try:
            piece = self._socket.recv(_PIECE)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return False
        except TimeoutError as error:
            if error.errno:  # the system's, which means that the connection is dead
                raise
            return False
        self._unread += piece
        self._has_ended = not piece
        return True

    def start_tls(self, context: ssl.SSLContext, *, to_host: str | None = None) -> None:
        """As the client of `to_host`, or else as the server."""
        self._socket = context.wrap_socket(
            self._socket,
            server_side=to_host is None,
            server_hostname=to_host,
            do_handshake_on_connect=False,
        )
        self._socket.settimeout(_HANDSHAKE_TIMEOUT)
        self._socket.do_handshake()

    def join(self, other: "Wire", note: Callable[[bytes], None] = lambda _: None) -> None:
        """Pass bytes both ways until both sides have finished. `note` is shown this side's."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ, (self, other))
            selector.register(other._socket, selectors.EVENT_READ, (other, self))
            while directions := [key.data for key in selector.get_map().values()]:
                for source, target in directions:
                    while source._unread or (not source._has_ended and source._take(0)):
                        piece = source.read()
                        if source is self:
                            note(piece)
                        target.write(piece)
                    if source._has_ended and isinstance(target._socket, ssl.SSLSocket):
                        return  # TLS cannot close one direction alone
                    if source._has_ended:
                        selector.unregister(source._socket)
                        target._socket.shutdown(socket.SHUT_WR)
                if selector.get_map():
                    selector.select(1)

    def stop_writing(self) -> None:
        """From any thread. The other side sees it closed, and what it still sends can be read."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_WR)

    def interrupt(self) -> None:
        """From any thread: end the wait of the one that is using it."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self, *, by_reset: bool = False) -> None:
        with suppress(OSError, ValueError):
            if by_reset:
                self._socket.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
            elif isinstance(self._socket, ssl.SSLSocket):
                self._socket.settimeout(0)
                self._socket.unwrap()  # says goodbye, and does not wait for an answer
        self._socket.close()
