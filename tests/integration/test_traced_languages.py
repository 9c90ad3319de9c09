"""Discovery and faults hold for Node and for static binaries, and need no root."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from agentidem_analyzer import test_command
from agentidem_analyzer.running import seccomp
from integration.binaries import require

pytestmark = pytest.mark.skipif(bool(seccomp.why_unavailable()), reason="it needs seccomp")

# Each connects to PORT, and then refunds unless a file says that it has.
SOURCES = {
    "agent.mjs": """
import { access, appendFile, writeFile } from "node:fs/promises";
import { connect } from "node:net";
const line = connect(+process.env.PORT, "127.0.0.1");
await new Promise((done) => line.on("connect", done));
line.destroy();
if (await access("state/done").then(() => false, () => true)) {
  await appendFile("state/list", "refund\\n");
  await writeFile("state/done", "yes");
}
""",
    "agent.c": """
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static void add(char *path, char *line) { FILE *f = fopen(path, "a"); fputs(line, f); fclose(f); }
int main(void) {
  struct sockaddr_in to = {AF_INET, htons(atoi(getenv("PORT"))), {htonl(INADDR_LOOPBACK)}};
  if (connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&to, sizeof to)) return 1;
  if (access("state/done", F_OK)) { add("state/list", "refund\\n"); add("state/done", "yes"); }
}
""",
    "agent.go": """
package main
import ("net"; "os")
func main() {
  if _, err := net.Dial("tcp", "127.0.0.1:"+os.Getenv("PORT")); err != nil { panic(err) }
  if _, err := os.Stat("state/done"); err != nil {
    list, _ := os.OpenFile("state/list", os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
    list.WriteString("refund\\n")
    list.Close()
    os.WriteFile("state/done", []byte("yes"), 0o644)
  }
}
""",
}


def built(name):
    Path(name).write_text(SOURCES[name])
    if name == "agent.mjs":
        return [require("node"), name]
    compiler = [require("gcc"), "-static"] if name == "agent.c" else [require("go"), "build"]
    offline = {**os.environ, "CGO_ENABLED": "0", "GOTOOLCHAIN": "local", "GOPROXY": "off"}
    subprocess.run([*compiler, "-o", "agent", name], check=True, env=offline)
    return ["./agent"]


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.usefixtures("only_at_once")
def test_its_files_and_connections_are_found_and_faulted(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refunds = []

    def count_and_clear():
        if Path("state/list").exists():
            refunds.append(Path("state/list").read_text().count("refund"))
        shutil.rmtree("state", ignore_errors=True)
        Path("state").mkdir()

    cases = [
        f"{scenario}@write%20{file}"
        for scenario in ("concurrent_delivery", "crash_after_write")
        for file in ("list", "done")
    ]
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("PORT", port := str(server.getsockname()[1]))
        report = test_command(built(name), reset=count_and_clear, cases=cases)
    count_and_clear()
    assert [each.fired for each in report.results] == [True] * 4
    assert refunds[-4:] == [2, 2, 2, 1]
    assert f"connected to 127.0.0.1:{port}" in report.model_dump_json()


# It gives up root only once all is imported, since another user may not reach this Python.
AS_NOBODY = """
import ctypes, fcntl, json, os, subprocess, sys, tempfile
from agentidem_analyzer.running import calls, tracer
if os.geteuid() == 0:
    tracer.SUPERVISOR = (sys.argv[1], "-I", "-S", "-c", open(tracer.SUPERVISOR[-1]).read())
    os.setgid(65534); os.setuid(65534)
    ctypes.CDLL(None).prctl(4, 1)
heard, blind_spots = [], []
listener = tracer.Tracer(heard.append, blind_spots.append)
with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    subprocess.run(listener.wrap(["sh", "-c", "/bin/echo a > a"]), cwd=folder, check=True)
opened = [each.path.name for each in heard if isinstance(each, calls.Opens)]
print(json.dumps([os.geteuid(), opened, blind_spots]))
"""


def test_it_needs_no_root():
    python = require("/usr/bin/python3")
    user, opened, blind_spots = json.loads(
        subprocess.check_output([sys.executable, "-c", AS_NOBODY, python])
    )
    assert (user != 0, opened, blind_spots) == (True, ["a"], [])
