"""A state that `watch` stored in version 1, while neither of its receivers took an alert.

It holds marked writes, requests, tool spans, a key, a probe, histories, a ledger, an accepted
finding and open doubts. `report.json` is what that release made of it.
"""

import ast
import gzip
import json
import resource
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import agentidem_analyzer
from agentidem_analyzer import InputError, analyze
from agentidem_analyzer.state import database, layouts, stored_report
from agentidem_analyzer.suite.loading import load_invariants
from contract.test_contract import holds
from integration.servers import wait_until
from loopback import Answer
from support import assert_refused, batch, command, lines, op, python, seal, span
from watching import alerted, watching

STORED = Path(__file__).parent / "state-v1-rich"
RULES = str(STORED / "rules.py")
WORDS = ["--write", "credit:account", "--invariants", RULES, "--accept", STORED / "accepted.json"]
DOUBTS = ["incomplete_evidence", "incomplete_evidence", "unknown_outcome"]


@pytest.fixture
def state(tmp_path):
    for name in ("state.db", "spans.jsonl"):
        (tmp_path / name).write_bytes(gzip.decompress((STORED / f"{name}.gz").read_bytes()))
    return tmp_path / "state.db"


def news(state):
    options = {"write": "credit:account", "invariants": load_invariants([RULES]), "grace": 0}
    return analyze(state.with_name("spans.jsonl"), state=state, **options)


def assert_it_goes_on(state):
    """Nothing is read or told again, and only the doubts that were open come due."""
    report = news(state)
    assert (sorted(x.code for x in report.findings), report.counts.spans) == (DOUBTS, 0)
    assert report.counts.writes == 0
    assert {x.name: x.outcome for x in report.invariants}["is_short"] == "inconclusive"
    assert "failed" not in {each.outcome for each in report.invariants}
    stored, before = stored_report(state), json.loads((STORED / "report.json").read_text())
    assert stored.counts.model_dump() == before["counts"]
    assert {x.fingerprint for x in stored.findings} >= {
        x["fingerprint"] for x in before["findings"]
    }


def add_repeats(state):
    """Each needs something else that is stored. Gives the findings that they should make."""
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "credit"}
    spans = [
        op(identity="once", trace=21, at=6000),
        op(identity="sent", name="charge", trace=22, at=6001),
        span(tool | {"gen_ai.tool.call.arguments": '{"account": "tool_once"}'}, trace=23, at=6002),
        op(identity="other", name="pay", idempotency_key="k1", trace=24, at=6003),
        op(identity="m3", name="email", ledger__id="l", ledger__sequence=3, trace=25, at=5001),
        seal("open", 1, trace=16, at=5002),
    ]
    for number, each in enumerate(spans):
        each["spanId"] = f"{0xF00 + number:016x}"
    with (file := state.with_name("spans.jsonl")).open("ab") as opened:
        opened.write(lines(batch(spans)))
    expected = analyze(file, write="credit:account").model_dump(mode="json")["findings"]
    assert {"once", "sent"} < {each["identity"] for each in expected}
    assert "key_reused" in {each["code"] for each in expected}
    return expected


def test_report_reads_it_and_leaves_it_as_it_is(state):
    before, shown = state.read_bytes(), command("report", state, "--json")
    now, then = json.loads(shown.stdout), json.loads((STORED / "report.json").read_text())
    # The sentence about seals is not stored, but worded anew from the counts.
    for report in (now, then):
        report["assumptions"] = [each.partition(",")[0] for each in report["assumptions"]]
    assert holds(now, then)
    assert state.read_bytes() == before


def test_it_goes_on_where_it_was(state):
    assert_it_goes_on(state)
    expected = add_repeats(state)
    news(state)
    assert stored_report(state).model_dump(mode="json")["findings"] == expected


def test_what_it_has_told_can_be_taken_back(state):
    news(state)
    inside = [  # the two calls of the tool turn out to have made different writes
        op(identity=f"w{n}", name="credit", trace=n, at=n + 6.1, lasts=0.1)
        | {"spanId": f"{0xF00 + n:016x}", "parentSpanId": f"{n + 6:016x}"}
        for n in (9, 10)
    ]
    with state.with_name("spans.jsonl").open("ab") as opened:
        opened.write(lines(batch(inside)))
    assert [each.identity for each in news(state).retractions] == ["tool_twice"]


