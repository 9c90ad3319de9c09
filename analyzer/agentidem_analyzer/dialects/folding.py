"""One call that was seen at several layers is one attempt.

A single refund can leave a framework's tool span, a hook's span, MCP's client and server spans and
the span of a `@write`. Counted as they stand they would look like duplicates, so they are folded:

- The innermost record knows the status, and the outermost what the caller saw. A server span that
  succeeded under a client span that timed out is a write whose reply was lost.
- Where there is a record of ours, it gives the name, identity and key, since someone declared them.
- A layer gives way only to a record of the same write (see `same_write`).
- A request is innermost of all, and goes among the `sends` of its write (see `requests`).
- Each innermost record stays an attempt of its own, so a retry inside a call is never lost.

Parent ids say which record is inside which. Calls that they leave apart are then joined if they
overlap in time and are evidently the same (see `overlap`).
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.rules import ToolRule

from ..model.records import APPROVAL, PROBE, Record
from ..model.resends import in_order
from . import client_sends, client_spans
from .ancestry import MAX_LAYERS, Ancestry
from .calls import Call, combine, is_same_identity, layer_of, place_in
from .nesting import calls_itself, is_nested_in_itself
from .overlap import Overlaps
from .requests import RequestContext, place
from .same_write import is_same_write
from .survey import ToolSeen
from .tools import arguments_for, loaded, names_are_related, under_rule, within_size_limit
from .unknown import without_lesser_views

_UNSEEN_WRITE = "a write that is not among its spans"


@dataclass(frozen=True)
class ToolContext:
    """What folding needs to know beyond one trace."""

    rules: Mapping[str, ToolRule] = field(default_factory=dict)
    # The layers that record a result for each call that finishes.
    layers_with_results: frozenset[str] = frozenset()
    # The tools that leave a span of ours whenever they really run.
    tools_with_own_spans: frozenset[str] = frozenset()
    requests: RequestContext = field(default_factory=RequestContext)


class Layers(NamedTuple):
    """What a trace has, on which the folding of each part of it depends."""

    any: bool
    tool_spans: bool


def fold(
    records: list[Record],
    parents: Mapping[str, str],
    context: ToolContext,
    tools: defaultdict[str, ToolSeen],
    of_its_trace: Layers | None = None,
) -> list[Record]:
    """One trace's records, with one for each attempt. Tool spans with no rule are dropped.

    Args:
        parents: The parent of each other span of the trace, as far as that is known.
        tools: Gets the fields that the calls under each rule had.
        of_its_trace: Only if the records are a part of one: see `engine.units`.
    """
    records = in_order(records)
    of_clients = [record for record in records if record.layer == client_spans.LAYER]
    records = without_lesser_views([x for x in records if x.layer != client_spans.LAYER], parents)
    has_layers, has_tool_spans = of_its_trace or (
        any(record.layer for record in records),
        any(record.foreign for record in records),
    )
    candidates: list[Record] = []
    others: list[Record] = []
    requests: list[Record] = []
    for record in records:
        is_marked_read = record.kind == attr.READ and not record.layer
        if record.kind == attr.REQUEST:
            requests.append(record)
        elif record.kind in (PROBE, APPROVAL, attr.COMMIT) or not has_layers:
            others.append(record)
        else:
            (others if is_marked_read and not has_tool_spans else candidates).append(record)
    folder = _Folder(candidates, parents, context, tools)
    attempts = others + folder.attempts()
    if not requests and not of_clients:
        return attempts
    unfolded = {record.span_id: record for record in others if record.kind != attr.COMMIT}

    def owner_of(request: Record) -> Record | None:
        return unfolded.get(request.parent_id) or folder.attempt_around(request)

    sends = list(client_sends.each_send(of_clients, requests))
    return place(attempts, requests + sends, owner_of, context.requests)


class _Folder:
    def __init__(
        self,
        records: list[Record],
        parents: Mapping[str, str],
        context: ToolContext,
        tools: defaultdict[str, ToolSeen],
    ) -> None:
        self._records = records
        self._ancestry = Ancestry(records, parents)
        self._context = context
        self._rules = context.rules
        self._parents = parents
        self._tools = tools
        # By the id of a call's record: a write inside it that may be its own effect.
        self._unsure: dict[int, str] = {}
        self._with_a_write_inside: set[int] = set()
        # By the id of a tool span: the last further call of that tool inside it.
        self._called_itself: dict[int, Record] = {}
        # By the id of a record: the attempts whose own code it is the span of, by when each began.
        self._attempts_in: defaultdict[int, dict[int, Record]] = defaultdict(dict)

    def attempts(self) -> list[Record]:
        chains = self._chains()
        # The chain that an outer record speaks of: the last attempt inside it, ours if any is.
        last_inside: dict[int, list[Record]] = {}
        for chain in sorted(chains, key=lambda each: not each[0].foreign):
            last_inside |= {id(outer): chain for outer in chain}
        calls = [call for chain in chains if (call := self._call_of(chain, last_inside))]
        attempts = []
        for call in Overlaps(self._parents, self._is_its_write).joined(calls):
            attempts.append(self._finished(call))
            for layer in _own_code(call.layers):
                # Not by the attempt's own start: the last of several has that of the whole write.
                self._attempts_in[id(layer)][call.layers[0].start] = attempts[-1]
        return attempts

    def attempt_around(self, request: Record) -> Record | None:
        """The one among `attempts()` that sent this request."""
        for outer in self._ancestry.ancestors(request):
            if attempts := self._attempts_in.get(id(outer)):
                begun = [start for start in attempts if start <= request.start]
                return attempts[max(begun, default=min(attempts))]
        return None

    def _chains(self) -> list[list[Record]]:
        """Each innermost record, followed by the ancestors that are the same call."""
        chains = [self._chain_from(record) for record in self._records]
        # A layer around a `@write` is that write's, and cannot also be of one further out.
        taken = {id(record) for chain in chains if _is_marked(chain[0]) for record in chain[1:]}
        outer = {id(x) for chain in chains if id(chain[0]) not in taken for x in chain[1:]}
        innermost = [chain for chain in chains if id(chain[0]) not in outer]
        # In a loop of parents none is innermost. Those stand alone, so that no attempt is lost.
        reached = {id(record) for chain in innermost for record in chain}
        return innermost + [[record] for record in self._records if id(record) not in reached]

    def _chain_from(self, record: Record) -> list[Record]:
        chain: list[Record] = [record]
        passed: list[Record] = []
        for outer in self._ancestry.ancestors(record):
            twin = next((x for x in reversed(chain) if is_nested_in_itself(outer, x)), None)
            if twin and (calls_itself(outer, twin) or self._is_unwitnessed(chain, outer)):
                self._called_itself[id(outer)] = twin  # it begins a chain of its own
            elif _is_marked(outer) and any(map(_is_marked, chain)):
                continue  # nested `@write`s each count, whatever lies between them
            elif self._is_same_call(outer, chain[-1]) or (
                len(chain) > 1 and not record.foreign and self._is_same_call(outer, record)
            ):
                # The outer layer may have known more than one between, such as the arguments.
                chain += [each for each in passed if each.layer and each.name == outer.name]
                chain.append(outer)
                passed = []
            else:
                passed.append(outer)
        return chain

    def _is_unwitnessed(self, chain: list[Record], outer: Record) -> bool:
        """A retry can be as quick as a wrapper. Only a span of ours for each try tells which."""
        leaves_our_spans = outer.name in self._context.tools_with_own_spans
        return self._writes(outer) and not leaves_our_spans and all(x.foreign for x in chain)

    def _is_same_call(self, outer: Record, inner: Record) -> bool:
        if inner.foreign:
            if layer_of(outer) == layer_of(inner) and outer.arguments and inner.arguments:
                return outer.name == inner.name
            hides_a_write = outer.kind == attr.READ and self._writes(inner)
            return _names_agree(outer, inner) and not hides_a_write
        if inner.kind == attr.READ:
            return outer.foreign and outer.name == inner.name and not self._writes(outer)
        if not outer.layer:  # a `@write` around a hook may be the same call
            return bool(inner.layer) and is_same_identity(outer, inner)
        return self._is_its_write(outer, inner)

    def _is_its_write(self, call: Record, write: Record) -> bool:
        self._with_a_write_inside.add(id(call))
        if _names_agree(call, write):
            return True
        needs_its_rule = not call.kind and call.name in self._rules
        tool = under_rule(call, self._rules[call.name]) if needs_its_rule else call
        if is_same_write(tool, write):
            return True
        if write.status != attr.FAILED and not write.harmless:
            self._unsure.setdefault(id(call), write.name)
        return False

    def _writes(self, tool_span: Record) -> bool:
        rule = self._rules.get(tool_span.name)
        return rule is not None and rule.kind == "write"

    def _call_of(self, chain: list[Record], last_inside: dict[int, list[Record]]) -> Call | None:
        """The attempt that a chain's innermost record stands for, if it is one."""
        size = next((n for n, x in enumerate(chain) if last_inside[id(x)] is not chain), len(chain))
        layers = chain[:size]
        if not all(record.foreign for record in layers):
            return Call(combine(layers), chain)
        last = last_inside[id(chain[size])] if size < len(chain) else chain
        if all(record.foreign for record in last):
            return self._call_under_rule(chain, layers)
        # Only tool spans saw this, beside a later attempt that has a record of ours.
        beside = last[place_in(last, chain[size]) - 1]
        if layer_of(beside) != layer_of(layers[-1]):
            if layers[-1].start <= beside.end and beside.start <= layers[-1].end:
                return None  # another instrumentation's view of that same attempt
            return self._call_under_rule(chain, layers)
        if beside.arguments != layers[-1].arguments:
            return self._call_under_rule(layers, layers)
        retry = combine(last).as_tried_in(combine(layers))
        return Call(replace(retry, fault=None), chain)

    def _call_under_rule(self, chain: list[Record], layers: list[Record]) -> Call | None:
        """A call that only tool spans saw. `layers` are those that speak of this attempt."""
        chain = [record for record in chain if record.foreign]
        name = max(
            (record.name for record in chain if record.name in self._rules),
            key=lambda name: _specificity(self._rules[name]),
            default=None,
        )
        if name is None:
            return None
        call = combine([self._unknown_if_unfinished(record) for record in layers])
        reply_lost = call.status == attr.SUCCESS and call.observation == attr.LOST
        if not reply_lost:
            call.result = next((record.result for record in layers if record.result), None)
        call.name, call.layer = name, chain[-1].layer
        rule = self._rules[name]
        # One layer may have the arguments by name, where another has them only by position.
        recorded = [record.arguments for record in chain if record.arguments]
        if len(recorded) > 1:
            recorded.sort(key=lambda each: arguments_for(rule, loaded(each)) is None)
        call.arguments = recorded[0] if recorded else None
        if self._writes(call):
            self._tools[name].note_fields(call, rule)
        record = under_rule(call, rule)
        inner = self._called_itself.get(id(chain[0]))
        passes_on = inner and inner.result == chain[0].result
        if inner and not calls_itself(chain[0], inner):
            record = replace(record, status=attr.UNKNOWN, observation=attr.LOST, has_a_wrapper=True)
            record.basis, record.effect_id, record.effect_hash = attr.UNCLASSIFIED, None, ""
        elif inner and passes_on and is_same_identity(record, under_rule(inner, rule)):
            # All that its span shows is how the inner call went.
            record = replace(record, status=attr.UNKNOWN, observation=attr.LOST)
            record.effect_id, record.effect_hash = None, ""
        return Call(record, chain)

    def _unknown_if_unfinished(self, record: Record) -> Record:
        """A call that should have a result and has none may have paused, after its effect."""
        expects_result = (
            record.layer in self._context.layers_with_results
            or record.name in self._context.tools_with_own_spans
        )
        lacks_result = record.result is None and record.arguments is not None
        if record.status == attr.SUCCESS and expects_result and lacks_result:
            return replace(record, status=attr.UNKNOWN, observation=attr.LOST)
        return record

    def _finished(self, call: Call) -> Record:
        record = within_size_limit(call.record) if call.record.foreign else call.record
        if record.kind != attr.WRITE or record.status == attr.FAILED:
            return record
        if not record.layer:
            own_names = (record.name, record.name.rpartition(".")[2])
            tools = (x.name for x in call.layers if x.kind == attr.WRITE or self._writes(x))
            tool = next((name for name in tools if name not in own_names), None)
            return replace(record, stands_for=tool) if tool else record
        # The layers that may have given way to a write inside.
        layers = [id(each) for each in _as_far_as_ours(call.layers)]
        inner = next((self._unsure[each] for each in layers if each in self._unsure), None)
        if record.wraps_writes and self._with_a_write_inside.isdisjoint(map(id, call.layers)):
            inner = _UNSEEN_WRITE
        if inner is None or _is_judged_alone(record):
            return replace(record, wraps_writes=False)
        return replace(record, status=attr.UNKNOWN, maybe_same_as=inner, wraps_writes=False)


