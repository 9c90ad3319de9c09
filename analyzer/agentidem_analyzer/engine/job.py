"""What the stages are given, and what they hand on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

from msgspec import Raw, Struct

from agentidem_otel import attributes as attr
from agentidem_otel.tools.rules import ToolRule

from ..checks.anonymous import Namesake, Namesakes
from ..checks.catalogue import ToolSeen
from ..checks.completeness import Edges, Members
from ..checks.ledger import Stretch
from ..dialects.nesting import Trace
from ..invariants.evaluation import Invariant, Tally
from ..model import Problem, Record, Seal, Settings
from ..readers.read_state import Prefilter, ReadState
from ..readers.sources.files import InputFile
from ..report import Finding

_CERTAIN = (attr.SUCCESS, attr.FAILED)


@dataclass(frozen=True)
class Job:
    settings: Settings = field(default_factory=Settings)
    invariants: tuple[Invariant, ...] = ()
    rules: Mapping[str, ToolRule] = field(default_factory=dict)
    partitions: int = 1

    @property
    def prefilter(self) -> Prefilter:
        # An export's edges are those of all its spans, and any span can link two tool spans.
        return Prefilter(None) if self.settings.grace or self.rules else Prefilter()


class InvocationRows(Struct, gc=False, array_like=True):
    members: list[Members] = []
    seals: list[Seal] = []
    # Operations that cannot be judged before their invocation has been.
    held: list[Record] = []
    traces: list[Trace] = []


class HistoryRows(Struct, gc=False, array_like=True):
    """What one invocation adds to one history."""

    per: str
    key: str
    operations: list[Record]
    outcome: str | None
    sealed: bool
    has_gaps: bool


class WriteRows(Struct, gc=False, array_like=True):
    writes: list[Record] = []
    # Writes that matter only if their identity turns up again. Until then they stay encoded.
    quiet_hashes: list[str] = []
    quiet: list[Any] = []  # each an `Record`, or one still encoded
    keyed: list[Record] = []
    spelled: list[Record] = []
    histories: list[HistoryRows] = []


class ReceivedWriteRows(WriteRows):
    quiet: list[Raw] = []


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

    def send_writes(self, operations: Iterable[Record]) -> None:
        partitions, count = self.writes, self._count
        for each in operations:
            identity = each.identity_hash
            rows = partitions[crc32((identity or each.name).encode()) % count]
            if identity and each.status in _CERTAIN and not each.wraps_writes:
                rows.quiet_hashes.append(identity)
                rows.quiet.append(each)
            else:
                rows.writes.append(each)
            if each.key_hash and identity:
                self.for_writes(each.key_hash).keyed.append(each)
            if each.loose_hash:
                self.for_writes(each.loose_hash).spelled.append(each)


@dataclass
class Summary:
    """The small results of a task. Summaries merge to the same whole in any order."""

    readings: list[tuple[InputFile, int, ReadState]] = field(default_factory=list)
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
    # The instrumentations, and the tools ("tool NAME"), whose finished calls leave a trace of it.
    records_results: set[str] = field(default_factory=set)
    namesakes: dict[Namesake, Namesakes] = field(default_factory=dict)
    tallies: dict[int, Tally] = field(default_factory=dict)

    def note_writes(self, writes: list[Record]) -> None:
        self.write_names |= {write.name for write in writes}
        writes = [write for write in writes if write.identity is None or not write.identity_hash]
        self.unnameable |= {
            (write.run_id, write.name) for write in writes if write.identity is None
        }
        self.anonymous_names |= {write.name for write in writes if not write.identity_hash}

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
