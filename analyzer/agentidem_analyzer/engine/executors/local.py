"""The stages across this machine's cores, with rows spilled to temporary files."""

import pickle
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import methodcaller
from pathlib import Path

from ...checks.totals import Context
from ...readers.framing.splits import Split
from ..job import Job, Summary
from ..mapping import map_splits
from ..progress import Meter
from ..reducing import reduce
from ..rows import EncodedRows, Outbox, Partition, Stage, decode_rows
from .pool import FORKS, Pool, SameProcess, workers
from .spill import Spill

_LARGE_BLOCK = 31 << 20
_THIS_PROCESS = -1


class _Worker:
    """What runs in each worker process. The pool calls its methods by name."""

    def __init__(self, job: Job | bytes, folder: Path, number: int) -> None:
        self._job: Job = pickle.loads(job) if isinstance(job, bytes) else job
        self._folder = folder
        self._spill = Spill(folder, writer=number)
        # glibc hands large blocks back to the kernel, which must clear them for the next task.
        # Once it has seen a block of this size freed, it keeps the smaller ones.
        bytes(_LARGE_BLOCK)

    def keep(self, rows: EncodedRows) -> None:
        self._spill.add(rows)

    def map(self, task: list[Split]) -> tuple[Summary, int]:
        summary, outbox = map_splits(self._job, task)
        self.keep(outbox.encode())
        return summary, sum(split.weight for split in task)

    def reduce(self, partition: Partition, writers: list[int], context: Context) -> Summary:
        rows = decode_rows(partition.stage, self._spill.take(partition, writers))
        summary, outbox = reduce(self._job, partition.stage, context, rows)
        self.keep(outbox.encode())
        sys.stdout.flush()  # an invariant may have printed
        return summary

    def flush(self) -> set[Partition]:
        """Write out its rows, and say which partitions it has written to."""
        self._spill.flush()
        return self._spill.written

    def orphaned(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class LocalExecutor:
    def __init__(self, pool: Pool | SameProcess, folder: Path, meter: Meter) -> None:
        self._pool = pool
        self._replies = Spill(folder, writer=_THIS_PROCESS)
        self._meter = meter

    def keep(self, outbox: Outbox) -> None:
        list(self._pool.run([methodcaller("keep", outbox.encode())]))

    def map(self, tasks: Iterable[list[Split]]) -> Iterator[Summary]:
        for reply in self._pool.run(methodcaller("map", task) for task in tasks):
            summary, weight = pickle.loads(reply)
            self._meter.read(weight)
            yield summary

    def reduce(self, stage: Stage, context: Context) -> Iterator[Summary]:
        writers: defaultdict[Partition, list[int]] = defaultdict(list)
        for writer, reply in enumerate(self._pool.on_each(methodcaller("flush"))):
            for partition in pickle.loads(reply):
                if partition.stage == stage:
                    writers[partition].append(writer)
        if not writers:
            return
        replies = Partition(stage, "replies")
        calls = (methodcaller("reduce", each, writers[each], context) for each in writers)
        for reply in self._pool.run(calls):
            self._meter.reduced(stage, len(writers))
            self._replies.add({replies: reply})
        self._replies.flush()
        if stage is Stage.WRITES:
            # No rows are left. The workers give their memory back before the findings take theirs.
            self._pool.stop()
        yield from map(pickle.loads, self._replies.take(replies, [_THIS_PROCESS]))


@contextmanager
def local_executor(job: Job, jobs: int, meter: Meter) -> Iterator[LocalExecutor]:
    sendable = job if FORKS or jobs == 1 else job.pickled()
    with (
        tempfile.TemporaryDirectory(prefix="agentidem-") as folder,
        workers(partial(_Worker, sendable, Path(folder)), jobs) as pool,
    ):
        yield LocalExecutor(pool, Path(folder), meter)
