"""What an invariant finds in the history that it is given."""

import pytest

from agentidem_analyzer import Inconclusive
from support import EPOCH, judge, op, span

KEYED = {"idempotency_key": "k"}


def histories(*spans):
    seen = []
    judge(*spans, invariants=[seen.append])
    return seen


def history_of(*spans):
    [history] = histories(*spans)
    return history


def probe(count, settled=False):
    return op(None, kind=None, probe__count=count, probe__settled=settled)


def delivery(name, error=None, operations=0, run=None, trace=1):
    """An invocation's seal. `error` is what the agent raised."""
    attributes = {
        "agentidem.invocation.id": name,
        "agentidem.invocation.operation_count": operations,
        "agentidem.run.id": run,
        "error.type": error,
    }
    return span(attributes, failed=error is not None, trace=trace)


def with_default_identity(digit, **more):
    return op(identity=None, identity_hash=digit * 32, **more)


def test_a_step_says_what_its_span_said():
    write = op(observation="LOST", effect_id="re_1", invocation__id="a", index=3, at=7, **KEYED)
    [step] = history_of(write)
    assert (step.kind, step.name, step.identity) == ("WRITE", "refund", "p1")
    assert (step.status, step.observation) == ("SUCCESS", "LOST")
    assert (step.idempotency_key, step.effect_id) == ("k", "re_1")
    assert (step.invocation_id, step.index) == ("a", 3)
    assert (step.trace_id, step.span_id) == (write["traceId"], write["spanId"])
    assert (step.start_us, step.end_us) == ((EPOCH + 7) * 10**6, (EPOCH + 7.5) * 10**6)


def test_reads_and_effects_are_selected_by_name():
    reads = [op(kind="READ", name=name) for name in ("refund", "balance")]
    history = history_of(*reads, op(), op(name="notify"))
    assert [step.span_id for step in history.reads("refund")] == [reads[0]["spanId"]]
    assert [step.name for step in history.reads()] == ["refund", "balance"]
    assert [step.name for step in history.effects("notify")] == ["notify"]
    assert [step.name for step in history.effects()] == ["refund", "notify"]
    assert (history.effect_count("notify").most, history.effect_count().most) == (1, 2)


def test_a_test_run_is_one_history_across_its_traces():
    write = op(run__id="r", invocation__id="a", index=0, trace=1)
    seals = [delivery("a", operations=1, run="r", trace=1), delivery("b", run="r", trace=2)]
    assert [len(each) for each in histories(write, op(run__id="r", trace=3), *seals)] == [2]


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ([], None),
        ([None], True),
        (["ValueError"], False),
        (["SimulatedCrash"], False),
        (["SimulatedCrash", None], True),
    ],
)
def test_an_agent_succeeded_if_it_returned_even_after_a_crash(errors, expected):
    seals = [delivery(f"d{n}", error) for n, error in enumerate(errors)]
    assert history_of(op(), *seals).succeeded is expected


@pytest.mark.parametrize(
    ("recorded", "read"),
    [
        ({"arguments": '{"card": "[masked]"}'}, lambda step: step.arguments["card"]),
        ({"arguments": '{"card": "[masked]"}'}, lambda step: step.arguments.get("card")),
        ({"arguments": '{"to": {"a": "[too large]"}}'}, lambda step: step.arguments["to"]["a"]),
        ({"arguments": '{"card": "42'}, lambda step: step.arguments),
        ({"result": '"[too large]"'}, lambda step: step.result),
        ({}, lambda step: step.result),
    ],
)
def test_a_value_that_was_not_recorded_decides_nothing(recorded, read):
    [step] = history_of(op(**recorded))
    with pytest.raises(Inconclusive):
        read(step)


def test_recorded_values_can_be_read():
    done, failed = history_of(op(arguments='{"amount": 5}', result='{"id": 7}'), op("FAILED"))
    assert (done.arguments.get("amount"), done.arguments.get("fee", 0)) == (5, 0)
    assert (done.result, failed.result) == ({"id": 7}, None)


@pytest.mark.parametrize(
    ("spans", "places"),
    [
        ([op(), op(identity="p2"), op()], [0, 1, 2]),
        ([op("FAILED"), op()], [1]),
        ([op(**KEYED), op(**KEYED)], [0]),
        ([op("UNKNOWN", **KEYED), op(**KEYED)], [1]),
        ([op("UNKNOWN"), probe(1)], [0]),
        ([op("UNKNOWN"), probe(0, settled=True), op()], [2]),
    ],
)
def test_each_effect_is_shown_by_the_attempt_that_confirms_it(spans, places):
    effects = history_of(*spans).effects()
    assert [step.span_id for step in effects] == [spans[n]["spanId"] for n in places]


@pytest.mark.parametrize("spans", [[op("UNKNOWN")], [op("UNKNOWN"), op()], [op(), probe(2)]])
def test_effects_in_doubt_are_not_listed(spans):
    with pytest.raises(Inconclusive):
        history_of(*spans).effects()


@pytest.mark.parametrize(
    ("attempts", "effects"),
    [
        ([("a", "k"), ("b", "k"), ("b", "k")], 1),
        ([("a", "k"), ("b", "j")], 2),
    ],
)
def test_only_a_shared_key_makes_one_write_of_two_default_identities(attempts, effects):
    spans = [
        with_default_identity(digit, idempotency_key=key, idempotent=True)
        for digit, key in attempts
    ]
    count = history_of(*spans).effect_count("refund")
    assert (count.least, count.most) == (effects, effects)


@pytest.mark.parametrize(("last", "expected"), [("b", "passed"), ("[masked]", "inconclusive")])
def test_a_list_can_be_read_only_if_all_of_it_was_recorded(last, expected):
    write = op(arguments=f'{{"to": ["a", "{last}"]}}')
    [got] = judge(write, invariants=[lambda history: history[0].arguments["to"]]).invariants
    assert got.outcome == expected
