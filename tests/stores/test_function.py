"""A function's files, SQLite databases, connections and programs, judged by a look of our own."""

import asyncio
import logging
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import aiosqlite
import httpx
import pytest
import sqlalchemy

from agentidem_analyzer import test_agent, test_agent_async
from agentidem_analyzer.errors import InputError
from agentidem_analyzer.running.loops import OwnLoop
from agentidem_analyzer.suite.options import Options
from agentidem_analyzer.suite.run import run_once
from agentidem_analyzer.suite.setup import Setup
from agentidem_analyzer.targets.function.deliveries import Function
from agentidem_analyzer.targets.function.touches import descriptors
from agentidem_analyzer.targets.runs import RunPlan, Steps
from agentidem_otel import write
from loopback import Answer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernel's part needs Linux")
INSERT = "insert into credits values ('ch_1')"
CHECK = "select 1 from credits"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def db():
    with closing(sqlite3.connect("shop.db", check_same_thread=False)) as made:
        made.execute("create table credits(charge)")
        yield made


def rows(db):
    return db.execute("select count(*) from credits").fetchall()[0][0]


def once(agent, **options):
    """One run with no fault."""
    loop = OwnLoop()
    try:
        record = run_once(
            Function(Steps(names=("agent",)), [agent], loop),
            Setup(Options(**options)),
            loop,
            RunPlan(),
        )
    finally:
        loop.abandon()
    assert [each.error for each in record.deliveries] == [None]
    return SimpleNamespace(
        changed=sorted(Path(x.path).name for x in record.world.seen if x.changes),
        unseen=[each.name for each in record.world.unseen],
    )


def clearing(db):
    return lambda: db.executescript("delete from credits")


def by_commit(db):
    db.execute(INSERT)
    db.commit()


def by_with(db):
    with db:
        db.cursor().executemany(INSERT, [()])


def by_autocommit(db):
    db.isolation_level = None
    db.execute(INSERT)


def by_returning(db):
    db.isolation_level = None
    db.execute(f"{INSERT} returning charge").fetchall()


def by_script(db):
    db.executescript(f"-- a note\nbegin; {INSERT}; commit;")


@pytest.mark.parametrize("insert", [by_commit, by_with, by_autocommit, by_returning, by_script])
def test_a_crash_follows_the_commit_and_a_race_precedes_the_lock(db, insert):
    ends = []

    def agent():
        with closing(sqlite3.connect("shop.db")) as own:
            if not own.execute(CHECK).fetchall():
                insert(own)
                ends.append(rows(own))

    report = test_agent(agent, reset=clearing(db), scenarios=["crash_after_write"])
    [crashed] = report.results
    # It crashes in two runs, as the redelivery comes at once and later.
    assert (crashed.fired, rows(db), len(ends)) == (True, 1, report.coverage.runs - 2)
    test_agent(agent, reset=clearing(db), scenarios=["concurrent_delivery"])
    assert max(ends) == 2


@pytest.mark.parametrize(
    ("on_conflict", "harmless", "safety"),
    [
        ("do update set points = points + excluded.points", [], "inconclusive"),
        ("do nothing", [], "safe"),
        ("do update set points = excluded.points", ["prizes.points"], "safe"),
    ],
)
def test_a_random_number_that_is_added_twice_to_a_new_row(db, on_conflict, harmless, safety):
    db.execute("create table prizes(owner primary key, points)")
    amounts = (each**2 for each in range(10, 100))

    def agent():
        with closing(sqlite3.connect(os.environ["SHOP"])) as own, own:
            insert = f"insert into prizes values ('ann', ?) on conflict(owner) {on_conflict}"
            own.execute(insert, [next(amounts)])

    options = {"store": {"SHOP": "shop.db"}, "harmless": harmless}
    assert test_agent(agent, scenarios=["duplicate_delivery"], **options).safety == safety


