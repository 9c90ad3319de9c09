"""Agent, OTLP, a real Collector, then files and a real Jaeger: the findings stay the same."""

import json
import uuid
from collections import Counter

import httpx
import pytest

from agentidem_analyzer import Jaeger, analyze
from dialects.samples import all_exports
from integration import agents, servers
from support import analyze_bytes, batch, command, lines, span

ZSTD = b"\x28\xb5\x2f\xfd"
QUERY = {"db.system.name": "postgresql"}
MIXED_SPANS, MIXED_OTHERS = 18, 3


@pytest.fixture(scope="module")
def jaeger(tmp_path_factory):
    with servers.jaeger(tmp_path_factory.mktemp("jaeger")) as running:
        yield running


@pytest.fixture
def service():
    return f"agent-{uuid.uuid4().hex}"


def from_jaeger(jaeger, service, **options):
    return analyze(Jaeger(jaeger.url, service, since="1h", **options))


def verdict(report):
    findings = [each.model_dump(exclude={"link", "links"}) for each in report.findings]
    return report.safety, report.evidence, report.counts.writes, findings


def duplicates(report):
    found = (each for each in report.findings if each.code == "duplicate_write")
    return {each.identity: each.effects.least for each in found}


def repeated(effects):
    return {payment: count for payment, count in effects.items() if count > 1}


def names(spans):
    return Counter(each["name"] for each in spans)


def filed(folder):
    rows = (row for path in folder.glob("spans/*") for row in path.read_bytes().splitlines())
    return [each for row in rows for each in servers.spans_in(json.loads(row))]


def every_format(folder):
    """Flags that add the file exporter's other formats to the shipped config."""
    exporters = {
        "file/proto": {"format": "proto"},
        "file/json_zstd": {"format": "json", "compression": "zstd"},
        "file/proto_zstd": {"format": "proto", "compression": "zstd"},
    }
    for name, settings in exporters.items():
        settings["path"] = str(folder / name.removeprefix("file/"))
    pipelines = {"traces/evidence": {"exporters": ["file", *exporters]}}
    overlay = folder / "formats.yaml"
    overlay.write_text(json.dumps({"exporters": exporters, "service": {"pipelines": pipelines}}))
    return "--config", overlay


@pytest.mark.parametrize("native", [False, True], ids=["zstd per message", "native zstd"])
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_every_file_format_and_jaeger_agree(tmp_path, jaeger, service, protocol, native):
    gate = f"--feature-gates={'+' if native else '-'}exporter.file.nativeCompression"
    flags = (*every_format(tmp_path), gate)
    with servers.collector("collector.yaml", tmp_path, jaeger, *flags) as endpoints:
        # Two runs, so that each file holds more than one message.
        effects = agents.run("mixed", service, endpoints, protocol, "a-")
        effects += agents.run("mixed", service, endpoints, protocol, "b-")
    assert len(servers.stored(jaeger, service)) == 2 * MIXED_SPANS

    report = analyze(tmp_path / "spans/spans.jsonl")
    assert duplicates(report) == repeated(effects)
    assert Counter(each.code for each in report.findings) == {
        "duplicate_write": 4,
        "denied_write_executed": 2,
        "deduplicated_write": 2,
    }
    assert report.counts.spans == 2 * (MIXED_SPANS - MIXED_OTHERS)
    for name in ("json_zstd", "proto_zstd"):
        assert (tmp_path / name).read_bytes().index(ZSTD) == (0 if native else 4)
    for name in ("proto", "json_zstd", "proto_zstd"):
        assert verdict(analyze(tmp_path / name)) == verdict(report), name
    assert verdict(from_jaeger(jaeger, service)) == verdict(report)


def test_the_command_links_each_finding_to_a_trace_that_jaeger_has(tmp_path, jaeger, service):
    with servers.collector("collector.yaml", tmp_path, jaeger) as endpoints:
        agents.run("mixed", service, endpoints, "grpc")
    query = ("--jaeger", jaeger.url, "--service", service, "--since", "1h")
    done = command("analyze", *query, "--header", "X-Team: payments", "--json")
    assert done.returncode == 1, done.stderr
    findings = json.loads(done.stdout)["findings"]
    assert len(findings) == 4
    for finding in findings:
        base, _, trace_id = finding["link"].partition("/trace/")
        assert base == jaeger.url
        assert trace_id in {each["trace_id"] for each in finding["operations"]}
        assert httpx.get(f"{base}/api/v3/traces/{trace_id}", trust_env=False).status_code == 200


