"""The same agent, with an idempotency key that is the same on every attempt and delivery."""

from typing import Any

from agentidem_otel import write

from .client import call, create_order, get_payment, with_retries


def refund_key(payment_id: str) -> str:
    return f"refund-{payment_id}"


@write(
    identity=lambda payment_id: payment_id,
    idempotency_key=refund_key,
    effect_id=lambda made: made["id"],
)
def refund(payment_id: str, amount: int) -> Any:
    return call("/refund", {"payment_id": payment_id, "amount": amount}, refund_key(payment_id))


def agent(payment_id: str = "pay_123") -> None:
    payment = with_retries(get_payment, payment_id)
    with_retries(refund, payment_id, payment["amount"])
    with_retries(create_order, payment_id)
