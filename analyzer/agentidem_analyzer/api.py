"""`analyze`."""

import os
import shlex
from collections.abc import Iterable
from typing import Any, Literal
from urllib.parse import quote

from agentidem_otel.tools.config import ConfigError, load_columns, load_rules

from .durations import Duration, microseconds, spell
from .engine import dispatch
from .engine.job import Job
from .engine.progress import Progress
from .errors import InputError
from .invariants.evaluation import Check, Invariant, as_invariants
from .model import Settings, Span
from .readers.sources.files import InputFile, Query, opened
from .readers.sources.jaeger import Jaeger, jaeger_address
from .readers.sources.paged import Langfuse, Phoenix
from .readers.sources.sdk import from_sdk
from .report import Finding, Report

_MAX_INPUTS_NAMED = 100


def analyze(
    *inputs: Any,
    write: Iterable[str] = (),
    read: Iterable[str] = (),
    config: str | os.PathLike[str] | None = None,
    invariants: Iterable[Invariant | Check] = (),
    scope: Literal["global", "trace"] = "global",
    window: Duration | None = None,
    key_lifetime: Duration = "24h",
    require_sealed: bool = False,
    grace: Duration = 0,
    attributes: Iterable[str] = (),
    jaeger_ui: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Find duplicate writes in exported spans.

    Args:
        inputs: Files, folders, globs, "-", a `Jaeger`, `Phoenix` or `Langfuse` query, finished SDK
            spans, or lists of them.
        write: The tools of other instrumentations, and the requests, that are writes:
            "refund:payment_id", "POST /v1/refunds:charge".
        read: Those that change nothing: "POST /quotes".
        config: A TOML file of such rules, and of a table's `[columns]`.
        invariants: Rules of your own to check as well.
        scope: "trace" compares writes only within each trace.
        window: Ignore repeats that are further apart than this.
        key_lifetime: How long services honour an idempotency key, from its first use.
        require_sealed: Evidence that is merely unsealed is inconclusive.
        grace: Invocations this near to the edges of a live export are unsealed, not incomplete.
        attributes: Span attributes for findings to carry, besides `user.id` and `session.id`.
        jaeger_ui: The address that findings link to; by default that of a `Jaeger` input.
        jobs: The most processes to use for large input. By default one for each core, but only
            this one if it has other threads, since forking is then unsafe.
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
    write, read, attributes = (_listed(each) for each in (write, read, attributes))
    try:
        rules = load_rules(write=write, read=read, config=config)
        columns = load_columns(config)
    except ConfigError as error:
        raise InputError(str(error)) from None
    job = Job(
        settings=settings,
        invariants=as_invariants(invariants),
        tool_rules=rules,
        attributes=tuple(attributes),
    )
    names, spans = _sort_inputs(inputs)
    jaeger_ui = jaeger_ui or next((each.url for each in names if isinstance(each, Jaeger)), None)
    address = jaeger_ui and jaeger_address(jaeger_ui)
    with opened(names, columns) as files:
        report = dispatch.run(job, files, spans, jobs=jobs, scheduler=scheduler, progress=progress)
    options: dict[str, list[str]] = {
        "write": list(write),
        "read": list(read),
        "config": [] if config is None else [os.fsdecode(config)],
        "invariants": [each.name for each in job.invariants],
        "scope": [scope] * settings.per_trace,
        "window": [spell(settings.window)] if settings.window is not None else [],
        "key-lifetime": [spell(settings.key_lifetime)],
        "require-sealed": [""] * require_sealed,
        "grace": [spell(settings.grace)] if settings.grace else [],
        "attribute": list(attributes),
    }
    about = {
        "inputs": [file.name for file in files[:_MAX_INPUTS_NAMED]],
        "input_count": len(files),
        "options": [f"--{k} {v and shlex.quote(v)}".strip() for k in options for v in options[k]],
    }
    changes: dict[str, Any] = {"about": report.about and report.about.model_copy(update=about)}
    if address:
        changes["findings"] = [_with_links(finding, address) for finding in report.findings]
    return report.model_copy(update=changes)


def _listed(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _with_links(finding: Finding, address: str) -> Finding:
    links = {each: f"{address}/trace/{quote(each, safe='')}" for each in finding.all_trace_ids}
    last = finding.operations[-1].trace_id if finding.operations else finding.trace_id
    return finding.model_copy(update={"link": links.get(last or ""), "links": list(links.values())})


def _sort_inputs(inputs: Iterable[Any]) -> tuple[list[str | InputFile | Query], list[Span]]:
    names: list[str | InputFile | Query] = []
    spans: list[Span] = []
    for each in inputs:
        if isinstance(each, str | os.PathLike):
            names.append(os.fsdecode(each))
        elif isinstance(each, InputFile | Jaeger | Phoenix | Langfuse):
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
