"""Seals: a lost span is noticed, and a whole invocation is known to be whole."""

from itertools import permutations

import pytest

from agentidem_analyzer import invariant
from checks.notation import member, probe
from support import EPOCH, codes, judge, op, request, seal


def gaps(report):
    """The evidence, and how many records each report of a loss counts."""
    lost = [each.missing for each in report.findings if each.code == "incomplete_evidence"]
    return report.evidence, lost


def copy_of(original, other):
    """`other`, as a second export of the span `original`."""
    return other | {field: original[field] for field in ("spanId", "startTimeUnixNano")}


def unnumbered(identity):
    return op(identity=identity, invocation__id="a")


WRITE = member(0)
SEAL = seal("a", 1)
TOGETHER = [member(0, at=0), member(1, at=0), probe(0, invocation__id="a", index=2, at=1)]


@pytest.mark.parametrize(
    "spans",
    [
        pytest.param([WRITE, WRITE, SEAL], id="a write sent twice"),
        pytest.param([WRITE, SEAL, SEAL], id="a seal sent twice"),
        pytest.param([copy_of(WRITE, member(0, pending=True)), WRITE, SEAL], id="a start record"),
        pytest.param([*TOGETHER, seal("a", 3)], id="two that start together"),
        pytest.param(
            [*TOGETHER[::2], copy_of(TOGETHER[0], member(1, trace=2)), seal("a", 3)],
            id="one span id in two traces",
        ),
        pytest.param([unnumbered("p1"), unnumbered("p2"), seal("a", 2)], id="no indexes"),
    ],
)
def test_an_invocation_with_all_its_records_is_complete(spans):
    for order in (spans, spans[::-1]):
        report = judge(*order, require_sealed=True)
        assert (report.evidence, codes(report)) == ("complete", [])


@pytest.mark.parametrize(
    ("spans", "missing"),
    [
        pytest.param([WRITE, WRITE, seal("a", 2)], 1, id="a resend fills no gap"),
        pytest.param([WRITE, seal("a", 2), member(2)], 1, id="late work fills no gap"),
        pytest.param([WRITE, SEAL, seal("a", 3)], 2, id="the larger of two seals holds"),
        pytest.param([unnumbered("p1"), seal("a", 3)], 2, id="no indexes"),
        pytest.param([WRITE, member(3)], 2, id="no seal"),
        pytest.param([unnumbered("p1")], None, id="no seal and no indexes"),
        pytest.param([member(1), seal("a", 2, at=-EPOCH)], 1, id="a seal with no time"),
    ],
)
def test_lost_records_are_counted(spans, missing):
    for order in (spans, spans[::-1]):
        assert gaps(judge(*order)) == ("incomplete", [missing])


def test_a_copy_without_its_index_does_not_hide_work_after_the_seal():
    for order in permutations([seal("a", 0), WRITE, copy_of(WRITE, unnumbered("a0"))]):
        assert codes(judge(*order)) == ["unsettled_work"]


def test_one_operation_outside_any_seal_leaves_the_evidence_unsealed():
    for order in permutations([seal("a", 0), op(kind="READ", trace=2)]):
        report = judge(*order)
        assert (report.safety, report.evidence) == ("safe", "unsealed")


def test_operations_are_counted_over_all_invocations_without_probes():
    report = judge(*TOGETHER, seal("a", 3), member(0, "b"), seal("b", 1))
    assert report.counts.operations == 3


@pytest.mark.parametrize("run", [None, "r1"])
def test_a_loss_says_which_invocation_it_is_in(run):
    writes = [
        member(index, scope="invocation", run__id=run, trace=trace)
        for index, trace in enumerate((7, 5))
    ]
    [found] = judge(*writes).findings
    assert (found.invocation_id, found.trace_id, found.run_id) == ("a", f"{5:032x}", run)


def test_accepting_the_loss_in_one_invocation_would_not_accept_another():
    one, other = judge(seal("a", 1), seal("b", 1)).findings
    assert one.fingerprint != other.fingerprint


@pytest.mark.parametrize(("damaged", "findings"), [(2, 2), (20, 20), (50, 21)])
def test_damaged_spans_are_reported_one_by_one_and_then_summed_up(damaged, findings):
    report = judge(op(), *(op(kind="WRI") for _ in range(damaged)))
    assert (report.evidence, codes(report)) == ("incomplete", ["incomplete_evidence"] * findings)
    summed_up = "the input: 30 more spans are damaged."
    assert (summed_up in [each.message for each in report.findings]) is (damaged == 50)
    assert all("export again" in each.fix for each in report.findings)


def live_export(*spans, grace="5m", **options):
    """Judge these as part of an export whose spans end from second 0 to second 3600."""
    edges = [seal("first", 0, at=0, lasts=0), seal("last", 0, at=3600, lasts=0)]
    return judge(*edges, *spans, grace=grace, **options)


EXCUSED = ("unsealed", [])


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        ([], EXCUSED),
        ([2], EXCUSED),
        ([1, 2], EXCUSED),
        ([0, 2], ("incomplete", [1])),
        ([0, 1], ("incomplete", [1])),
        ([1], ("incomplete", [1])),
    ],
)
def test_grace_excuses_only_the_records_before_the_first_that_was_exported(present, expected):
    members = [member(index, at=10 + index) for index in present]
    assert gaps(live_export(*members, seal("a", 3, at=0, lasts=20))) == expected


