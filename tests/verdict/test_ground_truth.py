"""What the sandbox got, set against the spans."""

import json
import uuid

import pytest

from agentidem_analyzer.checks.findings import MAX_ATTEMPTS_LISTED
from agentidem_analyzer.model.records import Settings
from agentidem_otel.contract.canonical import digest
from support import codes, op
from verdict.notation import (
    LOST_ACK,
    SECONDS,
    bounds,
    by_default,
    holding,
    leaving,
    look,
    looked_at,
    lost,
    result,
    says,
    verdict,
)


def keyed_retry():
    return [lost(idempotency_key="k"), op(idempotency_key="k")]


def test_the_sandbox_overrules_a_key():
    got = looked_at([op()], ["p1"], keyed_retry(), ["p1", "p1"])
    [found] = got.result.findings
    assert (found.code, found.cause, bounds(found)) == ("duplicate_write", "key_ignored", (2, 2))
    assert (found.operation, found.identity, got.assumptions[1:]) == ("refund", "'p1'", [])
    with_ids = looked_at([op()], ["re_1"], keyed_retry(), ["re_1", "re_2"]).result
    assert (with_ids.safety, codes(with_ids)[-1]) == ("inconclusive", "unrecorded_effect")


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (["p1"], []),
        (["any id"], []),
        (["p1", "p1"], ["duplicate_write"]),
        (["re_1", "re_2"], ["possible_duplicate_write"]),
        ([], ["possible_duplicate_write", "lost_write"]),
    ],
)
@pytest.mark.parametrize("retry", ["p1", "P1"])
def test_doubt_is_settled_by_counting(items, expected, retry):
    spans = [lost(status="UNKNOWN"), op(identity=retry)]
    if retry == "P1" and "re_2" in items:  # under its own identity, the first stays open too
        expected = ["unknown_outcome", *expected]
    assert codes(looked_at([op()], ["p1"], spans, items).result) == expected


@pytest.mark.parametrize(("items", "expected"), [(["p1"], []), ([], ["lost_write"])])
def test_an_unknown_outcome_is_settled_either_way(items, expected):
    assert codes(looked_at([op()], ["p1"], [lost(status="UNKNOWN")], items).result) == expected


@pytest.mark.parametrize(
    ("items", "is_cleared"),
    [
        (["refund p1", "mail p1"], True),
        (["id 1", "id 2"], True),
        (["refund p1"], True),
        (["mail p1"], False),
        (["mail p1", "mail p1 copy"], False),
        (["p1"], False),
        ([], False),
    ],
)
def test_only_a_write_that_the_function_covers_is_cleared(items, is_cleared):
    spans = [op("UNKNOWN"), op(), op(name="mail")]
    got = looked_at([op(), op(name="mail")], items, spans, items)
    assert codes(got.result) == ([] if is_cleared else ["possible_duplicate_write"])
    assert says(got.not_covered, "not confirm refund") is not is_cleared


def test_ids_that_the_baseline_had_too_do_not_clear_a_run_that_stopped_early():
    ids = ["re_1", "re_2"]
    got = looked_at([op(), op(identity="p2")], ids, [op("UNKNOWN"), op()], ids)
    assert "possible_duplicate_write" in codes(got.result)


def test_nothing_is_cleared_while_work_is_left_or_an_old_effect_may_have_answered():
    def is_cleared(key=None, **fields):
        spans = [op("UNKNOWN"), op(idempotency_key=key)]
        got = looked_at([op()], ["p1"], spans, ["p1"], **fields)
        return "possible_duplicate_write" not in codes(got.result)

    assert (is_cleared("k"), is_cleared(before=1)) == (True, True)
    assert not is_cleared("k", before=1)
    assert not is_cleared(deliveries=[leaving(1)])


def test_a_duplicate_in_the_spans_is_not_cleared_and_hides_no_item():
    def found(usual, items):
        got = looked_at([op()], usual, [lost(), op()], items).result
        return [(each.code, each.operation, each.identity) for each in got.findings]

    in_spans = ("duplicate_write", "refund", "p1")
    assert found(["p1"], ["p1"]) == found(["p1"], ["p1 a", "p1 b"]) == [in_spans]
    assert found(["p1"], ["p1", "p1"]) == [in_spans, ("duplicate_write", "refund", "'p1'")]
    for row in ("row", "row p1"):
        got = found(["re_1", row], ["re_1", "re_2", row, row])
        assert got == [in_spans, ("duplicate_write", None, repr(row))]
    with_new_ids = found(["re_1", "row 1"], ["re_1", "re_2", "row 1", "row 2"])
    assert with_new_ids == [in_spans, ("unrecorded_effect", None, None)]