def test_its_alerts_are_sent(state, service):
    spans = []
    service.routes["/otlp"] = lambda got: spans.append(got.body) or Answer()
    receivers = ("--webhook", service.url, "--otlp", f"{service.url}/otlp")
    with watching(state.parent, state.with_name("spans.jsonl"), *WORDS, *receivers):
        wait_until(lambda: {"twice", "resent", "probed"} <= set(alerted(service)), "the alerts")
        wait_until(lambda: b"tool_twice" in b"".join(spans), "the findings as spans")
    assert "accepted" not in alerted(service)


def test_a_full_disk_during_the_migration_loses_nothing(state):
    with closing(sqlite3.connect(state)) as opened:
        opened.execute("VACUUM")  # or the new table would fit into a free page
    before = state.read_bytes()
    for limit in (4096, len(before)):  # the journal does not fit, or the new table
        done = command(
            *("analyze", "spans.jsonl", "--state", state, *WORDS),
            cwd=state.parent,
            preexec_fn=lambda n=limit: resource.setrlimit(resource.RLIMIT_FSIZE, (n, n)),
        )
        assert_refused(done, "state.db", "Nothing is lost")
        assert state.read_bytes() == before
    assert_it_goes_on(state)


KILLED = """
import os, sqlite3, sys
from agentidem_analyzer.state.version1 import migrate
database = sqlite3.connect(sys.argv[1], isolation_level=None)
database.execute("PRAGMA cache_size = 1")  # so that the file is written to before the commit
database.set_trace_callback(lambda statement: statement == "COMMIT" and os.kill(os.getpid(), 9))
migrate(database)
"""


def test_a_kill_during_the_migration_loses_nothing(state):
    before = state.read_bytes()
    assert python("-c", KILLED, state).returncode == -signal.SIGKILL
    assert state.read_bytes() != before
    assert_it_goes_on(state)


def test_a_damaged_one_is_not_migrated(state):
    state.write_bytes(before := state.read_bytes().replace(b"tool_once", b"tool_ONCE"))
    with pytest.raises(InputError, match="damaged"):
        news(state)
    assert state.read_bytes() == before


def with_other_rows(folder):
    """A copy of the analyzer in which each row has its fields reversed, and a new one first."""
    copy = folder / "agentidem_analyzer"
    shutil.copytree(Path(agentidem_analyzer.__file__).parent, copy)
    edited = {"Record", "RequestFacts", "Seal", "Invocation", "TraceRows", "WriteRows"}
    for path in (copy / x for x in ("model/records.py", "engine/rows.py", "checks/invocation.py")):
        tree = ast.parse(path.read_text())
        for row in (x for x in tree.body if isinstance(x, ast.ClassDef) and x.name in edited):
            fields = [each for each in row.body if isinstance(each, ast.AnnAssign)]
            others = [each for each in row.body if each not in fields]
            row.body = [*ast.parse("added: int = 7").body, *reversed(fields), *others]
            edited.remove(row.name)
        path.write_text(ast.unparse(tree))
    assert not edited
    return folder


@pytest.mark.parametrize("version", [1, 2])
def test_rows_that_are_reordered_and_extended_read_it(state, tmp_path, version):
    if version == 2:  # written afresh
        state.unlink()
        news(state)
    expected = add_repeats(state)
    words = ("analyze", tmp_path / "spans.jsonl", "--state", state, "--grace", "0", *WORDS)
    done = command(*words, cwd=with_other_rows(tmp_path / "later"))
    assert done.returncode == 1, done.stderr
    assert stored_report(state).model_dump(mode="json")["findings"] == expected
    # This release would drop the added field.
    before = state.read_bytes()
    with pytest.raises(InputError, match="newer"):
        news(state)
    assert state.read_bytes() == before


def test_a_field_that_is_renamed_or_removed(state, monkeypatch):
    news(state)
    earlier = layouts.present_layout()
    earlier["Record"] = ["title" if x == "name" else x for x in earlier["Record"]]
    earlier["Member"] = [*earlier["Member"], "gone=1"]
    with closing(sqlite3.connect(state)) as opened, opened:
        opened.execute("UPDATE layouts SET content = ?", [database.packed(earlier)])
    monkeypatch.setattr(layouts, "FORMER_FIELDS", {"Record.title": "name", "Member.gone": None})
    expected = add_repeats(state)
    news(state)
    assert stored_report(state).model_dump(mode="json")["findings"] == expected
