"""What libraries write for themselves is left out, and what only has their names is not."""

import logging
import logging.handlers
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import diskcache
import pytest

from agentidem_analyzer.running.programs import temporary_folder
from agentidem_analyzer.world.bookkeeping import _entries, is_bookkeeping_path, without_bookkeeping
from agentidem_analyzer.world.witness import Change, Seen
from stores.bookkeeping import folder_store, left_in

UUID = "1f0c5a3e-7b1d-6c2e-8001-5d1c9e7a4b20"


@pytest.fixture
def store(tmp_path):
    with folder_store(tmp_path) as store:
        yield store


def at(store, name):
    (path := Path(store.copy.place, name)).parent.mkdir(exist_ok=True)
    return path


def test_diskcache_is_bookkeeping_but_its_queue_is_not(store):
    with diskcache.Cache(store.copy.place) as cache:
        cache.set("short", {"a": 1})
        cache.set("long", b"x" * 100_000)
        assert left_in(store) == ([], ["DiskCache's entries"])
        cache.push("refund p1")
        cache.push("refund p2", prefix="jobs")
    assert [each.after["value"] for each in left_in(store)[0]] == ["refund p1", "refund p2"]


def test_no_listed_name_makes_a_users_table_bookkeeping(store):
    names = {table.partition(":")[0].lower(): table for x in _entries() for table in x.tables}
    with closing(sqlite3.connect(at(store, "shop.db"))) as database, database:
        for name in (each.partition(":")[0] for each in names.values()):
            database.execute(f'CREATE TABLE "{name}" (id, key, amount)')
            database.execute(f"INSERT INTO \"{name}\" VALUES (1, 'p1', 25)")
    rest, titles = left_in(store)
    assert (len(rest), titles) == (len(names), [])


def test_a_database_is_known_by_its_path_inside_a_named_folder(store):
    for folder in ("io.datasette.llm", "shop"):
        with closing(sqlite3.connect(at(store, f"{folder}/logs.db"))) as database, database:
            database.execute("CREATE TABLE turns (folder)")
            database.execute("INSERT INTO turns VALUES (?)", [folder])
    assert [each.after["folder"] for each in left_in(store)[0]] == ["shop"]


def test_a_users_counter_in_a_table_of_settings(store):
    with closing(sqlite3.connect(at(store, "cache.db"))) as database, database:
        database.execute("CREATE TABLE Settings (key, value)")
        database.execute("INSERT INTO Settings VALUES ('count', 1)")
    assert len(left_in(store)[0]) == 1


@pytest.mark.parametrize(
    "form",
    [
        logging.BASIC_FORMAT,
        "%(asctime)s - %(name)s - %(levelname)s - %(message)s",
        "%(asctime)s %(levelname)-8s %(message)s",
        "%(asctime)s [%(process)d] [%(levelname)s] %(message)s",
        "[%(asctime)s: %(levelname)s/%(processName)s] %(message)s",
        "%(asctime)s:%(levelname)s:%(name)s:%(message)s",
        "%(levelname)s %(asctime)s %(module)s %(message)s",
    ],
)
def test_pythons_logging_with_tracebacks_and_rotation(store, form):
    path, logger = at(store, "agent.log"), logging.Logger("shop.agent")
    with closing(logging.handlers.RotatingFileHandler(path, backupCount=1)) as handler:
        assert left_in(store)[0] == []
        handler.setFormatter(logging.Formatter(form))
        logger.addHandler(handler)
        logger.info("refunding p1")
        handler.doRollover()
        try:
            try:
                {}["p1"]
            except KeyError as error:
                raise TimeoutError from error
        except TimeoutError:
            logger.exception("failed")
    assert left_in(store) == ([], ["Log lines"])
    with path.open("a") as file:
        file.write("p1\n  refund p1 25\n")
    assert [each.text for each in left_in(store)[0]] == ["p1", "  refund p1 25"]