@pytest.mark.parametrize(
    ("once", "twice", "is_the_refund"),
    [
        ("refund p1", "row p1", False),
        ("refund p1", "row", False),
        ("re_1", "row p1", False),
        ("stripe p1", "refund_log p1", False),
        ("refund p1", "refund row p1", False),
        ("row p1", "refund p1", True),
    ],
)
def test_a_write_is_blamed_only_for_its_own_effect(once, twice, is_the_refund):
    got = looked_at([op()], [once, twice], keyed_retry(), [once, twice, twice]).result
    [found] = [each for each in got.findings if each.severity != "INFO"]
    blamed = ("refund", "key_ignored") if is_the_refund else (None, None)
    assert (found.code, found.identity) == ("duplicate_write", repr(twice))
    assert (found.operation, found.cause) == blamed


def test_a_write_whose_replies_show_one_effect_is_not_blamed():
    spans = [op(idempotency_key="k", effect_id="re_1") for _ in "12"]
    got = looked_at([op()], ["row p1"], spans, ["row p1"] * 2).result
    assert [x.operation for x in got.findings if x.code == "duplicate_write"] == [None]


def test_other_writes_do_not_excuse_a_repeat_in_the_baseline():
    mails = [op(name="mail", identity=to) for to in ("ann", "bob")]
    got = result("baseline", op(), *mails, sandbox=holding("p1", "p1", "ann", "bob"))
    assert codes(got) == ["possible_duplicate_write"]


def test_an_item_may_occur_as_often_as_in_the_baseline():
    def two():
        return [op(), op(identity="p2")]

    def item(number):
        return f"mail {uuid.UUID(int=number)}"

    baseline = verdict("baseline", *two(), sandbox=holding(item(1), item(1)))
    assert (baseline.result.safe, says(baseline.assumptions, "more than once")) == (True, True)
    for times, expected in ((2, []), (3, ["duplicate_write"])):
        got = verdict(LOST_ACK, *two(), baseline=baseline, sandbox=holding(*[item(2)] * times))
        assert (codes(got.result), says(got.assumptions, "more than once")) == (expected, False)


def test_a_repeat_in_the_baseline_that_no_span_explains_is_doubt():
    got = verdict("baseline", op(), op(name="mail"), sandbox=holding("x", "x"))
    [found] = got.result.findings
    assert (found.code, bounds(found), found.operation) == (
        "possible_duplicate_write",
        (1, 2),
        None,
    )
    assert not says(got.assumptions, "more than once")


def test_further_items_are_no_surplus_if_a_write_explains_them_or_they_are_other_work():
    alerted = [op()], ["id 1"], [lost(), op(name="alert")], ["id 1", "id 2"]
    assert codes(looked_at(*alerted).result) == ["possible_duplicate_write"]
    assert looked_at(*alerted, settings=Settings(harmless=("alert",))).result.safe
    assert looked_at([op()], ["p1"], [lost()], ["p1", "an unmarked alert"]).result.safe
    assert not looked_at([op()], ["p1 #1"], [lost()], ["p1 #1", "p1 #2"]).result.safe
    spans = [op("FAILED", name="mail"), *keyed_retry()]
    assert not looked_at([op(name="mail"), op()], "ab", spans, "ab").result.safe


def test_the_sentences_name_effects_until_it_makes_them_moot():
    def spans():
        return [*keyed_retry(), *(op(name="put", identity="x", idempotent=True) for _ in "12")]

    without = verdict(LOST_ACK, *spans())
    about_writes = without.assumptions[1:] + without.not_covered
    assert [("--effects" in x, "probe" in x) for x in about_writes] == [(True, False)] * 4
    whole = looked_at(spans(), ["p1", "x"], spans(), ["p1", "x"])
    assert (whole.assumptions[1:], whole.not_covered) == ([], [])
    partly = looked_at(spans(), ["p1"], spans(), ["p1"])
    assert ["put" in each for each in partly.assumptions[1:] + partly.not_covered] == [True, True]


def test_an_item_that_the_spans_explain_hides_no_other():
    def mail():
        return op(name="mail", identity="ann")

    spans, items = [lost(), op(), mail()], ["p1", "ann", "ann"]
    assert len(looked_at([op(), mail()], ["p1", "ann"], spans, items).result.findings) == 2


