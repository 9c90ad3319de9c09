"""The HTML report's markup. What needs a browser is in the integration tests."""

import base64
import gzip
import json
import re
from html import unescape

import pytest

from agentidem_analyzer import test_agent as run_suite
from agentidem_analyzer.model.report import (
    Case,
    CaseResult,
    Counts,
    Coverage,
    Effects,
    Fault,
    Finding,
    InvariantResult,
    OperationRecord,
    Report,
    Source,
    SuiteReport,
    Write,
)
from agentidem_analyzer.outputs.html import render
from agentidem_otel import read, write
from support import judge, op

HOSTILE = "</script><img src=x onerror=alert(1)>\"'\x1b[31m\u202e\x00"
SPELLED = "</script><img src=x onerror=alert(1)>\"'\\x1b[31m\\u202e\\x00"


def attempt(start=0, end=1, **fields):
    usual = {"trace_id": "t1", "span_id": "s", "kind": "WRITE", "name": "refund"}
    outcome = {"status": "SUCCESS", "observation": "RECEIVED"}
    return OperationRecord(start_us=start, end_us=end, **usual | outcome | fields)


def finding(message="refund(p1) took effect 2 times.", **fields):
    usual = {"code": "duplicate_write", "severity": "ERROR", "attempts": 2}
    operations = [attempt(observation="LOST"), attempt(2, 3)]
    return Finding(message=message, **usual | {"operations": operations} | fields)


def analysis(*findings, invariants=(), **fields):
    return Report(
        evidence="complete",
        counts=Counts(spans=3, operations=2, writes=2),
        findings=findings,
        invariants=invariants,
        **fields,
    )


def run(*scenarios, at="refund", findings=(), **fields):
    faults = [Fault(scenario=each, operation_name=at) for each in scenarios]
    first = dict(faults[0]) if faults else {"scenario": "baseline"}
    return CaseResult(
        case=Case(**first, faults=faults, spec="+".join(f"{each}@{at}" for each in scenarios)),
        fired=True,
        execution="succeeded",
        evidence="complete",
        findings=findings,
        invariants=[],
        operations=[attempt()],
        **fields,
    )


def suite(*results, target="shop:agent", **coverage):
    return SuiteReport(
        target=target,
        baseline=run(),
        results=results,
        coverage=Coverage(depth=2, scenarios=["late_commit"], runs=len(results) + 1, **coverage),
    )


def hostile_reports(words):
    """An analysis and a suite that hold `words` wherever a user's text can be."""
    said = dict.fromkeys(["name", "idempotency_key", "effect_id", "error", "trace_id"], words)
    about = dict.fromkeys(["identity", "cause", "fix", "link", "environment", "service"], words)
    about["attributes"] = {words: words}
    found = finding(
        words, operations=[attempt(arguments=[words], **said)], source=Source(file=words), **about
    )
    invariant = InvariantResult(name=words, outcome="failed", message=words, trace_ids=[words])
    case = run("late_commit", at=words, findings=[found], error=words, notes=[words], command=words)
    tested = suite(case, target=words, operations=[words], left_out_cases=[words])
    row = dict.fromkeys(["name", "destination", "evidence", "fix"], words)
    tested.writes, tested.assumptions = [Write(guarantee="none", **row)], [words]
    return [analysis(found, invariants=[invariant], notes=[words]), tested]


def words_of(page):
    body = re.sub(r"(?s)<(script|style|title)\b.*?</\1>", "", page)
    return " ".join(unescape(re.sub("<[^>]*>", " ", body)).split())


def packed_entries(page):
    packs = re.findall(r'id="pack-\d+">([^<]*)<', page)
    return [x for pack in packs for x, _ in json.loads(gzip.decompress(base64.b64decode(pack)))]


def outcomes(report):
    """Of the first timeline, in its order."""
    first = re.search(r"(?s)<figure>.*?</figure>", render(report))[0]
    return re.findall(r'class="outcome">(.*?)<', first)


def test_the_verdict_comes_first_and_the_story_follows_in_order():
    found = finding(cause="race", fix="Send a key.", source=Source(file="shop.py", line=7))
    found.effects, found.operation = Effects(least=2, most=2), "refund"
    story = (
        r"✕ Unsafe .*Found 1 bug .*refund took effect more than once Cause race Source shop.py:7 "
        r".*Send a key\. .*took effect ✕ its reply was lost .*took effect again"
    )
    assert re.match(story, words_of(render(analysis(found))))


def test_a_safe_report_shows_its_invariants_and_notes():
    held = InvariantResult(name="one_refund", outcome="passed")
    page = render(analysis(invariants=[held], notes=["Nothing was sampled."]))
    assert re.match("✓ Safe .*passed one_refund .*Nothing was sampled", words_of(page))


ONCE, AGAIN, NOTHING_NEW = "took effect", "took effect again", "made no new effect"


