"""Strands gives a tool's error to the model, and the model refunds again. A key fixes it.

python -m examples.frameworks.strands_agent
agentidem-otel test examples.frameworks.strands_agent:broken
"""

import json
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any, NoReturn

from strands import Agent, tool
from strands.models import Model
from strands.types.content import Messages

from agentidem_analyzer import test_agent
from agentidem_otel import write

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # nothing here needs AWS credentials

refunds: list[str] = []
keys: set[str] = set()


def reset() -> None:
    refunds.clear()
    keys.clear()


@tool
@write(identity=lambda payment_id: payment_id, idempotency_key=lambda key: key)
async def refund(payment_id: str, key: str | None = None) -> str:
    """Refund a payment, once for each key."""
    if key not in keys:
        refunds.append(payment_id)
    if key is not None:
        keys.add(key)
    return "refunded"


class RetryingModel(Model):
    """Stands in for a model: it calls `refund`, and once more if that fails."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.arguments = arguments

    async def stream(self, messages: Messages, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        blocks = [block for message in messages for block in message["content"]]
        results = [block["toolResult"]["status"] for block in blocks if "toolResult" in block]
        calls = results in ([], ["error"])
        yield {"messageStart": {"role": "assistant"}}
        if calls:
            use = {"name": "refund", "toolUseId": f"call_{len(results)}"}
            given = {"input": json.dumps(self.arguments)}
            yield {"contentBlockStart": {"start": {"toolUse": use}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": given}}}
        else:
            yield {"contentBlockDelta": {"delta": {"text": results[-1]}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if calls else "end_turn"}}

    def get_config(self) -> dict[str, Any]:
        return {}

    def update_config(self, **model_config: Any) -> None:
        pass

    def structured_output(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError


def run(arguments: Mapping[str, Any]) -> None:
    agent = Agent(model=RetryingModel(arguments), tools=[refund], callback_handler=None)
    agent("Refund pay_1.")


def broken() -> None:
    run({"payment_id": "pay_1"})


def fixed() -> None:
    run({"payment_id": "pay_1", "key": "refund-pay_1"})


if __name__ == "__main__":
    for target in (broken, fixed):
        print(f"{target.__name__}: {test_agent(target, reset=reset).safety}")
