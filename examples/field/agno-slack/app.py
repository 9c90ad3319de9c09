"""An agent behind AgentOS's Slack interface, which streams its answer into the thread."""

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from agno.os import AgentOS
from agno.os.interfaces.slack import Slack

agent = Agent(name="Helper", model=OpenAIChat(id="gpt-5"))
# AgentOS does not read AGNO_TELEMETRY, as the agent does.
app = AgentOS(agents=[agent], interfaces=[Slack(agent=agent)], telemetry=False).get_app()
