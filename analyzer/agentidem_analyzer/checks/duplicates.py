"""The findings about one logical write."""

from collections.abc import Iterator

from agentidem_otel import attributes as attr

from ..model import Record, Settings
from ..report import Finding
from .approvals import check_approvals
from .causes import EXPLANATIONS, cause_of
from .effects import Effect, scope_of
from .findings import finding, label, plural
from .probes import LogicalWrite, logical_writes


def check_identity(records: list[Record], settings: Settings) -> Iterator[Finding]:
    """Judge the ordered records of one name and identity."""
    if [record.status for record in records if record.status != attr.FAILED] in (
        [],
        [attr.SUCCESS],
    ):
        return  # at most one success, after any number of plain failures
    yield from check_approvals(records, settings)
    for write in logical_writes(records, settings):
        yield from judge_effects(write.records, write.effects, write.bounds)
        yield from _disagreements(write)


def _disagreements(write: LogicalWrite) -> Iterator[Finding]:
    for code, words, disagreement in (
        ("unrecorded_effect", "account for at most", write.surplus),
        ("missing_effect", "confirm", write.shortfall),
    ):
        if disagreement:
            probe, expected = disagreement
            found = f"A probe found {plural(probe.count, 'effect')} of {label(probe)}"
            message = f"{found}, where the spans {words} {expected:,}."
            yield finding(code, message, write.records, bounds=write.bounds)


def judge_effects(
    records: list[Record], effects: list[Effect], bounds: tuple[int, int]
) -> Iterator[Finding]:
    least, most = bounds
    write = label(records[0])
    if least >= 2 and records[0].per_invocation and not scope_of(records[0]):
        message = (
            f'{write} ran {least:,} times with scope="invocation", but in no invocation. Open one '
            "with `with invocation(...)`, so that a repeat can be told from a new delivery."
        )
        yield duplicate("possible_duplicate_write", message, records, effects, (1, most))
    elif least >= 2:
        times = plural(least, "time") if least == most else f"{least:,} to {most:,} times"
        yield duplicate(
            "duplicate_write", f"{write} took effect {times}.", records, effects, bounds
        )
    elif most >= 2:
        message = f"{write} may have taken effect {most:,} times; the evidence confirms {least}."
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
    records: list[Record],
    effects: list[Effect],
    bounds: tuple[int, int],
    cause: str | None = None,
) -> Finding:
    cause = cause or _cause(effects)
    story, fix = EXPLANATIONS[cause]
    if len(effects) < bounds[0]:
        story = "A probe of the real resource shows it."
    return finding(code, f"{message} {story}", records, bounds=bounds, cause=cause, fix=fix)


def _cause(effects: list[Effect]) -> str:
    confirmed = [effect for effect in effects if effect.confirmed]
    if len(effects) < 2:  # a probe has shown more effects than the spans do
        attempts = effects[0].attempts if effects else []
        return cause_of(*attempts[:2]) if len(attempts) > 1 else "repeated_call"
    first, second = (confirmed if len(confirmed) >= 2 else effects)[:2]
    later = second.attempts[0]
    before = [attempt for attempt in first.attempts if attempt.start <= later.start]
    return cause_of(before[-1] if before else first.attempts[0], later)
