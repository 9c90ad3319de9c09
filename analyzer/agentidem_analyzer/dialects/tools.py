"""Other instrumentations' tool spans: recognising them, and reading them under a tool rule."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.rules import ABSENT, ToolRule, find
from agentidem_otel.contract.capture import MAX_CHARACTERS

from ..model.records import Record, Span
from . import client_spans, contract, unknown
from .frameworks import (
    adk,
    adk2,
    any_agent,
    claude,
    genai,
    langfuse,
    langsmith,
    logfire,
    mcp,
    mlflow,
    openinference,
    strands,
    traceloop,
    vercel,
)
from .tool_span import POSITIONAL, ToolSpan, arguments_of, result_of


class _Dialect(NamedTuple):
    read: Callable[[Span], ToolSpan | None]
    setting: str
    # Its spans have one of these attributes, or none at all. Empty if their name is enough.
    signs: tuple[str, ...]


_GENAI = (genai.NAME, "gen_ai.operation.name")
# The particular before the general: most of them also set the GenAI attributes.
_DIALECTS = {
    "claude": _Dialect(claude.read, claude.SETTING, ()),
    "mcp": _Dialect(mcp.read, mcp.SETTING, ("mcp.method.name",)),
    "adk": _Dialect(adk.read, adk.SETTING, (adk.ARGUMENTS,)),
    "adk2": _Dialect(adk2.read, adk2.SETTING, _GENAI),
    "strands": _Dialect(strands.read, strands.SETTING, _GENAI),
    "openinference": _Dialect(openinference.read, openinference.SETTING, (openinference.KIND,)),
    "traceloop": _Dialect(traceloop.read, traceloop.SETTING, ("traceloop.span.kind",)),
    "vercel": _Dialect(vercel.read, vercel.SETTING, ("ai.toolCall.name",)),
    "vercel7": _Dialect(genai.read_vercel, genai.VERCEL_SETTING, _GENAI),
    "agent_framework": _Dialect(genai.read_agent_framework, genai.AGENT_FRAMEWORK_SETTING, _GENAI),
    "langsmith": _Dialect(langsmith.read, langsmith.SETTING, (langsmith.KIND,)),
    "mlflow": _Dialect(mlflow.read, mlflow.SETTING, ("mlflow.spanType",)),
    "any_agent": _Dialect(any_agent.read, any_agent.SETTING, _GENAI),
    "genai": _Dialect(genai.read, genai.SETTING, _GENAI),
    "langfuse": _Dialect(langfuse.read, langfuse.SETTING, (langfuse.TYPE,)),
    "logfire": _Dialect(logfire.read, logfire.SETTING, ("logfire.msg_template",)),
}
# What these make of a span does not depend on the text of its arguments or its result, unless the
# arguments came by position.
_HAND_ON_TEXTS = {
    "mcp",
    "openinference",
    "vercel",
    "vercel7",
    "agent_framework",
    "genai",
    "langfuse",
}
_SETTINGS = {name: dialect.setting for name, dialect in _DIALECTS.items()}
_SETTINGS |= {unknown.LAYER: unknown.SETTING, client_spans.LAYER: client_spans.SETTING}
# A span that has attributes is in a dialect only if it has one of these, with a value not listed.
SIGNS: dict[str, tuple[str, ...]] = {
    adk.ARGUMENTS: (),
    genai.NAME: (),
    langfuse.TYPE: ("agent", "chain", "embedding", "event", "generation", "retriever"),
    langsmith.KIND: ("embedding", "llm", "parser", "prompt", "retriever"),
    openinference.KIND: ("AGENT", "CHAIN", "EMBEDDING", "LLM", "RERANKER", "RETRIEVER"),
    "ai.toolCall.name": (),
    "gen_ai.operation.name": (
        "call_llm",
        "chat",
        "embeddings",
        "generate_content",
        "invoke_agent",
        "text_completion",
    ),
    "logfire.msg_template": (),
    "mcp.method.name": (),
    "mlflow.spanType": ('"AGENT"', '"CHAIN"', '"CHAT_MODEL"', '"LLM"', '"RETRIEVER"'),
    "tool_name": (),
    "traceloop.span.kind": ("agent", "task", "workflow"),
}
_SIGNS = frozenset(SIGNS)
_ENVELOPES = ("kwargs.", f"{POSITIONAL}.")
_json = json.JSONEncoder(separators=(",", ":")).encode
# These write a stand-in where results are hidden, so a span with no result did not finish.
ALWAYS_RECORD_RESULTS = {"openinference"}


def recognise(span: Span) -> tuple[str, ToolSpan] | None:
    """If a dialect knows this span: that dialect's name, which is its layer, and what it says."""
    attributes = span.attributes
    signs = _SIGNS.intersection(attributes)
    if attributes and all(attributes[each] in SIGNS[each] for each in signs):
        return None
    # Logfire sends a copy of each span as it starts, under a new id.
    if attributes.get("logfire.span_type") == "pending_span":
        return "logfire", ToolSpan(span.name, is_a_call=False)
    readings = [(name, tool) for name, read in _readers_of(signs) if (tool := read(span))]
    if len(readings) < 2:
        return readings[0] if readings else None
    layer, tool = min(readings, key=lambda reading: not reading[1].is_a_tool)
    # A store may have moved the arguments and the result to fields of its own.
    for _, other in readings:
        if tool.arguments is None and other.arguments is not None and other is not tool:
            tool.arguments, tool.parameters = other.arguments, other.parameters
            tool.result = other.result if tool.result is None else tool.result
            tool = adk.judged(tool) if layer.startswith("adk") else tool
        tool.has_failed |= other.has_failed
    return layer, tool


