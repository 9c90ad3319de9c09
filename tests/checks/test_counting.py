"""Which attempts are taken for one effect, and which for two."""

import pytest

from checks.notation import DAY, K, bounds, config, decision, tool
from support import codes, judge, op

ONCE = [("deduplicated_write", 1, 1)]
TWICE = [("duplicate_write", 2, 2)]
MAYBE_TWICE = [("possible_duplicate_write", 1, 2)]


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([op("UNKNOWN"), op(replayed=True)], ONCE),
        ([op("UNKNOWN"), op(idempotent=True)], ONCE),
        ([op("UNKNOWN"), op(replayed=True, effect_id="a")], ONCE),
        ([op("UNKNOWN", **K), op(effect_id="a", **K)], ONCE),
        ([op(effect_id="a", **K), op("UNKNOWN", **K)], ONCE),
        ([op("UNKNOWN"), op("UNKNOWN"), op(replayed=True)], MAYBE_TWICE),
    ],
)
def test_a_deduplicated_retry_settles_one_lost_reply(spans, expected):
    assert bounds(judge(*spans)) == expected


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([op(at=0, **K), op(at=DAY, **K)], ONCE),
        ([op(at=0, **K), op(at=DAY + 1, **K)], TWICE),
        # The first use is the one that starts first, though another may end before it.
        ([op(at=0, lasts=60, **K), op(at=30, **K), op(at=DAY + 10, **K)], TWICE),
    ],
)
def test_a_key_holds_for_its_whole_lifetime_from_its_first_use(spans, expected):
    assert bounds(judge(*spans)) == expected


@pytest.mark.parametrize(("apart", "expected"), [(3600, TWICE), (3601, [])])
def test_a_window_excuses_only_attempts_that_are_further_apart(apart, expected):
    assert bounds(judge(op(at=0), op(at=apart), window="1h")) == expected


@pytest.mark.parametrize(
    ("match", "amounts", "expected"),
    [
        ("exact", ["222", "$222.00"], MAYBE_TWICE),
        ("exact", ["$222", "€222"], []),
        ("loose", ["222", "$222.00"], TWICE),
        ("loose", ["222", "$222", "€222"], TWICE),
    ],
)
def test_spellings_may_be_one_write_but_currencies_never_are(tmp_path, match, amounts, expected):
    calls = [tool({"amount": amount}) for amount in amounts]
    assert bounds(judge(*calls, config=config(tmp_path, match=match))) == expected


def test_failures_in_two_spellings_made_nothing():
    calls = [op("FAILED", amount, hook="langchain", loose_hash="a" * 32) for amount in ("5", "$5")]
    assert codes(judge(*calls)) == []


def test_one_approved_call_with_a_write_inside_it_is_not_in_doubt():
    approval = decision("APPROVED", at=0)
    call = tool({"payment_id": "p1"}, at=1, lasts=5)
    inside = op(name="mark_seen", idempotent=True, parent=call, at=2)
    assert codes(judge(approval, call, inside, write=["refund:payment_id"])) == []


def test_a_tool_span_without_the_span_of_ours_that_it_would_leave_proves_no_effect():
    unfinished = tool({"payment_id": "p1"}, result=None, trace=1)
    assert bounds(judge(unfinished, op(trace=2), write=["refund:payment_id"])) == MAYBE_TWICE


@pytest.mark.parametrize(
    ("amounts", "code"), [((1, 1), "duplicate_write"), ((1, 2), "possible_duplicate_write")]
)
def test_a_partial_identity_proves_a_duplicate_only_of_equal_calls(amounts, code):
    calls = [tool({"payment_id": "p1", "amount": n}, result='"ok"') for n in amounts]
    assert judge(*calls, write=["refund:payment_id,ticket"]).findings[0].code == code
    assert judge(*calls, write=["refund:payment_id"]).findings[0].code == "duplicate_write"


def test_nothing_that_one_write_or_trace_shows_is_lost_to_the_next():
    names = [f"write_{n}" for n in range(100)]
    keyed = [op(name=name, idempotency_key=name) for name in names for _ in "12"]
    assert len(judge(*keyed).assumptions) == len(names) + 1
    calls = [("a", "UNKNOWN"), ("b", "SUCCESS")]
    spans = [
        op(status, None, name=name, identity_hash=letter * 32, trace=trace + 1)
        for trace, name in enumerate(names)
        for letter, status in calls
    ]
    assert sum(each.cause == "respelled" for each in judge(*spans).findings) == len(names)


def test_a_read_with_a_writes_name_and_identity_is_no_attempt_at_it():
    seen = []
    judge(op(kind="READ"), op(), invariants=[lambda h: seen.extend(h.effects())])
    assert [each.kind for each in seen] == ["WRITE"]