@pytest.mark.parametrize(
    ("then", "options", "expected"),
    [
        ("returns", {}, ["note"]),
        ("adds outside", {}, ["note", "notes.txt"]),
        ("returns", {"idempotent": True}, ["notes.txt"]),
        ("times out", {}, ["notes.txt"]),
    ],
)
def test_a_write_and_its_only_place_share_a_finding(then, options, expected):
    def add(text):
        with Path(os.environ["OUT"], "notes.txt").open("a") as file:
            file.write(text)

    @write(name="note", **options)
    def note():
        add("refunded\n")
        if then == "times out":
            raise TimeoutError

    def agent():
        with suppress(TimeoutError):
            note()
        if then == "adds outside":
            add("done\n")

    Path("out").mkdir()
    report = test_agent(agent, store={"OUT": "out"})
    [twice] = [each for each in report.results if each.case.spec == "duplicate_delivery"]
    assert sorted({x.operation for x in twice.findings if "duplicate_" in x.code}) == expected
    assert "exactly_once" not in report.guarantees.values()


def left_by(agent, **options):
    """The case's findings about the stock, and what its database really held."""
    held = []

    def run():
        with closing(sqlite3.connect(os.environ["SHOP"], isolation_level=None)) as own:
            try:
                agent(own.execute)
            finally:
                held.append(own.execute("select n from stock").fetchone()[0])

    [result] = test_agent(run, store={"SHOP": "shop.db"}, **options).results
    return [each for each in result.findings if each.operation == "stock"], held[-1]


@pytest.mark.parametrize(
    ("on_error", "left", "expected"),
    [
        ("raises", 10, []),
        ("returns", 10, ["lost_write"]),
        ("takes two", 8, ["possible_duplicate_write"]),
    ],
)
def test_a_new_row_is_no_repeat_if_nothing_changed_it_after_the_fault(db, on_error, left, expected):
    db.execute("create table stock(sku primary key, n)")

    @write(name="ship", idempotent=True)
    def ship():
        pass

    def agent(execute):
        execute("insert or ignore into stock values ('s', 10)")
        try:
            ship()
        except Exception:
            if on_error == "returns":
                return
            if on_error == "takes two":  # in fewer commits than the baseline makes
                execute("update stock set n = n - 2")
            raise
        execute("update stock set n = n - 1")
        execute(INSERT)

    found, held = left_by(agent, cases=["lost_acknowledgement@ship"])
    assert ([each.code for each in found], held) == (expected, left)


def test_the_advice_on_a_number_in_a_new_row_settles_the_doubt(db):
    db.execute("create table stock(sku primary key, n)")
    seed = "insert or ignore into stock values ('s', 100)"

    def agent(execute):
        for each in ("begin", seed, "update stock set n = n - 30", "commit"):
            execute(each)

    [doubt], held = left_by(agent, cases=["duplicate_delivery"])
    assert (doubt.code, held) == ("possible_duplicate_write", 40)
    assert "put the row in SHOP before the test" in doubt.fix
    db.executescript(seed)
    [certain], held = left_by(agent, cases=["duplicate_delivery"])
    assert (certain.code, held) == ("duplicate_write", 40)


def test_sqlalchemy_races(db):
    engine, counts = sqlalchemy.create_engine("sqlite:///shop.db"), []

    def agent():
        with engine.begin() as connection:
            if not connection.exec_driver_sql(CHECK).all():
                connection.exec_driver_sql(INSERT)
        counts.append(rows(db))

    report = test_agent(agent, reset=clearing(db), scenarios=["concurrent_delivery"])
    engine.dispose()
    assert max(counts) == 2
    assert report.safety != "safe"


