"""The copy of a Redis database, and what its witness says has changed."""

import pickle
import socket
import subprocess
import sys
import time
from datetime import datetime
from urllib.parse import urlsplit

import pytest
import redis

from agentidem_analyzer.errors import InputError
from agentidem_analyzer.world import redis as witness
from agentidem_analyzer.world.stores import private_copies
from agentidem_otel.channels.guard import Guard
from agentidem_otel.channels.redis import CLAIM, database_in, family_of
from agentidem_otel.channels.rules import RequestRules
from integration import redis_server
from integration.binaries import require
from integration.redis_server import PASSWORD
from integration.servers import free_addresses, wait_until


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with redis_server.running(tmp_path_factory.mktemp("redis"), "--databases", "4") as server:
        yield server


@pytest.fixture
def server(started):
    with started.at() as client:
        client.flushall()
        client.set("count", 1)
        client.set("session", "s", ex=1000)
        client.hset("job:1", mapping={"state": "new", "tries": 0})
        client.rpush("jobs", "a", "b")
        client.sadd("seen", "x")
        client.zadd("due", {"x": 1})
        client.xadd("events", {"n": 1}, id="1-1")
        client.xgroup_create("events", "workers", 0)
    return started


def copy_of(url):
    return witness.copy_of("REDIS_URL", url, Guard((), RequestRules(None)))


def client_of(store):
    return redis.Redis.from_url(store.copy.value)


def change_everything(client):
    client.incr("count")
    client.hincrby("job:1", "tries")
    client.lpop("jobs")
    client.rpush("jobs", "c", "c")
    client.sadd("seen", "x", "y")
    client.zincrby("due", 1.5, "x")
    client.xadd("events", {"n": 2}, id="2-1")
    client.delete("session")


EVERYTHING = [
    ("count", {"value": "1"}, {"value": "2"}),
    ("due", {"member": "x", "score": 1}, {"member": "x", "score": 2.5}),
    ("events", None, {"id": "2-1", "fields": {"n": "2"}}),
    ("job:1", {"state": "new", "tries": "0"}, {"state": "new", "tries": "1"}),
    ("jobs", {"value": "a"}, None),
    ("jobs", None, {"value": "c"}),
    ("jobs", None, {"value": "c"}),
    ("seen", None, {"member": "y"}),
    ("session", {"value": "s"}, None),
]


def told(store):
    return [(each.place, each.before, each.after) for each in store.changes()]


@pytest.mark.parametrize("upset", ["nothing", "a flush elsewhere", "no tracking"])
def test_each_kind_of_change_is_told_and_then_undone(server, upset, request):
    original = server.dumps()
    if upset == "no tracking":
        server.at().execute_command("ACL SETUSER default -client|tracking")
        request.addfinalizer(lambda: server.at().execute_command("ACL SETUSER default +@all"))
    with copy_of(server.url()) as store, client_of(store) as client:
        for _ in range(2):
            assert told(store) == []
            assert client.xreadgroup("workers", "me", {"events": ">"})
            if upset == "a flush elsewhere":
                server.at(1).flushdb()
            change_everything(client)
            assert told(store) == EVERYTHING
            kinds = {
                (x.family, x.noun, x.is_unique, x.is_fixed, x.generated) for x in store.changes()
            }
            assert ("job:*", "value", True, False, ()) in kinds
            assert ("events", "entry", False, True, ("id",)) in kinds
            store.reset()
            assert 990 < client.ttl("session") <= 1000
            assert client.ttl("count") == -1
    assert (server.dumps(), server.filled()) == (original, [0])


def test_in_place_it_only_reads_and_sees_every_database(server):
    with server.at() as client:
        writes = client.info("persistence")["rdb_changes_since_last_save"]
        with witness.in_place(server.url()) as watching:
            assert told(watching) == []
            assert client.info("persistence")["rdb_changes_since_last_save"] == writes
            change_everything(client)
            server.at(1).set("result", "ok")
            assert told(watching) == [*EVERYTHING, ("result", None, {"value": "ok"})]


def test_a_key_that_expires_is_no_change_and_comes_back(server):
    server.at().set("lock", "1", px=700)
    with copy_of(server.url()) as store, client_of(store) as client:
        assert client.exists("lock")
        wait_until(lambda: not client.exists("lock"), "the key's end")
        assert told(store) == []
        store.reset()
        assert client.exists("lock")


def test_a_lifetime_is_a_change_if_it_is_extended_and_not_only_renewed(server):
    with copy_of(server.url()) as store, client_of(store) as client:
        client.expire("session", 1000)
        assert store.changes() == []
        client.expire("session", 5000)
        [change] = store.changes()
    left = datetime.fromisoformat(change.after["expires"]).timestamp() - time.time()
    assert (change.place, round(left, -3)) == ("session", 5000)


def test_binary_pickled_and_long_values_are_digests(server):
    values = [b"\xff", pickle.dumps({"a": 1}), pickle.dumps({"a": 1}, 0), b"x" * 5000]
    with copy_of(server.url()) as store, client_of(store) as client:
        client.rpush(b"\xff", *values, f'"{"x" * 5000}"')
        assert [x.after["value"][:7] for x in store.changes()] == [*["sha256:"] * 4, '"xxxxxx']


