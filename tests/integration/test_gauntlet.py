"""The whole gauntlet, and its totals in the manual."""

from collections import Counter
from contextlib import closing
from functools import cache, partial
from pathlib import Path

import pytest

from gauntlet.agents import AGENTS
from gauntlet.judge import complaints, run_agent
from gauntlet.world import World

MANUAL = Path(__file__).parents[2] / "docs/performance.md"


@pytest.fixture(scope="module")
def outcome_of():
    with closing(World()) as world:
        yield cache(partial(run_agent, world=world))


@pytest.mark.parametrize("agent", AGENTS, ids=str)
def test_verdicts_agree_with_the_service(agent, outcome_of):
    assert list(complaints(agent, outcome_of(agent))) == []


def test_the_manual_has_the_totals(outcome_of):
    outcomes = [outcome_of(agent) for agent in AGENTS]
    columns = [
        [run for each in outcomes for run in each.by_default.runs],
        [run for each in outcomes for run in each.duplicate_request.runs],
        [run for each in outcomes for run in each.production],
    ]
    counts = [Counter((run.duplicated, run.safety) for run in runs) for runs in columns]
    rows = {"agents": [len(AGENTS)] * len(columns), "runs": map(len, columns)}
    for duplicated, title in ((True, "with a duplicate"), (False, "without one")):
        for safety in ("unsafe", "inconclusive", "safe"):
            rows[f"{title}: {safety}"] = [each[duplicated, safety] for each in counts]
    table = "".join(
        f"| {title} | {' | '.join(f'{n:,}' for n in figures)} |\n"
        for title, figures in rows.items()
    )
    assert table in MANUAL.read_text(), f"The table should be:\n{table}"
