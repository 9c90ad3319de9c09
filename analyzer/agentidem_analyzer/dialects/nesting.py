"""The spans of one call (agent, MCP client, MCP server) folded into one."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec import Struct, msgpack
from msgspec.structs import replace

from agentidem_otel import attributes as attr
from agentidem_otel.tools.rules import ToolRule

from ..model import ToolCall

_NEIGHBOURS = 16


class Ours(Struct, gc=False, array_like=True):
    name: str
    span_id: str
    start: int
    end: int
    is_write: bool
    identity: str | None


class Trace(Struct, gc=False, array_like=True):
    """Some of one trace: its tool calls, our own operations, and each span's parent."""

    trace_id: str
    calls: list[ToolCall] = []
    ours: list[Ours] = []
    parents: dict[str, str] = {}


def related(one: str, other: str) -> bool:
    """Frameworks put the server's name in front of an MCP tool's: `billing_refund`."""
    shorter, longer = sorted((one, other), key=len)
    return longer == shorter or (longer.endswith(shorter) and longer[-len(shorter) - 1] in "_-./:")


def fold(
    trace: Trace, rules: Mapping[str, ToolRule], records_results: frozenset[str]
) -> Iterator[tuple[ToolCall, str]]:
    """Each call that has a rule, as its innermost span knows it, with what its caller saw."""
    # In a fixed order, so that which copy of a resent span is kept never varies.
    calls = list(
        {(c.span_id, c.start // 2): c for c in sorted(trace.calls, key=msgpack.encode)}.values()
    )
    outer = _outer_calls(trace, calls)
    inner: defaultdict[int, list[ToolCall]] = defaultdict(list)
    for call in calls:
        if id(call) in outer:
            inner[id(outer[id(call)])].append(call)
    last_inside = {
        key: max(each, key=lambda c: (c.start, c.span_id)) for key, each in inner.items()
    }
    covered = _Covered(trace)
    for call in calls:
        if id(call) in inner:
            continue
        chain = [call]
        while id(chain[-1]) in outer and len(chain) < 16:
            chain.append(outer[id(chain[-1])])
        # The layers of one call may each have a rule, and then the most telling one is used.
        ruled = [each.name for each in chain if each.name in rules]
        name = max(
            ruled,
            key=lambda n: (
                rules[n].from_command_line,
                rules[n].kind == "write",
                bool(rules[n].identity),
            ),
            default=None,
        )
        if name is None or covered(chain):
            continue
        # An outer span speaks only of the last attempt inside it.
        speaking = [call]
        while len(speaking) < len(chain) and last_inside[id(chain[len(speaking)])] is speaking[-1]:
            speaking.append(chain[len(speaking)])
        statuses = [_status(each, records_results) for each in speaking]
        lost = statuses[0] == attr.SUCCESS and attr.UNKNOWN in statuses
        folded = replace(
            call,
            name=name,
            status=statuses[0],
            dialect=chain[-1].dialect,
            arguments=next((each.arguments for each in chain if each.arguments), None),
            result=call.result if lost else next((c.result for c in speaking if c.result), None),
        )
        yield folded, attr.LOST if lost else attr.USUAL_OBSERVATION[statuses[0]]


def _status(call: ToolCall, records_results: frozenset[str]) -> str:
    """Where results are recorded, a call with none may have paused before or after its effect."""
    expected = call.dialect in records_results or f"tool {call.name}" in records_results
    silent = expected and call.result is None and call.arguments is not None
    return attr.UNKNOWN if call.status == attr.SUCCESS and silent else call.status


class _Ancestors:
    """The nearest ancestor among some spans. Each path is walked once, however deep the trace."""

    def __init__(self, parents: dict[str, str], among: set[str]) -> None:
        self._parents = parents
        self._nearest = {span_id: span_id for span_id in among} | {"": ""}

    def of(self, span_id: str) -> str:
        path, at = [], self._parents.get(span_id, "")
        while at not in self._nearest:
            self._nearest[at] = ""  # also ends a loop of parents
            path.append(at)
            at = self._parents.get(at, "")
        self._nearest.update(dict.fromkeys(path, self._nearest[at]))
        return self._nearest[at] if self._nearest[at] != span_id else ""


def _outer_calls(trace: Trace, calls: list[ToolCall]) -> dict[int, ToolCall]:
    by_id: defaultdict[str, list[ToolCall]] = defaultdict(list)
    for call in sorted(calls, key=lambda each: each.start):
        by_id[call.span_id].append(call)
    ancestors = _Ancestors(trace.parents, set(by_id))
    outer = {}
    for call in calls:
        # Ids repeat where `random` was seeded, and then the latest before this call is its own.
        candidates = by_id.get(ancestors.of(call.span_id), [])
        before = bisect_left(candidates, call.start + 1, key=lambda each: each.start)
        above = candidates[max(0, before - 1)] if candidates else None
        if above and _is_same_call(above, call):
            outer[id(call)] = above
    return outer


def _is_same_call(outer: ToolCall, inner: ToolCall) -> bool:
    if outer.dialect == inner.dialect and outer.arguments and inner.arguments:
        return (outer.name, outer.arguments) == (inner.name, inner.arguments)  # else it recursed
    return _names_agree(outer.name, inner)


def _names_agree(outer: str, inner: ToolCall) -> bool:
    return outer == inner.name or (inner.dialect == "mcp" and related(outer, inner.name))


class _Covered:
    """Whether our own spans record a call, so that the framework's spans of it add nothing."""

    def __init__(self, trace: Trace) -> None:
        self._ours = {each.span_id: each for each in trace.ours}
        self._our_ancestors = _Ancestors(trace.parents, set(self._ours))
        self._above_a_write: set[str] = set()
        tool_ancestors = _Ancestors(trace.parents, {call.span_id for call in trace.calls})
        self._adrift: defaultdict[str, list[Ours]] = defaultdict(list)
        for each in sorted(self._ours.values(), key=lambda each: (each.start, each.span_id)):
            if not tool_ancestors.of(at := each.span_id):
                self._adrift[each.name].append(each)
            while (
                each.is_write
                and (at := trace.parents.get(at, ""))
                and at not in self._above_a_write
            ):
                self._above_a_write.add(at)

    def __call__(self, chain: list[ToolCall]) -> bool:
        for call in chain:
            above = self._ours.get(self._our_ancestors.of(call.span_id))
            if call.span_id in self._above_a_write or (above and _names_agree(above.name, call)):
                return True
        return self._claims_one_beside(chain[-1])

    def _claims_one_beside(self, call: ToolCall) -> bool:
        """Some instrumentations keep their own tree, which leaves our span beside theirs."""
        adrift = self._adrift.get(call.name, [])
        near = bisect_left(adrift, call.start, key=lambda each: each.start)
        for at in range(max(0, near - _NEIGHBOURS), min(len(adrift), near + _NEIGHBOURS)):
            ours = adrift[at]
            nested = (
                call.start <= ours.start <= call.end
                or ours.start <= call.start <= call.end <= ours.end
            )
            word = (
                ours.identity
                if ours.identity and re.fullmatch(r"[\w-]+", ours.identity, re.ASCII)
                else ""
            )
            if nested and (call.arguments is None or word in call.arguments):
                del adrift[at]
                return True
        return False
