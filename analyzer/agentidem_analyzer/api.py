"""`analyze`."""

import os
from collections.abc import Iterable
from itertools import chain
from typing import Any, Literal
from urllib.parse import quote

from agentidem_otel.tools.config import ConfigError, load_rules

from .durations import Duration, microseconds
from .engine import dispatch
from .engine.job import Job
from .engine.progress import Progress
from .engine.survey import TOOL_SPANS, has_tool_spans
from .errors import InputError
from .invariants.evaluation import Check, Invariant, as_invariants
from .model import Settings, Span
from .readers.framing import splits
from .readers.sources.files import InputFile, Query, opened
from .readers.sources.jaeger import Jaeger, public_address
from .readers.sources.sdk import from_sdk
from .report import Report

_NEEDS_RULES = (
    "There are tool spans here, and no rule says which are writes. Run `agentidem-otel init "
    "INPUT` for a starter agentidem.toml, or name one: --write refund:payment_id."
)


def analyze(
    *inputs: Any,
    write: Iterable[str] = (),
    config: str | os.PathLike[str] | None = None,
    invariants: Iterable[Invariant | Check] = (),
    scope: Literal["global", "trace"] = "global",
    window: Duration | None = None,
    key_lifetime: Duration = "24h",
    require_sealed: bool = False,
    grace: Duration = 0,
    jaeger_ui: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Find duplicate writes in exported spans.

    Args:
        inputs: Files, folders, globs, "-", a `Jaeger` query, finished SDK spans, or lists of them.
        write: Which tool spans of other instrumentations are writes: "refund:payment_id".
        config: A TOML file of such rules.
        invariants: Rules of your own to check as well.
        scope: "trace" compares writes only within each trace.
        window: Ignore repeats that are further apart than this.
        key_lifetime: How long services honour an idempotency key, from its first use.
        require_sealed: Evidence that is merely unsealed is inconclusive.
        grace: Invocations this near to the edges of a live export are unsealed, not incomplete.
        jaeger_ui: The address that findings link to; by default that of a `Jaeger` input.
        jobs: How many processes to use for large input; by default, one for each core.
        scheduler: The address of a Dask scheduler to run on.
        progress: Called, for large input, with the work done, the work in all, and a label.

    Raises:
        InputError: An input is missing, or nothing in the inputs is readable.
    """
    if scope not in ("global", "trace"):
        raise InputError(f"scope is 'global' or 'trace', not {scope!r}")
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs is at least 1, not {jobs}")
    settings = Settings(
        key_lifetime=microseconds(key_lifetime, "key lifetime"),
        window=None if window is None else microseconds(window, "window"),
        per_trace=scope == "trace",
        require_sealed=require_sealed,
        grace=microseconds(grace, "grace"),
    )
    try:
        rules = load_rules(write=write, config=config)
    except ConfigError as error:
        raise InputError(str(error)) from None
    job = Job(settings, as_invariants(invariants), rules)
    names, spans = _sort_inputs(inputs)
    jaeger_ui = jaeger_ui or next((each.url for each in names if isinstance(each, Jaeger)), None)
    address = jaeger_ui and public_address(jaeger_ui)
    with opened(names) as sources:
        report = dispatch.run(
            job, sources, spans, jobs=jobs, scheduler=scheduler, progress=progress
        )
        if (
            not rules
            and not report.counts.writes
            and has_tool_spans(chain(spans, splits.read_all(sources, TOOL_SPANS)))
        ):
            report.notes.append(_NEEDS_RULES)
            for finding in report.findings:
                finding.fix = _NEEDS_RULES if finding.code == "no_writes" else finding.fix
    for finding in report.findings if address else ():
        if trace_id := finding.operations[-1].trace_id if finding.operations else finding.trace_id:
            finding.link = f"{address}/trace/{quote(trace_id, safe='')}"
    return report


def _sort_inputs(inputs: Iterable[Any]) -> tuple[list[str | InputFile | Query], list[Span]]:
    names: list[str | InputFile | Query] = []
    spans: list[Span] = []
    for each in inputs:
        if isinstance(each, str | os.PathLike):
            names.append(os.fsdecode(each))
        elif isinstance(each, InputFile | Jaeger):
            names.append(each)
        elif hasattr(each, "get_span_context"):
            spans.append(from_sdk(each))
        elif isinstance(each, Iterable) and not isinstance(each, bytes | dict):
            more_names, more_spans = _sort_inputs(each)
            names += more_names
            spans += more_spans
        else:
            raise InputError(f"analyze takes paths or finished spans, not {type(each).__name__}")
    return names, spans
