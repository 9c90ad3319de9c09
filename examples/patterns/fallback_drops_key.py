"""The last resort forgets the key. It takes two faults to get there."""

from contextlib import suppress

from .world import refund

SCENARIO, CAUSE, DEPTH = "lost_acknowledgement", "key_changed", 2


def broken() -> None:
    for _ in range(2):
        with suppress(TimeoutError):
            refund("pay_1", key="refund-pay_1")
            return
    refund("pay_1")


def fixed() -> None:
    for _ in range(2):
        with suppress(TimeoutError):
            refund("pay_1", key="refund-pay_1")
            return
    refund("pay_1", key="refund-pay_1")
