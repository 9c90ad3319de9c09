"""What the checks add up over the whole input, and what they are told of it in return."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Self

from agentidem_otel.catalogue.rules import ToolRule

from ..dialects.folding import ToolContext
from ..dialects.requests import RequestContext
from ..dialects.survey import ToolSeen
from ..dialects.tools import ALWAYS_RECORD_RESULTS
from ..model.merging import Mergeable
from ..model.records import Problem, Settings
from ..model.report import Finding
from .anomalies.ledger import LedgerKey, SequenceRange
from .anomalies.missing_identity import SameNameWrites, WriteNames
from .anomalies.tool_rules import has_partial_identity
from .grouping import WriteKey
from .invocation import Edges, InvocationResult
from .tool_calls import KnownTools
from .trust import Replay


@dataclass
class Counted(Mergeable):
    spans: int = 0
    operations: int = 0
    writes: int = 0
    model_calls: int = 0


@dataclass
class Completeness(Mergeable):
    """How many things speak for or against the evidence being whole."""

    seals: int = 0
    # Invocations, traces and ledgers that nothing proves whole.
    unsealed: int = 0
    incomplete_invocations: int = 0
    # Losses that could lie in any trace: unreadable input, and gaps in a ledger.
    unplaced_gaps: int = 0
    # What is missing too, but excused by `--grace`.
    excused_writes: int = 0
    excused_invocations: int = 0

    @property
    def something_is_lost(self) -> bool:
        return bool(self.incomplete_invocations or self.unplaced_gaps)


@dataclass
class InputTotals(Mergeable):
    """What reading the spans has shown, before they are grouped."""

    damaged_spans: list[Problem] = field(default_factory=list)
    # Each service in which a client's hook could not attach, with what its spans say of that.
    unhooked: set[tuple[str, str]] = field(default_factory=set)
    ledgers: dict[LedgerKey, list[SequenceRange]] = field(default_factory=dict)
    # The names of the writes that have a span of ours, but for those marked harmless.
    marked_writes: set[str] = field(default_factory=set)
    # When the first and the last span ended. Only `--grace` needs it.
    end_times: list[int] = field(default_factory=list)
    # When the first of the spans that mean something began, and when the last ended.
    period: list[int] = field(default_factory=list)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.note_end_times([])
        self.note_period([])

    def note_period(self, times: list[int]) -> None:
        if times := self.period + list(filter(None, times)):
            self.period = [min(times), max(times)]

    def note_end_times(self, times: list[int]) -> None:
        if times := self.end_times + times:
            self.end_times = [min(times), max(times)]


@dataclass
class Totals(Mergeable):
    """The results of checking some of the input. They are never much larger than the findings."""

    findings: list[Finding] = field(default_factory=list)
    assumptions: set[str] = field(default_factory=set)
    not_covered: set[str] = field(default_factory=set)
    counted: Counted = field(default_factory=Counted)
    completeness: Completeness = field(default_factory=Completeness)
    input: InputTotals = field(default_factory=InputTotals)
    write_names: WriteNames = field(default_factory=WriteNames)
    same_name_writes: dict[WriteKey, SameNameWrites] = field(default_factory=dict)
    tools: dict[str, ToolSeen] = field(default_factory=dict)
    layers_with_results: set[str] = field(default_factory=set)
    replays: set[Replay] = field(default_factory=set)

    def add_invocation(self, result: InvocationResult) -> None:
        self.findings += result.findings
        self.counted.operations += result.operations
        self.completeness.seals += result.seal is not None
        self.completeness.unsealed += not result.sealed
        self.completeness.incomplete_invocations += result.incomplete
        self.completeness.excused_invocations += result.excused


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a check of one part needs to know about the whole input, as far as it is known yet."""

    settings: Settings
    edges: Edges
    tools: ToolContext
    tools_with_partial_identity: frozenset[str]
    write_names: WriteNames
    completeness: Completeness
    replays: frozenset[Replay] = frozenset()

    @property
    def known_tools(self) -> KnownTools:
        return KnownTools(self.tools.rules, self.write_names.seen_writing)


def request_context(
    marked_writes: set[str],
    settings: Settings,
    ruled_tools: Set[str] = frozenset(),
    guessed: Set[str] = frozenset(),
) -> RequestContext:
    judges = settings.judge_requests
    marked = frozenset(marked_writes | ruled_tools)
    # An agent that marks only its alerts has not said where its effects are. Nor has a guess.
    marks_no_effect = all(map(settings.is_harmless, marked - guessed))
    return RequestContext(
        marked_writes=marked,
        ruled_tools=frozenset(ruled_tools),
        judges_unmarked=marks_no_effect if judges is None else judges,
    )


def context_of(totals: Totals, settings: Settings, rules: Mapping[str, ToolRule]) -> Context:
    first, last = totals.input.end_times or (0, 0)
    tools = totals.tools
    ruled_tools = {
        name
        for name in rules.keys() & tools
        if tools[name].dialects and rules[name].kind == "write"
    }
    guessed = {name for name, rule in rules.items() if rule.guess}
    return Context(
        settings=settings,
        edges=Edges(first=first, last=last, grace=settings.grace),
        tools=ToolContext(
            rules=rules,
            layers_with_results=frozenset(totals.layers_with_results | ALWAYS_RECORD_RESULTS),
            tools_with_own_spans=frozenset(name for name in tools if tools[name].own_records),
            requests=request_context(totals.input.marked_writes, settings, ruled_tools, guessed),
        ),
        tools_with_partial_identity=frozenset(
            name for name in rules.keys() & tools if has_partial_identity(rules[name], tools[name])
        ),
        write_names=totals.write_names,
        completeness=totals.completeness,
        replays=frozenset(totals.replays),
    )
