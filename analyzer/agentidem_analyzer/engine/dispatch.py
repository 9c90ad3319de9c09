"""Choosing where a job runs, and in how many pieces."""

import os
import threading
from dataclasses import replace
from functools import partial
from itertools import chain

from ..dialects.survey import survey
from ..model.records import Span
from ..model.report import Report
from ..readers.framing import splits, tasks
from ..readers.framing.splits import Split
from ..readers.read_state import MIB, Prefilter
from ..readers.sources.files import InputFile
from . import compiled, pipeline
from .executors.inline import InlineExecutor
from .job import Job
from .progress import Meter, Progress

# In bytes of input. Below the first, starting workers would take longer than the work.
INLINE_BYTES = 24 * MIB
PARTITION_BYTES = 64 * MIB
TASK_BYTES = 16 * MIB
CLUSTER_TASK_BYTES = 64 * MIB
_MOST_SMALL_PARTITIONS = 64


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run(
    job: Job,
    files: list[InputFile],
    spans: list[Span],
    *,
    jobs: int | None,
    scheduler: str | None,
    progress: Progress | None,
) -> Report:
    analyze = partial(
        pipeline.run, spans=spans, has_tool_spans=partial(_has_tool_spans, job, files, spans)
    )
    weights = {file: tasks.weight_of(file) for file in files}
    total = sum(weights.values())
    job = replace(job, compiled=compiled.is_available())
    if total <= INLINE_BYTES and not scheduler:
        return analyze(job, InlineExecutor(job), tasks=[list(map(Split, files))])

    jobs = min(jobs or _default_jobs(), total // tasks.SPLIT_BYTES + 1)
    # For invariants, and for tool rules in pure Python, there is an object for nearly every span.
    has_many = job.needs_histories or (job.keeps_reads and not job.compiled)
    partition_bytes = PARTITION_BYTES // (3 if has_many else 1)
    # Smaller ones stay in the processor's cache, but many of them make for many small files.
    smaller = min(total // (partition_bytes // 2), _MOST_SMALL_PARTITIONS)
    job = replace(job, partitions=max(4 * jobs, smaller, total // partition_bytes))
    meter = Meter(total, progress)
    if scheduler:
        from .executors.dask import dask_executor

        size = min(CLUSTER_TASK_BYTES, max(tasks.SPLIT_BYTES, total // 16))
        with dask_executor(job, scheduler, meter) as cluster:
            return analyze(job, cluster, tasks=tasks.tasks(weights, size, for_cluster=True))
    from .executors.local import local_executor

    size = min(TASK_BYTES, max(tasks.SPLIT_BYTES // 2, total // (16 * jobs)))
    with local_executor(job, jobs, meter) as local:
        return analyze(job, local, tasks=tasks.tasks(weights, size))


def _default_jobs() -> int:
    """A forked worker would inherit the locks that other threads hold, and could hang on one."""
    return cores() if threading.active_count() == 1 else 1


def _has_tool_spans(job: Job, files: list[InputFile], spans: list[Span]) -> bool:
    """Whether `init` would find anything to write a rule for."""
    every_span = chain(spans, splits.read_all(files, Prefilter(None)))
    return bool(survey(every_span, job.settings.catalogue, to_the_first=True))
