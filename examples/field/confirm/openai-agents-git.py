"""Two deliveries' servers are told to commit at about the same moment, in up to 200 rounds.

Each looks for staged changes and then commits, with no lock. If the other's commit falls between
that look and its reading of HEAD, it adds an empty commit. With `again` they take turns instead.
"""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fakes import confirm

HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}}
HELLO |= {"clientInfo": {"name": "confirm", "version": "1"}}
COMMIT = {"name": "git_commit", "arguments": {"repo_path": ".", "message": "Add the notes"}}
TAKE_TURNS = "again" in sys.argv


def git(*words: str) -> str:
    return subprocess.check_output(["git", "-C", "repo", *words], text=True)


def send(server: Any, **message: object) -> None:
    print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)


git("init", "-q")
with ExitStack() as stack:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    servers: list[Any] = [subprocess.Popen("mcp-server-git", cwd="repo", **pipes) for _ in range(2)]
    for server in map(stack.enter_context, servers):
        send(server, id=0, method="initialize", params=HELLO)
        server.stdout.readline()
        send(server, method="notifications/initialized")
    before = 0
    for turn in range(1, 4 if TAKE_TURNS else 201):
        Path("repo/notes.txt").write_text(f"{turn}\n")
        git("add", "notes.txt")
        for server in servers:
            send(server, id=turn, method="tools/call", params=COMMIT)
            server.stdout.readline() if TAKE_TURNS else time.sleep(turn % 20 / 1000)
        for server in [] if TAKE_TURNS else servers:
            server.stdout.readline()
        total = int(git("rev-list", "--count", "HEAD"))
        if (made := total - before) > 1:
            break
        before = total
confirm(made, f"commits in round {turn}")
