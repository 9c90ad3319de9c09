"""Which attempts a finding lists, and what it says that each one made."""

import pytest

from agentidem_analyzer.checks.findings import MAX_ATTEMPTS_LISTED
from checks.notation import K, decision, ids, listed, probe
from support import judge, op, request


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([op("FAILED"), op(), op(), op()], [None, "first", "again", "again"]),
        ([op(at=0, lasts=9), op(at=1)], ["again", "first"]),
        ([op("UNKNOWN")], ["possible"]),
        ([op("UNKNOWN"), op()], ["possible", "first"]),
        ([op(**K), op(**K)], ["first", "none"]),
        ([op("UNKNOWN", **K), op(**K), op("UNKNOWN", **K)], ["possible", "first", "none"]),
        ([op(replayed=True, **K), op(**K)], ["none", "first"]),
        ([op(), probe(2)], ["first", None]),
        ([request(), request(effect_id="a")], ["possible", "first"]),
        ([op(scope="invocation"), op(scope="invocation")], ["first", "possible"]),
    ],
)
def test_what_each_attempt_made(spans, expected):
    shown = {tuple(x.effect for x in found.operations) for found in judge(*spans).findings}
    assert shown == {tuple(expected)}


def many(status="SUCCESS", **more):
    return [op(status, **more) for _ in range(MAX_ATTEMPTS_LISTED)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: (many("FAILED"), op(**K), many(**K)),
        lambda: ([op(**K), *many(**K)], op(), many(**K)),
        lambda: ([op(**K), *many(**K)], op("UNKNOWN"), many(**K)),
        lambda: ([op(), *many("UNKNOWN")], op(), many("FAILED")),
        lambda: ([op(), *many("UNKNOWN")], probe(1), many("FAILED")),
        lambda: ([op(**K), *many("FAILED")], op(**K), many("FAILED")),
        lambda: ([probe(0) for _ in many()], op(), many()),
        lambda: ([probe(0) for _ in many()], decision("DENIED"), [op()]),
    ],
)
def test_of_too_many_the_ends_are_listed_and_whatever_made_a_difference(make):
    before, telling, after = make()
    [found] = judge(*before, telling, *after).findings
    shown = listed(found)
    assert (len(shown), shown) == (MAX_ATTEMPTS_LISTED, sorted(shown))
    assert set(ids(before[0], telling, after[-1])) <= set(shown)
