"""What is not recognised is doubt, and doubt is raised only where it could hide a duplicate."""

import pytest

from agentidem_analyzer import at_most_once, never_after
from checks.notation import by_default, decision, probe
from support import codes, judge, op, seal, span


def raised(error="KeyError", status="UNKNOWN", basis="unclassified", **more):
    return op(status, status_basis=basis, error=error, **more)


def test_an_unclassified_error_warns_only_with_a_retry():
    alone = judge(raised(), invariants=[at_most_once("refund")])
    assert (alone.safety, alone.findings) == ("safe", [])
    assert any("before it raised KeyError" in each for each in alone.assumptions)
    [finding] = judge(raised("shop.errors.Odd"), op()).findings
    assert (finding.code, finding.effects.most) == ("possible_duplicate_write", 2)
    assert "failed_on=Odd" in finding.message
    assert judge(raised(idempotency_key="k"), op(idempotency_key="k")).safe
    assert codes(judge(raised(idempotency_key="k"), op("UNKNOWN", idempotency_key="k"))) == [
        "unknown_outcome"
    ]


def test_the_apps_own_error_is_doubt_only_if_a_retry_followed():
    def assumed(*spans):
        return [each for each in judge(*spans).assumptions if "its own code raised" in each]

    def refusal():
        return raised("NotYet", "FAILED", "own_error")

    assert codes(judge(refusal(), op())) == ["possible_duplicate_write"]
    for spans in ([refusal()], [op(), refusal()], [refusal(), op("FAILED")]):
        assert judge(*spans).findings == []
    assert "NotYet" in assumed(op(), refusal())[0]
    assert assumed(refusal()) == []


@pytest.mark.parametrize(("later", "safety"), [(300, "safe"), (301, "unsafe")])
@pytest.mark.parametrize("seconds", [300, 300.0, "300"])
def test_a_write_has_its_own_key_lifetime(later, safety, seconds):
    keyed = {"idempotency_key": "k", "key_lifetime_seconds": seconds}
    report = judge(op(at=0, **keyed), op(at=later, **keyed), key_lifetime="1s")
    assert report.safety == safety
    assert any("honours it for 5m" in each for each in report.assumptions) == report.safe
    reused = judge(op(at=0, **keyed), op(identity="p2", at=later, **keyed))
    assert codes(reused) == (["key_reused"] if report.safe else [])


def test_a_key_that_is_refused_for_a_second_identity_is_reused():
    def keyed(status, identity):
        return op(status, identity, idempotency_key="k")

    assert codes(judge(keyed("SUCCESS", "a"), keyed("FAILED", "b"))) == ["key_reused"]
    assert judge(keyed("FAILED", "a"), keyed("SUCCESS", "b")).safe
    assert judge(keyed("SUCCESS", "a"), keyed("FAILED", "a")).safe


def test_a_use_with_no_delivery_id_hides_no_later_reuse():
    uses = [
        op(idempotency_key="k", scope="invocation", invocation__delivery_id=each, parent=span({}))
        for each in (None, "m1", "m2")
    ]
    assert "key_reused" in codes(judge(*uses))


def test_a_key_is_compared_with_every_attempt_of_its_owner():
    def use(digit, status="SUCCESS"):
        return by_default(digit, status, idempotency_key="k", arguments=f'{{"to":"{digit}"}}')

    assert "key_reused" in codes(judge(use("a", "UNKNOWN"), use("a"), use("b")))
    assert "key_reused" not in codes(judge(use("a", "UNKNOWN"), use("b"), use("a")))
    assert "key_reused" in codes(
        judge(*(op(identity=x, idempotency_key="k") for x in ("5", "$5", "€5")))
    )

    def made(*effects):
        return judge(*(op(identity=x, idempotency_key="k", effect_id=y) for x, y in effects))

    assert codes(made(("p1", "a"), ("p2", "b"), ("p3", "b"))) == ["key_reused"]
    assert made(("p1", "a"), ("p2", "b"), ("p2", "b")).safe


