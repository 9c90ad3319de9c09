"""An HTTP service on 127.0.0.1 that keeps the truth: what it got, and what it made."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Got:
    method: str
    path: str
    headers: dict
    body: bytes


@dataclass
class Answer:
    status: int = 200
    # Data is sent as JSON, bytes as they are, and an iterator of bytes in chunks.
    body: object = b""
    headers: dict = field(default_factory=dict)


# In place of an answer: hang up.
DROP = None


class Service:
    """Any POST or PATCH makes an effect, once for each Idempotency-Key, unless a route takes it."""

    def __init__(self, tls=None):
        self.routes: dict[str, Callable[[Got], Answer | None]] = {}
        self.honours_keys = True
        self.gives_ids = True
        self._lock = threading.Lock()
        self.reset()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.service = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.got: list[Got] = []
        self.effects: list[tuple[str, bytes]] = []
        # For each coming write: "drop" or a 5xx after its effect, a 4xx in place of it, or None.
        self.spoil = []
        self._keys = {}
        self._claims = set()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def claim(self, name="message"):
        """True for the first caller only, so that an agent can drop a redelivery."""
        with self._lock:
            fresh = name not in self._claims
            self._claims.add(name)
        return fresh

    def release(self, name="message"):
        self._claims.discard(name)

    def perform(self, got, key=None):
        """Make the effect, and give its id."""
        key = key or got.headers.get("idempotency-key")
        with self._lock:
            if not (self.honours_keys and key and (got.path, key) in self._keys):
                self.effects.append((got.path, got.body))
                self._keys[got.path, key] = f"re_{len(self.effects)}"
            return self._keys[got.path, key]

    def answer(self, got):
        self.got.append(got)
        if route := self.routes.get(got.path.partition("?")[0]):
            return route(got)
        if got.method not in ("POST", "PATCH"):
            return Answer(body={})
        outcome = self.spoil.pop(0) if self.spoil else None
        if isinstance(outcome, int) and outcome < 500:
            return Answer(outcome, {"error": "refused"})
        made = self.perform(got)
        if outcome == "drop":
            return DROP
        return Answer(outcome or 200, {"id": made} if self.gives_ids else {})


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self._read_body(headers)
        got = Got(self.command, self.path, headers, body)
        answer = DROP if body is None else self.server.service.answer(got)
        if answer is DROP:
            self.close_connection = True
            return
        with suppress(OSError):
            self._write(answer)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _read_body(self, headers):
        """None if the client stopped short."""
        if headers.get("transfer-encoding") != "chunked":
            size = int(headers.get("content-length", 0))
            body = self.rfile.read(size)
            return body if len(body) == size else None
        pieces = []
        while line := self.rfile.readline():
            pieces.append(self.rfile.read(int(line.split(b";")[0], 16) + 2)[:-2])
            if not pieces[-1]:
                return b"".join(pieces)
        return None

    def _write(self, answer):
        body, headers = answer.body, dict(answer.headers)
        if isinstance(body, dict | list):
            body = json.dumps(body).encode()
            headers.setdefault("Content-Type", "application/json")
        if isinstance(body, bytes):
            headers.setdefault("Content-Length", str(len(body)))
        else:
            headers["Transfer-Encoding"] = "chunked"
        self.send_response(answer.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if isinstance(body, bytes):
            self.wfile.write(body)
            return
        for piece in body:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
