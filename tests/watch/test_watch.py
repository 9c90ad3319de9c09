"""`watch` as a process, judged by what its receivers really got."""

import json
import resource
import signal
import threading

import httpx
import psutil
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData
from prometheus_client.parser import text_string_to_metric_families

from agentidem_analyzer import analyze
from integration.servers import free_addresses, wait_until
from loopback import Answer
from support import assert_refused, batch, command, lines, op, seal, span
from watching import alerted, alerts, watching


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "spans.jsonl").touch()
    return path


def append(file, *spans):
    with file.open("ab") as opened:
        opened.write(lines(batch(spans)))


def twice(identity, **more):
    return op(identity=identity, trace=1, **more), op(identity=identity, trace=2, **more)


def test_it_prints_and_sends_each_new_finding_and_stops_cleanly(tmp_path, file, service):
    identity = "<!channel> & \x1b[31m"
    with watching(tmp_path, file, "--webhook", service.url, "--grace", "200ms") as process:
        append(file, *twice(identity), *twice("keyed", idempotency_key="k"), op("UNKNOWN", "p2"))
        wait_until(lambda: len(service.effects) == 2, "both alerts")
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
    duplicate, unknown = alerts(service)
    assert alerted(service) == [identity, "p2"]
    assert "refund took effect more than once" in duplicate["text"]
    assert "&lt;!channel&gt; &amp; \\x1b" in duplicate["text"]
    assert unknown["group"]["code"] == "unknown_outcome"
    printed = (tmp_path / "out").read_text()
    assert printed.count("ERROR duplicate_write") == printed.count("WARNING unknown_outcome") == 1
    assert "\x1b" not in printed and "INFO" not in printed


def test_a_resend_has_the_same_key_and_body(tmp_path, file, service):
    service.spoil = ["drop", 503, 404]
    append(file, *twice("p1"))
    with watching(tmp_path, file, "--webhook", f"{service.url}/secret-path"):
        wait_until(lambda: len(service.got) == 4, "the alert to be taken")
    assert len({(x.headers["idempotency-key"], x.body) for x in service.got}) == 1
    assert alerted(service) == ["p1"]
    assert "HTTP 503" in (err := (tmp_path / "err").read_text()) and "secret-path" not in err


def test_an_alert_survives_a_kill_while_it_is_being_sent(tmp_path, file, service):
    released = threading.Event()
    service.routes["/"] = lambda got: (service.perform(got), released.wait(), Answer())[-1]
    append(file, *twice("p1"))
    with watching(tmp_path, file, "--webhook", service.url):
        wait_until(lambda: service.effects, "the first send")
    released.set()
    append(file, *twice("p2"))
    with watching(tmp_path, file, "--webhook", service.url):
        wait_until(lambda: len(service.got) == 3, "the resend and the next alert")
    assert alerted(service) == ["p1", "p2"]


def test_one_that_is_refused_holds_up_no_other_bug(tmp_path, file, service):
    service.routes["/"] = lambda got: Answer(
        400 if b"bad" in got.body else 200, service.perform(got)
    )
    append(file, *twice("bad"), *twice("good", name="email"))
    with watching(tmp_path, file, "--webhook", service.url):
        wait_until(lambda: "good" in alerted(service), "the other alert")


def test_a_flood_is_sent_as_its_group_and_names_every_identity(tmp_path, file, service):
    planted = [f"p{n}" for n in range(640)]
    with watching(tmp_path, file, "--webhook", service.url, "--json"):
        append(file, *(x for each in planted[:600] for x in twice(each)))
        for each in planted[600:]:
            append(file, *twice(each))
        wait_until(lambda: len(alerted(service)) >= len(planted), "all the findings")
    assert sorted(alerted(service)) == sorted(planted)
    assert len(alerts(service)) <= 4
    assert "(500 findings)" in alerts(service)[0]["text"]
    assert len([json.loads(x) for x in (tmp_path / "out").read_text().splitlines()]) == 640


def test_accepted_findings_alert_only_when_they_grow(tmp_path, file, service):
    append(file, *twice("p1"), *twice("p2"))
    command("analyze", file, "--accept", accepted := tmp_path / "a.json", "--update-accepted")
    append(file, op(identity="p2"))
    with watching(tmp_path, file, "--webhook", service.url, "--accept", accepted):
        wait_until(lambda: service.effects, "an alert")
    assert alerted(service) == ["p2"]


