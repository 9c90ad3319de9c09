import pytest

from agentidem_analyzer import analyze
from support import analyze_bytes, batch, codes, judge, lines, op, seal

DAY = 86_400
K = {"idempotency_key": "k"}

HISTORIES = {
    "twice": ([op(), op()], "duplicate_write", 2, 2, "repeated_call"),
    "lost": ([op(observation="LOST"), op()], "duplicate_write", 2, 2, "lost_acknowledgement"),
    "unknown": ([op("UNKNOWN"), op()], "possible_duplicate_write", 1, 2, "lost_acknowledgement"),
    "unknown alone": ([op("UNKNOWN")], "unknown_outcome", 0, 1, None),
    "no status": ([op(None)], "unknown_outcome", 0, 1, None),
    "same key": ([op("UNKNOWN", **K), op(**K)], "deduplicated_write", 1, 1, None),
    "fresh key": ([op(**K), op(idempotency_key="j")], "duplicate_write", 2, 2, "key_changed"),
    "dropped key": ([op(**K), op()], "duplicate_write", 2, 2, "key_changed"),
    "ignored key": (
        [op(effect_id="a", **K), op(effect_id="b", **K)],
        "duplicate_write",
        2,
        2,
        "key_ignored",
    ),
    "expired key": (
        [op(at=0, **K), op(at=DAY - 1, **K), op(at=DAY + 1, **K)],
        "duplicate_write",
        2,
        2,
        "key_ignored",
    ),
    "keys cut alike": (
        [op(idempotency_key_hash=h * 32, **K) for h in "ab"],
        "duplicate_write",
        2,
        2,
        "key_changed",
    ),
    "same effect": ([op(effect_id="a"), op(effect_id="a")], "deduplicated_write", 1, 1, None),
    "upsert": ([op(idempotent=True), op(idempotent=True)], "deduplicated_write", 1, 1, None),
    "upsert of two": (
        [op(idempotent=True, effect_id=e) for e in "ab"],
        "duplicate_write",
        2,
        2,
        "repeated_call",
    ),
    "replay": ([op(), op(replayed=True)], "deduplicated_write", 1, 1, None),
    "replay overtaken": (
        [op(at=0, lasts=5, replayed=True), op(at=1)],
        "deduplicated_write",
        1,
        1,
        None,
    ),
    "replay proves no more": (
        [op(), op("UNKNOWN"), op(replayed=True)],
        "possible_duplicate_write",
        1,
        2,
        "repeated_call",
    ),
    "race": ([op(at=0, lasts=5), op(at=1)], "duplicate_write", 2, 2, "race"),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_counting(name):
    history, *expected = HISTORIES[name]
    [found] = judge(*history).findings
    assert [found.code, found.effects.least, found.effects.most, found.cause] == expected
    assert bool(found.fix) == (found.severity != "INFO")


@pytest.mark.parametrize(
    "history",
    [
        [op("FAILED"), op()],
        [op(), op(identity="p2")],
        [op(), op(name="notify")],
        [op(run__id="a"), op(run__id="b")],
        [op("FAILED", None), op(identity=None)],
        [op(kind="READ"), op(kind="READ"), op()],
        [op(effect_id="a", **K), op(identity="p2", effect_id="b", **K)],
    ],
)
def test_correct_agents_are_not_flagged(history):
    assert codes(judge(*history)) == []


def test_a_span_exported_twice_is_one():
    write, look = op(), op(kind="READ")
    report = judge(write, look, write, look)
    assert report.safe
    assert dict(report.counts) == {"spans": 4, "operations": 2, "writes": 1}


def test_seeded_ids_do_not_hide_a_repeat():
    first = op()
    assert codes(judge(first, op() | {"spanId": first["spanId"]})) == ["duplicate_write"]


def test_environments_never_mix():
    assert analyze_bytes(lines(batch([op()], "staging"), batch([op()], "production"))).safe


def test_a_key_on_two_identities_swallows_the_second():
    assert codes(judge(op(**K), op(identity="p2", **K))) == ["key_reused"]
    assert judge(op(at=0, **K), op(identity="p2", at=DAY + 1, **K)).safe


def test_a_write_without_an_identity_beside_a_namesake():
    assert codes(judge(op(identity=None), op())) == ["identity_missing"]
    assert judge(op(identity=None), op(name="other")).safe


def test_a_cut_hash_is_incomplete_evidence():
    assert codes(judge(op(identity_hash="abc"))) == ["incomplete_evidence"]


@pytest.mark.parametrize(
    ("deliveries", "causes"),
    [((None, None), []), (("m1", "m2"), []), (("m1", "m1"), ["redelivery"])],
)
def test_invocation_scope_follows_the_delivery(deliveries, causes):
    spans = []
    for name, delivery in zip("ab", deliveries, strict=True):
        spans += [op(scope="invocation", invocation__id=name, index=0), seal(name, 1, 0, delivery)]
    assert [finding.cause for finding in judge(*spans).findings] == causes


def test_scope_and_window():
    history = [op(at=0, trace=1), op(at=7200, trace=2)]
    assert not judge(*history, window="3h").safe
    assert judge(*history, window="1h").safe
    assert judge(*history, scope="trace").safe


def test_nothing_to_judge_is_not_safe():
    assert codes(judge(op(kind="READ"))) == ["no_writes"]
    assert codes(analyze([])) == ["no_writes"]
    assert judge(seal("a", 0)).safe


def test_invocation_scope_with_no_invocation_is_not_safe():
    spans = [op(scope="invocation", trace=trace) for trace in (1, 2)]
    assert codes(judge(*spans)) == ["possible_duplicate_write"]


@pytest.mark.parametrize("mask", ["****", "REDACTED", "[Scrubbed due to 'session']"])
def test_masked_ids_are_not_equal_ids(mask):
    spans = [op(effect_id=mask, idempotency_key=mask) for _ in range(2)]
    assert codes(judge(*spans)) == ["duplicate_write"]
