"""`invocation`: one delivery of work, sealed with the count of its operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, TypeVar, cast, overload

from ..contract.arguments import Signature, is_async, require_plain_function
from ..contract.canonical import canonical_text, encodable
from ..contract.logs import log
from ..recording.background import Pending, unsaved
from ..recording.context import (
    Nesting,
    OpenInvocation,
    OutermostBlock,
    current_nesting,
    locate,
    nesting,
)
from ..recording.spans import with_text_made_aside
from ..recording.waiting import Wait, drain

F = TypeVar("F", bound=Callable[..., Any])
W = TypeVar("W")

SETTLE_TIMEOUT = 5.0


class Invocation:
    """What `invocation(...)` returns: a context manager, sync or async, and a decorator."""

    def __init__(
        self, name: str | None, delivery_id: object, settle_timeout: float = SETTLE_TIMEOUT
    ) -> None:
        self._name = name
        self._settle_timeout = settle_timeout
        self._delivery_id = delivery_id
        self._outermost: OutermostBlock | None = None  # while this block is open
        self._enclosing: Nesting | None = None
        self._is_outermost = False
        self._seals = False

    def __enter__(self) -> Invocation:
        if self._outermost is not None:
            raise RuntimeError("this invocation is already open; call invocation() for each use")
        delivery_id = _text(self._delivery_id)
        run, state = locate()
        self._seals = False
        if state is None or state.sealed:
            self._seals = True
            name = self._name or "invocation"
            state = OpenInvocation(name=name, delivery_id=delivery_id, run=run)
            state.enter()
        outer = current_nesting(state)
        if outer is None or outer.outermost.closed:
            self._is_outermost = True
            self._outermost = OutermostBlock(state)
        else:
            self._is_outermost = False
            self._outermost = outer.outermost
            delivery_id = outer.delivery_id or delivery_id
        self._enclosing = nesting.get()
        nesting.set(Nesting(outermost=self._outermost, delivery_id=delivery_id))
        return self

    def own(self, work: W) -> W:
        """Name a future, task, thread or event that must be done by the close, and return it."""
        if self._outermost is None:
            raise RuntimeError("own() needs an open invocation")
        block = self._outermost
        block.invocation.owned.add(work, timeout=self._settle_timeout, block=block)
        return work

    def _waits_before_closing(self, *, blocks: bool) -> Iterator[Wait]:
        if self._outermost is None:
            return
        state = self._outermost.invocation
        if self._is_outermost and state.owned:
            yield state.owned.waiting(self._outermost, caller_blocks=blocks)
        if self._seals and state.late_writes:
            yield from drain(state.late_writes)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            for wait in self._waits_before_closing(blocks=True):
                wait.run()
        except BaseException as interruption:
            self._close(interruption if error is None else error)
            raise
        self._close(error)

    async def __aenter__(self) -> Invocation:
        return self.__enter__()

    async def __aexit__(
        self, _type: object, error: BaseException | None, _traceback: object
    ) -> None:
        try:
            for wait in self._waits_before_closing(blocks=False):
                await wait.run_async()
        except BaseException as interruption:
            self._close(interruption if error is None else error)
            raise
        records: list[Pending] = []

        def close() -> None:
            token = unsaved.set(records)
            try:
                self._close(error)
            finally:
                unsaved.reset(token)

        if error is not None and self._seals and locate()[0] is None:
            await with_text_made_aside(error, close)
        else:
            close()
        if error is None or isinstance(error, Exception):  # a cancellation is not kept waiting
            for record in records:  # so that the code after the block finds it all in the journal
                await record.wait()

    def _close(self, error: BaseException | None) -> None:
        outermost, self._outermost = self._outermost, None
        if outermost is None:
            return
        nesting.set(self._enclosing)
        if self._is_outermost:
            outermost.closed = True
        if self._seals:
            outermost.invocation.seal(error)

    def __call__(self, function: F) -> F:
        require_plain_function("invocation", function)
        signature = Signature(function)
        name = self._name or getattr(function, "__name__", None)
        choose = signature.selector(self._delivery_id) if callable(self._delivery_id) else None

        def fresh(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
            try:
                delivery_id = choose(signature.bind(args, kwargs)) if choose else self._delivery_id
            except Exception:
                log.exception("could not work out the delivery id of %s", name)
                delivery_id = None
            return Invocation(name, delivery_id, self._settle_timeout)

        def call(*args: Any, **kwargs: Any) -> Any:
            with fresh(args, kwargs):
                return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            async with fresh(args, kwargs):
                return await function(*args, **kwargs)

        return cast(F, wraps(function)(call_async if is_async(function) else call))


def _text(delivery_id: object) -> str | None:
    try:
        return None if delivery_id is None else encodable(canonical_text(delivery_id))
    except Exception:
        log.warning("the delivery id is not recorded: it has no canonical form")
        return None


@overload
def invocation(name: F, /) -> F: ...
@overload
def invocation(
    name: str | None = None, *, delivery_id: object = None, settle_timeout: float = SETTLE_TIMEOUT
) -> Invocation: ...
def invocation(
    name: Any = None, *, delivery_id: object = None, settle_timeout: float = SETTLE_TIMEOUT
) -> Any:
    """Group one delivery's operations, and seal them with their count when it closes.

    Use it with `with`, `async with`, or as a decorator. A nested invocation joins the outer one,
    and its delivery id counts if no invocation around it has one.

    Args:
        name: The span's name.
        delivery_id: The message or webhook id. On a decorator it may be a callable over the
            function's arguments.
        settle_timeout: Seconds that the close waits for the work named with `own`.
    """
    if callable(name):
        return Invocation(None, delivery_id, settle_timeout)(name)
    return Invocation(name, delivery_id, settle_timeout)
