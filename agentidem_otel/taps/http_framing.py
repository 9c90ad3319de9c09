"""HTTP/1.1 as it is on the wire, for the hook of http.client, which sees only bytes."""

from http.client import responses

from ..channels.messages import Headers, Reply

END_OF_HEAD = b"\r\n\r\n"
_MAX_LINE = 1 << 16


def read_head(head: bytes) -> tuple[str, str, Headers]:
    """The method, the target and the headers."""
    start, *lines = head.decode("latin-1").split("\r\n")
    method, target, _ = start.split(" ", 2)
    headers = {}
    for line in lines:
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    return method, target, headers


def reply_as_bytes(reply: Reply) -> bytes:
    headers = reply.headers | {"content-length": str(len(reply.body))}
    headers.pop("transfer-encoding", None)
    lines = [f"HTTP/1.1 {reply.status} {responses.get(reply.status, '')}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join(lines).encode("latin-1") + END_OF_HEAD + reply.body


class Framing:
    """Finds a body's content, and its end, in pieces of any size.

    With no length and no chunks, the body ends when the connection does.
    """

    def __init__(self, *, length: int | None, is_chunked: bool) -> None:
        self._is_chunked = is_chunked
        # Of the body, or of the present chunk.
        self._left = 0 if is_chunked else length
        self._line = b""
        self._is_in_trailer = False
        self.is_complete = length == 0 and not is_chunked

    @classmethod
    def of_request(cls, headers: Headers) -> "Framing":
        if "chunked" in headers.get("transfer-encoding", "").lower():
            return cls(length=None, is_chunked=True)
        return cls(length=int(headers.get("content-length", 0)), is_chunked=False)

    @property
    def may_end_here(self) -> bool:
        return self.is_complete or self._is_in_trailer or self._left is None

    def content_in(self, piece: bytes) -> bytes:
        """Raises ValueError if the chunks are malformed."""
        if self._left is None:
            return piece
        if not self._is_chunked:
            piece = piece[: self._left]
            self._left -= len(piece)
            self.is_complete = not self._left
            return piece
        content, at = [], 0
        while at < len(piece) and not self.is_complete:
            if self._left > 0:
                content.append(part := piece[at : at + self._left])
                at += len(part)
                self._left -= len(part)
            else:
                end = piece.find(b"\n", at) + 1 or len(piece)
                self._add_to_line(piece[at:end])
                at = end
        return b"".join(content)

    def _add_to_line(self, part: bytes) -> None:
        self._line += part
        if len(self._line) > _MAX_LINE:
            raise ValueError("a chunk's size is too long")
        if not part.endswith(b"\n"):
            return
        line, self._line = self._line.strip(), b""
        if self._is_in_trailer:
            self.is_complete = not line
        elif line:  # an empty one follows each chunk
            self._left = int(line.partition(b";")[0], 16)
            self._is_in_trailer = not self._left
