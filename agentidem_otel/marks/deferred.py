"""Results that come later: a returned coroutine, future or other awaitable ends its attempt then.

The caller gets the very object that the function returned, except for a bare coroutine, and for a
future that a fault is to strike.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import weakref
from abc import ABCMeta
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from types import CoroutineType
from typing import Any, Generic, Protocol

from .. import attributes as attr
from ..recording.attempt import Attempt

_PLAIN_DATA = (type(None), str, int, dict, list, tuple)


def hand_back(attempt: Attempt, result: Any, *, was_awaited: bool = False) -> Any:
    """End the attempt with its result, now or when that resolves, and give what the caller gets.

    `was_awaited`: the result has come from an `await`. If it can be awaited again, as an ORM's
    row can, that is no sign of work to come, unless it is a future or a coroutine.
    """
    if isinstance(result, _PLAIN_DATA):
        pass
    elif isinstance(result, CoroutineType):  # an async function behind a plain wrapper
        return _Pending(attempt).through(result)
    elif attempt.operation.kind == attr.WRITE and attempt.stated is None:
        if _is_future(result):
            return _watch_future(attempt, result)
        if not was_awaited and _wraps_a_coroutine(result):
            result._coro = _Pending(attempt).through(result._coro)
            return result
        if not was_awaited and hasattr(type(result), "__await__"):
            return _watch_awaitable(attempt, result)
    attempt.returned(result)
    return result


async def finish(attempt: Attempt, body: Callable[[], Awaitable[Any]]) -> Any:
    """Await the body as this attempt."""
    try:
        with attempt:
            result = await body()
    except BaseException as error:
        await attempt.raised_async(error)
        raise
    if attempt.strike and (delay := attempt.strike.slow_reply(result)) is not None:
        attempt.strike = None
        try:
            await delay
        except BaseException as cancelled:
            attempt.end(attempt.note_result(result), attr.LOST, cancelled)
            raise
    return hand_back(attempt, result, was_awaited=True)


class _Pending:
    """An attempt that awaits its result. If that is dropped, or the process exits, it is in doubt.

    Only the result refers to this object, so the two are collected together.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempts = [attempt]
        _all_pending().add(self)

    def take(self) -> Attempt | None:
        """The attempt, for the first caller on any thread. That one must end it."""
        try:
            return self._attempts.pop()
        except IndexError:
            return None

    def through(self, coroutine: Any) -> Any:
        """A coroutine that runs this one as the attempt."""
        watched: Any = self.awaiting(lambda: coroutine)
        watched.__name__, watched.__qualname__ = coroutine.__name__, coroutine.__qualname__
        return watched

    async def awaiting(self, body: Callable[[], Awaitable[Any]]) -> Any:
        attempt = self.take()
        return await (body() if attempt is None else finish(attempt, body))

    def abandon(self) -> None:
        if attempt := self.take():
            # The collector may have interrupted code that holds a lock that ending a span needs.
            with suppress(RuntimeError):  # no thread starts once the interpreter is exiting
                _thread.start_new_thread(attempt.end_unobserved, ())

    def __del__(self) -> None:
        self.abandon()


@cache
def _all_pending() -> weakref.WeakSet[_Pending]:
    """Made on first use, so that its exit handler runs before that of the tracer's provider."""
    everything: weakref.WeakSet[_Pending] = weakref.WeakSet()

    def end_all() -> None:
        for pending in list(everything):
            if attempt := pending.take():
                attempt.end_unobserved()

    def leave_to_parent() -> None:
        for pending in list(everything):
            pending.take()

    atexit.register(end_all)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=leave_to_parent)
    return everything


def _is_future(result: object) -> bool:
    """Whether it is a future that we know. A program that has one has imported its module."""
    for name in ("asyncio", "concurrent.futures", "grpc"):
        if isinstance(result, getattr(sys.modules.get(name), "Future", ())):
            return True
    return False


def _watch_future(attempt: Attempt, future: Any) -> Any:
    relay = _relay_for(future) if attempt.strike else None
    if relay is None:
        attempt.strike = None  # its error could not reach the caller, so the fault does not fire
    pending, context = _Pending(attempt), copy_context()
    invocation = attempt.invocation
    if invocation is not None and invocation.run is None:
        # Whoever waits for the future can wake, and seal the invocation, before our callback has
        # run. So the seal asks the future itself. The suite, though, waits for the callback.
        invocation.owned.add(future, timeout=0, block=None)
        attempt.stop_running()

    def resolved(_future: object) -> None:
        if pending.take() is None:
            return
        error = _error_of(future)
        if error is not None:
            attempt.raised(error)
        else:
            try:
                context.run(attempt.returned, future.result())
            except BaseException as injected:
                error = injected
        if relay is not None:
            relay.resolve(error)

    if future.done():
        resolved(future)
    else:
        future.add_done_callback(resolved)
    return future if relay is None else relay.for_caller


