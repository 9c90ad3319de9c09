"""Agents that export over OTLP and print what really happened.

python -m integration.agents WORKLOAD SERVICE ENDPOINT PROTOCOL [ARGUMENT]...
"""

import json
import sys
import time
from collections import Counter

from opentelemetry import trace

from agentidem_otel import configure, invocation, read, record_approval, record_probe, write
from support import ROOT, World, python, retry

TOOL_SPANS = {
    "genai": {"gen_ai.tool.name": "search"},
    "mcp": {"mcp.method.name": "tools/list"},
    "openinference": {"openinference.span.kind": "TOOL"},
}

SERVER = trace.SpanKind.SERVER

world = World()
tracer = trace.get_tracer("app")
_replies_to_lose = set()


def run(workload, service, endpoints, protocol, *arguments):
    """Run a workload in a process of its own, and count the effects on each payment."""
    words = (workload, service, endpoints[protocol], protocol, *arguments)
    done = python("-m", "integration.agents", *words, cwd=ROOT / "tests")
    assert (done.returncode, done.stderr) == (0, "")
    return Counter(json.loads(done.stdout))


@read
def get_payment(payment):
    return payment


@write(identity=lambda payment: payment, idempotency_key=lambda key: key, effect_id=str)
def refund(payment, key=None):
    made = world.make(payment, key)
    if payment in _replies_to_lose:
        _replies_to_lose.remove(payment)
        raise TimeoutError
    return made


def mixed(prefix=""):
    """Every kind of span that the analyzer reads, among three that it does not."""
    with tracer.start_as_current_span("request", kind=SERVER), invocation("clean"):
        get_payment(f"{prefix}once")
        tracer.start_span("chat", attributes={"openinference.span.kind": "LLM"}).end()
        refund(f"{prefix}once")
    for _ in range(2):
        with invocation("redelivered", delivery_id=f"{prefix}message"):
            refund(f"{prefix}twice ü€")
    _replies_to_lose.update({f"{prefix}keyed", f"{prefix}lost"})
    with invocation("retried"):
        retry(refund, f"{prefix}keyed", f"{prefix}key")
        retry(refund, f"{prefix}lost")
    record_probe("refund", f"{prefix}lost", world.effects.count(f"{prefix}lost"), settled=True)
    record_approval("refund", f"{prefix}denied", False)
    refund(f"{prefix}denied")
    tracer.start_span("health", kind=SERVER).end()


def tools():
    for name, attributes in TOOL_SPANS.items():
        tracer.start_span(name, attributes=attributes).end()


def pairs(count):
    """Two traces for each payment, far apart: a trace that is missed hides a duplicate."""
    for number in [*range(int(count))] * 2:
        with invocation("pair", delivery_id=number):
            refund(f"p{number}")
        if number % 50 == 0:
            trace.get_tracer_provider().force_flush()  # a full queue would drop spans


def busy(count):
    """Bulky requests that write, and as many that do not."""
    for number in range(int(count)):
        with tracer.start_as_current_span("request", kind=SERVER), invocation("busy"):
            trace.get_current_span().set_attribute("note", "x" * 8000)
            refund(f"p{number}")
        tracer.start_span("health", kind=SERVER).end()
        if number % 25 == 0:
            trace.get_tracer_provider().force_flush()


def redelivered(count):
    """For some seconds. Each hundredth message comes again later, under a key or without one."""
    for number in range(int(count)):
        earlier = [number - 50 + keyed for keyed in (0, 1)] if number % 100 == 70 else []
        for message in (number, *earlier):
            with invocation("redelivered", delivery_id=message):
                trace.get_current_span().set_attribute("note", "x" * 1000)
                refund(f"p{message}", f"key{message}" if message % 2 else None)
        if number % 20 == 0:
            trace.get_tracer_provider().force_flush()
            time.sleep(0.12)


def late(trace_id):
    """A write in a trace that began elsewhere."""
    sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
    parent = trace.SpanContext(int(trace_id, 16), 1, is_remote=True, trace_flags=sampled)
    with trace.use_span(trace.NonRecordingSpan(parent)):
        refund("late")


if __name__ == "__main__":
    workload, service, endpoint, protocol, *arguments = sys.argv[1:]
    provider = configure(endpoint=endpoint, protocol=protocol, service_name=service)
    globals()[workload](*arguments)
    provider.shutdown()
    print(json.dumps(world.effects))
