"""Waiting, written once for callers that block and callers that await."""

import time
from collections.abc import Callable, Iterator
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


# Writes that a fault has put off, each with its invocation. Nearly always empty.
postponed: list[tuple[object, Step]] = []


def put_off(invocation: object, step: Step) -> None:
    postponed.append((invocation, step))


def due(invocation: object) -> Iterator[Step]:
    """Take what was put off, before this invocation's next write or its seal."""
    for entry in [each for each in postponed if each[0] is invocation]:
        try:
            postponed.remove(entry)
        except ValueError:  # another thread took it
            continue
        yield entry[1]
