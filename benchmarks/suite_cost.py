"""What a fresh process for each case costs: `test` beside `test_agent`, on a LangGraph agent."""

import json
from functools import partial

from .measure import Cost, run, side_by_side

_EXAMPLE = "examples.frameworks.langgraph_interrupt"
# Of the example's two agents, this one has more runs, so it is the harder for the command.
_AGENT, _VERDICT = "broken", "unsafe"
_IN_PROCESS = f"""
from agentidem_analyzer import test_agent
from {_EXAMPLE} import {_AGENT}, refunds

print(test_agent({_AGENT}, reset=refunds.clear).model_dump_json())
"""
# So that LangGraph sends nothing out, whatever the caller's environment says.
_NO_TRACING = [f"{x}_TRACING{v}=false" for x in ("LANGSMITH", "LANGCHAIN") for v in ("", "_V2")]


def side_by_side_costs(python: str, runs: int) -> tuple[float, float]:
    """The median seconds of the command, and of a new process that calls `test_agent`.

    Args:
        python: An interpreter that has LangGraph. Call this from the root of the repository.
    """
    counts: set[int] = set()

    def suite(*words: str) -> Cost:
        cost, output = run(["env", *_NO_TRACING, python, *words], exits=(0, 1))
        report = json.loads(output)
        counts.add(report["coverage"]["runs"])
        if report["safety"] != _VERDICT:
            raise SystemExit(f"WRONG ANSWER on {_EXAMPLE}: {report['safety']}, not {_VERDICT}")
        if len(counts) > 1:
            raise SystemExit(f"WRONG ANSWER on {_EXAMPLE}: the runs differ, {sorted(counts)}")
        return cost

    command, in_process = side_by_side(
        runs,
        partial(suite, "-m", "agentidem_analyzer", "test", f"{_EXAMPLE}:{_AGENT}", "--json"),
        partial(suite, "-c", _IN_PROCESS),
    )
    return command.seconds, in_process.seconds
