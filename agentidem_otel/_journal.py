"""The span file behind `configure(file=...)`."""

import os
from pathlib import Path

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from ._context import log
from ._otlp_json import encode_line


class Journal(SpanProcessor):
    """Appends each span as one line, unbuffered, so that a kill loses none that has ended."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
        self._file = os.open(path, flags, 0o666)

    def on_end(self, span: ReadableSpan) -> None:
        try:
            os.write(self._file, encode_line(span))
        except Exception:
            log.exception("could not write a span to %s", self._path)
