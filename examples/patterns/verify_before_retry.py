"""Looking before the retry misses a write that is still on its way."""

from .world import claim, is_refunded, refund

SCENARIO, CAUSE, DEPTH = "late_commit", "lost_acknowledgement", 1


def broken() -> None:
    if claim("pay_1"):
        try:
            refund("pay_1")
        except TimeoutError:
            if not is_refunded("pay_1"):
                refund("pay_1")


def fixed() -> None:
    if claim("pay_1"):
        try:
            refund("pay_1", key="refund-pay_1")
        except TimeoutError:
            if not is_refunded("pay_1"):
                refund("pay_1", key="refund-pay_1")
