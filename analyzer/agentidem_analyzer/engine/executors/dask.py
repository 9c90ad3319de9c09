"""The same stages on a Dask cluster. Rows travel as Dask's own data, so no disk is shared.

Every task is a pure function of its inputs, which lets Dask redo the work of a lost worker.
"""

import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from operator import itemgetter
from queue import Empty, SimpleQueue
from typing import Any

from ...errors import AgentidemError, InputError
from ...readers.framing.splits import Split
from ...report import Report
from .. import stages
from ..conclusion import after_reading, conclude, what_is_known
from ..job import Job, Known, Outbox, Overview, Summary
from ..progress import Meter

# One Dask task takes several partitions, or the graph would grow as the square of the input.
_PARTITIONS_PER_TASK = 32
_CONNECT_SECONDS = 10
_WORKER_SECONDS = 60
_QUIET_SECONDS = 2

# A summary, and the parcels that come with it.
_Output = tuple[Summary, list[stages.Parcels]]


def run_on_cluster(
    job: Job,
    tasks: Iterable[list[Split]],
    mapped: tuple[Summary, Outbox],
    address: str,
    meter: Meter,
) -> Report:
    try:
        with _connect(address) as client, warnings.catch_warnings():
            # Dask would have standard input scattered, but then a lost worker's share is gone.
            warnings.filterwarnings("ignore", "Sending large graph")
            _wait_for_a_worker(client)
            return _Run(client, job, meter).report(tasks, mapped)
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


class _Run:
    def __init__(self, client: Any, job: Job, meter: Meter) -> None:
        self._client = client
        self._job = job
        self._meter = meter
        self._sent_job = stages.portable(job)
        threads = sum(client.nthreads().values())
        self._groups = min(job.partitions, max(2 * threads, job.partitions // _PARTITIONS_PER_TASK))

    def _submit(self, function: Callable[..., object], *args: object) -> Any:
        return self._client.submit(function, *args, pure=False)

    def report(self, tasks: Iterable[list[Split]], mapped: tuple[Summary, Outbox]) -> Report:
        summary, weights = mapped[0], []
        outputs = []
        for task in tasks:  # pickled here, since Dask would search every split for futures
            outputs.append(self._submit(_map, self._sent_job, pickle.dumps(task)))
            weights.append(sum(split.weight for split in task))
        self._gather(outputs, summary, lambda at: self._meter.read(weights[at]))
        outputs.append(
            self._submit(pickle.loads, pickle.dumps((Summary(), [stages.pack(mapped[1])])))
        )
        outputs += self._reduce(
            stages.INVOCATIONS, after_reading(self._job, summary), outputs, summary
        )
        self._reduce(stages.WRITES, what_is_known(summary), outputs, summary)
        return conclude(self._job, summary)

    def _reduce(
        self, stage: str, given: Overview | Known, inputs: list[Any], summary: Summary
    ) -> list[Any]:
        outputs = []
        for group in range(self._groups):
            shares = [self._submit(_share, each, stage, group, self._groups) for each in inputs]
            outputs.append(self._submit(_reduce, self._sent_job, pickle.dumps(given), *shares))
        self._gather(outputs, summary, lambda _: self._meter.reduced(stage, self._groups))
        return outputs

    def _gather(self, outputs: list[Any], summary: Summary, done: Callable[[int], None]) -> None:
        places = {self._submit(itemgetter(0), output): at for at, output in enumerate(outputs)}
        finished: SimpleQueue[Any] = SimpleQueue()
        for future in places:
            future.add_done_callback(finished.put)
        while places:
            try:
                future = finished.get(timeout=_QUIET_SECONDS)
                # It waits again if the result was lost with its worker.
                part = self._result(future)
            except Empty:
                _wait_for_a_worker(self._client)
            else:
                summary.merge(part)
                done(places.pop(future))

    def _result(self, future: Any) -> Any:
        while True:
            try:
                return future.result(timeout=_WORKER_SECONDS)
            except TimeoutError:
                if future.status == "error":  # the task's own
                    raise
                _wait_for_a_worker(self._client)


def _map(job: bytes, task: bytes) -> _Output:
    summary, parcels = stages.map_task(pickle.loads(job), pickle.loads(task))
    return summary, [parcels]


def _share(output: _Output, stage: str, group: int, groups: int) -> list[tuple[int, bytes]]:
    parcels = (item for some in output[1] for item in some.items())
    return [(at, rows) for (of, at), rows in parcels if of == stage and at % groups == group]


def _reduce(sent_job: bytes, sent_given: bytes, *shares: list[tuple[int, bytes]]) -> _Output:
    job, given = pickle.loads(sent_job), pickle.loads(sent_given)
    partitions: defaultdict[int, list[bytes]] = defaultdict(list)
    for at, rows in chain.from_iterable(shares):
        partitions[at].append(rows)
    summary, passed_on = Summary(), []
    for parcels in partitions.values():
        if isinstance(given, Known):
            summary.merge(stages.writes_task(job, given, parcels))
        else:
            part, more = stages.invocations_task(job, given, parcels)
            summary.merge(part)
            passed_on.append(more)
    return summary, passed_on
