"""Findings, invariants and the key check agree on what one write and one span are."""

import pytest

from agentidem_analyzer import at_most_once, exactly_once, invariant
from support import codes, judge, op, seal, span


def default(hash_digit, key=None, **more):
    return op(identity=None, identity_hash=hash_digit * 32, idempotency_key=key, **more)


def outcome(*spans, of):
    return judge(*spans, invariants=[of]).invariants[0].outcome


def test_fresh_keys_do_not_divide_a_default_identity():
    spans = [default("a", "k1"), default("a", "k2")]
    assert codes(judge(*spans)) == ["duplicate_write"]
    assert outcome(*spans, of=at_most_once("refund")) == "failed"


def test_a_shared_key_joins_default_identities_for_invariants():
    once = exactly_once("refund")
    assert outcome(default("a", "k"), default("b", "k"), of=once) == "passed"
    assert outcome(default("a", "k"), default("b", "k"), default("c", "k"), of=once) == "passed"
    assert outcome(default("a", "k"), default("b", "j"), of=once) == "failed"
    assert outcome(default("a"), default("b"), of=once) == "failed"
    explicit = [op(identity=identity, idempotency_key="k") for identity in "ab"]
    assert outcome(*explicit, of=once) == "failed"


@pytest.mark.parametrize(
    ("deliveries", "scope", "expected"),
    [
        (("m1", "m2"), "invocation", ["key_reused"]),
        (("m1", "m1"), "invocation", ["deduplicated_write"]),
        # It may be a redelivery, whose key is rightly the same.
        ((None, None), "invocation", []),
        (("m1", None), "invocation", []),
        (("m1", "m2"), None, ["deduplicated_write"]),
    ],
)
def test_one_key_over_two_deliveries(deliveries, scope, expected):
    spans = []
    for number, delivery in enumerate(deliveries):
        write = op(idempotency_key="k", scope=scope, invocation__id=f"i{number}", index=0)
        spans += [write, seal(f"i{number}", 1, delivery=delivery)]
    assert codes(judge(*spans)) == expected


@pytest.mark.parametrize(
    ("first", "second", "reused"),
    [
        ({}, {}, True),
        ({"observation": "LOST"}, {}, False),
        ({}, {"trace": 2}, False),
        ({}, {"arguments": '{"n":1}'}, False),
        ({}, {"arguments": None}, False),
        ({"arguments": None}, {}, False),
    ],
)
def test_a_key_on_two_default_identities_is_reused_only_by_a_call_meant_as_new(
    first, second, reused
):
    one = default("a", "k", **({"arguments": '{"n":1}'} | first))
    other = default("b", "k", **({"arguments": '{"n":2}'} | second))
    assert codes(judge(one, other)) == (["key_reused"] if reused else [])


def shifted(original, microseconds):
    start = int(original["startTimeUnixNano"]) + 1000 * microseconds
    return original | {"startTimeUnixNano": str(start)}


@pytest.mark.parametrize("first", [4, 5])
@pytest.mark.parametrize(("apart", "copies"), [(0, 1), (1, 1), (2, 2)])
def test_every_check_has_the_same_tolerance_for_a_resent_span(first, apart, copies):
    tool = span({"gen_ai.tool.name": "refund", "gen_ai.tool.call.arguments": '{"id": 1}'})
    for original in (op(), op(kind="READ", identity=None), tool):
        spans = [shifted(original, first), shifted(original, first + apart)]
        assert judge(*spans, write=["refund"]).counts.operations == copies


@pytest.mark.parametrize(("present", "missing"), [((1, 2), None), ((0, 2), 1), ((1,), 1)])
def test_grace_excuses_only_the_records_from_before_the_export_began(present, missing):
    records = [op(kind="READ", invocation__id="i", index=n, at=n) for n in present]
    report = judge(*records, seal("i", 3, at=0, lasts=4), span({}, at=900), grace="1m")
    assert [finding.missing for finding in report.findings] == ([missing] if missing else [])


async def never_awaited():
    return False


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        (lambda history: (step.name == "other" for step in history), "inconclusive"),
        (lambda history: map(bool, history), "inconclusive"),
        (lambda history: never_awaited(), "inconclusive"),
        (lambda history: at_most_once("refund"), "inconclusive"),
        (lambda history: [step.name == "other" for step in history], "failed"),
        (lambda history: [step.name == "refund" for step in history], "passed"),
        (lambda history: {"small": False}, "failed"),
        (lambda history: [[False]], "failed"),
        (lambda history: {"small": False}.values(), "failed"),
        (lambda history: history.writes(), "passed"),
        (lambda history: None, "passed"),
        (lambda history: 0, "failed"),
    ],
)
def test_an_invariant_passes_only_if_its_checks_have_run(check, expected):
    assert outcome(op(), of=invariant(check)) == expected
