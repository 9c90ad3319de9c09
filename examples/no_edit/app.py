"""A support agent behind Stripe's webhook. Nothing in it knows of agentidem-otel or OpenTelemetry.

export OPENAI_API_KEY=... STRIPE_API_KEY=... WEBHOOK_SECRET=... OTEL_SERVICE_NAME=support
opentelemetry-instrument uvicorn examples.no_edit.app:app
agentidem-otel analyze --jaeger http://127.0.0.1:16686 --service support --since 1h

Stripe may deliver an event twice. `/webhook` then refunds twice, and `/fixed` does not.
"""

import os

from fastapi import FastAPI, Request
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from stripe import StripeClient

stripe = StripeClient(
    os.environ["STRIPE_API_KEY"],
    base_addresses={"api": os.environ.get("STRIPE_URL", "https://api.stripe.com")},
)


@tool
def refund(charge: str, config: RunnableConfig) -> str:
    """Refund half of a charge."""
    amount = stripe.v1.charges.retrieve(charge).amount // 2
    # Given no key, Stripe's client makes up a new one for each call.
    options = config["configurable"]["stripe_options"]
    return stripe.v1.refunds.create({"charge": charge, "amount": amount}, options).id


model = ChatOpenAI(model="gpt-4.1-mini").bind_tools([refund])
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([refund]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
agent = graph.compile()
app = FastAPI()


async def handle(request: Request, *, with_a_key: bool) -> None:
    signature, secret = request.headers["Stripe-Signature"], os.environ["WEBHOOK_SECRET"]
    event = stripe.construct_event(await request.body(), signature, secret)
    ticket = f"The order was late. Make up for it on charge {event.data.object['id']}"
    options = {"idempotency_key": f"refund-{event.id}"} if with_a_key else {}
    await agent.ainvoke(
        {"messages": [("user", ticket)]}, {"configurable": {"stripe_options": options}}
    )


@app.post("/webhook")
async def webhook(request: Request) -> None:
    await handle(request, with_a_key=False)


@app.post("/fixed")
async def fixed(request: Request) -> None:
    await handle(request, with_a_key=True)
