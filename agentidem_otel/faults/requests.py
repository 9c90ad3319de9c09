"""What a fault does to a request: its client meets a broken connection, or an error's reply."""

import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from .. import attributes as attr
from ..channels.channel import RESET, TOO_MANY_REQUESTS
from ..channels.cuts import BodyCut, Cut, Cutting, SocketCut
from ..channels.http import Request
from ..channels.messages import Answer, Break, Reply
from ..contract.errors import SimulatedCrash
from ..outcomes import library_call
from ..recording.send import SendUnderTest
from ..recording.waiting import Wait, WaitUntil
from . import backoff, mcp
from .plan import FaultPlan, PlannedFault
from .scenarios import Effect
from .strike import BaseStrike

# An outage ends after this many resends or seconds, since a client may never give up.
MAX_RESENDS = 12
MAX_SECONDS = 10.0

_CANNOT_RESEND = "This request is streamed, or goes through a proxy, so it cannot be sent again."
_CANNOT_KILL = (
    "The request came from no running process that the suite had started, as it does from a "
    "container, so nothing could be killed. Leave this scenario out, or run the program directly."
)
_NO_CHILD = (
    "The write came from no child process that the agent had started in this run, so none was "
    "killed. Start the program inside the agent, or leave this scenario out."
)


@dataclass(eq=False, kw_only=True)
class Struck:
    """A request that a fault has failed, and that its client may resend."""

    fault: PlannedFault
    request: tuple[object, ...]
    # While this call lasts, the error has not reached the agent.
    call: object
    at: float

    def goes_on(self, plan: FaultPlan) -> bool:
        in_time = plan.since(self.at) < MAX_SECONDS
        return self.fault.scenario.resends_fail and in_time and self.fault.resends <= MAX_RESENDS


