"""What findings say about requests: why a repeat is in doubt, and the rule that would settle it."""

import shlex
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from agentidem_otel import attributes as attr

from ...model import Record, Settings
from ..effects import count_effects
from ..grouping import across_scopes


def why_unproven(records: list[Record]) -> str | None:
    """None unless some repeat among these is in doubt only for want of an id in the replies."""
    doubted = next((x for x in records if x.request and x.request.needs_proof), None)
    if doubted is None or doubted.request is None:
        return None
    if doubted.request.only_idempotent:
        return (
            f"It was seen to send only {doubted.request.name}, which does no harm when repeated. "
            "If it does nothing else, mark it idempotent=True."
        )
    name = shlex.quote(doubted.request.name)
    return (
        f"The replies to {doubted.request.name} do not show whether each made something. "
        f"If it does, say --write {name}; if it changes nothing, --read {name}."
    )


def repeats_not_judged(requests: Iterable[Record], settings: Settings) -> Iterator[str]:
    """For `not_covered`. These are unmarked requests, of an agent that marks other writes."""
    for same in across_scopes(requests, settings):
        as_writes = [replace(each, kind=attr.WRITE) for each in same]
        if len(count_effects(as_writes, settings.key_lifetime)) > 1:
            yield (
                f"{same[0].name} was repeated outside any @write, and was not judged. If it makes "
                f"an effect, add --write {shlex.quote(same[0].name)}."
            )
