"""`transaction`: its commit is an attempt, and the transactional writes in it share its fate."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from enum import Enum, auto
from types import FrameType, TracebackType
from typing import Any, Generic, NamedTuple, TypeVar

from . import attributes as attr
from ._attempt import IN_DOUBT, Attempt, annotate, current_attempt, current_transaction
from ._context import locate, log
from ._drivers import Driver, State, asks_for_rollback, came_from_a_commit, driver_of
from ._execute import execute, execute_async
from ._frameworks import class_names
from ._operation import Operation
from ._outcome import outcome_of_commit_error
from ._outcome.origin import came_from_a_commit_hook
from .internal.errors import SimulatedCrash

T = TypeVar("T")


class Fate(Enum):
    """What a transaction did with its writes."""

    COMMITTED = auto()
    # It committed, and its caller got an error all the same.
    REPLY_LOST = auto()
    ROLLED_BACK = auto()
    # The commit was sent, and no answer came.
    UNKNOWN = auto()
    # It ended in a way that we cannot see, as by `commit()` or `rollback()` inside the block.
    UNSEEN = auto()


class _HeldWrite(NamedTuple):
    attempt: Attempt
    error: BaseException | None
    # A transaction inside this one has committed it, or was a savepoint: we cannot tell which.
    may_be_committed: bool = False

    def close(self, fate: Fate, cause: BaseException | None = None) -> None:
        """Close its span, with its own outcome amended by the fate."""
        recorded = self.attempt.at_end
        if self.may_be_committed and fate is Fate.ROLLED_BACK:
            fate = Fate.UNSEEN
        if fate is Fate.COMMITTED or recorded[attr.STATUS] == attr.FAILED:
            self.attempt.close_span(self.error)
            return
        if fate is Fate.ROLLED_BACK:
            recorded.pop(attr.BASIS, None)
            recorded |= {attr.STATUS: attr.FAILED, attr.OBSERVATION: attr.FAILED}
        elif fate is Fate.REPLY_LOST:
            recorded[attr.OBSERVATION] = attr.LOST
        elif fate is Fate.UNKNOWN:
            recorded.pop(attr.BASIS, None)
            recorded |= {attr.STATUS: attr.UNKNOWN, attr.OBSERVATION: attr.LOST}
        elif recorded[attr.STATUS] == attr.SUCCESS:
            recorded |= {attr.STATUS: IN_DOUBT.status, attr.BASIS: IN_DOUBT.basis}
        self.attempt.close_span(cause if self.error is None else self.error)


class OpenTransaction:
    """One entry into a transaction's block. It holds its writes' spans until its fate is known."""

    def __init__(self, owner: Transaction[Any], driver: Driver, *, savepoint: bool | None) -> None:
        self.owner = owner
        self.outer = current_transaction.get()
        self.is_savepoint = driver.is_savepoint if savepoint is None else savepoint
        self.commit_began = False
        self._driver = driver
        self._invocation = locate()[1]
        self._handled_before = sys.exception()
        self._state_at_exit = State.UNKNOWN
        self._commit_error: BaseException | None = None
        self._lock = threading.Lock()
        self._held: list[_HeldWrite] = []
        self._fate: Fate | None = None

    def admit_write(self) -> OpenTransaction | None:
        """The transaction of a write that starts now. A task can outlive the one it began in."""
        if self._fate is not None:
            return None
        self._observe()
        return self

    def write_ended(self, attempt: Attempt, error: BaseException | None) -> None:
        write = _HeldWrite(attempt=attempt, error=error)
        if self._fate is None and self._is_outside(write):
            attempt.close_span(error)
        else:
            self._hold(write)

    def _is_outside(self, write: _HeldWrite) -> bool:
        """Whether no rollback can undo it, as where it made a commit of its own."""
        if write.error is not None and came_from_a_commit(write.error):
            self._close_held(Fate.UNSEEN)
            return True
        return self._observe() is State.IDLE

    def _hold(self, write: _HeldWrite) -> None:
        if write.attempt.invocation is not self._invocation:
            write.attempt.stop_running()  # its invocation is inside this block, and closes first
        with self._lock:
            if self._fate is None:
                self._held.append(write)
                return
        # It outlasted the transaction, so it may have run inside it or after it.
        write.close(Fate.COMMITTED if self._fate is Fate.COMMITTED else Fate.UNSEEN)

    def _observe(self) -> State:
        """The connection's state. If that is idle, something has ended the writes so far."""
        state = self._driver.state()
        if state is State.IDLE:
            self._close_held(Fate.UNSEEN)
        return state

    def _take_held(self) -> list[_HeldWrite]:
        with self._lock:
            held, self._held = self._held, []
        return held

    def _close_held(self, fate: Fate, cause: BaseException | None = None) -> None:
        for write in self._take_held():
            write.close(fate, cause)

    def _end(self, fate: Fate, cause: BaseException | None = None) -> None:
        self._fate = fate
        self._close_held(fate, cause)

    def leave_block(self) -> None:
        current_transaction.set(self.outer)
        self._state_at_exit = self._observe()

    @contextmanager
    def committing(self) -> Iterator[None]:
        """Around the manager's exit from a block that raised nothing."""
        self.commit_began = True
        try:
            yield
        except BaseException as error:
            self._commit_error = error
            raise
        finally:
            attempt = current_attempt.get()
            if attempt is not None and attempt.operation.subject is self.owner.manager:
                if self._commit_error is not None and came_from_a_commit_hook(self._commit_error):
                    annotate(status=attr.SUCCESS if self._hooks_are_its_own else attr.UNKNOWN)
                elif self._state_at_exit is State.ABORTED:
                    annotate(status=attr.FAILED)
                elif self._state_at_exit is State.DISCONNECTED:
                    annotate(status=attr.UNKNOWN)

    @property
    def _hooks_are_its_own(self) -> bool:
        """The app's own manager may hold several transactions, of which one has committed."""
        return "django.Atomic" in class_names(type(self.owner.manager))

    def end_after_commit(self, error: BaseException | None) -> None:
        """`error` is what the caller gets: the commit's own, or one injected after it."""
        if self._state_at_exit is State.ABORTED:
            self._end(Fate.ROLLED_BACK, error)
        elif self._commit_error is not None:
            self._end(self._fate_after_failed_commit(self._commit_error), error)
        elif self._state_at_exit is State.DISCONNECTED:
            self._end(Fate.UNSEEN, error)  # the block swallowed an error, which may be a commit's
        else:
            self._pass_writes_outwards()
            self._end(Fate.COMMITTED if error is None else Fate.REPLY_LOST, error)

    def _fate_after_failed_commit(self, error: BaseException) -> Fate:
        if came_from_a_commit_hook(error):
            is_certain = error is self._commit_error and self._hooks_are_its_own
            return Fate.REPLY_LOST if is_certain else Fate.UNKNOWN
        try:
            outcome = outcome_of_commit_error(error, self._handled_before)
        except Exception:
            log.exception("could not classify the error of a commit")
            return Fate.UNKNOWN
        return Fate.ROLLED_BACK if outcome.status == attr.FAILED else Fate.UNKNOWN

    def _pass_writes_outwards(self) -> None:
        """A savepoint's commit is not final: its writes go to the transaction that it is in."""
        outer = self._outer_on_same_connection()
        if outer is None:
            return
        is_savepoint, state = self.is_savepoint, self._driver.state()
        if is_savepoint is None and state is State.IDLE:
            is_savepoint = False
        elif is_savepoint is None and state is State.IN_TRANSACTION:
            is_savepoint = outer._driver.connection is self._driver.connection or None
        if is_savepoint is not False:
            for write in self._take_held():
                outer._hold(write if is_savepoint else write._replace(may_be_committed=True))

    def _outer_on_same_connection(self) -> OpenTransaction | None:
        """The nearest open transaction around this one that is not known to be on another."""
        outer, own = self.outer, self._driver.connection
        while outer is not None:
            other = outer._driver.connection
            if outer._fate is None and (own is None or other is None or own is other):
                return outer
            outer = outer.outer
        return None

    def end_after_error(self, error: BaseException, *, suppressed: bool) -> None:
        """The manager has been given `error`, on which it should have rolled back."""
        if isinstance(error, SimulatedCrash):  # the database rolls back when its client dies
            self._end(Fate.ROLLED_BACK, error)
        elif came_from_a_commit(error):
            self._end(self._fate_after_failed_commit(error), error)
        elif self._state_at_exit in (State.ABORTED, State.DISCONNECTED):
            self._end(Fate.ROLLED_BACK, error)
        elif suppressed and not asks_for_rollback(error):
            self._end(Fate.UNSEEN)  # it may have swallowed the error first, and then committed
        elif self._was_left_open() or (self.owner.caller_commits and self._driver.can_begin_anew):
            self._end(Fate.UNSEEN)
        else:
            self._end(Fate.ROLLED_BACK, error)

    def _was_left_open(self) -> bool:
        """Whether the app's own manager forgot to roll back, so that a retry commits both tries."""
        if not self._driver.is_wrapped or self.is_savepoint or self._outer_on_same_connection():
            return False
        return self._driver.state() is State.IN_TRANSACTION


