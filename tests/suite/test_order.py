"""Likely bugs come first, which changes nothing in the report; and a suite can end early."""

import time
import urllib.request
from types import SimpleNamespace

import pytest

from agentidem_analyzer import test_agent
from agentidem_analyzer.suite import order, search, trials
from agentidem_otel import read, write
from support import retry


def test_the_report_and_its_cost_do_not_depend_on_the_order(service, monkeypatch):
    def send(path, body=None):
        urllib.request.urlopen(service.url + path, body).close()

    def agent():
        if service.claim():
            send("/orders")
            send("/refunds", b"{}")
            retry(send, "/mails", b"{}", on=urllib.error.HTTPError)

    def outline():
        report = test_agent(agent, reset=service.reset)
        runs = [(x.case.spec, [each.fingerprint for each in x.findings]) for x in report.runs]
        return report.safety, runs, report.coverage, report.not_covered, report.assumptions

    reordered = outline()
    monkeypatch.setattr(search, "likely_bugs_first", order.as_listed)
    assert reordered == outline()
    assert reordered[0] == "unsafe"


def test_fail_fast_meets_a_race_before_it_tries_the_reads(world):
    looks = [read(name=f"look_{number}")(lambda: world.effects) for number in range(10)]
    pay = write(name="pay", identity=lambda: "p1")(lambda: world.make("p1"))

    def agent():
        if not any(each() for each in looks):
            pay()

    report = test_agent(agent, reset=world.reset, fail_fast=True)
    assert [x.case.scenario for x in report.results if not x.safe] == ["concurrent_delivery"]
    assert (len(world.runs), world.effects) == (4, ["p1", "p1"])
    assert (report.coverage.stopped, report.guarantees) == ("fail_fast", {"pay": "unknown"})


@pytest.mark.parametrize(("claims", "safety"), [(True, "inconclusive"), (False, "unsafe")])
def test_a_suite_whose_time_runs_out_is_never_safe(world, monkeypatch, claims, safety):
    clock = SimpleNamespace(
        monotonic=lambda: 60 * len(world.runs), time=time.time, sleep=time.sleep
    )
    monkeypatch.setattr(trials, "time", clock)
    pay = write(name="pay", identity=lambda: "p1")(lambda: world.make("p1"))
    report = test_agent(
        lambda: (claims and world.effects) or pay(), reset=world.reset, max_time="90s"
    )
    assert len(report.results) == 2
    assert (report.safety, report.coverage.stopped) == (safety, "max_time")
    assert "Raise --max-time" in report.notes[0]


def test_an_interrupt_propagates_and_leaves_the_spans(world, tmp_path):
    def reset():
        world.reset()
        if len(world.runs) == 3:
            raise KeyboardInterrupt

    pay = write(name="pay")(lambda: world.make("p1"))
    with pytest.raises(KeyboardInterrupt):
        test_agent(pay, reset=reset, spans_out=tmp_path / "spans")
    assert (tmp_path / "spans").read_text().count('"name":"pay"') == 3
