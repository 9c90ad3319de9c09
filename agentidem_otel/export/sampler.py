"""A sampler that keeps our spans under any sampling."""

from collections.abc import Sequence

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult
from opentelemetry.util.types import Attributes

from .. import attributes as attr

# In the trace state of a span that is sampled only because it is ours.
_FORCED = "agentidem"
_MARKS = frozenset({attr.NAME, attr.INVOCATION_ID, attr.UNHOOKED})


class KeepOperationsSampler(Sampler):
    """Keeps our own spans, such as operations and invocations; `inner` decides on the rest.

    It must be the outermost sampler: inside `ParentBased` it never sees a child span.
    """

    def __init__(self, inner: Sampler) -> None:
        self._inner = inner

    def should_sample(
        self,
        parent_context: Context | None,
        trace_id: int,
        name: str,
        kind: trace.SpanKind | None = None,
        attributes: Attributes = None,
        links: Sequence[trace.Link] | None = None,
        trace_state: trace.TraceState | None = None,
    ) -> SamplingResult:
        result = self._inner.should_sample(
            _without_forced_sampling(parent_context), trace_id, name, kind, attributes, links
        )
        if result.decision is Decision.RECORD_AND_SAMPLE or _MARKS.isdisjoint(attributes or ()):
            return result
        state = (result.trace_state or trace.TraceState()).add(_FORCED, "kept")
        return SamplingResult(Decision.RECORD_AND_SAMPLE, attributes, state)

    def get_description(self) -> str:
        return f"KeepOperations{{{self._inner.get_description()}}}"


def _without_forced_sampling(context: Context | None) -> Context | None:
    """The context with its parent span marked unsampled, if only we kept that span.

    Otherwise a sampler that follows the parent would keep every span under an invocation.
    """
    parent = trace.get_current_span(context).get_span_context()
    if _FORCED not in parent.trace_state:
        return context
    unsampled = trace.SpanContext(
        parent.trace_id,
        parent.span_id,
        parent.is_remote,
        trace.TraceFlags(parent.trace_flags & ~trace.TraceFlags.SAMPLED),
        parent.trace_state.delete(_FORCED),
    )
    return trace.set_span_in_context(trace.NonRecordingSpan(unsampled), context)
