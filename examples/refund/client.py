"""What both agents share: the HTTP calls, and an ordinary retry loop."""

import json
import os
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.request import ProxyHandler, Request, build_opener

from agentidem_otel import read, write

T = TypeVar("T")


def call(path: str, body: dict[str, Any] | None = None, key: str | None = None) -> Any:
    address = os.environ.get("PAYMENTS_URL", "http://127.0.0.1:8765")
    data = None if body is None else json.dumps(body).encode()
    request = Request(address + path, data, {"Idempotency-Key": key} if key else {})
    with build_opener(ProxyHandler({})).open(request, timeout=10) as reply:
        return json.load(reply)


def with_retries(action: Callable[..., T], *args: Any) -> T:
    for _ in range(2):
        try:
            return action(*args)
        except TimeoutError:
            continue
    return action(*args)


@read
def get_payment(payment_id: str) -> Any:
    return call(f"/payments/{payment_id}")


@write(identity=lambda payment_id: payment_id, idempotency_key=lambda payment_id: payment_id)
def create_order(payment_id: str) -> Any:
    return call("/order", {"payment_id": payment_id}, key=payment_id)


@write(identity=lambda payment_id: payment_id, idempotency_key=lambda payment_id: payment_id)
def cancel_order(payment_id: str) -> Any:
    return call("/cancellation", {"payment_id": payment_id}, key=payment_id)


def reset() -> None:
    call("/reset", {})
