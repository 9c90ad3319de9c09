"""Exporting the last batch when SIGTERM ends a process, which then runs no exit handlers."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any

from ..export.configure import flush
from ..taps.patching import Method

_SECONDS_TO_FLUSH = 5


def flush_on_sigterm() -> None:
    """Only in place of the default. An app that handles the signal ends in its own way."""
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        with suppress(ValueError):  # this is not the main thread
            signal.signal(signal.SIGTERM, _flush_and_end)


def leave_sigterm() -> None:
    if signal.getsignal(signal.SIGTERM) is _flush_and_end:
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _flush_and_end(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_DFL)
    # In another thread, since the signal may have come while this one held the exporter's lock.
    with suppress(RuntimeError):
        (flushing := threading.Thread(target=flush, daemon=True)).start()
        flushing.join(_SECONDS_TO_FLUSH)
    signal.raise_signal(number)


def around_shutdown(original: Method) -> Method:
    """uvicorn's. As gunicorn's worker, it ends by the default action of SIGTERM."""

    async def shutdown(*args: Any, **kwargs: Any) -> Any:
        try:
            return await original(*args, **kwargs)
        finally:
            flush()

    return shutdown


# A pool ends its children by SIGTERM, even one that is busy in C, where no handler would run.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=leave_sigterm)
