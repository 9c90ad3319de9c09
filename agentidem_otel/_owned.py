"""Work that an invocation has promised to see finished."""

import sys
import threading
import time
from typing import Any

from ._steps import WaitUntil


class OwnedWork:
    def __init__(self) -> None:
        self._items: list[tuple[Any, float]] = []

    def add(self, work: Any, timeout: float) -> None:
        if not isinstance(work, threading.Thread) and not callable(getattr(work, "done", None)):
            raise TypeError(f"own() takes a future, a task or a thread, not {type(work).__name__}")
        self._items.append((work, timeout))

    def unfinished(self) -> list[Any]:
        return [work for work, _ in self._items if not is_done(work)]

    def waiting(self, *, blocks: bool) -> WaitUntil:
        """Until each is done or out of time. To block would only stall this thread's own loop."""
        began = time.monotonic()
        stalled = _running_loop() if blocks else None

        def over() -> bool:
            waited = time.monotonic() - began
            return all(
                is_done(work) or waited >= timeout or (stalled and _loop_of(work) is stalled)
                for work, timeout in self._items
            )

        return WaitUntil(over)


def is_done(work: Any) -> bool:
    return not work.is_alive() if isinstance(work, threading.Thread) else bool(work.done())


def _running_loop() -> object:
    return sys.modules["asyncio"]._get_running_loop() if "asyncio" in sys.modules else None


def _loop_of(work: Any) -> object:
    return work.get_loop() if hasattr(work, "get_loop") else None