class Transaction(Generic[T]):
    """What `transaction(...)` returns. The sync and async methods differ only in their `await`s."""

    def __init__(self, manager: Any, *, savepoint: bool | None, caller: FrameType) -> None:
        self.manager = manager
        # The function that holds the block calls some `commit()` too, perhaps inside the block.
        self.caller_commits = "commit" in caller.f_code.co_names
        source = {attr.CODE_FILE: caller.f_code.co_filename, attr.CODE_LINE: caller.f_lineno}
        self._savepoint = savepoint
        self._open: list[OpenTransaction] = []
        self._commit = Operation(
            kind=attr.COMMIT, name="commit", attributes=source, capture=False, subject=manager
        )

    def __enter__(self) -> T:
        if not isinstance(self.manager, AbstractContextManager):
            raise TypeError(f"{type(self.manager).__name__} needs `async with transaction(...)`")
        return self._entered(self.manager.__enter__())

    async def __aenter__(self) -> T:
        if not isinstance(self.manager, AbstractAsyncContextManager):
            raise TypeError(f"{type(self.manager).__name__} needs `with transaction(...)`")
        return self._entered(await self.manager.__aenter__())

    def _entered(self, value: T) -> T:
        opened = OpenTransaction(self, driver_of(self.manager, value), savepoint=self._savepoint)
        self._open.append(opened)
        current_transaction.set(opened)
        return value

    def _leave_block(self) -> OpenTransaction:
        opened = current_transaction.get()
        if opened is None or opened not in self._open:  # closed in another context than its own
            opened = self._open[-1]
        self._open.remove(opened)
        opened.leave_block()
        return opened

    def __exit__(
        self, _type: object, error: BaseException | None, _traceback: TracebackType | None
    ) -> bool | None:
        opened = self._leave_block()
        if error is not None:
            return self._roll_back(opened, error)

        def commit() -> None:
            with opened.committing():
                self.manager.__exit__(None, None, None)

        try:
            if opened.is_savepoint:
                commit()
            else:
                execute(self._commit, {}, commit)
        except BaseException as failure:
            if opened.commit_began:
                opened.end_after_commit(failure)
            else:  # an injected fault came in the commit's place
                self._roll_back(opened, failure)
            raise
        opened.end_after_commit(None)
        return None

    async def __aexit__(
        self, _type: object, error: BaseException | None, _traceback: TracebackType | None
    ) -> bool | None:
        opened = self._leave_block()
        if error is not None:
            return await self._roll_back_async(opened, error)

        async def commit() -> None:
            with opened.committing():
                await self.manager.__aexit__(None, None, None)

        try:
            if opened.is_savepoint:
                await commit()
            else:
                await execute_async(self._commit, {}, commit)
        except BaseException as failure:
            if opened.commit_began:
                opened.end_after_commit(failure)
            else:
                await self._roll_back_async(opened, failure)
            raise
        opened.end_after_commit(None)
        return None

    def _roll_back(self, opened: OpenTransaction, error: BaseException) -> bool:
        suppressed = False
        try:
            suppressed = bool(self.manager.__exit__(type(error), error, error.__traceback__))
        finally:
            opened.end_after_error(error, suppressed=suppressed)
        return suppressed

    async def _roll_back_async(self, opened: OpenTransaction, error: BaseException) -> bool:
        suppressed = False
        try:
            suppressed = bool(await self.manager.__aexit__(type(error), error, error.__traceback__))
        finally:
            opened.end_after_error(error, suppressed=suppressed)
        return suppressed


def transaction(
    manager: AbstractContextManager[T] | AbstractAsyncContextManager[T],
    /,
    *,
    savepoint: bool | None = None,
) -> Transaction[T]:
    """Wrap a context manager that commits when its block succeeds, and else rolls back.

    Use it with `with` or `async with`, as you would the manager. A `@write(transactional=True)`
    in the block is FAILED if the transaction rolls back, and UNKNOWN if nobody knows whether it
    committed.

    Args:
        manager: Such as `engine.begin()`, `connection.transaction()` or a sqlite3 connection.
        savepoint: Whether it is part of the transaction around it, which can still undo it.
            By default the driver is asked.
    """
    if not isinstance(manager, AbstractContextManager | AbstractAsyncContextManager):
        raise TypeError(f"transaction() takes a context manager, not {type(manager).__name__}")
    return Transaction(manager, savepoint=savepoint, caller=sys._getframe(1))
