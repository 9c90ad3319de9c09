"""Refunds a faulty product and orders a replacement. It retries blindly."""

from typing import Any

from agentidem_otel import write

from .client import call, create_order, get_payment, with_retries


@write(identity=lambda payment_id: payment_id, effect_id=lambda made: made["id"])
def refund(payment_id: str, amount: int) -> Any:
    return call("/refund", {"payment_id": payment_id, "amount": amount})


def agent(payment_id: str = "pay_123") -> None:
    payment = with_retries(get_payment, payment_id)
    with_retries(refund, payment_id, payment["amount"])
    with_retries(create_order, payment_id)
