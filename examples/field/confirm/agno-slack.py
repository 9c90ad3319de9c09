"""Slack starts the answer's message, and its reply is lost. The client starts another.

With `redelivery`, nothing fails, and Slack's retry of the event reaches a second process.
"""

import hmac
import os
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from fakes import Server, confirm, free_port, listening, model, reply_lost, wait_until

REDELIVERS, START, SECRET = "redelivery" in sys.argv, "POST /api/chat.startStream", "secret"
CERTIFICATE = (
    "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -keyout key.pem -out cert.pem "
    "-subj /CN=slack.com -addext subjectAltName=DNS:slack.com"
)


class Slack(Server):
    """Its address is fixed in agno, so this is a proxy that answers each tunnel itself."""

    def finish_request(self, request: Any, client_address: Any) -> None:
        head = b""
        while not head.endswith(b"\r\n\r\n") and (piece := request.recv(4096)):
            head += piece
        request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("cert.pem", "key.pem")
        with context.wrap_socket(request, server_side=True) as inside:
            super().finish_request(inside, client_address)


def ok(request: object) -> object:
    return {"ok": True, "ts": f"{time.time():.6f}"}


def deliver(port: int, retry: int) -> None:
    body, now = Path("event.json").read_bytes(), str(int(time.time()))
    digest = hmac.new(SECRET.encode(), f"v0:{now}:".encode() + body, "sha256").hexdigest()
    headers = {"X-Slack-Request-Timestamp": now, "X-Slack-Signature": f"v0={digest}"}
    headers |= {"X-Slack-Retry-Num": str(retry)} if retry else {}
    request = Request(f"http://127.0.0.1:{port}/slack/events", body, headers)
    build_opener(ProxyHandler({})).open(request).close()


subprocess.run(CERTIFICATE.split(), check=True, capture_output=True)
with (
    Slack({START: ok if REDELIVERS else reply_lost(ok), "*": ok}) as slack,
    Server({"POST /v1/chat/completions": model()}) as openai,
    ExitStack() as apps,
):
    env = os.environ | {
        "AGNO_TELEMETRY": "false",
        "HTTPS_PROXY": slack.url,
        "SSL_CERT_FILE": "cert.pem",
        "OPENAI_BASE_URL": f"{openai.url}/v1",
        "OPENAI_API_KEY": "placeholder",
        "SLACK_TOKEN": "placeholder",
        "SLACK_SIGNING_SECRET": SECRET,
    }
    for retry in range(1 + REDELIVERS):
        port = free_port()
        words = ["uvicorn", "app:app", "--port", str(port), "--log-level", "error"]
        apps.callback(apps.enter_context(subprocess.Popen(words, env=env)).kill)
        wait_until(lambda port=port: listening(port))
        deliver(port, retry)
        wait_until(lambda retry=retry: len(slack.got("POST /api/chat.stopStream")) > retry)
confirm(len(slack.got(START)), "messages")
