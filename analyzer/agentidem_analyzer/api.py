"""`analyze`."""

import os
import sys
from collections.abc import Iterable
from inspect import signature
from pathlib import Path
from typing import Any, Literal

from .analysis import Analysis
from .durations import Duration
from .engine.progress import Progress
from .invariants.evaluation import Check, Invariant
from .model.report import Report
from .readers.sources.files import opened


def analyze(
    *inputs: Any,
    write: Iterable[str] = (),
    read: Iterable[str] = (),
    harmless: Iterable[str] = (),
    config: str | os.PathLike[str] | None = None,
    invariants: Iterable[Invariant | Check] = (),
    scope: Literal["global", "trace"] = "global",
    window: Duration | None = None,
    service: Iterable[str] = (),
    trust_keys: Iterable[str] = (),
    key_lifetime: Duration | None = None,
    require_sealed: bool = False,
    grace: Duration | None = None,
    attributes: Iterable[str] = (),
    jaeger_ui: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    state: str | os.PathLike[str] | None = None,
    retain: Duration | None = None,
) -> Report:
    """Find duplicate writes in exported spans.

    Args:
        inputs: Files, folders, globs, "-", a `Jaeger`, `Phoenix` or `Langfuse` query, finished SDK
            spans, or lists of them.
        write: The tools of other instrumentations, and the requests, that are writes:
            "refund:payment_id", "POST /v1/refunds:charge".
        read: Those that change nothing: "POST /quotes".
        harmless: The operations and requests whose repeats mean nothing; `*` matches anything.
        config: A TOML file of such rules, of services, and of a table's `[columns]`.
        invariants: Rules of your own to check as well.
        scope: "trace" compares writes only within each trace.
        window: Ignore repeats that are further apart than this.
        service: Hosts that stand for services of the catalogue: "127.0.0.1:8080=stripe".
        trust_keys: Hosts that honour idempotency keys.
        key_lifetime: How long a key holds from its first use, where the catalogue does not say.
        require_sealed: Evidence that is merely unsealed is inconclusive.
        grace: Invocations this near to the edges of a live export are unsealed, not incomplete.
            With `state`, how long a doubt may stay open before it is a finding; by default 5m.
        attributes: Span attributes for findings to carry, besides `user.id` and `session.id`.
        jaeger_ui: The address that findings link to; by default that of a `Jaeger` input.
        jobs: The most processes to use for large input. By default one for each core, but only
            this one if it has other threads, since forking is then unsafe.
        scheduler: The address of a Dask scheduler to run on.
        progress: Called, for large input, with the work done, the work in all, and a label.
        state: A file that remembers earlier runs. Only new spans are read, and the report has only
            the findings that are new or have grown.
        retain: How long the state remembers a write; by default 30d.

    Raises:
        InputError: An input is missing, or nothing in the inputs is readable.
    """
    given = locals()
    if journal := sys.modules.get("agentidem_otel.export.journal"):  # an input may be one of those
        journal.flush_journals()
    analysis = Analysis(**{name: given[name] for name in signature(Analysis).parameters})
    if state is None:
        with opened(analysis.inputs, analysis.columns) as files:
            return analysis.of_all(files, jobs=jobs, scheduler=scheduler, progress=progress)
    with analysis.of_news(Path(state), retain, jobs=jobs) as report:
        return report
