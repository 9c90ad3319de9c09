"""What looks at the real resource do to the bounds on a logical write's effects."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from agentidem_otel import attributes as attr

from ..model import PROBE, Record, Settings
from .effects import Effect, bounds_of, by_currency, by_scope, count_effects, within_window


@dataclass(slots=True)
class LogicalWrite:
    records: list[Record]
    effects: list[Effect]
    bounds: tuple[int, int]
    # The first probe that found more, and the first that found fewer, with what the spans allow.
    surplus: tuple[Record, int] | None = None
    shortfall: tuple[Record, int] | None = None


def logical_writes(records: list[Record], settings: Settings) -> Iterator[LogicalWrite]:
    """Count the effects in the ordered records of one name and identity."""
    for scope in (each for some in by_scope(records) for each in by_currency(some)):
        earlier = 0
        for group in within_window(scope, settings.window):
            effects = count_effects(group, settings.key_lifetime)
            write = LogicalWrite(group, effects, bounds_of(effects))
            if any(record.kind == PROBE for record in group):
                _apply_probes(write, earlier)
            earlier += write.bounds[1]
            yield write


class _Timeline:
    """Effects by when they began, so that any number of probes stays linear."""

    def __init__(self, write: LogicalWrite) -> None:
        self.place = {id(record): at for at, record in enumerate(write.records)}
        self.began = sorted(map(self.beginning, write.effects))
        # A key, a replay or an upsert may have met an effect that the spans do not hold.
        self.surely_new = sorted(
            self.beginning(effect)
            for effect in write.effects
            if effect.confirmed and not any(map(_may_join_unseen, effect.attempts))
        )
        self.confirmed_began = sorted(self.beginning(e) for e in write.effects if e.confirmed)

    def beginning(self, effect: Effect) -> int:
        return min(self.place[id(attempt)] for attempt in effect.attempts)


def _may_join_unseen(attempt: Record) -> bool:
    return bool(attempt.key_hash) or attempt.replayed or attempt.idempotent


def _apply_probes(write: LogicalWrite, earlier: int) -> None:
    """A probe speaks only of the attempts that started before it."""
    timeline = _Timeline(write)
    probes = [(at, each) for at, each in enumerate(write.records) if each.kind == PROBE]
    least, most = write.bounds
    last_settled = next(((at, each) for at, each in reversed(probes) if each.settled), None)
    if last_settled:
        least, most = _lowered(write, timeline, *last_settled, earlier)
    for at, probe in probes:
        found = max(0, probe.count - earlier)
        allowed = bisect_left(timeline.began, at)
        certain = timeline.confirmed_began if found <= allowed else timeline.surely_new
        least = max(least, found + len(certain) - bisect_left(certain, at))
        if found > allowed:
            most = max(most, found + len(timeline.began) - allowed)
            write.surplus = write.surplus or (probe, allowed + earlier)
    write.bounds = (least, max(least, most))


def _lowered(
    write: LogicalWrite, timeline: _Timeline, at: int, probe: Record, earlier: int
) -> tuple[int, int]:
    """The bounds, given that nothing which had been sent by this probe can still land."""

    def is_open(attempt: Record) -> bool:
        in_flight = attempt.status == attr.SUCCESS and attempt.end > probe.start
        return timeline.place[id(attempt)] > at or in_flight

    before = [effect for effect in write.effects if timeline.beginning(effect) < at]
    after = [effect for effect in write.effects if timeline.beginning(effect) > at]
    successes = [[is_open(a) for a in e.attempts if a.status == attr.SUCCESS] for e in before]
    proven = sum(not all(each) for each in successes)
    confirmed_later = sum(map(any, successes))
    still_open = sum(any(map(is_open, effect.attempts)) for effect in before)
    found = min(max(0, probe.count - earlier), len(before))
    if found < proven:
        write.shortfall = (probe, proven)
    # The effects found may be the very ones that later attempts confirm, or may be others.
    least = max(found, confirmed_later) if found < proven else max(found, sum(map(bool, successes)))
    most = min(len(before), found + still_open)
    return least + bounds_of(after)[0], most + len(after)
