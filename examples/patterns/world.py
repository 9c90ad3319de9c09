"""The services that the patterns call, and the record of what those really did."""

import threading

from agentidem_otel import read, write

effects: list[str] = []
marks: set[str] = set()

_keys: dict[str, int] = {}
_lock = threading.Lock()


def reset() -> None:
    for state in (effects, marks, _keys):
        state.clear()


def _make(effect: str, key: str | None) -> int:
    with _lock:
        if key in _keys:
            return _keys[key]
        effects.append(effect)
        if key is not None:
            _keys[key] = len(effects)
        return len(effects)


def claim(name: str) -> bool:
    """True for the first caller only, as with an insert under a unique constraint."""
    with _lock:
        first = name not in marks
        marks.add(name)
        return first


@read
def is_refunded(payment: str) -> bool:
    return f"refund {payment}" in effects


@write(identity=lambda payment, key=None: payment, idempotency_key=lambda key: key)
def refund(payment: str, key: str | None = None) -> int:
    return _make(f"refund {payment}", key)


@write(identity=lambda payment, key=None: payment, idempotency_key=lambda key: key)
def send_receipt(payment: str, key: str | None = None) -> int:
    return _make(f"receipt {payment}", key)


@write(identity=lambda payment, key: payment, idempotency_key=lambda key: key, effect_id=str)
def send_text(payment: str, key: str) -> int:
    """This service accepts a key, and does nothing with it."""
    return _make(f"text {payment}", None)
