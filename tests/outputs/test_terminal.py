"""The terminal's labels and closing lines."""

import re

import pytest

from agentidem_analyzer.model.report import Held
from agentidem_analyzer.outputs.terminal import as_text
from outputs.test_html import finding, run, suite
from support import judge, op, request


@pytest.mark.parametrize(
    ("fields", "label"),
    [
        ({"code": "possible_duplicate_write", "severity": "WARNING"}, "settle"),
        ({"held": Held(store="DB", baseline=["a"], here=["a"])}, "this run"),
    ],
)
def test_labels_line_up(fields, label):
    found = finding(cause="race", fix="Mend it.", **fields)
    shown = as_text(suite(run("late_commit", findings=[found], command="again")))
    labels = re.findall(rf"(?m)^  (?:cause|fix|case|rerun|{label})  +", shown)
    assert (len(labels), len(set(map(len, labels)))) == (5, 1)


def test_only_verbose_names_the_operations_that_were_covered():
    report = suite(run("late_commit"), operations=["EVAL cb9117f4 DB", "refund"], equivalent=11)
    assert (
        "Covered 1 scenario at 2 operations, with up to 2 faults at a time. "
        "Left out: 11 cases that would test nothing new."
    ) in as_text(report)
    assert "at EVAL cb9117f4 DB, refund, with" in as_text(report, verbose=True)


def test_a_doubt_is_not_placed_among_counts_that_leave_its_requests_out():
    report = judge(op(name="other"), request(), request())
    assert report.counts.writes == 1
    assert "1 possible_duplicate_write in 3 spans." in as_text(report)
    assert "1 duplicate_write in 2 writes, 2 operations and 2 spans." in as_text(judge(op(), op()))
