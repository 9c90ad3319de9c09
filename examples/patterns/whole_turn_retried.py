"""A later step fails, and the retry starts again from the first."""

from .world import claim, refund, send_receipt

SCENARIO, CAUSE, DEPTH = "before_operation_failure", "repeated_call", 1


def broken() -> None:
    def turn() -> None:
        refund("pay_1")
        send_receipt("pay_1")

    if claim("pay_1"):
        try:
            turn()
        except TimeoutError:
            turn()


def fixed() -> None:
    def turn() -> None:
        refund("pay_1", key="refund-pay_1")
        send_receipt("pay_1", key="receipt-pay_1")

    if claim("pay_1"):
        try:
            turn()
        except TimeoutError:
            turn()