def test_items_that_name_every_write_cover_only_those_with_the_right_number():
    def both():
        return [op(), op(name="mail", identity="ann")]

    assert looked_at(both(), ["p1", "ann"], both(), ["p1", "ann"]).not_covered == []
    twice = ["p1 a", "p1 b"]
    assert len(looked_at(both(), twice, both(), twice).not_covered) == 2


def test_a_baseline_trusts_no_repeat_that_it_does_not_have():
    assert not says(verdict("baseline", op(), sandbox=holding("p1")).assumptions, "more than once")


def test_a_baseline_with_no_write_explains_no_repeat():
    got = result("baseline", look(), sandbox=holding("x", "x"))
    assert "possible_duplicate_write" in codes(got)


@pytest.mark.parametrize("flag", ["idempotent", "replayed"])
def test_an_upsert_or_a_replay_may_have_met_an_earlier_runs_effect(flag):
    got = looked_at([op()], ["p1"], [lost(**{flag: True})], [], before=1)
    assert "lost_write" not in codes(got.result)


def test_doubt_over_more_attempts_than_are_listed_is_not_settled():
    spans = [op("UNKNOWN") for _ in range(MAX_ATTEMPTS_LISTED + 1)]
    assert not looked_at([op()], ["p1"], spans, ["p1"]).result.safe
    assert looked_at([op()], ["p1"], spans[1:], ["p1"]).result.safe


def test_doubt_about_one_write_is_settled_beside_another_ones_finding():
    def mail():
        return op(name="mail", identity="ann", idempotency_key="k")

    spans = [op("UNKNOWN"), op(), mail(), mail()]
    assert looked_at([op(), mail()], ["p1", "ann"], spans, ["p1", "ann"]).result.safe


def test_writes_that_may_be_one_are_not_counted_as_several():
    """The sandbox may hold one mail and two refunds."""

    def mail(text, make=op):
        given = json.dumps({"text": text})
        return make(name="mail", identity=None, identity_hash=digest(given), arguments=given)

    spans = [op("UNKNOWN"), op(), mail("hi", lost), mail("hello")]
    got = looked_at([op(), mail("hi")], "ab", spans, "abc").result
    assert [each.operation for each in got.findings] == ["refund", "mail"]


@pytest.mark.parametrize(
    ("item", "write", "operation"),
    [
        ("re_1", lambda: op(effect_id="re_1"), "refund"),
        ("re_9", lambda: op(effect_id="re_1"), None),
        ("for ch_1", lambda: by_default(charge="ch_1"), "refund"),
        ("for ch_9", lambda: by_default(charge="ch_1"), None),
    ],
)
def test_an_item_is_traced_to_its_write_by_its_effect_id_or_arguments(item, write, operation):
    def spans():
        return [write(), op(name="mail", identity="ann")]

    [found] = looked_at(spans(), [item], spans(), [item, item]).result.findings
    assert (found.code, found.operation) == ("duplicate_write", operation)
    assert (found.identity_hash, found.default_identity) == (digest(repr(item)), False)
    assert "a retry inside a write's body" in found.fix


def test_an_item_that_names_nothing_is_of_the_only_operation_if_that_is_covered():
    def retried():
        return [*keyed_retry(), op(idempotency_key="k")]

    [found] = looked_at([op()], ["x"], retried(), ["x", "x"]).result.findings
    assert (found.operation, found.cause, "honours" in found.fix) == ("refund", "key_ignored", True)
    assert "did not hold to it" in found.message
    uncovered = looked_at([op()], ["x", "y"], retried(), ["x", "x"]).result
    assert [each.operation for each in uncovered.findings] == ["refund", None]


def test_the_sandbox_overrules_only_doubt_and_only_with_proof():
    got = result("baseline", *keyed_retry(), sandbox=holding("p1", "p1"))
    assert codes(got) == ["deduplicated_write", "possible_duplicate_write"]
    spans = [op(idempotency_key="k"), op(identity="p2", idempotency_key="k")]
    assert "key_reused" in codes(looked_at([op()], ["p1"], spans, ["p1", "p1"]).result)


def test_what_the_analysis_left_uncovered_stays_beside_what_the_sandbox_did():
    got = looked_at([op()], [], [lost()], [], settings=Settings(window=SECONDS))
    assert [says(got.not_covered, words) for words in ("--window", "not confirm")] == [True, True]
