"""Running an app under the real `opentelemetry-instrument`, and delivering to it as Stripe does."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path

import httpx
import stripe

from integration.servers import PATIENCE
from loopback import Answer
from support import ROOT

BIN = Path(sys.executable).parent
SECRET = "whsec_placeholder"


def environment(*, beside=(), without=(), **settings):
    """Only what the settings say is exported. Of other instrumentors, only those `beside` load."""
    installed = {each.name for each in entry_points(group="opentelemetry_instrumentor")}
    others = (installed | {"langchain", "openai_agents"}) - {"agentidem", *beside}
    ours = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}
    ours["OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"] = ",".join([*others, *without])
    ours |= {"LANGSMITH_TRACING": "false", "NO_PROXY": "127.0.0.1", "PYTHONPATH": ROOT}
    return {**os.environ, **{name: str(value) for name, value in (ours | settings).items()}}


@contextmanager
def serving(words, env, folder, programs=BIN):
    """Gives a client of the server, whose words have {fd} for its socket. It ends by SIGTERM."""
    log = folder / "server.log"
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as out:
        program, *rest = words.format(fd=listener.fileno()).split()
        server = subprocess.Popen(
            [programs / "opentelemetry-instrument", programs / program, *rest],
            env=env,
            cwd=folder,
            pass_fds=[listener.fileno()],
            stdout=out,
            stderr=out,
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
            yield client
        server.terminate()
        server.wait(PATIENCE)
    finally:
        server.kill()
        server.wait()
        print(log.read_text())


def deliver(client, path, event, charge="ch_1", headers=None):
    data = {"object": {"id": charge, "object": "charge"}}
    body = json.dumps({"id": event, "object": "event", "type": "charge.updated", "data": data})
    digest = stripe.WebhookSignature._compute_signature(f"{(now := 2**32)}.{body}", SECRET)
    signed = {"Stripe-Signature": f"t={now},v1={digest}", "Content-Type": "application/json"}
    return client.post(path, content=body, headers=signed | (headers or {}))


def play_the_model_and_stripe(service, charges=("ch_1",)):
    """Gives the settings that point `examples/no_edit` at the service."""

    def complete(got):
        last = json.loads(got.body)["messages"][-1]
        message = {"role": "assistant", "content": "Done."}
        if last["role"] == "user":
            arguments = json.dumps({"charge": last["content"].split()[-1]})
            function = {"name": "refund", "arguments": arguments}
            call = {"id": f"call_{len(service.got)}", "type": "function", "function": function}
            message = {"role": "assistant", "content": None, "tool_calls": [call]}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return Answer(body={"id": "chatcmpl-1", "model": "gpt-4.1-mini", "choices": [choice]})

    service.routes["/v1/chat/completions"] = complete
    for charge in charges:
        found = Answer(body={"id": charge, "object": "charge", "amount": 4200})
        service.routes[f"/v1/charges/{charge}"] = lambda _got, found=found: found
    return {
        "OPENAI_BASE_URL": f"{service.url}/v1",
        "OPENAI_API_KEY": "placeholder",
        "STRIPE_URL": service.url,
        "STRIPE_API_KEY": "placeholder",
        "WEBHOOK_SECRET": SECRET,
    }
