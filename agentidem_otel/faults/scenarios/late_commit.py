from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NoReturn

from ... import attributes as attr
from ..._steps import put_off
from ..scenario import Scenario

if TYPE_CHECKING:
    from ..._attempt import Attempt
    from ..plan import Fault


class LateCommit(Scenario):
    """The caller gets the error now; the write lands just before the next write, or the seal."""

    name = "late_commit"
    phase = attr.AFTER_OPERATION
    needs_effect = True

    def before(self, fault: Fault, attempt: Attempt, body: Callable[[], Any]) -> NoReturn:
        error = fault.fire_error(attempt)
        put_off(attempt.invocation, _Landing(attempt, body, error))
        raise error


class _Landing:
    """Runs the body later, in the context that its caller had."""

    def __init__(self, attempt: Attempt, body: Callable[[], Any], error: BaseException) -> None:
        self._attempt = attempt
        self._body = body
        self._error = error
        self._context = copy_context()
        self._loop = asyncio._get_running_loop()

    def run(self) -> None:
        coroutine = self._context.run(self._start)
        if coroutine is None:
            return
        if self._loop and self._loop.is_running() and self._loop is not asyncio._get_running_loop():
            self._context.run(asyncio.run_coroutine_threadsafe, coroutine, self._loop).result()
        else:  # its own loop has ended, or is the one that this call blocks
            with ThreadPoolExecutor(1) as helper:
                helper.submit(self._context.run, asyncio.run, coroutine).result()

    async def run_async(self) -> None:
        if coroutine := self._context.run(self._start):
            await asyncio.create_task(coroutine, context=self._context)

    def _start(self) -> Coroutine[Any, Any, None] | None:
        with self._recording():
            result = self._body()
            if isinstance(result, CoroutineType):
                return self._finish(result)
            self._landed(result)
        return None

    async def _finish(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        with self._recording():
            self._landed(await coroutine)

    def _landed(self, result: object) -> None:
        status = self._attempt.note_result(result)
        self._attempt.end(status, attr.FAILED if status == attr.FAILED else attr.LOST, self._error)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """The caller has gone, so nobody gets the body's own error."""
        try:
            with self._attempt:
                yield
        except BaseException as error:
            self._attempt.raised(error)
            if not isinstance(error, Exception):
                raise
