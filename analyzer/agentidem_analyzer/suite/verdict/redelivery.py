"""How a redelivery differs from a real one: a function keeps its memory, and no time passes."""

from collections.abc import Iterator

from agentidem_otel.faults.scenarios import SCENARIOS, CallerSees

from ...checks.advice import with_a_key
from ...checks.anomalies.causes import unproven_key
from ...checks.effects import Bounds, is_live
from ...checks.findings import finding
from ...checks.grouping import group_by
from ...checks.sends import with_sends
from ...checks.trust import counts
from ...dialects.requests import is_model_call, writes
from ...model.records import Record, Settings
from ...model.report import Finding
from ...targets.runs import A_DAY_LATER, RunRecord

ASSUMED = (
    "What the agent keeps in memory stands for a store, since a function's crash does not clear "
    "it. To check that, test it as a command."
)
_FIX = "Keep that record in a database, and name it with --store." + with_a_key(
    " Or send an idempotency key that is the same in every run.", otherwise=""
)
_SETTLE = "If the memory only stands for a database in this test, give a --reset that clears it."


def with_the_delay(found: Finding, run: RunRecord) -> Finding:
    """Or else nothing would explain a claim that has run out, or a key that has changed."""
    if not (run.redelivered_after and found.code.endswith("duplicate_write")):
        return found
    minutes = f"{run.redelivered_after / 60:.0f} minutes"
    when = "a day" if run.redelivered_after == A_DAY_LATER else minutes
    return found.model_copy(
        update={"message": f"{found.message} The redelivery came {when} later."}
    )


def resent_keys(records: list[Record], settings: Settings) -> dict[str, list[Record]]:
    """By its hash, the uses of each key that more than one delivery sent."""
    keyed = (x for x in records if x.key_hash and not (x.idempotent or settings.excuses(x)))
    uses = group_by(keyed, lambda each: each.key_hash or "")
    return {key: its for key, its in uses.items() if len({x.invocation_id for x in its}) > 1}


def keys_that_changed(today: list[Record], tomorrow: list[Record]) -> set[str]:
    """Today's, of the writes that had a new one in the same case, redelivered a day later."""
    keys = {each.key_hash for each in today}
    names = {each.name for each in tomorrow if each.key_hash and each.key_hash not in keys}
    return {each.key_hash for each in today if each.key_hash and each.name in names}


def dated_key(uses: list[Record]) -> Finding:
    """Only a doubt, since the work may be meant to happen once each day."""
    advice = "Take the key's hour or date from the event or an argument, not from the clock."
    return finding(
        "possible_duplicate_write",
        f"Only its key kept {uses[0].name} from a repeat, and a redelivery a day later had another "
        "key. So may one that comes just after the hour or the date changes.",
        [uses[0], uses[-1]],
        bounds=Bounds(least=1, most=2),
        about_identity=False,
        cause="key_changed",
        fix=advice,
        settled_by=advice,
    )


def skipped_from_memory(
    run: RunRecord, records: list[Record], folded: list[Record]
) -> Record | None:
    """The write that a function's crash followed, if the next delivery skipped it although no
    store or service can have told of it. A checkpoint counts, so `run` still has its bookkeeping.
    """
    world, write = run.world, next((x for x in folded if is_live(x) and _has_crashed(x)), None)
    if write is None or run.relay or world.has_changed or world.unseen or world.blind_spots:
        return None
    written_to = {each.request.server for each in records if each.request and writes(each)}
    for each in _of_later_deliveries(write, records):
        asks = each.request and each.request.server in written_to and not is_model_call(each)
        if asks or each.name == write.name:
            return None
    return write if len(run.deliveries) > 1 else None


def doubts(
    write: Record, run: RunRecord, records: list[Record], baseline: list[Record]
) -> list[Finding]:
    """Of such a write. None where the world may be in memory too, or a repeat would do no harm."""
    sent = [each for each in with_sends([write]) if each.request]
    has_marks = any(each.request is None for each in _of_later_deliveries(write, records))
    if run.has_its_own_world or has_marks or write.idempotent or write.harmless:
        return []
    stable_keys = {each.key_hash for each in with_sends(baseline)}
    has_stable_keys = all(each.key_hash and each.key_hash in stable_keys for each in sent)
    if has_stable_keys and all(map(counts, sent)):
        return []
    unproven = (x for x in sent if has_stable_keys and x.key_basis == "unproven")
    settle = next((unproven_key(each).fix for each in unproven), _SETTLE)
    message = (
        f"After a crash, {write.name} was skipped only because the agent remembered it: it looked "
        "at no store or service. A real crash clears that memory."
    )
    bounds = Bounds(least=1, most=2)
    return [
        finding(
            "possible_duplicate_write",
            message,
            [write],
            bounds=bounds,
            cause="kept_in_memory",
            fix=_FIX,
            settled_by=settle,
        )
    ]


def _has_crashed(write: Record) -> bool:
    scenarios = (SCENARIOS.get(each.fault or "") for each in (write, *write.sends))
    return any(each and each.caller_sees is CallerSees.CRASH for each in scenarios)


def _of_later_deliveries(write: Record, records: list[Record]) -> Iterator[Record]:
    return (x for x in records if x.invocation_id != write.invocation_id and x.start > write.start)
