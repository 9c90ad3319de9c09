"""The mail server takes the message, and its reply is lost. The model calls the tool again.

With `once`, the model leaves it at that, which shows that no code resends. With `redelivery`,
nothing fails, and the task is given twice; with `race`, twice at once. With `repeat`, nothing
fails, and the model calls twice all the same. With `timeout`, the tool's result is lost instead,
and after 5 minutes the model is given an error.
"""

import json
import os
import shutil
import socketserver
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

from fakes import Reply, Request, Server, confirm

HOW = sys.argv[1] if sys.argv[1:] else "lost"
CALL = json.loads(Path("model.json").read_text())[0]
SUITE = tomllib.loads(Path("agentidem.toml").read_text())["test"]["pydantic-ai-mail"]
ANSWERS = {b"EHLO": b"250-fake\r\n250 AUTH PLAIN", b"AUTH": b"235 OK", b"QUIT": b"221 Bye"}
mails: list[bytes] = []


class Mailbox(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        self.wfile.write(b"220 fake\r\n")
        for line in self.rfile:
            if (verb := line[:4].upper()) == b"DATA":
                self.wfile.write(b"354 Go ahead\r\n")
                mails.append(b"".join(iter(self.rfile.readline, b".\r\n")))
                if HOW in ("lost", "once") and len(mails) == 1:
                    return
            self.wfile.write(ANSWERS.get(verb, b"250 OK") + b"\r\n")


def respond(request: Request) -> Reply:
    """Anthropic's messages, streamed."""
    asked = request.json()
    blocks = [block for each in asked["messages"] for block in each["content"]]
    results = [each for each in blocks if each["type"] == "tool_result"]
    if results:
        print("The model is told:", results[-1]["content"])
    has_failed = any(each["is_error"] or "unknown" in str(each["content"]) for each in results)
    tries_again = HOW == "repeat" or (has_failed and HOW != "once")
    if len(results) < 1 + tries_again:
        block = {"type": "tool_use", "id": f"call_{len(results)}", "name": CALL["tool"]}
        block["input"], ending = CALL["arguments"], "tool_use"
    else:
        block, ending = {"type": "text", "text": "Done."}, "end_turn"
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "msg", "role": "assistant", "model": asked["model"], "usage": usage}
    events = [
        {"type": "message_start", "message": message | {"type": "message", "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": ending}, "usage": usage},
        {"type": "message_stop"},
    ]
    body = "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)
    return Reply(body.encode(), content_type="text/event-stream")


with (
    Server({"POST /v1/messages": respond}) as fake,
    socketserver.ThreadingTCPServer(("127.0.0.1", 0), Mailbox) as smtp,
):
    threading.Thread(target=smtp.serve_forever, daemon=True).start()
    env = os.environ | SUITE["env"]
    env["ANTHROPIC_BASE_URL"] = fake.url
    env["SMTP_URL"] = f"smtp://127.0.0.1:{smtp.server_address[1]}"
    if HOW == "timeout":
        Path("bin").mkdir(exist_ok=True)
        starter, server = Path("bin/mcp-email-server"), shutil.which("mcp-email-server")
        starter.write_text(f'#!/bin/sh\n"{server}" stdio | sed -u "0,/Email sent succ/{{//d}}"\n')
        starter.chmod(0o755)
        env["PATH"] = f"{starter.parent.absolute()}:{env['PATH']}"
    ask = ["python", "-c", "import agent, asyncio; asyncio.run(agent.ask('Tell Ada.'))"]
    other = subprocess.Popen(ask, env=env) if HOW == "race" else None
    for _ in range(1 + (HOW == "redelivery")):
        subprocess.run(ask, env=env, check=True)
    if other:
        other.wait()
    smtp.shutdown()
confirm(len(mails), "mails")
