"""What `at_most_once`, `exactly_once` and `never_after` promise at the edges."""

import pytest

from agentidem_analyzer import at_most_once, exactly_once, invariant, never_after
from support import judge, op, seal

KEYED = {"idempotency_key": "k"}


def outcome(rule, *spans, **options):
    return judge(*spans, invariants=[rule], **options).invariants[0].outcome


def sealed(*writes, invocation="a", missing=0, failed=False):
    spans = [op(**each, invocation__id=invocation, index=n) for n, each in enumerate(writes)]
    return [*spans, seal(invocation, len(spans) + missing, failed=failed)]


def default_identity(digit):
    return {"identity": None, "identity_hash": digit * 32}


def cancel(status="SUCCESS", **more):
    return op(status, name="cancel", **more)


@pytest.mark.parametrize("rule", [at_most_once, exactly_once])
def test_a_rule_counts_only_the_write_that_it_names(rule):
    assert outcome(rule("refund"), *sealed({}, {"name": "notify"}, {"name": "notify"})) == "passed"


def test_one_write_is_at_most_once_even_with_no_identity():
    assert outcome(at_most_once("refund"), op(identity=None)) == "passed"


def test_at_most_once_passes_on_a_live_export_that_grace_excuses():
    still_running = op(invocation__id="a", index=0)
    assert outcome(at_most_once("refund"), still_running, grace="5m") == "passed"
    assert outcome(at_most_once("refund"), still_running) == "inconclusive"


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        (["UNKNOWN"], "passed"),
        (["UNKNOWN", "SUCCESS"], "inconclusive"),
        (["SUCCESS", "SUCCESS"], "failed"),
    ],
)
def test_an_agent_that_raised_may_have_no_effect_but_not_two(statuses, expected):
    spans = sealed(*({"status": status} for status in statuses), failed=True)
    assert outcome(exactly_once("refund"), *spans) == expected


def test_two_effects_fail_exactly_once_whatever_else_is_missing():
    assert outcome(exactly_once("refund"), *sealed({}, {}, missing=1)) == "failed"


def test_no_effect_fails_exactly_once_only_if_the_agent_is_known_to_have_returned():
    assert outcome(exactly_once("refund"), op(name="notify")) == "inconclusive"
    assert outcome(exactly_once("refund"), *sealed({"name": "notify"})) == "failed"


@pytest.mark.parametrize(("per", "expected"), [("invocation", "passed"), ("run", "failed")])
def test_exactly_once_counts_in_the_history_that_was_asked_for(per, expected):
    spans = [*sealed({}, invocation="a"), *sealed({"identity": "p2"}, invocation="b")]
    assert outcome(exactly_once("refund", per=per), *spans) == expected


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        pytest.param([cancel(at=0, lasts=1), op(at=1)], "failed", id="starts as cancel ends"),
        pytest.param([op(at=0, lasts=1), cancel(at=1)], "passed", id="ends as cancel starts"),
        pytest.param([op("UNKNOWN")], "passed", id="never cancelled"),
        pytest.param(
            [op("UNKNOWN"), op(None, kind=None, probe__count=1), cancel()],
            "passed",
            id="a probe found it before",
        ),
        pytest.param([cancel(), op("UNKNOWN")], "inconclusive", id="may not have landed"),
        pytest.param(
            [op("UNKNOWN", **KEYED), cancel(), op(**KEYED)],
            "inconclusive",
            id="either attempt may have landed",
        ),
    ],
)
def test_never_after_goes_by_when_the_effect_happened(spans, expected):
    assert outcome(never_after("refund", "cancel"), *spans) == expected


def test_never_after_compares_writes_of_different_scopes():
    spans = [*sealed({"name": "cancel", "scope": "invocation"}), op()]
    assert outcome(never_after("refund", "cancel"), *spans) == "failed"


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([cancel(**default_identity("a")), op()], "inconclusive"),
        ([cancel(), op(**default_identity("a"))], "inconclusive"),
        ([cancel(), op("FAILED", **default_identity("a"))], "passed"),
        ([op(), cancel(), op(name="notify", **default_identity("a"))], "passed"),
    ],
)
def test_never_after_needs_a_declared_identity_on_the_effects_that_it_compares(spans, expected):
    assert outcome(never_after("refund", "cancel"), *spans) == expected


@pytest.mark.parametrize(
    ("rule", "others"), [(at_most_once, []), (exactly_once, []), (never_after, ["cancel"])]
)
def test_a_rule_that_passes_on_a_typo_lists_the_writes(rule, others):
    [result] = judge(*sealed({}, failed=True), invariants=[rule("refnud", *others)]).invariants
    assert result.outcome == "passed"
    assert "refund" in result.message


def test_at_most_once_is_checked_after_other_invariants_and_other_writes():
    others = [op(name=f"write_{n}") for n in range(100) for _ in "12"]
    rules = [invariant(lambda history: True), at_most_once("refund")]
    first, second = judge(*others, op(), op(), invariants=rules).invariants
    assert (first.outcome, second.outcome) == ("passed", "failed")


def test_an_effect_after_its_cancellation_fails_whatever_else_is_missing():
    assert outcome(never_after("refund", "cancel"), cancel(), op(), seal("lost", 1)) == "failed"


@pytest.mark.parametrize(
    ("rule", "spans", "message"),
    [
        (at_most_once("refund"), [op(), op()], "refund(p1) took effect 2 times"),
        (at_most_once("refund"), [op("UNKNOWN"), op()], "refund(p1) may have taken effect 2 times"),
        (
            at_most_once("refund"),
            [op(identity=each) for each in ("p1", "p1", "p2", "p2", "p3")] + [op(name="x")],
            "refund(p1) took effect 2 times (identity p1; 2 of 4 histories)",
        ),
        (exactly_once("refund"), [op(), op()], "refund took effect 2 times"),
        (exactly_once("refund"), [op("UNKNOWN")], "refund took effect 0 to 1 times"),
        (exactly_once("refund"), sealed(), "execution succeeded, but refund never took effect"),
        (never_after("refund", "cancel"), [cancel(), op()], "refund(p1) took effect after cancel"),
        (
            never_after("refund", "cancel"),
            [cancel("UNKNOWN"), op()],
            "refund(p1) may have taken effect after cancel",
        ),
        (
            never_after("refund", "cancel"),
            [op(identity=None)],
            "refund needs an identity= that it shares with the other write",
        ),
    ],
)
def test_a_rule_says_what_it_found(rule, spans, message):
    assert judge(*spans, invariants=[rule]).invariants[0].message == message


def test_never_after_is_not_held_up_by_another_write_with_no_identity():
    assert outcome(never_after("refund", "cancel"), op(), op(identity=None, name="log")) == "passed"


def test_at_most_once_can_be_called_on_a_history_that_has_other_writes():
    spans = [op(), op(name="mail"), op(name="mail")]
    assert outcome(lambda history: at_most_once("refund")(history), *spans) == "passed"
