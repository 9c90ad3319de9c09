"""The crash-safe span file behind `configure(file=...)`."""

import os
from pathlib import Path

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from .. import attributes as attr
from .._context import log
from ..internal.otlp_json import encode_line

# Laid over a write's attributes at its start. It stands if the finished span never follows.
_START_RECORD = {attr.STATUS: attr.UNKNOWN, attr.OBSERVATION: attr.LOST, attr.PENDING: True}


class Journal(SpanProcessor):
    """Appends each span in one unbuffered write, so that processes can share the file.

    A span that is open at a kill is never exported, so a write also gets a start record.
    """

    def __init__(self, path: Path, *, fsync: bool) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
        self._file = os.open(path, flags, 0o666)
        self._fsync = fsync and path.is_file()
        self._mid_line = _ends_mid_line(path)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if (span.attributes or {}).get(attr.KIND) == attr.WRITE:
            self._append(span, _START_RECORD)

    def on_end(self, span: ReadableSpan) -> None:
        self._append(span, None)

    def _append(self, span: ReadableSpan, start_record: dict[str, object] | None) -> None:
        try:
            line = encode_line(span, start_record)
            if self._mid_line:  # keep an earlier, unfinished line from spoiling this one
                line = b"\n" + line
            self._mid_line = os.write(self._file, line) < len(line)  # as on a full disk
            if start_record and self._fsync:
                os.fsync(self._file)
        except Exception:
            log.exception("could not write a span to %s", self._path)


def _ends_mid_line(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"
