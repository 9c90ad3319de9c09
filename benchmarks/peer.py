"""Bugs found and correct agents passed: this project beside `agentidem` 1.0.1 from PyPI.

The peer is installed in an environment of its own, where this same file scores it.
"""

import importlib
import itertools
import json
import subprocess
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from examples.patterns import PATTERNS

PEER = "agentidem==1.0.1"
Verdicts = dict[str, list[str]]


def verdicts(judge: Callable[[Any, Any, int], str]) -> Verdicts:
    world = importlib.import_module("examples.patterns.world")
    modules = {name: importlib.import_module(f"examples.patterns.{name}") for name in PATTERNS}
    return {
        name: [judge(agent, world, module.DEPTH) for agent in (module.broken, module.fixed)]
        for name, module in modules.items()
    }


def ours() -> Verdicts:
    from agentidem_analyzer import test_agent

    return verdicts(
        lambda agent, world, depth: test_agent(agent, reset=world.reset, depth=depth).safety
    )


def theirs() -> Verdicts:
    """The same pattern files, with their decorators pointed at the peer's."""
    peer = importlib.import_module("agentidem")
    stand_in: Any = types.ModuleType("agentidem_otel")
    stand_in.read = peer.read
    # It has no option for a key or an effect id.
    stand_in.write = lambda identity, **_: peer.write(identity=identity)
    sys.modules["agentidem_otel"] = stand_in
    for name in PATTERNS:  # let the patterns' retries catch whichever error it injects
        vars(importlib.import_module(f"examples.patterns.{name}"))["TimeoutError"] = Exception

    def judge(agent: Callable[[], None], world: Any, _depth: int) -> str:
        # It has no reset either, so it is given one: after the baseline, and from an invariant,
        # which it calls after each case. The two deliveries of a case still share their state.
        calls = itertools.count()

        def delivery() -> None:
            if next(calls) < 2:
                world.reset()
            agent()

        report = peer.test_agent("pattern", delivery, invariants=[lambda _: world.reset()])
        return "safe" if report.safe else "unsafe"

    return verdicts(judge)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        python = str(Path(folder, "bin", "python"))
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", PEER], check=True)
        answer = subprocess.check_output([python, "-m", "benchmarks.peer", "--as-peer"])
    tools: dict[str, Verdicts] = {"agentidem-otel": ours(), PEER: json.loads(answer)}
    print(f"{'broken, fixed':24}" + "".join(f"{tool:20}" for tool in tools))
    for name in PATTERNS:
        print(f"{name:24}" + "".join(f"{', '.join(each[name]):20}" for each in tools.values()))
    for label, side, right in (("bugs found", 0, "unsafe"), ("correct agents passed", 1, "safe")):
        scores = (sum(pair[side] == right for pair in each.values()) for each in tools.values())
        print(f"{label:24}" + "".join(f"{f'{score} of {len(PATTERNS)}':20}" for score in scores))


if __name__ == "__main__":
    print(json.dumps(theirs())) if "--as-peer" in sys.argv else main()
