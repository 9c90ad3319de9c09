"""Accepting findings gives a new report, and leaves the one that was judged as it was."""

import pytest

from agentidem_analyzer import at_most_once
from agentidem_analyzer import test_agent as run_suite
from agentidem_analyzer.outputs.accepted import mark_accepted, update_accepted
from agentidem_otel import write
from support import judge, op


def analysis():
    return judge(op(), op(), invariants=[at_most_once("refund")])


def suite():
    refund = write(name="refund", identity=lambda payment: payment)(lambda payment: None)
    return run_suite(
        lambda: refund("p1"), scenarios=["duplicate_delivery"], invariants=[at_most_once("refund")]
    )


@pytest.mark.parametrize("make_report", [analysis, suite])
def test_accepting_changes_only_a_copy(make_report, tmp_path):
    report = make_report()
    before = report.model_dump()
    entries = update_accepted(tmp_path / "known.json", {}, report)
    marked = mark_accepted(report, entries)
    assert (marked.safety, marked.new_safety, marked.accepted) == ("unsafe", "safe", 2)
    assert report.model_dump() == before
    assert mark_accepted(marked, entries) == marked
    assert mark_accepted(marked, {}) == report
