"""Strands' agent with its stock tool for AWS."""

from strands import Agent
from strands.models.openai import OpenAIModel
from strands_tools import use_aws


def ask(text: str) -> None:
    Agent(model=OpenAIModel(model_id="gpt-5"), tools=[use_aws])(text)
