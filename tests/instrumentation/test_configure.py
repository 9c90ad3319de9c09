"""Each test is a process of its own, since the global provider can be set only once."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from agentidem_analyzer import analyze
from support import analyze_bytes, codes, lines, python, script

AGENT = """
        from agentidem_otel import invocation, write
        refund = write(name="refund", identity=lambda p: p)(lambda p: None)
        with invocation("job"):
            refund("p1"), refund("p1")
"""


@pytest.fixture
def receiver():
    """Loopback OTLP receivers. What they get is kept as protobuf's own JSON."""
    got = []

    class Http(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] else body
            if self.path == "/v1/traces":
                got.append(MessageToDict(messages.ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    class Grpc(services.TraceServiceServicer):
        def Export(self, request, context):
            got.append(MessageToDict(request))
            return messages.ExportTraceServiceResponse()

    http, rpc = HTTPServer(("127.0.0.1", 0), Http), grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(Grpc(), rpc)
    ports = {"http/protobuf": http.server_port, "grpc": rpc.add_insecure_port("127.0.0.1:0")}
    threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
    rpc.start()
    yield {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}, got
    http.shutdown()
    http.server_close()
    rpc.stop(0)


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_otlp_and_both_file_exporters_give_the_same_findings(receiver, tmp_path, protocol):
    addresses, got = receiver
    environment = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": addresses[protocol],
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_SERVICE_NAME": "shop",
    }
    source = """
        from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from agentidem_otel import configure
        configure(file="ours.jsonl")
        provider = configure(file="ours.jsonl")
        provider.add_span_processor(SimpleSpanProcessor(FileSpanExporter("official.jsonl")))
    """
    script(source + AGENT, cwd=tmp_path, env=environment)
    received = analyze_bytes(lines(*got))
    assert (codes(received), received.evidence) == (["duplicate_write"], "complete")
    assert received == analyze(tmp_path / "official.jsonl")
    assert received.findings == analyze(tmp_path / "ours.jsonl").findings
    assert "shop" in str(got)


def test_an_existing_provider_is_joined(receiver, tmp_path):
    addresses, got = receiver
    source = f"""
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from agentidem_otel import configure
        trace.set_tracer_provider(mine := TracerProvider())
        assert configure(file="spans.jsonl", endpoint={addresses["http/protobuf"]!r}) is mine
        assert trace.get_tracer_provider() is mine
    """
    script(source + AGENT, cwd=tmp_path)
    assert codes(analyze(tmp_path / "spans.jsonl")) == ["duplicate_write"]
    assert analyze_bytes(lines(*got)).counts.spans == 3


@pytest.mark.parametrize(
    ("protocol", "settings", "exports"),
    [
        ("http/protobuf", {"EXPORTER_OTLP_PROTOCOL": "http/json"}, True),
        ("http/protobuf", {"EXPORTER_OTLP_TRACES_PROTOCOL": "thrift"}, True),
        ("http/protobuf", {"EXPORTER_OTLP_TIMEOUT": "10s", "BSP_MAX_QUEUE_SIZE": "0"}, True),
        (
            "http/protobuf",
            {"SPAN_ATTRIBUTE_COUNT_LIMIT": "x", "LINK_ATTRIBUTE_COUNT_LIMIT": "-1"},
            True,
        ),
        ("http/protobuf", {"PYTHON_TRACER_PROVIDER": "absent"}, True),
        ("grpc", {"EXPORTER_OTLP_COMPRESSION": "zstd", "EXPORTER_OTLP_TIMEOUT": "soon"}, True),
        ("http/protobuf", {"PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER": "absent"}, False),
    ],
)
def test_an_unusable_setting_gives_a_warning(receiver, tmp_path, protocol, settings, exports):
    addresses, got = receiver
    usual = {"EXPORTER_OTLP_ENDPOINT": addresses[protocol], "EXPORTER_OTLP_PROTOCOL": protocol}
    environment = {f"OTEL_{name}": value for name, value in (usual | settings).items()}
    source = """if True:
        import os
        from agentidem_otel import configure
        before = dict(os.environ)
        configure(file="spans.jsonl")
        assert before.items() <= os.environ.items()
    """
    done = python("-c", source + AGENT, cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stderr
    assert codes(analyze(tmp_path / "spans.jsonl")) == ["duplicate_write"]
    assert bool(got) is exports


def test_a_bad_protocol_argument_raises(receiver):
    call = f"configure(endpoint={receiver[0]['http/protobuf']!r}, protocol='http/json')"
    done = python("-c", f"from agentidem_otel import configure; {call}")
    assert "ValueError: the OTLP protocol" in done.stderr
