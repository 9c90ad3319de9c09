"""What a `@write` call costs beside a plain span.

A process can set its tracer provider only once, so each comparison has a process of its own.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

from agentidem_otel import attributes as attr
from agentidem_otel import write

from .measure import Cost, side_by_side

Call = Callable[[str], object]


@write(identity=lambda payment_id: payment_id)
def refund(payment_id: str) -> None:
    pass


class _Last(SpanProcessor):
    """No exporter, whose cost would be added to both sides and flatter the ratio."""

    span: ReadableSpan

    def on_end(self, span: ReadableSpan) -> None:
        self.span = span

    def attributes_of(self, call: Call, identity: str) -> dict[str, Any]:
        call(identity)
        return dict(self.span.attributes or {})


def _by_hand_with_sdk(identities: list[str]) -> Call:
    """It is handed all the attributes ready-made, so it hashes and masks nothing."""
    provider, last = TracerProvider(), _Last()
    provider.add_span_processor(last)
    trace.set_tracer_provider(provider)
    tracer = provider.get_tracer(__name__)
    ready = {each: last.attributes_of(refund, each) for each in identities}

    def by_hand(payment_id: str) -> None:
        with tracer.start_as_current_span("refund", attributes=ready[payment_id]):
            pass

    copied = last.attributes_of(by_hand, identities[0])
    if copied != ready[identities[0]] or copied.get(attr.STATUS) != attr.SUCCESS:
        raise SystemExit(f"the plain span has {copied}, and @write's has {ready[identities[0]]}")
    return by_hand


def _by_hand_without_sdk() -> Call:
    tracer = trace.get_tracer(__name__)

    def by_hand(payment_id: str) -> None:
        with tracer.start_as_current_span("refund"):
            pass

    return by_hand


def _per_call(call: Call, identities: list[str]) -> Cost:
    start = time.perf_counter()
    for identity in identities:
        call(identity)
    return Cost((time.perf_counter() - start) / len(identities))


def main(mode: str, calls: int, runs: int) -> None:
    identities = [f"pay_{number}" for number in range(calls)]
    by_hand = _by_hand_with_sdk(identities) if mode == "sdk" else _by_hand_without_sdk()
    sides = [partial(_per_call, call, identities) for call in (refund, by_hand)]
    side_by_side(1, *sides)  # to warm up
    print(json.dumps([cost.seconds for cost in side_by_side(runs, *sides)]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
