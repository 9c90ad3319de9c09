"""Which tools an input holds, and which fields their arguments and results have."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Self

from msgspec import Struct

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.lookup import Catalogue
from agentidem_otel.catalogue.rules import ABSENT, ToolRule, find, paths_in
from agentidem_otel.channels.rules import RequestRules

from ..model.merging import Mergeable
from ..model.records import Record, Settings, Span
from ..model.resends import each_span_once
from . import client_spans, contract, tools
from .frameworks import openinference
from .services import Services

_MAX_PATHS = 200


@dataclass
class ToolSeen(Mergeable):
    """What the calls of one tool have shown. `arguments` and `results` hold dotted paths."""

    calls: int = 0
    dialects: set[str] = field(default_factory=set)
    arguments: set[str] = field(default_factory=set)
    results: set[str] = field(default_factory=set)
    # How many of its calls have a span of ours, from a decorator or a hook.
    own_records: int = 0
    # How many requests have its name, and how many of those lack the body that its rule needs.
    requests: int = 0
    without_body: int = 0
    # How many of its calls are of a traced function that nothing marks as a tool.
    unmarked_calls: int = 0
    # How many of CrewAI's runs were given it, and how many of its calls have a span of CrewAI's.
    crews: int = 0
    calls_by_crews: int = 0
    # How many of its spans have an identity under a rule that names no field. Only `survey` counts.
    comparable: int = 0

    @property
    def is_a_request(self) -> bool:
        return bool(self.requests) and not self.calls

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._trim()

    def note_fields(self, call: Record, rule: ToolRule | None = None) -> None:
        arguments, results = fields_of(rule, *tools.data_of(call))
        self.arguments.update(arguments)
        self.results.update(results)
        self._trim()

    def _trim(self) -> None:
        # Ids used as keys make paths without end. The shortest are the same in any order.
        for paths in (self.arguments, self.results):
            if len(paths) > _MAX_PATHS:
                paths.intersection_update(sorted(paths, key=lambda p: (len(p), p))[:_MAX_PATHS])


def fields_of(rule: ToolRule | None, arguments: Any, result: Any) -> tuple[list[str], list[str]]:
    """The paths in a call's `data_of`, and the rule's that are too deep to list."""
    if rule is None:
        return paths_in(arguments), paths_in(result)
    wanted = [*filter(None, (*(rule.identity or ()), rule.idempotency_key, rule.effect_id))]
    seen_by_rule = tools.arguments_for(rule, arguments)
    given = paths_in(arguments) + [x for x in wanted if find(seen_by_rule, x) is not ABSENT]
    if not rule.effect_id or result is None or result is ABSENT:
        return given, []
    return given, paths_in(result) + [x for x in wanted if find(result, x) is not ABSENT]


class _Sighting(Struct, gc=False):
    """A span to be counted, once its copies are known."""

    trace_id: str
    span_id: str
    start: int
    name: str
    # Empty for a request that our hooks recorded.
    layer: str
    is_comparable: bool
    is_unmarked: bool = False


def survey(
    spans: Iterable[Span], catalogue: Catalogue, *, to_the_first: bool = False
) -> dict[str, ToolSeen]:
    """For `init`: every tool, traced function and request that could be given a rule."""
    seen: defaultdict[str, ToolSeen] = defaultdict(ToolSeen)
    rules, services = RequestRules(None, catalogue), Services(Settings(catalogue=catalogue))
    sightings: list[_Sighting] = []
    # The spans that have a request inside them. A client span among these is that same request.
    around_requests: set[tuple[str, str]] = set()

    def sight(record: Record, *, is_comparable: bool) -> None:
        ids, layer = (
            (record.trace_id, record.span_id, record.start),
            record.layer if record.foreign else "",
        )
        sightings.append(_Sighting(*ids, record.name, layer, is_comparable, record.is_a_guess))
        seen[record.name].note_fields(record)

    for span in spans:
        own = contract.parse(span, [])
        if isinstance(own, Record) and (facts := own.request):
            around_requests.add((own.trace_id, own.parent_id))
            services.correct_kind(own, facts)
            services.describe_write(own, facts)
            # One that the catalogue lists needs no rule.
            if facts.kind == attr.WRITE and not (facts.in_operation or facts.is_listed):
                sight(own, is_comparable=bool(own.identity_hash))
        elif own is None and (found := tools.recognise(span)):
            layer, tool = found
            call = tools.as_record(span, layer, tool)
            has_fields = bool(paths_in(tools.data_of(call)[0]))
            if tool.is_a_call and not tool.is_a_step and (tool.is_a_tool or has_fields):
                sight(call, is_comparable=bool(tools.under_rule(call, ToolRule()).identity_hash))
        elif own is None and openinference.CREW in span.attributes:
            for name in openinference.tools_of_a_crew(span):
                seen[name].crews += 1
        elif own is None and (request := client_spans.read(span, rules)) and not request.idempotent:
            around_requests.add((request.trace_id, request.parent_id))
            sight(request, is_comparable=False)
        if seen and to_the_first:
            break
    for each in each_span_once(sightings, attrgetter("is_comparable", "name", "layer")):
        if each.layer == client_spans.LAYER and (each.trace_id, each.span_id) in around_requests:
            continue
        tool_seen, is_a_request = seen[each.name], each.layer in ("", client_spans.LAYER)
        tool_seen.requests += is_a_request
        tool_seen.calls += not is_a_request
        tool_seen.unmarked_calls += each.is_unmarked
        tool_seen.comparable += each.is_comparable
        tool_seen.dialects.update(filter(None, [each.layer]))
    return {name: x for name, x in sorted(seen.items()) if x.calls or x.requests or x.crews}
