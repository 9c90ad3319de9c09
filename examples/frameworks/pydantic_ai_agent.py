"""A Pydantic AI tool turns a timeout into `ModelRetry`, and the model refunds again.

python -m examples.frameworks.pydantic_ai_agent
agentidem-otel test examples.frameworks.pydantic_ai_agent:broken
agentidem-otel test examples.frameworks.pydantic_ai_agent:fixed
"""

from pydantic_ai import Agent, ModelRetry
from pydantic_ai.models.test import TestModel

from agentidem_analyzer import test_agent
from agentidem_otel import write

refunds: dict[str, str] = {}  # the payment service's records, by idempotency key


@write(identity=lambda payment_id: payment_id, idempotency_key=lambda key: key)
def send_refund(payment_id: str, key: str | None) -> None:
    refunds.setdefault(key or f"unkeyed-{len(refunds)}", payment_id)


async def run(*, keyed: bool) -> None:
    agent = Agent(TestModel())  # it calls each tool, and again when told to retry

    @agent.tool_plain
    def refund(payment_id: str) -> str:
        """Refund a payment."""
        try:
            send_refund(payment_id, f"refund-{payment_id}" if keyed else None)
        except TimeoutError as error:
            raise ModelRetry("The payment service timed out.") from error
        return "refunded"

    await agent.run("Refund my payment.")


async def broken() -> None:
    await run(keyed=False)


async def fixed() -> None:
    await run(keyed=True)


if __name__ == "__main__":
    for target in (broken, fixed):
        print(f"{target.__name__}: the suite says {test_agent(target, reset=refunds.clear).safety}")
