"""The default identity: a call's arguments, less those that differ between attempts."""

import re
from inspect import Parameter
from typing import Any

from .._arguments import RECEIVERS, Arguments, Signature
from .canonical import canonical_text

_FRAMEWORKS = ("agents", "celery", "fastmcp", "google", "lang", "mcp", "pydantic_ai", "strands")
# What a framework passes to a tool of its own accord: by the value's class, or by annotation.
_CONTEXT_CLASS = re.compile(r"Context(Wrapper)?$|Runtime$|CallbackManager|^Agent$")
_INJECTED = re.compile(r"RunnableConfig|Injected(State|Store|ToolCallId)")
# Names that always mean an idempotency key, and names that do if their value is the key.
_KEY_NAME = re.compile(r"(x.)?idempotency.?(key|token)", re.IGNORECASE)
_KEY_LIKE = re.compile(
    r"key|token|nonce|uuid|idem|dedup|unique|request|attempt|call|transaction|txn|correlation"
    r"|(^|_)(ref|reference|op|operation|req|tx)(_|$)|^(?!id$).{1,2}$",
    re.IGNORECASE,
)


def _is_injected(parameter: Parameter) -> bool:
    return parameter.name == "tool_call_id" or bool(_INJECTED.search(str(parameter.annotation)))


def _is_context(value: object) -> bool:
    return type(value).__module__ != "builtins" and any(
        cls.__module__.startswith(_FRAMEWORKS) and _CONTEXT_CLASS.search(cls.__name__.split("[")[0])
        for cls in type(value).__mro__
    )


def plumbing_names(signature: Signature) -> frozenset[str]:
    """The parameters that say nothing about what is written: `self`, and those injected."""
    names = {p.name for p in signature.parameters if _is_injected(p)}
    return frozenset(names | set(RECEIVERS) if signature.is_method else names)


def business_arguments(bound: Arguments, plumbing: frozenset[str]) -> Arguments:
    """The arguments that say what is written: all but the plumbing and frameworks' contexts."""
    return {k: v for k, v in bound.items() if k not in plumbing and not _is_context(v)}


def is_key_name(name: str) -> bool:
    return _KEY_NAME.fullmatch(name) is not None


def without_key(arguments: dict[str, Any], key: str | None) -> dict[str, Any]:
    """Drop the idempotency key from plain arguments, wherever it travels (a header, a body).

    An argument that merely equals the key goes only if it is named like one. A business id that
    doubles as the key must stay: without it, all payments would look alike.
    """
    kept = {}
    for name, value in arguments.items():
        if is_key_name(name):
            continue
        if isinstance(value, dict):
            value = without_key(value, key)
        elif (
            key is not None
            and len(arguments) > 1
            and canonical_text(value) == key
            and _KEY_LIKE.search(name)
        ):
            continue
        kept[name] = value
    return kept
