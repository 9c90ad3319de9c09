"""An event loop runs on while the disk is blocked or data is large, and no evidence is lost."""

import asyncio
import gzip
import json
import os
import signal
import threading
from contextlib import suppress

import aiohttp
import anyio
import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider

from agentidem_analyzer import analyze
from agentidem_otel import attributes as attr
from agentidem_otel import instrument_clients, invocation, uninstrument_clients, write
from agentidem_otel.channels.http import Http
from agentidem_otel.contract.masking import credentials, values
from agentidem_otel.export import journal as journal_module
from agentidem_otel.export.journal import Journal
from agentidem_otel.export.shared_file import OpenFile, SharedFile
from agentidem_otel.integrations._hook import Hook
from agentidem_otel.recording import attempt
from agentidem_otel.recording import spans as recording_spans
from agentidem_otel.recording.background import finish_jobs
from loopback import Answer
from support import codes, ours, python, script

DEADLINE = 120


@pytest.fixture
def hooks():
    instrument_clients(write=())
    yield
    uninstrument_clients()


@pytest.fixture
def journal(use_provider, tmp_path, hooks):
    use_provider(provider := TracerProvider(shutdown_on_exit=False))
    provider.add_span_processor(Journal(path := tmp_path / "spans.jsonl", fsync=True))
    provider.path = path
    yield provider
    provider.shutdown()


class Gate:
    """Stops each call of a method until it is opened. On the loop's thread, that is a failure."""

    def __init__(self, monkeypatch, owner, name):
        self.calls, self.open = 0, threading.Event()
        real, loops_thread = getattr(owner, name), threading.current_thread()

        def gated(*args, **kwargs):
            self.calls += 1
            if not self.open.is_set() and threading.current_thread() is loops_thread:
                pytest.fail(f"{name} was called on the event loop")
            self.open.wait(DEADLINE)
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, gated)

    async def reached(self):
        with anyio.fail_after(DEADLINE):
            while not self.calls:
                await anyio.sleep(0.001)
        for _ in range(20):  # time for a write to go out, if it were not waiting
            await anyio.sleep(0.001)


async def by_httpx(url, body=b"{}", **headers):
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=DEADLINE) as client:
        return (await client.post(url, content=body, headers=headers)).content


async def by_aiohttp(url, body=b"{}", **headers):
    async with aiohttp.ClientSession() as session:
        reply = await session.post(url, data=body, headers=headers)
        return await reply.read()


def by_blocking_httpx(url, body, **headers):
    httpx.post(url, content=body, headers=headers, trust_env=False, verify=False, timeout=DEADLINE)


async def by_hook(url):
    await Hook("test", write=["refund"]).run_async("refund", {"id": 1}, lambda: by_httpx(url))


by_write = write(by_httpx, name="refund")


@pytest.mark.parametrize(("owner", "name"), [(SharedFile, "append"), (OpenFile, "sync")])
@pytest.mark.parametrize(
    ("send", "backend"),
    [*((x, "asyncio") for x in (by_httpx, by_aiohttp, by_write, by_hook)), (by_write, "trio")],
)
def test_a_write_waits_for_its_record_and_the_loop_does_not(
    journal, service, monkeypatch, owner, name, send, backend
):
    gate = Gate(monkeypatch, owner, name)

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(send, service.url)
            await gate.reached()
            with invocation("another"):
                journal.get_tracer("other").start_span("chat").end()
            assert service.got == []
            gate.open.set()

    anyio.run(main, backend=backend)
    assert journal.force_flush()
    report = analyze(journal.path)
    assert (len(service.effects), report.counts.writes, report.safety) == (1, 1, "safe")


async def test_writes_that_wait_together_share_one_fsync(journal, monkeypatch):
    @write(identity=lambda number: number)
    async def pay(number):
        assert f'"stringValue":"{number}"' in journal.path.read_text()

    (gate := Gate(monkeypatch, OpenFile, "sync")).open.set()
    await asyncio.gather(*map(pay, range(20)))
    assert gate.calls == 1


