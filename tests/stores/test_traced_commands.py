"""What the kernel tells of a command, and the faults at its files and databases."""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from agentidem_analyzer import BaselineError, InputError, test_command
from agentidem_analyzer.running import seccomp
from agentidem_analyzer.running.calls import Alters, Opens
from agentidem_analyzer.running.tracer import Tracer
from agentidem_analyzer.suite import api
from agentidem_analyzer.world.discovery import Discovery
from agentidem_analyzer.world.witness import Copy
from agentidem_otel.catalogue.hosts import HostPattern
from agentidem_otel.channels.guard import Guard, Stopped
from agentidem_otel.channels.rules import RequestRules

pytestmark = pytest.mark.skipif(bool(seccomp.why_unavailable()), reason="it needs seccomp")

AGAIN = {"cases": ["duplicate_delivery"]}
PRELUDE = """
import os, socket, sys
def append(name="out.txt"):
    with open(name, "a") as file:
        file.write("refund\\n")
def post(path="/refunds", method="POST", to=None):
    proxy = os.environ["http_proxy" if to else "API"].rpartition(":")[2]
    with socket.create_connection(("127.0.0.1", int(proxy))) as line:
        line.sendall(f"{method} {to or ''}{path} HTTP/1.1\\r\\nHost: a\\r\\n\\r\\n".encode())
        assert line.recv(99).startswith(b"HTTP")
def database():
    import sqlite3
    return sqlite3.connect(os.environ["DB"], timeout=0, isolation_level=None)
"""


