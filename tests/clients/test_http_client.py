import gc
import gzip
import http.client
import io
import json
import select
import socket
import socketserver
import ssl
import threading
import urllib.error
import urllib.request
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import boto3
import botocore.config
import botocore.exceptions
import pytest
import requests
import stripe
import trustme
import urllib3
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.instrumentation.urllib import URLLibInstrumentor
from opentelemetry.instrumentation.urllib3 import URLLib3Instrumentor

from agentidem_analyzer import analyze, test_agent
from agentidem_otel import instrument_clients, invocation, uninstrument_clients, write
from agentidem_otel.channels.messages import MAX_BODY
from agentidem_otel.taps.http_framing import Framing
from loopback import Answer, Service
from support import codes, ours

ORDER = b'{"order": "o_7"}'
JSON = {"Content-Type": "application/json"}
MADE = b'{"id": "re_9",\n "note": "made"}\n'
LARGE = b"0123456789abcdef" * (MAX_BODY // 16 + 999)


@pytest.fixture(autouse=True)
def no_proxy_from_the_environment(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@contextmanager
def hooked():
    instrument_clients(write=[])
    try:
        yield
    finally:
        uninstrument_clients()


@pytest.fixture
def sends(spans):
    """Turns the hooks on. A function that gives the requests recorded so far."""
    with hooked():
        yield lambda: requests_among(spans())


def requests_among(spans):
    return [each for each in map(ours, spans) if "kind" in each and "server.address" in each]


def outcomes(sends):
    return [(each["status"], each["observation"]) for each in sends]


def under_test(service, action, case="duplicate_delivery", **options):
    """What `action` gave or raised in each run, the baseline first; and the report."""
    results = []

    def agent():
        try:
            results.append(action())
        except Exception as error:
            results.append(error)

    return results, test_agent(
        agent, cases=[case], reset=service.reset, sandbox="*.test", **options
    )


class Proxy(socketserver.ThreadingTCPServer):
    """Passes all that it gets to one port, and keeps the bytes. It also grants CONNECT."""

    daemon_threads = True

    def __init__(self, port, address=("127.0.0.1", 0)):
        self.address_family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
        super().__init__(address, None)
        self.upstream, self.connections = port, []
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, client, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.upstream)) as service:
            seen = bytearray()
            while True:
                source = select.select([client, service], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if source is service:
                    client.sendall(data)
                    continue
                if not seen:
                    self.connections.append(seen)
                seen += data
                if data.startswith(b"CONNECT "):
                    client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    service.sendall(data)

    def close(self):
        self.shutdown()
        self.server_close()


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def secure(authority, tmp_path):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1", "shop.test").configure_cert(context)
    with closing(Service(tls=context)) as made:
        made.authority = str(tmp_path / "authority.pem")
        authority.cert_pem.write_to_path(made.authority)
        yield made


def connect(url, **more):
    return closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60, **more))


def by_urllib(url, body=ORDER):
    with urllib.request.urlopen(urllib.request.Request(url, body, JSON), timeout=60) as response:
        return response.read()


def by_urllib3(url, body=ORDER, retries=False, **more):
    with urllib3.PoolManager(timeout=60) as pool:
        return pool.request("POST", url, body=body, headers=JSON, retries=retries, **more).data


def by_requests(url, body=ORDER, **more):
    response = requests.post(url, data=body, headers=JSON, timeout=60, **more)
    response.raise_for_status()
    return response.content


def by_http_client(url, body=ORDER, read=lambda response: response.read()):
    with connect(url) as connection:
        connection.request("POST", urlsplit(url).path, body, JSON)
        return read(connection.getresponse())


def aws(name, url, attempts=1):
    config = botocore.config.Config(retries={"total_max_attempts": attempts, "mode": "standard"})
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    return closing(boto3.client(name, "us-east-1", endpoint_url=url, config=config, **keys))


def by_boto3(url, attempts=1):
    with aws("sqs", url, attempts) as sqs:
        sqs.send_message(QueueUrl="orders", MessageBody="o_7")


def by_stripe(url, retries=0):
    stripe.enable_telemetry = False
    client = stripe.StripeClient(
        "sk_test_none", base_addresses={"api": url}, max_network_retries=retries
    )
    return client.v1.refunds.create({"charge": "ch_1"}).id


