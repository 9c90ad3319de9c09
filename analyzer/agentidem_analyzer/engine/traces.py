"""Other instrumentations' tool spans: gathered by trace in the map stage, then folded."""

import json
from collections.abc import Iterable, Iterator
from functools import cache

from agentidem_otel import attributes as attr
from agentidem_otel.tools.rules import ABSENT, find, paths_in

from ..checks.catalogue import ToolSeen
from ..dialects import tools
from ..dialects.nesting import Ours, Trace, fold, related
from ..model import Record, Span, ToolCall
from .job import Job, Outbox, Summary


class ToolMapper:
    def __init__(self, job: Job, summary: Summary, outbox: Outbox) -> None:
        self._summary = summary
        self._outbox = outbox
        self._traces: dict[str, Trace] = {}
        self._matters = cache(lambda name: any(related(name, rule) for rule in job.rules))

    def add(self, span: Span, ours: Record | None) -> None:
        trace = self._traces.get(span.trace_id)
        if trace is None:
            trace = self._traces[span.trace_id] = Trace(span.trace_id)
            self._outbox.for_invocation(span.trace_id).traces.append(trace)
        if span.parent_id:
            trace.parents[span.span_id] = span.parent_id
        if ours is not None:
            if ours.kind in (attr.READ, attr.WRITE):
                trace.ours.append(
                    Ours(
                        ours.name,
                        ours.span_id,
                        ours.start,
                        ours.end,
                        ours.kind == attr.WRITE,
                        ours.identity,
                    )
                )
                _seen(self._summary, ours.name)
                self._summary.records_results.add(f"tool {ours.name}")
        elif found := tools.recognise(span):
            dialect, tool = found
            _seen(self._summary, tool.name).dialects.add(dialect)
            if tool.result is not None:
                self._summary.records_results.add(dialect)
            if self._matters(tool.name):
                trace.calls.append(tools.as_call(span, dialect, tool))


def _seen(summary: Summary, name: str) -> ToolSeen:
    return summary.tools.get(name) or summary.tools.setdefault(name, ToolSeen())


def operations_in(
    job: Job, records_results: frozenset[str], parts: Iterable[Trace], summary: Summary
) -> Iterator[Record]:
    traces: dict[str, Trace] = {}
    for part in parts:
        known = traces.setdefault(part.trace_id, part)
        if known is not part:
            known.calls += part.calls
            known.ours += part.ours
            known.parents |= part.parents
    for trace in traces.values():
        for call, observation in fold(trace, job.rules, records_results) if trace.calls else ():
            rule = job.rules[call.name]
            if rule.kind == "write":
                wanted = (*(rule.identity or ()), rule.idempotency_key, rule.effect_id)
                note_paths(_seen(summary, call.name), call, filter(None, wanted))
            yield tools.as_operation(trace.trace_id, call, observation, rule)


def note_paths(seen: ToolSeen, call: ToolCall, wanted: Iterable[str] = ()) -> None:
    """Which fields exist, including those of a rule that are too deep to be listed."""
    values = [json.loads(text or "null") for text in (call.arguments, call.result)]
    if call.status != attr.SUCCESS:
        values[1] = None
    wanted = list(wanted)
    seen.note(
        *(
            paths_in(v) + [p for p in wanted if v is not None and find(v, p) is not ABSENT]
            for v in values
        )
    )
