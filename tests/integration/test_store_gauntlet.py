"""Each store with each design, as a function and as a command, "named" by `--store` or "found".

Each run's verdict is held against what the test's own queries find. GAUNTLET=whole runs all.
"""

import os
import shutil
import sqlite3
import sys
import sysconfig
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import redis

from agentidem_analyzer import test_agent, test_command
from agentidem_analyzer.suite import api, trials
from agentidem_analyzer.targets.runs import A_DAY_LATER
from integration import postgresql, redis_server, store_agents

GUARANTEES = {
    **dict.fromkeys(("insert", "check_then_insert", "counter"), "at_least_once"),
    **dict.fromkeys(("upsert", "unique", "outbox"), "exactly_once"),
    "claim_first": "at_most_once",
}
# A count of tries, and the draft that a crash leaves before its rename.
HARMLESS = {"outbox": "attempts", "files-upsert": "*.tmp"}
WHOLE = [
    "-".join(each)
    for each in product(store_agents.KINDS, GUARANTEES, ("function", "command"), ("named", "found"))
]
SAMPLE = [
    "sqlite-outbox-function-named",
    "sqlite-check_then_insert-command-named",
    "sqlite-counter-command-found",
    "postgresql-claim_first-function-named",
    "postgresql-upsert-command-named",
    "postgresql-insert-function-found",
    "redis-counter-command-named",
    "redis-unique-function-named",
    "redis-check_then_insert-function-found",
    "files-claim_first-command-named",
    "files-insert-function-named",
    "files-upsert-function-found",
]

TABLES = """
DROP TABLE IF EXISTS {0}; CREATE TABLE {0} (
    id {1} PRIMARY KEY, charge text {2}, at float, sent int DEFAULT 0, attempts int DEFAULT 0);
"""
ACCOUNTS = "DROP TABLE IF EXISTS accounts; CREATE TABLE accounts AS SELECT 100 AS balance;"
CREDITS = """
SELECT (SELECT count(*) FROM credits) + (SELECT count(*) FROM unique_credits)
    + (SELECT (balance - 100) / 5 FROM accounts)
"""


def schema(serial):
    unique = (TABLES.format(x, serial, "UNIQUE") for x in ("unique_credits", "claims", "outbox"))
    return TABLES.format("credits", serial, "") + "".join(unique) + ACCOUNTS


def fill(kind, address):
    if kind == "sqlite":
        with closing(sqlite3.connect(address)) as db:
            db.executescript("PRAGMA synchronous = OFF;" + schema("integer"))
    elif kind == "postgresql":
        postgresql.ask(address, schema("serial"))
    elif kind == "redis":
        with redis.Redis.from_url(address) as db:
            db.flushdb()
            db.set("balance", 100)
    else:
        shutil.rmtree(address, ignore_errors=True)
        Path(address).mkdir()
        Path(address, "credits.csv").write_text("charge,amount,at\n")
        Path(address, "balance").write_text("100\n")


def credits_in(kind, address):
    if kind == "sqlite":
        with closing(sqlite3.connect(address)) as db:
            return db.execute(CREDITS).fetchone()[0]
    if kind == "postgresql":
        return postgresql.ask(address, CREDITS)[0][0]
    if kind == "redis":
        with redis.Redis.from_url(address) as db:
            added = (int(db.get("balance")) - 100) // 5
            return db.llen("credits") + len(db.keys("unique_credits*")) + added
    rows = Path(address, "credits.csv").read_text().count("ch_1")
    added = (int(Path(address, "balance").read_text() or 100) - 100) // 5
    return rows + len(list(Path(address).glob("unique_credits*"))) + added


@pytest.fixture(scope="module")
def postgresql_url():
    with postgresql.server() as port:
        yield postgresql.Database(port).url


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    with redis_server.running(tmp_path_factory.mktemp("redis")) as server:
        yield server.url()


def run_suite(test, count, monkeypatch):
    """The report, and for each judged run its last result and what `count` found in its store."""
    found, results, run_in, judge = [], {}, api.run_in, trials.judge
    a_day_later = set()  # only such a run may go unjudged

    def run_and_count(stores, runner, plan):
        record = run_in(stores, runner, plan)
        if plan.delay == A_DAY_LATER:
            a_day_later.add(id(record))
        found.append((record, count(*(each.place for each in stores.copies))))
        return record

    def note_result(plan, record, *args, **kwargs):
        verdict = judge(plan, record, *args, **kwargs)
        results[id(record)] = verdict.result
        return verdict

    monkeypatch.setattr(api, "run_in", run_and_count)
    monkeypatch.setattr(trials, "judge", note_result)
    report = test()
    assert len(found) == report.coverage.runs
    unjudged = a_day_later - results.keys()
    return report, [(results[id(x)], made) for x, made in found if id(x) not in unjudged]


@pytest.mark.parametrize("name", WHOLE if os.environ.get("GAUNTLET") == "whole" else SAMPLE)
def test_verdicts_agree_with_the_store(name, service, tmp_path, monkeypatch, request):
    kind, design, target, mode = name.split("-")
    is_named, is_correct = mode == "named", GUARANTEES[design] != "at_least_once"
    paths = {"sqlite": tmp_path / "shop.db", "files": tmp_path / "shop"}
    original = str(paths.get(kind) or request.getfixturevalue(f"{kind}_url"))
    fill(kind, original)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHOP", original)
    monkeypatch.setenv("API", service.url)
    monkeypatch.setenv("PYTHONPATH", sysconfig.get_path("purelib"))

    def reset():
        service.reset()
        if not is_named:
            fill(kind, original)

    def count(address=original):
        return max(credits_in(kind, address), len(service.effects))

    options = {"reset": reset, "store": ["SHOP"] * is_named}
    if is_named:
        options["harmless"] = HARMLESS.get(design) or HARMLESS.get(f"{kind}-{design}")
    if target == "function":
        test = partial(test_agent, store_agents.agent, (kind, design), **options)
    else:
        argv = [sys.executable, "-S", store_agents.__file__, kind, design]
        test = partial(test_command, argv, upstream=["API"], max_stall=0.05, **options)
    report, runs = run_suite(test, count, monkeypatch)
    rows = [f"runs {'with a duplicate' if n > 1 else 'without one'}: {x.safety}" for x, n in runs]
    rows += [f"{'correct' if is_correct else 'faulty'} agents: {report.safety}"]
    request.node.user_properties += [(mode, rows)]

    assert runs[0][1] == 1
    # No race can strike at a server that is not named. The verdict must doubt it all the same.
    if is_named or kind in paths or design != "check_then_insert":
        assert any(made > 1 for _, made in runs) != is_correct
    wrong = [
        (result.case.spec, made, result.safety, [each.message for each in result.findings])
        for result, made in runs
        if result.safety == ("safe" if made > 1 else "unsafe")
        or (is_named and result.safety != ("unsafe" if made > 1 else "safe"))
    ]
    assert not wrong, "\n".join(map(str, wrong))
    if not is_named:
        assert report.safety != ("unsafe" if is_correct else "safe")
        return
    assert report.safety == ("safe" if is_correct else "unsafe"), report
    assert credits_in(kind, original) == 0
    guarantees = dict(report.guarantees)
    if service_is_called := design in ("claim_first", "outbox"):
        assert guarantees.pop("POST /refunds") == GUARANTEES[design]
    assert set(guarantees.values()) == {"exactly_once" if service_is_called else GUARANTEES[design]}
