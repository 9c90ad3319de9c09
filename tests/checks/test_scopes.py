"""A write with `scope="invocation"` may happen once for each message."""

import pytest

from agentidem_otel.attributes import SUITE_DELIVERY_PREFIX
from checks.notation import bounds, decision, probe
from support import codes, judge, op, seal, span

HANDLER = span({})


def scoped(status="SUCCESS", **more):
    return op(status, scope="invocation", **more)


@pytest.mark.parametrize(
    ("parent", "second_trace", "expected"),
    [
        (HANDLER, 1, [("duplicate_write", 2, 2)]),
        (HANDLER, 2, []),
        # With nothing around them, the two may be for one message or for two.
        (None, 2, [("possible_duplicate_write", 1, 2)]),
    ],
)
def test_outside_any_invocation_the_enclosing_trace_is_the_scope(parent, second_trace, expected):
    spans = [scoped(parent=parent, trace=trace) for trace in (1, second_trace)]
    assert bounds(judge(*spans)) == expected


def test_a_scoped_write_with_nothing_around_it_may_repeat_an_unscoped_one():
    assert not judge(scoped(), op()).safe


def test_a_redelivery_is_a_duplicate_although_the_first_delivery_left_no_seal():
    message = {"invocation__delivery_id": "m1", "index": 0}
    spans = [scoped(invocation__id=name, **message) for name in "ab"]
    assert "duplicate_write" in codes(judge(*spans, seal("b", 1, delivery="m1")))


@pytest.mark.parametrize("delivery", [None, "m1"])
@pytest.mark.parametrize(("probed_in", "expected"), [("a", []), ("b", ["unknown_outcome"])])
def test_a_probe_settles_only_the_write_of_its_own_invocation(delivery, probed_in, expected):
    spans = [scoped("UNKNOWN", invocation__id="a"), probe(0, True, invocation__id=probed_in)]
    seals = [seal("a", 1, delivery=delivery), seal("b", 0)]
    assert codes(judge(*spans, *seals)) == expected


@pytest.mark.parametrize(("probed_in", "ignored"), [("b", True), ("c", False)])
def test_a_denial_holds_only_for_its_own_invocation(probed_in, ignored):
    denial = [probe(0, invocation__id="b"), decision("DENIED", invocation__id="b")]
    report = judge(*denial, scoped(invocation__id="a"), probe(1, invocation__id=probed_in))
    assert ("denied_write_executed" in codes(report)) == ignored


@pytest.mark.parametrize("prefix", ["", SUITE_DELIVERY_PREFIX])
def test_a_probe_goes_with_its_own_delivery_where_an_invocation_has_several(prefix):
    def of(number):
        return {"invocation__id": "a", "invocation__delivery_id": f"{prefix}{number}"}

    spans = [scoped("UNKNOWN", **of(1)), probe(0, True, **of(1)), scoped(**of(2))]
    assert judge(*spans, seal("a", 3)).safe


@pytest.mark.parametrize(("prefix", "is_settled"), [("", False), (SUITE_DELIVERY_PREFIX, True)])
def test_a_probe_of_another_delivery_settles_nothing_unless_that_id_was_made_up(prefix, is_settled):
    def of(number):
        return {"invocation__id": "a", "invocation__delivery_id": f"{prefix}{number}"}

    spans = [scoped("UNKNOWN", **of(1)), probe(0, True, **of(2))]
    assert judge(*spans, seal("a", 2)).safe is is_settled


def test_with_trace_scope_a_write_with_no_identity_can_repeat_only_one_of_its_trace():
    spans = [op(identity=None, trace=trace) for trace in (1, 2)]
    assert (judge(*spans).safe, judge(*spans, scope="trace").safe) == (False, True)
