"""The stages in this process and in memory: for small input, and for a test run's spans."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ...checks.totals import Context
from ...readers.framing.splits import Split
from ..job import Job, Summary
from ..mapping import map_splits
from ..reducing import reduce
from ..rows import Outbox, Stage


class InlineExecutor:
    """It treats each stage's rows as one partition."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._rows: defaultdict[Stage, list[object]] = defaultdict(list)

    def keep(self, outbox: Outbox) -> None:
        for partition, rows in outbox.rows():
            self._rows[partition.stage].append(rows)

    def map(self, tasks: Iterable[list[Split]]) -> Iterator[Summary]:
        for task in tasks:
            summary, outbox = map_splits(self._job, task)
            self.keep(outbox)
            yield summary

    def reduce(self, stage: Stage, context: Context) -> Iterator[Summary]:
        summary, outbox = reduce(self._job, stage, context, self._rows.pop(stage, []))
        self.keep(outbox)
        yield summary
