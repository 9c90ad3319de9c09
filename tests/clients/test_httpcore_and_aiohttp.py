"""What holds for both hooks, through every client that they serve."""

import gzip
import io
import itertools
import json
import re
import socket
import ssl
import threading
from contextlib import nullcontext, suppress

import anyio
import pytest
import trustme
from opentelemetry.instrumentation import aiohttp_client, httpx

from agentidem_analyzer import test_agent
from agentidem_otel.channels import messages
from agentidem_otel.channels.http import HTTP, Http
from agentidem_otel.recording.send import recorded
from clients.drivers import DRIVERS, hooks
from loopback import DROP, Answer, Service
from support import codes, ours, script

REFUND = {"payment": "p1", "note": "for Ada Lovelace"}
JSON = {"Content-Type": "application/json"}
LARGE = bytes(range(256)) * 6000
BODIES = {
    "json": lambda: {"json": REFUND},
    "form": lambda: {"data": REFUND},
    "bytes": lambda: {"content": b"\x00\xff"},
    "large": lambda: {"pieces": [LARGE, b"end"]},
    "pieces": lambda: {"pieces": [b'{"payment":', b'"p1"}']},
    "file": lambda: {"file": io.BytesIO(b"a receipt")},
}


@pytest.fixture(params=DRIVERS, ids=lambda driver: driver.name)
def driver(request):
    return request.param


def refund(service, path="/refunds", **more):
    return lambda client: client.fetch("POST", service.url + path, json=REFUND, **more)


def same_with_hooks(driver, service, scenario, **settings):
    """Run it without hooks and with them, and give what the app got both times."""
    seen = []
    for switch in (nullcontext, hooks):
        service.reset()
        with switch():
            result = driver.run(scenario, **settings)
        # A multipart boundary is random.
        seen.append((result, re.sub(r"[0-9a-f]{32}", "", repr(service.got))))
    assert seen[0] == seen[1]
    return seen[1][0]


def outcomes(spans):
    return [(ours(span)["status"], ours(span).get("effect_id")) for span in spans()]


def under_test(driver, service, scenario, *cases, settings=None, **options):
    def agent():
        driver.run(scenario, **settings or {})

    return test_agent(agent, reset=service.reset, cases=cases, **options)


def test_bodies_go_out_unchanged_and_each_has_an_identity_of_its_own(driver, service, spans):
    async def scenario(client):
        url = f"{service.url}/refunds?a=1"
        return [await client.fetch("POST", url, **body()) for body in [*BODIES.values()] * 2]

    same_with_hooks(driver, service, scenario)
    assert outcomes(spans) == [("SUCCESS", f"re_{n}") for n in range(1, 13)]
    identities = [ours(span)["identity_hash"] for span in spans()]
    assert identities[:6] == identities[6:]
    assert len(set(identities[1:6])) == 5  # the form has the same fields as the JSON


def test_replies_arrive_unchanged_and_give_their_ids(driver, service, spans):
    packed, gzipped = gzip.compress(b'{"id": "re_9"}'), JSON | {"Content-Encoding": "gzip"}
    service.routes = {
        "/gzip": lambda got: Answer(200, packed, gzipped),
        "/chunks": lambda got: Answer(200, iter([packed[:12], packed[12:]]), gzipped),
        "/large": lambda got: Answer(200, LARGE, JSON),
        "/empty": lambda got: Answer(204),
        "/refused": lambda got: Answer(402, {"id": "err_1"}),
    }

    async def scenario(client):
        return [await refund(service, path)(client) for path in service.routes]

    same_with_hooks(driver, service, scenario)
    made, nothing = ("SUCCESS", "re_9"), ("SUCCESS", None)
    assert outcomes(spans) == [made, made, nothing, nothing, ("FAILED", None)]


