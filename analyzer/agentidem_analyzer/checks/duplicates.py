"""The findings about one logical write."""

from collections.abc import Iterator

from ..model import Operation, Settings
from ..report import Finding
from .causes import EXPLANATIONS, cause_of
from .effects import Effect, bounds_of, count_effects, logical_writes
from .findings import finding, label, plural


def check_identity(records: list[Operation], settings: Settings) -> Iterator[Finding]:
    """Judge the ordered records of one name and identity."""
    for group in logical_writes(records, settings):
        effects = count_effects(group, settings.key_lifetime)
        yield from judge_effects(group, effects, bounds_of(effects))


def judge_effects(
    records: list[Operation], effects: list[Effect], bounds: tuple[int, int]
) -> Iterator[Finding]:
    least, most = bounds
    write = label(records[0])
    if least >= 2:
        times = plural(least, "time") if least == most else f"{least:,} to {most:,} times"
        yield duplicate(
            "duplicate_write", f"{write} took effect {times}.", records, effects, bounds
        )
    elif most >= 2:
        message = f"{write} may have taken effect {most:,} times; the spans confirm {least}."
        yield duplicate("possible_duplicate_write", message, records, effects, bounds)
    elif least < most:
        message = f"{write} may or may not have taken effect: its outcome never came back."
        yield finding("unknown_outcome", message, records, bounds=bounds)
    elif most == 1 and len(effects) == 1 and effects[0].rests_on:
        attempts = plural(len(effects[0].attempts), "attempt")
        basis = " and ".join(sorted(effects[0].rests_on))
        message = f"{write} took effect once in {attempts}. That rests on {basis}."
        yield finding("deduplicated_write", message, records, bounds=bounds)


def duplicate(
    code: str,
    message: str,
    records: list[Operation],
    effects: list[Effect],
    bounds: tuple[int, int],
    cause: str | None = None,
) -> Finding:
    cause = cause or _cause(effects)
    story, fix = EXPLANATIONS[cause]
    return finding(code, f"{message} {story}", records, bounds=bounds, cause=cause, fix=fix)


def _cause(effects: list[Effect]) -> str:
    confirmed = [effect for effect in effects if effect.confirmed]
    first, second = (confirmed if len(confirmed) >= 2 else effects)[:2]
    later = second.attempts[0]
    before = [attempt for attempt in first.attempts if attempt.start <= later.start]
    return cause_of(before[-1] if before else first.attempts[0], later)
