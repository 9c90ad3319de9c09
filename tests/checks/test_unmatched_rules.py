"""A rule that matches nothing is a WARNING if it could hide a duplicate, and otherwise INFO."""

import pytest

from checks.notation import config, tool
from support import judge, op

ARGUMENTS = {"payment_id": "p1", "request_key": "k"}


def unmatched(report):
    found = [each for each in report.findings if each.code == "unmatched_rule"]
    return [(each.operation, each.severity) for each in found]


@pytest.mark.parametrize(
    ("called", "named", "kind", "severity"),
    [
        ("refund", "refnud", "write", "WARNING"),
        ("refund", "REFUNDS", "write", "WARNING"),
        ("REFUNDS", "refund", "write", "WARNING"),
        ("refund", "refnud", "read", "INFO"),
        ("refund", "return", "write", "INFO"),
        ("refund", "ship", "write", "INFO"),
    ],
)
def test_an_absent_tool_in_a_config_matters_if_it_looks_like_a_misspelled_write(
    tmp_path, called, named, kind, severity
):
    spans = [op(name="notify"), tool(ARGUMENTS, name=called)]
    report = judge(*spans, config=config(tmp_path, named, kind=kind))
    assert unmatched(report) == [(named, severity)]
    assert report.safe == (severity == "INFO")


def test_an_absent_tool_that_was_asked_for_by_name_always_matters():
    report = judge(op(name="notify"), tool(ARGUMENTS), write=["ship"])
    assert (report.safety, unmatched(report)) == ("inconclusive", [("ship", "WARNING")])


@pytest.mark.parametrize(
    ("rule", "severity"),
    [
        ({"identity": ["payment_id", "ticket"]}, "WARNING"),
        ({"effect_id": "receipt"}, "WARNING"),
        ({"idempotency_key": "requst_key"}, "WARNING"),
        ({"idempotency_key": "nonce"}, "INFO"),
    ],
)
def test_an_absent_field_matters_unless_it_may_be_an_optional_key(tmp_path, rule, severity):
    report = judge(tool(ARGUMENTS), config=config(tmp_path, **rule))
    assert unmatched(report) == [("refund", severity)]
    assert report.safe == (severity == "INFO")


@pytest.mark.parametrize(
    ("spans", "rules", "advised"),
    [
        ([tool(ARGUMENTS)], [], True),
        ([tool(ARGUMENTS)], ["ship"], False),
        ([tool(ARGUMENTS), op(name="notify")], [], False),
        ([op(kind="READ")], [], False),
    ],
)
def test_a_note_asks_for_rules_only_where_their_lack_leaves_nothing_to_judge(spans, rules, advised):
    assert any("--write" in note for note in judge(*spans, write=rules).notes) == advised
