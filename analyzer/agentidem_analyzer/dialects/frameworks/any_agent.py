"""Mozilla's any-agent, which makes the same spans whichever framework it runs."""

from ...model.records import Span
from ..tool_span import ToolSpan, data_in
from . import genai

SETTING = "call the tool with keywords. any-agent has no setting that records other arguments"

_ARGUMENTS = "gen_ai.tool.args"
_RESULT = "gen_ai.output"
# It turns an exception into such a result. That of an MCP tool leaves the span's status OK.
_ERRORS = ("Error calling tool:", "Error calling MCP tool ", "Error: MCP session not available")


def read(span: Span) -> ToolSpan | None:
    get = span.attributes.get
    if span.attributes.keys().isdisjoint((_ARGUMENTS, _RESULT)) or not (tool := genai.read(span)):
        return None
    # Under smolagents, a call by position looks like one with no arguments.
    tool.arguments = None if get(_ARGUMENTS) == "{}" else get(_ARGUMENTS)
    # A span ends only once its tool has returned. Under LangChain an empty result is left out.
    result = get(_RESULT, tool.result or "")
    data = data_in(result)  # TinyAgent gives Python's repr
    tool.result = result if data is None else data
    tool.has_failed = str(result).removeprefix('"').startswith(_ERRORS)
    return tool