def test_grace_does_not_excuse_a_write_whose_end_was_lost():
    spans = [member(1, pending=True, at=10), seal("a", 2, at=0, lasts=20)]
    assert gaps(live_export(*spans)) == ("incomplete", [1])


@pytest.mark.parametrize(
    ("grace", "from_the_edge", "evidence"),
    [
        ("0.001ms", 0, "unsealed"),
        ("5m", 300, "unsealed"),
        ("5m", 301, "incomplete"),
        ("5m", 1800, "incomplete"),
    ],
)
def test_grace_reaches_exactly_as_far_as_it_says(grace, from_the_edge, evidence):
    headless = [seal("a", 2, at=from_the_edge, lasts=9), member(1, at=from_the_edge + 1)]
    assert live_export(*headless, grace=grace).evidence == evidence
    still_running = member(0, at=3600 - from_the_edge, lasts=0)
    assert live_export(still_running, grace=grace).evidence == evidence


def test_an_invariant_cannot_pass_on_an_invocation_that_is_still_running():
    @invariant(per="invocation")
    def at_most_one_write(history):
        return len(history.writes()) <= 1

    report = live_export(member(0, at=3599), invariants=[at_most_one_write])
    assert (codes(report), report.safety) == ([], "inconclusive")


def sent(index, **more):
    return request(body=str(index), invocation__id="a", request__index=index, **more)


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([sent(0), sent(1)], ("complete", [])),
        ([sent(0)], ("incomplete", [1])),
        ([], ("incomplete", [2])),
        ([sent(0), sent(1, pending=True)], ("incomplete", [1])),
        ([sent(0), sent(2)], ("incomplete", [1])),
    ],
)
def test_a_seal_counts_the_requests_too(requests, expected):
    assert gaps(judge(member(0), *requests, seal("a", 1, requests=2))) == expected


def test_lost_requests_are_named_unless_lost_records_are():
    [found] = judge(member(0), seal("a", 1, requests=2)).findings
    assert (found.invocation_id, found.message.endswith("2 of its 2 requests.")) == ("a", True)
    assert gaps(judge(seal("a", 1, requests=2))) == ("incomplete", [1])


def test_grace_excuses_the_requests_of_an_invocation_at_the_start_but_proves_nothing():
    spans = [member(0, at=10), seal("a", 1, requests=2, at=10)]
    report = live_export(*spans, invariants=[invariant(per="invocation")(lambda _: True)])
    assert (gaps(report), report.invariants[0].outcome) == (EXCUSED, "inconclusive")


def test_what_grace_excused_is_added_up():
    def numbered(ledger):
        return [
            op(identity=f"{ledger}{n}", ledger__id=ledger, ledger__sequence=n, at=n) for n in (0, 2)
        ]

    running = [member(0, name, at=3599) for name in "abcdefghij"]
    [said] = live_export(*running, *numbered("x"), *numbered("y")).assumptions
    assert "a gap of 2 writes and 10 incomplete invocations near the export's edges" in said


@pytest.mark.parametrize("place", range(10))
def test_any_one_invocation_decides_the_evidence(place):
    def invocations(**of_one):
        names = enumerate("abcdefghij")
        return [seal(name, **{"count": 0} | (of_one if n == place else {})) for n, name in names]

    assert judge(*invocations(count=1)).evidence == "incomplete"
    assert judge(*invocations(), op(trace=place + 2)).evidence == "unsealed"


def test_an_invocation_with_no_seal_says_how_much_is_surely_missing():
    assert "no seal: it was" in judge(member(0)).findings[0].message
    assert "no seal, and at least 2 records missing" in judge(member(2)).findings[0].message


def test_an_invocation_is_named_alike_in_whatever_order_its_spans_come():
    spans = [member(0, trace=2), member(1, trace=1, run__id="r"), member(2, trace=3)]
    for order in permutations(spans):
        [found] = judge(*order).findings
        assert (found.trace_id, found.invocation_id) == (f"{1:032x}", "a")


def test_a_hooks_records_are_counted_like_any_others():
    def hooked(index, **more):
        return member(index, hook="mcp", **more)

    first = hooked(0)
    assert gaps(judge(first, hooked(1), seal("a", 2))) == ("complete", [])
    assert gaps(judge(first, hooked(2), seal("a", 2))) == ("incomplete", [1])
    assert gaps(judge(first, hooked(1, pending=True), seal("a", 2))) == ("incomplete", [1])


def test_a_sealed_invocation_that_wrote_nothing_is_an_answer_among_other_traces():
    assert judge(seal("a", 0), *(op(kind="READ", trace=n) for n in range(2, 200))).safe


def test_two_reasons_for_unsealed_evidence_do_not_cancel():
    late_ledger = member(0, ledger__id="l", ledger__sequence=5)
    assert judge(late_ledger, seal("a", 1), op(trace=2)).evidence == "unsealed"


def test_a_whole_invocation_needs_no_excuse():
    assert judge(member(0), sent(0), seal("a", 1, requests=1)).assumptions == []
