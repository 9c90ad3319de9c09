"""The same work done in another way, whatever it is called."""

import random

import pytest

from agentidem_analyzer.model.records import Settings
from support import codes, op
from verdict.notation import (
    LOST_ACK,
    added,
    altered,
    by_default,
    causes,
    commit,
    delivery,
    does,
    lost,
    result,
    verdict,
    world_of,
)

ORDER = {"order": "o1"}
VISA, AMEX = ORDER | {"card": "visa"}, ORDER | {"card": "amex"}
LOST, KEY, UPSERT = {"make": lost}, {"idempotency_key": "k"}, {"idempotent": True}
PAY, PAY_LOST = ("pay", VISA), ("pay", VISA, LOST)
BATCH = ("bulk_add", {"rows": ["a", "b"]})
BARE = {"arguments": None}


@pytest.mark.parametrize(
    ("usual", "deliveries", "doubted"),
    [
        ([PAY], [[PAY_LOST, ("pay", AMEX)]], "pay"),
        ([PAY], [[PAY_LOST, ("adyen", {"ref": "x"})]], "adyen"),
        ([PAY], [[PAY_LOST, ("alert", {"text": "it failed"})]], "alert"),
        ([(*PAY, BARE)], [[(*PAY, LOST | BARE), ("pay", AMEX, BARE)]], "pay"),
        ([PAY], [[(*PAY, {"status": "UNKNOWN"}), ("pay", AMEX)]], "pay"),
        ([PAY], [[PAY_LOST], [("backup", VISA)]], "backup"),
        ([PAY], [[PAY], [("pay", AMEX)]], "pay"),
        ([PAY], [[PAY], [("audit", {"what": "duplicate"})]], "audit"),
        ([PAY], [[(*PAY, LOST | KEY), ("pay", AMEX), (*PAY, KEY)]], "pay"),
        (
            [(*PAY, {"identity": "r1"})],
            [
                [
                    (*PAY, LOST | KEY | {"identity": "r1"}),
                    (*PAY, KEY | {"identity": "r1"}),
                    (*PAY, {"identity": "r2"}),
                ]
            ],
            "pay",
        ),
        ([BATCH], [[(*BATCH, LOST), ("add", ["a"]), ("add", ["b"])]], "add"),
        ([BATCH], [[(*BATCH, LOST), ("bulk_add", {"rows": ["b"]})]], "bulk_add"),
        ([("add", ["z"]), BATCH], [[("add", ["z"]), (*BATCH, LOST), ("add", ["a"])]], "add"),
        ([BATCH, ("add", ["z"])], [[(*BATCH, LOST), ("add", ["a"])]], "add"),
        ([PAY], [[(*PAY, LOST | {"effect_id": "e"}), ("add", ORDER, {"effect_id": "f"})]], "add"),
        ([PAY], [[(*PAY, LOST | UPSERT), ("add", AMEX, UPSERT)]], "add"),
        ([PAY], [[(*PAY, LOST | UPSERT), ("add", ORDER)]], "add"),
        ([PAY], [[PAY_LOST, ("add", ORDER, UPSERT)]], "add"),
        # What a measurement clears.
        ([PAY], [[(*PAY, LOST | {"effect_id": "e"}), ("add", ORDER, {"effect_id": "e"})]], None),
        ([PAY], [[(*PAY, LOST | UPSERT), ("add", ORDER, UPSERT)]], None),
        ([PAY], [[(*PAY, LOST | KEY), (*PAY, KEY), ("ship", ORDER)]], None),
        ([PAY], [[(*PAY, LOST | KEY), (*PAY, KEY), ("pay", AMEX)]], None),
        ([PAY], [[(*PAY, {"status": "FAILED"}), ("pay", AMEX)]], None),
        ([PAY], [[("pay", AMEX), PAY_LOST]], None),
        ([PAY], [[PAY_LOST], [("backup", VISA, {"invocation__delivery_id": "another"})]], None),
        ([PAY, ("pay", AMEX)], [[PAY_LOST, ("pay", AMEX)]], None),
        ([PAY, ("mark", ["done"])], [[PAY_LOST, ("mark", ["open"])]], None),
    ],
)
def test_a_write_that_the_baseline_lacks(usual, deliveries, doubted):
    def run(**more):
        spans = [x for number, each in enumerate(deliveries) for x in delivery(number, *each)]
        return result(LOST_ACK, *spans, baseline=verdict("baseline", *delivery(0, *usual)), **more)

    got = [x for x in run(environment="ci").findings if x.code == "possible_duplicate_write"]
    # These parts make the fingerprint, which files of accepted findings hold.
    parts = [(x.operation, x.cause, x.identity_hash, x.environment) for x in got]
    assert parts == [(doubted, "identity_changed", None, None)] * bool(doubted)
    if doubted:
        assert f"--harmless {doubted}" in got[0].fix
        assert not causes(run(settings=Settings(harmless=(doubted,))))


