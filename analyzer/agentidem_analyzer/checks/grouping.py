"""Which attempts are one logical write."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from agentidem_otel import attributes as attr

from ..model import Record, Settings
from . import probes
from .probes import LogicalWrite


def logical_writes(records: Iterable[Record], settings: Settings) -> Iterator[LogicalWrite]:
    """Group ordered records into logical writes, and count the effects of each."""
    groups: defaultdict[tuple[str, ...], list[Record]] = defaultdict(list)
    for each in records:
        if each.kind != attr.READ:
            groups[each.run_id, each.environment, each.name, each.identity_hash].append(each)
    for group in groups.values():
        yield from probes.logical_writes(group, settings)
