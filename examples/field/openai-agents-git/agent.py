"""The stock agent of OpenAI's Agents SDK, with the reference MCP server for git."""

import asyncio
import os
import sys

from agents import Agent, Runner
from agents.mcp import MCPServerStdio


async def main() -> None:
    server = {"command": "mcp-server-git", "cwd": os.environ["REPO"]}
    # The usual 5 seconds run out on a busy machine, before the server has started.
    async with MCPServerStdio(server, client_session_timeout_seconds=120) as git:
        agent = Agent(name="Committer", model="gpt-5", mcp_servers=[git])
        print((await Runner.run(agent, sys.argv[1])).final_output)


asyncio.run(main())
