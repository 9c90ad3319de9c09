"""The stages across this machine's cores, with rows spilled to temporary files."""

import pickle
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from ...readers.framing.splits import Split
from ...report import Report
from .. import stages
from ..conclusion import after_reading, conclude, what_is_known
from ..job import Job, Known, Outbox, Overview, Summary
from ..progress import Meter
from .pool import FORKS, Pool, SameProcess, workers
from .spill import Spill


class _Worker:
    def __init__(self, job: Job | bytes, folder: Path, number: int) -> None:
        self._job: Job = pickle.loads(job) if isinstance(job, bytes) else job
        self._folder = folder
        self._number = number
        self._spill = Spill(folder)

    def map(self, task: list[Split]) -> tuple[Summary, int]:
        summary, parcels = stages.map_task(self._job, task)
        self.keep(parcels)
        return summary, sum(split.weight for split in task)

    def keep(self, parcels: stages.Parcels) -> None:
        self._spill.add(self._number, parcels)

    def invocations(self, overview: Overview, partition: int, writers: list[int]) -> Summary:
        rows = self._spill.take(stages.INVOCATIONS, partition, writers)
        summary, parcels = stages.invocations_task(self._job, overview, rows)
        self.keep(parcels)
        return summary

    def writes(self, known: Known, partition: int, writers: list[int]) -> Summary:
        rows = self._spill.take(stages.WRITES, partition, writers)
        summary = stages.writes_task(self._job, known, rows)
        sys.stdout.flush()  # an invariant may have printed
        return summary

    def flush(self) -> set[tuple[str, int]]:
        self._spill.flush(self._number)
        return self._spill.written

    def orphaned(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def run_local(
    job: Job, tasks: Iterable[list[Split]], mapped: tuple[Summary, Outbox], jobs: int, meter: Meter
) -> Report:
    """`mapped` is what has been through the map stage in this process already."""
    summary = mapped[0]
    sendable = job if FORKS or jobs == 1 else stages.portable(job)
    with (
        tempfile.TemporaryDirectory(prefix="agentidem-") as folder,
        workers(partial(_Worker, sendable, Path(folder)), jobs) as pool,
    ):
        list(pool.run([("keep", (stages.pack(mapped[1]),))]))
        for reply in pool.run(("map", (task,)) for task in tasks):
            part, weight = pickle.loads(reply)
            summary.merge(part)
            meter.read(weight)
        overview = after_reading(job, summary)
        for reply in _reduce(pool, stages.INVOCATIONS, overview, meter):
            summary.merge(pickle.loads(reply))
        # The findings are unpacked only once the workers have given their memory back.
        replies = list(_reduce(pool, stages.WRITES, what_is_known(summary), meter))
    while replies:
        summary.merge(pickle.loads(replies.pop()))
    return conclude(job, summary)


def _reduce(pool: Pool | SameProcess, stage: str, given: object, meter: Meter) -> Iterator[bytes]:
    writers: defaultdict[int, list[int]] = defaultdict(list)
    for number, reply in enumerate(pool.on_each(("flush", ()))):
        for written_for, partition in pickle.loads(reply):
            if written_for == stage:
                writers[partition].append(number)
    for reply in pool.run((stage, (given, *each)) for each in writers.items()):
        meter.reduced(stage, len(writers))
        yield reply