@pytest.mark.parametrize("send", [by_httpx, by_aiohttp, by_write])
async def test_a_write_that_is_cancelled_while_it_waits_has_failed(
    journal, service, monkeypatch, send
):
    gate = Gate(monkeypatch, SharedFile, "append")
    task = asyncio.create_task(send(service.url))
    await gate.reached()
    task.cancel()
    await asyncio.wait([task])
    gate.open.set()
    await send(service.url)
    journal.force_flush()
    assert (len(service.effects), analyze(journal.path).safety) == (1, "safe")


async def test_a_blocking_write_on_a_loops_thread_is_saved_when_it_returns(journal):
    with invocation("job"):
        write(name="pay", identity=lambda: 1)(lambda: None)()
        assert len(journal.path.read_text().splitlines()) == 2
    assert len(journal.path.read_text().splitlines()) == 3


async def test_spans_that_a_stalled_disk_has_no_room_for_are_missed(journal, monkeypatch):
    monkeypatch.setattr(journal_module, "_MAX_QUEUED", 3)
    gate, tracer = Gate(monkeypatch, SharedFile, "append"), journal.get_tracer("other")
    tracer.start_span("first").end()
    await gate.reached()
    for _ in range(10):
        tracer.start_span("tool").end()
    gate.open.set()
    journal.force_flush()
    assert [x.missing for x in analyze(journal.path).findings if x.missing] == [7]


async def test_an_error_is_masked_by_what_was_known_when_it_was_raised(journal, monkeypatch):
    gate, tracer = Gate(monkeypatch, SharedFile, "append"), journal.get_tracer("other")
    tracer.start_span("first").end()
    await gate.reached()
    values.remember_carried([carried := "Zq8xK2mVb7TnR4wY"])
    values.latest_requests.append(
        credentials.Sent("/", {"x-sig": (sent := "Lp3vB9cXw1QeT6uJ")}, None)
    )
    with suppress(ValueError), tracer.start_as_current_span("tool"):
        raise ValueError(f"neither {carried} nor {sent} will do")
    values.forget()
    gate.open.set()
    journal.force_flush()
    text = journal.path.read_text()
    assert ("will do" in text, carried in text, sent in text) == (True, False, False)


ROWS = {"rows": [{"id": f"r{n}", "price": n / 4, "é": None} for n in range(2000)], "a": 1.0}
LARGE = json.dumps(ROWS).encode()


async def in_pieces():
    yield LARGE[:9]
    yield LARGE[9:]


def meaning(span):
    return {
        k: v for k, v in span.attributes.items() if not k.startswith(("code", "agentidem.ledger"))
    }


@pytest.mark.parametrize("send", [by_httpx, by_aiohttp])
@pytest.mark.parametrize("form", ["plain", "gzip", "stream"])
async def test_large_bodies_are_read_off_the_loop_and_mean_the_same(
    spans, hooks, service, monkeypatch, send, form
):
    headers = {"Content-Encoding": "gzip"} if form == "gzip" else {}
    pack = gzip.compress if headers else bytes
    reply = pack(json.dumps({"id": "re_1", "count": 2} | ROWS).encode())
    service.routes["/"] = lambda _: Answer(
        200, reply, {"Content-Type": "application/json"} | headers
    )
    by_blocking_httpx(service.url, pack(LARGE), **headers)
    threads, describe, read = [], Http.describe, Http.read

    def noting(function):
        def noted(channel, ask, *args, **kwargs):
            threads.extend([threading.current_thread()] if ask.body else [])
            return function(channel, ask, *args, **kwargs)

        return noted

    monkeypatch.setattr(Http, "describe", noting(describe))
    monkeypatch.setattr(Http, "read", noting(read))
    await send(service.url, in_pieces() if form == "stream" else pack(LARGE), **headers)
    blocking, awaited = map(meaning, spans())
    assert (awaited, awaited[attr.EFFECT_ID]) == (blocking, "re_1")
    assert len(threads) == 2
    assert threading.current_thread() not in threads


