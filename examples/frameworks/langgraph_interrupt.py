"""A LangGraph node that pauses for approval runs again from its top, and refunds twice.

python -m examples.frameworks.langgraph_interrupt
agentidem-otel test examples.frameworks.langgraph_interrupt:broken
agentidem-otel test examples.frameworks.langgraph_interrupt:fixed
"""

from collections.abc import Callable
from typing import TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, interrupt

from agentidem_analyzer import test_agent
from agentidem_otel import write

refunds: dict[str, str] = {}  # the payment service's records, by idempotency key


@write(identity=lambda payment_id: payment_id, idempotency_key=lambda key: key)
def refund(payment_id: str, key: str | None = None) -> None:
    refunds.setdefault(key or f"unkeyed-{len(refunds)}", payment_id)


class Ticket(TypedDict):
    payment_id: str


def refund_then_ask(state: Ticket) -> None:
    refund(state["payment_id"])
    interrupt("Approve this refund?")  # the resume starts this function again


def ask_then_refund(state: Ticket) -> None:
    if interrupt("Approve this refund?"):
        # The order cures the resume. The key cures retries and redeliveries.
        refund(state["payment_id"], key=f"refund-{state['payment_id']}")


def run(node: Callable[..., None]) -> None:
    builder = StateGraph(Ticket)
    builder.add_node("refund", node, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    builder.add_edge(START, "refund")
    graph = builder.compile(checkpointer=InMemorySaver())
    thread: RunnableConfig = {"configurable": {"thread_id": "ticket-1"}}
    graph.invoke({"payment_id": "pay_1"}, thread)
    graph.invoke(Command(resume=True), thread)


def broken() -> None:
    run(refund_then_ask)


def fixed() -> None:
    run(ask_then_refund)


if __name__ == "__main__":
    for agent in (broken, fixed):
        refunds.clear()
        agent()
        made = len(refunds)
        report = test_agent(agent, reset=refunds.clear)
        print(f"{agent.__name__}: {made} refunded with no fault; the suite says {report.safety}")
