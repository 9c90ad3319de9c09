"""A look at which tools an input holds, before there are any rules."""

from collections import defaultdict
from collections.abc import Iterable

from ..checks.catalogue import ToolSeen
from ..dialects import tools
from ..model import Span
from ..readers.read_state import Prefilter
from .traces import note_paths

TOOL_SPANS = Prefilter(tools.MARKERS)


def survey(spans: Iterable[Span]) -> dict[str, ToolSeen]:
    seen: defaultdict[str, ToolSeen] = defaultdict(ToolSeen)
    for span in spans:
        if (found := tools.recognise(span)) and not found[1].name.startswith("(merged"):
            entry = seen[found[1].name]
            entry.calls += 1
            entry.dialects.add(found[0])
            note_paths(entry, tools.as_call(span, *found))
    return dict(sorted(seen.items()))


def has_tool_spans(spans: Iterable[Span]) -> bool:
    return any(map(tools.recognise, spans))