async def test_large_arguments_and_results_are_captured_off_the_loop(spans, monkeypatch):
    async def save(document):
        return document

    write(lambda document: document, name="save", capture=True)(ROWS)
    gate = Gate(monkeypatch, attempt, "capture")
    task = asyncio.create_task(write(save, name="save", capture=True)(ROWS))
    await gate.reached()
    gate.open.set()
    assert await task is ROWS
    finish_jobs()
    blocking, awaited = map(meaning, spans())
    assert (awaited, attr.RESULT in awaited, gate.calls) == (blocking, True, 2)


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_an_error_is_printed_off_the_loop_and_always_recorded(
    use_provider, monkeypatch, is_cancelled
):
    exporter, gate = (
        use_provider(TracerProvider()),
        Gate(monkeypatch, recording_spans, "stack_trace"),
    )

    @write(identity=lambda: 1)
    async def pay():
        raise TimeoutError("no reply")

    task = asyncio.create_task(pay())
    await gate.reached()
    if is_cancelled:
        task.cancel()
    gate.open.set()
    await asyncio.gather(task, return_exceptions=True)
    [span] = exporter.get_finished_spans()
    assert (ours(span)["status"], span.status.description) == ("UNKNOWN", "TimeoutError: no reply")


APP = """
import asyncio, multiprocessing, os, sys, threading, httpx
from agentidem_otel import configure, invocation, write
from agentidem_otel.export.shared_file import SharedFile
configure(file="spans.jsonl")
async def post():
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=None) as client:
        await client.post(sys.argv[1], json={"payment": "p1"}, headers={"pid": str(os.getpid())})
@write(identity=lambda payment: payment)
async def refund(payment):
    await post()
@write(identity=lambda payment: payment)
async def refund_thrice(payment):
    await post(), await post(), await post()
"""


def kill_at(service, count):
    def perform(got):
        made = service.perform(got)
        if len(service.effects) == count:
            os.kill(int(got.headers["pid"]), signal.SIGKILL)
        return Answer(body={"id": made})

    service.routes["/"] = perform


@pytest.mark.parametrize("call", ["post()", "refund('p1')"])
def test_a_kill_inside_an_async_write_leaves_the_doubt(service, tmp_path, call):
    kill_at(service, 1)
    for status in (-signal.SIGKILL, 0):
        done = python("-c", f"{APP}asyncio.run({call})", service.url, cwd=tmp_path)
        assert done.returncode == status, done.stderr
    assert len(service.effects) == 2
    assert "possible_duplicate_write" in codes(analyze(tmp_path / "spans.jsonl"))


def test_a_kill_loses_no_earlier_request_of_a_write_however_slow_the_disk(service, tmp_path):
    kill_at(service, 3)
    slow = """
import time
append = SharedFile.append
SharedFile.append = lambda *given: time.sleep(0.1) or append(*given)
asyncio.run(refund_thrice("p1"))
"""
    assert python("-c", APP + slow, service.url, cwd=tmp_path).returncode == -signal.SIGKILL
    text = (tmp_path / "spans.jsonl").read_text()
    assert ('"re_1"' in text, '"re_2"' in text) == (True, True)
    assert analyze(tmp_path / "spans.jsonl").safety != "safe"


def test_an_exit_and_a_forked_child_save_all_that_is_queued(tmp_path):
    source = """
import time
append = SharedFile.append
SharedFile.append = lambda *given: time.sleep(0.1) or append(*given)
@write(identity=lambda number: number, capture=True)
async def pay(number):
    return "large " * 1000
async def job(number):
    with invocation("job"):
        await pay(number)
asyncio.run(job(1))
child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(job(2)))
child.start(), child.join()
asyncio.run(job(3))
"""
    script(APP + source, cwd=tmp_path)
    report = analyze(path := tmp_path / "spans.jsonl")
    assert (report.safety, report.counts.writes, report.findings) == ("safe", 3, [])
    assert len(path.read_text().splitlines()) == 9


def test_a_program_finds_its_async_writes_in_its_own_journal(tmp_path):
    source = """
import asyncio, pathlib
from agentidem_analyzer import analyze
from agentidem_otel import configure, invocation, write

configure(file="journal")

@write
async def refund(): ...

async def main():
    async with invocation():
        await refund()
    print(pathlib.Path("journal").read_text().count("\\n"))
    await refund()
    print(analyze("journal").safety)

asyncio.run(main())
"""
    assert python("-c", source, cwd=tmp_path).stdout.split() == ["3", "unsafe"]