def test_events_reach_the_app_one_by_one(driver, service, spans):
    taken = threading.Semaphore(0)
    events = [b'data: {"step": 1}\n\n', b'data: {"id": "job_7"}\n\n']

    def one_by_one():
        for event in events:
            yield event
            assert taken.acquire(timeout=60)

    async def scenario(client):
        got = []
        async with client.stream("POST", f"{service.url}/jobs") as response:
            async for piece in response.pieces:
                got.append(piece)
                taken.release()
        return got

    service.routes["/jobs"] = lambda _: Answer(
        200, one_by_one(), {"Content-Type": "text/event-stream"}
    )
    assert same_with_hooks(driver, service, scenario) == events
    assert outcomes(spans) == [("SUCCESS", "job_7")]


def test_each_hop_of_a_redirect_is_a_send_on_the_one_connection(driver, service, spans):
    threads = set()

    def hop(answer):
        return lambda got: threads.add(threading.current_thread()) or answer

    service.routes["/old"] = hop(Answer(307, headers={"Location": "/refunds"}))
    service.routes["/refunds"] = hop(Answer(body={"id": "re_1"}))
    same_with_hooks(driver, service, refund(service, "/old"))
    assert outcomes(spans) == [("FAILED", None), ("SUCCESS", "re_1")]
    assert len(threads) == 2  # the service has one for each connection


def test_real_failures_are_told_apart(driver, service, spans):
    def cut_short():
        yield b'{"id":'
        raise OSError

    service.routes["/drop"] = lambda got: DROP
    service.routes["/cut"] = lambda got: Answer(200, cut_short(), JSON | {"Connection": "close"})

    async def scenario(client):
        errors = []
        for url in (nobody, f"{service.url}/drop", f"{service.url}/cut"):
            with pytest.raises(client.error) as caught:
                await client.fetch("POST", url, json=REFUND)
            errors.append(caught.type)
        return errors

    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        nobody = f"http://127.0.0.1:{unheard.getsockname()[1]}/refunds"
        same_with_hooks(driver, service, scenario)
    told = [(ours(span)["status"], ours(span)["observation"]) for span in spans()]
    assert told == [("FAILED", "FAILED"), ("UNKNOWN", "LOST"), ("SUCCESS", "LOST")]


@pytest.mark.parametrize("driver", [d for d in DRIVERS if d.is_async], ids=lambda d: d.name)
@pytest.mark.parametrize("status", ["UNKNOWN", "SUCCESS"])
def test_a_cancelled_send_ends_and_frees_its_connection(driver, service, spans, status):
    is_waiting, is_over = threading.Event(), threading.Event()

    def never_finished():
        yield b"{"
        is_over.wait(60)

    def slow(got):
        if status == "SUCCESS":
            return Answer(200, never_finished(), JSON)
        is_waiting.set()
        is_over.wait(60)
        return DROP

    async def call(client):
        async with client.stream("POST", f"{service.url}/slow") as response:
            is_waiting.set()
            await response.read()

    async def scenario(client):
        is_waiting.clear()
        async with anyio.create_task_group() as group:
            group.start_soon(call, client)
            await anyio.to_thread.run_sync(is_waiting.wait, 60)
            group.cancel_scope.cancel()
        return await refund(service)(client)

    service.routes["/slow"] = slow
    same_with_hooks(driver, service, scenario, connections=1)
    is_over.set()
    assert outcomes(spans) == [(status, None), ("SUCCESS", "re_1")]


def test_a_reply_that_is_closed_unread_ends_its_send(driver, service, spans):
    is_over = threading.Event()
    service.routes["/slow"] = lambda got: Answer(200, (b"{" for _ in [0] if is_over.wait(60)), JSON)

    async def scenario(client):
        async with client.stream("POST", f"{service.url}/slow") as response:
            pass
        return response.status, [ours(span)["observation"] for span in spans()]

    with hooks():
        assert driver.run(scenario) == (200, ["RECEIVED"])
    is_over.set()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Http, "describe"),
        (recorded, "start_span"),
        (Http, "outcome_of"),
        (Http, "read"),
        (recorded, "end_span"),
        (messages.Body, "add"),
    ],
)
def test_a_failure_of_ours_breaks_no_call(driver, service, spans, monkeypatch, owner, name):
    calls = []
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or 1 / 0)
    url = f"{service.url}/refunds"
    got = same_with_hooks(driver, service, lambda c: c.fetch("POST", url, **BODIES["pieces"]()))
    assert json.loads(got[2]) == {"id": "re_1"}
    assert calls


