"""A second process that maps and drafts the next batches, while a backlog is being read.

It only saves time. Whatever it fails to do, for any reason, is done here. It is started afresh and
not forked, since `watch` has threads and open files.
"""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

from msgspec import msgpack

from ..engine.job import Job
from ..readers.framing.splits import Split
from ..readers.read_state import MIB
from .batches import Batch
from .drafts import Basis, Drafts, drafts_of

# Below this much input, it would hardly have started by the time that all is read.
WORTH_BYTES = 24 * MIB
# How many batches it is given ahead, each in a file of its own, and how many may wait in all.
_SLOTS, _MOST_WAITING = 4, 6
_SECONDS_FOR_A_BATCH = 120
_LARGE_BLOCK = 31 * MIB
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


class _Given(NamedTuple):
    slot: int
    basis: Basis


class Helper:
    """For one reading."""

    def __init__(self, job: Job, basis: Callable[[], Basis], *, may_start: bool) -> None:
        self._job, self._basis = job, basis
        self._may_start = may_start and os.name == "posix"
        self._running = ExitStack()
        self._link: Connection | None = None
        self._is_ready = False
        self._free: list[int] = []
        self._bytes = 0

    def close(self) -> None:
        self._link, self._is_ready = None, False
        self._running.close()

    def batches(self, splits: Iterator[Split], written: int, size: int) -> Iterator[Batch]:
        """Those of one file, in order. Each split has its `data`, and `size` is about their sum."""
        here = partial(Batch.of_split, self._job, written=written)
        # With a small file there is nothing to do meanwhile, so handing it over would only delay.
        waiting: deque[tuple[Split, Batch | _Given]] = deque(
            (x, here(x)) for x in islice(splits, 1)
        )
        try:
            while True:
                # While it is busy, this process maps a later batch rather than wait.
                is_idle = not waiting or (isinstance(waiting[0][1], _Given) and not self._replied())
                has_room = len(waiting) < _MOST_WAITING
                if has_room and (is_idle or self._can_take()) and (split := next(splits, None)):
                    self._bytes += len(split.data or b"")
                    if self._may_start and max(self._bytes, size) >= WORTH_BYTES:
                        self._may_start = False
                        with suppress(OSError, TypeError, AttributeError, pickle.PicklingError):
                            self._start()
                    waiting.append((split, (self._can_take() and self._give(split)) or here(split)))
                elif waiting:
                    split, made = waiting.popleft()
                    batch = made if isinstance(made, Batch) else self._take(made, split, written)
                    yield batch or here(split)
                else:
                    return
        finally:
            if any(isinstance(made, _Given) for _, made in waiting):
                self.close()  # or its replies would be taken for those of the next file

    def _start(self) -> None:
        # It runs no invariant, so it need not be able to import their code.
        invariants = tuple(replace(each, check=bool) for each in self._job.invariants)
        job = pickle.dumps(replace(self._job, invariants=invariants))
        self._free = [self._new_slot() for _ in range(_SLOTS)]
        _write(self._free[0], job)
        ours, theirs = Pipe()
        self._running.enter_context(ours)
        with theirs:
            descriptors = [theirs.fileno(), *self._free]
            process = subprocess.Popen(
                [sys.executable, "-c", _START, " ".join(map(str, descriptors)), *sys.path],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for us. It ends when its link to us does.
            )
        self._running.callback(process.wait)
        self._running.callback(process.kill)
        self._link = ours
        _keep_large_blocks()

    def _new_slot(self) -> int:
        """A pipe would keep either side waiting until the other reads."""
        if hasattr(os, "memfd_create"):
            self._running.callback(os.close, slot := os.memfd_create("batch"))
            return slot
        return self._running.enter_context(tempfile.TemporaryFile()).fileno()

    def _replied(self) -> bool:
        return self._link is None or self._link.poll()

    def _can_take(self) -> bool:
        if self._link and not self._is_ready and self._link.poll():
            self._is_ready = self._reply() is not None
        return self._is_ready and bool(self._free)

    def _give(self, split: Split) -> _Given | None:
        given, data = _Given(self._free.pop(), self._basis()), split.data or b""
        try:
            _write(given.slot, data)
            if self._link:
                self._link.send((given.slot, len(data), replace(split, data=None), given.basis))
        except OSError:
            self.close()
            return None
        return given

    def _reply(self) -> int | None:
        with suppress(OSError, EOFError):
            if self._link and self._link.poll(_SECONDS_FOR_A_BATCH):
                return int(self._link.recv())
        self.close()
        return None

    def _take(self, given: _Given, split: Split, written: int) -> Batch | None:
        if (size := self._reply()) is None:
            return None
        self._free.append(given.slot)
        return batch_of(os.pread(given.slot, size, 0), split, given.basis, written)


def serve(descriptors: str) -> None:
    """What the other process runs."""
    gc.freeze()
    gc.set_threshold(200_000, 1, 1)  # rows hold no cycles
    _keep_large_blocks()
    its_end, first, *_ = map(int, descriptors.split())
    link, job = Connection(its_end), pickle.loads(os.pread(first, os.fstat(first).st_size, 0))
    link.send(0)
    while True:
        slot, size, split, basis = link.recv()
        _write(slot, reply := drafted(job, replace(split, data=os.pread(slot, size, 0)), basis))
        link.send(len(reply))


def drafted(job: Job, split: Split, basis: Basis) -> bytes:
    batch = Batch.of_split(job, split, 0)
    basis = basis._replace(newest=max(basis.newest, batch.newest))
    drafts = drafts_of(batch.drafts.incoming, job, basis)
    return pickle.dumps((batch.summary, msgpack.encode(drafts)))


def batch_of(reply: bytes, split: Split, basis: Basis, written: int) -> Batch:
    summary, drafts = pickle.loads(reply)
    return Batch(
        summary=summary,
        drafts=msgpack.decode(drafts, type=Drafts),
        drafted_under=basis.context,
        split=split,
        written=written,
    )


def _keep_large_blocks() -> None:
    """Once glibc has seen one freed, it keeps smaller ones, and the kernel need not clear them."""
    bytes(_LARGE_BLOCK)


def _write(slot: int, data: bytes) -> None:
    if os.pwrite(slot, data, 0) < len(data):
        raise OSError
