"""What a model does after a tool's error: it repeats the call once, under a new id."""

from typing import NamedTuple

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from agentidem_otel import attributes as attr
from agentidem_otel.channels.channel import Exchange
from agentidem_otel.channels.model_turns import Conversation, ToolCall, Turn
from agentidem_otel.faults.scenarios import SCENARIOS, Effect


class _Ended(NamedTuple):
    invocation: object
    name: str
    identity: object
    has_raised: bool


class Stubborn(SpanProcessor):
    """It watches the run's spans, since most frameworks pass an error on as ordinary text.

    Tell `gave` of each turn that the agent is given, and ask `repeat` before choosing the next.
    """

    def __init__(self) -> None:
        self._ended: list[_Ended] = []
        # By the reply's id.
        self._turns: dict[str, Turn] = {}
        # How much had ended when a call was given: by its id, and by its invocation and tool.
        self._given_at: dict[object, int] = {}
        self._repeats: set[str] = set()
        # By their ids: the open spans, but for the late writes that already count as failed.
        self._open: dict[int, ReadableSpan] = {}

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        self._open[span.context.span_id] = span

    def on_end(self, span: ReadableSpan) -> None:
        was_open = self._open.pop(span.context.span_id, None) is not None
        self._note_late_writes()
        if was_open or (span.attributes or {}).get(attr.OBSERVATION) == attr.RECEIVED:
            self._note(span)

    def _note_late_writes(self) -> None:
        """Such a write's caller has its error long before the span ends."""
        for span_id, span in list(self._open.items()):
            scenario = SCENARIOS.get(str((span.attributes or {}).get(attr.FAULT_SCENARIO)))
            is_late = scenario is not None and scenario.effect is Effect.HAPPENS_LATE
            if is_late and self._open.pop(span_id, None) is not None:
                self._note(span)

    def _note(self, span: ReadableSpan) -> None:
        facts = span.attributes or {}
        kind = facts.get(attr.REQUEST_KIND, facts.get(attr.KIND))
        if kind not in (attr.READ, attr.WRITE, attr.STORE, attr.COMMIT):
            return
        # A look-up that finds nothing may fail, and is no error of its tool's. Nor is a store's
        # exchange that changes nothing, such as the opening of a lock file.
        counts = kind not in (attr.READ, attr.STORE) or attr.FAULT_SCENARIO in facts
        has_raised = counts and facts.get(attr.OBSERVATION) != attr.RECEIVED
        # The operation around it says what came of it.
        if not facts.get(attr.IN_OPERATION):
            invocation, identity = facts.get(attr.INVOCATION_ID), facts.get(attr.IDENTITY_HASH)
            self._ended.append(_Ended(invocation, span.name, identity, has_raised))

    def gave(self, turn: Turn, exchange: Exchange) -> None:
        self._turns[turn.id] = turn
        invocation = exchange.attributes.get(attr.INVOCATION_ID)
        for call in turn.calls:
            self._given_at[call.id] = self._given_at[invocation, call.name] = len(self._ended)

    @property
    def has_repeated(self) -> bool:
        return bool(self._repeats)

    def is_a_repeat(self, turn: Turn) -> bool:
        return bool(turn.calls) and all(x.id in self._repeats for x in turn.calls)

    def repeat(self, conversation: Conversation, exchange: Exchange) -> tuple[ToolCall, ...]:
        """The calls of the last turn that have failed, under new ids; none if it was a repeat."""
        *earlier, last = conversation.turns or [self._turns.get(conversation.previous, Turn())]
        # Some clients drop Gemini's ids, and then a repeat is known only by its likeness.
        is_alike = bool(earlier) and all(not x.id and x in earlier[-1].calls for x in last.calls)
        if is_alike or self.is_a_repeat(last):
            return ()
        calls, results = last.calls, conversation.results
        failed = [x for x in calls if results.get(x.id, results.get(x.name))]
        if calls and not failed and (names := self._raised_since(calls[0], exchange)):
            failed = [x for x in calls if x.name in names] or list(calls)
        again = tuple(x.anew() for x in failed if x.name in conversation.tools)
        self._repeats.update(x.id for x in again)
        return again

    def _raised_since(self, call: ToolCall, exchange: Exchange) -> set[str]:
        """Less what a retry has since made good."""
        self._note_late_writes()
        invocation = exchange.attributes.get(attr.INVOCATION_ID)
        start = self._given_at.get(call.id or (invocation, call.name), len(self._ended))
        since = (x for x in self._ended[start:] if x.invocation == invocation)
        return {x.name for x in {(x.name, x.identity): x for x in since}.values() if x.has_raised}
