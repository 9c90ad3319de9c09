"""A key that is made once per delivery covers retries, but not a redelivery."""

from uuid import NAMESPACE_URL, uuid4, uuid5

from .world import refund

SCENARIO, CAUSE, DEPTH = "duplicate_delivery", "key_changed", 1


def _refund_with(key: str) -> None:
    try:
        refund("pay_1", key)
    except TimeoutError:
        refund("pay_1", key)


def broken() -> None:
    _refund_with(str(uuid4()))


def fixed() -> None:
    _refund_with(str(uuid5(NAMESPACE_URL, "refund/pay_1")))
