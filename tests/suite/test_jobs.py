"""Runs side by side: they report what runs in a row do, and never meet in a shared world."""

import json
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from agentidem_analyzer import InputError, test_agent, test_command
from agentidem_analyzer.suite.lanes import Lanes
from agentidem_analyzer.targets.function.touches import children
from agentidem_analyzer.world.discovery import Discovery
from agentidem_otel.contract.masking import mask_text
from loopback import Answer, Service
from support import command

PATIENCE = 240
AGENT = """
import json, os, socket, sys

def send(variable, method, path, body=None, headers=""):
    host, port = os.environ[variable].split("/")[2].split(":")
    data = json.dumps(body) if body else ""
    with socket.create_connection((host, int(port)), 3) as line:
        line.sendall((
            f"{method} {path} HTTP/1.1\\r\\nHost: {host}:{port}\\r\\n"
            f"Connection: close\\r\\n{headers}"
            f"Content-Type: application/json\\r\\nContent-Length: {len(data)}\\r\\n\\r\\n{data}"
        ).encode())
        line.settimeout(None)
        if not b"".join(iter(lambda: line.recv(65536), b"")).startswith(b"HTTP/1.1 2"):
            raise OSError

def retried(*request, on_error=lambda: None):
    for _ in range(2):
        try:
            return send(*request)
        except OSError:
            on_error()
    raise OSError

def work():
    import sqlite3
    key = "Idempotency-Key: order-7\\r\\n"
    retried("STRIPE", "POST", "/v1/customers", {"name": "Ann"}, key)
    retried("SHOP", "POST", "/refunds", {"order": 7})
    with sqlite3.connect(os.environ["DB"]) as db:
        db.execute("INSERT INTO done VALUES (7)")
        db.execute("REPLACE INTO place VALUES (1, ?, ?)", [os.environ["DB"], os.environ["SHOP"]])
"""
SERVER = """
with socket.create_server(("127.0.0.1", int(os.environ["PORT"]))) as server:
    while True:
        with server.accept()[0] as line:
            if line.recv(65536):
                try:
                    work()
                    line.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: 0\\r\\n\\r\\n")
                except OSError:
                    line.sendall(b"HTTP/1.1 500 No\\r\\nContent-Length: 0\\r\\n\\r\\n")
"""
REFUND = 'retried("SHOP", "POST", "/refunds", {"order": 7})'
TWO_WRITES = REFUND + '; retried("SHOP", "POST", "/notes", {"order": 7})'
FEW = ["lost_acknowledgement", "duplicate_delivery"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("agent.py").write_text(AGENT)
    with closing(sqlite3.connect("shop.db")) as db:
        db.execute("CREATE TABLE done (number)")
        db.execute("CREATE TABLE place (id INTEGER PRIMARY KEY, store, service)")


@pytest.fixture
def sandbox():
    with closing(Service()) as service:
        yield service


@pytest.fixture
def elsewhere(monkeypatch):
    """The suite's own lane makes no case until another has. Gives the records of the others."""
    make, made, has_one = Lanes._make, [], threading.Event()

    def make_in_turn(self, run, lane):
        if run.is_at_home and run.plan.faults:
            assert has_one.wait(PATIENCE)
        make(self, run, lane)
        if not run.is_at_home:
            made.append(run.record)
            if run.plan.faults or self._why_alone or self._is_over:
                has_one.set()

    monkeypatch.setattr(Lanes, "_make", make_in_turn)
    return made


def agent(source):
    return [sys.executable, "-S", "-c", f"from agent import *\n{source}"]


def gist(report):
    findings = [
        (x["case"]["spec"], x["safety"], [(f["code"], f["fingerprint"]) for f in x["findings"]])
        for x in report["results"]
    ]
    return findings, report["guarantees"], report["coverage"], report["not_covered"]


def suite(argv, **options):
    options = {"stand_in": "SHOP", "scenarios": FEW, "timeout": PATIENCE, **options}
    return test_command(argv, **options).model_dump(mode="json")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["command", "server"])
def test_the_report_does_not_depend_on_the_jobs(kind, elsewhere):
    argv, options = agent("work()"), {"store": "DB=shop.db", "stand_in": ["SHOP", "STRIPE=stripe"]}
    if kind == "server":
        argv, options = (), {**options, "serve": agent(SERVER), "deliver": "POST /"}
    alone, beside = (suite(argv, jobs=n, spans_out=f"{n}.jsonl", **options) for n in (1, 3))
    assert gist(beside) == gist(alone)
    assert alone["safety"] == "unsafe"
    assert len(elsewhere) > 1
    # The saved spans too are as if of one world.
    ports = re.findall(r'"server.port","value":{"intValue":"(\d+)', Path("3.jsonl").read_text())
    assert len(set(ports)) == 2


