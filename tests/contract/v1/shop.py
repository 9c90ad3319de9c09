"""The agent behind the stored files of format version 1."""

from agentidem_otel import read, record_approval, write


@read
def get_payment(payment_id):
    return {"amount": 2500}


@write(identity=lambda payment_id: payment_id)
def refund(payment_id, amount):
    return "ok"


def agent(payment_id="pay_1"):
    amount = get_payment(payment_id)["amount"]
    record_approval("refund", payment_id, approved=True)
    try:
        refund(payment_id, amount)
    except TimeoutError:
        refund(payment_id, amount)