def test_it_outlasts_a_full_disk_and_an_input_that_is_not_there_yet(tmp_path, file, service):
    file.unlink()
    with watching(tmp_path, file, "--webhook", service.url) as process:
        wait_until(lambda: "No such file" in (tmp_path / "err").read_text(), "a warning")
        limit = psutil.Process(process.pid).rlimit
        limit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        append(file, *twice("p1"))
        wait_until(lambda: "Nothing is lost" in (tmp_path / "err").read_text(), "a warning")
        limit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        wait_until(lambda: service.effects, "the alert")
    assert alerted(service) == ["p1"]


def test_a_broken_link_hides_no_other_file(tmp_path, service):
    (folder := tmp_path / "spans").mkdir()
    (folder / "a").symlink_to("gone")
    append(folder / "z", *twice("p1"))
    with watching(tmp_path, folder, "--webhook", service.url):
        wait_until(lambda: service.effects, "the alert")
    assert "a: No such file" in (tmp_path / "err").read_text()


def test_an_approval_that_is_just_behind_its_write_is_waited_for(tmp_path, file, service):
    def decided(decision, at):
        fields = {"operation.name": "refund", "operation.identity": "p1"}
        fields["approval.decision"] = decision
        return span({f"agentidem.{k}": v for k, v in fields.items()}, at=at, trace=7)

    append(file, decided("DENIED", 0), op(at=60), *twice("p2"))
    with watching(tmp_path, file, "--webhook", service.url):
        wait_until(lambda: service.effects, "the alert that need not wait")
        append(file, decided("APPROVED", 30), *twice("p3"))
        wait_until(lambda: "p3" in alerted(service), "the next alert")
    assert alerted(service) == ["p2", "p3"]


def scraped(address):
    text = httpx.get(f"http://{address}/metrics", trust_env=False).text
    return text, [x for family in text_string_to_metric_families(text) for x in family.samples]


def test_metrics_outlast_a_restart_and_name_no_identity(tmp_path, file):
    [address] = free_addresses(1)
    append(file, *twice("pay_secret"), seal("i", 1))

    def values():
        return {each.name: each.value for each in scraped(address)[1]}

    for _ in range(2):
        with watching(tmp_path, file, "--metrics", address, "--grace", "0"):
            wait_until(lambda: values()["agentidem_evidence_gaps_total"] == 1, "the gap")
            assert values()["agentidem_writes_total"] == 2
            assert values()["agentidem_lag_seconds"] > 0
            text, samples = scraped(address)
        [duplicates] = [x for x in samples if x.labels.get("code") == "duplicate_write"]
        assert (duplicates.value, duplicates.labels["operation"]) == (1, "refund")
        assert duplicates.labels["cause"] and "pay_secret" not in text


@pytest.mark.parametrize("options", [{}, {"write": ["refund:payment_id"]}, {"grace": "1s"}])
def test_findings_as_spans_change_no_verdict(tmp_path, file, service, options):
    first, second = twice("p1")
    append(file, first, second, op(identity="p2", invocation__id="i", index=0, trace=3))
    with watching(tmp_path, file, "--otlp", service.url, "--grace", "0"):
        wait_until(lambda: service.effects, "the spans")
    [(path, body)] = service.effects
    duplicate, unsealed = TracesData.FromString(body).resource_spans[0].scope_spans[0].spans
    assert (path, duplicate.name) == ("/v1/traces", "finding duplicate_write")
    assert (duplicate.trace_id.hex(), duplicate.parent_span_id.hex()) == (
        second["traceId"],
        second["spanId"],
    )
    assert [each.span_id.hex() for each in duplicate.links] == [first["spanId"]]
    assert int(unsealed.trace_id.hex(), 16) == 3
    (sent := tmp_path / "sent.binpb").write_bytes(body)
    assert analyze(file, sent, **options).findings == analyze(file, **options).findings


@pytest.mark.parametrize(
    ("words", "mention"),
    [
        (["--webhook", "hooks.example.com"], "webhook's address"),
        (["--otlp", "4317"], "OTLP receiver's address"),
        (["--metrics", "soon"], "--metrics"),
        (["--interval", "often"], "interval"),
        (["-"], "pipe"),
    ],
)
def test_bad_options(tmp_path, file, words, mention):
    assert_refused(command("watch", file, "--state", tmp_path / "state.db", *words), mention)


def test_a_port_that_is_taken(tmp_path, file, service):
    words = ("--state", tmp_path / "state.db", "--metrics", f"127.0.0.1:{service.port}")
    assert_refused(command("watch", file, *words), "in use")
