"""A seeded sample of the gauntlet. The integration tests run all of it."""

import random
from contextlib import closing

import pytest

from gauntlet.agents import AGENTS, Agent
from gauntlet.judge import complaints, run_agent
from gauntlet.world import World


def sample():
    """Every client, retry and key, with and without decorators, and both right and wrong."""
    chosen, covered = [], set()
    for agent in random.Random(1).sample(AGENTS, len(AGENTS)):
        values = {("client", agent.client), ("retry", agent.retry), ("key", agent.key)}
        traits = {(value, agent.can_duplicate) for value in values}
        traits |= {(agent.key, agent.marked)}
        if traits - covered:
            chosen.append(agent)
            covered |= traits
    return chosen


@pytest.fixture(scope="module")
def world():
    with closing(World()) as made:
        yield made


@pytest.mark.parametrize("agent", sample(), ids=str)
def test_verdicts_agree_with_the_service(agent, world):
    assert list(complaints(agent, run_agent(agent, world))) == []


def test_a_declared_key_in_a_mail_does_not_make_two_mails_one(world):
    agent = Agent("smtplib", "in_write", "ignored")
    assert list(complaints(agent, run_agent(agent, world))) == []
