"""What a command's run leaves in doubt, since only its requests are seen."""

from collections.abc import Iterator

from ...checks.effects import is_live
from ...checks.findings import finding
from ...model import Record
from ...report import Finding
from ..runs import RunRecord
from .ending import last_delivery_succeeded

_ONLY_THE_RELAY = (
    "The command makes no effect except through the relay. To check that, use --effects-command."
)
_GIVE_SETTLE = (
    "Give --settle a duration longer than the worker's retry delay, and than its queue takes to "
    "redeliver a job."
)


def findings(run: RunRecord, records: list[Record], baseline: list[Record]) -> Iterator[Finding]:
    """A retry that comes after the run would be unseen, and nobody has said how long it takes."""
    workers = run.relay.workers if run.relay else None
    if not workers or workers.settle_was_given or not workers.fell_silent:
        return
    stable_keys = {each.key_hash for each in baseline if each.key_hash}
    exposed = (
        x for x in filter(is_live, records) if not (x.idempotent or x.key_hash in stable_keys)
    )
    if last_delivery_succeeded(run) and (write := next(exposed, None)):
        message = (
            f"The workers did not retry, and were then quiet for {workers.settle:g} s. A later "
            f"retry could still repeat {write.name}."
        )
        yield finding("unsettled_work", message, fix=_GIVE_SETTLE)


def assumptions(run: RunRecord) -> Iterator[str]:
    if run.relay and run.races and run.races[0].error:
        yield (
            f"When the second of two concurrent deliveries {run.races[0].error}, it had been "
            "turned away by a lock, and had not failed by chance. Run that case again to be sure."
        )
    if run.relay and run.sandbox is None:
        yield _ONLY_THE_RELAY
    if run.relay and run.relay.workers:
        yield (
            f"Workers that are quiet for {run.relay.workers.settle:g} s have nothing more to send. "
            "Raise --settle if a retry or a redelivery can take longer."
        )
