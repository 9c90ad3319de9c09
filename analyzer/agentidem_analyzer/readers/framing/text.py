"""Finding JSON documents in text: one to a line, indented, run together or among log lines."""

import json
import re
from collections.abc import Iterator
from io import BytesIO
from typing import IO

import msgspec

from ...model import Span
from ..formats import documents
from ..read_state import MAX_RECORD_BYTES, MIB, TOO_DEEP, TOO_LARGE, Prefilter, ReadState

# Where reading can start again after damage: a writer that was killed leaves no line break.
_RESTART = re.compile(rb'\{\s*"(?:resourceSpans|resource_spans)"')
_OPENS_AT_END = re.compile(rb"\{\s*$")
_LOG_LINE = re.compile(
    rb"\s*(#|//|```)|.{0,40}(\d\d:\d\d:\d\d|\d{4}-\d\d-\d\d"
    rb"|(?i:\b(trace|debug|info|notice|\w*warn(ing)?|error|critical|fatal)\b))"
)
_OPENER = re.compile(rb'\{\s*("|\}|$)|\[\s*([\[{]|\]\s*$|$)')
_RECORD_TAIL = re.compile(rb'"(stringValue|intValue|parent_id|schema_url|operationName)"\s*:')
_SPAN_OPENING = re.compile(rb'\{\s*("(name"\s*:|n?a?m?e?"?\s*$|resource)|$)')
# A closing bracket, a line break and an opening one are never inside a document.
_BOUNDARY = re.compile(rb'\n(?:(?:(?<=[}\]]\n)|(?<=[}\]]\r\n))(?=[{\[])|(?=\{\r?\n    "name": ))')
MAX_UNREADABLE_LINES = 200_000
_BLANK_LINES = re.compile(rb"\s*\n")
_SPACE = re.compile(rb"(?:[\s,\x1e\x1a]+|\xef\xbb\xbf)*+")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


