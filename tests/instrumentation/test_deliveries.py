"""What the instrumentor makes of a request, with no framework. `tests/integration` has those."""

import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import pytest
import wrapt
from opentelemetry import trace
from opentelemetry.instrumentation.utils import suppress_instrumentation

from agentidem_analyzer import analyze
from agentidem_otel import attributes as attr
from agentidem_otel import invocation, write
from agentidem_otel.auto import asgi, delivery, wsgi
from agentidem_otel.auto.delivery import current_delivery
from agentidem_otel.auto.instrumentor import AgentidemInstrumentor
from agentidem_otel.auto.webhooks import MAX_BODY, Webhooks
from agentidem_otel.catalogue import senders
from agentidem_otel.taps.patching import Patches
from support import codes

STRIPE = {"Stripe-Signature": "t=1,v1=0"}
refund = write(name="refund", identity=str)(lambda payment: None)


@pytest.fixture(autouse=True)
def instrumented(spans, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    AgentidemInstrumentor().instrument()
    yield
    if AgentidemInstrumentor().is_instrumented_by_opentelemetry:
        AgentidemInstrumentor().uninstrument()


def handle(work):
    if (current := current_delivery.get()) is not None:
        with current.handling():
            work()


def by_wsgi(headers, body=b"", work=lambda: None, *, method="POST", status=200, reads=True):
    def app(_self, environ, start_response):
        handle(lambda: [reads and got.extend(environ["wsgi.input"]), work()])
        start_response(f"{status} Any", [])
        return []

    got, environ = [], {"REQUEST_METHOD": method, "CONTENT_TYPE": "application/json"}
    environ |= {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in headers.items()}
    environ["wsgi.input"] = io.BytesIO(body)
    reply = wsgi.around(Webhooks(), app)(None, environ, lambda *_: None)
    getattr(reply, "close", lambda: None)()
    return b"".join(got)


def by_asgi(headers, body=b"", work=lambda: None, *, method="POST", status=200, reads=True):
    async def app(_self, _scope, receive, send):
        while reads and waiting:
            got.append((await receive())["body"])
        handle(work)
        await send({"type": "http.response.start", "status": status})

    async def receive():
        assert reads
        return {"type": "http.request", "body": waiting.pop(0), "more_body": bool(waiting)}

    async def send(_message):
        pass

    got, waiting = [], [body[:5], body[5:]]
    pairs = [
        (x.encode(), y.encode()) for x, y in {"content-type": "application/json", **headers}.items()
    ]
    scope = {"type": "http", "method": method, "path": "/", "headers": pairs}
    with pytest.raises(StopIteration):
        asgi.around(Webhooks(), app)(None, scope, receive, send).send(None)
    return b"".join(got)


either_way = pytest.mark.parametrize("post", [by_wsgi, by_asgi])


def sealed(spans):
    return [
        x.attributes.get(attr.DELIVERY_ID) for x in spans() if attr.OPERATION_COUNT in x.attributes
    ]


BY_SENDER = {
    "stripe": (STRIPE, {"data": {"id": "ch_1"}, "id": "7"}),
    "slack": ({"X-Slack-Signature": "v0=0"}, {"event_id": "7"}),
    "github": ({"X-GitHub-Delivery": "7"}, {"id": "8"}),
    "shopify": ({"X-Shopify-Webhook-Id": "8", "X-Shopify-Event-Id": "7"}, {}),
    "twilio": ({"I-Twilio-Idempotency-Token": "7"}, {}),
    "telegram": ({"X-Telegram-Bot-Api-Secret-Token": "s"}, {"update_id": 7}),
    "standard-webhooks": ({"svix-id": "7"}, {}),
}


@either_way
@pytest.mark.parametrize("sender", senders.entries())
def test_each_senders_id_is_found(post, sender, spans):
    headers, fields = BY_SENDER[sender]
    body = json.dumps(fields, indent=1).encode()
    assert post(headers, body, lambda: refund("a")) == body
    found = [(each.name, each.attributes[attr.DELIVERY_ID]) for each in spans()]
    assert found == [("refund", "7"), (f"{sender} webhook", "7")]


@either_way
@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({}, b'{"id": "an order, and no event"}'),
        (STRIPE, b'{"id": "cut'),
        (STRIPE, b'{"id": "\xff"}'),
        (STRIPE, b'{"id": null}'),
        (STRIPE, b'["id"]'),
        (STRIPE, b'{"a": ' + b"[" * 100_000),
        (STRIPE, b'{"id": "7", "a": "' + b"a" * MAX_BODY + b'"}'),
    ],
    ids=range(7),
)
def test_a_body_with_no_usable_id_reaches_the_app_as_it_is(post, headers, body, spans):
    assert (post(headers, body), sealed(spans)) == (body, [None])


