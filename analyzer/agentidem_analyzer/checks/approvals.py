"""Writes that a person had denied."""

from collections.abc import Iterator

from agentidem_otel import attributes as attr

from ..model import APPROVAL, PROBE, Record, Settings
from ..report import Finding
from .effects import by_scope, count_effects, is_live
from .findings import finding, label


def check_approvals(records: list[Record], settings: Settings) -> Iterator[Finding]:
    """Judge the ordered records of one name and identity."""
    if any(record.kind == APPROVAL for record in records):
        for group in by_scope(records):
            if message := _violation(group, settings):
                yield finding("denied_write_executed", message, group)


def _violation(records: list[Record], settings: Settings) -> str | None:
    effects = count_effects(records, settings.key_lifetime)
    beginnings = {id(effect.attempts[0]) for effect in effects}
    denied = False
    explained = 0  # the effects that can exist with no denial ignored
    # With no earlier look and no later attempt, what a probe finds may always have been there.
    can_date = looked = False
    for record in records:
        if record.kind == APPROVAL:
            denied, can_date = record.status == attr.DENIED, looked
        elif record.kind == PROBE:
            if denied and can_date and record.count > explained:
                return (
                    f"A probe found an effect of {label(record)} that was added after its denial."
                )
            explained = max(explained, record.count)
            looked = can_date = True
        elif denied and record.status == attr.SUCCESS:
            return f"{label(record)} was denied, and then ran."
        elif is_live(record):
            can_date = True
            explained += not denied and id(record) in beginnings
    return None
