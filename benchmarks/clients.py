"""What our hook adds to a request, beside what the contrib instrumentation of its client adds.

The figure is the client's CPU time for a JSON POST that has a key and is answered with an id.
The service has a process of its own, and so has each client.
"""

import asyncio
import itertools
import json
import socketserver
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

from agentidem_otel import attributes as attr
from agentidem_otel import instrument_clients, uninstrument_clients

# Each client's contrib instrumentation: its module and its class.
CONTRIB = {
    "requests": ("requests", "RequestsInstrumentor"),
    "urllib3": ("urllib3", "URLLib3Instrumentor"),
    "urllib": ("urllib", "URLLibInstrumentor"),
    "httpx": ("httpx", "HTTPXClientInstrumentor"),
    "aiohttp": ("aiohttp_client", "AioHttpClientInstrumentor"),
}
# Few, so that the three sides of a round meet the same noise.
_REQUESTS_IN_A_TURN = 30
_REFUND_ID = "re_3NxQ8b2eZvKYlo2C"

# Posts this body with these headers, and gives the reply's body.
Post = Callable[[bytes, dict[str, str]], bytes]
_numbers = itertools.count()


class _Service(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        body = json.dumps({"id": _REFUND_ID, "amount": 1250, "status": "succeeded"}).encode()
        head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        size = 0
        for line in self.rfile:
            if line.lower().startswith(b"content-length:"):
                size = int(line.partition(b":")[2])
            elif line == b"\r\n":
                self.rfile.read(size)
                self.wfile.write(head % len(body) + body)


def _serve() -> None:
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Service) as server:
        print(server.server_address[1], flush=True)
        server.serve_forever()


@contextmanager
def _service() -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.clients", "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1/refunds"
        finally:
            process.kill()


@contextmanager
def _connect(client: str, url: str) -> Iterator[Post]:
    library = import_module(client)
    if client == "urllib":
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def post(body: bytes, headers: dict[str, str]) -> Any:
            with opener.open(urllib.request.Request(url, body, headers)) as response:
                return response.read()

        yield post
    elif client == "urllib3":
        with library.PoolManager() as pool:
            yield lambda body, headers: pool.request("POST", url, body=body, headers=headers).data
    elif client == "requests":
        with library.Session() as session:
            session.trust_env = False
            yield lambda body, headers: session.post(url, data=body, headers=headers).content
    elif client == "httpx":
        with library.Client(trust_env=False, verify=False) as session:  # no certificates to load
            yield lambda body, headers: session.post(url, content=body, headers=headers).content
    else:
        with _connect_aiohttp(library, url) as post_async:
            yield post_async


@contextmanager
def _connect_aiohttp(library: Any, url: str) -> Iterator[Post]:
    async def open_session() -> Any:
        return library.ClientSession()

    async def post(body: bytes, headers: dict[str, str]) -> Any:
        async with session.post(url, data=body, headers=headers) as response:
            return await response.read()

    loop = asyncio.new_event_loop()
    session = loop.run_until_complete(open_session())
    yield lambda body, headers: loop.run_until_complete(post(body, headers))
    loop.run_until_complete(session.close())
    loop.close()


class _Ended(SpanProcessor):
    """No exporter, whose cost would be added to both sides and flatter the ratio."""

    count = 0
    last: ReadableSpan

    def on_end(self, span: ReadableSpan) -> None:
        self.count += 1
        self.last = span


@contextmanager
def _switched(on: Callable[[], object], off: Callable[[], object]) -> Iterator[None]:
    on()
    yield
    off()


def _refund() -> tuple[bytes, dict[str, str]]:
    payment = f"pay_{next(_numbers)}"
    body = {"payment": payment, "amount": 1250, "currency": "eur", "reason": "damaged"}
    headers = {"Content-Type": "application/json", "Idempotency-Key": f"refund:{payment}"}
    return json.dumps(body).encode(), headers


def _turn(client: str, url: str, side: AbstractContextManager[None]) -> float:
    """CPU seconds for one request."""
    refunds = [_refund() for _ in range(_REQUESTS_IN_A_TURN)]
    with side, _connect(client, url) as post:
        for _ in range(3):  # to connect, and to warm up what the switch has patched
            post(*_refund())
        start = time.process_time()
        replies = [post(*refund) for refund in refunds]
        spent = time.process_time() - start
    if any(json.loads(reply)["id"] != _REFUND_ID for reply in replies):
        raise SystemExit(f"{client} was given a wrong reply")
    return spent / len(refunds)


def main(client: str, rounds: int) -> None:
    provider, ended = TracerProvider(), _Ended()
    provider.add_span_processor(ended)
    trace.set_tracer_provider(provider)
    module, name = CONTRIB[client]
    contrib = getattr(import_module(f"opentelemetry.instrumentation.{module}"), name)()
    sides: dict[str, Callable[[], AbstractContextManager[None]]] = {
        "bare": nullcontext,
        "ours": partial(_switched, partial(instrument_clients, write=()), uninstrument_clients),
        "contrib": partial(_switched, contrib.instrument, contrib.uninstrument),
    }
    added: dict[str, list[float]] = {"ours": [], "contrib": []}
    with _service() as url:
        for order in itertools.islice(itertools.cycle(itertools.permutations(sides)), rounds):
            seconds = {}
            for side in order:
                ended.count = 0
                seconds[side] = _turn(client, url, sides[side]())
                _check(side, ended)
            for side, costs in added.items():
                costs.append(seconds[side] - seconds["bare"])
    print(json.dumps([statistics.median(costs) for costs in added.values()]))


def _check(side: str, ended: _Ended) -> None:
    expected = 0 if side == "bare" else _REQUESTS_IN_A_TURN + 3
    if ended.count != expected:
        raise SystemExit(f"the {side} side made {ended.count} spans, not {expected}")
    if side == "ours":
        found = ended.last.attributes or {}
        if found.get(attr.EFFECT_ID) != _REFUND_ID or attr.KEY not in found:
            raise SystemExit(f"our span lacks the key or the effect id: {dict(found)}")


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        _serve()
    else:
        main(sys.argv[1], int(sys.argv[2]))
