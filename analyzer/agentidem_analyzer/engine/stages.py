"""The three stages as functions of bytes, for executors that move rows between processes."""

import gc
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from msgspec import msgpack

from ..errors import InputError
from ..readers.framing.splits import Split
from .invocations import reduce_invocations
from .job import InvocationRows, Job, Known, Outbox, Overview, ReceivedWriteRows, Summary, WriteRows
from .mapping import map_splits
from .writes import reduce_writes

INVOCATIONS, WRITES = "invocations", "writes"

# Encoded rows, by the stage and the partition that they are for.
Parcels = dict[tuple[str, int], bytes]

_encode = msgpack.Encoder().encode


@contextmanager
def collector_paused() -> Iterator[None]:
    """Rows hold no cycles, and looking for some among millions takes a third of the time."""
    was_on = gc.isenabled()
    if was_on:
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def pack(outbox: Outbox) -> Parcels:
    stages = (
        (INVOCATIONS, outbox.invocations, InvocationRows()),
        (WRITES, outbox.writes, WriteRows()),
    )
    return {
        (stage, at): _encode(rows)
        for stage, each, empty in stages
        for at, rows in enumerate(each)
        if rows != empty
    }


def map_task(job: Job, task: list[Split]) -> tuple[Summary, Parcels]:
    with collector_paused():
        summary, outbox = map_splits(job, task)
        return summary, pack(outbox)


def invocations_task(
    job: Job, overview: Overview, parcels: Iterable[bytes]
) -> tuple[Summary, Parcels]:
    with collector_paused():
        summary, outbox = reduce_invocations(
            job, overview, map(msgpack.Decoder(InvocationRows).decode, parcels)
        )
        return summary, pack(outbox)


def writes_task(job: Job, known: Known, parcels: Iterable[bytes]) -> Summary:
    with collector_paused():
        return reduce_writes(job, known, map(msgpack.Decoder(ReceivedWriteRows).decode, parcels))


def portable(job: Job) -> bytes:
    """The job with its invariants' own code, for a process that cannot import their module."""
    import cloudpickle

    modules = {inspect.getmodule(rule.check) for rule in job.invariants} - {None}
    theirs = [
        m for m in modules if m and not m.__name__.startswith(("agentidem_analyzer", "__main__"))
    ]
    for module in theirs:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(job)  # type: ignore[no-any-return]
    except Exception as error:
        raise InputError(
            f"an invariant cannot be sent to another process ({error}); use --jobs 1"
        ) from None
    finally:
        for module in theirs:
            cloudpickle.unregister_pickle_by_value(module)