async def test_two_deliveries_race_on_one_older_aiosqlite_connection(db):
    counts = []
    async with aiosqlite.connect("shop.db") as shared:

        async def agent():
            if not await shared.execute_fetchall(CHECK):
                await shared.execute(INSERT)
                await shared.commit()
            counts.append(rows(db))

        options = {"reset": clearing(db), "scenarios": ["crash_after_write"]}
        assert (await test_agent_async(agent, **options)).results[0].fired
        assert max(counts) == 1
        await test_agent_async(agent, **options | {"scenarios": ["concurrent_delivery"]})
        assert max(counts) == 2


def test_a_connection_is_as_it_was(db):
    class Own(sqlite3.Connection):
        pass

    traced = []

    def agent():
        with closing(sqlite3.connect("shop.db")) as plain:
            assert (type(plain), type(plain.execute(CHECK))) == (sqlite3.Connection, sqlite3.Cursor)
        with closing(sqlite3.connect("shop.db", factory=Own)) as own:
            own.set_trace_callback(traced.append)
            by_commit(own)

    before = dict(vars(sqlite3.Connection))
    assert once(agent).changed == ["shop.db"]
    assert [each.strip() for each in traced] == ["BEGIN", INSERT, "COMMIT"]
    assert dict(vars(sqlite3.Connection)) == before


def test_a_crashed_delivery_changes_nothing_more(db, service):
    def agent():
        if not service.claim():
            return
        try:
            Path("first").write_text("made")
            Path("second").write_text("made")
        finally:
            for step in (lambda: by_commit(db), lambda: urlopen(service.url, b"x").close()):
                with suppress(BaseException):
                    step()

    def look():
        made = [each.read_text() for each in (Path("first"), Path("second")) if each.exists()]
        return made, rows(db), len(service.effects)

    looks = []

    def reset():
        looks.append(look())
        service.reset()
        clearing(db)()
        for name in ("first", "second"):
            Path(name).unlink(missing_ok=True)

    report = test_agent(agent, reset=reset, cases=["crash_after_write@write first"])
    assert report.results[0].fired
    assert (["made"], 0, 0) in [*looks, look()]


def test_what_was_open_before_the_run_is_witnessed_and_logs_are_not(db):
    log = logging.Logger("agent")
    handlers = [logging.FileHandler("early.txt"), logging.FileHandler("late.txt", delay=True)]
    log.handlers += handlers

    @write(harmless=True)
    def note():
        Path("notes.txt").write_text("seen")

    with Path("refunds.csv").open("a") as file:

        def agent():
            file.write("ch_1\n")
            by_commit(db)
            log.error("refunded")
            note()
            Path("draft").write_text("x")
            Path("draft").rename("final")

        assert once(agent).changed == ["final", "refunds.csv", "shop.db"]
    for each in handlers:
        each.close()


@pytest.mark.parametrize("clients", [True, False])
def test_a_fake_service_and_hooked_clients_are_left_out(db, service, clients):
    def keep(_got):
        by_commit(db)
        Path("service.txt").write_text("x")
        return Answer()

    service.routes["/keep"] = keep

    def agent():
        reply = urlopen(service.url + "/keep", b"x")
        Path("own.txt").write_text("x")
        reply.close()

    assert vars(once(agent, clients=clients)) == {"changed": ["own.txt"], "unseen": []}
    assert rows(db) == 1

    async def awaiting():
        async with httpx.AsyncClient(trust_env=False) as client:
            await client.post(service.url)

    assert once(awaiting, clients=clients).unseen == []


def test_any_other_connection_is_unseen_unless_an_operation_explains_it():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        name = f"127.0.0.1:{address[1]}"

        def connect():
            socket.create_connection(address).close()

        assert once(connect).unseen == [name]
        assert once(write(connect)).unseen == []
        with socket.create_connection(address) as older:

            def send():
                older.sendall(b"x")

            assert once(send).unseen == [name]
            assert once(write(send)).unseen == []
            assert once(lambda: None).unseen == []


def hang_up(client, served):
    """Both ends finish, so the connection is over though its descriptor is still open."""
    client.shutdown(socket.SHUT_WR)
    served.shutdown(socket.SHUT_WR)
    assert client.recv(1) == b""


