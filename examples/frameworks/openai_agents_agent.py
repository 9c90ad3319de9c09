"""The SDK tells the model that a tool failed, and the model refunds again. A key fixes it.

python -m examples.frameworks.openai_agents_agent
agentidem-otel test examples.frameworks.openai_agents_agent:broken
"""

from collections.abc import Mapping
from typing import Any

from agents import Agent, Runner, function_tool, set_trace_processors
from agents.testing import ModelCall, ModelStep, ScriptedModel, assistant_message, function_call

from agentidem_analyzer import test_agent
from agentidem_otel import write

set_trace_processors([])  # the default one uploads every trace to OpenAI

refunds: list[str] = []
keys: set[str] = set()


def reset() -> None:
    refunds.clear()
    keys.clear()


@function_tool
@write(identity=lambda payment_id: payment_id, idempotency_key=lambda key: key)
async def refund(payment_id: str, key: str | None = None) -> str:
    """Refund a payment, once for each key."""
    if key not in keys:
        refunds.append(payment_id)
    if key is not None:
        keys.add(key)
    return "refunded"


def retrying_model(arguments: Mapping[str, Any]) -> ScriptedModel:
    """Stands in for a model: it calls `refund`, and once more if that fails."""

    def respond(call: ModelCall) -> ModelStep:
        results = [item["output"] for item in call.input if "output" in item]
        if not results or (len(results) == 1 and "error" in results[0]):
            return ModelStep([function_call("refund", arguments, call_id=f"call_{len(results)}")])
        return ModelStep([assistant_message(results[-1])])

    return ScriptedModel([ModelStep.respond(respond)] * 3)


async def run(arguments: Mapping[str, Any]) -> None:
    agent = Agent(name="support", model=retrying_model(arguments), tools=[refund])
    await Runner.run(agent, "Refund pay_1.")


async def broken() -> None:
    await run({"payment_id": "pay_1"})


async def fixed() -> None:
    await run({"payment_id": "pay_1", "key": "refund-pay_1"})


if __name__ == "__main__":
    for target in (broken, fixed):
        print(f"{target.__name__}: {test_agent(target, reset=reset).safety}")
