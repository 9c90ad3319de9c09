import os

import work
from celery import Celery

app = Celery(broker=os.environ["BROKER_URL"])


@app.task(name="reply")
def reply(event):
    work.reply_to(event)


@app.task(name="refund", autoretry_for=[OSError], default_retry_delay=0)
def refund(payment):
    work.post("/refunds", {"of": payment})
