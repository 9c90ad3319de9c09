"""An async server's throughput with our journal and hooks, and with contrib's and a batch exporter.

The server is FastAPI under uvicorn. Its handler makes one write with aiohttp or httpx. This process
is all the rest: the callers, the service that gets the writes, and the OTLP receiver.
"""

import asyncio
import itertools
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from .clients import CONTRIB

CLIENTS = ("aiohttp", "httpx")
# With many more, httpx spends most of its time in searching its pool, which would hide our cost.
_CALLERS = 16
_REQUESTS_IN_A_TURN = 20 * _CALLERS


def _instrument_with_contrib(app: Any, client: str, url: str) -> None:
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{url}/v1/traces")))
    trace.set_tracer_provider(provider)
    import_module("opentelemetry.instrumentation.fastapi").FastAPIInstrumentor.instrument_app(app)
    module, name = CONTRIB[client]
    getattr(import_module(f"opentelemetry.instrumentation.{module}"), name)().instrument()


def _serve(side: str, client: str, url: str, journal: str) -> None:
    import uvicorn
    from fastapi import FastAPI
    from opentelemetry import trace

    from agentidem_otel import configure, invocation

    library, sessions = import_module(client), []

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        made = (
            library.ClientSession() if client == "aiohttp" else library.AsyncClient(trust_env=False)
        )
        async with made as session:
            sessions.append(session)
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/webhook")
    async def webhook(event: dict[str, str]) -> dict[str, str]:
        payment = event["payment"]
        with invocation("webhook", delivery_id=event["id"]) if side == "ours" else nullcontext():
            reply = await sessions[0].post(
                f"{url}/v1/refunds",
                json={"payment": payment, "amount": 1250, "currency": "eur", "reason": "damaged"},
                headers={"Idempotency-Key": f"refund:{payment}"},
            )
            return {"refund": (await reply.json() if client == "aiohttp" else reply.json())["id"]}

    @app.post("/flush")
    async def flush() -> None:
        provider: Any = trace.get_tracer_provider()
        provider.force_flush()

    if side == "ours":
        configure(file=journal)
    else:
        _instrument_with_contrib(app, client, url)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_keep_alive=600)).run([listener])


async def _read_message(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    length = head.lower().partition(b"content-length:")[2].partition(b"\r")[0]
    return head, await reader.readexactly(int(length))


class _World:
    """The service and the receiver, which count what they get."""

    def __init__(self) -> None:
        self.refunds = self.exported = 0

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            while True:
                head, body = await _read_message(reader)
                if head.startswith(b"POST /v1/traces"):
                    self.exported += body.count(b"/v1/refunds")
                    reply = b""
                else:
                    self.refunds += 1
                    reply = b'{"id":"re_%d","amount":1250,"status":"succeeded"}' % self.refunds
                writer.write(_message(b"HTTP/1.1 200 OK", reply))
        writer.close()


def _message(start: bytes, body: bytes) -> bytes:
    headers = b"Host: shop\r\nContent-Type: application/json\r\nContent-Length: %d" % len(body)
    return b"%s\r\n%s\r\n\r\n%s" % (start, headers, body)


@asynccontextmanager
async def _server(*words: str) -> AsyncIterator[Callable[[], Awaitable[float]]]:
    """Gives a function that takes a turn, and gives its requests a second."""
    numbers = itertools.count()

    async def post(connection: Any, path: bytes, body: bytes) -> None:
        connection[1].write(_message(b"POST %s HTTP/1.1" % path, body))
        head, reply = await _read_message(connection[0])
        if not head.startswith(b"HTTP/1.1 200"):
            raise SystemExit(f"the server answered {head + reply!r}")

    async def call(connection: Any) -> None:
        for number in itertools.islice(numbers, _REQUESTS_IN_A_TURN // _CALLERS):
            event = b'{"id":"evt_%d","payment":"pay_%d"}' % (number, number)
            await post(connection, b"/webhook", event)

    async def turn() -> float:
        start = time.perf_counter()
        await asyncio.gather(*map(call, connections))
        await post(connections[0], b"/flush", b"")  # each side pays for all its spans in its turn
        return _REQUESTS_IN_A_TURN / (time.perf_counter() - start)

    command = [sys.executable, "-m", "benchmarks.serving", "serve", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            port = int(process.stdout.readline())
            connections = [
                await asyncio.open_connection("127.0.0.1", port) for _ in range(_CALLERS)
            ]
            yield turn
        finally:
            process.kill()


async def _compare(client: str, rounds: int, journal: Path) -> list[float]:
    from agentidem_analyzer import analyze

    world = _World()
    async with AsyncExitStack() as stack:
        service = await asyncio.start_server(world.answer, "127.0.0.1", 0)
        url = f"http://127.0.0.1:{service.sockets[0].getsockname()[1]}"
        turns = [
            await stack.enter_async_context(_server(side, client, url, str(journal)))
            for side in ("ours", "contrib")
        ]
        _warm_up, *rates = [[await turn() for turn in turns] for _ in range(rounds + 1)]
    each, report = (rounds + 1) * _REQUESTS_IN_A_TURN, analyze(journal, jobs=1)
    found = (world.refunds, report.counts.writes, report.safety, report.evidence)
    if found != (2 * each, each, "safe", "complete") or world.exported < each:
        raise SystemExit(f"{each} writes a side gave {found}, and {world.exported} were exported")
    return [median(side) for side in zip(*rates, strict=True)]


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        _serve(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            compared = _compare(sys.argv[1], int(sys.argv[2]), Path(folder, "journal.jsonl"))
            print(json.dumps(asyncio.run(compared)))
