"""A service keeps real time, so it still knows a key that the agent's clock has outlived."""

from collections.abc import Iterator

from ...checks.anomalies.causes import KEY_EXPIRED
from ...checks.effects import Bounds, is_live
from ...checks.findings import finding
from ...checks.grouping import group_by
from ...checks.sends import with_sends
from ...checks.trust import may_count, sure_lifetime_of
from ...model.records import Record, Settings
from ...model.report import Finding
from ...targets.runs import RunRecord


def outlived_keys(
    run: RunRecord, records: list[Record], settings: Settings, known: list[Finding]
) -> Iterator[Finding]:
    if not run.skips.seconds:
        return
    reported = {each.operation for each in known if each.code.endswith("duplicate_write")}
    keyed = (x for x in with_sends(records) if is_live(x) and may_count(x))
    for uses in group_by(keyed, lambda each: each.key_hash).values():
        first, last = min(uses, key=lambda x: x.start), max(uses, key=lambda x: x.start)
        gap, lifetime = last.start - first.start, sure_lifetime_of(first, settings.key_lifetime)
        if gap > lifetime and first.name not in reported and not settings.excuses(first):
            yield finding(
                "possible_duplicate_write",
                f"{first.name} was repeated under the same key after {_seconds(gap)} of the "
                f"agent's clock, and {_how_long(first, lifetime)}. The test skipped that wait, so "
                "the service saw the repeat sooner, and its answer shows nothing.",
                [first, last],
                bounds=Bounds(least=1, most=2),
                cause="key_ignored",
                fix=KEY_EXPIRED.fix,
                settled_by=f"If the service keeps a key for more than {_seconds(gap)}, say for how "
                f"long with {_where_to_say(first, settings)}.",
            )


def _how_long(first: Record, lifetime: int) -> str:
    # What a replay seems to show was timed by the agent's clock too.
    if first.key_lifetime is None and first.key_basis:
        return "nothing says that the service keeps a key that long"
    return f"a key is taken to last {_seconds(lifetime)}"


def _where_to_say(first: Record, settings: Settings) -> str:
    """The option does not overrule a lifetime that the write or its service's entry gives."""
    if first.key_lifetime in (None, settings.given_key_lifetime):
        return "--key-lifetime"
    return "key_lifetime, in the @write or in the service's entry"


def _seconds(microseconds: int) -> str:
    return f"{microseconds / 1e6:,.0f} s"