def _error_of(future: Any) -> BaseException | None:
    if future.cancelled():
        return sys.modules["concurrent.futures"].CancelledError()  # type: ignore[no-any-return]
    if not hasattr(future, "_exception"):  # gRPC's
        return future.exception()  # type: ignore[no-any-return]
    # `exception()` would keep asyncio from logging an error that the app never looks at.
    return future._exception  # type: ignore[no-any-return]


class _Relay:
    """A second future of the same type, which can fail although the first has succeeded."""

    def __init__(self, original: Any, stand_in: Any) -> None:
        self._original = original
        self._stand_in = self.for_caller = stand_in
        stand_in.add_done_callback(lambda _: stand_in.cancelled() and original.cancel())

    def resolve(self, error: BaseException | None) -> None:
        if self._original.cancelled():
            self._stand_in.cancel()
        elif error is not None and not self._stand_in.done():
            self._original.exception()  # the stand-in will be logged if nobody looks at it
            self._stand_in.set_exception(error)
        elif not self._stand_in.done():
            self._stand_in.set_result(self._original.result())


def _relay_for(future: Any) -> _Relay | None:
    """None for a library's own kind of future, which we cannot make."""
    import asyncio
    from concurrent.futures import Future

    if type(future) is Future:
        stand_in: Future[Any] = Future()
        stand_in.set_running_or_notify_cancel()
        return _Relay(future, stand_in)
    if type(future) not in (asyncio.Future, asyncio.Task):
        return None
    relay = _Relay(future, future.get_loop().create_future())
    if type(future) is asyncio.Task:
        inner = relay.for_caller

        async def wait() -> Any:
            return await inner

        relay.for_caller = future.get_loop().create_task(wait(), name=future.get_name())
        relay.for_caller.add_done_callback(lambda _: inner.cancel())  # if it never started
    return relay


def _wraps_a_coroutine(result: object) -> bool:
    """As aiohttp's requests do, and others after them: `await` and `async with` both run it."""
    cls = type(result)
    if not hasattr(cls, "__await__") and not hasattr(cls, "__aenter__"):
        return False
    inner = getattr(result, "_coro", None)
    return isinstance(inner, CoroutineType) and not inner.cr_suspended and not inner.cr_running


def _watch_awaitable(attempt: Attempt, awaitable: Any) -> Any:
    """Until it is first awaited or entered, the object has a subclass that tells us so."""
    cls, pending = type(awaitable), _Pending(attempt)

    def restore(self: Any) -> None:
        object.__dict__["__class__"].__set__(self, cls)

    async def result_of(self: Any) -> Any:
        restore(self)
        return await pending.awaiting(lambda: self)

    def await_(self: Any) -> Generator[Any, None, Any]:
        return result_of(self).__await__()

    async def enter(self: Any) -> Any:
        restore(self)
        entered = False

        async def body() -> Any:
            nonlocal entered
            value = await self.__aenter__()
            entered = True
            return value

        try:
            return await pending.awaiting(body)
        except BaseException as error:
            if entered:  # the error is an injected one, and the caller's block will not run
                await self.__aexit__(type(error), error, error.__traceback__)
            raise

    def drop(self: Any) -> None:
        pending.abandon()
        if hasattr(cls, "__del__"):
            cls.__del__(self)

    members = {
        "__slots__": (),
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__class__": property(lambda _: awaitable_class),
        "__await__": await_,
        "__del__": drop,
    }
    awaitable_class = awaitable.__class__
    if hasattr(cls, "__aenter__"):
        members["__aenter__"] = enter
    if _can_be_subclassed_quietly(cls):
        with suppress(TypeError):  # a class that is written in C
            object.__dict__["__class__"].__set__(awaitable, type(cls.__name__, (cls,), members))
            return awaitable
    pending.take()
    attempt.end_unobserved()
    return awaitable


def _can_be_subclassed_quietly(cls: type) -> bool:
    """Whether no code of the class's own, such as an ORM's registry, would hear of a subclass."""
    hooked = {base for base in cls.__mro__ if "__init_subclass__" in vars(base)}
    plain_metaclasses: tuple[object, ...] = (type, ABCMeta, type(Protocol))
    return type(cls) in plain_metaclasses and hooked <= {object, Generic, Protocol}
