"""Other instrumentations' tool spans: recognising them, and reading them under a tool rule."""

import json
from typing import Any

from msgspec.structs import replace

from agentidem_otel import attributes as attr
from agentidem_otel.internal.capture import MAX_CHARACTERS
from agentidem_otel.tools.rules import ToolRule

from ..model import Record, Span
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
# A span with none of these attributes is in none of the dialects.
_TOOL_ATTRIBUTES = frozenset(
    {
        genai.NAME,
        "gen_ai.operation.name",
        "mcp.method.name",
        "openinference.span.kind",
        "traceloop.span.kind",
        "gcp.vertex.agent.tool_call_args",
    }
)
# These write a stand-in where results are hidden, so a span with no result did not finish.
ALWAYS_RECORD_RESULTS = {"openinference"}
# Every tool span has one of these somewhere in its bytes.
MARKERS = (b"tool", b"TOOL")


def recognise(span: Span) -> tuple[str, ToolSpan] | None:
    """If this is a tool span: its dialect's name, which is its layer, and what it says."""
    # Logfire sends a copy of each span as it starts, under a new id.
    if (
        _TOOL_ATTRIBUTES.isdisjoint(span.attributes)
        or span.attributes.get("logfire.span_type") == "pending_span"
    ):
        return None
    for name, dialect in _DIALECTS.items():
        if tool := dialect.read(span):
            return name, tool
    return None


def setting_for(layer: str) -> str | None:
    """What would make this instrumentation record arguments."""
    return _DIALECTS[layer].SETTING if layer in _DIALECTS else None


def as_record(span: Span, layer: str, tool: ToolSpan) -> Record:
    """What the span says of its call. It has no kind and no identity until a rule is applied."""
    arguments = arguments_of(tool.arguments)
    result, is_error = result_of(tool.result)
    exceptions = [
        fields.get("exception.type") for name, fields in span.events if name == "exception"
    ]
    error = span.attributes.get(attr.ERROR_TYPE) or next(iter(exceptions), None)
    # An exception event beside a result was handled. One with no result is an interrupt.
    interrupted = bool(exceptions) and tool.result is None
    raised = span.failed or is_error or attr.ERROR_TYPE in span.attributes or interrupted
    status = tool.status or (attr.UNKNOWN if raised else attr.SUCCESS)
    return Record(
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
        parent_id=span.parent_id,
        error=contract.text(error) if raised and error else None,
        arguments=None if arguments is None else _json(arguments),
        result=None if tool.result is None else _json(result),
        layer=layer,
        foreign=True,
    )


def under_rule(call: Record, rule: ToolRule) -> Record:
    """A tool span's record as the read or write that its rule makes of it."""
    record = replace(call, kind=rule.kind.upper())
    if record.kind == attr.READ:
        if record.status == attr.UNKNOWN:
            record.status = record.observation = attr.FAILED
        return record
    attributes = rule.attributes_for(call.arguments and json.loads(call.arguments))
    if rule.effect_id and call.result and call.status == attr.SUCCESS:
        result = json.loads(call.result)
        if not (isinstance(result, str) and attr.is_scrubbed(result)):
            attributes[attr.EFFECT_ID] = rule.effect_id_in(result) or ""
            if not attributes[attr.EFFECT_ID]:  # a rejection, or an error, that came as a result
                record.status, record.observation = attr.UNKNOWN, attr.LOST
    contract.describe_write(record, attributes)
    return record


def within_size_limit(record: Record) -> Record:
    """Hold a tool span's arguments and result to the limit on what we capture ourselves."""

    def limited(text: str | None) -> str | None:
        return _json(attr.TOO_LARGE) if text and len(text) > MAX_CHARACTERS else text

    return replace(record, arguments=limited(record.arguments), result=limited(record.result))


def names_are_related(one: str, other: str) -> bool:
    """Frameworks put the server's name in front of an MCP tool's: `billing_refund`."""
    shorter, longer = sorted((one, other), key=len)
    return longer == shorter or (longer.endswith(shorter) and longer[-len(shorter) - 1] in "_-./:")


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
