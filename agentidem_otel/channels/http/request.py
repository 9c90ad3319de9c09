"""An HTTP request, as plain data."""

import json
from dataclasses import dataclass, field
from email import message_from_bytes, policy
from email.message import Message
from typing import Any
from urllib.parse import parse_qsl

from ...contract import in_steps
from ...contract.canonical import plain
from ..messages import Ask, Headers, decoded

# Numbers get their canonical form as they are read, so that 10.0 and 10 are one amount.
_JSON = json.JSONDecoder(
    parse_float=lambda text: plain(float(text)), parse_constant=lambda text: plain(float(text))
)


@dataclass(slots=True, kw_only=True)
class Request(Ask):
    method: str
    # The path and the query.
    target: str
    headers: Headers
    path: str = field(init=False)
    query: str = field(init=False)
    # Beside the size that the body then had, since a streamed one grows.
    _parsed: tuple[int, Any] = field(init=False, default=(0, None))

    def __post_init__(self) -> None:
        self.path, _, self.query = self.target.partition("?")

    @property
    def is_large(self) -> bool:
        size = self.body.size + len(self.target)
        return size > in_steps.SMALL or "content-encoding" in self.headers

    @property
    def fields(self) -> Any:
        """The body as data, if it is JSON or a form. Its content type is often missing or wrong."""
        if self._parsed[0] != self.body.size:
            self._parsed = self.body.size, _parse(self.body.data, self.headers)
        return self._parsed[1]

    def part(self, name: str) -> Any:
        """For the catalogue's places."""
        if name == "query":
            return form_fields(self.query)
        if name == "xml":
            return self.body.start.decode(errors="replace")
        if name == "body" and self.body.data is None and len(self.body.start) == len(self.body):
            # Too large to compare by its fields, but one of them may make it a write.
            return _parse(self.body.start, self.headers)
        return self.headers if name == "header" else self.fields if name == "body" else None


def _parse(data: bytes | None, headers: Headers) -> Any:
    if data and "content-encoding" in headers:
        data = decoded(data, headers)
    if not data:
        return None
    try:
        if data.lstrip()[:1] in (b"{", b"["):
            return in_steps.loads(data.decode("utf-8", "surrogatepass"), _JSON)
        if "x-www-form-urlencoded" in headers.get("content-type", "") and b"=" in data:
            return form_fields(data.decode())
    except (ValueError, RecursionError):
        pass
    return None


def form_fields(text: str) -> dict[str, Any]:
    """A name that is given several times has a list."""
    values: dict[str, list[str]] = {}
    for name, value in parse_qsl(text, keep_blank_values=True, errors="surrogateescape"):
        values.setdefault(name, []).append(value)
    return {name: each[0] if len(each) == 1 else each for name, each in values.items()}


def parts_in(data: bytes, headers: Headers) -> list[tuple[str, str | None, bytes]]:
    """Of a multipart body: the name, the file's name and the content of each."""
    head = f"Content-Type: {headers.get('content-type')}\r\n\r\n".encode(errors="replace")
    form: Message = message_from_bytes(head + data, policy=policy.HTTP)
    return [
        (str(part.get_param("name", "", "content-disposition")), part.get_filename(), content)
        for part in form.walk()
        if part is not form and isinstance(content := part.get_payload(decode=True), bytes)
    ]


def boundary_in(headers: Headers) -> bytes:
    if "boundary=" not in (content_type := headers.get("content-type", "")):
        return b""
    boundary = content_type.partition("boundary=")[2]
    return boundary.partition(";")[0].strip('" ').encode("latin-1", "replace")