def test_a_functions_runs_overlap_and_report_the_same(sandbox):
    """The first case waits, in a read, until another run is there too."""
    arrivals, is_met, lock = [], threading.Event(), threading.Lock()

    def meet(got):
        with lock:
            arrivals.append(got.path)
            number = len(arrivals)
        if number > 3:
            is_met.set()
        elif number == 3 and is_waiting:
            met.append(is_met.wait(PATIENCE) and len(set(arrivals[2:])) > 1)
        return Answer(body={})

    sandbox.routes["/meet"] = meet
    Path("shop.py").write_text(
        "import os, sqlite3, urllib.request as web\n"
        "def agent():\n"
        f"    web.urlopen('{sandbox.url}/meet?' + os.environ['DB']).read()\n"
        "    try: web.urlopen(os.environ['SHOP'] + '/refunds', b'{}').read()\n"
        "    except OSError: web.urlopen(os.environ['SHOP'] + '/refunds', b'{}').read()\n"
        "    with sqlite3.connect(os.environ['DB']) as db:\n"
        "        db.execute('INSERT INTO done VALUES (1)')\n"
    )
    words = ["test", "shop:agent", "--store=DB=shop.db", "--stand-in=SHOP", "--json"]
    words += [f"--timeout={PATIENCE}", *(f"--scenario={each}" for each in FEW)]
    reports, met = [], []
    for is_waiting in (False, True):
        arrivals.clear()
        is_met.clear()
        done = command(*words, f"--jobs={3 if is_waiting else 1}", cwd=Path.cwd())
        assert done.returncode == 1, done.stderr
        assert "one at a time" not in done.stderr
        reports.append(gist(json.loads(done.stdout)))
    assert met == [True]
    assert reports[0] == reports[1]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ('send("BANK", "POST", "/pay", {"to": 1})', "writes to 127.0.0.1"),
        ('open("seen.txt", "w").write("7")', "uses seen.txt"),
        ('open("/LOCK", "x").close(); os.remove("/LOCK")', "uses agent.lock"),
        ('socket.create_server(("127.0.0.1", PORT), reuse_port=True).close()', "listens on"),
        ('import fcntl; fcntl.flock(os.open(".", os.O_RDONLY), fcntl.LOCK_EX)', "locks "),
    ],
)
def test_no_second_lane_is_started_for_a_shared_world(source, reason, sandbox, monkeypatch):
    monkeypatch.setattr(Lanes, "_start_a_lane", lambda _: pytest.fail("runs could meet"))
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.bind(("127.0.0.1", 0))
        source = source.replace("PORT", str(holder.getsockname()[1]))
        source = source.replace("/LOCK", str(Path("agent.lock").resolve()))
        options = {"upstream": {"BANK": sandbox.url}, "scenarios": "lost_acknowledgement"}
        with pytest.warns(UserWarning, match=f"one at a time, since they share.*{reason}"):
            suite(agent(f"{source}; {TWO_WRITES}"), jobs=3, **options)


def test_what_only_an_error_path_shares_ends_the_runs_side_by_side(elsewhere):
    argv = agent(
        'retried("SHOP", "POST", "/refunds", {"order": 7}, on_error=lambda: open("failed", "w"))'
    )
    alone = suite(argv, jobs=1)
    Path("failed").unlink()
    with pytest.warns(UserWarning, match="uses failed"):
        beside = suite(argv, jobs=2)
    assert [x[:2] for x in gist(beside)[0]] == [x[:2] for x in gist(alone)[0]]


def test_an_agent_that_sends_its_stores_path_is_judged_in_one_world(elsewhere):
    argv = agent('retried("SHOP", "POST", "/refunds", {"in": os.environ["DB"].encode().hex()})')
    with pytest.warns(UserWarning, match="does not do the same in another world"):
        report = suite(argv, jobs=2, store="DB=shop.db")
    codes = {f["code"] for x in report["results"] for f in x["findings"] if f["severity"] != "INFO"}
    assert codes == {"duplicate_write"}


@pytest.mark.filterwarnings("error")
def test_a_log_and_a_scratch_file_are_not_shared_and_a_stall_is_learned_once(elsewhere):
    """Its client has no timeout, so later runs depend on what the first to stall has learned."""
    argv = agent(
        'open("agent.log", "a").write("INFO: working\\n")\n'
        'open(name := f"scratch{os.getpid()}", "x").close(); os.remove(name)\n'
        'send("SHOP", "POST", "/refunds", {"order": 7})'
    )
    options = {"max_stall": 0.2, "scenarios": ["lost_acknowledgement", "late_commit", "outage"]}
    alone, beside = (suite(argv, jobs=n, **options) for n in (1, 2))
    assert gist(beside) == gist(alone)
    assert any("did not time out" in each for each in beside["not_covered"])
    assert len(elsewhere) > 1


