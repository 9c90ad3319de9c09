import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from . import options as shared


def record(
    target: shared.Target,
    out: Annotated[Path, Option(metavar="FILE", help="Where to save the run.")],
    args: shared.Args = None,
    reset: shared.Reset = None,
    timeout: shared.Timeout = 60,
) -> None:
    """Run an agent once, with no fault, and save its spans. This performs its writes."""
    from ..checks.findings import plural
    from ..errors import AgentidemError
    from ..files import check_writable, replacing
    from ..outputs.text import visible
    from ..suite.isolation import NamedSubject, run_isolated
    from ..suite.recording import labels_of
    from ..suite.trial import Trial

    check_writable([out])
    subject = NamedSubject(target=target, args=args, reset=reset, timeout=timeout)
    run = run_isolated(replace(subject, labels=labels_of(subject)), Trial())
    if run.spans:
        with replacing(out) as file:
            file.write(run.spans)
    saved = f"{plural(len(run.result.operations), 'operation')} saved to {out}"
    if run.result.execution == "failed":
        reason = run.result.error or f"it did not finish within {timeout:g} s"
        raise AgentidemError(f"{target} failed: {reason}; {saved if run.spans else 'no spans'}")
    print(visible(f"{saved}."))


def replay(
    file: Annotated[str, Argument(metavar="FILE", help="A run saved by `record`.")],
    args: shared.Args = None,
    reset: shared.Reset = None,
    timeout: shared.Timeout = 60,
) -> None:
    """Run a recorded agent again, and show how its operations differ: 0 same, 1 different.

    WARNING: this runs the code that the file names, and performs its writes again.
    """
    from agentidem_otel.attributes import MASKED

    from ..errors import InputError
    from ..outputs.text import visible
    from ..readers.sources.files import opened
    from ..suite.isolation import run_isolated
    from ..suite.recording import differences, read_recording
    from ..suite.trial import Trial

    with opened([file]) as sources:
        recording = read_recording(sources)
    subject = replace(
        recording.subject,
        reset=reset or recording.subject.reset,
        args=args or recording.subject.args,
        timeout=timeout,
    )
    if MASKED in (subject.args or ""):
        raise InputError(
            f"{file}: a secret among its arguments was not saved; give them with --args"
        )
    warning = f"Running {subject.target} again. This really performs its writes again."
    print(visible(warning), file=sys.stderr, flush=True)
    result = run_isolated(subject, Trial()).result
    lines = differences(recording, result.operations, result.execution)
    same = all(line.startswith(" ") for line in lines)
    for line in lines:
        print(visible(line))
    print("The same." if same else "Different: - is the recording, + is the replay.")
    raise Exit(0 if same else 1)
