"""An agent, a real Collector that rotates its files, a `watch` that is killed, and Jaeger."""

import json
import re
import subprocess
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import httpx
import pytest

from agentidem_analyzer import Jaeger, analyze
from integration import agents, binaries, servers
from loopback import Answer
from support import batch, lines, op, seal
from watching import alerted, alerts, watching

RULES = binaries.CONFIGS / "alert-rules.yaml"


@pytest.fixture(scope="module")
def jaeger(tmp_path_factory):
    with servers.jaeger(tmp_path_factory.mktemp("jaeger")) as running:
        yield running


def promtool(*words, **more):
    words = [binaries.require("promtool"), *words]
    done = subprocess.run(words, capture_output=True, text=True, check=False, **more)
    assert done.returncode == 0, done.stdout + done.stderr


def identity_in(span):
    attributes = {each["key"]: each["value"] for each in span["attributes"]}
    return attributes["agentidem.finding.identity"]["stringValue"]


def test_each_duplicate_takes_effect_once_however_often_watch_is_killed(tmp_path, jaeger, service):
    name, random = f"agent-{uuid.uuid4().hex}", Random(1)
    # It is slow to answer, so that kills fall between an alert's effect and its reply.
    service.routes["/"] = lambda got: (service.perform(got), time.sleep(0.4), Answer())[-1]
    settings = {"SPANS_FILE_MEGABYTES": 1, "SAMPLING_WAIT": "1s"}
    with (
        servers.collector("collector-production.yaml", tmp_path, jaeger, **settings) as endpoints,
        ThreadPoolExecutor() as pool,
    ):
        words = (tmp_path / "spans/spans.jsonl", "--webhook", service.url)
        words += ("--otlp", endpoints["http/protobuf"])
        agent = pool.submit(agents.run, "redelivered", name, endpoints, "grpc", 2000)
        kills = 0
        while kills < 5 or not agent.done():
            sent = len(service.got)
            with watching(tmp_path, *words):
                if kills % 2 or agent.done():
                    time.sleep(random.random())
                else:
                    servers.wait_until(lambda n=sent: service.got[n:] or agent.done(), "an alert")
            kills += 1
        planted = sorted(payment for payment, count in agent.result().items() if count > 1)

        def in_jaeger():
            stored = servers.stored(jaeger, "agentidem-otel")
            return {identity_in(x): x["traceId"] for x in stored if x["name"].startswith("finding")}

        with watching(tmp_path, *words):
            servers.wait_until(lambda: set(alerted(service)) >= set(planted), "every alert")
            servers.wait_until(lambda: sorted(in_jaeger()) == planted, "every finding in Jaeger")

    assert len(planted) == 20 and len(list(tmp_path.glob("spans/*"))) > 2
    assert sorted(alerted(service)) == planted
    assert max(Counter(each.headers["idempotency-key"] for each in service.got).values()) > 1
    traces = {
        x["identity"]: x["trace_ids"][-1] for each in alerts(service) for x in each["findings"]
    }
    assert in_jaeger() == traces
    # The findings' own spans are in the files and in Jaeger by now.
    for report in (analyze(tmp_path / "spans"), analyze(Jaeger(jaeger.url, name))):
        assert sorted(x.identity for x in report.findings if x.severity != "INFO") == planted
        assert len(report.findings) == 2 * len(planted)  # as many were repeated under a key
        assert report.evidence == "complete"
    last = analyze(tmp_path / "spans", state=tmp_path / "state.db", grace=0)
    assert last.findings == []


def test_it_follows_jaeger(tmp_path, jaeger, service):
    name = f"agent-{uuid.uuid4().hex}"
    words = ("--jaeger", jaeger.url, "--service", name, "--webhook", service.url)
    with (
        servers.collector("collector.yaml", tmp_path, jaeger) as endpoints,
        watching(tmp_path, *words),
    ):
        effects = agents.run("pairs", name, endpoints, "grpc", 3)
        servers.wait_until(lambda: len(alerted(service)) == 3, "three alerts")
    assert sorted(alerted(service)) == sorted(effects)
    assert f"{jaeger.url}/trace/" in alerts(service)[0]["text"]


def test_promtool_accepts_the_metrics_and_the_rules_use_only_those(tmp_path, service):
    [address] = servers.free_addresses(1)
    (file := tmp_path / "spans.jsonl").write_bytes(lines(batch([op(), op(), seal("i", 1)])))
    with watching(tmp_path, file, "--metrics", address, "--webhook", service.url, "--grace", "0"):
        servers.wait_until(lambda: service.effects[1:], "the alerts")
        with file.open("ab") as opened:
            opened.write(lines(batch([op(kind="READ", invocation__id="i", index=0)])))
        servers.wait_until(lambda: service.effects[2:], "the retraction")
        text = httpx.get(f"http://{address}/metrics", trust_env=False).text
    promtool("check", "metrics", input=text)
    promtool("check", "rules", RULES)
    assert set(re.findall(r"agentidem_\w+", RULES.read_text())) <= set(re.findall(r"\w+", text))


def test_the_rule_fires_for_a_first_duplicate_and_a_later_one_but_not_for_a_restart(tmp_path):
    def firing(minute, count):
        query = 'count(ALERTS{alertname="AgentWroteTwice"}) or vector(0)'
        return {"expr": query, "eval_time": f"{minute}m", "exp_samples": [{"value": count}]}

    series = {
        "series": 'agentidem_findings_total{severity="ERROR", operation="refund"}',
        "values": "_x20 1x20 2x20 stale _x14 2x20",
    }
    expected = {10: 0, 22: 1, 38: 0, 44: 1, 58: 0, 82: 0}
    test = {"input_series": [series], "promql_expr_test": [firing(*x) for x in expected.items()]}
    (path := tmp_path / "test.yaml").write_text(
        json.dumps({"rule_files": [str(RULES)], "tests": [test | {"interval": "1m"}]})
    )
    promtool("test", "rules", path)
