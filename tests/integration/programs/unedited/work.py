"""What the apps here do for a webhook. The query says how."""

import json
import os
import queue
import signal
import threading
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

pool = ThreadPoolExecutor(1)


def post(path, body):
    request = urllib.request.Request(
        os.environ["SERVICE_URL"] + path,
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    urllib.request.urlopen(request).read()


def reply_to(body):
    """As a model would, it words the reply anew each time."""
    post("/replies", {"to": json.loads(body)["id"], "text": uuid.uuid4().hex})


def reply_later(body):
    urllib.request.urlopen(os.environ["SERVICE_URL"] + "/answered").read()
    reply_to(body)


def serve():
    while True:
        reply_later(jobs.get())


jobs, worker = queue.Queue(), threading.Thread(target=serve, daemon=True)


def start(how, body):
    if how == "thread":
        threading.Thread(target=reply_later, args=[body]).start()
    elif how == "pool":
        pool.submit(reply_later, body)
    elif how == "queue":
        if not worker.is_alive():  # so the first delivery starts what serves them all
            worker.start()
        jobs.put(body)
    elif how == "kill":
        post("/kill", {"process": os.getpid(), "signal": signal.SIGKILL})
    else:
        reply_to(body)


def stream(body):
    yield b"working"
    reply_to(body)
