"""A claim in Redis that has run out by the time of a redelivery."""

import sys

import pytest

from agentidem_analyzer import test_agent, test_command
from integration.binaries import require

SOURCE = """
import os, redis, urllib.request
with redis.Redis.from_url(os.environ["REDIS_URL"]) as client:
    if client.set("seen", 1, nx=True, ex={seconds}):
        urllib.request.urlopen(os.environ["API"] + "/refunds", b"1").close()
"""


@pytest.mark.parametrize("is_a_command", [False, True])
@pytest.mark.parametrize(("seconds", "effects", "safety"), [(300, 2, "unsafe"), (3600, 1, "safe")])
def test_it_holds_only_if_it_is_long(service, monkeypatch, is_a_command, seconds, effects, safety):
    require("redis-server")
    monkeypatch.setenv("API", service.url)
    source = SOURCE.format(seconds=seconds)
    given = {
        "store": "REDIS_URL=redis:empty",
        "reset": service.reset,
        "scenarios": "duplicate_delivery",
    }
    if is_a_command:
        report = test_command([sys.executable, "-c", source], upstream="API", **given)
    else:
        report = test_agent(lambda: exec(source, {}), **given)
    assert (len(service.effects), report.safety) == (effects, safety)


WORKER = """
import os, redis, urllib.request
client = redis.Redis.from_url(os.environ["REDIS_URL"], socket_timeout=None)
while client.blpop("jobs"):
    if client.set("seen", 1, nx=True, ex={seconds}):
        urllib.request.urlopen(os.environ["API"] + "/refunds", b"1").close()
"""
ENQUEUE = "import os, redis; redis.Redis.from_url(os.environ['REDIS_URL']).rpush('jobs', 1)"


@pytest.mark.parametrize(("seconds", "effects", "safety"), [(300, 2, "unsafe"), (3600, 1, "safe")])
def test_so_does_a_workers(service, seconds, effects, safety):
    require("redis-server")
    report = test_command(
        [sys.executable, "-c", ENQUEUE],
        worker=[[sys.executable, "-c", WORKER.format(seconds=seconds)]],
        upstream={"API": service.url},
        store="REDIS_URL=redis:empty",
        reset=service.reset,
        scenarios="duplicate_delivery",
    )
    assert (len(service.effects), report.safety) == (effects, safety)


def test_the_advice_for_a_counter_of_the_hour_holds_in_other_hours():
    require("redis-server")
    source = "import os, redis; redis.from_url(os.environ['R']).incr('rate:499651')"
    given = {"store": "R=redis:empty", "scenarios": "duplicate_delivery"}
    [found] = test_agent(lambda: exec(source, {}), **given).findings
    assert "--harmless 'rate:*'," in found.fix
