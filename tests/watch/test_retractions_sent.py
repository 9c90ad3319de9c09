"""Each receiver that was told of a finding hears once, and afterwards, that it is taken back."""

import json
import threading

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from agentidem_analyzer import analyze
from agentidem_analyzer.engine.job import Job
from agentidem_analyzer.state import open_state
from agentidem_analyzer.watch.alerts import Queue, undelivered
from agentidem_analyzer.watch.sending import Failure, NotTaken
from agentidem_analyzer.watch.webhook import Webhook
from integration.servers import free_addresses, wait_until
from loopback import Answer
from state.test_retractions import probe
from support import op, seal
from watch.test_watch import append, scraped, twice
from watching import alerted, alerts, watching


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "spans.jsonl").touch()
    return path


def test_every_receiver_hears_of_it(tmp_path, file, service):
    spans, [address] = [], free_addresses(1)

    def otlp(got):
        spans.extend(TracesData.FromString(got.body).resource_spans[0].scope_spans[0].spans)
        return Answer()

    def counted():
        return [x for x in scraped(address)[1] if x.name == "agentidem_retractions_total"]

    service.routes["/otlp"] = otlp
    receivers = ("--webhook", service.url, "--otlp", f"{service.url}/otlp", "--metrics", address)
    append(file, op("UNKNOWN", at=0, trace=7))
    with watching(tmp_path, file, *receivers, "--grace", "0", "--json"):
        wait_until(lambda: service.effects and spans, "the alert")
        append(file, probe(1, at=5, trace=7))
        wait_until(lambda: service.effects[1:] and spans[1:] and counted(), "the retraction")
        [metric] = counted()
    assert (metric.value, metric.labels["code"]) == (1, "unknown_outcome")

    alert, body = alerts(service)
    [finding], [retraction] = alert["findings"], body["retractions"]
    assert (body["findings"], body["group"]["severity"]) == ([], "INFO")
    assert body["text"].startswith("Taken back: unknown_outcome of refund(p1)\n")
    assert "a probe found 1 effect" in body["text"]
    assert retraction["retracted_alerts"] == [finding["alert_id"]]
    assert retraction["retracted_fingerprint"] == finding["fingerprint"]

    printed = [json.loads(x) for x in (tmp_path / "out").read_text().splitlines()]
    assert printed == [finding, retraction]
    assert (retraction["code"], retraction["severity"]) == ("retraction", "INFO")

    first, second = spans
    fields = {x.key.removeprefix("agentidem.finding."): x.value for x in second.attributes}
    assert (second.name, second.trace_id) == ("finding retraction", first.trace_id)
    assert fields["retracted_alerts"].array_value.values[0].string_value == finding["alert_id"]


def test_it_follows_its_alert_across_a_kill_and_a_run_without_the_receiver(tmp_path, file, service):
    released = threading.Event()
    service.routes["/"] = lambda got: (released.wait(60), Answer(503))[-1]
    append(file, op("UNKNOWN", at=0))
    with watching(tmp_path, file, "--webhook", service.url, "--grace", "0"):
        wait_until(lambda: service.got, "the first send")
    released.set()
    append(file, probe(1, at=5))
    assert analyze(file, state=tmp_path / "state.db", grace=0).retractions
    service.spoil = [404, 404, None, "drop"]
    with watching(tmp_path, file, "--webhook", f"{service.url}/again", "--grace", "0"):
        wait_until(lambda: len(service.got) == 6, "both, each more than once")
    keys = [each.headers["idempotency-key"] for each in service.got]
    assert keys == [keys[0]] * 4 + [keys[4]] * 2 and keys[0] != keys[4]
    assert ["retractions" in each for each in alerts(service)] == [False, True]


def test_a_receiver_that_was_not_told_hears_nothing(tmp_path, file, service):
    append(file, op("UNKNOWN", at=0))
    analyze(file, state=tmp_path / "state.db", grace=0)
    append(file, probe(1, at=5))
    with watching(tmp_path, file, "--webhook", service.url, "--grace", "0"):
        wait_until(lambda: "INFO retraction" in (tmp_path / "out").read_text(), "the retraction")
        append(file, *twice("p2"))
        wait_until(lambda: service.effects, "a later alert")
    assert alerted(service) == ["p2"] and len(service.got) == 1


class Receiver(Webhook):
    """Composes as the webhook does, and fails as it is told to."""

    def __init__(self):
        super().__init__("http://127.0.0.1:1")
        self.failure, self.taken = None, []

    def groups(self, topic, alerts):
        return [alerts]

    def send(self, message):
        if self.failure:
            raise NotTaken("down", self.failure)
        self.taken += ((each.finding.code, each.key) for each in message.alerts)


@pytest.fixture
def step(tmp_path, file, monkeypatch):
    """One turn of the loop. Gives the codes of all that the receiver has taken."""
    monkeypatch.setattr("agentidem_analyzer.watch.alerts._SHORTEST_PAUSE", 0)
    with open_state(tmp_path / "state.db", Job(), grace=0, retain=10**15) as state:
        queue, findings = Queue(state, receiver := Receiver(), lambda _: None), state.findings
        monkeypatch.setattr("agentidem_analyzer.watch.alerts._SECONDS_FOR_SENDING", 0.05)

        def step(*spans, failure=None):
            append(file, *spans)
            state.read([str(file)], [], None)
            with state.transaction():
                findings.mark_as_told(news := findings.news(), news, ["webhook"])
                queue.add(news)
                findings.mark_as_retracted(findings.retractions())
            receiver.failure, failures = failure, []
            queue._warn = failures.append
            wait_until(lambda: queue.deliver() or failures or not undelivered(state), "a try")
            wait_until(lambda: all(x.done() for x in queue._sending.values()), "its end")
            assert len({key for _, key in receiver.taken}) == len(receiver.taken)
            return [code for code, _ in receiver.taken]

        yield step


def member(index):
    return op(kind="READ", invocation__id="i", index=index, at=index)


GAP, BACK = "incomplete_evidence", "retraction"


def test_an_alert_that_cannot_have_been_seen_is_dropped_and_no_other(step):
    step(member(0), op(kind="READ", invocation__id="j", index=0), failure=Failure.UNREACHABLE)
    assert step(seal("i", 1, at=0)) == [GAP]


def test_one_that_may_have_been_seen_is_sent_and_taken_back(step):
    step(member(0), failure=Failure.UNCLEAR)
    assert step(seal("i", 1, at=0)) == [GAP, BACK]


def test_one_that_comes_back_is_another_alert(step):
    step(seal("i", 1, at=0))
    step(member(0))
    assert step(seal("i", 2, at=0)) == [GAP, BACK, GAP]
    assert step(member(1)) == [GAP, BACK, GAP, BACK]


@pytest.mark.parametrize("failure", [Failure.UNREACHABLE, Failure.UNCLEAR])
def test_a_retraction_is_not_sent_once_its_finding_is_back(step, failure):
    step(seal("i", 1, at=0))
    step(member(0), failure=failure)
    assert step(seal("i", 2, at=0)) == [GAP, GAP]


def test_the_first_alert_is_taken_back_though_the_second_is_dropped(step):
    step(seal("i", 1, at=0))
    step(member(0), failure=Failure.UNREACHABLE)
    step(seal("i", 2, at=0), failure=Failure.UNREACHABLE)
    assert step(member(1)) == [GAP, BACK]
