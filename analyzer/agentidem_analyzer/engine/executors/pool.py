"""Worker processes that can be stopped at once, and whose death is always noticed.

`ProcessPoolExecutor` can hang for good when a worker is killed while it sends a result.
"""

import gc
import multiprocessing
import pickle
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from ...errors import AgentidemError


class Call(NamedTuple):
    """A call of one of a worker's methods."""

    method: str
    arguments: tuple[Any, ...]


# Forking saves each worker the imports. Elsewhere it is not safe, or not there.
FORKS = sys.platform == "linux"


class Pool:
    """Results come back pickled, so that large ones can wait in that smaller form."""

    def __init__(self) -> None:
        self._links: list[Connection] = []
        self._processes: list[Any] = []

    def start(self, make: Callable[[int], Any], size: int) -> None:
        context: Any = multiprocessing.get_context("fork" if FORKS else "spawn")
        for number in range(size):
            ours, theirs = context.Pipe()
            self._links.append(ours)
            # A forked worker must close its copies of our ends, or it would never see us die.
            inherited = self._links if FORKS else []
            process = context.Process(
                target=_serve, args=(make, number, theirs, inherited), daemon=True
            )
            process.start()
            self._processes.append(process)
            theirs.close()

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        for link in self._links:
            link.close()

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
    """A pool of one worker, which is this process."""

    def __init__(self, worker: object) -> None:
        self._worker = worker

    def run(self, calls: Iterable[Call]) -> Iterator[bytes]:
        return (pickle.dumps(getattr(self._worker, name)(*args)) for name, args in calls)

    def on_each(self, call: Call) -> list[bytes]:
        return list(self.run([call]))

    def stop(self) -> None:
        pass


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
    pool = Pool()
    try:
        pool.start(make, size)
        yield pool
    finally:
        pool.stop()


def _serve(
    make: Callable[[int], Any], number: int, link: Connection, inherited: list[Connection]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C, and ends us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.disable()  # rows hold no cycles, and the search for some takes a third of the time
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
