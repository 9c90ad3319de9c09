"""Doing what a report says of an open question settles it."""

import re
import shlex

import pytest

from agentidem_analyzer import analyze
from agentidem_analyzer import test_agent as run_suite
from agentidem_analyzer.model.records import Settings
from agentidem_analyzer.outputs.terminal import as_text
from agentidem_analyzer.outputs.triage import bugs_of, doubts_of
from agentidem_analyzer.targets.runs import Skips
from agentidem_otel import write
from agentidem_otel.contract.canonical import digest
from outputs.test_html import suite
from support import batch, command_in_process, judge, lines, op, request, script
from verdict.notation import LOST_ACK, SECONDS, by_default, looked_at, lost, result


def advice_in(report):
    [doubt] = doubts_of(report, bugs_of(report))
    assert "".join(doubt.settled_by.split()) in "".join(as_text(report).split())
    return doubt.settled_by


def after_the_probe(advice, spans, folder, *, count):
    """The very call that the advice quotes, made later and by another process."""
    call = re.search(r"record_probe\(.*?True\)", advice)[0]
    setup = f"from agentidem_otel import *; configure(file='probe.jsonl'); count = {count}"
    script(f"{setup}; {call}", cwd=folder)
    (folder / "spans.jsonl").write_bytes(lines(batch(spans)))
    return analyze([folder / "spans.jsonl", folder / "probe.jsonl"])


@pytest.mark.parametrize(
    ("statuses", "identity", "count", "safety"),
    [
        (["UNKNOWN", "SUCCESS"], 'it\'s "é"', 1, "safe"),
        (["UNKNOWN", "SUCCESS"], '["a",1]', 2, "unsafe"),
        (["UNKNOWN"], "42", 0, "safe"),
    ],
)
def test_the_probe(tmp_path, statuses, identity, count, safety):
    spans = [op(each, identity) for each in statuses]
    advice = advice_in(judge(*spans))
    assert after_the_probe(advice, spans, tmp_path, count=count).safety == safety


@pytest.mark.parametrize("hashed", [{"identity": None}, {"identity": "cut or masked"}])
def test_no_probe_is_quoted_that_would_match_nothing(hashed):
    report = judge(
        *(op(each, identity_hash=digest("p1"), **hashed) for each in ("UNKNOWN", "SUCCESS"))
    )
    assert ", identity, count, settled=True)" in advice_in(report)


@pytest.mark.parametrize(
    ("sends", "option", "code"),
    [
        ({"idempotency_key": "k", "server": "pay.test"}, "--trust-keys", 0),
        ({}, "--read", 0),
        ({}, "--write", 1),
    ],
)
def test_the_option(tmp_path, sends, option, code):
    spans = [op(name="other"), request(**sends), request(**sends)]
    (tmp_path / "spans").write_bytes(lines(batch(spans)))
    before = command_in_process("analyze", "spans", cwd=tmp_path)
    advice = advice_in(judge(*spans))
    assert not advice.startswith("If it ")  # it may stand alone
    given = re.search(rf"{option}\s+('.*?'|[\w.]*\w)", advice)[0]
    after = command_in_process("analyze", "spans", *shlex.split(given), cwd=tmp_path)
    assert (before.returncode, after.returncode) == (3, code)


def test_listing_the_effects(world):
    calls = []

    @write(name="refund", identity=lambda: "p1")
    def refund():
        calls.append(1)
        if len(calls) == 1:
            raise RuntimeError
        world.make("p1")

    def agent():
        if not world.effects:
            try:
                refund()
            except RuntimeError:
                refund()

    def reset():
        calls.clear()
        world.reset()

    options = {"reset": reset, "scenarios": ["duplicate_delivery"]}
    assert "--effects a function" in advice_in(run_suite(agent, **options))
    assert run_suite(agent, effects=lambda: world.effects, **options).safe


def test_the_terminal_settles_a_question_that_follows_many_bugs():
    bugs = [op(name=f"write_{n // 2}") for n in range(8)]
    assert "settled=True" in as_text(judge(*bugs, op("UNKNOWN"), op()))


def test_the_rule_for_an_agent_that_marks_no_write():
    assert "say --write 'POST" in advice_in(judge(request(), request()))


def after_a_skipped_hour(given=None, **wire):
    keyed = {"idempotency_key": "k", "server": "pay.test", "effect_id": "e"} | wire
    spans = [request(at=0, **keyed), request(at=3600, **keyed)]
    settings = Settings(given_key_lifetime=given and given * SECONDS)
    return suite(result(LOST_ACK, *spans, settings=settings, skips=Skips(sums=(3600,))))


def test_the_lifetime_of_a_key_that_the_agents_clock_outlived():
    report = after_a_skipped_hour()
    assert advice_in(report).endswith("more than 3,600 s, say for how long with --key-lifetime.")
    shown = " ".join(as_text(report).split())
    assert "nothing says that the service keeps a key that long" in shown
    assert "cause key_ignored (the key may have expired)" in shown
    assert after_a_skipped_hour(given=3601).safe
    assert "with --key-lifetime" in advice_in(after_a_skipped_hour(given=600))
    assert "with key_lifetime, in" in advice_in(after_a_skipped_hour(key_lifetime_seconds=600))


@pytest.mark.parametrize("key", [{"idempotency_key": "o1"}, {}])
def test_listing_the_effects_of_a_fallback(key):
    def listing(*items):
        first, fallback = {"name": "ship"} | key, {"name": "legacy"}
        usual = [by_default(op, first, order="o1")]
        spans = [by_default(lost, first, order="o1"), by_default(op, fallback, order="o1")]
        return suite(looked_at(usual, items[:1], spans, items).result)

    advice = advice_in(listing("ship o1", "legacy o1"))
    assert "equal items, whether ship or legacy made them" in advice
    [bug] = (x for x in bugs_of(listing("sent o1", "sent o1")) if x.group.severity != "INFO")
    assert bug.heading == "The work of ship and legacy took effect more than once"
    assert bug.group.fix.endswith("only after a definite refusal.")
    # Its fingerprint is made of these.
    assert (bug.example.operation, bug.example.cause) == ("legacy" if key else None, None)
    # Another item may be their effect, so the repeat does not answer the question.
    assert "equal items" in advice_in(listing("sent o1", "sent o1", "paid o1"))
