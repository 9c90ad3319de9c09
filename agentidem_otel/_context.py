"""Where an operation is running: in which invocation, under which test run, on which tracer."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from opentelemetry import trace

from . import attributes as attr
from ._ledger import Ledger, new_id, process_ledger

if TYPE_CHECKING:
    from ._invocation import OpenInvocation

log = logging.getLogger("agentidem_otel")


class Run:
    """One test run. Its operations go to its own tracer, whatever provider the app has."""

    def __init__(self, tracer: trace.Tracer, labels: Mapping[str, str]) -> None:
        self.labels = {attr.RUN_ID: new_id(), **labels}
        self.ledger = Ledger()
        self.tracer = tracer
        self.delivery: OpenInvocation | None = None
        self.finished = False

    @contextmanager
    def active(self) -> Iterator[None]:
        _active_runs.append(self)
        token = _run.set(self)
        try:
            yield
        finally:
            self.finished = True
            _run.reset(token)
            if self in _active_runs:
                _active_runs.remove(self)


_active_runs: list[Run] = []
_run: ContextVar[Run | None] = ContextVar("agentidem_run", default=None)
current_invocation: ContextVar[OpenInvocation | None] = ContextVar(
    "agentidem_invocation", default=None
)
is_probing: ContextVar[bool] = ContextVar("agentidem_probing", default=False)


def locate() -> tuple[Run | None, OpenInvocation | None]:
    run, invocation = _run.get(), current_invocation.get()
    if _active_runs and (run is None or run.finished) and not (invocation and invocation.dead):
        # A worker that is older than the run (one fed by a queue) has no context from it.
        # Passing over its writes could give a wrong "safe", so the run adopts them.
        run = _active_runs[-1]
        if invocation is None or invocation.run is not run:
            invocation = run.delivery
    return run, invocation


def is_adopted() -> bool:
    """Whether this thread or task works for the run without having been started by it."""
    return locate()[0] is not _run.get()


_cached: tuple[object, trace.Tracer | None] = (None, None)


def app_tracer() -> trace.Tracer | None:
    """The global provider's tracer, or None while no SDK is set up."""
    global _cached
    provider = trace.get_tracer_provider()
    if provider is not _cached[0]:
        absent = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
        _cached = (provider, None if absent else provider.get_tracer(attr.TRACER_NAME))
    return _cached[1]


def _leave_parent() -> None:
    """A forked child would repeat its parent's indexes, so it starts outside everything."""
    process_ledger.restart()
    _active_runs.clear()
    _run.set(None)
    current_invocation.set(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_parent)
