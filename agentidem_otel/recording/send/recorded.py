"""A send's span: what the request was, and what its reply says of it."""

from __future__ import annotations

import itertools
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import NoOpTracer

from ... import attributes as attr
from ...attributes import Attributes
from ...channels.channel import Channel, Exchange, id_attributes
from ...channels.cuts import Cut
from ...channels.messages import MAX_BODY, Answer, Ask, Headers, Reply, decoded
from ...outcomes import NEVER_RAN, Outcome, SentRequests, app_frame
from ..attempt import Attempt, current_attempt
from ..background import Job, Pending, aside
from ..ledger import process_ledger
from ..spans import end_span, start_span, with_text_made_aside
from ..unseen import never_raises
from ..waiting import Wait
from ..watch import Watch

# Reading a reply, or copying a piece of a request, takes a millisecond or so up to this size.
_QUICK_TO_READ = 1 << 15
_QUICK_TO_COPY = 1 << 18

_numbers = itertools.count()
# The latest reading of a reply that says what later requests mean. Those wait for it.
lessons: deque[Pending] = deque(maxlen=1)


def enclosing_attempt(watch: Watch) -> Attempt | None:
    attempt = current_attempt.get()
    if attempt is None or attempt.operation.kind == attr.COMMIT:
        return None
    # A task keeps the context in which it was started, for all the work that it is given later.
    is_its_job = attempt.operation.kind == attr.WRITE and attempt.invocation is watch.invocation
    return attempt if is_its_job or not attempt.has_ended else None