@pytest.mark.parametrize(
    ("attempts", "drawn"),
    [
        ([{"idempotency_key": "k"}] * 2, [ONCE, NOTHING_NEW]),
        ([{"idempotency_key": "k", "at": 0}, {"idempotency_key": "k", "at": 99999}], [ONCE, AGAIN]),
        ([{"idempotency_key": "k", "effect_id": each} for each in "ab"], [ONCE, AGAIN]),
        ([{"idempotent": True}] * 2, [ONCE, NOTHING_NEW]),
        ([{"status": "UNKNOWN"}, {}], ["may have taken effect", ONCE]),
        ([{"status": "FAILED"}, {}, {}], ["failed, with no effect", ONCE, AGAIN]),
    ],
    ids=["key", "expired key", "ignored key", "upsert", "unknown", "failed"],
)
def test_the_timeline_says_what_the_finding_does(attempts, drawn):
    report = judge(*(op(**each) for each in attempts))
    assert outcomes(report) == drawn
    [found] = report.findings
    assert drawn.count(ONCE) + drawn.count(AGAIN) == found.effects.least
    # A stored report has no `effect`. It may say less, and never the opposite.
    for each in found.operations:
        each.effect = None
    assert all(
        a in (b, "succeeded", "outcome unknown")
        for a, b in zip(outcomes(report), drawn, strict=True)
    )


def test_the_attempts_that_matter_are_not_cut_off():
    failures = [op("FAILED") for _ in range(60)]
    spans = [*failures[:30], op(at=None), *failures[30:], op(), *(op("FAILED") for _ in range(30))]
    drawn = outcomes(judge(*spans))
    assert (len(drawn), [each for each in drawn if "failed" not in each]) == (20, [ONCE, AGAIN])


def test_a_race_shows_both_checks_and_then_the_writes_as_they_landed(world):
    made = read(name="made")(lambda: len(world.effects))
    refund = write(name="refund", identity=lambda: "p1", effect_id=str)(lambda: world.make("p1"))
    report = run_suite(
        lambda: made() or refund(), reset=world.reset, scenarios=["concurrent_delivery"]
    )
    story = (
        r"Delivery 1 · read .*?returned 0 Delivery 2 · read .*?returned 0 Delivery 2 · write .*?"
        r"took effect made effect_1 Delivery 1 · write .*?took effect again made effect_2"
    )
    assert re.search(story, words_of(render(report)))


def test_a_long_case_folds_only_what_went_well(world):
    look = read(name="look")(lambda: None)
    refund = write(name="refund", identity=lambda: "p1")(lambda: None)
    report = run_suite(
        lambda: ([look() for _ in range(50)], refund()), scenarios=["duplicate_delivery"]
    )
    first = re.search(r"(?s)<figure>.*?</figure>", render(report))[0]
    hidden = r"(?s)<ol class=.timeline.>.*?</ol>|<figcaption>.*?</figcaption>"
    unfolded = words_of(re.sub(hidden, "", first))
    assert (unfolded.count("46 steps that went well"), unfolded.count(ONCE)) == (2, 2)


def test_attempts_that_are_not_drawn_are_counted():
    assert "Not drawn: 1,000 more." in render(analysis(finding(attempts=1002)))


@pytest.mark.parametrize(
    ("link", "linked"),
    [
        ("http://127.0.0.1:16686/trace/t1", True),
        ("javascript:alert('t1')", False),
        ("//x/t1", False),
    ],
)
def test_only_a_web_address_becomes_a_link(link, linked):
    page = render(analysis(finding(link=link)))
    assert re.findall('href="([^#].*?)"', page) == [link] * linked


def test_accepted_findings_are_marked_and_come_after_new_ones():
    report = analysis(finding("Old.", accepted=True), finding("New."), accepted=1)
    new, old = map(words_of, packed_entries(render(report)))
    assert ("New." in new, "accepted" in new, "Old. accepted" in old) == (True, False, True)


@pytest.mark.parametrize("report", hostile_reports(HOSTILE), ids=["analyze", "test"])
def test_users_text_stays_text(report):
    page = render(report)
    for markup in (page, "".join(packed_entries(page))):
        assert SPELLED in words_of(markup)
        assert not re.search("<img|[\x1b\u202e\x00]", markup)


def test_the_first_findings_are_markup_and_every_one_is_packed():
    page = render(analysis(*(finding(f"Number {n}.") for n in range(450))))
    assert page.count('class="entry') == 25
    assert "The first 25 of 450 findings." in page
    numbers = re.findall(r"Number (\d+)", "".join(packed_entries(page)))
    assert numbers == [str(n) for n in range(450)]


def test_the_grid_leads_to_every_case():
    double = run("late_commit", "lost_acknowledgement", findings=[finding()], command="a 'b c'")
    page = render(suite(run("late_commit"), run("late_commit", at="email"), double))
    cells = re.findall('<li><a href="#(case-.*?)"', page)
    assert sorted(cells) == sorted(re.findall(r'id="(case-\w+)"', page))
    assert len(set(cells)) == 4
    for words in (
        "safe email",
        "a 'b c' Copy the command",
        "up to 2 faults at a time",
        "3 cases and the baseline",
    ):
        assert words in words_of(page)
