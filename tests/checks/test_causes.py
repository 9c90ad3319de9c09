"""A duplicate's cause says why the write was repeated."""

import pytest

from checks.notation import K, probe
from support import judge, op, span

HANDLER = span({})


def cause(*spans):
    [found] = [each for each in judge(*spans).findings if each.code == "duplicate_write"]
    return found.cause


def delivery(invocation, message):
    return {"invocation__id": invocation, "invocation__delivery_id": message}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (delivery("a", "m1"), delivery("b", "m1"), "redelivery"),
        (delivery("a", "m1"), delivery("b", "m2"), "repeated_call"),
        (delivery("a", None), delivery("b", None), "redelivery"),
        (delivery("a", None), delivery("a", None), "repeated_call"),
        (delivery("a", None), {}, "redelivery"),
        ({"ledger__id": "one process"}, {"ledger__id": "another"}, "redelivery"),
        ({"parent": HANDLER}, {"parent": HANDLER, "trace": 2}, "redelivery"),
        ({"parent": HANDLER}, {"parent": HANDLER}, "repeated_call"),
        # A write with no parent starts a trace of its own even on a plain retry.
        ({}, {"trace": 2}, "repeated_call"),
        ({"parent": HANDLER}, {"trace": 2}, "repeated_call"),
    ],
)
def test_a_redelivery_is_the_same_work_arriving_again(first, second, expected):
    assert cause(op(**first), op(**second)) == expected


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([op(at=0, lasts=2), op(at=1)], "race"),
        ([op(at=0, lasts=1), op(at=1)], "repeated_call"),
        ([op(at=0, lasts=2, transactional=True), op(at=1, transactional=True)], "repeated_call"),
        ([op(at=0, lasts=5, replayed=True, effect_id="a"), op(at=1, effect_id="b")], "race"),
    ],
)
def test_a_race_needs_two_attempts_in_flight_at_once(spans, expected):
    assert cause(*spans) == expected


@pytest.mark.parametrize(
    "spans",
    [
        pytest.param([op("UNKNOWN"), op(), op()], id="the lost attempt may have made nothing"),
        pytest.param([op("UNKNOWN"), op(replayed=True), op()], id="a replay brought the answer"),
        pytest.param(
            [op("UNKNOWN", at=0), op(replayed=True, at=2, lasts=0), op(at=2)],
            id="within one tick of the clock",
        ),
    ],
)
def test_a_lost_reply_is_not_blamed_for_a_repeat_after_an_acknowledgement(spans):
    assert cause(*spans) == "repeated_call"


@pytest.mark.parametrize(("second_key", "expected"), [("k", "key_ignored"), ("j", "key_changed")])
def test_a_duplicate_that_only_a_probe_shows_is_explained_by_the_attempts(second_key, expected):
    spans = [op(**K), op(idempotency_key=second_key, replayed=True), probe(2)]
    assert cause(*spans) == expected