class Send:
    """One that is only recorded. `SendUnderTest` adds the faults and the stand-in."""

    status = attr.UNKNOWN
    # Whether the hook is to pass on the pieces of the reply's body.
    wants_body = False
    # Its client is async, so large data is left to another thread.
    works_aside = False
    # That thread's reading of the reply, which ends the send.
    reading: Pending | None = None

    # A fault is waiting for the whole reply, and `after` is to be called.
    must_read_ahead = False
    # No connection to its service may be made.
    is_stood_in = False
    # The client was given the substitute's own reply, and not a fault's.
    was_answered = False
    # Once the head of the reply has come.
    cut: Cut | None = None

    _reply: Reply | None = None
    _room = MAX_BODY
    _replied_at: int | None = None
    # The size of its streamed body when it was last described.
    _described_at: int | None = None

    def __init__(
        self,
        watch: Watch,
        channel: Channel[Any],
        request: Ask,
        exchange: Exchange,
        describe_again: Callable[[], Exchange | None],
        attempt: Attempt | None,
    ) -> None:
        self.watch = watch
        self.channel = channel
        self.request = request
        self.exchange = exchange
        self.attempt = attempt
        self.number = next(_numbers)
        self.at_end: Attributes = {}
        self._describe_again = describe_again
        self._pieces: list[bytes] = []
        self._is_open = [True]
        self._at_start = attributes = exchange.attributes
        self.name: str = attributes[attr.NAME]
        writes, tracer, parent = exchange.writes, watch.tracer, None
        assert tracer is not None
        if watch.invocation is not None:
            watch.invocation.enrol_request(attributes, writes=writes)
        # One that gets no span would leave a gap, as a lost span does.
        if writes and type(tracer) is not NoOpTracer:
            (watch.run.ledger if watch.run else process_ledger).enter(attributes)
        if attempt is not None:
            attributes[attr.IN_OPERATION] = True
            self._take_declared_key(attributes)
            self.set_status(attr.UNKNOWN)
            # Directly under its operation, whatever spans other instrumentations have put between.
            parent = trace.set_span_in_context(attempt.span)
        elif writes and (caller := app_frame(sys._getframe(1))):
            attributes[attr.CODE_FILE] = caller.f_code.co_filename
            attributes[attr.CODE_LINE] = caller.f_lineno or 0
        self.span = start_span(tracer, self.name, attributes, parent)

    @property
    def is_idempotent(self) -> bool:
        return self.exchange.idempotent

    @never_raises
    def identity_if_it_holds(self, key: str) -> str | None:
        is_sent = self.channel.carries(self.request, key)
        return self.exchange.attributes.get(attr.IDENTITY_HASH) if is_sent else None

    def _take_declared_key(self, attributes: Attributes) -> None:
        """A service may deduplicate on a field of any name, so a declared key counts anywhere."""
        key = self.attempt.declared_key if self.attempt and self.exchange.writes else None
        if key and attr.KEY_HASH not in attributes and self.channel.carries(self.request, key):
            attributes |= id_attributes(key, attr.KEY, attr.KEY_HASH)
            attributes[attr.KEY_PLACE] = attr.ELSEWHERE

    def waits(self) -> Iterable[Wait]:
        """What must be seen through before it is sent. If one raises, call `failed`."""
        return ()

    def instead(self) -> Answer | None:
        """What the client gets without anything being sent. The send is then taken care of."""
        return None

    def after(self) -> Answer | None:
        """What the client gets in place of the reply, which has been read to its end."""
        return None

    def note_whole_body(self) -> None:
        """For one that is stood in, once the hook has read its streamed body."""

    def injected(self, error: BaseException) -> BaseException:
        """Mark the error that the hook raises for a `Break`."""
        # Never "it did not run": the agent's own code must not be able to tell.
        setattr(error, NEVER_RAN, False)
        return error

    @never_raises
    def sending(self, piece: bytes) -> None:
        """A piece of a streamed body."""
        self.request.body.add(piece)

    async def sending_async(self, piece: bytes) -> None:
        if self.works_aside and len(piece) > _QUICK_TO_COPY:
            await aside(partial(self.sending, piece))
        else:
            self.sending(piece)

    async def sent(self) -> None:
        """Do ahead, in another thread, what `replied` or `failed` would do for a large stream."""
        if self.works_aside and self.request.body.is_streamed and self.request.is_large:
            await aside(self._note_streamed_body)

    @never_raises
    def _note_streamed_body(self) -> None:
        """A streamed body is known only once it has gone."""
        size = len(self.request.body)
        if not self.exchange.writes or size == self._described_at:
            return
        if (described := self._describe_again()) is None:
            return
        # A write that turns out to be none has its place in the ledger all the same.
        self.exchange = described
        self._take_declared_key(described.attributes)
        self.at_end |= described.attributes | {attr.NAME: self.name}
        self._described_at = size  # only now, since a cancelled task does not wait for `sent`

    @never_raises
    def failed(self, error: BaseException, *, was_sent: bool = True) -> None:
        """No reply came. Without `was_sent`, the service cannot have got the whole request."""
        if self.request.body.is_streamed:
            self._note_streamed_body()
        if was_sent and self.exchange.writes:
            self.finish(attr.UNKNOWN, attr.LOST, error)
        else:
            self.finish(attr.FAILED, attr.FAILED, error)

    async def failed_async(self, error: BaseException, *, was_sent: bool) -> None:
        fail = partial(self.failed, error, was_sent=was_sent)
        if self.works_aside:
            await with_text_made_aside(error, fail, first=self.sent)
        else:
            fail()

    @never_raises
    def replied(self, status: int, headers: Callable[[], Headers]) -> None:
        """The head of the reply has come. Unless `wants_body` is then true, the send has ended."""
        if self.request.body.is_streamed:
            self._note_streamed_body()
        self._replied_at = time.time_ns()
        if name := self.channel.status_attribute:
            self.at_end[name] = status
        if self.exchange.writes:
            self._note(self.channel.outcome_of(status))
        else:
            self.status = attr.SUCCESS if status < 400 else attr.FAILED
        if not self._awaits_more(status, headers):
            self.end()
        elif self.watch.invocation is not None:
            self.watch.invocation.unread_replies[id(self)] = self.end

    def _awaits_more(self, status: int, headers: Callable[[], Headers]) -> bool:
        # Copying the headers takes time, and most reads have no use for them.
        if self.exchange.writes or self.exchange.teaches:
            self._reply = head = Reply(status=status, headers=headers())
            self.wants_body = self.channel.body_may_tell(head)
        return self.wants_body

    def received(self, piece: bytes) -> None:
        """A piece of the reply's body, without its transfer encoding."""
        if self.wants_body:
            self._room -= len(piece)
            if self._room < 0:
                self.wants_body, self._pieces = False, []
                return
            self._pieces.append(bytes(piece))
            # Not only at the end, since a client acts on an event while its stream is still open.
            if self.exchange.teaches and (head := self._reply):
                learn = partial(self._learn, head, self._pieces, len(self._pieces))
                if self.works_aside and self._is_slow_to_read():
                    lessons.append(Job(learn))
                else:
                    learn()

    @never_raises
    def _learn(self, head: Reply, pieces: list[bytes], count: int) -> None:
        reply = Reply(status=head.status, headers=head.headers, body=b"".join(pieces[:count]))
        self.channel.learn(self.request, reply)

    def _is_slow_to_read(self) -> bool:
        if self._reply is None:
            return False
        if self.request.body.size + MAX_BODY - self._room > _QUICK_TO_READ:
            return True
        headers = self._reply.headers
        return "content-encoding" in headers and (
            decoded(b"".join(self._pieces), headers, _QUICK_TO_READ) is None
        )

    @never_raises
    def end(self, error: BaseException | None = None, *, is_whole: bool = False) -> None:
        """The body was read, or closed, or `error` broke it off. Only the first call counts."""
        if not self._is_open or self.reading:
            return
        if self.works_aside and self._is_slow_to_read():
            self.wants_body = False
            self.reading = Job(partial(never_raises(Send._end), self, error))
            if self.attempt is not None:
                self.attempt.reading = self.reading
        else:
            self._end(error)

    def _end(self, error: BaseException | None) -> None:
        self.read_reply()
        lost = error is not None and self.status == attr.SUCCESS
        self.finish(self.status, attr.LOST if lost else attr.USUAL_OBSERVATION[self.status], error)

    @never_raises
    def read_reply(self) -> None:
        """Take the status and the effect id from as much of the reply as has come."""
        reply, self._reply = self._reply, None
        if reply is not None:
            reply.body, self._pieces = b"".join(self._pieces), []
            self._read(reply)

    def _read(self, reply: Reply) -> None:
        if not self.exchange.writes:
            return
        reading = self.channel.read(self.request, self.exchange, reply)
        self._note(reading.outcome)
        if reading.effect_id:
            self._note_effect_id(reading.effect_id)
        if reading.figures:
            self.at_end[attr.REPLY_FIGURES] = reading.figures
        if reading.ignores_key:
            self.at_end[attr.KEY_PLACE] = attr.ELSEWHERE
        if reading.replayed:
            self.at_end[attr.REPLAYED] = True

    def _note_effect_id(self, effect_id: str) -> None:
        self.at_end |= id_attributes(effect_id, attr.EFFECT_ID, attr.EFFECT_ID_HASH)

    def _note(self, outcome: Outcome) -> None:
        if outcome.basis:
            self.at_end[attr.BASIS] = outcome.basis
        self.set_status(outcome.status)

    def set_status(self, status: str) -> None:
        self.status = status
        attempt = self.attempt
        if attempt is not None and self.exchange.writes and not attempt.has_ended:
            attempt.requests = attempt.requests or SentRequests()
            attempt.requests.note(self)

    def finish(self, status: str, observation: str, error: BaseException | None = None) -> None:
        try:
            self._is_open.pop()  # in one step, since the seal may end it from another thread
        except IndexError:
            return
        self.wants_body = False
        self.set_status(status)
        self.at_end[attr.STATUS] = status
        self.at_end[attr.OBSERVATION] = observation
        if self.watch.invocation is not None:
            self.watch.invocation.unread_replies.pop(id(self), None)
        # The app may read the body much later, and the request was over when the head came.
        end_span(self.span, self._at_start, self.at_end, error, end_time=self._replied_at)
