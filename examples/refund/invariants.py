"""Business rules, checked after every run."""

from agentidem_analyzer import History, at_most_once, exactly_once, invariant, never_after

from .client import call
from .service import OPENING_BALANCE

one_refund_per_payment = at_most_once("refund")
exactly_one_order = exactly_once("create_order")
no_order_after_cancellation = never_after("create_order", after="cancel_order")


@invariant
def balance_never_negative(history: History) -> None:
    balance = OPENING_BALANCE
    for refund in history.effects("refund"):
        balance -= refund.arguments["amount"]
        assert balance >= 0, f"the balance fell to {balance}"


@invariant
def service_holds_one_refund_at_most(history: History) -> None:
    """Asks the service itself. That works under `test`, which checks before it resets."""
    for payment_id in {refund.identity for refund in history.writes("refund")}:
        held = call(f"/payments/{payment_id}")["refunds"]
        assert held <= 1, f"the service holds {held} refunds of {payment_id}"
