"""Spans go to a real Phoenix, and come back a few at a time with the same findings."""

import json
from base64 import b64encode

import httpx
import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from agentidem_analyzer import InputError, Phoenix, analyze
from dialects.samples import all_exports
from integration import agents, servers
from support import command


@pytest.fixture(scope="module")
def phoenix(tmp_path_factory):
    with servers.phoenix(tmp_path_factory.mktemp("phoenix")) as url:
        yield url


def send(url, project, path, salt):
    """Phoenix keeps one span for each id, and the exports reuse theirs."""
    count = 0
    for line in path.read_text().splitlines():
        data = json.loads(line)
        for each in servers.spans_in(data):
            count += 1
            each.pop("links", None)
            for name in filter(each.get, ("traceId", "spanId", "parentSpanId")):
                each[name] = b64encode(bytes([salt]) + bytes.fromhex(each[name])[1:]).decode()
        for each in data["resourceSpans"]:
            named = {"key": "openinference.project.name", "value": {"stringValue": project}}
            each["resource"] = {"attributes": [named]}
        body = ParseDict(data, TracesData(), ignore_unknown_fields=True).SerializeToString()
        headers = {"Content-Type": "application/x-protobuf"}
        httpx.post(f"{url}/v1/traces", content=body, headers=headers, timeout=60).raise_for_status()
    return count


def wait_for(url, project, count):
    def has_them_all():
        reply = httpx.get(f"{url}/v1/projects/{project}/spans", params={"limit": 1000}, timeout=60)
        return reply.is_success and len(reply.json()["data"]) == count

    servers.wait_until(has_them_all, f"{count} spans in {project}")


def outline(report):
    return report.safety, report.counts.writes, [(x.code, x.identity) for x in report.findings]


def test_every_export_reads_back_the_same(phoenix):
    exports = [x for x in all_exports() if x.path.read_bytes().startswith(b'{"resourceS')]
    counts = [send(phoenix, f"p{n}", export.path, n + 1) for n, export in enumerate(exports)]
    differing = {}
    for number, export in enumerate(exports):
        wait_for(phoenix, f"p{number}", counts[number])
        stored = analyze(Phoenix(phoenix, f"p{number}", page_size=2), write=[export.rule])
        assert stored.counts.spans == counts[number]
        if outline(stored) != (sent := outline(analyze(export.path, write=[export.rule]))):
            differing[str(export.path)] = (sent, outline(stored))
    assert differing == {}


def test_our_own_spans_through_the_command(phoenix):
    effects = agents.run("mixed", "shop", {"http/protobuf": phoenix}, "http/protobuf")
    wait_for(phoenix, "default", 18)
    done = command(
        "analyze", "--phoenix", phoenix, "--project", "default", "--since", "1h", "--json"
    )
    report = json.loads(done.stdout)
    found = {x["identity"] for x in report["findings"] if x["code"] == "duplicate_write"}
    assert (done.returncode, found) == (1, {name for name, n in effects.items() if n > 1})
    with pytest.raises(InputError, match="no project 'defualt'; the nearest are: default"):
        analyze(Phoenix(phoenix, "defualt"))


def test_a_state_follows_it(phoenix, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "openinference.project.name=followed")
    found = []
    # Each process has a service of its own, so the first refund of both has the same effect id.
    for workload, spans in (("busy", 4), ("pairs", 8)):
        agents.run(workload, "shop", {"http/protobuf": phoenix}, "http/protobuf", 1)
        wait_for(phoenix, "followed", spans)
        report = analyze(Phoenix(phoenix, "followed"), state=tmp_path / "state.db")
        found.append((report.counts.spans, [(x.code, x.attempts) for x in report.findings]))
    assert found == [(4, []), (4, [("duplicate_write", 3)])]
