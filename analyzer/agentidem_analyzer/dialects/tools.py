"""Tool spans of any known instrumentation, as calls, and those as operations under a rule."""

import json
from typing import Any

from agentidem_otel import attributes as attr
from agentidem_otel.internal.capture import MAX_CHARACTERS
from agentidem_otel.tools.rules import ToolRule

from ..model import Record, Span, ToolCall
from . import adk, contract, genai, mcp, openinference, strands, traceloop
from .tool_span import ToolSpan, arguments_of, result_of

# The particular before the general: most of them also set the GenAI attributes.
_DIALECTS = {
    "mcp": mcp,
    "adk": adk,
    "strands": strands,
    "openinference": openinference,
    "traceloop": traceloop,
    "genai": genai,
}
_TELLING = frozenset(
    {
        genai.NAME,
        "gen_ai.operation.name",
        "mcp.method.name",
        "openinference.span.kind",
        "traceloop.span.kind",
        "gcp.vertex.agent.tool_call_args",
    }
)
# Where its outputs are hidden it leaves a mark, so with none the tool did not finish.
ALWAYS_RECORD_RESULTS = {"openinference"}
MARKERS = (b"tool", b"TOOL")


def recognise(span: Span) -> tuple[str, ToolSpan] | None:
    # Logfire sends a copy of each span as it starts, under a new id.
    if (
        _TELLING.isdisjoint(span.attributes)
        or span.attributes.get("logfire.span_type") == "pending_span"
    ):
        return None
    for name, dialect in _DIALECTS.items():
        if tool := dialect.read(span):
            return name, tool
    return None


def setting_for(dialect: str) -> str | None:
    """What would make this instrumentation record arguments."""
    return _DIALECTS[dialect].SETTING if dialect in _DIALECTS else None


def as_call(span: Span, dialect: str, tool: ToolSpan) -> ToolCall:
    arguments = arguments_of(tool.arguments)
    result, is_error = result_of(tool.result)
    exceptions = [
        fields.get("exception.type") for name, fields in span.events if name == "exception"
    ]
    error = span.attributes.get(attr.ERROR_TYPE) or next(iter(exceptions), None)
    troubled = span.failed or is_error or attr.ERROR_TYPE in span.attributes
    # An exception beside a result was handled; one with no result is an interrupt.
    troubled = troubled or (bool(exceptions) and tool.result is None)
    return ToolCall(
        span.span_id,
        span.parent_id,
        span.start,
        span.end,
        tool.name,
        dialect,
        span.environment,
        tool.status or (attr.UNKNOWN if troubled else attr.SUCCESS),
        contract.text(error) if troubled and error else None,
        None if arguments is None else _json(arguments),
        None if tool.result is None else _json(result),
    )


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def as_operation(trace_id: str, call: ToolCall, observation: str, rule: ToolRule) -> Record:
    attributes = {attr.KIND: rule.kind, attr.NAME: call.name, attr.HOOK: call.dialect}
    status = call.status
    if rule.kind == "write":
        attributes |= rule.attributes_for(call.arguments and json.loads(call.arguments))
        result = call.result and json.loads(call.result)
        hidden = isinstance(result, str) and attr.is_scrubbed(result)
        if rule.effect_id and call.result and status == attr.SUCCESS and not hidden:
            attributes[attr.EFFECT_ID] = rule.effect_id_in(result) or ""
            if not attributes[attr.EFFECT_ID]:  # a rejection, or an error, that came as a result
                status, observation = attr.UNKNOWN, attr.LOST
    elif status == attr.UNKNOWN:
        status = observation = attr.FAILED
    attributes |= {attr.STATUS: status, attr.OBSERVATION: observation}
    span = Span(
        trace_id,
        call.span_id,
        call.parent_id,
        call.name,
        call.start,
        call.end,
        attributes,
        call.environment,
    )
    operation = contract.parse(span, [])
    assert isinstance(operation, Record)
    operation.error = call.error
    operation.arguments, operation.result = (
        _json(attr.TOO_LARGE) if text and len(text) > MAX_CHARACTERS else text
        for text in (call.arguments, call.result)
    )
    return operation
