"""The spans of one call (agent, MCP client, MCP server) folded into one."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec import Struct, msgpack
from msgspec.structs import replace

from agentidem_otel import attributes as attr
from agentidem_otel.tools.rules import ToolRule

from ..model import ToolCall


class Trace(Struct, gc=False, array_like=True):
    """Some of one trace: its tool calls, our own operations, and each span's parent."""

    trace_id: str
    calls: list[ToolCall] = []
    ours: list[tuple[str, str, int, int, bool]] = []  # name, id, start, end, is a write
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
        name = next((each.name for each in chain if each.name in rules), None)
        if name is None or any(map(covered, chain)):
            continue
        statuses = [_status(each, records_results) for each in chain]
        # An outer span speaks only of the last attempt inside it.
        heard = len(chain) == 1 or last_inside[id(chain[1])] is call
        lost = heard and statuses[0] == attr.SUCCESS and attr.UNKNOWN in statuses
        folded = replace(
            call,
            name=name,
            status=statuses[0],
            dialect=chain[-1].dialect,
            arguments=next((each.arguments for each in chain if each.arguments), None),
            result=call.result
            or next((c.result for c in chain if c.result and heard and not lost), None),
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
        if above and (
            above.name == call.name or (call.dialect == "mcp" and related(above.name, call.name))
        ):
            outer[id(call)] = above
    return outer


class _Covered:
    """Whether our own spans record a call, so that the framework's span of it adds nothing."""

    def __init__(self, trace: Trace) -> None:
        self._above_a_write: set[str] = set()
        self._names = {span_id: name for name, span_id, *_ in trace.ours}
        self._our_ancestors = _Ancestors(trace.parents, set(self._names))
        self._times: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        for name, at, start, end, is_write in sorted(trace.ours, key=lambda each: each[2]):
            self._times[name].append((start, end))
            while is_write and (at := trace.parents.get(at, "")) and at not in self._above_a_write:
                self._above_a_write.add(at)

    def __call__(self, call: ToolCall) -> bool:
        if call.span_id in self._above_a_write:
            return True
        if related(self._names.get(self._our_ancestors.of(call.span_id), "\0"), call.name):
            return True
        # Some instrumentations keep their own tree, which leaves ours beside theirs.
        times = self._times.get(call.name, [])
        at = bisect_left(times, (call.start, 0))
        starts_inside = at < len(times) and times[at][0] <= call.end
        return starts_inside or (at > 0 and times[at - 1][1] >= call.end)
