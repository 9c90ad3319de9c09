import pytest

from support import codes, judge, op, seal

K = {"idempotency_key": "k"}


def probe(count, settled=False, **more):
    return op(None, kind=None, probe__count=count, probe__settled=settled, **more)


def decision(word, **more):
    return op(None, kind=None, approval__decision=word, **more)


def member(index, invocation="a", **more):
    return op(identity=f"{invocation}{index}", invocation__id=invocation, index=index, **more)


def entry(sequence, **more):
    return op(identity=f"p{sequence}", ledger__id="l", ledger__sequence=sequence, **more)


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([op("UNKNOWN"), probe(1)], []),
        ([op("UNKNOWN"), probe(0)], ["unknown_outcome"]),
        ([op("UNKNOWN"), probe(0, True)], []),
        ([probe(0, True), op("UNKNOWN")], ["unknown_outcome"]),
        ([op("UNKNOWN"), probe(0, True), op()], []),
        ([op("UNKNOWN"), probe(0), op()], ["possible_duplicate_write"]),
        ([op("UNKNOWN"), probe(1), op()], ["duplicate_write"]),
        ([op("UNKNOWN"), op(), probe(2)], ["duplicate_write"]),
        ([op("UNKNOWN"), op(), probe(1)], ["possible_duplicate_write"]),
        ([op("UNKNOWN"), op(), probe(1, True)], []),
        ([op("UNKNOWN", **K), probe(0, True), op("UNKNOWN", **K)], ["unknown_outcome"]),
        ([op(), op(), probe(1)], ["duplicate_write"]),
        ([op(), op(), probe(1, True)], ["missing_effect"]),
        ([op(), op(), probe(2), probe(1, True)], ["duplicate_write", "missing_effect"]),
        ([op(**K), op(**K), probe(2)], ["duplicate_write", "unrecorded_effect"]),
        ([op(at=0, lasts=5), probe(0, True, at=1), op(at=6)], ["duplicate_write"]),
        ([probe(1), op(**K)], ["possible_duplicate_write", "unrecorded_effect"]),
        ([op(identity=None, identity_hash="a" * 32), probe(1)], ["identity_missing"]),
        ([op(), probe(1, identity=None)], ["identity_missing"]),
        ([op(name="Shop.refund"), probe(1)], ["identity_missing"]),
        ([op(scope="invocation"), probe(1, True)], []),
    ],
)
def test_probes(spans, expected):
    assert codes(judge(*spans)) == expected


@pytest.mark.parametrize(
    ("spans", "violated"),
    [
        ([decision("DENIED"), op()], True),
        ([decision("APPROVED"), decision("DENIED"), op()], True),
        ([decision("DENIED"), decision("APPROVED"), op()], False),
        ([decision("DENIED"), op("FAILED")], False),
        ([decision("DENIED", identity="p2"), op()], False),
        ([op(), decision("DENIED"), probe(1)], False),
        ([probe(1), decision("DENIED"), probe(1)], False),
        ([probe(0), decision("DENIED"), probe(1)], True),
        ([decision("DENIED"), op("UNKNOWN"), probe(1)], True),
    ],
)
def test_approvals(spans, violated):
    assert ("denied_write_executed" in codes(judge(*spans))) == violated


@pytest.mark.parametrize(
    ("spans", "evidence", "missing"),
    [
        ([member(0), member(1), seal("a", 2)], "complete", []),
        ([member(0), member(3), seal("a", 5)], "incomplete", [3]),
        ([member(0), member(1)], "incomplete", [None]),
        ([member(0, pending=True), seal("a", 1)], "incomplete", [1]),
        ([member(0), seal("a", 2**50)], "incomplete", [2**50 - 1]),
        ([member(0), seal("a", 1), op()], "unsealed", []),
        ([entry(0), entry(1), entry(5), entry(7)], "incomplete", [4]),
        ([entry(7, invocation__id="a", index=0), seal("a", 1)], "unsealed", []),
    ],
)
def test_gaps(spans, evidence, missing):
    report = judge(*spans)
    assert (report.evidence, [finding.missing for finding in report.findings]) == (
        evidence,
        missing,
    )
    assert report.safe == (evidence != "incomplete")
    assert judge(*spans, require_sealed=True).safe == (evidence == "complete")


def test_a_proven_duplicate_stays_unsafe_over_gaps():
    report = judge(op(), op(), member(4))
    assert (report.safety, report.evidence) == ("unsafe", "incomplete")


def test_trace_scope_ignores_ledger_gaps():
    assert judge(entry(0), entry(5), scope="trace").safe


def test_work_that_outlives_the_seal():
    assert codes(judge(member(0), seal("a", 1, unsettled=1))) == ["unsettled_work"]
    assert codes(judge(member(0), seal("a", 1), member(1))) == ["unsettled_work"]


def test_grace_excuses_only_the_edges():
    head = [member(2, "head", at=10), seal("head", 3, at=0, lasts=20)]
    tail = [member(0, "tail", at=3600)]
    assert len(judge(*head, *tail).findings) == 2
    report = judge(*head, *tail, grace="5m")
    assert (report.safety, report.evidence) == ("safe", "unsealed")
    assert judge(*head, member(0, "middle", at=1800), *tail, grace="5m").evidence == "incomplete"
