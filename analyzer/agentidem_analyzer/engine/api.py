"""`analyze`."""

import os
from collections.abc import Iterable
from itertools import chain
from typing import Any, Literal

from ..checks.invariants import Check, Invariant, as_invariants
from ..errors import InputError
from ..model import Settings, Span
from ..readers import splits
from ..readers.sdk import from_sdk
from ..readers.sources import find_sources
from ..report import Report
from .durations import Duration, microseconds
from .inline import run_inline
from .job import Job
from .mapping import map_spans, map_splits


def analyze(
    *inputs: Any,
    invariants: Iterable[Invariant | Check] = (),
    scope: Literal["global", "trace"] = "global",
    window: Duration | None = None,
    key_lifetime: Duration = "24h",
    require_sealed: bool = False,
    grace: Duration = 0,
) -> Report:
    """Find duplicate writes in exported spans.

    Args:
        inputs: Paths, finished SDK spans, or lists of either.
        invariants: Rules of your own to check as well.
        scope: "trace" compares writes only within each trace.
        window: Ignore repeats that are further apart than this.
        key_lifetime: How long services honour an idempotency key, from its first use.
        require_sealed: Evidence that is merely unsealed is inconclusive.
        grace: Invocations this near to the edges of a live export are unsealed, not incomplete.

    Raises:
        InputError: An input is missing, or nothing in the inputs is readable.
    """
    if scope not in ("global", "trace"):
        raise InputError(f"scope is 'global' or 'trace', not {scope!r}")
    settings = Settings(
        key_lifetime=microseconds(key_lifetime, "key lifetime"),
        window=None if window is None else microseconds(window, "window"),
        per_trace=scope == "trace",
        require_sealed=require_sealed,
        grace=microseconds(grace, "grace"),
    )
    job = Job(settings, as_invariants(invariants))
    names, spans = _sort_inputs(inputs)
    mapped = (map_splits(job, task) for task in splits.plan(find_sources(names)))
    return run_inline(job, chain(mapped, [map_spans(job, spans)]))


def _sort_inputs(inputs: Iterable[Any]) -> tuple[list[str], list[Span]]:
    names: list[str] = []
    spans: list[Span] = []
    for each in inputs:
        if isinstance(each, str | os.PathLike):
            names.append(os.fsdecode(each))
        elif hasattr(each, "get_span_context"):
            spans.append(from_sdk(each))
        elif isinstance(each, Iterable) and not isinstance(each, bytes | dict):
            more_names, more_spans = _sort_inputs(each)
            names += more_names
            spans += more_spans
        else:
            raise InputError(f"analyze takes paths or finished spans, not {type(each).__name__}")
    return names, spans