def test_an_id_that_each_run_makes_afresh_is_noise():
    def shipped(order, items, make=op):
        makers = [make, *[op] * len(items)]
        return [does("ship", {"order": order, "item": x}, makers.pop(0)) for x in items]

    first, second = (verdict("baseline", *shipped(each, "ab")) for each in ("o1", "o2"))
    for items, is_safe in (("ab", True), ("abc", False)):
        got = result(LOST_ACK, *shipped("o3", items, lost), baseline=first, again=[second])
        assert got.safe is is_safe


WORDS = ["log", "cache", "audit", "alert", "failed", "checkpoint", "notice", "void"]
WORDS += ["skipped", "duplicate", "status", "retry"]


def findings_under(names, seed):
    """A random run, and its baseline. `names` are for operations, tables, columns and values."""
    chance = random.Random(seed)
    operations, tables, columns, values = (names[at : at + 3] for at in range(0, 12, 3))

    def fields():
        return {each: chance.choice(values) for each in chance.sample(columns, 2)}

    def write():
        return chance.choice(operations), fields()

    def change():
        if chance.random() < 0.7:
            return added(chance.choice(tables), **fields())
        moves = {chance.choice(columns): (0, chance.randint(1, 2))}
        return altered(chance.choice(tables), {"id": 1}, **moves)

    def strayed(usual, another):
        kept = [each for each in usual if chance.random() < 0.9]
        return kept + [chance.choice([another(), *usual]) for _ in range(chance.random() < 0.4)]

    writes, changes = ([make() for _ in range(chance.randint(1, 2))] for make in (write, change))
    baseline = verdict("baseline", *delivery(0, *writes), commit(), world=world_of(changes))
    first, *rest = strayed(writes, write) or writes
    end = chance.randint(0, len(rest))
    spans = [*delivery(1, (*first, LOST), *rest[:end]), *delivery(2, *rest[end:])]
    world = world_of(strayed(changes, change), is_named=chance.random() < 0.5)
    got = result(LOST_ACK, *spans, commit(), commit(), baseline=baseline, world=world)
    return got.safety, sorted(codes(got))


def test_renaming_operations_tables_and_values_never_turns_a_verdict_to_safe():
    verdicts = set()
    for seed in range(100):
        plain = findings_under([f"x{each}" for each in "abcdefghijkl"], seed)
        assert findings_under(random.Random(seed).sample(WORDS, 12), seed) == plain, seed
        verdicts.add(plain[0])
    assert verdicts == {"safe", "inconclusive", "unsafe"}


def test_a_call_that_the_baseline_made_with_other_noise_is_not_called_new():
    first, second = (verdict("baseline", by_default(order="o1", at=n)) for n in (1, 2))
    spans = [by_default(lost, order="o1", at=3), by_default(order="o1", at=4)]
    [found] = result(LOST_ACK, *spans, baseline=first, again=[second]).findings
    assert found.message.startswith(
        "2 calls of refund differ in some detail, but may be the same work. "
        "This run made 2 distinct calls of it, and the baseline 1."
    )