class _Lines:
    """Lines that can be put back, and that know their number."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._returned: list[bytes] = []
        self.number = 0

    def take(self) -> bytes:
        line = (
            self._returned.pop() if self._returned else self._stream.readline(MAX_RECORD_BYTES + 1)
        )
        self.number += bool(line)
        return line

    def put_back(self, text: bytes) -> None:
        lines = [line + b"\n" for line in text.removesuffix(b"\n").split(b"\n")] if text else []
        self._returned += reversed(lines)
        self.number -= len(lines)

    def skip_blanks(self) -> None:
        """In bulk: a small archive can hold millions of them."""
        peek = getattr(self._stream, "peek", None)
        while peek and not self._returned and (blanks := _BLANK_LINES.match(peek(1))):
            self.number += self._stream.read(blanks.end()).count(b"\n")

    def drop_rest_of(self, line: bytes) -> None:
        while line and not line.endswith(b"\n"):
            line = self._stream.readline(MIB)


def read(stream: IO[bytes], reading: ReadState) -> Iterator[list[Span]]:
    lines, blanks, last_good = _Lines(stream), 0, (0, 0)
    while line := lines.take():
        number = lines.number
        causes: list[str] = []
        if len(line) > MAX_RECORD_BYTES:
            causes.append(TOO_LARGE)
            lines.drop_rest_of(line)
        elif line.isspace():
            blanks += 1
            if blanks % 1000 == 0:
                lines.skip_blanks()
        elif line.startswith(b'{"'):
            try:
                yield documents.read(line, reading, causes)
            except documents.NotJson:
                yield from _read_awkward(line, lines, reading, causes)
        else:
            yield from _read_awkward(line, lines, reading, causes)
        for cause in causes:
            reading.flaw("line", number, cause)
        if reading.records > last_good[0]:
            last_good = (reading.records, sum(reading.flaw_counts))
        elif sum(reading.flaw_counts) - last_good[1] > MAX_UNREADABLE_LINES:
            reading.flaw("line", number, f"{MAX_UNREADABLE_LINES:,} lines in a row are not spans")
            break
    reading.lines = lines.number


def spans_in(data: bytes) -> Iterator[Span]:
    """Our own spans, from lines that we wrote ourselves."""
    for spans in read(BytesIO(data), ReadState(Prefilter())):
        yield from spans


def _read_awkward(
    line: bytes, lines: _Lines, reading: ReadState, causes: list[str]
) -> Iterator[list[Span]]:
    """A line that is not one document alone."""
    at = 0
    while (at := _skip_space(line, at)) < len(line):
        if not _OPENER.match(line, at):
            restart = _RESTART.search(line, at) or _span_after_text(line, at, lines)
            _judge_other_text(
                line[at : restart.start() if restart else None], lines, reading, causes
            )
            if restart is None:
                return
            at = restart.start()
        end, cause = _extent(memoryview(line)[at:])
        if end:
            yield _read_whole(line[at : at + end], reading, causes)
            at += end
        elif restart := _RESTART.search(line, at + 1) if cause else None:
            causes.append(f"a record is cut short or corrupt ({cause})")
            at = restart.start()
        else:
            yield from _read_over_lines(line[at:], cause, lines, reading, causes)
            return


def _span_after_text(line: bytes, at: int, lines: _Lines) -> re.Match[bytes] | None:
    """The console exporter starts wherever the last print left off."""
    if found := _OPENS_AT_END.search(line, max(at, len(line) - 4)):
        lines.put_back(following := lines.take())
        return found if following.startswith(b'    "name": ') else None
    return None


def _skip_space(line: bytes, at: int) -> int:
    found = _SPACE.match(line, at)
    return found.end() if found else at


def _read_over_lines(
    first: bytes, cause: str | None, lines: _Lines, reading: ReadState, causes: list[str]
) -> Iterator[list[Span]]:
    """Add lines until the document closes, looking at each outermost bracket and each doubling."""
    text, end, next_look, early_looks = bytearray(first), 0, 2 * len(first), 4
    while not end and not cause:
        line = lines.take()
        text += line
        closes = line.startswith((b"}", b"]")) and early_looks > 0
        if len(text) > MAX_RECORD_BYTES:
            causes.append(TOO_LARGE)
            lines.drop_rest_of(line)
            _skip_indented(lines)
            return
        if closes or not line or len(text) >= next_look:
            early_looks -= closes
            next_look = 2 * len(text)
            end, cause = _extent(memoryview(bytes(text)))
            cause = cause or (None if line or end else "it ends too soon")
    whole = bytes(text)
    if end:
        lines.put_back(whole[end:])
        yield _read_whole(whole[:end], reading, causes)
        return
    lines.put_back(whole[len(first) :])
    message = cause if cause == TOO_DEEP else f"a record is cut short or corrupt ({cause})"
    if _SPAN_OPENING.match(whole) or documents.looks_like_spans(first):
        _skip_indented(lines)
        causes.append(message)
    else:  # perhaps only something that the app printed
        reading.flaw("line", lines.number, message, is_noise=True)
        _skip_indented(lines)


def _read_whole(document: bytes, reading: ReadState, causes: list[str]) -> list[Span]:
    try:
        return documents.read(document, reading, causes)
    except documents.NotJson:
        causes.append("a record is not valid JSON")
        return []


def _skip_indented(lines: _Lines) -> None:
    """Pass over the rest of a damaged document, so that it is reported once."""
    while (line := lines.take()).startswith((b" ", b"\t", b"}", b"]")):
        if _RESTART.search(line):
            break
    lines.put_back(line)


def _extent(text: memoryview) -> tuple[int, str | None]:
    """Where the first document ends; or 0 and what is wrong; or 0 alone, if more may follow."""
    try:
        _check_json(text)
        return len(text), None
    except RecursionError:
        return 0, TOO_DEEP
    except msgspec.DecodeError as error:
        reason = str(error)
    if "truncated" in reason:
        return 0, None
    if trailing := re.search(r"trailing characters \(byte (\d+)\)", reason):
        return int(trailing[1]) - 1, None
    return _lenient_extent(text)


def _lenient_extent(text: memoryview) -> tuple[int, str | None]:
    # Latin-1 keeps offsets in bytes; the document itself is decoded properly later.
    decoded = str(text, "latin-1")
    try:
        return json.JSONDecoder().raw_decode(decoded)[1], None
    except RecursionError:
        return 0, TOO_DEEP
    except json.JSONDecodeError as error:
        ran_out = error.pos >= len(decoded.rstrip())
        return 0, None if ran_out else f"{error.msg.removesuffix(' at')} at byte {error.pos} of it"
    except ValueError as error:
        return 0, str(error)[:60]


def _judge_other_text(text: bytes, lines: _Lines, reading: ReadState, causes: list[str]) -> None:
    if documents.looks_like_spans(text) or _RECORD_TAIL.search(text):
        causes.append("a record has lost its beginning")
        _skip_indented(lines)
    elif _CONTROL.search(text):
        causes.append("it is binary data, not text")
    elif not _LOG_LINE.match(text):
        reading.flaw("line", lines.number, "it is neither JSON nor a log line", is_noise=True)


def next_cut(file: IO[bytes], start: int, at_least: int) -> int | None:
    """The first place from `at_least` on that is between two documents."""
    while True:
        file.seek(at_least)
        block = file.read(MIB // 4)
        first_break = block.find(b"\n")  # far quicker than the pattern, over a long line
        if first_break >= 0 and (found := _BOUNDARY.search(block, first_break)):
            return at_least + found.end()
        if len(block) < MIB // 4:
            return None
        at_least += len(block) - 32
