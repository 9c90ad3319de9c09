"""Doing what a report says of an open question settles it."""

import re
import shlex

import pytest

from agentidem_analyzer import analyze
from agentidem_analyzer import test_agent as run_suite
from agentidem_analyzer.outputs.terminal import as_text
from agentidem_analyzer.outputs.triage import bugs_of, doubts_of
from agentidem_otel import write
from agentidem_otel.contract.canonical import digest
from support import batch, command_in_process, judge, lines, op, request, script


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
    given = re.search(rf"{option}\s+('.*?'|[\w.]*\w)", " ".join(before.stdout.split()))[0]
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
