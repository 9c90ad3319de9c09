"""The same task is given to mini-swe-agent twice, and its model says the same both times."""

import json
import os
import subprocess
import tomllib
from pathlib import Path

from fakes import Server, confirm, model

suite = tomllib.loads(Path("agentidem.toml").read_text())["test"]["mini-swe-agent"]
with Server({"POST *": model(*json.loads(Path("model.json").read_text()))}) as chat:
    env = {**os.environ, **suite["env"], "OPENAI_BASE_URL": chat.url, "NO_PROXY": "127.0.0.1"}
    env |= {"PROJECT": "project", "MSWEA_GLOBAL_CONFIG_DIR": str(Path("state").resolve())}
    for _ in range(2):
        subprocess.run(
            ["sh", "-c", suite["command"]], env=env, stdin=subprocess.DEVNULL, check=True
        )
confirm(Path("project/CHANGELOG.md").read_text().count("Fix the login page"), "lines")
