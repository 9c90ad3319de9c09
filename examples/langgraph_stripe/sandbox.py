"""Stand-ins for OpenAI and Stripe, which keep a record of what they got and made.

Importing this starts them on 127.0.0.1. No key is needed, and nothing leaves the machine.
"""

import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl

import stripe

stripe.enable_telemetry = False
os.environ.update(LANGSMITH_TRACING="false", LANGSMITH_TRACING_V2="false")
os.environ.update(LANGCHAIN_TRACING_V2="false", no_proxy="127.0.0.1")

Json = dict[str, Any]

# Since the last reset.
refunds: list[Json] = []
model_calls: list[Json] = []
_by_key: dict[str, Json] = {}
_lock = threading.Lock()


def reset() -> None:
    with _lock:
        refunds.clear()
        model_calls.clear()
        _by_key.clear()


def complete(request: Json) -> Json:
    """A model that asks for the refund, and once more if the tool reports an error."""
    model_calls.append(request)
    ticket = request["messages"][0]["content"]
    results = [each["content"] for each in request["messages"] if each["role"] == "tool"]
    wanted = re.search(r"(ch_\w+).*\$(\d+)", ticket)
    message: Json = {"role": "assistant", "content": None}
    if results and results[-1].startswith("re_"):
        message["content"] = f"Your refund is on its way ({results[-1]})."
    elif wanted is None or len(results) == 2:
        message["content"] = "I could not make the refund, and have passed this on."
    else:
        arguments = json.dumps({"charge": wanted[1], "cents": int(wanted[2]) * 100})
        call = {"name": "refund", "arguments": arguments}
        message["tool_calls"] = [
            {"id": f"call_{len(results)}", "type": "function", "function": call}
        ]
    reason = "stop" if message["content"] else "tool_calls"
    return {
        "id": f"chatcmpl-{len(model_calls)}",
        "object": "chat.completion",
        "created": 0,
        "model": request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
    }


def create_refund(fields: dict[str, str], key: str | None) -> tuple[Json, bool]:
    """The refund, and whether an earlier request with this key had made it."""
    if key in _by_key:
        return _by_key[key], True
    made = {"id": f"re_{len(refunds) + 1}", "object": "refund", "status": "succeeded"}
    refunds.append(made | {"charge": fields["charge"], "amount": int(fields["amount"])})
    if key:
        _by_key[key] = refunds[-1]
    return refunds[-1], False


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        status, replayed = 200, False
        with _lock:
            if self.path == "/v1/chat/completions":
                reply = complete(json.loads(body))
            elif self.path == "/v1/refunds":
                key = self.headers["Idempotency-Key"]
                reply, replayed = create_refund(dict(parse_qsl(body)), key)
            else:
                status, reply = 404, {"error": {"message": f"no such path: {self.path}"}}
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        if replayed:
            self.send_header("Idempotent-Replayed", "true")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_: object) -> None:
        pass


_server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=_server.serve_forever, daemon=True).start()
URL = f"http://127.0.0.1:{_server.server_port}"
