"""Spans that are really lost: to a kill, to a full queue and to sampling."""

import asyncio
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

from agentidem_analyzer import analyze
from agentidem_otel import (
    KeepOperationsSampler,
    WriteInProbeError,
    invocation,
    probing,
    read,
    record_approval,
    record_probe,
    write,
)
from support import codes, ours, python, script

pay = write(name="pay", identity=lambda number: number)(lambda number: None)

KILLED = """
import os, signal, sys
from agentidem_otel import configure, write
configure(file="spans.jsonl")
@write(identity=lambda payment: payment)
def refund(payment):
    with open("refunds", "a") as file:
        print(payment, file=file)
    if sys.argv[1] == "die":
        os.kill(os.getpid(), signal.SIGKILL)
refund("p1")
"""


def test_a_kill_inside_a_write_then_a_rerun_is_a_possible_duplicate(tmp_path):
    assert python("-c", KILLED, "die", cwd=tmp_path).returncode == -signal.SIGKILL
    assert python("-c", KILLED, "live", cwd=tmp_path).returncode == 0
    assert (tmp_path / "refunds").read_text() == "p1\np1\n"
    [finding] = analyze(tmp_path / "spans.jsonl").findings
    assert (finding.code, finding.cause) == ("possible_duplicate_write", "redelivery")


def test_processes_share_the_journal_under_any_sampling(tmp_path):
    source = """
        import os
        from agentidem_otel import configure, invocation, write
        configure(file="spans.jsonl", fsync=False)
        pay = write(capture=True)(lambda process, number, padding: None)
        os.fork(), os.fork()
        for number in range(100):
            with invocation("job"):
                pay(os.getpid(), number, "x" * 6000)
    """
    script(source, cwd=tmp_path, env={"OTEL_TRACES_SAMPLER": "always_off"})
    report = analyze(tmp_path / "spans.jsonl")
    assert (report.safety, report.evidence, report.counts.writes) == ("safe", "complete", 400)


def assert_missing_is_counted(spans):
    kept = sorted(int(ours(span)["identity"]) for span in spans)
    [finding] = analyze(spans).findings
    assert finding.code == "incomplete_evidence"
    assert finding.missing == kept[-1] - kept[0] + 1 - len(kept) > 0


def test_a_full_queue_shows_as_a_gap(use_provider):
    entered, release = threading.Event(), threading.Event()

    class Slow(InMemorySpanExporter):
        def export(self, spans):
            entered.set()
            release.wait()
            return super().export(spans)

    use_provider(provider := TracerProvider())
    provider.add_span_processor(BatchSpanProcessor(slow := Slow(), 8, max_export_batch_size=4))
    for number in range(100):
        pay(number)
        if number == 4:
            entered.wait()
    release.set()
    provider.shutdown()
    assert_missing_is_counted(slow.get_finished_spans())


def test_head_sampling_shows_as_gaps(use_provider):
    exporter = use_provider(TracerProvider(sampler=ParentBasedTraceIdRatio(0.1)))
    random.seed(1)
    for number in range(300):
        pay(number)
    assert_missing_is_counted(exporter.get_finished_spans())


def test_our_sampler_keeps_every_write_and_still_samples_the_rest(use_provider):
    provider = TracerProvider(sampler=KeepOperationsSampler(ParentBasedTraceIdRatio(0.1)))
    exporter = use_provider(provider)
    random.seed(1)
    for number in range(300):
        with invocation("job"), provider.get_tracer("app").start_as_current_span("model"):
            pay(number)
    report = analyze(exporter.get_finished_spans())
    assert (report.safety, report.counts.writes) == ("safe", 300)
    assert 0 < sum(span.name == "model" for span in exporter.get_finished_spans()) < 60


def test_a_write_is_refused_while_probing(world):
    with probing():
        assert read(lambda: 1)() == 1
        with pytest.raises(WriteInProbeError):
            write(world.make)("a")
    assert world.effects == []


def test_probes_and_approvals_take_a_place_in_the_invocation(spans):
    with invocation("job"):
        record_approval("pay", 1, approved=False)
        pay(1)
        record_probe("pay", 1, 1, settled=True)
    assert [ours(span).get("index") for span in spans()] == [0, 1, 2, None]
    assert codes(analyze(spans())) == ["denied_write_executed"]


def test_the_close_waits_for_owned_work(spans):
    with ThreadPoolExecutor() as pool, invocation("job") as inv:
        work = inv.own(pool.submit(time.sleep, 0.05))
    assert work.done()
    assert analyze(spans()).safe


async def test_owned_work_that_never_settles(spans):
    async with invocation("job", settle_timeout=0.01) as inv:
        task = inv.own(asyncio.create_task(asyncio.Event().wait()))
    task.cancel()
    assert codes(analyze(spans())) == ["unsettled_work"]
