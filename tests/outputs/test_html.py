"""The HTML report's markup. What needs a browser is in the integration tests."""

import base64
import gzip
import json
import re
from html import unescape

import pytest

from agentidem_analyzer.outputs.html import render
from agentidem_analyzer.report import (
    Case,
    CaseResult,
    Counts,
    Coverage,
    Fault,
    Finding,
    InvariantResult,
    OperationRecord,
    Report,
    Source,
    SuiteReport,
)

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
    about = dict.fromkeys(["identity", "cause", "fix", "link", "environment"], words)
    found = finding(
        words, operations=[attempt(arguments=[words], **said)], source=Source(file=words), **about
    )
    invariant = InvariantResult(name=words, outcome="failed", message=words, trace_ids=[words])
    case = run("late_commit", at=words, findings=[found], error=words, notes=[words], rerun=words)
    return [
        analysis(found, invariants=[invariant], notes=[words]),
        suite(case, target=words, operations=[words], left_out_cases=[words]),
    ]


def words_of(page):
    body = re.sub(r"(?s)<(script|style|title)\b.*?</\1>", "", page)
    return " ".join(unescape(re.sub("<[^>]*>", " ", body)).split())


def packed_entries(page):
    packs = re.findall(r'id="pack-\d+">([^<]*)<', page)
    return [each for pack in packs for each in json.loads(gzip.decompress(base64.b64decode(pack)))]


def places(*operations):
    page = render(analysis(finding(operations=operations)))
    found = re.findall(r"--row:(\d+);--start:(\d+);--end:(\d+)", page)
    return [tuple(map(int, place)) for place in found]


def test_the_verdict_comes_first_and_the_story_follows_in_order():
    found = finding(cause="race", fix="Send a key.", source=Source(file="shop.py", line=7))
    story = r"✕ Unsafe .*write landed ack lost .*write landed ack .*race .*Send a key\. .*shop.py:7"
    assert re.match(story, words_of(render(analysis(found))))


def test_a_safe_report_shows_its_invariants_and_notes_and_needs_no_script():
    held = InvariantResult(name="one_refund", outcome="passed")
    page = render(analysis(invariants=[held], notes=["Nothing was sampled."]))
    assert re.match("✓ Safe .*passed one_refund .*Nothing was sampled", words_of(page))
    assert "<script" not in page


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"status": "FAILED", "observation": "FAILED"}, "no effect error"),
        ({"status": "UNKNOWN", "observation": "LOST"}, "outcome unknown no answer"),
        ({"kind": "PROBE", "status": "", "count": 2, "settled": True}, "probe found 2, settled"),
        ({"kind": "APPROVAL", "status": "DENIED"}, "denied"),
        ({"kind": "APPROVAL", "status": "APPROVED"}, "approved"),
        ({"kind": "READ"}, "read ack"),
    ],
)
def test_only_a_successful_write_is_drawn_as_landed(fields, shown):
    words = words_of(render(analysis(finding(operations=[attempt(**fields)]))))
    assert shown in words
    assert "landed" not in words


@pytest.mark.parametrize(("effects", "landed"), [((None, None), 1), ("aa", 1), ("ab", 2)])
def test_a_repeated_key_lands_again_only_if_it_made_another_effect(effects, landed):
    operations = [attempt(idempotency_key="k", effect_id=effect) for effect in effects]
    assert render(analysis(finding(operations=operations))).count("write landed") == landed


def test_a_retry_follows_in_its_lane_and_a_redelivery_has_its_own():
    steps = places(attempt(0, 1), attempt(1, 2), attempt(10**30, 10**30, trace_id="t2"))
    assert steps == [(1, 2, 4), (1, 4, 6), (2, 6, 8)]


@pytest.mark.parametrize("trace", ["t1", "t2"])
def test_attempts_in_flight_at_once_overlap_without_hiding_each_other(trace):
    assert places(attempt(0, 9), attempt(3, 4, trace_id=trace)) == [(1, 2, 6), (2, 3, 5)]


def test_attempts_that_are_not_drawn_are_counted():
    assert "Not drawn: 1,000 more." in render(analysis(finding(attempts=1002)))


@pytest.mark.parametrize(
    ("link", "linked"),
    [("http://127.0.0.1:16686/trace/1", True), ("javascript:alert(1)", False), ("//x/", False)],
)
def test_only_a_web_address_becomes_a_link(link, linked):
    page = render(analysis(finding(link=link)))
    assert link in words_of(page)
    assert re.findall('href="(.*?)"', page) == [link] * linked


def test_accepted_findings_are_marked_and_come_after_new_ones():
    report = analysis(finding("Old.", accepted=True), finding("New."), accepted=1)
    new, old = map(words_of, packed_entries(render(report)))
    assert "duplicate_write New." in new
    assert "duplicate_write accepted Old." in old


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
    double = run("late_commit", "lost_acknowledgement", findings=[finding()], rerun="a b")
    page = render(suite(run("late_commit"), run("late_commit", at="email"), double))
    assert sorted(re.findall('href="#(.*?)"', page)) == re.findall(r'id="(entry-\d+)"', page)
    for words in ("refund email Whole run", "1 of 1 unsafe", "--case 'a b'", "depth 2, in 4 runs"):
        assert words in words_of(page)