@lru_cache(maxsize=256)
def _readers_of(signs: frozenset[str]) -> list[tuple[str, Callable[[Span], ToolSpan | None]]]:
    return [
        (name, each.read)
        for name, each in _DIALECTS.items()
        if not signs or not each.signs or signs.intersection(each.signs)
    ]


def hands_on_its_texts(span: Span) -> bool:
    readers = _readers_of(_SIGNS.intersection(span.attributes))
    return all(name in _HAND_ON_TEXTS for name, read in readers if read(span))


def setting_for(layer: str) -> str | None:
    """What would make this instrumentation record arguments."""
    return _SETTINGS.get(layer)


def as_record(span: Span, layer: str, tool: ToolSpan) -> Record:
    """What the span says of its call. It has no kind and no identity until a rule is applied."""
    arguments, result, is_error = captured(tool)
    # An exception event beside a result was handled. One with no result is an interrupt.
    interrupted = tool.result is None and any(name == "exception" for name, _ in span.events)
    has_error = span.failed or tool.has_failed or attr.ERROR_TYPE in span.attributes
    raised = has_error or is_error or interrupted
    status = tool.status or (attr.UNKNOWN if raised else attr.SUCCESS)
    record = Record(
        trace_id=span.trace_id,
        span_id=span.span_id,
        start=span.start,
        end=span.end,
        kind="",
        name=tool.name,
        status=status,
        observation=attr.USUAL_OBSERVATION[status],
        environment=span.environment,
        process=span.process,
        service=span.service,
        version=span.version,
        parent_id=span.parent_id,
        layer=layer,
        foreign=True,
    )
    record.error, record.is_a_guess = span.error_type if raised else None, not tool.is_a_tool
    record.arguments, record.result = arguments, result
    return record


def captured(tool: ToolSpan) -> tuple[str | None, str | None, bool]:
    """Its arguments and its result as JSON, and whether that result is an error."""
    arguments = arguments_of(tool.arguments, tool.parameters)
    result, is_error = result_of(tool.result)
    as_json = None if arguments is None else _json(arguments)
    return as_json, None if tool.result is None else _json(result), is_error


@lru_cache(maxsize=4)
def loaded(captured: str) -> Any:
    """Captured JSON as data, which must not be changed: several steps ask for each call's."""
    return json.loads(captured)


def data_of(call: Record) -> tuple[Any, Any]:
    """Its arguments, or None; and the result with which it succeeded, or `ABSENT`."""
    has_a_result = call.result and call.status == attr.SUCCESS
    return loaded(call.arguments or "null"), loaded(call.result) if has_a_result else ABSENT


def arguments_for(rule: ToolRule, arguments: Any) -> Any:
    """A call's arguments as the rule is to see them. None if they may not show its identity."""
    if not isinstance(arguments, dict):
        return arguments
    if _is_for_an_envelope(rule.identity, rule.idempotency_key):
        arguments = {"kwargs": arguments, POSITIONAL: list(arguments.values())} | arguments
    if not isinstance(arguments.get(POSITIONAL), list):
        return arguments
    return None if any(find(arguments, x) is ABSENT for x in rule.identity or ()) else arguments


@lru_cache(maxsize=256)
def _is_for_an_envelope(identity: tuple[str, ...] | None, key: str | None) -> bool:
    """Whether a rule was written for the envelope that the arguments came in."""
    return any(path.startswith(_ENVELOPES) for path in (*(identity or ()), key or ""))


def under_rule(call: Record, rule: ToolRule) -> Record:
    """A tool span's record as the read or write that its rule makes of it."""
    record = replace(call, kind=rule.kind.upper())
    if record.kind == attr.READ:
        if record.status == attr.UNKNOWN:
            record.status = record.observation = attr.FAILED
        return record
    attributes = described_by(rule, *data_of(call))
    if attributes.get(attr.EFFECT_ID) == "":  # a rejection, or an error, that came as a result
        record.status, record.observation = attr.UNKNOWN, attr.LOST
    contract.describe_write(record, attributes)
    return record


def described_by(rule: ToolRule, arguments: Any, result: Any) -> dict[str, Any]:
    """The contract's attributes for a call that writes, from its `data_of`."""
    attributes = rule.attributes_for(arguments_for(rule, arguments))
    is_hidden = result is ABSENT or (isinstance(result, str) and attr.is_scrubbed(result))
    if rule.effect_id and not is_hidden:
        attributes[attr.EFFECT_ID] = rule.effect_id_in(result) or ""
    return attributes


def within_size_limit(record: Record) -> Record:
    """Hold a tool span's arguments and result to the limit on what we capture ourselves."""
    if len(record.arguments or "") + len(record.result or "") <= MAX_CHARACTERS:
        return record

    def limited(text: str | None) -> str | None:
        return _json(attr.TOO_LARGE) if text and len(text) > MAX_CHARACTERS else text

    return replace(record, arguments=limited(record.arguments), result=limited(record.result))


def names_are_related(one: str, other: str) -> bool:
    """Frameworks put the server's name in front of an MCP tool's: `billing_refund`."""
    shorter, longer = sorted((one, other), key=len)
    return longer == shorter or (longer.endswith(shorter) and longer[-len(shorter) - 1] in "_-./:")
