"""Which findings a run with a state takes back, and which it must not."""

import json

import pytest

from agentidem_analyzer import at_most_once, invariant
from agentidem_analyzer.state import database, stored_report
from agentidem_analyzer.state.memory import Memory
from state.test_news import HOUR, numbered, tool
from support import batch, codes, command, lines, op, seal, span


def probe(count, **placing):
    fields = {"operation.name": "refund", "operation.identity": "p1"}
    fields |= {"probe.count": count, "probe.settled": True}
    return span({f"agentidem.{k}": v for k, v in fields.items()}, **placing)


def started_and(status, **more):
    started = op("UNKNOWN", pending=True, **more)
    return started, op(status, **more) | {"spanId": started["spanId"]}


def taken_back(report):
    return [each.retracted_code for each in report.retractions]


def test_a_doubt_that_is_settled_late_is_taken_back_once(cron):
    [told] = cron(op("UNKNOWN", at=0), grace=0).findings
    report = cron(probe(1, at=5), grace=0)
    [retraction] = report.retractions
    assert report.safe and not report.findings
    assert retraction.retracted_fingerprint == told.fingerprint
    assert "a probe found 1 effect" in retraction.reason and told.message in retraction.message
    assert not any("earlier runs" in each for each in report.not_covered)
    assert not cron(grace=0).retractions and not stored_report(cron.state).findings


def test_one_that_was_never_reported_is_not_taken_back(cron):
    assert cron(op("UNKNOWN", at=0)).safe
    assert not cron(probe(1, at=5)).retractions


def test_nor_is_one_that_was_accepted(cron, tmp_path):
    cron.append(op("UNKNOWN", at=0))
    accept = ("--accept", tmp_path / "accepted.json")
    command("analyze", cron.file, *accept, "--update-accepted")
    words = ("analyze", cron.file, "--state", cron.state, "--grace", "0", "--json", *accept)
    assert json.loads(command(*words).stdout)["accepted"] == 1
    cron.append(probe(1, at=5))
    assert json.loads(command(*words).stdout)["retractions"] == []


def test_the_command_says_so_until_it_has_been_able_to(cron, tmp_path):
    cron(op("UNKNOWN", at=0), grace=0)
    cron.append(probe(1, at=5))
    words = ("analyze", cron.file, "--state", cron.state, "--grace", "0")
    assert command(*words, "--out", "/dev/full").returncode == 2
    done = command(*words, "--html", page := tmp_path / "page.html")
    assert done.returncode == 0 and "Taken back, unknown_outcome" in done.stdout
    assert "a probe found 1 effect" in page.read_text()


def test_a_doubt_that_becomes_certain_or_grows_is_no_all_clear(cron):
    started, finished = started_and("SUCCESS", at=0)
    reports = [cron(x, grace=0) for x in (started, op(at=9, trace=2), finished, op(at=20, trace=3))]
    assert codes(reports[0]) == ["unknown_outcome"] and codes(reports[-1]) == ["duplicate_write"]
    assert not any(each.retractions for each in reports)


def test_each_alert_about_a_write_is_taken_back_when_the_last_is(cron):
    started, failed = started_and("FAILED", at=0)
    told = codes(cron(started, grace=0)) + codes(cron(op(at=9, trace=2), grace=0))
    assert told == ["unknown_outcome", "possible_duplicate_write"]
    report = cron(failed, grace=0)
    assert taken_back(report) == told and "ended as FAILED" in report.retractions[1].reason


def test_a_doubt_within_its_grace_keeps_an_alert_standing(cron):
    assert codes(cron(op("UNKNOWN", at=0), grace=0)) == ["unknown_outcome"]
    report = cron(op(at=9, trace=2), grace="1h")
    assert not (report.findings or report.retractions)


def test_a_duplicate_that_moves_to_the_writes_inside_its_tools_is_no_all_clear(cron):
    options = {"write": ["refund:payment_id"], "grace": 0}
    tools = [tool("p1", at=10 * n, lasts=5, trace=n) for n in (1, 2)]
    assert codes(cron(*tools, **options)) == ["duplicate_write"]
    inner = [op(identity="x", at=10 * n + 1, trace=n, parent=tools[n - 1]) for n in (1, 2)]
    report = cron(*inner, **options)
    assert [each.identity for each in report.findings] == ["x"] and not report.retractions