def by_hand(url, body):
    with connect(url) as connection:
        connection.putrequest("POST", "/refunds")
        connection.putheader("Content-Type", "application/json")
        connection.putheader("Content-Length", len(ORDER))
        connection.endheaders()
        connection.send(body)
        return connection.getresponse().read()


def pieces(data, size=5):
    return (data[at : at + size] for at in range(0, len(data), size))


def kept_alive(url):
    with requests.Session() as session:
        return [session.request(verb, url).content for verb in ("POST", "HEAD", "GET", "PUT")]


def into_a_buffer(response):
    buffer, got = bytearray(7), []
    while size := response.readinto(buffer):
        got.append(bytes(buffer[:size]))
    return b"".join(got)


def streamed(url):
    with requests.post(url, data=ORDER, stream=True, timeout=60) as response:
        return b"".join(response.iter_content(3))


UPLOADS = {
    "urllib": by_urllib,
    "urllib3": by_urllib3,
    "requests": by_requests,
    "http.client": by_http_client,
    "urllib, in chunks": lambda url: by_urllib(url, pieces(ORDER)),
    "urllib3, in chunks": lambda url: by_urllib3(url, pieces(ORDER), chunked=True),
    "requests, in chunks": lambda url: by_requests(url, pieces(ORDER)),
    "requests, a file": lambda url: by_requests(url, io.BytesIO(ORDER)),
    "http.client, a text file": lambda url: by_http_client(url, io.StringIO(ORDER.decode())),
    "send of a file": lambda url: by_hand(url, io.BytesIO(ORDER)),
    "send of a text file": lambda url: by_hand(url, io.StringIO(ORDER.decode())),
    "send of an iterator": lambda url: by_hand(url, pieces(ORDER)),
    "send of a view": lambda url: by_hand(url, memoryview(bytearray(ORDER))),
}
READERS = {
    "read": by_http_client,
    "read of a few": lambda url: by_http_client(
        url, read=lambda r: b"".join(iter(lambda: r.read(4), b""))
    ),
    "read1": lambda url: by_http_client(url, read=lambda r: b"".join(iter(r.read1, b""))),
    "readinto": lambda url: by_http_client(url, read=into_a_buffer),
    "lines": lambda url: by_http_client(url, read=lambda r: b"".join(r)),
    "urllib3": by_urllib3,
    "requests": streamed,
}
CALLS = UPLOADS | {
    "large": lambda url: by_requests(url, LARGE),
    "large, in chunks": lambda url: by_requests(url, pieces(LARGE, 50_000)),
    "kept alive": kept_alive,
    "redirected": lambda url: by_requests(url.replace("refunds", "moved")),
    "gzip": lambda url: by_requests(url.replace("refunds", "zipped")),
    "streamed": lambda url: streamed(url.replace("refunds", "chunks")),
    "proxied": lambda url: by_requests("http://shop.test/refunds", proxies={"http": url}),
}


