"""Fewer effects than the baseline had."""

import pytest

from checks.notation import probe
from support import codes, op
from verdict.notation import (
    EXACTLY_ONCE,
    REFUSED,
    RETURNED,
    leaving,
    looked_at,
    lost,
    raised,
    result,
    says,
    verdict,
)


@pytest.mark.parametrize(("settings", "safety"), [(None, "safe"), (EXACTLY_ONCE, "unsafe")])
def test_a_lost_write_is_an_error_only_if_exactly_once(settings, safety):
    baseline = verdict("baseline", op(), op(name="mail"))
    spans = [op("FAILED"), op(name="mail"), op(name="alert")]
    got = verdict(REFUSED, *spans, baseline=baseline, settings=settings, environment="ci")
    [found] = got.result.findings
    assert (found.code, found.operation, found.attempts) == ("lost_write", "refund", 1)
    assert (got.result.safety, says(got.assumptions, "--exactly-once")) == (safety, not settings)
    [unattempted] = result(REFUSED, op(name="mail"), baseline=baseline).findings
    assert unattempted.fingerprint == found.fingerprint


@pytest.mark.parametrize(
    ("fields", "is_lost"),
    [
        ({"deliveries": [raised(), RETURNED]}, True),
        ({"deliveries": [RETURNED, raised()]}, False),
        ({"deliveries": [leaving(1)]}, False),
        ({"fired": False}, False),
        ({"timed_out_after": 1}, False),
    ],
)
def test_a_write_is_lost_only_once_the_work_counts_as_done(fields, is_lost):
    got = result(REFUSED, op("FAILED"), baseline=verdict("baseline", op()), **fields)
    assert ("lost_write" in codes(got)) is is_lost


def test_what_is_and_is_not_one_write_fewer():
    def is_lost(usual, *spans):
        return "lost_write" in codes(result(REFUSED, *spans, baseline=verdict("baseline", *usual)))

    assert not is_lost([op()], op("FAILED"), op(identity="another card"))
    assert not is_lost([op()], op("UNKNOWN"))
    assert not is_lost([op("UNKNOWN")], op("FAILED"))
    assert is_lost([op(), op(identity="p2")], op(), op())


def test_a_write_that_a_settled_probe_did_not_find_is_lost():
    spans = [op("UNKNOWN"), probe(0, settled=True)]
    assert "lost_write" in codes(result(REFUSED, *spans, baseline=verdict("baseline", op())))


@pytest.mark.parametrize(("settings", "safety"), [(None, "safe"), (EXACTLY_ONCE, "unsafe")])
def test_the_sandbox_can_show_a_lost_write(settings, safety):
    got = looked_at([op()], ["p1", "unmarked"], [lost()], ["p1"], settings=settings).result
    assert (codes(got), got.safety) == (["lost_write"], safety)