def test_an_approved_retry_explains_the_effect_of_a_denied_attempt():
    history = [probe(0, True), decision("DENIED"), op("UNKNOWN", idempotency_key="k")]
    history += [decision("APPROVED"), op(idempotency_key="k"), decision("DENIED"), probe(1, True)]
    assert judge(*history).safe


@pytest.mark.parametrize("url", ['"https://a:[masked]@host"', '[["Authorization","[masked]"]]'])
def test_an_invariant_cannot_compare_values_that_are_partly_masked(url):
    def same_target(history):
        return history[0].arguments["to"] == history[1].arguments["to"]

    spans = [op(identity=each, arguments=f'{{"to":{url}}}') for each in "ab"]
    assert judge(*spans, invariants=[same_target]).invariants[0].outcome == "inconclusive"


def test_a_write_with_no_reply_may_land_after_its_cancellation():
    rule = never_after("refund", "cancel")
    spans = [op("UNKNOWN"), op(name="cancel")]
    assert judge(*spans, invariants=[rule]).invariants[0].outcome == "inconclusive"
    assert judge(*spans, probe(0, True), invariants=[rule]).invariants[0].outcome == "passed"


def sealed(*writes):
    spans = [op(**each, invocation__id="i", index=n) for n, each in enumerate(writes)]
    return [*spans, seal("i", len(spans))]


KEYED = {"idempotency_key": "k"}


@pytest.mark.parametrize(
    ("writes", "words"),
    [
        ([{}], None),
        ([KEYED], None),
        ([KEYED | {"effect_id": "re_1"}] * 2, None),
        ([{}, {}], None),
        ([KEYED, KEYED], "honours it for 24h"),
        ([KEYED, KEYED, {}], None),
        ([{"idempotent": True}] * 2, "declared idempotent"),
        ([KEYED | {"status": "FAILED"}, KEYED | {"name": "charge"}], None),
        ([KEYED, KEYED | {"name": "charge"}], "One key is used by charge and refund"),
        ([{"identity": None, "identity_hash": "a" * 32}], "identity="),
        ([{"scope": "invocation"}], "delivery_id="),
        (
            [{"status": "UNKNOWN"}, {"kind": None, "probe__count": 0, "probe__settled": True}],
            "settled",
        ),
    ],
)
def test_a_report_names_only_the_assumptions_that_apply(writes, words):
    assumed = judge(*sealed(*writes)).assumptions
    assert [words in each for each in assumed] == ([True] if words else [])


def test_unsealed_evidence_is_an_assumption():
    [assumed] = judge(op()).assumptions
    assert "--require-sealed" in assumed


def test_grace_says_what_it_excused():
    writes = [
        op(identity=str(n), ledger__id="l", ledger__sequence=n, at=at)
        for n, at in [(0, 0), (1, 260), (500, 280), (501, 540)]
    ]
    report = judge(*writes, grace="5m")
    assert report.safe
    assert "a gap of 498 writes anywhere in the export, which is only 9m" in report.assumptions[0]
    assert not judge(*writes, grace="1m").safe


def test_a_report_names_what_it_did_not_compare():
    tool = span({"gen_ai.tool.name": "send_mail"})
    said = " ".join(judge(op(), tool, write=["refund"], scope="trace", window="1h").not_covered)
    assert all(words in said for words in ("send_mail", "--scope trace", "more than 1h apart"))
    [only] = judge(op()).not_covered
    assert "inside the body of refund" in only


def test_a_tool_that_gave_way_under_another_name_is_an_assumption():
    fields = {"name": "pay", "call.arguments": '{"to": "p1"}', "call.result": '"re_1"'}
    tool = span({f"gen_ai.tool.{k}": v for k, v in fields.items()})
    assumed = judge(tool, op(effect_id="re_1", parent=tool), write=["pay:to"]).assumptions
    assert any("The tool pay makes its effect through refund" in each for each in assumed)
