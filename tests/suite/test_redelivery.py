"""A redelivery comes minutes later, and after a real crash it finds no memory."""

import json
import sys
import time
from datetime import datetime
from urllib.request import Request, urlopen

import pytest

from agentidem_analyzer import test_agent, test_command
from agentidem_analyzer.running.clock import LIBRARY
from support import command

AGAIN = {"cases": "duplicate_delivery"}


@pytest.mark.parametrize(
    ("key", "effects"),
    [(lambda: int(time.time()), 2), (lambda: f"{datetime.now():%H%M}", 2), (lambda: "ch_1", 1)],
)
def test_a_key_made_from_the_time_has_changed_and_another_holds(service, key, effects):
    def agent():
        urlopen(Request(service.url + "/refunds", b"{}", {"Idempotency-Key": f"{key()}"})).close()

    # With no ids, only the key's lifetime can show that it held.
    service.gives_ids, began = effects > 1, time.time()
    report = test_agent(agent, reset=service.reset, trust_keys="127.0.0.1", **AGAIN)
    assert (len(service.effects), report.safety) == (effects, "unsafe" if effects > 1 else "safe")
    assert any("5 minutes later" in each.message for each in report.findings) == (effects > 1)
    assert time.time() - began < 300  # the clock has been put back


def test_a_signature_that_runs_out_does_not_hide_a_repeat(service):
    signed_at = time.time()

    def agent():
        if time.time() - signed_at < 300:
            urlopen(service.url + "/refunds", b"{}").close()

    assert test_agent(agent, reset=service.reset, **AGAIN).safety == "unsafe"
    assert len(service.effects) == 2


@pytest.mark.skipif(not LIBRARY.is_file(), reason="the clock is built only where there is Rust")
def test_so_has_a_commands(service):
    source = (
        "import os, time, urllib.request as r; key = {'Idempotency-Key': str(time.time() // 60)};"
        "r.urlopen(r.Request(os.environ['API'] + '/refunds', b'{}', key)).close()"
    )
    argv, upstream = [sys.executable, "-S", "-c", source], {"API": service.url}
    report = test_command(argv, upstream=upstream, reset=service.reset, **AGAIN)
    assert (len(service.effects), report.safety) == (2, "unsafe")


AGENT = """
from urllib.request import urlopen
URL, seen = "https://api.stripe.com/v1/refunds", set()
def remembers():
    if not seen:
        seen.add(1)
        urlopen(URL, b"charge=ch_1").close()
def looks():
    if b"ch_1" not in urlopen(URL + "?charge=ch_1").read():
        urlopen(URL, b"charge=ch_1").close()
def clear():
    seen.clear()
"""


@pytest.mark.parametrize(
    ("words", "safety"),
    [
        (["shop:remembers"], "inconclusive"),
        (["shop:remembers", "--reset", "shop:clear"], "safe"),
        (["shop:looks"], "safe"),
    ],
)
def test_memory_alone_is_no_proof_against_a_crash(tmp_path, words, safety):
    (tmp_path / "shop.py").write_text(AGENT)
    options = ("--stand-in", "stripe", "--scenario", "crash_after_write", "--json")
    report = json.loads(command("test", *words, *options, cwd=tmp_path).stdout)
    assert report["safety"] == safety
    is_assumed = any("keeps in memory" in each for each in report["assumptions"])
    assert is_assumed == ("--reset" in words)


DATED = [
    # Days and hours that began as the test did, so that neither ends within minutes.
    ("str((time.time() - float(os.environ['BEGAN'])) // 86400)", "inconclusive"),
    ("str((time.time() - float(os.environ['BEGAN'])) // 3600 % 24)", "inconclusive"),
    ("'2026-01-31'", "safe"),
]
KEYED = (
    "import os, time, urllib.request as r; key = {{'Idempotency-Key': {}}};"
    "r.urlopen(r.Request(os.environ['API'] + '/refunds', b'{{}}', key)).close()"
)


@pytest.mark.parametrize("is_a_command", [False, True])
@pytest.mark.parametrize(("key", "safety"), DATED)
def test_a_key_made_from_the_day_is_in_doubt(service, monkeypatch, is_a_command, key, safety):
    if is_a_command and not LIBRARY.is_file():
        pytest.skip("the clock is built only where there is Rust")
    monkeypatch.setenv("BEGAN", str(time.time()))
    monkeypatch.setenv("API", service.url)
    source, given = KEYED.format(key), {"reset": service.reset, **AGAIN}
    if is_a_command:
        report = test_command([sys.executable, "-S", "-c", source], upstream="API", **given)
    else:
        report = test_agent(lambda: exec(source, {}), **given)
    assert report.safety == safety
    assert any("a day later" in each.message for each in report.findings) == (safety != "safe")


STORED = """
import os, sqlite3, time, urllib.request as r
def sql(statement, *values):
    with sqlite3.connect(os.environ["DB"]) as db:
        db.execute("create table if not exists jobs (id text unique, note)")
        return db.execute(statement, values).fetchall()
def send(**headers):
    r.urlopen(r.Request(os.environ["API"] + "/refunds", b"{}", headers)).close()
"""


@pytest.fixture
def stored(service, tmp_path, monkeypatch):
    monkeypatch.setenv("API", service.url)
    given = {"store": {"DB": str(tmp_path / "app.db")}, "reset": service.reset}
    return lambda source, case: test_agent(lambda: exec(STORED + source, {}), cases=case, **given)


def test_a_dated_key_that_is_stored_holds(stored):
    source = (
        "sql('insert or ignore into jobs values (1, ?)', time.strftime('RF-%F'))\n"
        "send(**{'Idempotency-Key': sql('select note from jobs')[0][0]})"
    )
    assert stored(source, "duplicate_delivery").safety == "safe"


@pytest.mark.parametrize(
    ("headers", "effects", "safety"), [({}, 2, "unsafe"), ({"Idempotency-Key": "k"}, 1, "safe")]
)
def test_work_that_a_long_lease_turns_away_comes_until_that_has_run_out(
    stored, service, headers, effects, safety
):
    source = (
        "take = 'insert into jobs values (1, ?) on conflict do update set note = excluded.note'\n"
        "if not sql(take + ' where note < ? returning id', time.time() + 900, time.time()):\n"
        "    raise BlockingIOError('in progress')\n"
        f"send(**{headers})"
    )
    report = stored(source, "crash_after_write@POST%20/refunds")
    assert (len(service.effects), report.safety) == (effects, safety)
    assert any("a day later" in each.message for each in report.findings) == (effects > 1)
