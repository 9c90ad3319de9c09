"""Record one delivery to `examples/no_edit` in each set-up, for `benchmarks/recorded.py`.

PYTHONPATH=tests .venv-frameworks/bin/python -m integration.record_for_benchmarks
"""

import json
import tempfile
import time
from base64 import b64decode
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from benchmarks.recorded import CHARGE, EVENT, FOLDER
from integration.unedited import deliver, environment, play_the_model_and_stripe, serving
from loopback import Answer, Service
from support import ROOT

RULE = '[tools.refund]\nkind = "write"\nidentity = ["charge"]\n'
SET_UPS = {
    "hooks": ({}, ""),
    "openinference": ({"beside": ["langchain"], "without": ["agentidem"]}, ""),
    "everything": ({"beside": ["langchain", "fastapi", "requests", "httpx", "httpx2"]}, RULE),
}


def record(instrumentors, config):
    service, spans = Service(), []

    def collect(got):
        export = MessageToDict(TracesData.FromString(got.body), use_integers_for_enums=True)
        scopes = (x for each in export["resourceSpans"] for x in each["scopeSpans"])
        spans.extend(span for scope in scopes for span in scope["spans"])
        return Answer(body={})

    service.routes["/v1/traces"] = collect
    env = environment(
        **instrumentors,
        **play_the_model_and_stripe(service, [CHARGE]),
        OTEL_TRACES_EXPORTER="otlp_proto_http",
        OTEL_EXPORTER_OTLP_ENDPOINT=service.url,
        OTEL_BSP_SCHEDULE_DELAY=100,
    )
    with tempfile.TemporaryDirectory() as folder:
        if config:
            Path(folder, "agentidem.toml").write_text(config)
        with serving("uvicorn examples.no_edit.app:app --fd {fd}", env, Path(folder)) as client:
            deliver(client, "/webhook", EVENT, CHARGE).raise_for_status()
            time.sleep(1)  # for the last batch
    for span in spans:
        for name in span.keys() & {"traceId", "spanId", "parentSpanId"}:
            span[name] = b64decode(span[name]).hex()
        line = json.dumps(span, separators=(",", ":"), ensure_ascii=False)
        yield line.replace(str(ROOT), "/app") + "\n"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, set_up in SET_UPS.items():
        (FOLDER / f"{name}.jsonl").write_text("".join(record(*set_up)), encoding="utf-8")
