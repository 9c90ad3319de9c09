"""What the stages are given, and what they hand on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from zlib import crc32

from msgspec import Struct

from agentidem_otel.tools.rules import ToolRule

from ..checks.anonymous import Namesake, Namesakes
from ..checks.catalogue import ToolSeen
from ..checks.completeness import Edges, Members
from ..checks.invariants import Invariant, Tally
from ..checks.ledger import Stretch
from ..dialects.nesting import Trace
from ..model import Operation, Problem, Seal, Settings
from ..readers.reading import Reading, Sieve
from ..readers.sources import Source
from ..report import Finding


@dataclass(frozen=True)
class Job:
    settings: Settings = field(default_factory=Settings)
    invariants: tuple[Invariant, ...] = ()
    rules: Mapping[str, ToolRule] = field(default_factory=dict)
    partitions: int = 1

    @property
    def sieve(self) -> Sieve:
        # An export's edges are those of all its spans, and any span can link two tool spans.
        return Sieve(None) if self.settings.grace or self.rules else Sieve()


class InvocationRows(Struct, gc=False, array_like=True):
    members: list[Members] = []
    seals: list[Seal] = []
    # Operations that cannot be judged before their invocation has been.
    held: list[Operation] = []
    traces: list[Trace] = []


class HistoryRows(Struct, gc=False, array_like=True):
    """What one invocation adds to one history."""

    per: str
    key: str
    operations: list[Operation]
    outcome: str | None
    sealed: bool
    has_gaps: bool


class WriteRows(Struct, gc=False, array_like=True):
    writes: list[Operation] = []
    keyed: list[Operation] = []
    spelled: list[Operation] = []
    histories: list[HistoryRows] = []


class Outbox:
    """Rows on their way to the partitions of the next stages."""

    def __init__(self, partitions: int) -> None:
        self._count = partitions
        self.invocations = [InvocationRows() for _ in range(partitions)]
        self.writes = [WriteRows() for _ in range(partitions)]

    def for_invocation(self, key: str) -> InvocationRows:
        return self.invocations[crc32(key.encode()) % self._count]

    def for_writes(self, key: str) -> WriteRows:
        return self.writes[crc32(key.encode()) % self._count]

    def send_write(self, operation: Operation) -> None:
        self.for_writes(operation.identity_hash or operation.name).writes.append(operation)
        if operation.key_hash and operation.identity_hash:
            self.for_writes(operation.key_hash).keyed.append(operation)
        if operation.loose_hash:
            self.for_writes(operation.loose_hash).spelled.append(operation)


@dataclass
class Summary:
    """The small results of a task. Summaries merge to the same whole in any order."""

    readings: list[tuple[Source, int, Reading]] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    spans: int = 0
    operations: int = 0
    writes: int = 0
    sealed: int = 0
    unsealed: int = 0
    anonymous_names: set[str] = field(default_factory=set)
    # The run and name of each write that has no identity of its own choosing.
    unnameable: set[tuple[str, str]] = field(default_factory=set)
    write_names: set[str] = field(default_factory=set)
    ledgers: dict[tuple[str, str], list[Stretch]] = field(default_factory=dict)
    # When the first and the last span ended.
    extent: list[int] = field(default_factory=list)
    ledger_gaps: bool = False
    tools: dict[str, ToolSeen] = field(default_factory=dict)
    # The instrumentations that are seen to record results.
    records_results: set[str] = field(default_factory=set)
    namesakes: dict[Namesake, Namesakes] = field(default_factory=dict)
    tallies: dict[int, Tally] = field(default_factory=dict)

    def note_write(self, write: Operation) -> None:
        self.write_names.add(write.name)
        if write.identity is None:
            self.unnameable.add((write.run_id, write.name))
        if not write.identity_hash:
            self.anonymous_names.add(write.name)

    def merge(self, other: "Summary") -> None:
        self.readings += other.readings
        self.problems += other.problems
        self.findings += other.findings
        self.spans += other.spans
        self.operations += other.operations
        self.writes += other.writes
        self.sealed += other.sealed
        self.unsealed += other.unsealed
        self.anonymous_names |= other.anonymous_names
        self.unnameable |= other.unnameable
        self.write_names |= other.write_names
        self.extent = sorted(self.extent + other.extent)
        del self.extent[1:-1]
        for ledger, stretches in other.ledgers.items():
            self.ledgers.setdefault(ledger, []).extend(stretches)
        self.records_results |= other.records_results
        for name, seen in other.tools.items():
            self.tools.setdefault(name, ToolSeen()).merge(seen)
        for key, namesakes in other.namesakes.items():
            self.namesakes.setdefault(key, Namesakes()).merge(namesakes)
        for at, tally in other.tallies.items():
            self.tallies.setdefault(at, Tally()).merge(tally)


@dataclass(frozen=True)
class Overview:
    """What the whole input has shown by the end of the map stage."""

    edges: Edges
    records_results: frozenset[str]


@dataclass(frozen=True)
class Known:
    """What the whole input has shown by the time the last stage starts."""

    anonymous_names: frozenset[str]
    unnameable: frozenset[tuple[str, str]]
    write_names: frozenset[str]
    # Spans are missing from some invocation; spans are missing that could be anywhere.
    any_gaps: bool
    unplaced_gaps: bool
