"""An unedited FastAPI and LangGraph app, `opentelemetry-instrument`, a Collector and Jaeger."""

import json
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import parse_qs

import pytest

from agentidem_analyzer import Jaeger, analyze
from integration import binaries, servers, unedited
from support import ROOT, command

FRAMEWORKS = Path(f"{sys.prefix}-frameworks", "bin")
APP = "uvicorn examples.no_edit.app:app --fd {fd}"
# A caller that has chosen not to sample.
UNSAMPLED = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-00"}


@pytest.fixture(scope="module")
def jaeger(tmp_path_factory):
    with servers.jaeger(tmp_path_factory.mktemp("jaeger")) as running:
        yield running


@pytest.fixture
def serve(jaeger, service, tmp_path):
    """Delivers one event twice and another once, and gives the refunds that Stripe made."""
    programs = binaries.require(FRAMEWORKS / "opentelemetry-instrument").parent

    def run(name, path, headers=None, protocol="grpc", **settings):
        settings |= unedited.play_the_model_and_stripe(service, ["ch_1", "ch_2"])
        with servers.collector("collector.yaml", tmp_path, jaeger) as addresses:
            env = unedited.environment(
                OTEL_SERVICE_NAME=name,
                OTEL_TRACES_EXPORTER="otlp",
                OTEL_EXPORTER_OTLP_ENDPOINT=addresses[protocol],
                OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
                OTEL_BSP_SCHEDULE_DELAY=3_600_000,  # so all spans wait for the shutdown
                **settings,
            )
            with unedited.serving(APP, env, tmp_path, programs) as client:
                for number in (1, 2, 1):
                    event, charge = f"evt_{number}", f"ch_{number}"
                    unedited.deliver(client, path, event, charge, headers).raise_for_status()

        def has_every_seal():
            return names(jaeger, name)["stripe webhook"] == 3

        servers.wait_until(has_every_seal, "Jaeger to store the spans")
        return Counter(parse_qs(body.decode())["charge"][0] for _, body in service.effects)

    return run


def names(jaeger, name):
    return Counter(each["name"] for each in servers.stored(jaeger, name))


def test_the_app_has_no_line_of_ours():
    imports = [
        x for x in (ROOT / "examples/no_edit/app.py").read_text().split("\n") if "import" in x
    ]
    assert imports and not any("agentidem" in x or "opentelemetry" in x for x in imports)


def test_a_redelivery_is_found_with_no_config_and_whatever_is_sampled(serve, jaeger, tmp_path):
    refunds = serve("plain", "/webhook", UNSAMPLED, OTEL_TRACES_SAMPLER="parentbased_always_off")
    words = ["--jaeger", jaeger.url, "--service", "plain", "--since", "1h", "--out", "report.json"]
    done = command("analyze", *words, cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    [found] = report["findings"]
    assert (done.returncode, report["evidence"], refunds) == (1, "complete", {"ch_1": 2, "ch_2": 1})
    assert (found["code"], found["effects"]["least"]) == ("duplicate_write", refunds["ch_1"])
    assert "'evt_1' was delivered again" in found["message"]
    assert "examples/no_edit/app.py" in done.stdout
    assert not names(jaeger, "plain")["POST /webhook"]  # the sampler still drops the rest


@pytest.mark.parametrize(("path", "made"), [("/webhook", 2), ("/fixed", 1)])
def test_beside_other_instrumentations_and_with_a_tool_rule(serve, jaeger, tmp_path, path, made):
    (config := tmp_path / "agentidem.toml").write_text('[tools.refund]\nidentity = ["charge"]\n')
    name = f"beside-{made}"
    beside = ["fastapi", "httpx", "requests", "langchain"]
    refunds = serve(name, path, protocol="http/protobuf", beside=beside)
    report = analyze(Jaeger(jaeger.url, name, since="1h"), config=config)
    found = [(x.code, x.effects.least) for x in report.findings if x.severity != "INFO"]
    assert (refunds["ch_1"], report.counts.writes, report.evidence) == (made, 3, "complete")
    assert (report.safe, found) == (made == 1, [("duplicate_write", made)] * (made > 1))
    # Ours and OpenInference's; and the request, as contrib's instrumentation has it too.
    assert (names(jaeger, name)["refund"], names(jaeger, name)["POST"] >= 3) == (6, True)
