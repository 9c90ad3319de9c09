"""Which write, if any, an item of `--effects` is the effect of.

A row that records a refund mentions the payment just as the refund itself does. So an item is laid
to a write only if no other item could be that write's effect.
"""

import re

from agentidem_otel import attributes as attr

from ...model.records import Record
from ...world.effects import SandboxItem
from .comparison import COUNT, flat
from .distinct_writes import DistinctWrite


def writes_behind(item: SandboxItem, writes: list[DistinctWrite]) -> list[DistinctWrite]:
    """The writes that an item may stand for, since it mentions their identity or effect id."""
    return [write for write in writes if any(_names(item, each) for each in write.attempts)]


def operation_behind(item: SandboxItem, writes: list[DistinctWrite]) -> str | None:
    """None unless just one fits. Where several do, the item may name its operation too."""
    names = {write.first.name for write in writes_behind(item, writes)}
    if len(names) > 1:
        names = {name for name in names if mentions(item.text, name)}
    return names.pop() if len(names) == 1 else None


def attempts_that_made(
    item: SandboxItem, items: list[SandboxItem], writes: list[DistinctWrite], covered: set[str]
) -> list[Record]:
    """Empty where that cannot be told. `covered`: the operations whose effects the items show."""
    if name := operation_behind(item, writes):
        own = [each for each in writes_behind(item, writes) if each.first.name == name]
        rivals = [each for each in items if each is not item and may_be_of(each, own, writes)]
        if _says(item, name):
            rivals = [each for each in rivals if _says(each, name)]
        if rivals:
            return []
    else:
        names = {write.first.name for write in writes}
        if len(names) != 1 or names != covered or len(items) > len(writes):
            return []
        own = writes
    attempts = [attempt for write in own for attempt in write.attempts]
    return [] if _replies_show_one_effect(attempts) else attempts


def may_be_of(item: SandboxItem, own: list[DistinctWrite], writes: list[DistinctWrite]) -> bool:
    if not writes_behind(item, writes):
        return True
    is_anothers = operation_behind(item, writes) not in (None, *(x.first.name for x in own))
    return bool(writes_behind(item, own)) and not is_anothers


def _says(item: SandboxItem, operation: str) -> bool:
    """As a whole word: "refund_log" is not "refund"."""
    return re.search(rf"(?<!\w){re.escape(operation)}(?!\w)", item.text, re.IGNORECASE) is not None


def _replies_show_one_effect(attempts: list[Record]) -> bool:
    """The service answered each repeat with the first one's id, or called it a replay."""
    first, *repeats = attempts
    return bool(repeats) and all(
        each.replayed or (each.effect_hash and each.effect_hash == first.effect_hash)
        for each in repeats
    )


def _names(item: SandboxItem, attempt: Record) -> bool:
    if attempt.effect_id and mentions(item.text, attempt.effect_id):
        return True
    if attempt.identity is None:
        given = set(_values_in(attempt.arguments)) - {attempt.key, attr.MASKED, attr.TOO_LARGE}
        return any(mentions(item.text, text) for text in given)
    parts = _values_in(attempt.identity)
    return bool(parts) and all(mentions(item.text, part) for part in parts)


def _values_in(text: str | None) -> list[str]:
    values = (value for path, value in flat(text).items() if not path.endswith(COUNT))
    return [str(each) for each in values if each not in (None, "") and not isinstance(each, bool)]


def mentions(text: str, part: str) -> bool:
    """Whether `part` is in `text`, in any case, and not merely inside a longer word or number."""
    pattern = rf"(?<![^\W_]){re.escape(part.casefold())}(?![^\W_])"
    return re.search(pattern, text.casefold()) is not None
