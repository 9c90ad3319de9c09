"""The relay between a function and its copies of PostgreSQL and Redis, the stand-in, and its tool
servers. It outlasts each run, since the agent's connections do.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from agentidem_otel.catalogue.hosts import HostPattern
from agentidem_otel.channels.channel import A, Channel
from agentidem_otel.channels.guard import Guard
from agentidem_otel.channels.mcp import ToolCall
from agentidem_otel.channels.stores import SERVERS
from agentidem_otel.recording.context import Clients, OpenInvocation, locate
from agentidem_otel.recording.send import Send
from agentidem_otel.recording.waiting import WaitUntil
from agentidem_otel.recording.watch import Watch

from ...relay.mcp_door import Host, door_open
from ...relay.traffic import Forwarder, Stalls, Traffic
from ...relay.upstreams import Variable
from ...relay.waiters import Waiting
from ...relay.wire import Hangup, Wire
from ...running.deadline import Stopwatch
from ...running.programs import temporary_folder
from ...world.stores import variables_set
from ...world.witness import Copy
from ..target import Stage
from .delivery import Delivery
from .touches.mcp import WaitingCall, take_waiting
from .touches.scene import Scene

if TYPE_CHECKING:
    from ...relay.mcp import Caller, Client
    from ...relay.server import Relay


# Of a run's time, the most for which a tool's caller is kept waiting.
_SHARE_FOR_A_STALL = 1 / 3
_SECONDS_TO_RECORD = 2


@contextmanager
def relayed(
    copies: Sequence[Copy], guard: Guard, stand_ins: Sequence[Variable]
) -> Iterator["Servers"]:
    served = (each for each in copies if each.kind in SERVERS)
    variables = [Variable.of_a_store(x.variable, x.value, x.shared_with) for x in served]
    variables += stand_ins
    with ExitStack() as opened:
        servers = Servers(guard, copies, variables, opened)
        if variables:
            ports = {x: at.getsockname()[1] for at, x in servers.relay().variables.items()}
            opened.enter_context(variables_set({x.name: x.through(at) for x, at in ports.items()}))
        with door_open(servers.host):
            yield servers


class _Sender:
    def __init__(self, invocation: OpenInvocation) -> None:
        self.invocation = invocation
        self.has_crashed = False

    def crash(self) -> bool:
        self.invocation.killed = self.has_crashed = True
        return True


class Servers(Traffic):
    """`opened` is to close the relay, which is started only once something needs it."""

    def __init__(
        self, guard: Guard, copies: Sequence[Copy], variables: list[Variable], opened: ExitStack
    ) -> None:
        super().__init__(self._watch_for, Stalls(0), guard, self._tell_discovery)
        # By the variable that leads to each.
        self.ports: dict[str, int] = {}
        self.host = Host(self._client_of, self.failures)
        # By how many seconds this run's clock has been moved.
        self.skipped = 0.0
        self._copies, self._variables, self._opened = copies, variables, opened
        self._relay: Relay | None = None
        self._tool_stalls: Stalls | None = None
        self._starting = threading.Lock()
        self._run: tuple[Stage, list[Delivery]] | None = None
        # Of each connection's last exchange.
        self._senders: WeakKeyDictionary[Wire, _Sender] = WeakKeyDictionary()

    def relay(self) -> "Relay":
        from ...relay.server import Relay

        with self._starting:
            if self._relay is None:
                folder = self._opened.enter_context(temporary_folder())
                # Only tool servers have the proxy. Their requests are judged as the function's are.
                self._relay = relay = Relay(self._variables, [HostPattern("*")], folder)
                self._opened.enter_context(closing(relay))
                self._opened.enter_context(relay.serving(self))
                self.ports |= {x.name: at.getsockname()[1] for at, x in relay.variables.items()}
                self.ports["HTTPS_PROXY"] = relay.proxy.getsockname()[1]
                if scene := Scene.current:
                    scene.bypasses.local_ports.update(relay.ports)
            return self._relay

    @contextmanager
    def recording(self, stage: Stage, deliveries: list[Delivery]) -> Iterator[None]:
        """Outside this, traffic is only passed on."""
        self._run = stage, deliveries
        for each in (self.failures, self.messages, self.tool_work, self.troubles, self.unjudged):
            each.clear()
        self.host.listings.clear()
        lasting, self.guard = self.guard, stage.guard
        self.skipped = 0
        self.keyspace.start_afresh(lambda: self.skipped)
        try:
            yield
            # The agent may have heard of a fault, and ended, before its record is complete.
            waited = Stopwatch()
            WaitUntil(lambda: not self.under_way or waited.seconds() > _SECONDS_TO_RECORD).run()
        finally:
            self._run, self.guard = None, lasting
            self.keyspace.close()
            stage.discovery.note_messages(self.messages)
            unseen = (f"{each} passed through the relay unseen." for each in self.unjudged)
            for sentence in (*self.troubles, *unseen) if self.tool_work else ():
                stage.discovery.note_blind_spot(sentence)

    def _tell_discovery(self, host: str, port: int) -> None:
        if run := self._run:
            run[0].discovery.will_connect(host, port)

    def _client_of(self, _ancestors: list[int]) -> "Client | None":
        from ...relay.mcp import Client

        if (run := self._run) and run[0].run.clients is None:
            return None
        return Client(self, self.relay().variables_for_a_tool(self._copies), self._caller_of)

    def _caller_of(self, call: ToolCall) -> "Caller":
        from ...relay.mcp import Caller

        waiting = take_waiting(call)
        context = waiting.context if waiting else None
        invocation = context.copy().run(locate)[1] if context else None
        # All that is sent for one call is one delivery's.
        senders: list[_Sender] = []

        def watch() -> tuple[Context, Watch]:
            usual, found = self._watch_of(
                senders[0].invocation if senders else invocation, sure=True
            )
            if isinstance(found.sender, _Sender):
                senders.append(found.sender)
            is_its_own = context is not None and invocation and found.invocation is invocation
            return context.copy() if context and is_its_own else usual, found

        return Caller(watch, partial(self._gives_up, waiting))

    def _gives_up(self, waiting: WaitingCall | None, client: Waiting, send: Send) -> bool:
        if (run := self._run) is None:
            return False
        seconds = run[0].timeout * _SHARE_FOR_A_STALL
        gave_up = waiting.time_out(within=seconds) if waiting else None
        if gave_up is None:
            self._tool_stalls = self._tool_stalls or Stalls(seconds)
            return self.until_it_gives_up(client, send, self._tool_stalls)
        return gave_up

    def _watch_for(self, client: Wire) -> tuple[Context, Watch]:
        earlier = self._senders.pop(client, None)
        context, watch = self._watch_of(earlier.invocation if earlier else None, sure=False)
        if isinstance(watch.sender, _Sender):
            self._senders[client] = watch.sender
            child = Scene.current.children.behind(client) if Scene.current else None
            watch = watch._replace(child=child)
        return context, watch

    def _watch_of(self, likely: OpenInvocation | None, *, sure: bool) -> tuple[Context, Watch]:
        stage, made = self._run or (None, [])
        running = [each for each in made if each.invocation and not each.invocation.sealed]
        if stage is None or not running:
            return Context(), Watch(Clients(self.guard.rules), None, None, None, self.guard)
        # Two that race may share a pool. One that is held is sending nothing.
        free = [each for each in running if not each.is_held] or running
        own = (each for each in (running if sure else free) if each.invocation is likely)
        delivery, run = next(own, free[-1]), stage.run
        assert delivery.invocation is not None
        sender = _Sender(delivery.invocation)
        clients = run.clients or Clients(stage.guard.rules)
        watch = Watch(clients, run.tracer, run, delivery.invocation, stage.guard, sender)
        return delivery.context.copy(), watch

    def carry(
        self, channel: Channel[A], request: A, forwarder: Forwarder, client: Wire, **how: Any
    ) -> None:
        try:
            super().carry(channel, request, forwarder, client, **how)
        except Hangup:
            if not (sender := self._senders.get(client)) or not sender.has_crashed:
                raise
            # A restart would bring a new connection, but the next delivery may have only this
            # one. The crashed delivery gets its reply, and can change nothing more.
            forwarder.release()
