"""Starting and ending spans so that a fault in the telemetry never reaches the agent."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any, NamedTuple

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
from .background import aside


class _ErrorText(NamedTuple):
    error: BaseException
    description: str
    event: Attributes


_made_aside: ContextVar[_ErrorText | None] = ContextVar("agentidem_error_text", default=None)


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
            if (text := _made_aside.get()) is None or text.error is not error:
                text = _text_of(error)
            span.set_status(trace.StatusCode.ERROR, text.description)
            span.add_event("exception", text.event)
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


async def with_text_made_aside(
    error: BaseException,
    end: Callable[[], object],
    first: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Call `end`, which records this error, even if the task is cancelled meanwhile.

    Printing a stack trace reads source files, and masking it takes milliseconds. A cancellation is
    not kept waiting for that.
    """
    text = None
    try:
        if isinstance(error, Exception):
            if first is not None:
                await first()
            with suppress(Exception):  # `end_span` will try again, and say what is wrong
                text = await aside(partial(_text_of, error))
    finally:
        token = _made_aside.set(text)
        try:
            end()
        finally:
            _made_aside.reset(token)


def _text_of(error: BaseException) -> _ErrorText:
    return _ErrorText(error, describe(error), _exception_event(error))


def with_delivery_masked(attributes: Attributes) -> Attributes:
    delivery = attributes.get(attr.DELIVERY_ID)
    if not delivery or (shown := _shown_delivery(delivery)) == delivery:
        return attributes
    return attributes | {attr.DELIVERY_ID: shown}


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