def test_no_header_or_body_is_exported_without_capture(driver, service, spans, monkeypatch):
    service.routes["/refunds"] = lambda got: Answer(200, {"id": "re_1", "to": "Ada"}, {"X": "Ada"})
    scenario = refund(service, "/refunds?who=Ada", headers={"X-Who": "Ada", "Idempotency-Key": "k"})
    with hooks():
        driver.run(scenario)
        monkeypatch.setenv("AGENTIDEM_CAPTURE", "true")
        driver.run(scenario)
    plain, captured = spans()
    assert ours(plain)["idempotency_key"] == "k"
    assert "Ada" not in plain.to_json()
    assert "Ada Lovelace" in captured.to_json()


@pytest.mark.parametrize("on", ["ours theirs", "theirs ours"])
@pytest.mark.parametrize("first_off", ["ours", "theirs"])
def test_beside_the_contrib_instrumentation(driver, service, spans, on, first_off):
    contrib = {
        "aiohttp": aiohttp_client.AioHttpClientInstrumentor,
        "httpx": httpx.HTTPXClientInstrumentor,
        "httpx2": httpx.HTTPX2ClientInstrumentor,
    }[driver.name.partition("-")[0]]()
    switch = hooks()
    starts = {"ours": switch.__enter__, "theirs": contrib.instrument}
    stops = {"ours": lambda: switch.__exit__(None, None, None), "theirs": contrib.uninstrument}

    def recorders():
        before = len(spans())
        driver.run(refund(service))
        return sorted("ours" if "effect_id" in ours(s) else "theirs" for s in spans()[before:])

    for name in on.split():
        starts[name]()
    try:
        assert recorders() == ["ours", "theirs"]
        assert "traceparent" in service.got[0].headers
        stops.pop(first_off)()
        assert recorders() == list(stops)
    finally:
        for stop in stops.values():
            stop()
    assert recorders() == []


def test_libraries_imported_later_are_hooked_and_then_restored(service):
    printed = script(f"""
        import asyncio, sys
        from opentelemetry import trace
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
        from agentidem_otel import instrument_clients, uninstrument_clients

        class Printer(SpanProcessor):
            def on_end(self, span):
                print(span.name)

        trace.set_tracer_provider(TracerProvider())
        trace.get_tracer_provider().add_span_processor(Printer())
        instrument_clients()
        assert not sys.modules.keys() & {{"aiohttp", "httpcore", "httpcore2"}}
        import aiohttp, httpcore, httpcore2

        async def main():
            async with aiohttp.request("POST", "{service.url}/c") as response:
                await response.read()

        httpcore.request("POST", "{service.url}/a")
        httpcore2.request("POST", "{service.url}/b")
        asyncio.run(main())
        places = [(aiohttp.ClientSession, "_request"), (aiohttp.ClientRequest, "send")]
        del places[hasattr(aiohttp, "ClientMiddlewareType")]
        for core in (httpcore, httpcore2):
            places.append((core.ConnectionPool, "handle_request"))
            places.append((core.AsyncConnectionPool, "handle_async_request"))
        originals = [getattr(*place).__wrapped__ for place in places]
        uninstrument_clients()
        assert [getattr(*place) for place in places] == originals
    """)
    assert printed.splitlines() == ["POST /a", "POST /b", "POST /c"]