def test_a_connection_that_is_over_by_the_end_of_a_write_is_still_that_writes():
    @write(idempotent=True)
    def send(client, served):
        client.sendall(b"refund")
        hang_up(client, served)

    with socket.create_server(("127.0.0.1", 0)) as server:

        def agent():
            client = socket.create_connection(server.getsockname())
            with client, server.accept()[0] as served:
                send(client, served)

        assert test_agent(agent, scenarios=["duplicate_delivery"]).safe


def test_what_was_sent_on_a_connection_that_is_over_is_still_unseen():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as older,
        server.accept()[0] as served,
    ):

        def agent():
            older.sendall(b"refund")
            hang_up(older, served)

        assert once(agent).unseen == [f"127.0.0.1:{server.getsockname()[1]}"]


def test_a_descriptor_that_is_used_again_during_a_look_is_not_taken_for_the_old_socket():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as first,
        socket.create_connection(server.getsockname()) as second,
    ):
        listed = {first.fileno(): descriptors.open_descriptors()[first.fileno()]}
        assert len(descriptors._sockets(listed)) == 1
        os.dup2(second.fileno(), first.fileno())
        assert descriptors._sockets(listed) == []


def test_the_output_of_an_older_program_is_not_the_agents():
    with (
        Path("server").open("wb") as output,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=output) as server,
    ):

        def agent():
            os.write(server.stdin.fileno(), b"served\n")
            while not Path("server").read_bytes():
                pass

        assert [each.code for each in test_agent(agent, dry_run=True).findings] == ["no_writes"]


def test_a_connection_to_another_machine_is_refused_before_its_name_is_resolved(looked_up):
    with pytest.raises(InputError, match=r"--sandbox db\.test"):
        once(lambda: socket.create_connection(("db.test", 3306)))
    assert looked_up == []


def test_a_write_to_the_original_is_refused(db):
    with pytest.raises(InputError, match="not to the copy in SHOP"):
        test_agent(lambda: by_commit(db), store=["SHOP=shop.db"])
    assert rows(db) == 0


@pytest.mark.parametrize("by_a_child", [False, True])
def test_so_is_one_to_an_original_among_caches(by_a_child):
    (original := Path(".mypy_cache")).mkdir()

    def agent():
        subprocess.run(["touch", original / "a"]) if by_a_child else (original / "a").touch()

    with pytest.raises(InputError, match="not to the copy in OUT"):
        test_agent(agent, store=[f"OUT={original}/"])
    assert list(original.iterdir()) == []


APPEND = "echo ch_1 >> refunds.csv"


async def by_asyncio():
    await (await asyncio.create_subprocess_shell(APPEND)).wait()


@pytest.mark.parametrize(
    "agent", [lambda: subprocess.run(APPEND, shell=True), lambda: os.system(APPEND), by_asyncio]
)
def test_a_child_is_witnessed(agent):
    assert vars(once(agent)) == {"changed": ["refunds.csv"], "unseen": []}


def test_a_child_is_as_it_was():
    def agent():
        with subprocess.Popen(["sh", "-c", "echo $$; exit 3"], stdout=subprocess.PIPE) as child:
            assert (int(child.stdout.read()), child.wait(), child.args[0]) == (child.pid, 3, "sh")
        assert os.system("exit 3") == 3 << 8
        with pytest.raises(FileNotFoundError, match="no-such-program"):
            subprocess.run(["no-such-program"])

    assert once(agent).unseen == []


def test_a_process_that_cannot_be_traced_is_unseen():
    def agent():
        (process := multiprocessing.get_context("fork").Process(target=int)).start()
        process.join()

    assert once(agent).unseen == ["multiprocessing"]


