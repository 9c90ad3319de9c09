"""What another instrumentation's span says of one tool call."""

import ast
import json
from dataclasses import dataclass
from typing import Any

from agentidem_otel import attributes as attr
from agentidem_otel.tools.rules import parsed, structured

_MAX_LITERAL = 100_000


@dataclass(slots=True)
class ToolSpan:
    name: str
    # As recorded; None where they were not.
    arguments: Any = None
    result: Any = None
    # Where the span says more than its own error status does.
    status: str | None = None


def arguments_of(recorded: Any) -> Any:
    """Data; or None where what was recorded is hidden or cut short."""
    value = parsed(recorded)
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{") and len(value) < _MAX_LITERAL:
        try:
            return json.loads(
                json.dumps(parsed(ast.literal_eval(value)))
            )  # LangChain records Python's repr
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
    unusable = not value or value.lstrip().startswith(("{", "[")) or attr.is_scrubbed(value)
    return None if unusable else value


def result_of(recorded: Any) -> tuple[Any, bool]:
    """The tool's own result, out of any envelope, and whether the envelope calls it an error."""
    value = structured(recorded)
    if isinstance(value, dict):
        message = value.get("data") if value.get("type") == "tool" else None
        message = value.get("kwargs") if "lc" in value else message
        if isinstance(message, dict):  # LangChain's ToolMessage
            return structured(message.get("content")), message.get("status") == "error"
        if isinstance(value.get("content"), list):  # MCP's CallToolResult
            inner = value.get("structuredContent") or value["content"]
            return structured(inner), bool(value.get("isError") or value.get("is_error"))
    return value, False
