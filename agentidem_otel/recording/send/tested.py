"""What a test adds to a send: faults, the guard, the stand-in and a model's replayed turns."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, cast

from ... import attributes as attr
from ...channels.channel import A, Channel, Exchange
from ...channels.guard import Stopped
from ...channels.messages import Answer, Ask, Headers, Reply
from ...channels.model_replay import MAX_REPLY, ModelReplay
from ...channels.substitute import Answerer, Given
from ...contract.canonical import digest, encodable
from ...contract.shapes import shape_of
from ...outcomes import app_frames
from ..attempt import Attempt
from ..strike import Strike, take_strike
from ..unseen import never_raises
from ..waiting import Wait
from ..watch import Watch, is_unwatched
from .recorded import Send, enclosing_attempt


def check_with_guard(
    watch: Watch, channel: Channel[A], request: A, exchange: Exchange | None
) -> Answerer | None:
    if watch.guard is not None:
        try:
            return watch.guard.check(
                channel, request, exchange, is_recorded=watch.tracer is not None
            )
        except Stopped:
            if watch.invocation is not None:
                watch.invocation.killed = True
            raise
    return None


class SendUnderTest(Send):
    # Once `after` is called, if the reply was no larger than `MAX_REPLY`.
    whole_reply: Reply | None = None
    _answerer: Answerer | None = None
    _strike: Strike[Answer] | None = None
    _listener: Callable[[Reply], None] | None = None
    _is_late = _ids_prove_nothing = False

    def __init__(
        self,
        watch: Watch,
        channel: Channel[Any],
        request: Ask,
        exchange: Exchange,
        describe_again: Callable[[], Exchange | None],
        attempt: Attempt | None,
        answerer: Answerer | None,
    ) -> None:
        self._answerer, attributes = answerer, exchange.attributes
        if answerer is not None:
            request.send_again = lambda: answerer(None).reply
            attributes[attr.STOOD_IN] = True
        if watch.run is not None:
            attributes.update(watch.run.labels)
            attributes[attr.SHAPE] = digest(encodable(shape_of(channel.outline(request))))[:16]
            if request.send_again is None:
                attributes[attr.CAN_BE_RESENT] = False
            if watch.child is not None:
                attributes[attr.CHILD] = watch.child.process
            if frames := list(app_frames(sys._getframe())):
                attributes[attr.CODE_FILE] = frames[0].f_code.co_filename
                attributes[attr.CODE_LINE] = frames[0].f_lineno or 0
                callers = [f"{each.f_code.co_qualname}:{each.f_lineno}" for each in frames]
                attributes[attr.CALL_SITE] = digest(" ".join(callers))[:16]
        super().__init__(watch, channel, request, exchange, describe_again, attempt)
        self._strike = take_strike(self)

    @classmethod
    def strike(cls, send: Send) -> SendUnderTest:
        """An injector in the app's own provider shows itself only once the span has started."""
        send.__class__ = cls
        struck = cast(SendUnderTest, send)
        struck._strike = take_strike(struck)
        return struck

    @property
    def must_read_ahead(self) -> bool:  # type: ignore[override]
        return self._strike is not None and self._strike.needs_reply

    @property
    def is_stood_in(self) -> bool:  # type: ignore[override]
        return self._answerer is not None

    @property
    def _is_guarded(self) -> bool:
        """Its reply could show that the service is live."""
        return self.watch.guard is not None and self.exchange.kind in (attr.READ, attr.WRITE)

    @property
    def _is_a_model_under_test(self) -> bool:
        return self.watch.run is not None and self.exchange.kind == attr.MODEL

    def _model_replay(self) -> ModelReplay | None:
        is_model_call = self.exchange.kind == attr.MODEL
        # A streamed body has not been read yet, so nothing says what it asks.
        is_known = is_model_call and not self.request.body.is_streamed
        return self.watch.clients.model_replay if is_known else None

    def waits(self) -> Iterable[Wait]:
        return self._strike.waits() if self._strike else ()

    def instead(self) -> Answer | None:
        if self._strike is not None and (answer := self._strike.instead()) is not None:
            if isinstance(answer, BaseException):
                raise answer
            return answer
        if self._answerer is not None:
            return self._stand_in(self._answerer)
        replay = self._model_replay()
        if replay and (known := replay.look_up(self.channel.content_hash(self.request))):
            if name := self.channel.status_attribute:
                self.at_end[name] = known.status
            self._note_form(known)
            self.at_end[attr.REPLAYED] = True
            self.whole_reply = known
            self._note_tool_call(known)
            answer = self.after() if self.must_read_ahead else None
            self.finish(attr.SUCCESS, attr.RECEIVED)
            return answer or known
        self._note_flight(is_under_way=True)
        return None

    def note_whole_body(self) -> None:
        self._note_streamed_body()
        self._answerer = check_with_guard(self.watch, self.channel, self.request, self.exchange)
        if self._answerer is None and self.watch.guard:  # its body is spent, so it cannot go out
            self.watch.guard.refuse_unanswered(self.name)

    def _ask(self, answerer: Answerer, scenario: str | None) -> Given:
        try:
            given = answerer(scenario)
        except Exception as error:  # the agent must not take it for the service's
            if self.watch.guard is not None:
                self.watch.guard.refuse(f"The stand-in could not answer {self.name}: {error}")
            raise
        self._is_late = True
        self.replied(given.reply.status, lambda: given.reply.headers)
        self.received(given.reply.body)
        if given.open_to:
            self.at_end[attr.OPEN_TO] = given.open_to
        if given.items is not None:
            self.at_end[attr.ITEM_HASHES] = " ".join(given.items)
        if given.effect_id:
            super()._note_effect_id(given.effect_id)
        self._ids_prove_nothing = given.is_unsure_of_its_key and attr.KEY_HASH in self._at_start
        return given

    def _stand_in(self, answerer: Answerer) -> Answer:
        given = self._ask(answerer, self._strike.scenario if self._strike else None)
        answer = self.after() if self.must_read_ahead else None
        self.was_answered = answer is None
        self.end(is_whole=True)
        return answer or given.reply

    def _note_flight(self, *, is_under_way: bool) -> None:
        if self.watch.run is not None and self.exchange.kind != attr.STORE:
            self.watch.run.note_flight(self.request, is_under_way)

    def after(self) -> Answer | None:
        if self._reply is not None and self.wants_body:
            self.whole_reply = replace(self._reply, body=b"".join(self._pieces))
        self.read_reply()
        # A refusal has no effect to hide.
        answer = self._strike.after() if self._strike and self.status != attr.FAILED else None
        if isinstance(answer, BaseException):
            self.finish(self.status, attr.LOST, answer)
            raise answer
        if answer is not None:
            self.finish(self.status, attr.LOST)
        return answer

    @never_raises
    def replied(self, status: int, headers: Callable[[], Headers]) -> None:
        self._note_flight(is_under_way=False)
        super().replied(status, headers)

    def _awaits_more(self, status: int, headers: Callable[[], Headers]) -> bool:
        """All of it is kept for a replay, a tape or a fault, and else what may say something."""
        exchange, guard = self.exchange, self.watch.guard
        head = Reply(status=status, headers=headers())
        if self.watch.run is not None:
            self._note_form(head)
        if guard and guard.substitute and self._answerer is None:
            self._listener = guard.substitute.listener_for(self.channel, self.request, exchange)
        is_for_a_fault = self.must_read_ahead and exchange.kind != attr.STORE
        may_be_live = self._is_guarded and "json" in head.headers.get("content-type", "")
        if self._listener or is_for_a_fault or self._is_a_model_under_test or self._model_replay():
            self._reply, self._room, self.wants_body = head, MAX_REPLY, True
        elif exchange.writes or exchange.teaches or may_be_live:
            self._reply, self.wants_body = head, self.channel.body_may_tell(head)
        return self.wants_body or self.must_read_ahead or self._is_late

    def _note_form(self, head: Reply) -> None:
        if form := self.channel.form_of(self.request, self.exchange, head):
            self.at_end[attr.REPLY_FORM] = form
        self.cut = self._strike.cut_for(head, form) if self._strike else None

    @never_raises
    def end(self, error: BaseException | None = None, *, is_whole: bool = False) -> None:
        replay, reply = self._model_replay(), self._reply
        if self._is_open and replay and reply and self.wants_body:
            reply.body = b"".join(self._pieces)
            asked = self.channel.content_hash(self.request)
            replay.learn(asked, reply, is_whole=is_whole and error is None)
        super().end(error)

    def _read(self, reply: Reply) -> None:
        if self._listener and self._room >= 0:
            self._listener(reply)
        if self.watch.guard and self._is_guarded:
            self.watch.guard.note_reply(self.request.host, reply)
        self._note_tool_call(reply)
        super()._read(reply)

    def _note_tool_call(self, reply: Reply) -> None:
        asked = self.channel.turn_request(self.request) if self._is_a_model_under_test else None
        if asked and (turn := asked.turn_in(reply)) and turn.calls:
            self.at_end[attr.CALLS_A_TOOL] = True

    def _note_effect_id(self, effect_id: str) -> None:
        if not self._ids_prove_nothing:
            super()._note_effect_id(effect_id)

    def finish(self, status: str, observation: str, error: BaseException | None = None) -> None:
        if self._is_open:
            self._note_flight(is_under_way=False)
        super().finish(status, observation, error)

    def deliver_by_itself(self) -> None:
        """Send it on a connection of its own, and note the reply. The send stays open."""
        assert self.request.send_again is not None
        if self._answerer is not None:
            self._ask(self._answerer, None)
            self.read_reply()
            return
        self._is_late = True
        self._note_flight(is_under_way=True)
        token = is_unwatched.set(True)
        try:
            reply = self.request.send_again()
        finally:
            is_unwatched.reset(token)
        self.replied(reply.status, lambda: reply.headers)
        self.received(reply.body)
        self.read_reply()

    def copy(self) -> SendUnderTest:
        """A second send of the same request, which the client knows nothing of."""
        return SendUnderTest(
            self.watch,
            self.channel,
            self.request,
            self._describe_again() or self.exchange,
            self._describe_again,
            enclosing_attempt(self.watch),
            self._answerer,
        )
