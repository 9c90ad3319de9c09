"""A denial is ignored only by an effect that nothing before the denial explains."""

import pytest

from checks.notation import K, decision, ids, listed, probe
from support import codes, judge, op


@pytest.mark.parametrize(
    ("attempts", "explained"),
    [
        pytest.param([], 0, id="none"),
        pytest.param([{}], 1, id="one"),
        pytest.param([{"status": "UNKNOWN"}], 1, id="one that may land late"),
        pytest.param([{}, {}], 2, id="two"),
        pytest.param([K, K], 1, id="two under one key"),
        pytest.param([{"status": "FAILED"}, {}], 1, id="a failure and its retry"),
    ],
)
def test_a_denial_is_blamed_only_for_effects_that_earlier_attempts_do_not_explain(
    attempts, explained
):
    def codes_if_found(count):
        before = [probe(0), *(op(**each) for each in attempts)]
        return codes(judge(*before, decision("DENIED"), probe(count)))

    assert "denied_write_executed" not in codes_if_found(explained)
    assert "denied_write_executed" in codes_if_found(explained + 1)


def test_an_ignored_denial_names_the_write_and_lists_the_decision():
    spans = [decision("DENIED"), op()]
    [found] = judge(*spans).findings
    assert (found.code, found.severity) == ("denied_write_executed", "ERROR")
    assert (found.operation, found.identity) == ("refund", "p1")
    assert listed(found) == ids(*spans)
