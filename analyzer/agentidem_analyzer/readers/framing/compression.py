"""Undoing gzip, zstd and UTF-16, as streams, with damage reported and bombs refused."""

import codecs
import io
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from ..read_state import MAX_RECORD_BYTES, MIB, BadRecord

GZIP, ZSTD = b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd"
MAX_EXPANSION = 500
_ALWAYS_ALLOWED = 32 * MIB
# Small, because zstd gives all the output of its input at once.
_INPUT_BYTES = 4096

Complain = Callable[[str], None]


def allowance(compressed_size: int) -> int:
    return max(_ALWAYS_ALLOWED, MAX_EXPANSION * compressed_size)


def decoded(
    stream: IO[bytes], head: bytes, limit: int, complain: Complain
) -> io.BufferedReader | None:
    """The stream with one layer taken off, or None if `head` shows no such layer."""
    if head.startswith(GZIP):
        chunks = _members(stream, GZIP, complain)
    elif head.startswith(ZSTD) or head[1:4] == b"\x2a\x4d\x18":  # or a frame to skip
        chunks = _members(stream, ZSTD, complain)
    elif encoding := _wide_encoding(head):
        chunks = _transcoded(stream, encoding, complain)
    else:
        return None
    return io.BufferedReader(Chunks(_limited(chunks, limit, complain)), MIB)


def unpack_message(data: bytes) -> bytes:
    def refuse(cause: str) -> None:
        raise BadRecord(cause)

    limit = min(MAX_RECORD_BYTES, allowance(len(data)))
    return b"".join(_limited(_members(io.BytesIO(data), ZSTD, refuse), limit, refuse))


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[0:16:2], head[1:16:2]
    if odd and all(even) and not any(odd):
        return "utf-16-le"
    return "utf-16-be" if odd and all(odd) and not any(even) else None


def _transcoded(stream: IO[bytes], encoding: str, complain: Complain) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    try:
        while data := stream.read(MIB):
            yield decoder.decode(data).encode("utf-8", "surrogatepass")
        decoder.decode(b"", final=True)
    except UnicodeError as error:
        complain(f"its {encoding.upper()} text is damaged ({getattr(error, 'reason', error)})")


def _members(stream: IO[bytes], magic: bytes, complain: Complain) -> Iterator[bytes]:
    """The content of each gzip member or zstd frame. After damage, it looks for the next."""
    name, begin, failure = _codec(magic)
    member, data, offset, lost = None, b"", 0, False
    while data := data or stream.read(_INPUT_BYTES):
        if member is None and (lost or not data[0]):  # gzip allows zeros after a member
            at = data.find(magic) if lost else len(data) - len(data.lstrip(b"\0"))
            skipped = len(data) if at < 0 else at
            data, offset = data[skipped:], offset + skipped
            if not data:
                continue
        member = member or begin()
        try:
            content = member.decompress(data)
        except failure as error:
            if not lost:
                complain(f"its {name} data is corrupt near byte {offset} ({error})")
            member, data, offset, lost = None, data[1:], offset + 1, True
            continue
        rest = member.unused_data if member.eof else b""
        offset += len(data) - len(rest)
        data, lost = rest, lost and not content
        member = None if member.eof else member
        yield content
    if member is not None and not lost:
        complain(f"its {name} data is cut short at byte {offset}")


def _codec(magic: bytes) -> tuple[str, Callable[[], Any], type[Exception]]:
    if magic == GZIP:
        return "gzip", lambda: zlib.decompressobj(31), zlib.error
    import zstandard

    return "zstd", zstandard.ZstdDecompressor().decompressobj, zstandard.ZstdError


def _limited(chunks: Iterator[bytes], limit: int, complain: Complain) -> Iterator[bytes]:
    total = 0
    for chunk in chunks:
        total += len(chunk)
        if total > limit:
            complain(
                f"it unpacks to more than the limit of {limit // MIB:,} MiB "
                f"({MAX_EXPANSION} times its size); if that is real, unpack it first"
            )
            return
        yield chunk


class Chunks(io.RawIOBase):
    """An iterator of bytes as a stream."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer):
            if not self._left:
                if (chunk := next(self._chunks, None)) is None:
                    break
                self._left = memoryview(chunk)
            size = min(len(self._left), len(buffer) - filled)
            buffer[filled : filled + size] = self._left[:size]
            self._left, filled = self._left[size:], filled + size
        return filled