def test_only_the_keys_that_changed_are_read_or_restored(server):
    with server.at() as client:
        client.mset({f"filler:{n}": n for n in range(2000)})
        with copy_of(server.url()) as store:
            client.config_resetstat()
            client_of(store).incr("count")
            assert len(store.changes()) == 1
            store.reset()
            assert client.info("stats")["total_commands_processed"] < 100


@pytest.mark.parametrize(
    ("end", "copy"),
    [("", "/3"), ("/0?x=1", "/3?x=1"), ("?db=0&x=1", "?db=3&x=1"), ("/1?db=0", "/3?db=3")],
)
def test_the_address_keeps_its_form(server, end, copy):
    start = server.url().removesuffix("/0")
    with copy_of(start + end) as store:
        assert store.copy.value == start + copy
        assert server.at(3).get("count") == b"1"


def test_a_database_in_use_is_never_taken(server):
    server.at(3).set("theirs", 1)
    with server.at(2) as waiting_worker:
        waiting_worker.ping()
        with copy_of(server.url()) as store:
            assert database_in(store.copy.value) == 1
            with pytest.raises(InputError, match="no spare database"), copy_of(server.url()):
                pass
            assert told(store) == []
    assert server.filled() == [0, 3]


def test_a_copy_that_has_lost_its_claim_is_left_alone(server):
    with copy_of(server.url()) as store, client_of(store) as client:
        client.flushdb()
        client.set("theirs", 1)
        with pytest.raises(InputError, match="no longer marked"):
            store.reset()
    assert list(server.dumps(3)) == [b"theirs"]


def test_ctrl_c_removes_the_copy(server):
    with pytest.raises(KeyboardInterrupt), copy_of(server.url()):
        raise KeyboardInterrupt
    assert server.filled() == [0]


SUITE = """
import sys
from agentidem_analyzer.world.redis import copy_of
from agentidem_otel.channels.guard import Guard
from agentidem_otel.channels.rules import RequestRules
with copy_of("URL", sys.argv[1], Guard((), RequestRules(None))):
    print(flush=True)
    input()
"""


def test_the_next_suite_clears_away_a_killed_ones_copy_but_not_a_running_ones(server):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SUITE, server.url()], **pipes) as suite:
        suite.stdout.readline()
        with copy_of(server.url()):
            assert server.filled() == [0, 2, 3]
        suite.kill()
    assert server.filled() == [0, 3]
    token = server.at(3).get(CLAIM)
    wait_until(lambda: not server.at().pubsub_numsub(token)[0][1], "the server to notice")
    with copy_of(server.url()):
        pass
    assert server.filled() == [0]


def refusal(url):
    with pytest.raises(InputError, match=r"^--store REDIS_URL: ") as raised, copy_of(url):
        pass
    assert PASSWORD not in str(raised.value)
    return str(raised.value)


def test_what_cannot_be_copied_gets_a_clear_error(server, monkeypatch):
    assert "invalid username-password" in refusal(server.url().replace("@", "x@"))
    assert "refused" in refusal(f"redis://:{PASSWORD}@{free_addresses(1)[0]}")
    assert "not valid" in refusal(server.url("first"))
    assert "out of range" in refusal(server.url(9))
    monkeypatch.setattr(witness, "MAX_KEYS", 5)
    assert "the limit is 5 keys" in refusal(server.url())
    assert server.filled() == [0]


def test_a_copy_never_pushes_the_original_out_of_memory(server, request):
    client = server.at()
    client.set("large", b"x" * (8 << 20))
    client.config_set("maxmemory", client.info("memory")["used_memory"] + (4 << 20))
    request.addfinalizer(lambda: client.config_set("maxmemory", 0))
    assert "maxmemory" in refusal(server.url())


def test_a_cluster_is_refused(tmp_path):
    bus = free_addresses(1)[0].rpartition(":")[2]
    with redis_server.running(tmp_path, "--cluster-enabled", "yes", "--cluster-port", bus) as one:
        assert "cluster" in refusal(one.url())


def test_another_machine_is_refused_before_its_name_is_resolved(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it was resolved"))
    assert "--sandbox cache.invalid" in refusal(f"rediss://:{PASSWORD}@cache.invalid/0")


@pytest.mark.parametrize(
    ("key", "family"),
    [
        (b"jobs", "jobs"),
        (b"queue:emails", "queue:emails"),
        (b"refund:ch_1:done", "refund:ch_*:done"),
        (b"celery-task-meta-0c9e1b3e-aaaa-4bbb-8ccc-0123456789ab", "celery-task-meta-*"),
        (b"lock:VStGXRZjdHiBmyTqwe", "lock:*"),
    ],
)
def test_a_family_leaves_out_ids(key, family):
    assert family_of(key) == family


def test_an_empty_server_is_started_for_the_variables_that_ask_and_then_stopped():
    require("redis-server")
    named = dict.fromkeys(("BROKER", "RESULTS"), "redis:empty")
    with private_copies(named, Guard((), RequestRules(None))) as stores:
        [url] = {each.value for each in stores.copies}
        with redis.Redis.from_url(url) as client:
            client.rpush("jobs", "a")
            assert [x.place for each in stores.seen() for x in each.changes] == ["jobs"]
            stores.reset()
            assert not client.exists("jobs")
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", urlsplit(url).port))


def test_an_empty_server_needs_its_program(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with (
        pytest.raises(InputError, match="--store BROKER=redis:empty: redis-server or"),
        private_copies({"BROKER": "redis:empty"}, Guard((), RequestRules(None))),
    ):
        pass
