"""What is found does not depend on the input being read in one piece."""

import pytest

from agentidem_analyzer.engine import dispatch
from agentidem_analyzer.readers.framing import tasks
from checks.notation import bounds, member
from support import analyze_bytes, batch, lines, op, request, seal


@pytest.fixture
def judge_in_pieces(monkeypatch):
    """Like `judge`, but each task reads only a few of the spans."""
    monkeypatch.setattr(tasks, "SPLIT_BYTES", 2000)
    monkeypatch.setattr(dispatch, "INLINE_BYTES", 0)
    monkeypatch.setattr(dispatch, "TASK_BYTES", 2000)

    def judge(*spans, **options):
        pairs = (batch(spans[at : at + 2]) for at in range(0, len(spans), 2))
        return analyze_bytes(lines(*pairs), jobs=1, **options)

    return judge


def entry(sequence, **more):
    return op(identity=f"p{sequence}", ledger__id="l", ledger__sequence=sequence, **more)


@pytest.mark.parametrize(("lost", "missing"), [((), []), ((7, 8), [2])])
def test_a_ledger_has_only_the_gaps_that_no_piece_fills(judge_in_pieces, lost, missing):
    spans = [entry(sequence) for sequence in range(20) if sequence not in lost]
    assert [found.missing for found in judge_in_pieces(*spans).findings] == missing


@pytest.mark.parametrize(("before_gap", "evidence"), [(3590, "unsealed"), (1800, "incomplete")])
def test_grace_goes_by_the_last_write_before_a_gap_between_pieces(
    judge_in_pieces, before_gap, evidence
):
    reads = [op(kind="READ", at=3595) for _ in range(10)]
    spans = [entry(0, at=0), entry(1, at=before_gap), *reads, entry(3, at=3600)]
    assert judge_in_pieces(*spans, grace="5m").evidence == evidence


def test_an_invocation_over_many_traces_keeps_all_its_writes(judge_in_pieces):
    spans = [op(scope="invocation", invocation__id="a", index=n, trace=n + 1) for n in range(12)]
    report = judge_in_pieces(*spans, seal("a", 12))
    assert (report.evidence, bounds(report)) == ("complete", [("duplicate_write", 12, 12)])


def test_the_requests_and_the_seals_of_an_invocation_are_gathered(judge_in_pieces):
    sent = [request(body=str(n), invocation__id="a", request__index=n) for n in range(12)]
    assert judge_in_pieces(seal("a", 0, requests=12), *sent).evidence == "complete"


@pytest.mark.parametrize("order", [list, reversed])
def test_what_one_piece_knows_of_an_invocation_is_kept(judge_in_pieces, order):
    finished = member(0, trace=2)
    started = member(0, pending=True, trace=2)
    started |= {field: finished[field] for field in ("spanId", "startTimeUnixNano")}
    between = [member(n, trace=n, run__id="r" if n > 5 else None) for n in range(1, 12)]
    spans = [seal("a", 12, trace=20), started, *between, finished]
    report = judge_in_pieces(*order(spans), require_sealed=True)
    assert (report.safety, report.evidence) == ("safe", "complete")
