"""Waiting, written once for callers that block and callers that await."""

import time
from collections.abc import Callable
from typing import Protocol

TICK = 0.002


class Step(Protocol):
    def run(self) -> None: ...

    async def run_async(self) -> None: ...


class WaitUntil:
    """Polls, since the condition may turn true in any thread or event loop."""

    def __init__(self, condition: Callable[[], bool]) -> None:
        self._condition = condition

    def run(self) -> None:
        while not self._condition():
            time.sleep(TICK)

    async def run_async(self) -> None:
        import asyncio

        while not self._condition():
            await asyncio.sleep(TICK)
