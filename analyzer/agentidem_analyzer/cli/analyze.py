"""The `analyze` command: find duplicate writes in exported spans."""

import gc
import sys
from contextlib import redirect_stdout
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..errors import InputError
from . import options as shared
from . import stores

if TYPE_CHECKING:
    from ..invariants.evaluation import Invariant
    from ..readers.sources.files import InputFile


class Scope(StrEnum):
    GLOBAL = "global"
    TRACE = "trace"


def _load_invariants(names: list[str]) -> "tuple[Invariant, ...]":
    if not names:
        return ()  # and the suite, which takes long to import, is left alone
    from ..suite.targets import load_invariants

    return load_invariants(names)


def _hint_at_speed(sources: "list[InputFile]") -> None:
    from ..engine import compiled, dispatch
    from ..readers.framing.tasks import weight_of

    if compiled.is_available() or compiled.is_switched_off():
        return
    if sum(map(weight_of, sources)) > dispatch.INLINE_BYTES:
        hint = f"to read large OTLP files several times faster, {compiled.HOW_TO_BUILD}"
        print(f"hint: the analyzer is pure Python; {hint}.", file=sys.stderr)


def analyze(
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="INPUT...", help="Files, folders or globs of spans; - is stdin."),
    ] = None,
    write: shared.Write = None,
    read: shared.Read = None,
    config: shared.Config = None,
    jaeger: stores.JaegerUrl = None,
    service: stores.Service = None,
    phoenix: stores.PhoenixUrl = None,
    project: stores.Project = None,
    langfuse: stores.LangfuseUrl = None,
    since: stores.Since = None,
    header: stores.Header = None,
    timeout: stores.Timeout = None,
    scope: Annotated[Scope, Option(help="With trace, compare within each trace.")] = Scope.GLOBAL,
    window: Annotated[
        str | None, Option(metavar="DURATION", help="Ignore repeats further apart, such as 1h.")
    ] = None,
    require_sealed: Annotated[
        bool, Option("--require-sealed", help="Unsealed evidence is inconclusive.")
    ] = False,
    grace: Annotated[
        str,
        Option(metavar="DURATION", help="Excuse invocations cut by the edges of a live export."),
    ] = "0",
    jobs: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Processes to use; by default, one for each core."),
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    attribute: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Findings carry this span attribute too. Repeatable."),
    ] = None,
    key_lifetime: shared.KeyLifetime = "24h",
    invariants: shared.Invariants = None,
    as_json: shared.Json = False,
    out: shared.Out = None,
    html: shared.Html = None,
    junit: shared.Junit = None,
    sarif: shared.Sarif = None,
    csv: shared.Csv = None,
    verbose: shared.Verbose = False,
    bundle: shared.Bundle = None,
    accept: shared.Accept = None,
    update_accepted: shared.UpdateAccepted = False,
    fail_on: shared.FailOn = shared.Threshold.INCONCLUSIVE,
) -> None:
    """Find duplicate writes in exported spans."""
    from agentidem_otel.tools.config import find_config

    from .. import api
    from ..engine.dispatch import cores
    from ..engine.job import Job
    from ..readers.framing.splits import read_all
    from ..readers.read_state import Prefilter
    from ..readers.sources.files import opened
    from .outputs import Outputs
    from .progress import progress_bar

    queries = stores.queries(jaeger, service, phoenix, project, langfuse, since, header, timeout)
    if not inputs and not queries:
        raise InputError(stores.NO_INPUT)
    rules_file = config or find_config()
    outputs = Outputs(
        as_json=as_json,
        out=out,
        html=html,
        junit=junit,
        sarif=sarif,
        csv=csv,
        verbose=verbose,
        fail_on=fail_on,
        bundle=bundle,
        accept=accept,
        update_accepted=update_accepted,
    )
    gc.disable()  # rows hold no cycles, and the search for some takes a third of the time
    with opened([*(inputs or ()), *queries], stores.columns_in(rules_file)) as sources:
        outputs.prepare(inputs=(source.location for source in sources))
        _hint_at_speed(sources)
        with progress_bar() as progress, redirect_stdout(sys.stderr):  # an invariant may print
            report = api.analyze(
                sources,
                write=write or (),
                read=read or (),
                config=rules_file,
                invariants=_load_invariants(invariants or []),
                scope=scope.value,
                window=window,
                key_lifetime=key_lifetime,
                require_sealed=require_sealed,
                grace=grace,
                attributes=attribute or (),
                jaeger_ui=jaeger,
                jobs=jobs or cores(),
                scheduler=scheduler,
                progress=progress,
            )
        # Under tool rules, a bundle needs other instrumentations' spans as well as ours.
        prefilter = Prefilter(markers=None) if write or rules_file or attribute else Job().prefilter
        outputs.finish(report, read_all(sources, prefilter))
