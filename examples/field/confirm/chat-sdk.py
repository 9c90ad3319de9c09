"""Slack starts the answer's message, and its reply is lost. The client starts another."""

import hmac
import os
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from fakes import Server, confirm, free_port, listening, model, reply_lost, wait_until

START, SECRET = "POST /api/chat.startStream", "secret"


def ok(request: object) -> object:
    return {"ok": True, "ts": f"{time.time():.6f}", "user_id": "U0STANDIN"}


routes = {"POST /v1/chat/completions": model(), START: reply_lost(ok), "POST /api/*": ok}
with Server(routes) as fake, ExitStack() as programs:
    port, redis = free_port(), free_port()
    env = os.environ | {
        "PORT": str(port),
        "REDIS_URL": f"redis://127.0.0.1:{redis}",
        "OPENAI_BASE_URL": f"{fake.url}/v1",
        "OPENAI_API_KEY": "placeholder",
        "SLACK_API_URL": f"{fake.url}/api/",
        "SLACK_BOT_TOKEN": "placeholder",
        "SLACK_SIGNING_SECRET": SECRET,
    }
    for line in (f"redis-server --bind 127.0.0.1 --port {redis}", "node bot.mjs"):
        program = subprocess.Popen(line.split(), env=env, stdout=subprocess.DEVNULL)
        programs.callback(programs.enter_context(program).kill)
    wait_until(lambda: listening(redis) and listening(port))
    body, now = Path("event.json").read_bytes(), str(int(time.time()))
    digest = hmac.new(SECRET.encode(), f"v0:{now}:".encode() + body, "sha256").hexdigest()
    headers = {
        "Content-Type": "application/json",
        "X-Slack-Request-Timestamp": now,
        "X-Slack-Signature": f"v0={digest}",
    }
    request = Request(f"http://127.0.0.1:{port}/slack", body, headers)
    build_opener(ProxyHandler({})).open(request).close()
    wait_until(lambda: fake.got("POST /api/chat.stopStream"))
confirm(len(fake.got(START)), "messages")
