"""The little that the state knows of the input as a whole. It is saved with every transaction."""

from sqlite3 import Connection

from msgspec import Struct, field, msgpack

from ..checks.anomalies.missing_identity import WriteNames
from ..checks.totals import Completeness, Counted, InputTotals, Totals
from ..checks.trust import Replay
from ..dialects.survey import ToolSeen
from .database import packed, unpacked


class Asked(Struct):
    """What a store has been asked for, by the wall clock."""

    # From this time on, every span has been.
    since: int
    # When the last whole answer was asked for, and the last that reached far back.
    last: int = 0
    last_sweep: int = 0
    has_given_spans: bool = False


# What `Memory.learn` takes from a stage's totals.
_Lesson = tuple[
    WriteNames, dict[str, ToolSeen], set[str], set[str], set[Replay], set[str], set[str]
]
_encode, _decode_lesson = msgpack.Encoder().encode, msgpack.Decoder(_Lesson).decode


def lesson_of(totals: Totals) -> bytes:
    """Most groups teach the same few things, and as bytes those are quickly told apart."""
    lesson: _Lesson = (
        totals.write_names,
        totals.tools,
        totals.input.marked_writes,
        totals.layers_with_results,
        totals.replays,
        totals.assumptions,
        totals.not_covered,
    )
    return _encode(lesson)


class Memory(Struct):
    # When the newest span ended, though never later than it was read.
    newest: int = 0
    has_forgotten: bool = False
    # What was added before this time may have been forgotten.
    forgotten_before: int = 0
    counted: Counted = field(default_factory=Counted)
    writes_by_name: dict[str, int] = {}
    # How many have been reported, by code, severity, operation and cause.
    told: dict[tuple[str, str, str, str], int] = {}
    # How many have been taken back, likewise.
    retracted: dict[tuple[str, str, str, str], int] = {}
    seals: int = 0
    # Traces and ledgers that nothing can prove whole.
    unsealed: int = 0
    # These are as in `Totals`. They only grow.
    write_names: WriteNames = field(default_factory=WriteNames)
    marked_writes: set[str] = set()
    tools: dict[str, ToolSeen] = {}
    layers_with_results: set[str] = set()
    assumptions: set[str] = set()
    not_covered: set[str] = set()
    has_tool_spans: bool = False
    # The pages of saved replies that were read, and the name of a file that needs each other one.
    pages: set[str] = set()
    pages_needed: dict[str, str] = {}
    # Digests of what the stored groups were judged under, each by a name for it.
    judged_under: dict[str, str] = {}
    # By the newest span's time then.
    rules_changed_at: int | None = None
    # By the name of each.
    queries: dict[str, Asked] = {}
    replays: set[Replay] = set()

    @classmethod
    def load(cls, database: Connection) -> "Memory":
        row = database.execute("SELECT content FROM memory").fetchone()
        return unpacked(row[0], cls) if row else cls()

    def save(self, database: Connection) -> None:
        database.execute("REPLACE INTO memory VALUES (1, ?)", [packed(self)])

    def note_change(self, name: str, digest: str) -> bool:
        """Whether what the state was judged under, by this name, was something else."""
        before, self.judged_under[name] = self.judged_under.get(name, digest), digest
        return before != digest

    def learn(self, lesson: bytes) -> None:
        """Of what a stage has found. Learning the same twice does no harm."""
        names, tools, marked, layers, replays, assumptions, not_covered = _decode_lesson(lesson)
        self.write_names.merge(names)
        for name, seen in tools.items():
            self.tools.setdefault(name, ToolSeen()).merge(seen)
        self.marked_writes |= marked
        self.layers_with_results |= layers
        self.replays |= replays
        self.assumptions |= assumptions
        self.not_covered |= not_covered

    def totals(self) -> Totals:
        """With no loss in them: each loss is a finding of its own, and is reported once."""
        return Totals(
            assumptions=self.assumptions,
            not_covered=self.not_covered,
            counted=self.counted,
            completeness=Completeness(seals=self.seals, unsealed=self.unsealed),
            input=InputTotals(marked_writes=self.marked_writes),
            write_names=self.write_names,
            tools=self.tools,
            replays=self.replays,
            layers_with_results=self.layers_with_results,
        )
