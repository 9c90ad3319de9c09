"""Worker processes that can be stopped at once, and whose death is always noticed.

`ProcessPoolExecutor` can hang for good when a worker is killed while it sends a result.
"""

import multiprocessing
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from ...errors import AgentidemError

# The name of a worker's method, and its arguments.
Call = tuple[str, tuple[Any, ...]]

# Forking saves each worker the imports. Elsewhere it is not safe, or not there.
FORKS = sys.platform == "linux"


class Pool:
    """Results come back pickled, so that large ones can wait in that smaller form."""

    def __init__(self, links: list[Connection]) -> None:
        self._links = links

    def run(self, calls: Iterable[Call]) -> Iterator[bytes]:
        idle = list(self._links)
        busy: list[Connection] = []
        for call in calls:
            if not idle:
                idle = self._finished(busy)
                results = [_receive(link) for link in idle]
            else:
                results = []
            _send(idle[-1], call)
            busy.append(idle.pop())
            yield from results
        while busy:
            yield from map(_receive, self._finished(busy))

    def on_each(self, call: Call) -> list[bytes]:
        for link in self._links:
            _send(link, call)
        return [_receive(link) for link in self._links]

    @staticmethod
    def _finished(busy: list[Connection]) -> list[Connection]:
        ready = wait(busy)
        done = [link for link in busy if link in ready]
        busy[:] = [link for link in busy if link not in ready]
        return done


class SameProcess:
    def __init__(self, worker: object) -> None:
        self._worker = worker

    def run(self, calls: Iterable[Call]) -> Iterator[bytes]:
        return (pickle.dumps(getattr(self._worker, name)(*args)) for name, args in calls)

    def on_each(self, call: Call) -> list[bytes]:
        return list(self.run([call]))


_DIED = "a worker process died, perhaps for lack of memory, so there is no report; try fewer --jobs"
_FAILURE = b"!"  # no pickle starts with it


def _send(link: Connection, call: Call) -> None:
    try:
        link.send(call)
    except OSError:
        raise AgentidemError(_DIED) from None


def _receive(link: Connection) -> bytes:
    try:
        reply = link.recv_bytes()
    except (EOFError, OSError):
        raise AgentidemError(_DIED) from None
    if reply.startswith(_FAILURE):
        raise pickle.loads(reply[1:])
    return reply


@contextmanager
def workers(make: Callable[[int], Any], size: int) -> Iterator[Pool | SameProcess]:
    """`make` builds a worker from its number. Its `orphaned()` is called if this process dies."""
    if size == 1 or multiprocessing.current_process().daemon:
        yield SameProcess(make(0))
        return
    context: Any = multiprocessing.get_context("fork" if FORKS else "spawn")
    links: list[Connection] = []
    processes = []
    try:
        for number in range(size):
            ours, theirs = context.Pipe()
            links.append(ours)
            process = context.Process(
                target=_serve, args=(make, number, theirs, links * FORKS), daemon=True
            )
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                process.start()  # a worker uses nothing that another thread could have locked
            processes.append(process)
            theirs.close()
        yield Pool(links)
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
        for link in links:
            link.close()


def _serve(
    make: Callable[[int], Any], number: int, link: Connection, inherited: list[Connection]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C, and ends us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for other in inherited:
        other.close()
    worker = make(number)
    with suppress(EOFError, OSError):
        while True:
            name, args = link.recv()
            try:
                reply = pickle.dumps(getattr(worker, name)(*args))
            except Exception as error:
                reply = _FAILURE + pickle.dumps(error)
            link.send_bytes(reply)
    worker.orphaned()
