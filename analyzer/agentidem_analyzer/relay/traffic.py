"""What goes through the relay in one run, and the steps of one request in any protocol."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from typing import Protocol, runtime_checkable

from agentidem_otel import attributes as attr
from agentidem_otel.channels.channel import A, Channel
from agentidem_otel.channels.cuts import BodyCut, Cut
from agentidem_otel.channels.guard import Guard
from agentidem_otel.channels.http import HTTP, Request
from agentidem_otel.channels.messages import Ask, Break, Reply
from agentidem_otel.channels.stores import CHANGED, STORES, UNCHANGED, StoreAsk
from agentidem_otel.contract.errors import SimulatedCrash
from agentidem_otel.recording.send import Send, start_send
from agentidem_otel.recording.waiting import POLL_INTERVAL
from agentidem_otel.recording.watch import Sender, Watch

from ..world.witness import Change
from .keyspace import Keyspace
from .tool_work import ToolCallOutcome, ToolWork, Watcher, work_behind
from .upstreams import Upstream
from .waiters import Waiters, Waiting
from .wire import Hangup, Wire

# A request that writes nothing is stalled for this share of the time: an agent has many of them.
_SHARE_FOR_A_READ = 1 / 5

# So many identical idempotent writes may be the work of two deliveries.
_MOST_BEFORE_A_BEAT = 2

# The name of each thread that carries requests. None of them is an agent's job.
THREAD = "agentidem-relay"

# Takes whether the write changed anything. Raises `SimulatedCrash` if its process is then killed.
EndOfWrite = Callable[[bool], None]


class Forwarder(Protocol):
    """Carries one request in its protocol."""

    def forward(self, send: Send | None) -> None:
        """Send it to the service. Pass the reply on, or hold it if `send.must_read_ahead`."""

    def release(self) -> None:
        """Pass on the reply that was held."""

    def answer(self, reply: Reply) -> None:
        """Give the command this in place of the service's reply."""


@runtime_checkable
class Cutter(Protocol):
    """A forwarder whose protocol has replies that can be cut."""

    def answer_in_part(self, reply: Reply, cut: BodyCut) -> None: ...


@runtime_checkable
class Sharer(Protocol):
    """A forwarder whose connection carries other requests at the same time."""

    def step_aside(self) -> None:
        """This one is to be held, and those behind it may go on."""


@dataclass
class Stalls:
    """A timeout is a reply that never comes, and only the client knows how long it will wait."""

    longest: float
    # For a write, where the clock can be moved.
    extra: float = 0
    # By a request's name: the seconds that its client sat out. It is not stalled again.
    sat_out: dict[str, float] = field(default_factory=dict)

    def seconds_for(self, send: Send) -> float:
        if send.name in self.sat_out:
            return 0
        return self.longest * (1 if send.exchange.writes else _SHARE_FOR_A_READ)


