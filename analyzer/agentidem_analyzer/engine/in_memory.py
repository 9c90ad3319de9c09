"""The analysis of spans that are already decoded, such as those of one test run."""

from ..checks.effects import in_order
from ..checks.layers import without_outer_layers
from ..dialects import contract
from ..invariants.evaluation import Invariant
from ..model import Record, Settings, Span
from ..report import Report
from .executors.inline import run_inline
from .job import Job
from .mapping import map_spans


def analyze_spans(
    spans: list[Span], settings: Settings, invariants: tuple[Invariant, ...] = ()
) -> Report:
    job = Job(settings, invariants)
    return run_inline(job, [map_spans(job, spans)])


def records_in(spans: list[Span]) -> list[Record]:
    """Every record once, in start order. `wraps_writes` marks a hook's record that gave way."""
    rows = (contract.parse(span, []) for span in spans)
    return in_order(row for row in rows if isinstance(row, Record))


def folded_records_in(spans: list[Span]) -> list[Record]:
    """The same with one record for each call, however many layers saw it."""
    return without_outer_layers(records_in(spans))
