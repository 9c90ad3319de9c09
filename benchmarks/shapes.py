"""Spans of other shapes than the usual traffic, each with a known answer."""

import json
from collections.abc import Iterator

from .generate import DUPLICATE_RATE, Generator
from .otlp_text import escaped, text
from .recorded import SET_UPS, Recorded
from .shop import REFUND


class HotIdentity(Generator):
    """Every write has the same name and identity, and a key of its own."""

    def _trace(self) -> Iterator[str]:
        self._begin_trace()
        self.truth.duplicates = 1
        for _ in range(100):
            yield self._attempt(self._new_write(REFUND, "pay_hot", fresh_key=True))
        yield self._seal()


class GiantTrace(Generator):
    """One invocation holds every span."""

    def spans(self, at_least: int) -> Iterator[str]:
        self._length = at_least
        return super().spans(at_least)

    def _trace(self) -> Iterator[str]:
        self._begin_trace()
        while self.truth.spans < self._length:
            yield self._read()
            yield from self._write()
            self._let_writes_repeat()
        yield self._seal()


class ToolSpans(Generator):
    """One span in ten is a GenAI tool span of `refund`, with none of this project's attributes."""

    def _trace(self) -> Iterator[str]:
        self._begin_trace()
        for _ in range(self._rng.randint(4, 36)):
            if self._rng.random() >= self._operation_share:
                yield self._other()
            elif self._earlier_writes and self._rng.random() < DUPLICATE_RATE:
                self.truth.duplicates += 1
                yield self._refund(self._take_earlier_write().identity)
            else:
                write = self._new_write(REFUND, REFUND.identity(self._unique_id()))
                self._new_writes.append(write)
                yield self._refund(write.identity)
        yield self._root([text("gen_ai.operation.name", "invoke_agent")])

    def _refund(self, identity: str) -> str:
        self.truth.operations += 1
        self.truth.writes += 1
        self.truth.successful_writes += 1
        arguments = json.dumps({"payment_id": identity, "amount": self._rng.randrange(500)})
        attributes = [
            text("gen_ai.operation.name", "execute_tool"),
            text("gen_ai.tool.name", "refund"),
            text("gen_ai.tool.call.arguments", escaped(arguments)),
            text("gen_ai.tool.call.result", "refunded"),
        ]
        return self._child("execute_tool refund", attributes)


def generator_for(shape: str, seed: int = 1) -> Generator | Recorded:
    if shape in SET_UPS:
        return Recorded(shape, seed)
    special = {"identity": HotIdentity, "trace": GiantTrace, "tools": ToolSpans}
    return special[shape]("mixed", seed) if shape in special else Generator(shape, seed)
