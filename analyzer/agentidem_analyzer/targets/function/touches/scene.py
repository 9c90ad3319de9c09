"""The run that is being watched, and whether the calling code acts for its agent."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any

from opentelemetry import context

from agentidem_otel import attributes as attr
from agentidem_otel.channels.guard import Stopped, is_this_machine
from agentidem_otel.channels.mcp import ToolCall
from agentidem_otel.channels.messages import Ask
from agentidem_otel.channels.stores import CHANGED, STORES, UNCHANGED, StoreAsk
from agentidem_otel.contract.errors import SimulatedCrash
from agentidem_otel.recording.attempt import current_attempt
from agentidem_otel.recording.context import Clients, is_adopted, is_probing, locate
from agentidem_otel.recording.send import Send, start_send
from agentidem_otel.recording.watch import Watch, is_unwatched

from ....world.bookkeeping import is_bookkeeping_path
from ....world.discovery import Discovery, Touched
from ...children import Child, Children
from ...command.bypasses import Bypasses
from ...command.dead_ends import DeadEnds
from ...target import Stage

# Modules, each with those inside it. Whatever is done under these is a log, or the suite's own.
NOT_THE_AGENT = (
    "logging.",
    "loguru._file_sink.",
    "loguru._handler.",
    "agentidem_otel.export.shared_file.",
    "agentidem_analyzer.relay.",
)
HOOKED_CLIENTS = ("http.client.", "httpcore.", "httpcore2.", "smtplib.", "urllib3.")


def is_under(modules: tuple[str, ...], frame: FrameType | None = None) -> bool:
    """Whether one of them is on the stack."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        if f"{frame.f_globals.get('__name__')}.".startswith(modules):
            return True
        frame = frame.f_back
    return False


def is_in_an_operation() -> bool:
    """The user has then said what is being done."""
    attempt = current_attempt.get()
    return attempt is not None and not attempt.has_ended


def is_harmless() -> bool:
    attempt = current_attempt.get()
    return attempt is not None and bool(attempt.operation.attributes.get(attr.HARMLESS))


@contextmanager
def as_the_suite() -> Iterator[None]:
    """What a witness opens is not the agent's. A refusal ends the delivery."""
    token = is_unwatched.set(True)
    try:
        yield
    except Stopped:
        if invocation := locate()[1]:
            invocation.killed = True
        raise
    finally:
        is_unwatched.reset(token)


def has_crashed() -> bool:
    invocation = locate()[1]
    return invocation is not None and invocation.killed and not is_adopted()


def stop_if_crashed() -> None:
    if has_crashed():
        raise SimulatedCrash


class Scene:
    """One run. `relay_ports` are those of the relay, by the variable that leads to each."""

    current: "Scene | None" = None

    def __init__(self, stage: Stage, relay_ports: Mapping[str, int]) -> None:
        self.stage = stage
        self.discovery: Discovery = stage.discovery
        self._relay_ports = relay_ports
        self.children = Children(hears_the_agent=False)
        # By their ids: the requests that await a reply.
        self.in_flight: dict[int, Ask] = {}
        # A `@write` or a commit is under way, on whichever thread.
        self.is_writing = False
        # The ports of the connections that discovery has been told of.
        self.ports_told: set[int | None] = set()

    @cached_property
    def bypasses(self) -> Bypasses:
        return Bypasses(self.discovery, self._relay_ports.values(), tuple)

    @cached_property
    def dead_ends(self) -> DeadEnds:
        return DeadEnds(self.bypasses, self._relay_ports.keys())

    @property
    def is_being_served(self) -> bool:
        """A request to this machine awaits its reply."""
        if self.stage.run.clients is None:  # requests are not recorded
            return any(is_under(HOOKED_CLIENTS, each) for each in sys._current_frames().values())
        asks = [each for each in list(self.in_flight.values()) if not isinstance(each, ToolCall)]
        return any(each.is_over_a_unix_socket or is_this_machine(each.host) for each in asks)

    def will_change(
        self, path: str | Path, *, harmless: bool = False, **how: bool
    ) -> Touched | None:
        """None if that is no store's, or is left out."""
        resolved = Path(os.path.realpath(path))
        with as_the_suite():
            self.discovery.check_is_in_no_original(resolved)
            if is_bookkeeping_path(resolved):
                return None
        stop_if_crashed()
        if harmless or is_harmless():
            if not (how.get("appends") or self.discovery.is_in_a_copy(resolved)):
                self.discovery.shared.add(f"uses {resolved}")
            return None
        with as_the_suite():
            return self.discovery.will_change(resolved, **how)

    def note_explained_connection(self, host: str, port: int | None) -> None:
        """It raises no doubt, but what is at its other end is not this run's own."""
        if port not in self.bypasses.local_ports:
            self.discovery.shared.add(f"connected to {host}" + f":{port}" * bool(port))

    def start_send(
        self, kind: str, verb: str, name: str, child: Child | None = None
    ) -> Send | None:
        run, invocation = locate()
        if run is not self.stage.run or is_probing.get():
            return None
        guard = self.stage.guard
        watch = Watch(
            run.clients or Clients(guard.rules), run.tracer, run, invocation, guard, child=child
        )
        return start_send(watch, STORES, StoreAsk(host=name, kind=kind, verb=verb))


def is_the_agent() -> bool:
    """Whether it is neither the suite, nor a log, nor an export of spans, that is calling."""
    is_exporting = context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY)
    return not (is_unwatched.get() or is_exporting or is_under(NOT_THE_AGENT))


def agents_scene() -> Scene | None:
    """None unless the calling code is the agent's in a run.

    A thread that is older than the run, and acts while a request waits, is a fake service's.
    """
    scene = Scene.current
    if scene is None or not is_the_agent() or (is_adopted() and scene.is_being_served):
        return None
    return scene


def hold(send: Send) -> None:
    try:
        for wait in send.waits():
            wait.run()
    except BaseException as error:
        send.failed(error, was_sent=False)
        raise


def conclude(send: Send, *, has_changed: bool) -> Any:
    """Gives the failure that is to follow, if any, and raises a crash."""
    send.replied(CHANGED if has_changed else UNCHANGED, dict)
    answer = send.after() if send.must_read_ahead else None
    send.end()
    return answer


def _leave_parent() -> None:
    Scene.current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_parent)
