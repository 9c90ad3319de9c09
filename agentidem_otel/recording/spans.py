"""Starting and ending spans so that a fault in the telemetry never reaches the agent."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from opentelemetry import context, trace

from .. import attributes as attr
from ..attributes import Attributes
from ..contract.canonical import encodable
from ..contract.errors import describe, message_of
from ..contract.libraries import framework_context, is_pause
from ..contract.logs import log
from ..contract.masking import stack_trace
from ..contract.masking.stand_ins import shown_id
from ..contract.masking.values import only_settings


def start_span(
    tracer: trace.Tracer, name: str, attributes: Attributes, parent: context.Context | None = None
) -> trace.Span:
    try:
        parent = parent or framework_context() or context.get_current()
        if attr.DELIVERY_ID in attributes:
            attributes = with_delivery_masked(attributes)
        return tracer.start_span(name, parent, attributes=attributes)
    except Exception:
        log.exception("could not start the span of %s", name)
        return trace.NonRecordingSpan(trace.get_current_span().get_span_context())


def end_span(
    span: trace.Span,
    at_start: Mapping[str, Any],
    at_end: Attributes,
    error: BaseException | None = None,
    *,
    end_time: int | None = None,
) -> None:
    try:
        if error is not None and not is_pause(error):
            at_end[attr.ERROR_TYPE] = error_type(error)
            span.set_status(trace.StatusCode.ERROR, describe(error))
            span.add_event("exception", _exception_event(error))
    except Exception:
        log.exception("could not record an error")
    try:
        span.set_attributes(at_end)
        if getattr(span, "dropped_attributes", 0):
            # Past its limit the SDK evicts the oldest attributes, which are ours.
            span.set_attributes(with_delivery_masked({**at_start, **at_end}))
        span.end(end_time)
    except Exception:
        log.exception("could not end a span")


def with_delivery_masked(attributes: Attributes) -> Attributes:
    delivery = attributes.get(attr.DELIVERY_ID)
    return attributes | {attr.DELIVERY_ID: _shown_delivery(delivery)} if delivery else attributes


@lru_cache(maxsize=256)
def _shown_delivery(text: str) -> str:
    """It has no hash beside it, so its stand-in must be the same in each process."""
    with only_settings():
        return shown_id(text)


def _exception_event(error: BaseException) -> Attributes:
    """What the SDK's `record_exception` would record, without secrets."""
    cls = type(error)
    return {
        "exception.type": f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins."),
        "exception.message": message_of(error),
        "exception.stacktrace": encodable(stack_trace(error)),
        "exception.escaped": "False",
    }


def error_type(error: BaseException) -> str:
    cls = type(error)
    if cls.__module__ == "builtins" or cls.__module__.startswith(attr.TRACER_NAME):
        return cls.__qualname__
    return f"{cls.__module__}.{cls.__qualname__}"
