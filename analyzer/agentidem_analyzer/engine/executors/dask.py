"""The same stages on a Dask cluster. Rows travel as Dask's own data, so no disk is shared.

Every task is a pure function of its inputs, which lets Dask redo the work of a lost worker.
"""

import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from ...checks.totals import Context
from ...errors import AgentidemError, InputError
from ...readers.framing.splits import Split
from .. import compiled
from ..job import Job, Summary
from ..mapping import map_splits
from ..progress import Meter
from ..reducing import reduce
from ..rows import EncodedRows, Outbox, Partition, Stage, decode_rows

# One Dask task takes several partitions, or the graph would grow as the square of the input.
_PARTITIONS_PER_TASK = 32
_CONNECT_SECONDS = 10
_WORKER_SECONDS = 60
_QUIET_SECONDS = 2


class _Output(NamedTuple):
    """What a task returns. Only the summary is fetched; the rows stay on the cluster."""

    summary: Summary
    rows: list[EncodedRows]


@contextmanager
def dask_executor(job: Job, address: str, meter: Meter) -> Iterator["DaskExecutor"]:
    try:
        with _connect(address) as client, warnings.catch_warnings():
            # Dask would have standard input scattered, but then a lost worker's share is gone.
            warnings.filterwarnings("ignore", "Sending large graph")
            _wait_for_a_worker(client)
            # It is the workers that decode, so it is they who need the compiled module.
            everywhere = job.compiled and all(client.run(compiled.is_available).values())
            yield DaskExecutor(client, replace(job, compiled=everywhere), meter)
    except AgentidemError:
        raise
    except Exception as error:
        raise AgentidemError(f"Dask at {address}: {type(error).__name__}: {error}") from error


def _connect(address: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs the dask extra of agentidem-otel") from None
    dask: Any = distributed
    try:
        return dask.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except OSError as error:
        cause = error.__cause__ or error
        reason = getattr(cause.__cause__, "strerror", None) or error
        raise InputError(f"no Dask scheduler answers at {address}: {reason}") from None


def _wait_for_a_worker(client: Any) -> None:
    """Dask itself would wait for ever."""
    try:
        client.wait_for_workers(1, timeout=_WORKER_SECONDS)
    except TimeoutError:
        raise AgentidemError(
            f"Dask at {client.scheduler.address} has had no workers for {_WORKER_SECONDS} seconds"
        ) from None


class DaskExecutor:
    def __init__(self, client: Any, job: Job, meter: Meter) -> None:
        self._client = client
        self._meter = meter
        self._job = job.pickled()
        threads = sum(client.nthreads().values())
        wanted = max(2 * threads, job.partitions // _PARTITIONS_PER_TASK)
        self._tasks_per_stage = min(job.partitions, wanted)
        # The future of every task so far, since any of them may hold rows for a later stage.
        self._outputs: list[Any] = []

    def keep(self, outbox: Outbox) -> None:
        output = _Output(Summary(), [outbox.encode()])
        self._outputs.append(self._submit(pickle.loads, pickle.dumps(output)))

    def map(self, tasks: Iterable[list[Split]]) -> Iterator[Summary]:
        outputs, weights = [], []
        for task in tasks:  # pickled here, since Dask would search every split for futures
            outputs.append(self._submit(_map, self._job, pickle.dumps(task)))
            weights.append(sum(split.weight for split in task))
        self._outputs += outputs
        for position, summary in self._as_finished(outputs):
            self._meter.read(weights[position])
            yield summary

    def reduce(self, stage: Stage, context: Context) -> Iterator[Summary]:
        outputs, count = [], self._tasks_per_stage
        for task in range(count):
            shares = [self._submit(_share, each, stage, task, count) for each in self._outputs]
            outputs.append(self._submit(_reduce, self._job, pickle.dumps(context), *shares))
        self._outputs += outputs
        for _, summary in self._as_finished(outputs):
            self._meter.reduced(stage, count)
            yield summary

    def _submit(self, function: Callable[..., object], *args: object) -> Any:
        return self._client.submit(function, *args, pure=False)

    def _as_finished(self, outputs: list[Any]) -> Iterator[tuple[int, Summary]]:
        """Each output's position in the list, and its summary."""
        positions = {self._submit(attrgetter("summary"), x): at for at, x in enumerate(outputs)}
        finished: SimpleQueue[Any] = SimpleQueue()
        for future in positions:
            future.add_done_callback(finished.put)
        while positions:
            try:
                future = finished.get(timeout=_QUIET_SECONDS)
            except Empty:
                _wait_for_a_worker(self._client)
            else:
                # This waits again if the result was lost with its worker.
                yield positions.pop(future), self._result(future)

    def _result(self, future: Any) -> Any:
        while True:
            try:
                return future.result(timeout=_WORKER_SECONDS)
            except TimeoutError:
                if future.status == "error":  # the task's own
                    raise
                _wait_for_a_worker(self._client)


def _map(job: bytes, task: bytes) -> _Output:
    summary, outbox = map_splits(pickle.loads(job), pickle.loads(task))
    return _Output(summary, [outbox.encode()])


def _share(output: _Output, stage: Stage, task: int, tasks: int) -> list[tuple[Partition, bytes]]:
    """The rows of one output that one task of a stage is to get."""
    return [
        (partition, encoded)
        for rows in output.rows
        for partition, encoded in rows.items()
        if partition.stage == stage and int(partition.place) % tasks == task
    ]


def _reduce(
    sent_job: bytes, sent_context: bytes, *shares: list[tuple[Partition, bytes]]
) -> _Output:
    job, context = pickle.loads(sent_job), pickle.loads(sent_context)
    partitions: defaultdict[Partition, list[bytes]] = defaultdict(list)
    for partition, encoded in chain.from_iterable(shares):
        partitions[partition].append(encoded)
    output = _Output(Summary(), [])
    for (stage, _), pieces in partitions.items():
        summary, outbox = reduce(job, stage, context, decode_rows(stage, pieces))
        output.summary.merge(summary)
        output.rows.append(outbox.encode())
    return output
