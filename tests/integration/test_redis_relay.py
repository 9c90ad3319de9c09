"""Real clients through the relay, judged by the tests' own look at the server."""

import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import Context
from types import SimpleNamespace

import pytest
import redis
import trustme

from agentidem_analyzer import test_command
from agentidem_analyzer.errors import InputError
from agentidem_analyzer.relay.server import Relay
from agentidem_analyzer.relay.traffic import Stalls, Traffic
from agentidem_analyzer.relay.upstreams import Variable
from agentidem_analyzer.suite import run
from agentidem_analyzer.world.redis import copy_of
from agentidem_otel.channels.guard import Guard
from agentidem_otel.channels.redis import CLAIM
from agentidem_otel.channels.rules import RequestRules
from agentidem_otel.channels.stores import CHANGED, STORES
from integration import redis_server
from integration.servers import free_addresses, wait_until

COPY = 15


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with redis_server.running(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def server(started):
    with started.at() as client:
        client.flushall()
        client.script_flush()
        client.set("stock", 5)
    original = started.dumps()
    yield started
    assert (started.dumps(), started.filled()) == (original, [0])


class Noted:
    """A send that no fault strikes."""

    must_read_ahead, cut, channel, status = False, None, STORES, "SUCCESS"

    def __init__(self, ask, sends):
        self.name, self.exchange, self._sends = ask.verb, SimpleNamespace(kind="store"), sends

    def replied(self, status, _headers):
        self._sends.append(self.name if status == CHANGED else f"{self.name}, unchanged")

    def waits(self):
        return ()

    def instead(self):
        pass

    def end(self, *_, **__):
        pass


@pytest.fixture
def url(server):
    return server.url()


@pytest.fixture
def relay(url, tmp_path, monkeypatch):
    sends, guard = [], Guard((), RequestRules(None))
    monkeypatch.setattr(
        "agentidem_analyzer.relay.traffic.start_send",
        lambda _watch, _channel, ask: Noted(ask, sends),
    )
    traffic = Traffic(lambda _: (Context(), None), Stalls(1), guard)
    with (
        copy_of("URL", url, guard) as store,
        closing(Relay([Variable.of_a_store("URL", store.copy.value)], [], tmp_path)) as it,
        it.serving(traffic),
        closing(traffic.keyspace),
    ):
        yield SimpleNamespace(url=it.environment["URL"], sends=sends, traffic=traffic, store=store)
    assert not traffic.failures


@pytest.fixture(params=[2, 3], ids=["RESP2", "RESP3"])
def client(request, relay):
    with redis.Redis.from_url(relay.url, protocol=request.param, socket_timeout=30) as client:
        yield client


def test_a_key_ages_with_the_programs_clock_once_it_is_used_again(relay, client, server):
    skipped = 1000
    relay.traffic.keyspace.skipped = lambda: skipped
    for name, seconds in (("short", 600), ("unused", 600), ("long", 9000)):
        client.set(name, 1, ex=seconds)
    client.set("dated", 1, exat=int(time.time()) + skipped + 9000)
    assert client.set("long", 2, nx=True, exat=int(time.time()) + 5000) is None
    skipped += 3000
    assert client.set("short", 2, nx=True)
    assert 5500 < client.ttl("long") <= 6000
    assert 5500 < client.ttl("dated") <= 6000
    with server.at(COPY) as copy:
        assert copy.exists("unused")


def test_a_blocking_pop_ends_by_the_programs_clock(relay, client):
    traffic, blocked = relay.traffic, relay.traffic.keyspace.blocked
    for _ in range(2):  # the second is answered by the relay itself
        traffic.since = lambda _moment: 0
        with ThreadPoolExecutor(1) as pool:
            popped = pool.submit(client.blpop, "jobs", 3600)
            wait_until(lambda: blocked and not traffic.waiters.is_awaited(), "the pop")
            traffic.since = lambda _moment: 3601
            assert popped.result() is None


def test_a_stream_holds_what_its_group_has_not_acknowledged(relay, client):
    keyspace = relay.traffic.keyspace
    keyspace.skipped = lambda: 0
    client.xgroup_create("events", "workers", mkstream=True)
    first, _ = (client.xadd("events", {"order": each}) for each in (1, 2))
    assert client.xreadgroup("workers", "a", {"events": ">"}, count=1, block=60_000)
    assert keyspace.look()["URL", b"events"].size == 2
    client.xack("events", "workers", first)
    assert keyspace.look()["URL", b"events"].size == 1


def test_only_what_writes_is_a_place_for_a_fault(relay, client):
    assert client.get("stock") == b"5"
    assert client.pipeline(transaction=False).rpush("jobs", "a").llen("jobs").execute() == [1, 1]
    assert client.set("stock", 1, nx=True) is None
    assert client.set("job:7", 1, get=True) is None
    assert client.hset("h", "a", 1) + client.hset("h", "a", 2) == 1
    assert client.hgetall("h") == {b"a": b"2"}
    with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
        client.incr("jobs")
    client.xgroup_create("events", "workers", mkstream=True)
    assert client.pipeline().get("stock").execute() == [b"5"]
    assert client.pipeline().get("stock").decr("stock").execute() == [b"5", 4]
    with client.pipeline() as checked:
        checked.watch("stock")
        client.decr("stock")
        checked.multi()
        with pytest.raises(redis.WatchError):
            checked.decr("stock").execute()
    assert relay.sends == [
        "RPUSH jobs",
        "SET stock, unchanged",
        "SET job:*",
        *["HSET h"] * 2,
        "INCRBY jobs, unchanged",
        "XGROUP events",
        "EXEC DECRBY stock",
        "DECRBY stock",
        "EXEC DECRBY stock, unchanged",
    ]


def test_a_script_is_one_exchange_whether_or_not_the_server_knew_it(relay, client):
    script = client.register_script("return redis.call('INCR', KEYS[1])")
    assert (script(["n"]), script(["n"]), client.eval(script.script, 1, "n")) == (1, 2, 3)
    assert relay.sends == [f"EVAL {script.sha[:8]} n"] * 3


def test_polls_and_heartbeats_leave_a_run_quiet(relay, client):
    client.set("alive", time.time())
    quiet_since = relay.traffic.last_work
    assert client.rpop("jobs") is client.brpop("jobs", 0.05) is None
    client.set("alive", time.time())
    assert client.ping()
    assert relay.traffic.last_work == quiet_since
    popped = []
    worker = threading.Thread(target=lambda: popped.append(client.blmove("jobs", "alive:1", 0)))
    worker.start()
    worker.join(0.1)
    assert (popped, relay.traffic.under_way) == ([], 0)
    client.rpush("jobs", "a")
    worker.join()
    assert popped == [b"a"]
    assert sorted(relay.sends) == ["BLMOVE jobs", "RPUSH jobs", "SET alive", "SET alive"]


def test_a_subscriber_gets_its_messages(relay, client):
    with client.pubsub() as listener:
        listener.subscribe("a", "b")
        assert [listener.get_message(timeout=30)["data"] for _ in "ab"] == [1, 2]
        assert client.publish("b", "hello") == 1
        assert listener.get_message(timeout=30)["data"] == b"hello"
        listener.unsubscribe()
        assert [listener.get_message(timeout=30)["data"] for _ in "ab"] == [1, 0]


def test_a_message_is_witnessed_and_stays_in_the_copy(server, relay, client):
    with server.at().pubsub() as outsider, client.pubsub() as listener:
        outsider.subscribe("a")
        listener.psubscribe("a*")
        assert [x.get_message(timeout=30)["channel"] for x in (outsider, listener)] == [b"a", b"a*"]
        assert client.publish("a", "one") == 1
        assert client.pipeline().publish("a", "two").execute() == [1]
        heard = listener.get_message(timeout=30)
        assert (heard["pattern"], heard["channel"], heard["data"]) == (b"a*", b"a", b"one")
        server.at().publish("a", "real")
        assert outsider.get_message(timeout=30)["data"] == b"real"
    assert [x.after["value"] for _, x in relay.traffic.messages] == ["one", "two"]
    assert relay.sends == ["PUBLISH a", "EXEC PUBLISH a"]


def test_a_workers_own_keys_are_no_place_for_a_fault(relay, client):
    client.sadd("_kombu.binding.celery", "a")
    client.publish("/15.celeryev/worker.heartbeat", "a")
    client.pipeline().set("celery-task-meta-1", "a").publish("celery-task-meta-1", "a").execute()
    client.pipeline().sadd("rq:queues", "a").rpush("rq:queue:default", "a").execute()
    client.set(":1:claim", "a")
    assert relay.sends == ["EXEC RPUSH rq:queue:default", "SET :*:claim"]


def test_a_long_pipeline_is_answered(client):
    pipeline = client.pipeline(transaction=False)
    for _ in range(120):
        pipeline.echo(b"x" * 100_000)
    assert len(pipeline.execute()) == 120


def test_the_agent_meets_neither_the_original_nor_the_claim(server, relay, client):
    with redis.Redis.from_url(relay.url.removesuffix(f"/{COPY}")) as numberless:
        assert numberless.decr("stock") == 4
    assert client.pipeline().select(0).decr("stock").execute() == [True, 3]
    assert client.keys() == list(client.scan_iter()) == [client.randomkey()] == [b"stock"]
    assert client.pipeline().dbsize().flushall().dbsize().execute() == [1, True, 0]
    assert client.flushdb()
    assert client.randomkey() is None
    assert list(server.dumps(COPY)) == [CLAIM]
    assert [(each.place, each.after) for each in relay.store.changes()] == [("stock", None)]


def test_typed_commands_and_a_reset_stay_in_the_copy(relay):
    login = f"AUTH {redis_server.PASSWORD}\r\n"
    address = ("127.0.0.1", redis.connection.parse_url(relay.url)["port"])
    with socket.create_connection(address) as typed, typed.makefile() as replies:
        typed.sendall(
            f"DECR stock\r\n{login}DECR stock\r\nRESET\r\n{login}DECR stock\r\nQUIT\r\n".encode()
        )
        said = [line.split()[0] for line in replies]
    assert said == ["-NOAUTH", "+OK", ":4", "+RESET", "+OK", ":3", "+OK"]


@pytest.mark.parametrize(
    "words",
    [
        ("SWAPDB", 0, COPY),
        ("MOVE", "stock", 1),
        ("COPY", "stock", "other", "DB", 0),
        ("EVAL", "redis.call('select', 0) redis.call('del', 'stock')", 0),
        ("CONFIG", "SET", "maxmemory", 1),
        ("DEL", CLAIM),
    ],
    ids=lambda words: words[0],
)
def test_what_would_leave_the_copy_stops_the_suite(relay, words):
    with redis.Redis.from_url(relay.url) as client, pytest.raises(redis.ConnectionError):
        client.execute_command(*words)
    assert f"{words[0]} to URL, which would reach beyond" in relay.traffic.guard.refusal


class TestOverTls:
    @pytest.fixture
    def url(self, tmp_path, monkeypatch):
        authority, trusted, pem = trustme.CA(), tmp_path / "trusted.pem", tmp_path / "server.pem"
        authority.cert_pem.write_to_path(trusted)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
        [address] = free_addresses(1)
        flags = ["--tls-port", address.rpartition(":")[2], "--tls-auth-clients", "no"]
        with redis_server.running(tmp_path, *flags, "--tls-cert-file", pem, "--tls-key-file", pem):
            yield f"rediss://:{redis_server.PASSWORD}@{address}/0?ssl_cert_reqs=required"

    def test_it_is_copied_and_relayed(self, relay, client):
        client.set("a", 1)
        assert relay.store.copy.value.startswith("rediss://")
        assert [each.place for each in relay.store.changes()] == ["a"]


@pytest.fixture
def suite(server, monkeypatch):
    """Gives the lengths of the list `jobs` that each scenario's runs left behind."""

    def run_suite(argv, **options):
        lengths, deliver = {}, run._deliver

        def deliver_and_look(target, setup, plan, *rest):
            record = deliver(target, setup, plan, *rest)
            assert not record.cut_short
            if len(plan.faults) < 2:
                name = plan.faults[0].scenario if plan.faults else "baseline"
                lengths.setdefault(name, set()).add(server.at(COPY).llen("jobs"))
            return record

        monkeypatch.setattr(run, "_deliver", deliver_and_look)
        test_command(argv, store=[f"REDIS_URL={server.url()}"], **options)
        return lengths

    return run_suite


RETRYING = """
import os, redis, redis.backoff, redis.retry
again = redis.retry.Retry(redis.backoff.NoBackoff(), 1)
redis.Redis.from_url(os.environ["REDIS_URL"], retry=again).rpush("jobs", "a")
"""
CHECKING = """
import asyncio, os, redis.asyncio
async def main():
    async with redis.asyncio.from_url(os.environ["REDIS_URL"]) as client:
        if not await client.exists("done"):
            await client.pipeline().rpush("jobs", "a").set("done", 1).execute()
asyncio.run(main())
"""


RENEWING = """
import os, socket
from urllib.parse import urlsplit
url = urlsplit(os.environ["REDIS_URL"])
def send(*words):
    with socket.create_connection((url.hostname, url.port)) as line, line.makefile() as replies:
        for each in (("AUTH", url.password), words):
            parts = "".join(f"${len(x)}\\r\\n{x}\\r\\n" for x in each)
            line.sendall(f"*{len(each)}\\r\\n{parts}".encode())
            if not replies.readline():
                raise OSError
try:
    send("SET", "done", "1")
except OSError:
    for _ in range(4):
        send("SET", "lock", "mine")
"""


def test_a_renewal_that_only_a_fault_brings_is_struck_once(server):
    options = {"store": [f"REDIS_URL={server.url()}"], "scenarios": ["lost_acknowledgement"]}
    report = test_command([sys.executable, "-S", "-c", RENEWING], harmless=["lock"], **options)
    assert [len(each.case.faults) for each in report.results] == [1, 2]
    assert report.coverage.alike == 3


def test_redis_py_resends_after_a_lost_reply(suite):
    scenarios = ["lost_acknowledgement", "before_operation_failure"]
    assert suite([sys.executable, "-c", RETRYING], scenarios=scenarios) == {
        "baseline": {1},
        "lost_acknowledgement": {2},
        "before_operation_failure": {1},
    }


def test_a_check_before_a_transaction_loses_only_a_race(suite):
    scenarios = ["crash_after_write", "concurrent_delivery"]
    assert suite([sys.executable, "-c", CHECKING], scenarios=scenarios) == {
        "baseline": {1},
        "crash_after_write": {1},
        "concurrent_delivery": {2},
    }


def test_a_refusal_ends_the_suite_with_its_reason(suite):
    with pytest.raises(InputError, match="sent MOVE to REDIS_URL"):
        suite([sys.executable, "-c", RETRYING.replace('rpush("jobs", "a")', 'move("stock", 1)')])


def test_sigterm_removes_the_copy(server, tmp_path):
    agent = [sys.executable, "-c", f"{RETRYING}import time; time.sleep(60)"]
    words = [
        sys.executable,
        "-m",
        "agentidem_analyzer",
        "test",
        "--store",
        f"REDIS_URL={server.url()}",
    ]
    with subprocess.Popen([*words, "--", *agent], cwd=tmp_path) as suite:
        wait_until(lambda: suite.poll() is not None or server.at(COPY).llen("jobs"), "the write")
        assert server.filled() == [0, COPY]
        suite.terminate()
    assert server.filled() == [0]


@pytest.mark.parametrize(("design", "jobs"), [("plain", 2), ("once", 1)])
def test_ioredis_resends_after_a_lost_reply(suite, node_agent, design, jobs):
    lengths = suite([*node_agent("redis_agent.mjs"), design], scenarios=["lost_acknowledgement"])
    assert lengths == {"baseline": {1}, "lost_acknowledgement": {jobs}}


TASKS = """
import os, celery, redis
app = celery.Celery(broker=os.environ["REDIS_URL"])

@app.task(name="work")
def work():
    redis.Redis.from_url(os.environ["REDIS_URL"]).rpush("jobs", "a")

if __name__ == "__main__":
    work.delay()
"""


def test_a_celery_worker_falls_quiet_and_does_a_redelivered_job_twice(suite, tmp_path, monkeypatch):
    (tmp_path / "tasks.py").write_text(TASKS)
    monkeypatch.chdir(tmp_path)
    worker = [sys.executable, "-m", "celery", "--app", "tasks", "worker", "--pool", "solo"]
    options = {"worker": [[*worker, "--without-mingle"]], "settle": 2.5}
    lengths = suite([sys.executable, "tasks.py"], scenarios=["duplicate_delivery"], **options)
    assert lengths == {"baseline": {1}, "duplicate_delivery": {2}}
