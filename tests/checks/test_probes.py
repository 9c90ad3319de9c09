"""What a look at the real resource proves about the number of effects."""

import pytest

from checks.notation import K, bounds, by_default, ids, listed, probe
from support import codes, judge, op

J = {"idempotency_key": "j"}


def test_a_plain_write_adds_to_the_effect_that_a_probe_had_found():
    assert bounds(judge(probe(1), op())) == [("duplicate_write", 2, 2), ("unrecorded_effect", 2, 2)]


@pytest.mark.parametrize("tie", [K, {"replayed": True}, {"idempotent": True}])
def test_a_write_that_may_have_met_the_effect_found_is_no_certain_duplicate(tie):
    report = judge(probe(1), op(**tie))
    assert report.safety == "inconclusive"
    assert ("unrecorded_effect", 1, 2) in bounds(report)


def test_two_effects_are_a_duplicate_even_if_no_attempt_left_a_span():
    report = judge(op(identity="p2"), probe(2))
    assert bounds(report) == [("duplicate_write", 2, 2), ("unrecorded_effect", 2, 2)]


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        pytest.param(
            [op(at=0, lasts=1), probe(0, True, at=1)],
            [("missing_effect", 0, 0)],
            id="it ended as the probe began",
        ),
        pytest.param([op(at=0, lasts=2), probe(0, True, at=1)], [], id="it was still running"),
        pytest.param(
            [op(at=0), op(at=1, lasts=9), probe(1, True, at=5)],
            [("duplicate_write", 2, 2)],
            id="one was found and one still running",
        ),
        pytest.param(
            [op(at=0), op(at=1, lasts=9), op(at=2, lasts=9), probe(0, True, at=5)],
            [("duplicate_write", 2, 2), ("missing_effect", 2, 2)],
            id="one was missing and two still running",
        ),
    ],
)
def test_a_settled_probe_speaks_only_of_successes_that_had_ended(spans, expected):
    assert bounds(judge(*spans)) == expected


@pytest.mark.parametrize(
    ("retries", "expected"),
    [
        ([], []),
        ([K], [("unknown_outcome", 0, 1)]),
        ([K, J], [("possible_duplicate_write", 0, 2)]),
    ],
)
def test_each_key_that_is_retried_after_a_settled_probe_can_still_land(retries, expected):
    before = [op("UNKNOWN", **K), op("UNKNOWN", **J), probe(0, True)]
    assert bounds(judge(*before, *(op("UNKNOWN", **key) for key in retries))) == expected


@pytest.mark.parametrize(
    ("found", "settled", "expected"),
    [
        (3, False, []),
        (3, True, []),
        (2, False, []),
        (2, True, [("missing_effect", 0, 0)]),
        (4, False, [("duplicate_write", 2, 2), ("unrecorded_effect", 2, 2)]),
    ],
)
def test_a_probe_also_finds_the_effects_of_earlier_windows(found, settled, expected):
    writes = [op(at=0), op(at=10_000), op(at=20_000)]
    assert bounds(judge(*writes, probe(found, settled, at=20_001), window="1h")) == expected


@pytest.mark.parametrize(
    ("spans", "code"),
    [
        ([op("FAILED"), probe(1)], "unrecorded_effect"),
        ([op(), probe(0, True)], "missing_effect"),
    ],
)
def test_a_disagreement_lists_the_attempt_and_the_probe(spans, code):
    [found] = judge(*spans).findings
    assert (found.code, found.identity, listed(found)) == (code, "p1", ids(*spans))


def test_a_probe_finds_its_write_although_a_namesake_has_a_default_identity():
    assert codes(judge(by_default("a"), op("UNKNOWN"), probe(1))) == []


def test_a_surplus_is_set_against_the_effects_of_every_window():
    [found] = judge(op(at=0), op(at=100), probe(3, at=101), window="10s").findings[-1:]
    assert "found 3 effects of refund(p1), where the spans account for at most 2" in found.message
