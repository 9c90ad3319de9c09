"""Google's Agent Development Kit."""

from agentidem_otel import attributes as attr
from agentidem_otel.tools.rules import parsed, structured

from ..model import Span
from .tool_span import ToolSpan

SETTING = "set ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS=true"

_ARGUMENTS = "gcp.vertex.agent.tool_call_args"


def read(span: Span) -> ToolSpan | None:
    get = span.attributes.get
    if _ARGUMENTS not in span.attributes:
        return None
    name = get("gen_ai.tool.name") or span.name.removeprefix("execute_tool ")
    arguments, result = (
        parsed(get(_ARGUMENTS)),
        structured(get("gcp.vertex.agent.tool_response")),
    )
    if arguments == result == {}:  # what it writes when content is switched off
        return ToolSpan(str(name))
    reports_error = isinstance(result, dict) and (
        result.get("error") or result.get("status") == "error"
    )
    return ToolSpan(str(name), arguments, result, attr.UNKNOWN if reports_error else None)
