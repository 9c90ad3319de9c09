"""The second process, which must change nothing but the time."""

import os
import sqlite3
from contextlib import closing
from random import Random

import psutil
import pytest

from agentidem_analyzer import InputError, analyze, invariant
from agentidem_analyzer.state import database, files, helper, state, stored_report
from agentidem_analyzer.state.judging import StoredGroup
from engine import traffic
from state.test_pieces import drafting
from support import batch, lines, op, seal


def helpers():
    words = {x: x.as_dict(["cmdline"])["cmdline"] or [] for x in psutil.Process().children()}
    return [x for x in words if "state.helper" in " ".join(words[x])]


@pytest.fixture
def taken(monkeypatch):
    """The batches that came from it. It is started for any input, and waited for."""
    start, batch_of, taken = helper.Helper._start, helper.batch_of, []
    monkeypatch.setattr(helper.Helper, "_start", lambda x: (start(x), x._link.poll(600)))
    monkeypatch.setattr(helper, "batch_of", lambda *x: taken.append(1) or batch_of(*x))
    monkeypatch.setattr(helper, "WORTH_BYTES", 0)
    monkeypatch.setattr(files, "BATCH_BYTES", 3000)
    monkeypatch.setattr(state, "cores", lambda: 2)
    return taken


@pytest.fixture
def backlog(tmp_path):
    spans = []
    for n in range(1, 61):
        placing = {"trace": n, "at": n}
        spans.append(op(identity=f"p{n % 50}", invocation__id=f"i{n}", index=0, **placing))
        spans.append(seal(f"i{n}", 1, **placing))
    (path := tmp_path / "spans").write_bytes(lines(*(batch([each]) for each in spans)))
    return path


def assert_it_agrees(path, **options):
    report, expected = analyze(path, state=path.with_name("state"), **options), analyze(path)
    assert (report.findings, report.counts) == (expected.findings, expected.counts)
    assert len(report.findings) == 10 and not helpers()


def test_it_is_used_and_needs_no_invariant_to_be_importable(backlog, taken):
    assert_it_agrees(backlog, invariants=[invariant(lambda history: True)])
    assert len(taken) >= 3


def test_one_job_is_one_process(backlog, taken):
    assert_it_agrees(backlog, jobs=1)
    assert not taken


def test_its_death_loses_nothing(backlog, taken, monkeypatch):
    batch_of = helper.batch_of

    def kill_it(*given):
        for each in helpers():
            each.kill()
        return batch_of(*given)

    monkeypatch.setattr(helper, "batch_of", kill_it)
    assert_it_agrees(backlog)
    assert taken


def test_nor_does_its_failing_to_start(backlog, taken, monkeypatch):
    monkeypatch.setattr("sys.executable", os.devnull)
    assert_it_agrees(backlog)


def contents(path):
    """Without the times, as a draft may be made before a newer span is seen."""
    with closing(sqlite3.connect(path)) as opened:
        found = {}
        for *key, content in opened.execute("SELECT stage, key, is_sensitive, content FROM groups"):
            x = database.unpacked(content, StoredGroup)
            if x.parts:
                found[tuple(key)] = (set(x.parts), set(x.sent_to), x.counted, x.has_findings)
        return found


def test_drafts_leave_the_same_groups(tmp_path, monkeypatch):
    compared = 0
    # The compiled module gives its rows in any order, and so their digests would differ.
    monkeypatch.setenv("AGENTIDEM_PURE_PYTHON", "1")
    for seed in range(20):
        random, states = Random(seed), [tmp_path / f"{seed}-{x}" for x in "ab"]
        documents, options = traffic.Traffic(random).documents(), traffic.options(random)
        (path := tmp_path / str(seed)).write_bytes(b"".join(documents))
        monkeypatch.setattr(files, "BATCH_BYTES", random.choice([2000, 20_000]))
        try:
            analyze(path, state=states[0], **options)
        except InputError:
            continue
        with monkeypatch.context() as patch:
            patch.setattr(helper.Helper, "batches", drafting)
            analyze(path, state=states[1], **options)
        assert contents(states[0]) == contents(states[1]), seed
        assert stored_report(states[0]) == stored_report(states[1]), seed
        compared += len(contents(states[0]))
    assert compared > 200