def _is_judged_alone(tool: Record) -> bool:
    """Whatever wrote inside it, its effect id counts, and a lost call may be retried reworded."""
    return bool(tool.effect_hash) or (tool.status == attr.UNKNOWN and tool.identity is None)


def _as_far_as_ours(layers: list[Record]) -> list[Record]:
    """From the innermost up to the first that is a record of ours; all, if none is."""
    return layers[: next((n + 1 for n, x in enumerate(layers) if not x.foreign), MAX_LAYERS)]


def _own_code(layers: list[Record]) -> list[Record]:
    """The layers whose requests are the attempt's. A hooked tool that calls itself has several."""
    own = _as_far_as_ours(layers)
    last = (layer_of(own[-1]), own[-1].name)
    return own + [x for x in layers[len(own) :] if (layer_of(x), x.name) == last]


def _is_marked(record: Record) -> bool:
    """Whether it is the record of a `@write`."""
    return record.kind == attr.WRITE and not record.layer


def _names_agree(outer: Record, inner: Record) -> bool:
    over_mcp = inner.layer.partition(".")[0] == "mcp"
    return outer.name == inner.name or (over_mcp and names_are_related(outer.name, inner.name))


def _specificity(rule: ToolRule) -> tuple[bool, bool, bool]:
    """Each layer of a call may have a rule under its own name. The highest of these is used."""
    return (rule.from_command_line, rule.kind == "write", bool(rule.identity))