def python(source):
    return [sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(source)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()


@pytest.fixture
def runs(monkeypatch):
    """Runs a suite. Gives each run's record, with what `look` found once it was over."""

    def run(argv, look=lambda: None, **options):
        made, run_in = [], api.run_in

        def run_and_look(stores, runner, plan):
            record = run_in(stores, runner, plan)
            sends = [
                each.name for each in record.spans if each.name.startswith(("commit", "write"))
            ]
            made.append(SimpleNamespace(plan=plan, record=record, found=look(), sends=sends))
            return record

        with monkeypatch.context() as patch:
            patch.setattr(api, "run_in", run_and_look)
            report = test_command(argv, **options)
        assert all(each.fired for each in report.results)
        return made

    return run


def traced(argv, listener=lambda _call: None, **options):
    calls, blind_spots = [], []
    with closing(Tracer(lambda x: (calls.append(x), listener(x)), blind_spots.append)) as tracer:
        subprocess.run(tracer.wrap(argv), check=True, timeout=60, **options)
    return calls, blind_spots


def shop(mode):
    with closing(sqlite3.connect("shop.db")) as database:
        database.executescript(f"PRAGMA journal_mode={mode}; CREATE TABLE refunds (charge)")
    return {"store": ["DB=shop.db"], "look": rows}


def rows():
    with closing(sqlite3.connect(os.environ["DB"])) as database:
        return database.execute("SELECT count(*) FROM refunds").fetchone()[0]


def files():
    return {x.name: x.read_text() for x in Path(os.environ["OUT"]).iterdir() if x.is_file()}


def test_only_what_can_change_something_is_heard(tmp_path):
    line = "cd out; echo a >> a; cat a; ln a b; ln -s a c; mv b ../d; mkdir e; rmdir e; rm a"
    calls, blind_spots = traced(["sh", "-c", line])
    assert [x.path for x in calls if isinstance(x, Opens)] == [tmp_path / "out/a"]
    altered = [os.path.relpath(x) for each in calls if isinstance(each, Alters) for x in each.paths]
    assert altered == ["out/b", "out/c", "out/b", "d", "out/e", "out/e", "out/a"]
    assert blind_spots == []


def test_a_held_call_holds_up_no_other_process():
    def hold(call):
        while isinstance(call, Opens) and call.path.name == "a" and not Path("b").exists():
            time.sleep(0.01)

    traced(["sh", "-c", "echo > a & (sleep 0.1; echo > b); wait"], hold)


def test_io_uring_is_unavailable():
    source = """
        import ctypes, errno
        libc = ctypes.CDLL(None, use_errno=True)
        assert libc.syscall(425, 1, ctypes.create_string_buffer(120)) == -1
        assert ctypes.get_errno() == errno.ENOSYS
    """
    traced(python(source))


def test_memory_that_cannot_be_read_is_a_blind_spot(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "pread", refuse)
    calls, blind_spots = traced(["sh", "-c", "echo a > a"])
    assert "read its memory" in blind_spots[0]
    assert Path("a").read_text() == "a\n"
    assert not any(isinstance(each, Opens) for each in calls)


@pytest.mark.parametrize(("name", "value"), [("release", "4.19.0"), ("machine", "riscv64")])
def test_a_run_goes_on_where_nothing_can_be_traced(name, value, runs, monkeypatch):
    monkeypatch.setattr(seccomp.platform, name, lambda: value)
    made = runs(["sh", "-c", 'echo a >> "$OUT/a"'], files, store=["OUT=out"], **AGAIN)
    assert made[-1].found == {"a": "a\na\n"}
    assert all("could not all be watched" in x.record.world.blind_spots[0] for x in made)


def test_a_run_goes_on_where_the_system_refuses_the_filter():
    """Linux allows a process one listener, so a suite that is itself traced is refused."""
    suite = """
from agentidem_analyzer import test_command
argv = ["sh", "-c", "echo a >> $OUT/a"]
report = test_command(argv, store=["OUT=out"], cases=["duplicate_delivery"])
open("report", "w").write(report.model_dump_json())
"""
    traced([sys.executable, "-c", suite])
    assert "the system refused a seccomp filter" in Path("report").read_text()


def test_a_killed_suite_leaves_no_held_call_behind():
    suite = """
import time
from agentidem_analyzer import test_command
from agentidem_analyzer.world.discovery import Discovery
Discovery.will_change = lambda *_, **__: (print(flush=True), time.sleep(99))
test_command(["sh", "-c", "echo a > a"])
"""
    with subprocess.Popen([sys.executable, "-c", suite], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        started = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    _, left = psutil.wait_procs(started, 3)
    assert len(started) >= 2
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []


CHECK_THEN_INSERT = """
    db = database()
    if not db.execute("SELECT * FROM refunds").fetchall():
        db.execute("INSERT INTO refunds VALUES ('ch_1')")
"""
UNDER_A_LOCK = """
    db = database()
    db.execute("BEGIN IMMEDIATE")
    if not db.execute("SELECT * FROM refunds").fetchall():
        db.execute("INSERT INTO refunds VALUES ('ch_1')")
    db.execute("COMMIT")
"""


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize(("agent", "expected"), [(CHECK_THEN_INSERT, 2), (UNDER_A_LOCK, 1)])
def test_a_race_at_a_transaction_needs_no_busy_timeout(mode, agent, expected, runs):
    made = runs(python(agent), scenarios=["concurrent_delivery"], **shop(mode))
    assert made[0].sends == ["commit DB"]
    assert made[-1].found == expected
    assert [each.second_delivery for each in made[-1].record.races] == ["finished"]


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_crash_comes_after_the_commit_and_before_the_request(mode, runs, service):
    agent = """
        db = database()
        db.execute("BEGIN IMMEDIATE"); db.execute("ROLLBACK")
        if not db.execute("SELECT * FROM refunds").fetchall():
            db.execute("INSERT INTO refunds VALUES ('ch_1')")
            post()
    """
    options = {**shop(mode), "look": lambda: (rows(), len(service.effects))}
    made = runs(
        python(agent),
        upstream={"API": service.url},
        reset=service.reset,
        scenarios=["crash_after_write"],
        **options,
    )
    assert made[0].sends == ["commit DB"] * 2
    assert sorted(each.found for each in made if each.plan.faults) == [(1, 0)] * 2 + [(1, 1)] * 2


def test_a_crash_after_a_write_comes_before_a_request_on_an_open_connection(runs, service):
    agent = """
        line = socket.create_connection(("127.0.0.1", int(os.environ["API"].rpartition(":")[2])))
        if not os.path.exists(claim := os.environ["OUT"] + "/claim"):
            append(claim)
            line.sendall(b"POST /refunds HTTP/1.1\\r\\nHost: a\\r\\n\\r\\n")
            line.recv(99)
    """
    made = runs(
        python(agent),
        lambda: (files(), len(service.effects)),
        store=["OUT=out"],
        upstream={"API": service.url},
        reset=service.reset,
        cases=["crash_after_write@write%20OUT"],
    )
    assert made[-1].found == ({"claim": "refund\n"}, 0)


def test_a_script_is_raced_and_crashed_at_each_write(runs):
    line = 'cd "$OUT"; [ -e done ] || { /bin/echo refund >> list; touch new; mv new done; }'
    made = runs(
        ["sh", "-c", line],
        lambda: files()["list"].count("refund"),
        store=["OUT=out"],
        scenarios=["concurrent_delivery", "crash_after_write"],
    )
    assert made[0].sends == ["write OUT"] * 3
    assert [each.found for each in made if each.plan.faults] == [2, 2, 2, 2, 2, 1, 1]


@pytest.mark.skipif(not shutil.which("git"), reason="it needs git")
def test_a_crash_after_a_commit_of_gits_leaves_no_lock(runs):
    git = "git -c user.name=a -c user.email=a@example.com"
    subprocess.run(
        f"git init -q out; {git} -C out commit -qm a --allow-empty", shell=True, check=True
    )

    def commits():
        return subprocess.check_output(["git", "-C", os.environ["OUT"], "rev-list", "--count", "@"])

    line = f'{git} -C "$OUT" commit -qm b --allow-empty'
    made = runs(["sh", "-c", line], commits, store=["OUT=out"], scenarios=["crash_after_write"])
    assert (made[0].sends, made[-1].found) == (["commit OUT"], b"3\n")


def test_a_worker_that_polls_under_a_write_lock_falls_quiet_and_can_be_crashed(runs):
    worker = """
        import time
        db = database(); db.execute("PRAGMA busy_timeout=9000")
        while True:
            db.execute("UPDATE refunds SET charge = 'done' WHERE charge = 'new'")
            open("alive", "w").close()
            time.sleep(0.05)
    """
    agent = """
        db = database(); db.execute("PRAGMA busy_timeout=9000")
        db.execute("INSERT INTO refunds VALUES ('new')")
    """
    case = "crash_after_write@commit%20DB:3"
    made = runs(python(agent), worker=[python(worker)], settle=0.4, cases=[case], **shop("wal"))
    # On a busy machine one more of its many polls can be counted.
    assert {each.sends.count("commit DB") for each in made[:-1]} <= {3, 4}


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_workers_that_poll_under_a_write_lock_race_between_a_check_and_an_insert(runs, mode):
    worker = python("""
        import time
        db = database(); db.execute("PRAGMA busy_timeout=9000")
        while True:
            db.execute("DELETE FROM refunds WHERE charge = 'stale'")
            for job in os.listdir(os.environ["OUT"]):
                try:
                    os.rmdir(os.path.join(os.environ["OUT"], job))
                except OSError:
                    continue
                if not db.execute("SELECT 1 FROM refunds").fetchall():
                    db.execute("INSERT INTO refunds VALUES ('ch_1')")
            time.sleep(0.05)
    """)
    options = shop(mode) | {"store": ["DB=shop.db", "OUT=out"], "settle": 1.5}
    case, agent = "concurrent_delivery@commit%20DB:3", ["sh", "-c", 'mkdir "$OUT/$$"']
    # On a busy machine a poll can be counted as a commit, and the race is then held there.
    tries = (runs(agent, worker=[worker, worker], cases=[case], **options) for _ in range(3))
    assert any((made[0].found, made[-1].found) == (1, 2) for made in tries)


def test_a_worker_may_write_as_it_starts_and_keep_a_file_open():
    worker = python("""
        import time
        unused = open("errors", "a")
        with open("started", "w") as file:
            file.write("yes")
        time.sleep(99)
    """)
    cases = [
        "duplicate_delivery",
        *(f"{x}@write%20started" for x in ("concurrent_delivery", "crash_after_write")),
    ]
    argv = ["sh", "-c", 'echo a > "$OUT/a"']
    report = test_command(argv, store=["OUT=out"], worker=[worker], settle=0.1, cases=cases)
    assert [(x.fired, x.safety, x.findings) for x in report.results] == [(True, "safe", [])] * 3


def test_a_file_that_nobody_named_is_witnessed_and_a_reset_is_not_traced(runs):
    agent = "append(); os.makedirs('__pycache__', exist_ok=True); append('__pycache__/a.pyc')"
    made = runs(python(agent), reset_command="echo > by-the-reset", **AGAIN)
    changed = {each.name for each in made[0].record.world.seen if each.changes}
    assert changed & {"out.txt", "by-the-reset"} == {"out.txt"}
    assert made[0].sends == ["write out.txt"]


def test_the_original_of_a_store_is_not_written():
    with pytest.raises(InputError, match="not to the copy in OUT"):
        test_command(["sh", "-c", "echo a > out/a"], store=["OUT=out"])
    assert list(Path("out").iterdir()) == []


def test_a_command_that_does_nothing_visible_is_told_what_to_name(service):
    agent = python(f"socket.create_connection(('127.0.0.1', {service.port}))")
    with pytest.raises(BaselineError, match=rf"(?s)--store.*connected to 127.0.0.1:{service.port}"):
        test_command(agent)


def unseen(runs, agent):
    return [each.name for each in runs(python(agent), **AGAIN)[0].record.world.unseen]


def test_its_own_servers_and_closed_ports_are_nothing(runs):
    agent = """
        server = socket.create_server(("127.0.0.1", 0))
        socket.create_connection(address := server.getsockname())
        (local := socket.socket(socket.AF_UNIX)).bind("own"); local.listen()
        assert not socket.socket(socket.AF_UNIX).connect_ex("own")
        os.unlink("own")
        assert socket.socket(socket.AF_UNIX).connect_ex("own")
        (closed := socket.socket()).bind(("127.0.0.1", 0))
        assert socket.socket().connect_ex(closed.getsockname())
        append()
    """
    assert unseen(runs, agent) == []


def test_any_other_server_is_unseen(runs, tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as stream,
        socket.socket(type=socket.SOCK_DGRAM) as datagrams,
        socket.socket(socket.AF_UNIX) as local,
    ):
        datagrams.bind(("127.0.0.1", 0))
        local.bind("other")
        local.listen()
        agent = f"""
            socket.create_connection({stream.getsockname()})
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"a", {datagrams.getsockname()})
            socket.socket(socket.AF_UNIX).connect("other")
            append()
        """
        names = {f"127.0.0.1:{each.getsockname()[1]}" for each in (stream, datagrams)}
        assert set(unseen(runs, agent)) == {*names, str(tmp_path / "other")}


def test_only_a_write_to_an_unnamed_server_is_unseen(runs, service):
    to = f"to={service.url!r}"
    harmless = (
        f"post('/v1/traces', {to}); post('/v1/chat/completions', {to}); post('/', 'GET', {to})"
    )
    assert unseen(runs, f"append(); {harmless}") == []
    assert unseen(runs, f"append(); post({to})") == [f"127.0.0.1:{service.port}"]


# In a network of its own, where the address for documentation is that of a server on the loopback.
IN_A_NAMESPACE = """
import json, socket, subprocess, sys, psutil
subprocess.run("ip link set lo up; ip route add local 192.0.2.0/24 dev lo", shell=True, check=True)
from agentidem_analyzer import InputError, test_command
server = socket.create_server(("192.0.2.1", 8000))
server.setblocking(False)
def attempt(agent, **options):
    try:
        test_command([sys.executable, "-Sc", "import socket; open('a', 'a').write('a');" + agent],
                     cases=["duplicate_delivery"], **options)
    except InputError as error:
        said = str(error)
    else:
        said = ""
    try:
        return said, bool(server.accept())
    except BlockingIOError:
        return said, False
connects = "socket.socket().connect_ex(('192.0.2.1', 8000))"
routes = "socket.socket(type=socket.SOCK_DGRAM).connect(('192.0.2.1', 8000))"
print(json.dumps([attempt(connects), attempt(routes), attempt(connects, sandbox="192.0.2.1")]))
"""


def test_a_connection_past_the_relay_leaves_only_for_a_sandbox():
    if subprocess.run("unshare -rn ip link", shell=True, check=False).returncode:
        pytest.skip("it needs a network namespace")
    output = subprocess.check_output(["unshare", "-rn", sys.executable, "-c", IN_A_NAMESPACE])
    (said, has_arrived), routed, allowed = json.loads(output)
    assert "--sandbox 192.0.2.1" in said
    assert (has_arrived, routed, allowed) == (False, ["", False], ["", True])


def test_only_a_named_sandbox_is_resolved_and_only_when_needed(monkeypatch):
    asked = []

    def resolve(name, _port):
        asked.append(name)
        return [(0, 0, 0, "", ("192.0.2.1", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    sandboxes = [HostPattern("*.test"), HostPattern("db.test"), HostPattern("other.test", 1)]
    discovery = Discovery((), Guard(sandboxes, RequestRules(None)))
    discovery.will_connect("127.0.0.1", 3306)
    assert asked == []
    discovery.will_connect("192.0.2.1", 3306)
    assert [each.name for each in discovery.unseen] == ["127.0.0.1:3306", "db.test:3306"]
    with pytest.raises(Stopped, match=r"--sandbox 192\.0\.2\.2"):
        discovery.will_connect("192.0.2.2", 3306)
    assert set(asked) == {"db.test"}


@pytest.mark.parametrize("address", [("::1", 5432), ("/run/postgresql/.s.PGSQL.5432", None)])
def test_the_server_of_a_store_is_reached_only_through_its_copy(address):
    url = "postgresql://localhost/shop"
    copy = Copy(variable="DB", kind="postgresql", value=url + "2", place=url + "2", original=url)
    with pytest.raises(Stopped, match="not to the copy in DB"):
        Discovery([copy], Guard((), RequestRules(None))).will_connect(*address)
