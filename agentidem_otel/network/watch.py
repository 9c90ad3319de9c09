"""Whether the calling code's requests are to be seen, and where they are then recorded."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from opentelemetry import trace

from .._context import RunContext, app_tracer, is_probing, locate
from .model_replay import ModelReplay
from .rules import RequestRules

if TYPE_CHECKING:
    from .._invocation import OpenInvocation


@dataclass(frozen=True, kw_only=True)
class Clients:
    """How requests are to be seen, in the app or in one test run."""

    rules: RequestRules = field(default_factory=RequestRules)
    model_replay: ModelReplay | None = None
    # The agent marks no write, so its requests stand in for them.
    requests_are_its_writes: bool = False


class Sender(Protocol):
    """Another process, whose request has come through the relay."""

    def crash(self) -> bool:
        """Kill it. False if it is not the suite's to kill."""


class Watch(NamedTuple):
    """Where the calling code's requests are recorded."""

    clients: Clients
    tracer: trace.Tracer
    run: RunContext | None
    invocation: OpenInvocation | None
    sender: Sender | None = None


# Set while a fault sends a request by itself, so that the hooks let it pass.
is_unwatched: ContextVar[bool] = ContextVar("agentidem_unwatched", default=False)


def watch_for(app_clients: Clients | None) -> Watch | None:
    """None if the calling code's requests are not to be seen. A test run decides for itself."""
    run, invocation = locate()
    clients = run.clients if run else app_clients
    if clients is None or is_probing.get() or is_unwatched.get():
        return None
    tracer = run.tracer if run else app_tracer()
    return Watch(clients, tracer, run, invocation) if tracer else None
