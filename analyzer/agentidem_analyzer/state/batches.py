"""New input, in pieces that are each saved whole or not at all."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ..checks.totals import Context
from ..engine.job import Job, Summary
from ..engine.mapping import map_spans, map_splits
from ..model.records import Problem, Span
from ..readers.framing import splits
from ..readers.framing.splits import Split
from ..readers.read_state import Prefilter, ReadState
from .database import now
from .drafts import Drafts
from .judging import incoming_from


@dataclass(kw_only=True)
class Batch:
    """Spans that have been through the map stage."""

    summary: Summary
    drafts: Drafts
    drafted_under: Context | None = None
    # It was made of one of these two.
    split: Split | None = None
    given: list[Span] = field(default_factory=list)
    # When it was written to the input, by the wall clock.
    written: int
    problems: list[Problem] = field(default_factory=list)
    # Saves how far the input has been read.
    remember: Callable[[], None] = lambda: None

    @classmethod
    def of_spans(cls, job: Job, spans: list[Span], written: int) -> "Batch":
        summary, outbox = map_spans(job, spans)
        drafts = Drafts(incoming_from(outbox))
        return cls(summary=summary, drafts=drafts, given=spans, written=written)

    @classmethod
    def of_split(cls, job: Job, split: Split, written: int) -> "Batch":
        summary, outbox = map_splits(job, [split])
        drafts = Drafts(incoming_from(outbox))
        batch = cls(summary=summary, drafts=drafts, split=split, written=written)
        summary.totals.counted.spans = batch.state.spans
        return batch

    @property
    def state(self) -> ReadState:
        """How the reading of its split went."""
        [(_, _, state)] = self.summary.splits_read
        return state

    @property
    def newest(self) -> int:
        """When its newest span ended, though not later than now."""
        return min(max(self.summary.totals.input.end_times, default=0), now())

    def spans(self) -> Iterable[Span]:
        """All of them again, whatever they mean to us."""
        if self.split is None:
            return self.given
        return (x for each in splits.read(self.split, ReadState(Prefilter(None))) for x in each)