@pytest.mark.parametrize("failure", HTTP.failures + HTTP.rare_failures)
@pytest.mark.parametrize("scenario", ["before_operation_failure", "lost_acknowledgement"])
def test_a_fault_is_the_librarys_own_error_or_response(driver, service, scenario, failure):
    if (scenario, failure) == ("lost_acknowledgement", "429"):
        scenario = "outage"
    seen = []

    async def agent(client):
        seen.clear()
        for _ in range(2):
            try:
                status, _, body = await refund(service)(client)
            except client.error as error:
                seen.append(type(error))
                continue
            if status == 200:
                return
            seen.append(status)
            assert str(status).encode() in body

    case = f"{scenario}@POST%20/refunds+error={failure}"
    report = under_test(driver, service, agent, case, settings={"connections": 1})
    assert seen == [driver.errors.get(failure) or int(failure)]
    assert len(service.got) == (2 if scenario == "lost_acknowledgement" else 1)
    assert ("duplicate_write" in codes(report)) == (len(service.effects) == 2)


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def tls(authority):
    """A service that speaks TLS, and the settings of a client that trusts it."""
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    service = Service(tls=server)
    yield service, {"tls": client}
    service.close()


def test_tls_is_unchanged(driver, tls, spans):
    service, settings = tls
    same_with_hooks(driver, service, refund(service), **settings)
    assert outcomes(spans) == [("SUCCESS", "re_1")]


@pytest.mark.parametrize("scenario", ["late_commit", "duplicate_request"])
@pytest.mark.parametrize("key", [{}, {"Idempotency-Key": "refund-p1"}], ids=["no key", "key"])
def test_a_request_that_we_send_again_is_the_same_request(driver, tls, scenario, key):
    service, settings = tls

    async def agent(client):
        for _ in range(2):
            with suppress(client.error):
                if (await refund(service, headers=key)(client))[0] == 200:
                    break

    report = under_test(driver, service, agent, f"{scenario}@POST%20/refunds", settings=settings)
    first, second = service.got
    assert first == second
    assert len(service.effects) == (1 if key else 2)
    assert ("duplicate_write" in codes(report)) == (not key)


def test_a_late_request_lands_after_its_client_has_closed(driver, service):
    async def agent(client):
        with suppress(client.error):
            await refund(service)(client)

    under_test(driver, service, agent, "late_commit@POST%20/refunds")
    assert [json.loads(body) for _, body in service.effects] == [REFUND]


def test_a_refusal_that_a_fault_has_read_still_reaches_the_app(driver, service):
    runs, got = itertools.count(), []
    service.routes["/refunds"] = lambda _: Answer(402 if next(runs) else 200, {"error": "no"})

    async def agent(client):
        got.append(await refund(service)(client))

    under_test(driver, service, agent, "lost_acknowledgement@POST%20/refunds")
    assert (got[-1][0], got[-1][2]) == (402, b'{"error": "no"}')


@pytest.mark.parametrize("form", ["plain", "gzip", "events"])
def test_a_models_reply_is_replayed(driver, service, form):
    asked, got = [], []

    def model(_):
        asked.append(text := b'{"answer": %d}' % len(asked))
        if form == "events":
            events = iter([b"data: %s\n\n" % text, b"data: [DONE]\n\n"])
            return Answer(200, events, {"Content-Type": "text/event-stream"})
        if form == "gzip":
            return Answer(200, gzip.compress(text), JSON | {"Content-Encoding": "gzip"})
        return Answer(200, text, JSON)

    async def agent(client):
        status, headers, body = await refund(service, "/v1/chat/completions")(client)
        got.append((status, headers["content-type"], body))
        with suppress(client.error):
            await refund(service)(client)

    service.routes["/v1/chat/completions"] = model
    case = "lost_acknowledgement@POST%20/refunds"
    report = under_test(driver, service, agent, case, replay_model=True)
    assert len(asked) == len(set(got)) == 1
    assert asked[0] in got[0][2]
    assert report.coverage.model_calls_replayed == len(got) - 1 > 0
