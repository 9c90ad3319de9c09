"""Spans of other shapes than the usual traffic, each with a known answer."""

import json
from collections.abc import Iterator

from .generate import DUPLICATE_RATE, Generator, integer, text

Rendered = Iterator[tuple[str, bool]]


class _Shape(Generator):
    def __init__(self, seed: int) -> None:
        super().__init__("mixed", seed)

    def _trace(self) -> Rendered:
        self.truth.traces += 1
        self._trace_id = f"{self._rng.getrandbits(128):032x}"
        self._root_id = f"{self._rng.getrandbits(64):016x}"
        self._sequence = 0
        yield from self._children()
        yield self._span("support_agent", 1, self._seal(), failed=False, root=True), False

    def _children(self) -> Rendered:
        raise NotImplementedError

    def _seal(self) -> list[str]:
        return [
            text("agentidem.invocation.id", self._root_id),
            integer("agentidem.invocation.operation_count", self._sequence),
            integer("agentidem.invocation.unsettled_count", 0),
        ]


class HotIdentity(_Shape):
    """Every write has the same name and identity."""

    def _children(self) -> Rendered:
        self.truth.duplicates = 1
        for _ in range(100):
            self.truth.successful_writes += 1
            yield self._operation("WRITE", "refund", "pay_hot"), True


class GiantTrace(_Shape):
    """One invocation holds every span."""

    def spans(self, at_least: int) -> Iterator[str]:
        self._length = at_least
        return super().spans(at_least)

    def _children(self) -> Rendered:
        for _ in range(self._length // 2):
            yield self._operation("READ", "get_payment", self._identity()), False
            yield from self._write(self._writes)


class ToolSpans(_Shape):
    """One span in ten is a GenAI tool span of `refund`, with none of this project's attributes."""

    def _children(self) -> Rendered:
        written = []
        for _ in range(self._rng.randint(4, 36)):
            if self._rng.random() >= self._operation_share:
                yield self._other(), False
            elif self._writes and self._rng.random() < DUPLICATE_RATE:
                self.truth.duplicates += 1
                yield self._refund(self._take_earlier_write()[1]), True
            else:
                written.append(("refund", identity := self._identity()))
                yield self._refund(identity), True
        self._writes += written

    def _refund(self, identity: str) -> str:
        self.truth.operations += 1
        self.truth.successful_writes += 1
        arguments = json.dumps({"payment_id": identity, "amount": self._rng.randrange(500)})
        attributes = [
            text("gen_ai.operation.name", "execute_tool"),
            text("gen_ai.tool.name", "refund"),
            text("gen_ai.tool.call.arguments", json.dumps(arguments)[1:-1]),
            text("gen_ai.tool.call.result", "refunded"),
        ]
        return self._span("execute_tool refund", 1, attributes, failed=False)

    def _seal(self) -> list[str]:
        return []


def generator_for(shape: str, seed: int = 1) -> Generator:
    special = {"identity": HotIdentity, "trace": GiantTrace, "tools": ToolSpans}
    return special[shape](seed) if shape in special else Generator(shape, seed)
