"""A timeout does not say whether the write happened. Retrying it may do it again."""

from .world import refund

SCENARIO, CAUSE, DEPTH = "lost_acknowledgement", "lost_acknowledgement", 1


def broken() -> None:
    try:
        refund("pay_1")
    except TimeoutError:
        refund("pay_1")


def fixed() -> None:
    try:
        refund("pay_1", key="refund-pay_1")
    except TimeoutError:
        refund("pay_1", key="refund-pay_1")