@pytest.fixture
def routes(service):
    zipped = JSON | {"Content-Encoding": "gzip"}
    service.routes = {
        "/moved": lambda got: Answer(307, headers={"Location": "/refunds"}),
        "/whole": lambda got: Answer(body=MADE, headers=JSON),
        "/chunks": lambda got: Answer(body=pieces(MADE), headers=JSON),
        "/zipped": lambda got: Answer(body=pieces(gzip.compress(MADE)), headers=zipped),
        "/short": lambda got: Answer(
            body=MADE, headers=JSON | {"Content-Length": "999", "Connection": "close"}
        ),
        "/broken": lambda got: Answer(body=(MADE[: 9 // n] for n in (1, 0)), headers=JSON),
    }


@pytest.mark.parametrize("name", CALLS)
def test_the_wire_and_the_result_are_the_same_with_the_hooks(service, routes, spans, name):
    def call():
        service.reset()
        proxy.connections = []
        return CALLS[name](f"{proxy.url}/refunds"), proxy.connections

    with closing(Proxy(service.port)) as proxy:
        plain = call()
        with hooked():
            assert call() == plain
        assert len(requests_among(spans())) == len(service.got)
        assert under_test(service, call, dry_run=True)[0][0] == plain


def test_the_identity_is_the_content_however_it_is_sent(service, sends):
    for upload in UPLOADS.values():
        upload(f"{service.url}/refunds")
    assert len({each["identity_hash"] for each in sends()}) == 1
    assert [each["effect_id"] for each in sends()] == [f"re_{n + 1}" for n in range(len(UPLOADS))]


def test_large_bodies_are_told_apart_by_their_end(service, sends):
    for body in (LARGE, pieces(LARGE, 70_000), LARGE[:-1] + b"!"):
        by_requests(f"{service.url}/files", body)
    whole, in_chunks, other = (each["identity_hash"] for each in sends())
    assert whole == in_chunks != other


@given(st.lists(st.binary(min_size=1), max_size=5), st.integers(1, 20))
def test_chunks_are_understood_however_they_are_cut(chunks, size):
    wire = b"".join(b"%X;a=b\r\n%s\r\n" % (len(each), each) for each in chunks)
    framing, content = Framing(length=None, is_chunked=True), b""
    for piece in pieces(wire + b"0\r\nSum: 1\r\n\r\n", size):
        assert not framing.is_complete
        content += framing.content_in(piece)
    assert (content, framing.is_complete) == (b"".join(chunks), True)


@pytest.mark.parametrize("path", ["whole", "chunks"])
@pytest.mark.parametrize("reader", READERS)
def test_the_id_is_taken_however_the_reply_is_read(service, routes, sends, reader, path):
    assert READERS[reader](f"{service.url}/{path}") == MADE
    assert [(each["effect_id"], each["observation"]) for each in sends()] == [("re_9", "RECEIVED")]


def test_the_id_is_taken_from_a_compressed_reply(service, routes, sends):
    assert streamed(f"{service.url}/zipped") == MADE
    assert sends()[0]["effect_id"] == "re_9"


@pytest.mark.parametrize("path", ["short", "broken"])
@pytest.mark.parametrize("client", [by_urllib, by_requests])
def test_a_reply_that_breaks_off_is_lost(service, routes, spans, client, path):
    if (client, path) == (by_requests, "short") and urllib3.__version__ < "2":
        pytest.skip("it does not notice a short body")

    def error():
        with pytest.raises((http.client.IncompleteRead, requests.RequestException)) as raised:
            client(f"{service.url}/{path}")
        return repr(raised.value)

    plain = error()
    with hooked():
        assert error() == plain
    assert outcomes(requests_among(spans())) == [("SUCCESS", "LOST")]
    assert under_test(service, error, dry_run=True)[0][0] == plain


def test_in_production_neither_direction_is_held_back(service, sends):
    first_was_read = threading.Event()

    def reply():
        yield b"first"
        assert first_was_read.wait(60)
        yield b"second"

    service.routes["/events"] = lambda got: Answer(body=reply(), headers=JSON)
    with requests.post(f"{service.url}/events", stream=True, timeout=60) as response:
        chunks = response.iter_content(None)
        assert next(chunks) == b"first"
        first_was_read.set()
        assert list(chunks) == [b"second"]

    with socket.create_server(("127.0.0.1", 0)) as server:
        with connect(f"//127.0.0.1:{server.getsockname()[1]}") as connection:
            connection.request("POST", "/files", b"half", {"Content-Length": "8"})
            with server.accept()[0] as accepted, accepted.makefile("rb") as file:
                accepted.settimeout(10)
                assert b"\r\n" in iter(file.readline, b"")
                assert file.read(4) == b"half"
        assert outcomes(sends())[1:] == [("FAILED", "FAILED")]


@pytest.mark.parametrize("ending", ["close", "collection"])
def test_an_unread_reply_gives_the_id_that_has_come(service, sends, ending):
    response = urllib.request.urlopen(f"{service.url}/refunds", ORDER, timeout=60)
    response.peek()
    if ending == "close":
        response.close()
    del response
    gc.collect()
    assert [(each["effect_id"], each["status"]) for each in sends()] == [("re_1", "SUCCESS")]


@pytest.mark.parametrize("headers", [{}, {"Connection": "close"}])
def test_closing_does_not_wait_for_a_body(service, sends, headers):
    is_closed, waited = threading.Event(), []

    def reply():
        waited.append(not is_closed.wait(60))
        yield MADE

    service.routes["/slow"] = lambda got: Answer(body=reply(), headers=JSON | headers)
    by_http_client(f"{service.url}/slow", read=lambda response: response.close())
    is_closed.set()
    assert not any(waited)
    assert outcomes(sends()) == [("SUCCESS", "RECEIVED")]


def test_under_test_an_unread_reply_gives_its_id(service):
    _, report = under_test(service, lambda: urllib.request.urlopen(service.url, ORDER).status)
    (finding,) = report.results[-1].findings
    assert [each.effect_id for each in finding.operations] == ["re_1", "re_2"]


@pytest.mark.parametrize("ending", ["close", "collection"])
def test_a_request_whose_reply_is_never_asked_for_may_have_acted(service, sends, ending):
    connection = http.client.HTTPConnection("127.0.0.1", service.port)
    connection.request("POST", "/refunds", ORDER)
    sock = connection.sock
    if ending == "close":
        connection.close()
    del connection
    sock.close()
    assert outcomes(sends()) == [("UNKNOWN", "LOST")]


@pytest.mark.parametrize("client", [by_urllib, by_urllib3, by_requests])
def test_a_refused_connection_is_reported_as_ever(service, spans, client):
    def error():
        with pytest.raises((OSError, urllib3.exceptions.NewConnectionError)) as raised:
            client(f"http://127.0.0.1:{deaf.getsockname()[1]}/refunds")
        return type(raised.value), type(raised.value.__context__)

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        plain = error()
        with hooked():
            assert error() == plain
        assert outcomes(requests_among(spans())) == [("FAILED", "FAILED")]
        results, _ = under_test(service, lambda: (by_urllib(service.url), error()), dry_run=True)
        assert results[0][1] == plain


def test_an_upload_that_raises_was_never_sent(service, sends):
    def body():
        yield b"half"
        raise KeyError

    with pytest.raises(KeyError):
        by_requests(f"{service.url}/files", body())
    assert (outcomes(sends()), service.effects) == ([("FAILED", "FAILED")], [])


def test_a_resend_inside_urllib3_is_found_in_production(service, spans, sends):
    service.spoil = ["drop"]
    retries = urllib3.Retry(total=1, allowed_methods=None)
    invocation(write(name="refund")(lambda: by_urllib3(service.url, retries=retries)))()
    assert outcomes(sends()) == [("UNKNOWN", "LOST"), ("SUCCESS", "RECEIVED")]
    assert (len(service.effects), codes(analyze(spans()))) == (2, ["possible_duplicate_write"])


def test_a_proxied_request_has_the_real_host(service, secure, sends):
    with closing(Proxy(service.port)) as proxy:
        by_requests("http://shop.test/refunds?a=1", proxies={"http": proxy.url})
    with closing(Proxy(secure.port)) as proxy:
        tunnelled = {"proxies": {"https": proxy.url}, "verify": secure.authority}
        assert by_requests("https://shop.test/refunds", **tunnelled) == b'{"id": "re_1"}'
        assert by_tunnel(proxy, secure) == b'{"id": "re_2"}'
    seen = [(each["server.address"], each["server.port"], each["name"]) for each in sends()]
    assert seen == [("shop.test", port, "POST /refunds") for port in (80, 443, 443)]


def by_tunnel(proxy, secure):
    context = ssl.create_default_context(cafile=secure.authority)
    connection = http.client.HTTPSConnection(*proxy.server_address, context=context, timeout=60)
    with closing(connection):
        connection.set_tunnel("shop.test", 443)
        connection.request("POST", "/refunds", ORDER)
        return connection.getresponse().read()


@pytest.mark.parametrize("scenario", ["duplicate_request", "late_commit"])
@pytest.mark.parametrize("way", ["tls", "requests' tunnel", "tunnel", "unix socket"])
def test_a_request_is_sent_again_the_way_that_it_went(
    service, secure, tmp_path_factory, way, scenario
):
    path = str(tmp_path_factory.mktemp("unix") / "s")

    class Unix(http.client.HTTPConnection):
        def connect(self):
            self.sock = socket.socket(socket.AF_UNIX)
            self.sock.connect(path)

    def by_unix_socket():
        with closing(Unix("shop.test")) as connection:
            connection.request("POST", "/refunds", ORDER)
            return connection.getresponse().read()

    with closing(Proxy(secure.port)) as proxy, closing(Proxy(service.port, path)):
        action = {
            "tls": lambda: by_requests(f"{secure.url}/refunds", verify=secure.authority),
            "requests' tunnel": lambda: by_requests(
                "https://shop.test/refunds", verify=secure.authority, proxies={"https": proxy.url}
            ),
            "tunnel": lambda: by_tunnel(proxy, secure),
            "unix socket": by_unix_socket,
        }[way]
        truth = service if way == "unix socket" else secure
        under_test(truth, action, f"{scenario}@POST%20/refunds")
    assert truth.effects == [("/refunds", ORDER)] * (2 if scenario == "duplicate_request" else 1)


def test_a_socket_of_the_apps_own_is_not_imitated(service):
    def action():
        with connect(f"//127.0.0.1:{other.port}") as connection:
            connection.sock = socket.create_connection(("127.0.0.1", service.port))
            connection.request("POST", "/refunds", ORDER)
            return connection.getresponse().read()

    with closing(Service()) as other:
        test_agent(action, reset=service.reset, scenarios=["lost_acknowledgement", "late_commit"])
    assert other.got == []


def test_a_service_that_takes_one_connection_at_a_time_gets_both_copies(service):
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(len(ORDER)))
            self.send_response_only(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/refunds"
        results, _ = under_test(
            service, lambda: by_urllib(url), "duplicate_request@POST%20/refunds"
        )
        server.shutdown()
    assert set(results) == {b""}
    assert len(bodies) == len(results) + 1


STRICT = urllib3.Retry(0, read=False, allowed_methods=None, status_forcelist=[429, 502, 503])
# The client, and what it raises for a reset, a timeout and a status.
ERRORS = {
    "urllib": (by_urllib, ConnectionResetError, TimeoutError, urllib.error.HTTPError),
    "requests": (by_requests, requests.ConnectionError, requests.ReadTimeout, requests.HTTPError),
    "urllib3": (
        lambda url: by_urllib3(url, retries=STRICT),
        urllib3.exceptions.ProtocolError,
        urllib3.exceptions.ReadTimeoutError,
        urllib3.exceptions.MaxRetryError,
    ),
    "boto3": (
        by_boto3,
        botocore.exceptions.ConnectionClosedError,
        botocore.exceptions.ReadTimeoutError,
        botocore.exceptions.ClientError,
    ),
    "stripe": (by_stripe, stripe.APIConnectionError, stripe.APIConnectionError, stripe.APIError),
}


def struck(service, action, scenario, failure="reset"):
    """What `action` gave or raised when its write request met the fault."""
    _, plan = under_test(service, action)
    name = plan.results[-1].findings[0].operations[0].name.replace(" ", "%20")
    return under_test(service, action, f"{scenario}@{name}+error={failure}")[0][-1]


@pytest.mark.parametrize("library", ERRORS)
@pytest.mark.parametrize(
    ("scenario", "failure", "effects"),
    [("lost_acknowledgement", each, 1) for each in ("reset", "timeout", "502", "503")]
    + [("before_operation_failure", each, 0) for each in ("reset", "timeout", "502", "429")],
)
def test_each_library_raises_its_own_error(service, library, scenario, failure, effects):
    client, reset, timeout, status = ERRORS[library]
    error = struck(service, lambda: client(service.url), scenario, failure)
    assert isinstance(error, {"reset": reset, "timeout": timeout}.get(failure, status))
    assert len(service.got) == len(service.effects) == effects


@pytest.mark.parametrize("failure", ["reset", "timeout", "503"])
@pytest.mark.parametrize(
    ("client", "effects"),
    [
        (lambda url: by_urllib3(url, retries=urllib3.Retry(1, allowed_methods=None)), 2),
        (lambda url: by_boto3(url, attempts=2), 2),
        (lambda url: by_stripe(url, retries=1), 1),
    ],
    ids=["urllib3", "boto3", "stripe"],
)
def test_each_library_runs_its_own_retries(service, client, effects, failure):
    result = struck(service, lambda: client(service.url), "lost_acknowledgement", failure)
    assert not isinstance(result, Exception)
    assert (len(service.got), len(service.effects)) == (2, effects)


@pytest.mark.parametrize("failure", ["reset", "timeout", "502"])
@pytest.mark.parametrize("scenario", ["lost_acknowledgement", "before_operation_failure"])
def test_a_pool_of_one_connection_outlives_a_fault(service, scenario, failure):
    def action():
        with suppress(urllib3.exceptions.HTTPError):
            pool.request("POST", "/refunds", body=ORDER, pool_timeout=60)
        return pool.request("GET", "/refunds", pool_timeout=60).data

    with urllib3.HTTPConnectionPool("127.0.0.1", service.port, block=True, retries=False) as pool:
        assert struck(service, action, scenario, failure) == b"{}"


@pytest.mark.parametrize("kind", ["in chunks", "large", "expects 100"])
@pytest.mark.parametrize("scenario", ["before_operation_failure", "lost_acknowledgement"])
def test_a_fault_lets_all_of_an_upload_through_or_none(service, kind, scenario):
    def upload():
        proxy.connections = []
        if kind == "expects 100":
            with aws("s3", proxy.url) as s3:
                return s3.put_object(Bucket="files", Key="a", Body=io.BytesIO(ORDER))
        body = pieces(ORDER) if kind == "in chunks" else pieces(LARGE, 50_000)
        return requests.put(f"{proxy.url}/files/a", data=body, timeout=60)

    service.routes["/files/a"] = lambda got: Answer()
    with closing(Proxy(service.port)) as proxy:
        results, _ = under_test(service, upload, f"{scenario}@PUT%20/files/a+error=reset")
    assert not isinstance(results[0], Exception)
    errors = requests.ConnectionError, botocore.exceptions.ConnectionClosedError
    assert isinstance(results[-1], errors)
    if scenario == "before_operation_failure":
        assert proxy.connections == []
    else:
        assert [got.body for got in service.got] == [LARGE if kind == "large" else ORDER]


@pytest.mark.parametrize(
    "target",
    [
        "taps.http_client.watching",
        "taps.http_client.read_head",
        "taps.http_download.Framing",
        "channels.messages.Body.add",
        "channels.http.describe",
        "recording.send.Send.received",
        "channels.http.read_reply",
        "recording.send.recorded.end_span",
    ],
)
def test_a_failure_of_ours_breaks_no_call(service, sends, monkeypatch, target):
    monkeypatch.setattr(f"agentidem_otel.{target}", lambda *args, **kwargs: 1 / 0)
    assert json.loads(by_requests(service.url, pieces(ORDER))) == {"id": "re_1"}
    assert service.effects == [("/", ORDER)]


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize(
    ("instrumentor", "client"),
    [
        (RequestsInstrumentor, by_requests),
        (URLLibInstrumentor, by_urllib),
        (URLLib3Instrumentor, by_urllib3),
    ],
)
def test_a_contrib_instrumentation_works_beside_ours(
    service, spans, instrumentor, client, ours_first
):
    switches = [
        (lambda: instrument_clients(write=[]), uninstrument_clients),
        (instrumentor().instrument, instrumentor().uninstrument),
    ][:: 1 if ours_first else -1]
    try:
        for on, _ in switches:
            on()
        client(service.url)
    finally:
        for _, off in switches:
            off()
    client(service.url)
    assert [each["effect_id"] for each in requests_among(spans())] == ["re_1"]
    assert len(spans()) == 2
    assert ["traceparent" in got.headers for got in service.got] == [True, False]


def test_uninstrument_restores_the_methods():
    before = dict(vars(http.client.HTTPConnection))
    with hooked():
        assert dict(vars(http.client.HTTPConnection)) != before
    assert dict(vars(http.client.HTTPConnection)) == before


def test_no_header_or_body_is_exported(service, spans, sends):
    service.routes["/refunds"] = lambda got: Answer(body={"id": "re_1", "card": "private"})
    headers = {"Authorization": "Bearer private", "X-Note": "private"}
    requests.post(f"{service.url}/refunds?who=private", json={"note": "private"}, headers=headers)
    (span,) = spans()
    assert "private" not in span.to_json()