@pytest.mark.parametrize(
    "text",
    [
        '{"level":30,"time":1790000000000,"pid":7,"hostname":"a","msg":"refunded"}',
        '{"level":"info","message":"refunded"}',
        "info: refunded",
        "2026-09-21T14:13:20.000Z error: failed\nTypeError: no\n    at run (/a.js:1:2)",
        "2026-09-21 14:13:20 [info     ] refunded                       payment=p1",
        '{"payment": "p1", "event": "refunded", "level": "warning"}',
        "event='refunded' level='info'",
        "2026-09-21 14:13:20.123 +00:00 | SUCCESS  | __main__:run:4 - refunded",
    ],
)
def test_other_loggers_lines_count_only_in_a_log(store, text):
    for name in "agent.log", "agent.log.2026-09-20", "logs/agent.jsonl":
        at(store, name).write_text(f"{text}\n{text}\n")
    assert left_in(store) == ([], ["Log lines"])
    at(store, "refunds.txt").write_text(f"{text}\n")
    assert len(left_in(store)[0]) == len(text.splitlines())


@pytest.mark.parametrize(
    "line",
    [
        "refund p1 25",
        "p1,INFO,25",
        "INFO,p1,25",
        "2026-09-21T14:13:20 refund p1 25",
        "2026-09-21 14:13:20 refund p1 SUCCESS",
        "2026-09-21 14:13:20 refund p1 ERROR",
        '{"payment": "p1", "level": "info"}',
        '{"event": "refund", "level": 30}',
    ],
)
def test_refunds_in_a_file_named_like_a_log(store, line):
    at(store, "logs/refunds.log").write_text(f"INFO:root:starting\n{line}\n")
    assert [each.text for each in left_in(store)[0]] == [line]


def test_only_an_empty_lock_file_with_a_fixed_name(store):
    for name, text in ("agent.lock", ""), ("count.lock", "2"), ("8f3a.lock", ""), ("done", ""):
        at(store, name).write_text(text)
    assert [each.place for each in left_in(store)[0]] == ["8f3a.lock", "count.lock", "done"]


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        (f"checkpoint:t1:__empty__:{UUID}", "", True),
        ("checkpoint:p1", "25", False),
        ("store:p1", "25", False),
        (f"celery-task-meta-{UUID}", "", True),
        ("_kombu.binding.celery", "", True),
        ("unacked", '[{"properties": {"delivery_tag": "a"}}]', True),
        ("unacked", "p1", False),
        ("celery", '{"properties": {"delivery_tag": "a"}}', False),
        ("rq:worker:a", "", True),
        ("rq:queue:default", "", False),
        ("rq:job:a", "", False),
        ("bull:mail:events", "", True),
        ("bull:mail:wait", "", False),
        ("bull:mail:7", "", False),
        (":1:rates", "", True),
        ("cache:p1", "", False),
    ],
)
def test_redis_keys(key, value, expected):
    change = Change(place=key, noun="value", after={"value": value})
    rest, titles = without_bookkeeping(
        Seen(kind="redis", name="R", is_named=True, changes=[change])
    )
    assert (not rest.changes, bool(titles)) == (expected, expected)


def test_paths(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.setenv("XDG_CACHE_HOME", "/var/a")
    listed = ["/p/__pycache__/a.cpython-311.pyc.1403", "/home/a/.cache/uv/x", "/var/a/x"]
    listed += ["/p/.coverage.host.1.x", "/p/node_modules/.cache/x"]
    listed += ["/p/io.datasette.llm/logs.db-wal", "/p/.nanobot/run/gateway.json"]
    others = ["/p/cache/a", "/p/a.log", "/p/a.lock", "/var/ab", "/p/__pycache__/refunds.csv"]
    others += ["/p/logs.db", "/p/.nanobot/workspace/run/notes.md"]
    assert list(filter(is_bookkeeping_path, listed + others)) == listed
    # The project itself may be in the cache folder.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    assert is_bookkeeping_path(tmp_path.resolve() / "x")
    assert not is_bookkeeping_path(Path.cwd() / "refunds.csv")


def test_our_own_folders_but_not_the_copies_of_stores(store):
    assert not is_bookkeeping_path(store.copy.place)
    assert not is_bookkeeping_path(at(store, "refunds.csv"))
    assert not is_bookkeeping_path(Path(tempfile.gettempdir(), "refunds.csv"))
    with temporary_folder() as folder:
        assert is_bookkeeping_path(folder.resolve() / "spans")
