"""OpenInference."""

from ..model import Span
from .tool_span import ToolSpan

SETTING = "set OPENINFERENCE_HIDE_INPUTS=false"


def read(span: Span) -> ToolSpan | None:
    get = span.attributes.get
    if get("openinference.span.kind") != "TOOL":
        return None
    name = get("tool.name") or get("gen_ai.tool.name") or span.name
    return ToolSpan(str(name), get("input.value"), get("output.value"))
