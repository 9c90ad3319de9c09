"""How an invariant of one's own comes to pass, fail or stay inconclusive."""

from functools import partial
from itertools import permutations

import pytest

from agentidem_analyzer import Inconclusive, invariant
from agentidem_analyzer.engine import dispatch
from support import judge, op, seal


def outcome(rule, *spans, **options):
    return judge(*spans, invariants=[rule], **options).invariants[0].outcome


def holds(history):
    return True


def is_broken(history):
    return False


def ledger_with_a_gap():
    return [op(identity=f"n{n}", ledger__id="l", ledger__sequence=n, trace=9) for n in (0, 2)]


def only_p1_is_wrong(history):
    return all(step.identity != "p1" for step in history)


def test_pytest_fail_fails_an_invariant():
    assert outcome(lambda history: pytest.fail("too large"), op()) == "failed"


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        (None, "passed"),
        ([True, True], "passed"),
        ([True, False], "failed"),
        ([[True], [False]], "failed"),
        ({"p1": False}.values(), "failed"),
    ],
)
def test_a_collection_fails_if_any_item_is_false(returned, expected):
    assert outcome(lambda history: returned, op()) == expected


async def waits(history):
    return False


def yields(history):
    yield False


@pytest.mark.parametrize("check", [waits, yields, "refund"])
def test_what_could_never_run_is_refused_as_an_invariant(check):
    with pytest.raises(TypeError):
        invariant(check)


def test_an_invariant_is_reported_under_its_given_name_or_its_functions():
    rules = [invariant(holds), invariant(name="small")(is_broken)]
    results = judge(op(), invariants=rules).invariants
    assert [(each.name, each.outcome) for each in results] == [
        ("holds", "passed"),
        ("small", "failed"),
    ]


def test_a_callable_with_no_name_is_an_invariant_too():
    assert outcome(partial(is_broken), op()) == "failed"


def test_an_invariant_can_call_another():
    inner = invariant(lambda history: len(history) == 1)
    assert outcome(lambda history: inner(history), op()) == "passed"
    assert outcome(lambda history: inner(history), op(), op()) == "failed"


def test_invariants_of_different_histories_are_all_checked():
    rules = [invariant(per=per)(is_broken) for per in ("run", "invocation", "identity")]
    assert [each.outcome for each in judge(op(), invariants=rules).invariants] == ["failed"] * 3


@pytest.mark.parametrize("identities", list(permutations(["good", "unclear", "bad"])))
def test_one_failed_history_fails_the_invariant_and_is_the_one_shown(identities):
    def check(history):
        if history[0].identity == "unclear":
            raise Inconclusive("cannot tell")
        return history[0].identity == "good"

    spans = {each: op(identity=each, trace=n) for n, each in enumerate(identities, 1)}
    [result] = judge(*spans.values(), invariants=[check]).invariants
    assert (result.outcome, result.trace_ids) == ("failed", [spans["bad"]["traceId"]])


@pytest.mark.parametrize("per", ["run", "invocation", "identity"])
@pytest.mark.parametrize(
    ("options", "expected"), [({}, "inconclusive"), ({"monotonic": True}, "failed")]
)
def test_only_a_monotonic_failure_stands_when_spans_are_missing(per, options, expected):
    spans = [op(invocation__id="a", index=0), seal("a", 2)]
    assert outcome(invariant(per=per, **options)(is_broken), *spans) == expected


def test_an_invocation_that_is_still_running_cannot_pass_yet():
    assert outcome(holds, op(invocation__id="a", index=0), grace="5m") == "inconclusive"


@pytest.mark.parametrize(
    ("per", "spans", "expected"),
    [
        ("run", [op(invocation__id="a", index=0), seal("a", 1)], "failed"),
        ("run", [op()], "inconclusive"),
        ("identity", [op(invocation__id="a", index=0), seal("a", 1)], "inconclusive"),
    ],
)
def test_a_lost_write_may_belong_to_any_history_that_no_seal_closes(per, spans, expected):
    rule = invariant(per=per)(only_p1_is_wrong)
    assert outcome(rule, *spans, *ledger_with_a_gap()) == expected


def test_an_invariant_does_not_pass_when_a_whole_history_may_be_lost():
    spans = []
    for name, sequence in (("a", 0), ("c", 2)):
        numbers = {"ledger__id": "l", "ledger__sequence": sequence, "index": 0}
        spans += [op(identity=name, invocation__id=name, **numbers), seal(name, 1)]
    assert outcome(holds, *spans) == "inconclusive"


@pytest.mark.parametrize("check", [holds, is_broken])
def test_a_write_with_no_identity_leaves_a_rule_for_each_identity_open(check):
    assert outcome(invariant(per="identity")(check), op(identity=None)) == "inconclusive"


def test_a_default_identity_is_an_identity():
    write = op(identity=None, identity_hash="a" * 32)
    assert outcome(invariant(per="identity")(is_broken), write) == "failed"


@pytest.mark.parametrize(("wrong", "expected"), [(0, "passed"), (1, "failed"), (2, "failed")])
def test_the_outcome_is_the_same_when_the_histories_are_divided(monkeypatch, wrong, expected):
    monkeypatch.setattr(dispatch, "INLINE_BYTES", 0)
    for first in range(1, 5):
        traces = (first, first + 3)
        spans = [op(identity="p1" if n < wrong else "p2", trace=traces[n]) for n in range(2)]
        assert outcome(only_p1_is_wrong, *spans, jobs=1) == expected


def test_each_invariant_gets_only_its_own_kind_of_history():
    sizes = {"run": [], "identity": []}
    rules = [invariant(per=per)(lambda h, per=per: sizes[per].append(len(h))) for per in sizes]
    judge(op(), op(identity="p2"), invariants=rules)
    assert sizes == {"run": [2], "identity": [1, 1]}


def raising(error):
    def check(history):
        raise error

    return check


@pytest.mark.parametrize(
    ("check", "spans", "words"),
    [
        (is_broken, [], "it returned False"),
        (lambda h: [False], [], "a collection with False"),
        (lambda h: iter([]), [], "wrap it in all(...)"),
        (lambda h: holds, [], "never called"),
        (lambda h: pytest.fail("too large"), [], "too large"),
        (raising(AssertionError("too large")), [], "too large"),
        (raising(AssertionError()), [], "raise error"),
        (raising(Inconclusive("no price")), [], "no price"),
        (raising(KeyError("amount")), [], "it raised KeyError"),
        (lambda h: h[0].arguments, [], "do not hold its arguments"),
        (lambda h: h[0].result, [], "do not hold its result"),
        (holds, [seal("a", 1)], "some are missing"),
        (is_broken, [seal("a", 1)], "and without them: it returned False"),
    ],
)
def test_an_invariant_that_does_not_pass_says_why(check, spans, words):
    assert words in judge(op(), *spans, invariants=[check]).invariants[0].message


@pytest.mark.parametrize("check", [is_broken, raising(Inconclusive("no price"))])
def test_among_several_histories_it_says_where_and_how_many(check):
    def only_early(history):
        return history[0].identity == "p3" or check(history)

    spans = [op(identity=f"p{n}", trace=n) for n in (1, 2, 3)]
    [got] = judge(*spans, invariants=[only_early]).invariants
    assert got.message.endswith(f"(trace {1:032x}; 2 of 3 histories)")
