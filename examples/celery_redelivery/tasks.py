"""The worker's code. With `acks_late` a crash loses no task, and so can repeat a write."""

import os
import signal
from typing import Any

from celery import Celery, Task
from celery.signals import worker_init

from agentidem_otel import configure, invocation, write

from ..refund.client import call

VISIBILITY_TIMEOUT = 1  # seconds before Redis offers an unacknowledged task again; usually an hour

app = Celery("refunds")  # the broker is in CELERY_BROKER_URL
app.conf.task_acks_late = True
app.conf.broker_transport_options = {"visibility_timeout": VISIBILITY_TIMEOUT}


@worker_init.connect
def record_spans(**_: Any) -> None:
    # A file, since a batching exporter's last spans die with the process.
    configure(file=os.environ["SPANS_FILE"], service_name="refund-worker")


@write(
    identity=lambda payment_id: payment_id,
    idempotency_key=lambda key: key,
    effect_id=lambda made: made["id"],
)
def refund(payment_id: str, amount: int, key: str | None) -> Any:
    return call("/refund", {"payment_id": payment_id, "amount": amount}, key)


@app.task(bind=True, name="refund_customer")
def refund_customer(task: Task, payment_id: str, keyed: bool) -> None:
    # The task id is the same on each delivery, which is what marks the second as a redelivery.
    with invocation("refund_customer", delivery_id=task.request.id):
        refund(payment_id, 2500, f"refund:{payment_id}" if keyed else None)
        if os.environ.get("KILL_AFTER_WRITE"):
            os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does when memory runs out