class RequestStrike(BaseStrike[Answer]):
    def __init__(
        self, plan: FaultPlan, fault: PlannedFault | None, struck: list[Struck], send: SendUnderTest
    ) -> None:
        backoff.keep_waits()
        self._send, self._struck, self._request = send, struck, _fingerprint(send)
        self._is_resend = False
        if earlier := self._struck_before():
            earlier.fault.resends += 1
            if fault is None and earlier.goes_on(plan):
                fault, self._is_resend = earlier.fault, True
                send.span.set_attributes(fault.labels)
            else:
                struck.remove(earlier)
        self._failure = (fault and plan.failure_of(fault)) or RESET
        super().__init__(plan, fault, send.name, send.watch.invocation)
        self.needs_reply |= bool(self.fault and self.fault.scenario.by_the_stand_in)
        if fault and fault.scenario.cuts:  # not before the head shows that the reply has an end
            self.needs_reply = False

    def _struck_before(self) -> Struck | None:
        """The fault whose request this one repeats, with none of the agent's code between."""
        call = _call_behind(self._send) if self._struck else None
        for each in list(self._struck):
            if each.call != call:
                continue
            if each.request == self._request:
                return each
            if self._send.exchange.kind != attr.READ:  # the library has moved on
                self._struck.remove(each)
        return None

    def effect_of(self, fault: PlannedFault) -> Effect:
        """In an outage only the first send of a write gets through, which is the worst case."""
        is_turned_away = self._is_resend or self._failure == TOO_MANY_REQUESTS
        acts = self._send.exchange.kind in (attr.WRITE, attr.STORE)
        if fault.scenario.resends_fail and (is_turned_away or not acts):
            return Effect.NEVER_HAPPENS
        return fault.scenario.effect

    def obstacle(self) -> str | None:
        needs_resending = self.effect in (Effect.HAPPENS_LATE, Effect.HAPPENS_TWICE)
        return _CANNOT_RESEND if needs_resending and not self._send.request.send_again else None

    def lands(self, late_write: Wait) -> bool:
        """Only before one of its own name: any other request may be a look for it."""
        is_namesake = isinstance(late_write, _LateRequest) and late_write.name == self.name
        return is_namesake and self._send.exchange.writes

    def waits(self) -> Iterator[Wait]:
        yield from super().waits()
        if (fault := self.fault) and self.effect is Effect.HAPPENS_TWICE:
            fault.fired = True
            copy = self._send.copy()
            copy.span.set_attribute(attr.FAULT_SCENARIO, fault.scenario.name)
            yield _LateRequest(fault, copy)

    def _fail(self, fault: PlannedFault) -> Answer | SimulatedCrash | None:
        if not fault.scenario.by_the_stand_in:
            return super()._fail(fault)
        fault.fired = self._send.at_end.get(attr.OPEN_TO) == fault.scenario.name
        return None

    def cut_for(self, head: Reply, form: str) -> Cut | None:
        plan, request, before = self.plan, self._send.request, self.plan.writes_begun
        cutting = None
        if form and self.fault and self.fault.scenario.cuts:
            cutting = Cutting(
                by_reset=self._failure != Break.CLOSED.value,
                has_written=lambda: plan.writes_begun > before,
                fire=self._fire_the_cut,
            )
            self.needs_reply = form == attr.BODY
        if form == attr.WEBSOCKET:
            owed = plan.owed.setdefault((request.host, request.port), [])
            return SocketCut(cutting, owed) if cutting or owed else None
        return BodyCut(cutting, head, self._send.exchange.kind) if cutting else None

    def _fire_the_cut(self) -> None:
        assert self.fault is not None
        self.fault.fired = True
        backoff.skip_next_wait(of_retry_libraries=False)
        self._send.read_reply()
        self._send.at_end[attr.ERROR_TYPE] = "reply cut"
        self._send.finish(self._send.status, attr.LOST)

    def after(self) -> Answer | SimulatedCrash | None:
        if self._send.cut is None:
            return super().after()
        self._fire_the_cut()  # now, since many callers never read a body
        return None

    def end_unstarted(self, answer: object) -> None:
        self._send.at_end[attr.STARTED] = False
        self._send.finish(attr.FAILED, attr.FAILED)

    def late_write(self, fault: PlannedFault, answer: object, body: object) -> Wait:
        return _LateRequest(fault, self._send)

    def crash(self) -> str | None:
        if self.fault and self.fault.scenario.kills_a_child:
            if (child := self._send.watch.child) is None:
                return _NO_CHILD
            child.crash()
            return None
        if (sender := self._send.watch.sender) is None:
            return super().crash()
        return None if sender.crash() else _CANNOT_KILL

    def failure(self, fault: PlannedFault) -> Answer:
        send, name = self._send, self._failure
        if not self._is_resend and send.exchange.kind != attr.STORE:
            call, now = _call_behind(send), time.monotonic()
            self._struck.append(Struck(fault=fault, request=self._request, call=call, at=now))
        backoff.skip_next_wait(of_retry_libraries=fault.scenario.resends_fail)
        answer = send.channel.failure(name)
        is_a_break = isinstance(answer, Break)
        send.at_end[attr.ERROR_TYPE] = f"connection {name}" if is_a_break else name
        is_over_http = isinstance(send.request, Request)
        if answer is Break.TIMEOUT and send.exchange.protocol == "json-rpc" and is_over_http:
            return mcp.time_out_the_call() or answer
        return answer


def _call_behind(send: SendUnderTest) -> object:
    """The agent's call into its client. Of another process, only its delivery is known."""
    sender = send.watch.sender
    return (sender, send.watch.invocation) if sender else library_call(sys._getframe())


def _fingerprint(send: SendUnderTest) -> tuple[object, ...]:
    attributes = send.exchange.attributes
    if send.exchange.kind == attr.MODEL:
        return send.name, send.request.body.digest()
    # A streamed body has no identity yet. A fresh key makes a request a new one to the service.
    return send.name, attributes.get(attr.IDENTITY_HASH), attributes.get(attr.KEY_HASH)


class _LateRequest:
    """Reaches the service with nobody waiting for its reply.

    It is sent from another thread, since the service may be running on the caller's event loop.
    """

    def __init__(self, fault: PlannedFault, send: SendUnderTest) -> None:
        self.name, self.request = send.name, send.request
        self._fault = fault
        self._send = send
        self._done = threading.Event()
        if send.watch.invocation is not None:
            send.watch.invocation.operation_began()

    def run(self) -> None:
        self._start().run()

    async def run_async(self) -> None:
        await self._start().run_async()

    def _start(self) -> WaitUntil:
        threading.Thread(target=self._deliver, daemon=True).start()
        return WaitUntil(self._done.is_set)

    def _deliver(self) -> None:
        send = self._send
        try:
            send.deliver_by_itself()
            send.finish(send.status, attr.FAILED if send.status == attr.FAILED else attr.LOST)
        except Exception as error:
            self._fault.fail("its request could not be sent", error)
            send.failed(error)
        finally:
            if send.watch.invocation is not None:
                send.watch.invocation.operation_ended()
            self._done.set()