@pytest.mark.parametrize("timeout", [None, 30])
def test_a_child_finishes_unheard_only_where_it_has_a_timeout(timeout):
    lines, file = [], Path("refunds.csv")

    def agent():
        try:
            subprocess.run(APPEND, shell=True, timeout=timeout, capture_output=True)
        except subprocess.TimeoutExpired:
            lines.append(file.read_text().count("\n"))

    scenarios = ["before_operation_failure", "lost_acknowledgement", "crash_after_write"]
    report = test_agent(agent, reset=lambda: file.write_text(""), scenarios=scenarios)
    assert all(each.fired for each in report.results)
    assert "crash_after_write@run%20echo" in [each.case.spec for each in report.results]
    assert set(lines) == ({0, 1} if timeout else set())


AGENT = """
import os, sqlite3
db = sqlite3.connect(os.environ["SHOP"])
def agent():
    with db:
        db.execute("insert into credits values ('ch_1')")
"""


def test_a_fresh_process_is_imported_with_its_copy(db):
    Path("shop_agent.py").write_text(AGENT)
    words = ["test", "shop_agent:agent", "--store", "SHOP", "--scenario", "crash_after_write"]
    done = subprocess.run(
        [sys.executable, "-m", "agentidem_analyzer", *words],
        env={**os.environ, "SHOP": "shop.db"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, rows(db)) == (1, 0), done.stdout + done.stderr
    assert "credits" in done.stdout


def test_variables_that_spell_one_place_differently_share_a_copy():
    Path("data").mkdir()
    with closing(sqlite3.connect("data/shop.db")) as made:
        made.execute("create table credits(charge)")

    def agent():
        path = Path(os.environ["DATA"], "shop.db")
        assert (os.environ["URL"], os.environ["DB"]) == (f"sqlite+aiosqlite:///{path}", str(path))
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(INSERT)

    stores = ["URL=sqlite+aiosqlite:///data/shop.db", "DB=./data/shop.db", "DATA=data"]
    report = test_agent(agent, store=stores, scenarios=["crash_after_write"])
    assert [each.code for each in report.findings] == ["duplicate_write"]


ADDS_LINES = "import sys\nfor line in sys.stdin: open('shared', 'a').write(line); print(flush=True)"


@pytest.mark.parametrize("writer", ["another", "the older file", "a new file"])
def test_what_another_process_adds_to_an_open_file_is_not_the_agents(writer):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        Path("shared").open("a") as older,
        subprocess.Popen([sys.executable, "-c", ADDS_LINES], **pipes) as another,
    ):

        def agent():
            another.stdin.write(b"passed\n")
            another.stdout.readline()
            if writer == "the older file":
                older.write("refund\n")
            elif writer == "a new file":
                with Path("shared").open("a") as new:
                    new.write("refund\n")

        assert once(agent).changed == ([] if writer == "another" else ["shared"])


IN_A_WORKER = """
import os
from agentidem_analyzer import test_agent
from agentidem_otel import write

# As pytest does when it captures output. The runner above goes on printing to the same file.
kept = os.dup(1)
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
refund = write(name="refund", idempotent=True)(lambda: os.write(kept, b"."))
assert test_agent(refund, scenarios=["duplicate_delivery"]).safe
"""


def test_the_file_that_a_test_runner_prints_to_is_not_the_agents():
    runner = (
        "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], check=True)"
    )
    with Path("output").open("w") as output:
        subprocess.run([sys.executable, "-c", runner, IN_A_WORKER], stdout=output, check=True)


def test_a_row_in_a_named_folder_gets_a_databases_fix():
    def agent():
        with closing(sqlite3.connect(Path(os.environ["DATA"], "shop.db"))) as db, db:
            db.execute("create table if not exists credits(charge)")
            db.execute(INSERT)

    Path("data").mkdir()
    report = test_agent(agent, store={"DATA": "data"}, cases=["duplicate_delivery"])
    (found,) = report.results[0].findings
    assert found.fix.startswith("Put a unique constraint")
