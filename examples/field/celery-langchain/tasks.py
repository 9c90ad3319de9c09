"""LangChain's agent with its Jira toolkit, in a Celery task. Every setting is the default."""

from celery import Celery
from langchain.agents import create_agent
from langchain_community.agent_toolkits.jira.toolkit import JiraToolkit
from langchain_community.utilities.jira import JiraAPIWrapper

app = Celery()
tools = JiraToolkit.from_jira_api_wrapper(JiraAPIWrapper()).get_tools()
agent = create_agent("openai:gpt-5", tools)


@app.task
def ask(text: str) -> None:
    agent.invoke({"messages": [{"role": "user", "content": text}]})
