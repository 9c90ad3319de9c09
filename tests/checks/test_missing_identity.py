"""A write with no identity is in doubt only where it could repeat another."""

import pytest

from checks.notation import K, ids, listed, probe
from support import codes, judge, op, seal


def nameless(status="SUCCESS", **more):
    return op(status, identity=None, **more)


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([nameless(), op("FAILED")], []),
        ([nameless(), nameless(name="notify")], []),
        ([nameless(run__id="a"), nameless(run__id="b")], []),
        ([nameless("UNKNOWN")], ["unknown_outcome"]),
        ([nameless("UNKNOWN", **K), nameless(**K)], ["deduplicated_write"]),
        ([nameless(**K), nameless(idempotency_key="j")], ["identity_missing"]),
    ],
)
def test_a_single_effect_needs_no_identity(spans, expected):
    assert codes(judge(*spans)) == expected


@pytest.mark.parametrize(("second", "expected"), [("a", ["identity_missing"]), ("b", [])])
def test_a_scoped_write_can_repeat_only_one_of_its_own_invocation(second, expected):
    writes = [nameless(scope="invocation", invocation__id=name) for name in ("a", second)]
    assert codes(judge(*writes, seal("a", 1), seal("b", 0))) == expected


def test_every_write_without_an_identity_is_counted_and_the_first_are_listed():
    writes = [nameless() for _ in range(25)]
    [found] = judge(op(), *writes).findings
    assert (found.code, found.operation, found.attempts) == ("identity_missing", "refund", 25)
    assert listed(found) == ids(*writes[:20])


def test_a_probe_that_matches_no_write_is_listed():
    look = probe(1, identity=None)
    [found] = judge(op(), look).findings
    assert (found.code, listed(found)) == ("identity_missing", ids(look))
