"""Redis and the workers, as child processes that never outlive their block."""

import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import redis

PATIENCE = 120  # seconds

Process = subprocess.Popen[bytes]


def wait_until(holds: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.05)


@contextmanager
def _running(words: list[str], log: Path, env: dict[str, str] | None = None) -> Iterator[Process]:
    with log.open("wb") as out, subprocess.Popen(words, env=env, stdout=out, stderr=out) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def broker(folder: Path) -> Iterator[str]:
    """Run Redis on a free port of 127.0.0.1, and give its address."""
    if not shutil.which("redis-server"):
        sys.exit("This example needs redis-server on PATH.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = folder / "redis.log"
    words = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with _running([*words, "--dir", str(folder)], log):
        wait_until(lambda: "Ready to accept connections" in log.read_text(), f"Redis; see {log}")
        yield f"redis://127.0.0.1:{port}/0"


def worker(log: Path, env: dict[str, str]) -> AbstractContextManager[Process]:
    # The solo pool runs tasks in the worker itself, so a kill takes the whole worker.
    words = [sys.executable, "-m", "celery", "--app", f"{__package__}.tasks", "worker"]
    words += ["--pool", "solo", "--loglevel", "info", "--without-mingle", "--without-gossip"]
    return _running(words, log, env)


def is_drained(address: str) -> bool:
    """Whether no task is waiting and none is unacknowledged."""
    with redis.Redis.from_url(address) as client:
        return not client.exists("celery", "unacked")
