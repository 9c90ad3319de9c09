"""The `analyze` command: find duplicate writes in exported spans."""

import gc
import os
import sys
from contextlib import ExitStack, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ..errors import InputError, StateError
from .inputs import AnalysisOptions, Checks, warn
from .options import Group, Retain, output_options, takes

if TYPE_CHECKING:
    from ..analysis import Analysis
    from ..model.report import Finding
    from ..outputs.accepted import Entries
    from ..readers.sources.files import InputFile
    from .outputs import Outputs


def _hint_at_speed(sources: "list[InputFile]") -> None:
    from ..engine import compiled, dispatch
    from ..readers.framing.tasks import weight_of

    if compiled.is_available() or compiled.is_switched_off():
        return
    if sum(map(weight_of, sources)) > dispatch.INLINE_BYTES:
        hint = f"to read large OTLP files several times faster, {compiled.HOW_TO_BUILD}"
        print(f"hint: the analyzer is pure Python; {hint}.", file=sys.stderr)


@takes(options=Group.of(AnalysisOptions), checks=Group.of(Checks), output=output_options())
def analyze(
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="INPUT...", help="Files, folders or globs of spans; - is stdin."),
    ] = None,
    *,
    options: AnalysisOptions,
    grace: Annotated[
        str | None,
        Option(
            metavar="DURATION",
            help="Excuse invocations cut by the edges of a live export. With --state, how long a "
            "doubt may stay open; by default 5m.",
        ),
    ] = None,
    state: Annotated[
        Path | None,
        Option(metavar="FILE", help="Remember writes between runs, and report only what is new."),
    ] = None,
    retain: Retain = None,
    jobs: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Processes to use; by default, one for each core."),
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    checks: Checks,
    output: dict[str, Any],
) -> None:
    """Find duplicate writes in exported spans."""
    gc.disable()  # rows hold no cycles, and the search for some takes a third of the time
    # Or each process would search every installed package for pydantic's plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    from ..engine.dispatch import cores
    from ..readers.framing.splits import read_all
    from ..readers.read_state import Prefilter
    from ..readers.sources.files import opened
    from .outputs import Outputs
    from .progress import progress_bar

    outputs = Outputs(**output)
    with redirect_stdout(sys.stderr):  # an invariant may print
        analysis = options.analysis(inputs, grace, checks)
    if state:
        if scheduler:
            warn("--scheduler has no effect with --state")
        raise Exit(_tell_news(analysis, state, retain, outputs, jobs))
    if retain:
        warn("--retain has no effect without --state FILE")
    with opened(analysis.inputs, analysis.columns) as sources:
        outputs.prepare(inputs=(source.location for source in sources))
        _hint_at_speed(sources)
        with progress_bar() as progress, redirect_stdout(sys.stderr):
            report = analysis.of_all(
                sources, jobs=jobs or cores(), scheduler=scheduler, progress=progress
            )
        # Under tool rules, a bundle needs other instrumentations' spans as well as ours.
        prefilter = Prefilter(markers=None) if analysis.has_rules else analysis.prefilter
        outputs.finish(report, read_all(sources, prefilter))


def _tell_news(
    analysis: "Analysis", state: Path, retain: str | None, outputs: "Outputs", jobs: int | None
) -> int:
    """Gives the exit code. The findings count as told only once every output is written."""
    from ..outputs.accepted import read_accepted
    from ..readers.sources.files import expand, is_a_pipe, is_on_disk

    if outputs.bundle:
        raise InputError("--bundle needs the spans behind a report, which --state does not keep")
    if outputs.update_accepted:
        raise InputError("--update-accepted needs all the findings, and --state gives only the new")
    names, files = [each for each in analysis.inputs if isinstance(each, str)], [str(state)]
    for name in filter(is_on_disk, names):
        with suppress(InputError, OSError):  # the reading says what is wrong
            files += (file.location for file in expand(name))
    outputs.prepare(inputs=files)
    accepted = read_accepted(outputs.accept) if outputs.accept else {}
    news = analysis.of_news(state, retain, accepted, partial(_may_be_accepted, accepted), jobs)
    with ExitStack() as untold:
        try:
            with redirect_stdout(sys.stderr):
                report = untold.enter_context(news)
        except StateError as error:
            if any(map(is_a_pipe, names)):
                raise StateError(f"{error}, if the same spans are piped in again") from None
            raise
        return outputs.write(report)


def _may_be_accepted(entries: "Entries", finding: "Finding") -> bool:
    """A state has a finding for each history that breaks an invariant, and a report one for all."""
    from ..outputs.accepted import is_accepted
    from ..state.breaches import CODE

    if finding.code == CODE:
        return any(each.get("invariant") == finding.operation for each in entries.values())
    return is_accepted(finding, entries)
