"""A span that arrives twice counts once, and two spans are never taken for one."""

from itertools import permutations

import pytest

from support import codes, judge, op


def copy_of(original, *, microseconds_later=0, **fields):
    """A span with the ids and the start of `original`, which may say something else."""
    start = int(original["startTimeUnixNano"]) + 1000 * microseconds_later
    return original | {"attributes": op(**fields)["attributes"], "startTimeUnixNano": str(start)}


def steps(*spans):
    seen = []
    judge(*spans, invariants=[seen.extend])
    return seen


@pytest.mark.parametrize(("microseconds", "writes"), [(0, 1), (1, 1), (2, 2), (1000, 2)])
def test_equal_ids_are_one_span_only_if_the_starts_differ_by_rounding(microseconds, writes):
    first = copy_of(op(), microseconds_later=7)
    assert judge(first, copy_of(first, microseconds_later=microseconds)).counts.writes == writes


@pytest.mark.parametrize(("microseconds", "writes"), [(999, 1), (1000, 2)])
def test_a_store_may_cut_a_time_to_milliseconds(microseconds, writes):
    first = op()
    assert judge(first, copy_of(first, microseconds_later=microseconds)).counts.writes == writes


def test_spans_that_start_together_are_two_if_either_id_differs():
    first = op(at=0)
    for other in (op(at=0), op(at=0, trace=2) | {"spanId": first["spanId"]}):
        assert codes(judge(first, other)) == ["duplicate_write"]


def test_copies_are_found_among_spans_that_are_nearly_the_same():
    first = op(at=0)
    others = [
        op(at=0),
        op(at=0, trace=2) | {"spanId": first["spanId"]},
        copy_of(first, microseconds_later=2000),
    ]
    spans = [first, *others]
    resent = [copy_of(each, microseconds_later=1) for each in spans]
    counts = judge(*spans, *resent).counts
    assert (counts.writes, counts.operations) == (4, 4)


@pytest.mark.parametrize(
    ("kept", "dropped"),
    [
        ({"status": "FAILED"}, {"status": "UNKNOWN", "pending": True}),
        ({"status": "SUCCESS"}, {"status": "UNKNOWN", "pending": True}),
        ({"status": "SUCCESS"}, {"status": "UNKNOWN", "arguments": '{"amount": 25}'}),
        ({"status": "UNKNOWN"}, {"status": "FAILED", "arguments": '{"amount": 25}'}),
    ],
)
def test_the_finished_copy_is_kept_and_no_copy_hides_an_effect(kept, dropped):
    earlier, write = op(), op(**kept)
    for copies in permutations([write, copy_of(write, **dropped)]):
        assert [step.status for step in steps(earlier, *copies)] == ["SUCCESS", kept["status"]]


def test_the_copy_that_says_more_is_kept():
    write = op(arguments='{"amount": 25}')
    for copies in permutations([write, copy_of(write)]):
        assert [step.arguments for step in steps(*copies)] == [{"amount": 25}]


def test_the_choice_between_copies_does_not_depend_on_their_order():
    write = op(effect_id="re_1")
    copies = [write, copy_of(write, effect_id="re_2")]
    assert steps(*copies)[0].effect_id == steps(*reversed(copies))[0].effect_id


def test_attempts_are_in_order_of_start_and_then_of_index():
    placings = [(2, 0), (1, 2), (1, 1), (1, 0)]
    spans = [op(at=at, index=index) for at, index in placings]
    assert [step.span_id for step in steps(*spans)] == [each["spanId"] for each in spans[::-1]]


def test_a_store_may_round_a_time_up_to_milliseconds():
    rounded = op()
    assert judge(copy_of(rounded, microseconds_later=-400), rounded).counts.writes == 1
