"""What a decorated tool needs to know about the framework above it, without importing any."""

import sys
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

_PAUSES = frozenset(
    {
        "langgraph.GraphInterrupt",
        "langgraph.ParentCommand",
        "pydantic_ai.ApprovalRequired",
        "pydantic_ai.CallDeferred",
        "strands.InterruptException",
    }
)


def class_names(error: BaseException) -> list[str]:
    """Each of its classes as "package.Class", nearest first."""
    return [f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(error).__mro__]


def is_pause(error: BaseException) -> bool:
    """A pause for approval is no failure. The tool may have acted before it, and will run again."""
    return not _PAUSES.isdisjoint(class_names(error))


def framework_context() -> Context | None:
    """The parent for a new span, where that is not OpenTelemetry's current span.

    OpenInference does not make its LangChain spans current. If its innermost span started later
    than the current one, it is the nearer parent.
    """
    module: Any = sys.modules.get("openinference.instrumentation.langchain")
    span = module and module.get_current_span()
    if span is None:
        return None
    current = getattr(trace.get_current_span(), "start_time", None) or 0
    return trace.set_span_in_context(span) if getattr(span, "start_time", 0) > current else None
