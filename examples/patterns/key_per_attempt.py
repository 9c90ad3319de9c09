"""A key that is made inside the retry loop is new every time."""

from contextlib import suppress
from uuid import uuid4

from .world import refund

SCENARIO, CAUSE, DEPTH = "lost_acknowledgement", "key_changed", 1


def broken() -> None:
    for _ in range(3):
        with suppress(TimeoutError):
            refund("pay_1", key=str(uuid4()))
            return


def fixed() -> None:
    for _ in range(3):
        with suppress(TimeoutError):
            refund("pay_1", key="refund-pay_1")
            return
