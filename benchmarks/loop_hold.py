"""How long our hooks and journal keep an event loop from running, with large data or a slow disk.

A task wakes every millisecond, and notes the longest time by which it was late. Each load runs
several times, and its median counts, since the machine also stops a process now and then.
"""

import asyncio
import gc
import gzip
import json
import os
import socketserver
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import aiohttp
import httpx

from agentidem_otel import attributes as attr
from agentidem_otel import configure, write

_TICK = 0.001
_SENTENCE = "The parcel for order 17 came late, see https://shop.example/orders?page=2: sorry. "
# Each is about 0.9 MB as JSON.
_BODIES: dict[str, Any] = {
    "rows": {"items": [{"sku": f"s{n}", "price": n / 4, "note": "gift"} for n in range(18_000)]},
    "fields": {f"field_{n * 7919 % 45_000}": n for n in range(45_000)},
    "text": {"text": _SENTENCE * 11_000},
    "transcript": {"messages": [{"role": "user", "content": _SENTENCE * 20}] * 540},
}


class _Service(socketserver.StreamRequestHandler):
    """It answers /echo with the request's own body."""

    def handle(self) -> None:
        while start := self.rfile.readline():
            headers = dict(
                x.lower().strip().split(b": ") for x in iter(self.rfile.readline, b"\r\n")
            )
            body = self.rfile.read(int(headers[b"content-length"]))
            head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
            if b"/echo" not in start:
                body = b'{"id":"re_1"}'
            elif b"content-encoding" in headers:
                head += b"Content-Encoding: gzip\r\n"
            self.wfile.write(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)


@contextmanager
def _service() -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.loop_hold", "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


@write(capture=True)
async def save(document: Any) -> Any:
    return document


@write(identity=lambda number: number)
async def fail(number: int) -> None:
    raise ConnectionResetError(_BODIES["text"]["text"])


def _slowly(function: Callable[..., Any]) -> Callable[..., Any]:
    def slow(*args: Any) -> Any:
        time.sleep(0.05)
        return function(*args)

    return slow


async def _longest_hold(load: Callable[[], Awaitable[object]], flush: Callable[[], bool]) -> float:
    async def work() -> None:
        await load()
        await asyncio.sleep(10 * _TICK)
        await asyncio.to_thread(flush)

    task, longest = asyncio.create_task(work()), 0.0
    while not task.done():
        start = time.perf_counter()
        await asyncio.sleep(_TICK)
        longest = max(longest, time.perf_counter() - start - _TICK)
    await task
    return longest


async def _measure(url: str, journal: Path, runs: int) -> dict[str, float]:
    provider = configure(file=journal)
    by_httpx = httpx.AsyncClient(trust_env=False, verify=False)
    by_aiohttp = aiohttp.ClientSession(auto_decompress=False)

    async def with_httpx(path: str, body: bytes, headers: dict[str, str]) -> None:
        async with by_httpx.stream("POST", url + path, content=body, headers=headers) as reply:
            async for _ in reply.aiter_raw():
                pass

    async def with_aiohttp(path: str, body: bytes, headers: dict[str, str]) -> None:
        async with by_aiohttp.post(url + path, data=body, headers=headers) as reply:
            await reply.read()

    async def another_span(text: str) -> None:
        provider.get_tracer("model").start_span("chat", attributes={"input.value": text}).end()

    async def with_an_error() -> None:
        with suppress(ConnectionResetError):
            await fail(1)

    async def on_a_slow_disk() -> None:
        with mock.patch.multiple(os, write=_slowly(os.write), fsync=_slowly(os.fsync)):
            await with_httpx("/refunds", b"{}", {})
            await save("a")

    writes: dict[str, Callable[[], Awaitable[object]]] = {"a long error": with_an_error}
    others: dict[str, Callable[[], Awaitable[object]]] = {}
    for name, data in _BODIES.items():
        text = json.dumps(data)
        packed = gzip.compress(text.encode(), 1)
        writes |= {
            f"{name} by httpx": partial(with_httpx, "/echo", text.encode(), {}),
            f"{name} in gzip by aiohttp": partial(
                with_aiohttp, "/echo", packed, {"Content-Encoding": "gzip"}
            ),
            f"{name} captured by @write": partial(save, data),
        }
        others[f"{name} in another span"] = partial(another_span, text)
    # As servers do once they have started. A full collection holds a loop with no hook at all.
    gc.freeze()
    holds = {
        name: median([await _longest_hold(load, provider.force_flush) for _ in range(runs)])
        for name, load in (writes | others | {"a slow disk": on_a_slow_disk}).items()
    }
    await by_httpx.aclose()
    await by_aiohttp.close()
    ended = sum(attr.PENDING.encode() not in line for line in journal.read_bytes().splitlines())
    if ended != (expected := (len(holds) + 1) * runs):
        raise SystemExit(f"the journal has {ended} of {expected} spans")
    return holds


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Service) as server:
            print(server.server_address[1], flush=True)
            server.serve_forever()
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, _service() as address:
        measured = _measure(address, Path(folder, "journal.jsonl"), int(sys.argv[1]))
        print(json.dumps(asyncio.run(measured)))
