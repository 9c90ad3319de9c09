"""Two deliveries can both pass the check before either one writes."""

import threading

from .world import is_refunded, refund

SCENARIO, CAUSE, DEPTH = "concurrent_delivery", "race", 1


_lock = threading.Lock()  # across processes: a row lock or an advisory lock


def broken() -> None:
    if not is_refunded("pay_1"):
        refund("pay_1")


def fixed() -> None:
    with _lock:
        if not is_refunded("pay_1"):
            refund("pay_1")
