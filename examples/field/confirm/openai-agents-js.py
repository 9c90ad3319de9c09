"""GitHub files the issue, and its reply is lost. The model sees an error, and calls again.

With `once`, the model leaves it at that, which shows that no code resends. With `redelivery`,
nothing fails, and the task is given twice.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from fakes import Request, Server, confirm, reply_lost

ISSUES, REDELIVERS = "POST /repos/acme/shop/issues", "redelivery" in sys.argv
TRIES = 1 if REDELIVERS or "once" in sys.argv else 2
CALL = json.loads(Path("model.json").read_text())[0]
# The server's address is fixed in its code.
REDIRECT = """
const send = fetch, there = "FAKE_URL";
globalThis.fetch = (url, how) => send(`${url}`.replace("https://api.github.com", there), how);
"""


def respond(request: Request) -> object:
    asked = request.json()["input"]
    results = [each["output"] for each in asked if each.get("type") == "function_call_output"]
    if not results or (len(results) < TRIES and "error" in json.dumps(results[-1]).lower()):
        item = {"type": "function_call", "call_id": f"call_{len(results)}", "name": CALL["tool"]}
        item["arguments"] = json.dumps(CALL["arguments"])
    else:
        text = {"type": "output_text", "text": "Done.", "annotations": []}
        item = {"type": "message", "role": "assistant", "content": [text]}
    item |= {"id": f"item_{len(results)}", "status": "completed"}
    return {"id": f"resp_{len(results)}", "status": "completed", "output": [item]}


def file(request: Request) -> object:
    return {"number": len(fake.got(ISSUES))}


with Server(
    {"POST /v1/responses": respond, ISSUES: reply_lost(file, times=not REDELIVERS)}
) as fake:
    # The agent passes PATH on to its server, but not NODE_OPTIONS.
    Path("redirect.cjs").write_text(REDIRECT.replace("FAKE_URL", fake.url))
    Path("bin").mkdir(exist_ok=True)
    starter, server = Path("bin/mcp-server-github"), shutil.which("mcp-server-github")
    starter.write_text(f'#!/bin/sh\nexec node --require ./redirect.cjs "{server}"\n')
    starter.chmod(0o755)
    env = os.environ | {
        "PATH": f"{starter.parent.absolute()}:{os.environ['PATH']}",
        "GITHUB_PERSONAL_ACCESS_TOKEN": "placeholder",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "OPENAI_BASE_URL": f"{fake.url}/v1",
        "OPENAI_API_KEY": "placeholder",
    }
    for _ in range(1 + REDELIVERS):
        subprocess.run(["node", "agent.mjs", "File an issue."], env=env, check=True)
confirm(len(fake.got(ISSUES)), "issues")
