"""What a function's child writes to files and SQLite, as places for `tool_crash` alone.

For every other fault, the child's whole run is the exchange.
"""

import os
from contextlib import suppress
from contextvars import Context, copy_context

from agentidem_otel import attributes as attr
from agentidem_otel.channels.stores import StoreAsk
from agentidem_otel.contract.errors import SimulatedCrash
from agentidem_otel.faults.scenarios import TOOL_CRASH
from agentidem_otel.recording.context import OpenInvocation, locate

from ....relay.traffic import EndOfWrite
from ....running.calls import Call
from ...children import child_of
from ...command.local_writes import LocalWrites
from .scene import Scene, conclude


class ChildWrites:
    """Those of one program, and all that it starts. Make it where the agent starts that."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._context = copy_context()
        self._invocation = locate()[1]
        self._writes = LocalWrites(
            scene.will_change, self._begin, is_a_worker=False, learns=None, follows=None
        )

    def hear(self, call: Call) -> None:
        self._writes.hear(call)

    def finish(self, invocation: OpenInvocation | None) -> None:
        """At the end of a delivery; with None, of the run."""
        if invocation in (None, self._invocation):
            self._writes.finish()

    def _begin(self, ask: StoreAsk, process: int) -> EndOfWrite:
        if self._invocation is None or self._invocation.sealed:
            self._context = Context()  # a server that lives on works for the latest delivery
            self._invocation = self._context.copy().run(locate)[1]
        context, send = self._context.copy(), None
        if ask.open_to:  # only a tool crash strikes here
            return lambda _has_changed: None
        if self._invocation and not (self._invocation.sealed or self._invocation.killed):
            child = child_of(os.getpid(), process)
            send = context.run(self._scene.start_send, ask.kind, ask.verb, ask.host, child)

        def end(has_changed: bool) -> None:
            if send is not None:
                send.at_end[attr.OPEN_TO] = TOOL_CRASH
                with suppress(SimulatedCrash):
                    context.run(conclude, send, has_changed=has_changed)

        return end
