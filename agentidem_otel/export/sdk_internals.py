"""Every use of a private name of the OpenTelemetry SDK, for what it has no public way to do.

A release of the SDK may rename any of these, so each function has a test against the real one.
"""

from collections.abc import Callable
from typing import Any


def processors_of(provider: Any) -> tuple[Any, ...] | None:
    """The span processors added to a provider, or None if it does not show them."""
    combined = getattr(provider, "_active_span_processor", None)
    processors = getattr(combined, "_span_processors", None)
    return None if processors is None else tuple(processors)


def export_through(provider: Any, span: Any) -> None:
    """Hand a finished span to the processors of a provider that did not start it."""
    provider = getattr(provider, "provider", provider)  # Logfire wraps the SDK's provider
    if combined := getattr(provider, "_active_span_processor", None):
        combined.on_end(span)


def enable(provider: Any) -> None:
    """Make a provider record even under OTEL_SDK_DISABLED. Call it before asking for a tracer."""
    provider._disabled = False


def change_times(span: Any, change: Callable[[int], int]) -> None:
    """Of a finished span."""
    span._start_time, span._end_time = change(span._start_time), change(span._end_time)
