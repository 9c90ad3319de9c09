"""A seeded sample of the gauntlet. The integration tests run all of it."""

from contextlib import closing

import pytest

from gauntlet.agents import Agent, sample
from gauntlet.judge import complaints, run_agent
from gauntlet.world import World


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
