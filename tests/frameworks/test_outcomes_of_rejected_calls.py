"""A call that the framework turns away inside our hook never ran."""

import pytest
from agents import Agent, function_tool
from agents.tool_context import ToolContext

from agentidem_otel.integrations.openai_agents import instrument
from support import ours


@pytest.mark.parametrize("arguments", ['{"payment_id": []}', "{"])
async def test_arguments_that_the_openai_agents_sdk_rejects(arguments, world, spans):
    def refund(payment_id: str):
        return world.make(payment_id)

    agent = instrument(Agent("support", tools=[function_tool(refund)]), write=["refund"])
    context = ToolContext(None, tool_name="refund", tool_call_id="1", tool_arguments=arguments)
    await agent.tools[0].on_invoke_tool(context, arguments)
    assert ([ours(span)["status"] for span in spans()], world.effects) == (["FAILED"], [])
