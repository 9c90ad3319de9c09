"""Telegram takes nanobot's message, and its reply comes too late. nanobot sends it again.

With `redelivery`, nothing fails, and the same update arrives twice.
"""

import os
import ssl
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from fakes import Server, confirm, free_port, listening, model, wait_until

REDELIVERS, SEND = "redelivery" in sys.argv, "POST */sendMessage"
BOT = {"id": 1, "is_bot": True, "first_name": "Bot", "username": "a_bot"}
MESSAGE = {"message_id": 8, "date": 1767225600, "chat": {"id": 42, "type": "private"}}


class Telegram(Server):
    """Its address is fixed in nanobot, so this is a proxy that answers each tunnel itself."""

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.recv(4096)
        request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("cert.pem", "key.pem")
        with suppress(ssl.SSLEOFError):  # nanobot has stopped waiting
            super().finish_request(context.wrap_socket(request, server_side=True), client_address)


def send(request: object) -> object:
    if not REDELIVERS and len(telegram.got(SEND)) == 1:
        time.sleep(35)  # it waits for 30
    return {"ok": True, "result": MESSAGE}


def deliver() -> None:
    headers = {"Content-Type": "application/json", "X-Telegram-Bot-Api-Secret-Token": "secret"}
    update = Request(f"http://127.0.0.1:{port}/telegram", Path("event.json").read_bytes(), headers)
    build_opener(ProxyHandler({})).open(update).close()


certify = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=fake"
names = ["-addext", "subjectAltName=DNS:api.telegram.org"]
subprocess.run([*certify.split(), *names], check=True, capture_output=True)
routes = {
    SEND: send,
    "POST */getMe": lambda request: {"ok": True, "result": BOT},
    "POST */editMessageText": lambda request: {"ok": True, "result": MESSAGE},
    "POST *": lambda request: {"ok": True, "result": True},
}
with Telegram(routes) as telegram, Server({"POST *": model()}) as chat:
    port = free_port()
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | {
        "HOME": str(Path("home").resolve()),
        "PORT": str(port),
        "WEBHOOK_SECRET": "secret",
        "MODEL_URL": chat.url,
        "HTTPS_PROXY": telegram.url,
        "SSL_CERT_FILE": "cert.pem",
    }
    with subprocess.Popen(["sh", "gateway.sh"], env=env) as gateway:
        try:
            wait_until(lambda: listening(port), 300)
            deliver()
            if REDELIVERS and wait_until(lambda: telegram.got("POST */editMessageText")):
                deliver()
            wait_until(lambda: len(telegram.got(SEND)) > 1, 180)
        finally:
            gateway.kill()
confirm(len(telegram.got(SEND)), f"messages, after {len(chat.requests)} model calls")
