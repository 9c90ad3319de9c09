"""The row for each write, with which a suite's report begins."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.request import Request, urlopen

from agentidem_analyzer import test_agent as run_suite
from agentidem_analyzer.outputs.terminal import as_text
from agentidem_otel import write
from support import assert_refused, command_in_process, retry


def test_each_write_has_its_own_guarantee_evidence_and_fix(world, tmp_path):
    refund = write(name="refund", identity=lambda: "p1")(lambda: world.make("refund"))
    keyed = write(name="keyed", identity=lambda: "p1", idempotency_key=lambda: "k")(lambda: None)
    report = run_suite(lambda: (retry(keyed), retry(refund)), reset=world.reset)
    repeated, cases = sum(run.count("refund") > 1 for run in world.runs), len(report.results)
    worst, other = report.writes
    assert (worst.name, worst.guarantee, worst.severity) == ("refund", "at_least_once", "ERROR")
    assert worst.evidence == f"Repeated in {repeated} of {cases} cases."
    assert (worst.fix, worst.case) == (report.groups[0].fix, report.groups[0].case)
    assert (other.name, other.guarantee, other.fix) == ("keyed", "exactly_once", None)
    assert (
        "made nothing new. That rests on the service honouring its idempotency key"
        in other.evidence
    )
    assert " ".join(as_text(report).splitlines()[1].split()).startswith("refund not seen at least")

    (tmp_path / "r.json").write_text(report.model_dump_json())
    shown = command_in_process("report", tmp_path / "r.json").stdout
    assert shown.split() == as_text(report).split()  # they are wrapped to different widths


def test_a_row_names_its_service_or_store_and_why_it_is_unknown(service, tmp_path, monkeypatch):
    with closing(sqlite3.connect(tmp_path / "app.db")) as database:
        database.execute("create table notes (body)")
    monkeypatch.setenv("DB", str(tmp_path / "app.db"))

    def agent():
        urlopen(Request(f"{service.url}/refunds", b"{}")).close()
        with closing(sqlite3.connect(os.environ["DB"])) as database, database:
            database.execute("insert into notes values ('x')")

    report = run_suite(agent, store=["DB"], scenarios=["duplicate_delivery"])
    assert {each.name: each.destination for each in report.writes} == {
        "POST /refunds": service.url.removeprefix("http://"),
        "notes": "SQLite (DB)",
    }
    assert {(each.guarantee, each.evidence) for each in report.writes} == {
        ("unknown", "Repeated in 1 of 1 case. Not everything was tested.")
    }


def test_a_file_that_is_no_report_is_refused(tmp_path):
    misnamed = {"schema_version": 1, "suites": {}, "errors": {"../x": "no"}}
    for text in ("", "[]", '{"baseline": 1}', json.dumps(misnamed)):
        (tmp_path / "r.json").write_text(text)
        assert_refused(
            command_in_process("report", "r.json", cwd=tmp_path), "r.json is not a report"
        )


def test_many_files_with_nothing_to_report_share_a_row(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDER", str(tmp_path))

    def agent():
        for name in "abcdefg":
            Path(os.environ["FOLDER"], f"{name}.md").write_text("set up")
        with Path(os.environ["FOLDER"], "orders.txt").open("a") as orders:
            orders.write("one\n")

    report = run_suite(agent, store=["FOLDER"], scenarios=["duplicate_delivery"])
    assert [each.name for each in report.writes] == ["orders.txt", "a.md and 6 more"]
    assert len(report.guarantees) == 8


def test_a_fallback_has_a_row_and_neither_write_is_called_repeated():
    ship, legacy = (write(name=x, identity=lambda: "o1")(lambda: None) for x in ("ship", "legacy"))

    def agent():
        try:
            ship()
        except TimeoutError:
            legacy()

    report = run_suite(agent, cases=["lost_acknowledgement@ship"])
    assert {each.name: each.evidence.partition(" in ")[0] for each in report.writes} == {
        "legacy": "Perhaps did the same work as ship",
        "ship": "Perhaps did the same work as legacy",
    }
