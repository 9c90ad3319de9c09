"""Pydantic AI's agent, with a published MCP server for mail."""

import os
from urllib.parse import urlsplit

from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset, StdioTransport
from pydantic_ai.models.anthropic import AnthropicModel


async def ask(text: str) -> None:
    smtp, env = urlsplit(os.environ["SMTP_URL"]), dict(os.environ)
    # The server takes a host and a port, and no URL.
    env["MCP_EMAIL_SERVER_SMTP_HOST"] = smtp.hostname
    env["MCP_EMAIL_SERVER_SMTP_PORT"] = str(smtp.port)
    # The usual 5 seconds can run out on a busy machine, before the server has started.
    mail = MCPToolset(StdioTransport("mcp-email-server", ["stdio"], env=env), init_timeout=120)
    await Agent(AnthropicModel("claude-sonnet-5-5"), toolsets=[mail]).run(text)