def test_a_duplicate_of_tools_whose_writes_differ_is_taken_back(cron):
    options = {"write": ["refund:payment_id"], "grace": 0}
    tools = [tool("p1", at=10 * n, lasts=5, trace=n) for n in (1, 2)]
    cron(*tools, **options)
    inner = [op(identity=f"x{n}", at=10 * n + 1, trace=n, parent=tools[n - 1]) for n in (1, 2)]
    assert taken_back(cron(*inner, **options)) == ["duplicate_write"]


@pytest.mark.parametrize("later", ["2h", "30d"])
@pytest.mark.parametrize("invariants", [[], [at_most_once("refund")]])
def test_what_only_ages_out_is_not_taken_back(cron, invariants, later):
    options = {"grace": 0, "invariants": invariants}
    cron(op(at=0), retain="2h", **options)
    assert not cron(op(at=1.5 * HOUR, trace=2), retain="2h", **options).safe
    cron(span({}, at=3 * HOUR, trace=3), retain="2h", **options)
    cron(op("FAILED", at=3 * HOUR, trace=4), retain="2h", **options)
    assert stored_report(cron.state).safe
    assert not cron(op("FAILED", at=3 * HOUR, trace=5), retain=later, **options).retractions
    assert not retracted_ever(cron)


def retracted_ever(cron):
    with database.for_reading(cron.state) as opened:
        return Memory.load(opened).retracted


def test_nor_is_what_other_options_hide(cron):
    assert not cron(op(at=0), op(at=1, trace=2), invariants=[at_most_once("refund")]).safe
    assert not cron(harmless=["refund"]).retractions and stored_report(cron.state).safe


def test_one_that_outlasts_a_change_of_options_can_still_be_overturned(cron):
    cron(op("UNKNOWN", at=0), grace=0)
    cron(grace=0, harmless=["log"])
    assert taken_back(cron(probe(1, at=5), grace=0, harmless=["log"])) == ["unknown_outcome"]


def test_a_late_seal_and_one_that_comes_back(cron):
    def member(index):
        return op(kind="READ", invocation__id="i", index=index, at=index)

    assert codes(cron(member(0), grace=0)) == ["incomplete_evidence"]
    assert not cron(seal("i", 2, at=0), grace=0).retractions
    assert taken_back(cron(member(1), grace=0)) == ["incomplete_evidence"]
    assert codes(cron(seal("i", 3, at=0), grace=0)) == ["incomplete_evidence"]


def test_a_gap_in_a_ledger_is_taken_back_only_when_all_of_it_is_filled(cron):
    assert codes(cron(numbered(0, at=0), numbered(4, at=4), grace=0)) == ["incomplete_evidence"]
    for late in (3, 1):
        report = cron(numbered(late, at=late))
        assert not (report.findings or report.retractions)
    assert taken_back(cron(numbered(2, at=2))) == ["incomplete_evidence"]


def test_a_gap_that_ages_out_is_not(cron):
    cron(numbered(0, at=0), numbered(2, at=2), grace=0, retain="2h")
    for hour in range(1, 6):
        cron(numbered(2 + hour, at=hour * HOUR, trace=hour + 1), grace=0, retain="2h")
    assert not retracted_ever(cron) and stored_report(cron.state).safe


@pytest.mark.parametrize("rest", ["written", "lost", "replaced"])
def test_a_torn_line_is_taken_back_only_if_it_is_finished(cron, wait, rest):
    line = lines(batch([op(identity="p2")]))
    cron(op(), data=b"")
    cron(data=line[:50], grace=0)
    wait(HOUR)
    assert codes(cron(grace=0)) == ["incomplete_evidence"]
    if rest == "replaced":
        cron.file.write_bytes(b"")
    report = cron(data=line[50:] if rest == "written" else b"\n" + line, grace=0)
    assert taken_back(report) == ["incomplete_evidence"] * (rest == "written")


def test_a_broken_invariant(cron):
    @invariant(per="run")
    def looks_first(history):
        return len(history) > 1

    options = {"invariants": [looks_first], "grace": 0}
    assert cron(op(at=1), **options).safety == "unsafe"
    [retraction] = cron(op(kind="READ", at=0), **options).retractions
    assert (retraction.retracted_code, retraction.operation) == ("broken_invariant", "looks_first")
