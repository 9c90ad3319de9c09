"""A request and its reply, as plain data that no client's classes appear in."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from hashlib import sha256
from typing import Any

from ..contract.in_steps import SMALL

# A larger body is not parsed. It is compared byte for byte, by its digest.
MAX_BODY = 1 << 20

# By lower-case name.
Headers = dict[str, str]


def headers_from(pairs: Iterable[tuple[str | bytes, str | bytes]]) -> Headers:
    return {
        _lower_case(name): value if isinstance(value, str) else value.decode("latin-1")
        for name, value in pairs
    }


@lru_cache(maxsize=1024)
def _lower_case(name: str | bytes) -> str:
    return (name if isinstance(name, str) else name.decode("latin-1")).lower()


class Body:
    """A copy of a body, whole or made as its pieces go by, in bounded memory.

    `boundary` is that of a multipart body. It is random, so it is left out of the digest.
    """

    def __init__(self, data: bytes | None = None, *, boundary: bytes = b"") -> None:
        self._pieces = [data] if data else []
        self.size = len(data or b"")
        self._boundary = boundary
        self._hash: Any = None
        # The end of the last piece, which may be the start of a boundary.
        self._unhashed = b""
        self.is_streamed = data is None

    def add(self, piece: bytes) -> None:
        self.size += len(piece)
        if self._hash is not None:
            self._update(piece)
            return
        self._pieces.append(bytes(piece))
        if self.size > MAX_BODY:
            self._start_hashing()

    def __len__(self) -> int:
        return self.size

    @property
    def start(self) -> bytes:
        """As much of it as is kept."""
        if len(pieces := self._pieces) != 1:
            self._pieces = pieces = [b"".join(pieces)]
        return pieces[0]

    @property
    def data(self) -> bytes | None:
        """None if it is over the limit."""
        return self.start if self.size <= MAX_BODY else None

    def digest(self) -> str:
        if self._hash is None:
            data = self.start.replace(self._boundary, b"") if self._boundary else self.start
            return sha256(data).hexdigest()
        whole = self._hash.copy()
        whole.update(self._unhashed)
        return str(whole.hexdigest())

    def _start_hashing(self) -> None:
        self._hash = sha256()
        self._update(self.start)
        self._pieces = [self.start[:MAX_BODY]]

    def _update(self, piece: bytes) -> None:
        if not self._boundary:
            self._hash.update(piece)
            return
        for at in range(0, len(piece), MAX_BODY):  # since `split` keeps the GIL
            *done, rest = (self._unhashed + piece[at : at + MAX_BODY]).split(self._boundary)
            cut = max(0, len(rest) - len(self._boundary) + 1)
            self._hash.update(b"".join([*done, rest[:cut]]))
            self._unhashed = rest[cut:]


@dataclass(slots=True, kw_only=True)
class Reply:
    """What a service answers. `body` is still encoded."""

    status: int
    headers: Headers = field(default_factory=dict)
    body: bytes = b""


class Break(Enum):
    """The ways in which a connection gives no reply."""

    RESET = "reset"
    # The service reads the request, and closes the connection as if nothing were amiss.
    CLOSED = "closed"
    TIMEOUT = "timeout"


# What a client is given in place of the service's own reply.
Answer = Reply | Break


@dataclass(slots=True, kw_only=True)
class Ask:
    """What a client sends. Each channel adds what its protocol has."""

    host: str
    port: int | None
    body: Body
    # Its host is then only a label.
    is_over_a_unix_socket: bool = False
    # Sends it on a new connection, unseen by the hooks, from any thread. Only tests use it.
    send_again: Callable[[], Reply] | None = None

    @property
    def is_large(self) -> bool:
        """Describing it may take milliseconds."""
        return self.body.size > SMALL


def decoded(data: bytes, headers: Headers, limit: int = MAX_BODY) -> bytes | None:
    """The body without its Content-Encoding; None if that fails, or exceeds the limit."""
    if "content-encoding" in headers:
        try:
            data = _decompress(data, headers["content-encoding"].strip().lower(), limit + 1)
        except Exception:  # each library has errors of its own, and brotli may be absent
            return None
    return data if len(data) <= limit else None


def _decompress(data: bytes, encoding: str, most: int) -> bytes:
    if encoding == "identity":
        return data
    if encoding == "zstd":
        import zstandard

        return zstandard.ZstdDecompressor().stream_reader(data).read(most)
    if encoding == "br":
        import brotli

        return bytes(brotli.Decompressor().process(data, output_buffer_limit=most))
    try:
        return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, most)
    except zlib.error:  # some servers send deflate with no header
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, most)
