"""An empty Redis server for one suite, where there is none to make a copy on."""

import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import InputError
from ..running.programs import Process, temporary_folder

_PROGRAMS = ("redis-server", "valkey-server")
_HOST = "127.0.0.1"
# Another program may take the port first.
_TRIES = 3
_SECONDS_TO_START = 60


@contextmanager
def empty_redis(label: str) -> Iterator[str]:
    """Gives its URL. Its errors begin with `label`."""
    if not (program := next(filter(shutil.which, _PROGRAMS), None)):
        raise InputError(
            f"{label}: {' or '.join(_PROGRAMS)} must be on PATH. Install one, or give the "
            "redis:// address of a server."
        )
    with temporary_folder() as folder:  # in the current one it would load a dump.rdb
        for _ in range(_TRIES):
            with socket.create_server((_HOST, 0)) as probe:
                port = probe.getsockname()[1]
            options = ["--bind", _HOST, "--port", str(port), "--save", "", "--dir", str(folder)]
            server = Process([program, *options])
            try:
                if _comes_up(server, port):
                    yield f"redis://{_HOST}:{port}/0"
                    return
            finally:
                server.kill()
    raise InputError(f"{label}: {program} did not start.{server.tail()}")


def _comes_up(server: Process, port: int) -> bool:
    end = time.monotonic() + _SECONDS_TO_START
    while not server.listens_on(_HOST, port):
        if server.has_exited.wait(0.02) or time.monotonic() > end:
            return False
    return True
