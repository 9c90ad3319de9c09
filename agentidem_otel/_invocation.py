"""`invocation`: one delivery of work, sealed with the count of its operations."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast, overload

from opentelemetry import context, trace

from . import attributes as attr
from ._arguments import Signature
from ._context import Run, app_tracer, current_invocation, locate, log
from ._functions import is_async, require_plain_function
from ._ledger import new_id
from ._owned import OwnedWork
from ._spans import Attributes, end_span, start_span
from ._steps import Step, due
from .internal.canonical import canonical_text, encodable

F = TypeVar("F", bound=Callable[..., Any])
W = TypeVar("W")

SETTLE_TIMEOUT = 5.0

# Under test the agent's invocations join the suite's, but each still speaks for its own message.
_agents_delivery: ContextVar[str | None] = ContextVar("agentidem_delivery", default=None)


class OpenInvocation:
    """The state that an invocation's operations share, from any thread."""

    def __init__(self, name: str, delivery_id: str | None, run: Run | None) -> None:
        self.run = run
        self.operation_count = 0
        self.running = 0
        self.sealed = False
        self.dead = False
        self.by_suite = False
        self.owned = OwnedWork()
        self._lock = threading.Lock()
        self._labels: Attributes = {attr.INVOCATION_ID: new_id()}
        if delivery_id is not None:
            self._labels[attr.DELIVERY_ID] = delivery_id
        if run is not None:
            self._labels.update(run.labels)
        tracer = run.tracer if run else app_tracer()
        self._span = start_span(tracer, name, self._labels) if tracer else None

    def enrol(self, attributes: Attributes, *, running: bool) -> None:
        """Give a span its place in this invocation."""
        attributes.update(self._labels)
        if self.by_suite and (own := _agents_delivery.get()):
            attributes[attr.DELIVERY_ID] = own
        with self._lock:
            attributes[attr.INDEX] = self.operation_count
            self.operation_count += 1
            self.running += running

    def operation_ended(self) -> None:
        with self._lock:
            self.running -= 1

    def enter(self) -> None:
        self._token = current_invocation.set(self)
        self._span_token = self._span and context.attach(trace.set_span_in_context(self._span))

    def seal(self, error: BaseException | None) -> None:
        with self._lock:
            self.sealed = True
            # Not their sum: owned work is often the very thing that runs an operation.
            unsettled = max(self.running, len(self.owned.unfinished()))
            seal = {attr.OPERATION_COUNT: self.operation_count, attr.UNSETTLED_COUNT: unsettled}
        if self._span is not None:
            end_span(self._span, self._labels, seal, error)
        try:
            current_invocation.reset(self._token)
        except ValueError:  # closed in another context than it was opened in
            return
        if self._span_token:
            context.detach(self._span_token)


class Invocation:
    """What `invocation(...)` returns: a context manager, sync or async, and a decorator."""

    def __init__(
        self, name: str | None, delivery_id: object, settle_timeout: float = SETTLE_TIMEOUT
    ) -> None:
        self._name = name
        self._settle_timeout = settle_timeout
        self._owned = OwnedWork()
        self._delivery_id = delivery_id
        self.state: OpenInvocation | None = None
        self._joined = False

    def __enter__(self) -> Invocation:
        if self.state is not None:
            raise RuntimeError("this invocation is already open; call invocation() for each use")
        run, outer = locate()
        self._joined = outer is not None and not outer.sealed
        if self._joined:
            self.state = outer
            self._outer_delivery = _agents_delivery.get()
            _agents_delivery.set(self._outer_delivery or _text(self._delivery_id))
        else:
            self.open(run)
        return self

    def open(self, run: Run | None) -> OpenInvocation:
        """Start a new invocation, whatever is open already."""
        self.state = OpenInvocation(self._name or "invocation", _text(self._delivery_id), run)
        self.state.enter()
        _agents_delivery.set(None)
        return self.state

    def own(self, work: W) -> W:
        """Name a future, task or thread that must be done by the close, and return it."""
        if self.state is None:
            raise RuntimeError("own() needs an open invocation")
        # A test run wraps the agent's outermost invocation, which should still wait for itself.
        waits_here = self._joined and self.state.by_suite
        if waits_here:
            self._owned.add(work, self._settle_timeout)
        self.state.owned.add(work, 0 if waits_here else self._settle_timeout)
        return work

    def settling(self, *, blocks: bool) -> Iterator[Step]:
        """What to wait for before closing."""
        yield self._owned.waiting(blocks=blocks)
        if self.state is not None and not self._joined:
            if not self.state.dead:
                yield self.state.owned.waiting(blocks=blocks)
            yield from due(self.state)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            for step in self.settling(blocks=True):
                step.run()
        finally:
            self.close(error)

    async def __aenter__(self) -> Invocation:
        return self.__enter__()

    async def __aexit__(
        self, _type: object, error: BaseException | None, _traceback: object
    ) -> None:
        try:
            for step in self.settling(blocks=False):
                await step.run_async()
        finally:
            self.close(error)

    def close(self, error: BaseException | None) -> None:
        state, self.state = self.state, None
        if self._joined:
            _agents_delivery.set(self._outer_delivery)
        elif state is not None:
            state.seal(error)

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

    Use it with `with`, `async with`, or as a decorator. A nested invocation joins the outer one.

    Args:
        name: The span's name.
        delivery_id: The message or webhook id. On a decorator it may be a callable over the
            function's arguments.
        settle_timeout: Seconds that the close waits for the work named with `own`.
    """
    if callable(name):
        return Invocation(None, delivery_id, settle_timeout)(name)
    return Invocation(name, delivery_id, settle_timeout)
