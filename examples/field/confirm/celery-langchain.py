"""Redis takes the job, and its reply is lost. Celery's producer publishes it again.

With `redelivery`, nothing fails, and the task is called twice.
"""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from fakes import Server, confirm, free_port, listening, model, wait_until

REDELIVERS, ISSUE = "redelivery" in sys.argv, "POST /rest/api/2/issue"
port, has_lost_one = free_port(), threading.Event()


def pass_on(client: socket.socket) -> None:
    """The producer's commands and their replies, but for that to the first LPUSH."""
    is_doomed = threading.Event()

    def replies() -> None:
        with suppress(OSError):
            while (data := redis.recv(65536)) and not is_doomed.is_set():
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)

    with client, socket.create_connection(("127.0.0.1", port)) as redis, suppress(OSError):
        threading.Thread(target=replies, daemon=True).start()
        while data := client.recv(65536):
            if b"LPUSH" in data and not (REDELIVERS or has_lost_one.is_set()):
                has_lost_one.set()
                is_doomed.set()
            redis.sendall(data)


def accept(door: socket.socket) -> None:
    with suppress(OSError):
        while True:
            threading.Thread(target=pass_on, args=door.accept()[:1], daemon=True).start()


def start(line: str) -> None:
    process = subprocess.Popen(line.split(), env=env, stdout=subprocess.DEVNULL)
    stack.callback(stack.enter_context(process).kill)


routes = {
    "POST /v1/chat/completions": model(*json.loads(Path("model.json").read_text())),
    ISSUE: lambda request: {"id": "1", "key": "SHOP-1"},
}
with Server(routes) as fake, socket.create_server(("127.0.0.1", 0)) as door, ExitStack() as stack:
    env = os.environ | {
        "CELERY_BROKER_URL": f"redis://127.0.0.1:{port}",
        "JIRA_INSTANCE_URL": fake.url,
        "JIRA_CLOUD": "true",
        "JIRA_USERNAME": "bot@example.com",
        "JIRA_API_TOKEN": "placeholder",
        "OPENAI_BASE_URL": f"{fake.url}/v1",
        "OPENAI_API_KEY": "placeholder",
        "LANGSMITH_TRACING": "false",
    }
    start(f"redis-server --bind 127.0.0.1 --port {port}")
    wait_until(lambda: listening(port))
    threading.Thread(target=accept, args=[door], daemon=True).start()
    producer = env | {"CELERY_BROKER_URL": f"redis://127.0.0.1:{door.getsockname()[1]}"}
    call = ["celery", "call", "tasks.ask", "--args", '["File a bug: the till is down."]']
    for _ in range(1 + REDELIVERS):
        subprocess.run(call, env=producer, check=True, stdout=subprocess.DEVNULL)
    start("celery --app tasks worker --pool solo")
    wait_until(lambda: len(fake.got(ISSUE)) > 1)
confirm(len(fake.got(ISSUE)), "issues")
