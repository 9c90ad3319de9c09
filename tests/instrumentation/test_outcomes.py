"""Real clients against a real socket that misbehaves."""

import asyncio
import json
import socket
import socketserver
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import botocore.config
import botocore.session
import grpc
import httpx
import httpx2
import pytest
import requests
import stripe
import urllib3

from agentidem_analyzer import analyze
from agentidem_otel import write
from support import codes, ours, retry

WAIT = 0.3


@pytest.fixture
def serve():
    """Give the address of a server that hangs, drops, refuses or answers with a status."""
    done, servers, running, received = threading.Event(), [], [], []

    def start(behaviour):
        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                received.append(self.request.recv(65536))
                if behaviour == "hang":
                    done.wait()
                elif behaviour != "drop":
                    body = b"<html>" if behaviour == 200 else b'{"error": {"message": "no"}}'
                    head = f"HTTP/1.1 {behaviour} X\r\nContent-Length: {len(body)}\r\n\r\n"
                    self.request.sendall(head.encode() + body)
                    done.wait()

        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler, False)
        server.server_bind()
        servers.append(server)
        if behaviour != "refuse":
            server.server_activate()
            running.append(server)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_address[1]}"

    start.received = received
    yield start
    done.set()
    for server in running:
        server.shutdown()
    for server in servers:
        server.server_close()


def with_urllib(url):
    json.load(urllib.request.urlopen(url, b"", timeout=WAIT))


def with_requests(url):
    reply = requests.post(url, timeout=WAIT)
    reply.raise_for_status()
    reply.json()


def with_httpx(url):
    httpx.post(url, timeout=WAIT).raise_for_status().json()


def with_httpx2(url):
    httpx2.post(url, timeout=WAIT).raise_for_status().json()


def with_async_httpx(url):
    async def post():
        async with httpx.AsyncClient(timeout=WAIT) as client:
            (await client.post(url)).raise_for_status().json()

    asyncio.run(post())


def with_urllib3(url):
    retries = urllib3.Retry(0, status_forcelist=[503], allowed_methods=None)
    reply = urllib3.request("POST", url, timeout=WAIT, retries=retries)
    if reply.status >= 400:
        raise ValueError(reply.status)
    reply.json()


def with_aiohttp(url):
    async def post():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(WAIT)) as session:
            await (await session.post(url, raise_for_status=True)).json()

    asyncio.run(post())


def with_botocore(url):
    config = botocore.config.Config(read_timeout=WAIT, retries={"total_max_attempts": 1})
    keys = {"aws_access_key_id": "x", "aws_secret_access_key": "x"}
    client = botocore.session.get_session().create_client(
        "sns", "us-east-1", endpoint_url=url, config=config, **keys
    )
    client.publish(Message="m")


def with_stripe(url):
    stripe.enable_telemetry = False
    transport = stripe.RequestsClient(timeout=WAIT)
    client = stripe.StripeClient(
        "sk_test", base_addresses={"api": url}, http_client=transport, max_network_retries=0
    )
    client.raw_request("post", "/v1/refunds")


CLIENTS = [v for k, v in list(globals().items()) if k.startswith("with_")]
STATUSES = {"hang": "UNKNOWN", "drop": "UNKNOWN", 503: "UNKNOWN", 200: "UNKNOWN"}
STATUSES |= {"refuse": "FAILED", 400: "FAILED"}


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(("behaviour", "status"), STATUSES.items())
def test_http_clients(spans, serve, client, behaviour, status):
    if (client, behaviour) == (with_botocore, 400):
        status = "UNKNOWN"  # this service speaks XML, so the reply is undecodable
    with pytest.raises(Exception):  # noqa: B017
        write(client)(serve(behaviour))
    assert ours(spans()[-1])["status"] == status


def test_grpc(spans, serve):
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    addresses = [serve("hang")[7:], serve("refuse")[7:], f"127.0.0.1:{port}"]
    for address, wait in zip(addresses, (WAIT, 10, 10), strict=True):
        with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError):
            write(lambda call, wait: call(b"", timeout=wait))(channel.unary_unary("/a/b"), wait)
    server.stop(0)
    assert [ours(span)["status"] for span in spans()] == ["UNKNOWN", "FAILED", "FAILED"]


def test_a_real_socket_timeout_then_a_retry_is_inconclusive(spans, serve):
    addresses = [serve("hang"), serve(200)]

    @write(identity=lambda payment_id: payment_id)
    def refund(payment_id):
        port = int(addresses.pop(0).rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port), 5 if not addresses else WAIT) as link:
            link.sendall(payment_id.encode())
            return link.recv(10)

    retry(refund, "p1")
    report = analyze(spans())
    assert serve.received == [b"p1", b"p1"]
    assert (report.safety, codes(report)) == ("inconclusive", ["possible_duplicate_write"])


def status_after(spans, body, **options):
    with pytest.raises(Exception):  # noqa: B017
        write(**options)(body)()
    return ours(spans()[-1])["status"]


def test_causes_are_followed_but_not_into_an_earlier_error(spans):
    def wrapped():
        try:
            raise TimeoutError
        except TimeoutError:
            raise RuntimeError from None

    def refuses():
        raise ValueError

    assert status_after(spans, wrapped) == "UNKNOWN"
    try:
        raise TimeoutError
    except TimeoutError:
        assert status_after(spans, refuses) == "FAILED"


def test_overrides(spans):
    def times_out():
        raise TimeoutError

    assert status_after(spans, lambda: 1 / 0, unknown_on=ArithmeticError) == "UNKNOWN"
    assert status_after(spans, times_out, failed_on=[TimeoutError], unknown_on=OSError) == "FAILED"
