import pytest

from agentidem_analyzer import at_most_once, exactly_once, invariant, never_after
from support import judge, op, seal

K = {"idempotency_key": "k"}


def outcome(rule, *spans):
    return judge(*spans, invariants=[rule]).invariants[0].outcome


def sealed(*specs, missing=0, failed=False):
    spans = [op(**spec, invocation__id="a", index=at) for at, spec in enumerate(specs)]
    return [*spans, seal("a", len(spans) + missing, failed=failed)]


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([op(trace=1), op(trace=2)], "failed"),
        ([op(**K), op(**K)], "passed"),
        ([op(), op(identity="p2")], "passed"),
        ([op("UNKNOWN"), op()], "inconclusive"),
        ([op(identity=None), op(identity=None)], "inconclusive"),
        (sealed({}, missing=1), "inconclusive"),
        (sealed({}, {}, missing=1), "failed"),
    ],
)
def test_at_most_once(spans, expected):
    assert outcome(at_most_once("refund"), *spans) == expected


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        (sealed({}), "passed"),
        (sealed(K, K), "passed"),
        (sealed(), "failed"),
        (sealed(failed=True), "passed"),
        (sealed({}, {"identity": "p2"}), "failed"),
        (sealed(missing=1), "inconclusive"),
        (sealed({"status": "UNKNOWN"}), "inconclusive"),
    ],
)
def test_exactly_once(spans, expected):
    assert outcome(exactly_once("refund"), *spans) == expected


def test_exactly_once_only_when_it_applies():
    rule = exactly_once("refund", when=lambda history: bool(history.reads("request")))
    assert outcome(rule, *sealed()) == "passed"
    assert outcome(rule, *sealed({"kind": "READ", "name": "request"})) == "failed"


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([op(name="cancel", trace=1), op(trace=2)], "failed"),
        ([op(), op(name="cancel")], "passed"),
        ([op(name="cancel", identity="p2"), op()], "passed"),
        ([op("FAILED", name="cancel"), op()], "passed"),
        ([op(**K), op(name="cancel"), op(**K)], "passed"),
        ([op("UNKNOWN", name="cancel"), op()], "inconclusive"),
        ([op(name="cancel", at=0, lasts=5), op(at=1)], "inconclusive"),
    ],
)
def test_never_after(spans, expected):
    assert outcome(never_after("refund", "cancel"), *spans) == expected


@invariant
def small_refunds(history):
    assert all(step.arguments["amount"] < 100 for step in history.writes("refund"))


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([op(arguments='{"amount": 5}')], "passed"),
        ([op(arguments='{"amount": 500}')], "failed"),
        ([op()], "inconclusive"),
        ([op(arguments='{"amount": "[masked]"}')], "inconclusive"),
        ([op(arguments="{}")], "inconclusive"),
        (sealed({"arguments": '{"amount": 500}'}, missing=1), "inconclusive"),
    ],
)
def test_an_invariant_of_ones_own(spans, expected):
    report = judge(*spans, invariants=[small_refunds])
    assert report.invariants[0].outcome == expected
    assert report.safety == {"passed": "safe", "failed": "unsafe"}.get(expected, expected)


@pytest.mark.parametrize(
    ("per", "sizes"), [("run", [1, 2]), ("invocation", [1, 1, 1]), ("identity", [3])]
)
def test_histories(per, sizes):
    seen = []
    spans = [
        op(invocation__id=name, trace=trace) for name, trace in zip("abc", (1, 1, 2), strict=True)
    ]
    judge(*spans, invariants=[invariant(per=per)(lambda history: seen.append(len(history)))])
    assert sorted(seen) == sizes
