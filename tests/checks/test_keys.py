"""`key_reused`: one key on writes that are certainly different, and never on a retry."""

import json

import pytest

from checks.notation import DAY, K, by_default, config, ids, listed, tool
from support import codes, judge, op


def is_reused(*spans, **options):
    return "key_reused" in codes(judge(*spans, **options))


def test_the_first_write_is_listed_with_those_that_were_swallowed():
    first, retry, second, third = (op(identity=each, **K) for each in ("p1", "p1", "p2", "p3"))
    found = judge(first, retry, second, third).findings[0]
    assert (found.code, found.severity) == ("key_reused", "ERROR")
    assert listed(found) == ids(first, second, third)


@pytest.mark.parametrize(("later", "reused"), [(DAY, True), (DAY + 1, False)])
def test_a_key_swallows_other_writes_for_its_whole_lifetime(later, reused):
    assert is_reused(op(at=0, **K), op(identity="p2", at=later, **K)) == reused


def test_a_write_with_no_identity_does_not_hide_a_reuse_after_it():
    assert is_reused(op(identity=None, **K), op(**K), op(identity="p2", **K))


@pytest.mark.parametrize(
    ("of_first_write", "of_second_write", "reused"),
    [
        (["a"], "b", False),
        ([None, "a"], "b", False),
        (["a", None], "b", False),
        (["a"], "a", True),
        (["a"], None, True),
        ([None], "a", True),
    ],
)
def test_only_an_effect_id_of_its_own_shows_that_a_write_was_not_swallowed(
    of_first_write, of_second_write, reused
):
    attempts = [op(effect_id=each, **K) for each in of_first_write]
    assert is_reused(*attempts, op(identity="p2", effect_id=of_second_write, **K)) == reused


SPELLINGS = [
    ("222", "222.00", False),
    ("Acme Ltd", "ACME LTD", False),
    ("222", "$222", False),
    ("$222", "€222", True),
    ("222", "223", True),
]


@pytest.mark.parametrize(("first", "second", "reused"), SPELLINGS)
def test_an_identity_in_another_spelling_is_a_retry(first, second, reused):
    assert is_reused(op(identity=first, **K), op(identity=second, **K)) == reused


@pytest.mark.parametrize("match", ["exact", "loose"])
@pytest.mark.parametrize(("first", "second", "reused"), SPELLINGS)
def test_tool_arguments_in_another_spelling_are_a_retry(tmp_path, match, first, second, reused):
    calls = [tool({"what": each, "request": "k"}) for each in (first, second)]
    rules = config(tmp_path, idempotency_key="request", match=match)
    assert is_reused(*calls, config=rules) == reused


def arguments(**values):
    return {"arguments": json.dumps(values)}


FIVE, SIX = arguments(amount=5), arguments(amount=6)


@pytest.mark.parametrize(
    ("first", "second", "reused"),
    [
        pytest.param(FIVE, SIX, True, id="after an acknowledgement"),
        pytest.param(
            FIVE | {"invocation__id": "a"},
            SIX | {"invocation__id": "a", "trace": 2},
            True,
            id="in one invocation",
        ),
        pytest.param(FIVE | {"status": "UNKNOWN"}, SIX, False, id="after a timeout"),
        pytest.param(FIVE | {"observation": "LOST"}, SIX, False, id="after a lost reply"),
        pytest.param(FIVE, SIX | {"trace": 2}, False, id="in another trace"),
        pytest.param(
            FIVE | {"invocation__id": "a"},
            SIX | {"invocation__id": "b"},
            False,
            id="in another invocation",
        ),
        pytest.param(
            arguments(amount=5, sent="2026-01-01T10:00:00"),
            arguments(amount=5, sent="2026-01-01T10:00:07"),
            False,
            id="only a timestamp differs",
        ),
        pytest.param({}, SIX, False, id="first arguments not recorded"),
        pytest.param(FIVE, {}, False, id="second arguments not recorded"),
    ],
)
def test_a_default_identity_is_another_write_only_if_it_was_meant_as_new(first, second, reused):
    assert is_reused(by_default("a", **first, **K), by_default("b", **second, **K)) == reused


def test_a_default_identity_beside_an_explicit_one_may_be_the_same_write():
    assert not is_reused(by_default("a", **K), op(**K))
    assert not is_reused(op(**K), by_default("a", **K))


@pytest.mark.parametrize(
    ("scope", "deliveries", "reused"),
    [
        ("invocation", ("m1", "m2"), True),
        ("invocation", ("m1", "m1"), False),
        ("invocation", ("m1", None), False),
        (None, ("m1", "m2"), False),
    ],
)
def test_a_key_must_differ_between_messages_only_for_a_write_that_each_may_make(
    scope, deliveries, reused
):
    spans = [
        op(scope=scope, invocation__id=name, invocation__delivery_id=delivery, **K)
        for name, delivery in zip("ab", deliveries, strict=True)
    ]
    assert is_reused(*spans) == reused


def test_each_of_three_writes_may_have_an_effect_of_its_own():
    assert not is_reused(*(op(identity=each, effect_id=each, **K) for each in "abc"))