class Traffic:
    """It also counts a command's writes to files and SQLite, which come by way of the kernel.

    Args:
        watch: Says where the requests of a connection are recorded, and in which context.
        will_connect: Is told of a server that is about to get something that nobody judges.
    """

    def __init__(
        self,
        watch: Callable[[Wire], tuple[Context, Watch]],
        stalls: Stalls,
        guard: Guard,
        will_connect: Callable[[str, int], None] = lambda _host, _port: None,
    ) -> None:
        self.guard = guard
        self._watch = watch
        self._will_connect = will_connect
        self._stalls = stalls
        self._lock = threading.Lock()
        self._reads: set[str] = set()
        self._sent: Counter[object] = Counter()
        # The seconds that have passed for the command since a reading of our clock.
        self.since: Callable[[float], float] = lambda moment: time.monotonic() - moment
        self.waiters = Waiters()
        self.keyspace = Keyspace(lambda moment: self.since(moment))
        self._left_unanswered: Send | None = None
        # By whether it was to a store.
        self._latest_writes: dict[bool, Send] = {}
        # Gives another watch for a request that is no delivery's work.
        self.set_apart: Callable[[Ask, Watch], Watch | None] = lambda _request, _watch: None
        self.has_faults = False
        self.requests = 0
        # Those of them that did not come through the relay.
        self.local_writes = 0
        # The writes and model calls that are under way, and when there was last any such work.
        # A read counts only the first time, or a worker that polls would never be quiet.
        self.under_way = 0
        self.last_work = self.last_beat = time.monotonic()
        # When each write or model call began, by its name.
        self.work: dict[str, list[float]] = {}
        # What was published, which no store keeps, each with its store's name.
        self.messages: list[tuple[str, Change]] = []
        self.tool_work: list[ToolWork] = []
        # What passed through unseen, as phrases.
        self.unjudged: set[str] = set()
        # Why a request did not reach its service; and why the relay itself did not carry one.
        self.troubles: set[str] = set()
        self.failures: set[str] = set()
        # The variables and the proxied hosts that something was sent through.
        self.used: set[str] = set()
        # The servers whose HTTPS the relay tried to open; those for which the command refused its
        # certificate; and those that a reply came from.
        self.tunnelled: set[Upstream] = set()
        self.refusing: set[Upstream] = set()
        self.answering: set[Upstream] = set()

    @property
    def left_unanswered(self) -> Sender | None:
        """The process whose request a fault has struck, if that has not been sent again."""
        return self._left_unanswered.watch.sender if self._left_unanswered else None

    def has_written_since_the_fault(self, *, to_a_store: bool) -> bool:
        """Or else to a service."""
        struck, latest = self._left_unanswered, self._latest_writes.get(to_a_store)
        return struck is None or (latest is not None and latest.number > struck.number)

    def carry(
        self,
        channel: Channel[A],
        request: A,
        forwarder: Forwarder,
        client: Wire,
        *,
        is_routine: Callable[[], bool] = lambda: False,
    ) -> None:
        """`is_routine` is asked after a write. Such a one, as a heartbeat, is no sign of work."""
        work = work_behind(client)

        def watcher() -> tuple[Context, Watch]:
            context, watch = self._watch(client)
            if work:  # it is part of a tool's call
                context, of_the_call = work.watch()
                watch = of_the_call._replace(child=watch.child)
            apart = self.set_apart(request, watch)
            return (Context(), apart) if apart else (context, watch)

        self.carry_from(
            watcher,
            channel,
            request,
            forwarder,
            client,
            gives_up=partial(self.until_it_gives_up, client),
            begun=work.note_request if work else lambda _send: None,
            is_routine=is_routine,
        )

    def carry_from(
        self,
        watcher: Watcher,
        channel: Channel[A],
        request: A,
        forwarder: Forwarder,
        client: Waiting,
        *,
        gives_up: Callable[[Send], bool],
        begun: Callable[[Send], None],
        is_routine: Callable[[], bool] = lambda: False,
    ) -> None:
        """The same for a client of any kind. `gives_up` keeps it waiting, to see if it does."""
        with self.waiters.in_transit(), ExitStack() as working:
            working.enter_context(self._working())  # until it is known to be a mere read
            context, watch = watcher()
            if send := context.run(start_send, watch, channel, request):
                begun(send)
            if not (is_work := send is not None and self._is_work(send)):
                working.close()
            try:
                if send is None:
                    forwarder.forward(None)
                else:
                    context.run(self._carry, send, forwarder, client, gives_up)
            finally:
                if send and is_work and not (is_routine() or self._is_a_beat(send)):
                    self.last_work = time.monotonic()

    def _is_a_beat(self, send: Send) -> bool:
        """A bot whose work a fault holds up may say that it is typing for ever."""
        went_well = send.status == attr.SUCCESS and send is not self._left_unanswered
        if not (self.has_faults and went_well and send.exchange.idempotent):
            return False
        with self._lock:
            self._sent[same := (send.name, send.exchange.attributes.get(attr.IDENTITY_HASH))] += 1
            if is_a_beat := self._sent[same] > _MOST_BEFORE_A_BEAT:
                self.last_beat = time.monotonic()
        return is_a_beat

    def tool_calls(self) -> list[ToolCallOutcome]:
        return list(filter(None, (each.outcome() for each in list(self.tool_work))))

    def note_websocket(self, request: Request, client: Wire) -> Cut | None:
        """Record one that has been opened. Gives what its messages are to pass through."""
        context, watch = self._watch(client)
        if (send := context.run(start_send, watch, HTTP, request)) is None:
            return None
        self._is_work(send)
        context.run(send.replied, HTTPStatus.SWITCHING_PROTOCOLS.value, dict)
        context.run(send.end)
        return send.cut

    def pass_unjudged(
        self, client: Wire, to: Upstream, what: str, request: Request | None = None
    ) -> None:
        """Before something is passed on as it is. Without a `request`, it cannot be read."""
        self.unjudged.add(what)
        if request is not None:
            exchange = HTTP.describe(request, self.guard.rules, only_reads=False, captures=False)
            if exchange is None or not (exchange.writes or exchange.is_opaque):
                return
        self._watch(client)  # a crash that is due comes first
        self._will_connect(to.host, to.port)

    def begin(
        self, ask: StoreAsk, context: Context, watch: Watch, *, may_be_idle: bool
    ) -> EndOfWrite:
        """A write that the command makes by itself. It is not under way while it is open, since
        a worker may keep a file open for good. With `may_be_idle` it counts as a read does.
        """
        with self._working():
            if (send := context.run(start_send, watch, STORES, ask)) is None:
                return lambda _has_changed: None
            self._is_work(send, may_be_idle=True)
            with self._lock:
                self.local_writes += 1
            for wait in send.waits():
                with self.waiters.keeping_call(send):
                    context.run(wait.run)
                self.last_work = time.monotonic()  # the quiet meanwhile was the suite's doing
            try:
                if context.run(send.instead) is not None:
                    self.failures.add("a write to a file or to SQLite cannot be made to fail")
                    return lambda _has_changed: None
            except SimulatedCrash:
                self._left_unanswered = send
                raise
        return lambda has_changed: context.run(self._end, send, may_be_idle, has_changed)

    def _end(self, send: Send, may_be_idle: bool, has_changed: bool) -> None:
        with self._working():
            try:
                send.replied(CHANGED if has_changed else UNCHANGED, dict)
                if send.must_read_ahead:
                    send.after()
                send.end(is_whole=True)
            except SimulatedCrash:
                self._left_unanswered = send
                # The call that showed a child's write to be over may be one of the agent's own.
                if not (send.watch.child and send.watch.child.has_crashed):
                    raise
            finally:
                if has_changed and not may_be_idle:
                    self.last_work = time.monotonic()

    def _is_work(self, send: Send, *, may_be_idle: bool = False) -> bool:
        with self._lock:
            self.requests += 1
            is_work = send.exchange.kind != attr.READ and not may_be_idle
            if send.exchange.kind != attr.READ:
                self._latest_writes[send.channel is STORES] = send
            if self._left_unanswered and self._left_unanswered.name == send.name:
                self._left_unanswered = None
            if is_work:
                self.work.setdefault(send.name, []).append(time.monotonic())
                return True
            if send.name not in self._reads:
                self._reads.add(send.name)
                self.last_work = time.monotonic()
        return False

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock:
            self.under_way += 1
        try:
            yield
        finally:
            with self._lock:
                self.under_way -= 1

    def until_it_gives_up(self, client: Waiting, send: Send, stalls: Stalls | None = None) -> bool:
        stalls = stalls or self._stalls
        if not (seconds := stalls.seconds_for(send)):
            return False
        extra = stalls.extra if send.exchange.writes else 0
        with self.waiters.stalling(client, seconds, extra) as stall:
            while not client.has_ended(within=POLL_INTERVAL):
                if self.waiters.left_of(stall) < 0 and not client.has_ended():
                    is_whole = self.waiters.length_of(stall) == seconds + extra
                    stalls.sat_out[send.name] = seconds + extra if is_whole else seconds
                    return False
            return True

    def _carry(
        self, send: Send, forwarder: Forwarder, client: Waiting, gives_up: Callable[[Send], bool]
    ) -> None:
        try:
            for wait in send.waits():
                if isinstance(forwarder, Sharer):
                    forwarder.step_aside()
                with self.waiters.keeping(client):
                    wait.run()
            if (answer := send.instead()) is None:
                forwarder.forward(send)
                if send.must_read_ahead and (answer := send.after()) is None:
                    forwarder.release()
                send.end(is_whole=True)
        except SimulatedCrash:
            self._left_unanswered = send
            raise Hangup from None
        except Exception as error:
            send.end(error)
            raise
        finally:
            self._note_if_cut(send)
        if answer is not None and not send.at_end.get(attr.REPLAYED) and not send.was_answered:
            self._left_unanswered = send
        if answer is Break.TIMEOUT:
            with self._working():
                gave_up = gives_up(send)
                self.last_work = time.monotonic()
            if not gave_up:
                answer = send.channel.failure(str(HTTPStatus.GATEWAY_TIMEOUT.value))
        if answer is Break.CLOSED:
            raise ConnectionAbortedError  # upon which the connection is closed in the usual way
        if isinstance(answer, Break):
            raise Hangup
        if isinstance(send.cut, BodyCut) and answer is not None:
            assert isinstance(forwarder, Cutter)
            try:
                forwarder.answer_in_part(answer, send.cut)
            finally:
                self._note_if_cut(send)
        elif answer is not None:
            forwarder.answer(answer)

    def _note_if_cut(self, send: Send) -> None:
        if send.cut and send.cut.ending:
            self._left_unanswered = send