@either_way
def test_a_body_that_the_app_does_not_read_is_not_read(post, spans):
    post(STRIPE, b'{"id": "7"}', reads=False)
    assert sealed(spans) == [None]


@either_way
def test_the_user_can_say_where_the_id_is(post, spans, monkeypatch):
    monkeypatch.setenv("AGENTIDEM_DELIVERY_ID", "header.X-Job, body.message.messageId")
    post({"X-Job": "6"})
    post({}, b'{"message": {"messageId": "7"}}')
    post(STRIPE, b'{"id": "8"}')
    assert sealed(spans) == ["6", "7", "8"]


@either_way
def test_a_get_is_a_delivery_only_with_an_id(post, spans):
    post({}, method="GET")
    post({"I-Twilio-Idempotency-Token": "7"}, method="GET")
    assert sealed(spans) == ["7"]


@either_way
@pytest.mark.parametrize(("status", "expected"), [(200, ["possible_duplicate_write"]), (503, [])])
def test_after_a_server_error_a_redelivery_may_do_the_rest(post, spans, status, expected):
    post({"webhook-id": "7"}, work=lambda: refund("a"), status=status)
    post({"webhook-id": "7"}, work=lambda: refund("b"))
    assert codes(analyze(spans())) == expected


def test_an_invocation_that_a_middleware_opened_is_the_only_one(spans):
    with invocation(delivery_id="its own"):
        by_wsgi({"webhook-id": "7"}, work=lambda: refund("a"))
    assert (sealed(spans), analyze(spans()).findings) == (["its own"], [])


def test_a_write_that_runs_as_the_reply_goes_is_waited_for(spans):
    began, answered = threading.Event(), threading.Event()
    slow = write(name="slow", identity=lambda: "a")(lambda: [began.set(), answered.wait()])
    with ThreadPoolExecutor(1) as pool:
        by_wsgi({"webhook-id": "7"}, work=lambda: [pool.submit(slow), began.wait()])
        assert sealed(spans) == []
        answered.set()
        pool.submit(refund, "of no delivery").result()
    assert [x.attributes.get(attr.DELIVERY_ID) for x in spans() if x.name == "refund"] == [None]
    assert (sealed(spans), analyze(spans()).findings) == (["7"], [])


@pytest.mark.parametrize("is_a_worker", [False, True])
def test_late_work_is_sealed_too_unless_it_is_a_workers(spans, monkeypatch, is_a_worker):
    answered = threading.Event()
    thread = threading.Thread(target=lambda: [answered.wait(), refund("a"), refund("b")])
    by_wsgi({"webhook-id": "7"}, work=thread.start)
    if is_a_worker:
        monkeypatch.setattr(delivery, "LATE_WORK_LIMIT", -1)
    answered.set()
    thread.join()
    ids = {x.attributes.get(attr.DELIVERY_ID) for x in spans() if x.name == "refund"}
    assert (ids, analyze(spans()).findings) == ({None if is_a_worker else "7"}, [])
    last = [each for each in spans() if each.name == "refund"][-1]
    without_it = analyze([each for each in spans() if each is not last])
    assert is_a_worker or codes(without_it) == ["incomplete_evidence"]


def test_nothing_is_recorded_where_instrumentation_is_suppressed(spans, service):
    with suppress_instrumentation():
        by_wsgi({"webhook-id": "7"})
        urlopen(f"{service.url}/refunds", b"a=1").read()
    assert (len(service.effects), spans()) == (1, ())


def test_uninstrument_undoes_it(spans, service):
    hooked = threading.Thread.start, trace.set_tracer_provider
    AgentidemInstrumentor().uninstrument()
    urlopen(f"{service.url}/refunds", b"a=1").read()
    assert (threading.Thread.start, trace.set_tracer_provider) == tuple(
        x.__wrapped__ for x in hooked
    )
    assert spans() == ()


def test_a_method_that_wrapt_has_wrapped_first_still_gets_its_instance():
    class Pool:
        def submit(self, job):
            return job

    def wrapper(wrapped, instance, args, kwargs):
        return instance, args, wrapped(*args, **kwargs)

    wrapt.wrap_function_wrapper(Pool, "submit", wrapper)
    Patches().patch(Pool, "submit", lambda original: lambda *args: original(*args))
    assert (pool := Pool()).submit("job") == (pool, ("job",), "job")