@pytest.mark.filterwarnings("error")
def test_a_pools_semaphore_and_the_folder_that_it_leaves_are_not_shared(elsewhere, tmp_path):
    argv = agent(
        "import multiprocessing; multiprocessing.get_context('fork').Lock()\n"
        f"import tempfile; tempfile.mkdtemp(prefix='pymp-', dir='{tmp_path}')\n{REFUND}"
    )
    assert suite(argv, jobs=2, scenarios=[*FEW, "late_commit", "cut_reply"])["safety"] == "unsafe"
    assert elsewhere


@pytest.mark.parametrize("replay_model", [False, True])
def test_every_model_call_is_counted(replay_model, sandbox, elsewhere):
    sandbox.routes["/v1/chat/completions"] = lambda _: Answer(body={"choices": []})
    ask = 'send("MODEL", "POST", "/v1/chat/completions", {"model": "m", "messages": []})'
    options = {"upstream": {"MODEL": sandbox.url}, "replay_model": replay_model}
    report = suite(agent(f"{ask}; {REFUND}"), jobs=2, **options)
    assert elsewhere
    assert report["coverage"]["model_calls"] == len(sandbox.got)
    # Once, and once more for the second of two deliveries.
    assert (len(sandbox.got) == 2) == replay_model


def test_a_secret_that_only_another_lane_has_carried_is_masked_here(sandbox, elsewhere):
    token = '"tok9Qx" + str(os.getpid()) + "Zr4Lm8Vw"'
    read = f'send("BANK", "GET", "/me", None, "Authorization: Bearer " + {token} + "\\r\\n")'
    suite(agent(f"{read}; {REFUND}"), jobs=2, upstream={"BANK": sandbox.url})
    assert elsewhere
    secrets = {got.headers["authorization"].split()[1] for got in sandbox.got}
    # The other lane may be stopped in a run ahead, of which nothing comes back.
    assert len([each for each in secrets if each in mask_text(f"it quoted {each}")]) <= 1


def test_a_refusal_in_any_lane_stops_the_suite(elsewhere):
    live = '"Authorization: Bearer sk_" + "live_" + "a1B2" * 6 + "\\r\\n"'
    fallback = f'lambda: send("SHOP", "POST", "/other", {{"a": 1}}, {live})'
    argv = agent(f'retried("SHOP", "POST", "/refunds", {{"order": 7}}, on_error={fallback})')
    with pytest.raises(InputError, match="has a live credential"):
        suite(argv, jobs=2)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_or_copy_outlives_the_suite(stop, sandbox, tmp_path):
    both, release = threading.Event(), threading.Event()

    def hold(_got):
        if len(sandbox.got) > 2:
            both.set()
        if len(sandbox.got) > 1:
            release.wait(PATIENCE)
        return Answer(body={})

    sandbox.routes["/wait"] = hold
    (temporary := tmp_path / "tmp").mkdir()
    words = ["test", "--jobs=2", "--store=DB=shop.db", "--stand-in=SHOP", f"--timeout={PATIENCE}"]
    words += [f"--upstream=BANK={sandbox.url}", "--scenario=duplicate_delivery"]
    words += [
        "--scenario=concurrent_delivery",
        "--",
        *agent(f'send("BANK", "GET", "/wait"); {REFUND}'),
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "agentidem_analyzer", *words],
        env={**os.environ, "TMPDIR": str(temporary)},
        stdout=subprocess.DEVNULL,
    ) as process:
        try:
            assert both.wait(PATIENCE)
            left = psutil.Process(process.pid).children(recursive=True)
            assert len(list(temporary.glob("*/copy"))) == 2
            process.send_signal(stop)
            process.wait(PATIENCE)
            deadline = time.monotonic() + PATIENCE
            while any(map(is_alive, left)) or any(temporary.iterdir()):
                assert time.monotonic() < deadline
                time.sleep(0.05)
        finally:
            process.kill()
            release.set()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_bad_number_of_jobs_is_refused():
    with pytest.raises(InputError, match="--jobs is a whole number"):
        test_command(["true"], jobs=-1)


def test_the_tracers_socket_is_not_the_agents(monkeypatch):
    heard = []
    monkeypatch.setattr(Discovery, "note_listening", lambda _self, address: heard.append(address))
    children._tracer.cache_clear()
    test_agent(lambda: subprocess.run(["true"]), scenarios=["duplicate_delivery"])
    assert (children._tracer.cache_info().currsize, heard) == (1, [])
