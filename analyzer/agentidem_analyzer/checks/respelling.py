"""Writes that are the same but for their spelling, under a rule that asks for an exact match."""

from collections import defaultdict
from collections.abc import Iterator

from ..model import Record, Settings
from ..report import Finding
from .duplicates import duplicate
from .effects import count_effects, is_live
from .findings import label
from .probes import logical_writes


def check_spellings(records: list[Record], settings: Settings) -> Iterator[Finding]:
    """Judge the ordered writes of one name and one loose identity."""
    for write in logical_writes(records, settings):
        spellings: defaultdict[str, list[Record]] = defaultdict(list)
        for record in filter(is_live, write.records):
            spellings[record.identity_hash].append(record)
        alone = (len(count_effects(each, settings.key_lifetime)) for each in spellings.values())
        least, most = write.bounds
        if most > max(alone, default=0):
            first, second = (label(each[0]) for each in list(spellings.values())[:2])
            message = f"{first} and {second} may be one write that took effect {most:,} times."
            yield duplicate(
                "possible_duplicate_write",
                message,
                write.records,
                write.effects,
                (min(least, 1), most),
                "respelled",
            )
