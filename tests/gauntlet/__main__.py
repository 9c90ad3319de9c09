"""One delivery to one agent, as a command: python -m gauntlet AGENT."""

import asyncio
import os
import sys
from inspect import iscoroutine

from .agents import AGENTS
from .clients import Address

[agent] = [each for each in AGENTS if str(each) == sys.argv[1]]
if iscoroutine(result := agent.build(Address(*map(os.environ.get, ("API", "MAIL", "CLAIMS"))))()):
    asyncio.run(result)
