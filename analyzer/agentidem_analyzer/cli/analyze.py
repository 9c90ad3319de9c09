import sys
from contextlib import redirect_stdout
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from . import options as shared


class Scope(StrEnum):
    GLOBAL = "global"
    TRACE = "trace"


def analyze(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Span exports.")],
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
    key_lifetime: shared.KeyLifetime = "24h",
    invariants: shared.Invariants = None,
    as_json: shared.Json = False,
    out: shared.Out = None,
    bundle: shared.Bundle = None,
    fail_on: shared.FailOn = shared.Threshold.INCONCLUSIVE,
) -> None:
    """Find duplicate writes in exported spans."""
    from ..engine import api
    from ..readers.reading import Sieve
    from ..readers.sources import find_sources
    from ..readers.splits import read_all
    from ..suite.targets import load_invariants
    from .outputs import Outputs

    outputs = Outputs(as_json=as_json, out=out, fail_on=fail_on, bundle=bundle)
    outputs.check(inputs=inputs)
    with redirect_stdout(sys.stderr):  # an invariant may print
        report = api.analyze(
            inputs,
            invariants=load_invariants(invariants or []),
            scope=scope.value,
            window=window,
            key_lifetime=key_lifetime,
            require_sealed=require_sealed,
            grace=grace,
        )
    outputs.finish(report, read_all(find_sources(inputs), Sieve()))
