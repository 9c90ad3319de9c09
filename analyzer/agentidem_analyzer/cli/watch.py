"""The `watch` command: judge spans as they come, and alert on each new finding."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, Option

from ..errors import InputError
from .inputs import AnalysisOptions, Checks
from .options import Group, Retain, takes

if TYPE_CHECKING:
    from ..model.report import Finding
    from ..watch.alerts import Receiver

_SECONDS_FOR_FILES, _SECONDS_FOR_STORES = 1, 10


@takes(options=Group.of(AnalysisOptions), checks=Group.of(Checks))
def watch(
    state: Annotated[
        Path, Option(metavar="FILE", help="Remembers the writes, and what has been reported.")
    ],
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="INPUT...", help="Files, folders or globs of spans to follow."),
    ] = None,
    webhook: Annotated[
        str | None,
        Option(metavar="URL", envvar="AGENTIDEM_WEBHOOK", help="POST each finding here as JSON."),
    ] = None,
    metrics: Annotated[
        str | None, Option(metavar="127.0.0.1:PORT", help="Serve Prometheus metrics here.")
    ] = None,
    otlp: Annotated[
        str | None, Option(metavar="URL", help="Send each finding here, as a span in its trace.")
    ] = None,
    grace: Annotated[
        str | None,
        Option(metavar="DURATION", help="How long a doubt may stay open; by default 5m."),
    ] = None,
    retain: Retain = None,
    interval: Annotated[
        str | None,
        Option(metavar="DURATION", help="How often to look; by default 1s, or 10s with a store."),
    ] = None,
    *,
    options: AnalysisOptions,
    checks: Checks,
    accept: Annotated[
        Path | None, Option(metavar="FILE", help="Known findings: alert only on others.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print each finding as a line of JSON.")
    ] = False,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Print INFO findings too.")] = False,
) -> None:
    """Judge spans as they come, and alert on each new finding. It runs until it is stopped."""
    with suppress(KeyboardInterrupt), ExitStack() as running:
        from ..durations import microseconds
        from ..outputs.accepted import read_accepted
        from ..readers.sources.files import is_a_pipe
        from ..watch.loop import Watch

        if pipe := next(filter(is_a_pipe, inputs or ()), None):
            raise InputError(f"{pipe}: a pipe cannot be read again after a restart; give a file")
        show = partial(_show, sys.stdout, as_json=as_json, verbose=verbose)
        running.enter_context(redirect_stdout(sys.stderr))  # an invariant may print
        analysis = options.analysis(inputs, grace, checks)
        usual = _SECONDS_FOR_FILES if analysis.inputs == inputs else _SECONDS_FOR_STORES
        seconds = microseconds(interval or usual, "interval") / 1e6
        receivers = list(_receivers(webhook, otlp))
        accepted = read_accepted(accept) if accept else {}
        opened = running.enter_context(analysis.state(state, retain, accepted))
        watching = Watch(analysis, opened, receivers=receivers, accepted=accepted, show=show)
        if metrics:
            from ..watch.metrics import serving

            running.enter_context(serving(metrics, watching.measured()))
        # Rows hold no cycles, and a search for some after every few would take much of the time.
        gc.freeze()
        gc.set_threshold(200_000, 1, 1)
        print("Watching. Ctrl-C stops it, and loses nothing.", file=sys.stderr)
        watching.run(seconds)
    _leave_senders_behind()


def _leave_senders_behind() -> None:
    """The usual exit frees native libraries under a thread that is using them, and so can crash.

    The state is closed by now, and keeps the alerts that were under way.
    """
    from ..watch.sending import is_sending

    if is_sending():
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(0)


def _receivers(webhook: str | None, otlp: str | None) -> "Iterator[Receiver]":
    if webhook:
        from ..watch.webhook import Webhook

        yield Webhook(webhook)
    if otlp:
        from ..watch.otlp import Otlp

        yield Otlp(otlp)


def _show(out: TextIO, finding: "Finding", key: str, *, as_json: bool, verbose: bool) -> None:
    from ..model.report import Retraction
    from ..outputs import json, text

    if finding.severity == "INFO" and not (verbose or isinstance(finding, Retraction)):
        return
    try:
        if as_json:
            out.buffer.write(json.line_of(finding)[:-1] + f',"alert_id":"{key}"}}\n'.encode())
        else:
            print(*map(text.visible, text.lines_of(finding)), sep="\n", file=out)
        out.flush()
    except OSError as error:
        raise InputError(f"cannot write to standard output: {error.strerror}") from None
