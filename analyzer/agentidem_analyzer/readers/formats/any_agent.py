"""any-agent's `AgentTrace`. Its spans are laid out much as the console exporter's are."""

from collections.abc import Collection

from msgspec import Struct

from ...model.records import Span
from ..read_state import ProblemError, ReadState
from .console import SdkSpan, span_of
from .values import typed

# It keeps one current span for a run. A call that starts during another takes that one's place,
# and is listed when each of them ends.
_LOST_A_CALL = (
    "{name} is listed twice, as when tools ran at once and any-agent lost the span of one. "
    "Turn off parallel tool calls, or put @write on the tools"
)


class _Trace(Struct):
    spans: list[SdkSpan]


def matches(fields: Collection[str]) -> bool:
    return "spans" in fields and "final_output" in fields


def read(document: bytes, state: ReadState, problems: list[str]) -> list[Span]:
    listed = typed(document, _Trace).spans
    state.spans += len(listed)
    spans: dict[tuple[str, str, int], Span] = {}
    for number, each in enumerate(listed, 1):
        try:
            span = span_of(each)
        except ProblemError as error:
            problems.append(f"its span {number} cannot be read: {error}")
            continue
        is_new = spans.setdefault((span.trace_id, span.span_id, span.start), span) is span
        if not is_new and span.attributes.get("gen_ai.operation.name") == "execute_tool":
            problems.append(_LOST_A_CALL.format(name=span.name[:60]))
    return list(spans.values()) if state.prefilter.wants_json(document) else []
