"""OTLP JSON spans in every spelling seen in the wild: snake_case, enum names, gaps and nulls."""

from typing import Any

from ...model import Span
from ..read_state import MAX_VALUE_DEPTH, TOO_DEEP, BadRecord
from .values import hex_id, load_json, microseconds


def _fields(value: object, what: str) -> dict[str, Any]:
    """An object's fields under names that are the same in camelCase and snake_case."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise BadRecord(f"{what} is not an object")
    return {name.replace("_", "").lower(): item for name, item in value.items()}


def _items(value: object, what: str) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise BadRecord(f"{what} are not a list")
    return value or []


def read_span(data: bytes, environment: str) -> Span:
    record = load_json(data)
    get = _fields(record, "a span").get
    status = _fields(get("status"), "its status")
    events = _items(get("events"), "its events")
    return Span(
        hex_id(get("traceid"), 32),
        hex_id(get("spanid"), 16),
        hex_id(get("parentspanid"), 16),
        str(get("name") or ""),
        microseconds(get("starttimeunixnano"), 1000),
        microseconds(get("endtimeunixnano"), 1000),
        attributes_of(record),
        environment,
        status.get("code") in (2, "2", "STATUS_CODE_ERROR", "ERROR"),
        str(status.get("message") or ""),
        tuple((str(_fields(e, "an event").get("name", "")), attributes_of(e)) for e in events),
    )


def attributes_of(owner: object) -> dict[str, Any]:
    return _pairs(_fields(owner, "a resource or event").get("attributes"), 0)


def _pairs(pairs: object, depth: int) -> dict[str, Any]:
    entries = (_fields(pair, "an attribute") for pair in _items(pairs, "its attributes"))
    return {str(entry.get("key")): value_of(entry.get("value"), depth) for entry in entries}


def value_of(value: object, depth: int = 0) -> Any:
    if depth > MAX_VALUE_DEPTH:
        raise BadRecord(TOO_DEEP)
    for kind, inner in _fields(value, "an attribute's value").items():
        if inner is None:
            continue
        if kind == "arrayvalue":
            items = _items(_fields(inner, "an array").get("values"), "an array's values")
            return [value_of(item, depth + 1) for item in items]
        if kind == "kvlistvalue":
            return _pairs(_fields(inner, "a map").get("values"), depth + 1)
        if kind.endswith("value") and not isinstance(inner, dict | list):
            return inner
    return None