@pytest.mark.parametrize("config", ["collector.yaml", "collector-production.yaml"])
def test_the_file_keeps_our_spans_and_tool_spans_over_a_restart(tmp_path, jaeger, service, config):
    with servers.collector(config, tmp_path, jaeger) as endpoints:
        effects = agents.run("mixed", service, endpoints, "grpc")
    with servers.collector(config, tmp_path, jaeger) as endpoints:
        agents.run("tools", service, endpoints, "http/protobuf")
    kept = names(filed(tmp_path))
    assert kept.total() == MIXED_SPANS - MIXED_OTHERS + len(agents.TOOL_SPANS)
    assert kept.keys() >= agents.TOOL_SPANS.keys()
    assert kept.keys().isdisjoint({"request", "chat", "health"})
    assert duplicates(analyze(tmp_path / "spans")) == repeated(effects)


@pytest.mark.parametrize("config", ["collector.yaml", "collector-production.yaml"])
def test_the_filter_changes_no_finding_of_any_export(tmp_path, jaeger, config):
    exports = [each for each in all_exports() if each.path.read_bytes().startswith(b'{"resourceS')]
    with servers.collector(config, tmp_path, jaeger) as endpoints:
        for number, export in enumerate(exports):
            for line in export.path.read_text().splitlines():
                sent = json.loads(line)
                for each in sent["resourceSpans"]:  # so that they can be told apart afterwards
                    each["schemaUrl"] = f"export-{number}"
                address = f"{endpoints['http/protobuf']}/v1/traces"
                httpx.post(address, json=sent, trust_env=False).raise_for_status()
    kept = [json.loads(row) for row in (tmp_path / "spans/spans.jsonl").read_text().splitlines()]
    dropped = 0
    for number, export in enumerate(exports):
        own = [x for x in kept if x["resourceSpans"][0]["schemaUrl"] == f"export-{number}"]
        filtered = analyze_bytes(lines(*own), write=[export.rule])
        whole = analyze(export.path, write=[export.rule])
        assert verdict(filtered) == verdict(whole), export.path
        dropped += whole.counts.spans - filtered.counts.spans
    assert dropped > 20


def test_production_rotates_and_samples_but_keeps_every_write(tmp_path, jaeger, service):
    settings = {"SAMPLING_WAIT": "5s", "SPANS_FILE_MEGABYTES": 1}
    with servers.collector("collector-production.yaml", tmp_path, jaeger, **settings) as endpoints:
        effects = agents.run("busy", service, endpoints, "grpc", 300)
        servers.wait_until(
            lambda: names(servers.stored(jaeger, service))["request"] >= 300,
            "the spans around the writes",
        )
    stored = names(servers.stored(jaeger, service))
    assert 0 < stored.pop("health") < 100  # a tenth of 300
    assert stored == {"request": 300, "busy": 300, "refund": 300}
    assert len(list(tmp_path.glob("spans/*"))) > 1
    for report in (analyze(tmp_path / "spans"), from_jaeger(jaeger, service)):
        assert verdict(report) == ("safe", "complete", effects.total(), [])


def test_production_keeps_a_write_whose_trace_was_already_dropped(tmp_path, jaeger, service):
    dropped, failed = span(QUERY, trace=1, name="dropped"), span(QUERY, trace=2, failed=True)
    settings = {"SAMPLING_WAIT": "1s", "SAMPLING_PERCENT": 0}
    with servers.collector("collector-production.yaml", tmp_path, jaeger, **settings) as endpoints:
        address = f"{endpoints['http/protobuf']}/v1/traces"
        httpx.post(address, json=batch([dropped, failed]), trust_env=False).raise_for_status()

        def fetch(each):
            return httpx.get(f"{jaeger.url}/api/v3/traces/{each['traceId']}", trust_env=False)

        # Both traces are decided together, so the kept one shows that the other was dropped.
        servers.wait_until(lambda: fetch(failed).is_success, "the sampler's decision")
        agents.run("late", service, endpoints, "grpc", dropped["traceId"])
    assert names(servers.spans_in(fetch(dropped).json()["result"])) == {"refund": 1}
    assert names(filed(tmp_path)) == {"refund": 1}


def test_none_of_a_thousand_traces_in_jaeger_is_missed(tmp_path, jaeger, service):
    with servers.collector("collector.yaml", tmp_path, jaeger) as endpoints:
        effects = agents.run("pairs", service, endpoints, "grpc", 500)
    assert len({each["traceId"] for each in servers.stored(jaeger, service)}) == 1000
    in_file = analyze(tmp_path / "spans/spans.jsonl")
    for page_size in (200, 7):
        report = from_jaeger(jaeger, service, page_size=page_size)
        assert (report.counts.writes, report.evidence) == (1000, "complete")
        assert duplicates(report) == effects
        assert verdict(report) == verdict(in_file)
