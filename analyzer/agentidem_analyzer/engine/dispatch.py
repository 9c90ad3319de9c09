"""Choosing where a job runs, and in how many pieces."""

import os
from dataclasses import replace

from ..model import Span
from ..readers.framing import tasks
from ..readers.framing.splits import Split
from ..readers.read_state import MIB
from ..readers.sources.files import InputFile
from ..report import Report
from .executors.inline import run_inline
from .job import Job
from .mapping import map_spans, map_splits
from .progress import Meter, Progress
from .stages import collector_paused

# In bytes of input. Below the first, starting workers would take longer than the work.
INLINE_BYTES = 24 * MIB
PARTITION_BYTES = 96 * MIB
TASK_BYTES = 16 * MIB
CLUSTER_TASK_BYTES = 64 * MIB


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run(
    job: Job,
    sources: list[InputFile],
    spans: list[Span],
    *,
    jobs: int | None,
    scheduler: str | None,
    progress: Progress | None,
) -> Report:
    weights = {source: tasks.weight_of(source) for source in sources}
    total = sum(weights.values())
    with collector_paused():
        if total <= INLINE_BYTES and not scheduler:
            return run_inline(
                job, [map_splits(job, list(map(Split, sources))), map_spans(job, spans)]
            )
    jobs = jobs or min(cores(), total // tasks.SPLIT_BYTES + 1)
    # Invariants and tool rules keep a row for nearly every span, so their partitions take less.
    partition_bytes = PARTITION_BYTES // (3 if job.invariants or job.rules else 1)
    job = replace(job, partitions=max(4 * jobs, total // partition_bytes))
    mapped, meter = map_spans(job, spans), Meter(total, progress)
    if scheduler:
        from .executors.dask import run_on_cluster

        size = min(CLUSTER_TASK_BYTES, max(tasks.SPLIT_BYTES, total // 16))
        return run_on_cluster(
            job, tasks.tasks(weights, size, for_cluster=True), mapped, scheduler, meter
        )
    from .executors.local import run_local

    size = min(TASK_BYTES, max(tasks.SPLIT_BYTES // 2, total // (16 * jobs)))
    with collector_paused():
        return run_local(job, tasks.tasks(weights, size), mapped, jobs, meter)
