"""Tiny services on 127.0.0.1, with which a duplicate is confirmed without agentidem-otel.

with Server() as fake:
    fake.routes["POST /v1/chat/completions"] = model({"tool": "send", "arguments": {}})
    fake.routes["POST /messages"] = reply_lost(lambda request: {"ok": True})
    subprocess.run(["app"], env={**os.environ, "APP_URL": fake.url})
confirm(len(fake.got("POST /messages")), "messages")
"""

import itertools
import json
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from email.message import Message
from fnmatch import fnmatchcase
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NoReturn


@dataclass
class Request:
    name: str  # as "POST /messages", with no query
    query: str
    headers: Message
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass
class Reply:
    body: bytes = b"{}"
    status: int = 200
    content_type: str = "application/json"


class HangUpError(Exception):
    """Raised by a route, to end the connection with no reply."""

    def __init__(self, reset: bool = True) -> None:
        self.reset = reset


Route = Callable[[Request], Any]  # gives a Reply, or a value to send as JSON


class Server(ThreadingHTTPServer):
    """Answers by the first of `routes` whose name matches, where `*` is anything; else 404."""

    def __init__(self, routes: dict[str, Route] | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.routes = routes or {}
        self.requests: list[Request] = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def got(self, name: str) -> list[Request]:
        return [each for each in self.requests if fnmatchcase(each.name, name)]

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # as when the app is killed
            super().handle_error(request, client_address)

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Server

    def _body(self) -> bytes:
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:size]
        self.rfile.readline()
        return body

    def _answer(self) -> None:
        path, _, query = self.path.partition("?")
        request = Request(f"{self.command} {path}", query, self.headers, self._body())
        self.server.requests.append(request)
        routes = [x for name, x in self.server.routes.items() if fnmatchcase(request.name, name)]
        try:
            reply = routes[0](request) if routes else Reply(status=404)
        except HangUpError as ending:
            self.close_connection = True
            if ending.reset:
                at_once = struct.pack("ii", 1, 0)
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
                self.connection.close()
            return
        if not isinstance(reply, Reply):
            reply = Reply(json.dumps(reply).encode())
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        self.wfile.write(reply.body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _answer

    def log_message(self, *_: Any) -> None:
        pass


def reply_lost(route: Route, how: str | int = "reset", times: int = 1) -> Route:
    """The route takes effect, but its first replies are `reset`, `closed`, or an error's status."""
    calls = itertools.count()

    def answer(request: Request) -> Any:
        reply = route(request)
        if next(calls) >= times:
            return reply
        if isinstance(how, int):
            return Reply(status=how)
        raise HangUpError(reset=how == "reset")

    return answer


def model(*turns: dict[str, Any]) -> Route:
    """OpenAI's chat completions, streamed or not. It never repeats a call, even after an error.

    A turn is `{"tool": ..., "arguments": ...}` or `{"text": ...}`, and after the last comes
    "Done.". The number of the model's messages in the conversation picks the turn.
    """
    ids = itertools.count(1)

    def answer(request: Request) -> Any:
        asked, number = request.json(), next(ids)
        taken = sum(each["role"] == "assistant" for each in asked["messages"])
        turn = turns[taken] if taken < len(turns) else {"text": "Done."}
        message, ending = {"role": "assistant", "content": turn.get("text")}, "stop"
        if "tool" in turn:
            function = {"name": turn["tool"], "arguments": json.dumps(turn.get("arguments", {}))}
            call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
            message["tool_calls"], ending = [call], "tool_calls"
        head = {"id": f"chatcmpl-{number}", "created": int(time.time()), "model": asked["model"]}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        if not asked.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": ending}
            return head | {"object": "chat.completion", "choices": [choice], "usage": usage}
        head["object"] = "chat.completion.chunk"
        chunks = [
            {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": ending}], "usage": usage},
        ]
        events = [*(json.dumps(head | each) for each in chunks), "[DONE]"]
        body = "".join(f"data: {each}\n\n" for each in events)
        return Reply(body.encode(), content_type="text/event-stream")

    return answer


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition: Callable[[], object], seconds: float = 120) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def confirm(count: int, what: str) -> NoReturn:
    """Print the count of what was asked for once, and exit with 0 only if there is a duplicate."""
    print(f"{count} {what}")
    sys.exit(0 if count > 1 else 1)
