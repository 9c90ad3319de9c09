from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Annotated

from typer import Option

from . import options as shared


def test(
    target: shared.Target,
    args: shared.Args = None,
    reset: shared.Reset = None,
    effects: Annotated[
        str | None,
        Option(metavar="MODULE:FUNCTION", help="Lists the effects that the sandbox really holds."),
    ] = None,
    exactly_once: Annotated[
        bool, Option("--exactly-once", help="A write that a fault causes to be lost is an error.")
    ] = False,
    hold: Annotated[
        str | None,
        Option(metavar="DURATION", help="Delay a concurrent delivery, so that a lease runs out."),
    ] = None,
    scenario: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Run only this scenario, or 'core'. Repeatable."),
    ] = None,
    depth: Annotated[int, Option(min=1, metavar="N", help="How many faults one run may have.")] = 1,
    max_runs: Annotated[
        int, Option(min=1, metavar="N", help="Cases with several faults stop at this many runs.")
    ] = 1000,
    case: Annotated[
        list[str] | None,
        Option(metavar="SPEC", help="Run only this case, as a result prints it. Repeatable."),
    ] = None,
    error: Annotated[
        str | None, Option(metavar="MODULE:CLASS", help="The exception to inject at an operation.")
    ] = None,
    write: shared.Write = None,
    read: shared.Read = None,
    config: shared.Config = None,
    no_clients: shared.NoClients = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Run only the baseline, and list the cases.")
    ] = False,
    replay_model: Annotated[
        bool, Option("--replay-model", help="Answer a repeated model request as it first was.")
    ] = False,
    timeout: shared.Timeout = 60,
    spans_out: Annotated[
        Path | None, Option(metavar="FILE", help="Write the runs' spans as OTLP JSON lines.")
    ] = None,
    export: Annotated[
        bool, Option("--export", help="Also send the runs' spans to the app's own back end.")
    ] = False,
    key_lifetime: shared.KeyLifetime = "24h",
    invariants: shared.Invariants = None,
    as_json: shared.Json = False,
    out: shared.Out = None,
    html: shared.Html = None,
    junit: shared.Junit = None,
    sarif: shared.Sarif = None,
    bundle: shared.Bundle = None,
    accept: shared.Accept = None,
    update_accepted: shared.UpdateAccepted = False,
    fail_on: shared.FailOn = shared.Threshold.INCONCLUSIVE,
) -> None:
    """Run an agent under injected faults, and judge each run.

    WARNING: this really performs the agent's writes, many times. Point the agent at a sandbox,
    never at production.
    """
    from ..durations import microseconds
    from ..files import replacing
    from ..model import Settings
    from ..readers.framing.text import spans_in
    from ..suite.runners.agent import NamedAgent, hold_in_seconds, request_rules
    from ..suite.runners.fresh_process import run_in_fresh_process
    from ..suite.search import Search
    from .outputs import Outputs
    from .progress import progress_bar

    outputs = Outputs(
        as_json=as_json,
        out=out,
        html=html,
        junit=junit,
        sarif=sarif,
        fail_on=fail_on,
        bundle=bundle,
        accept=accept,
        update_accepted=update_accepted,
    )
    outputs.prepare(spans_out)
    agent = NamedAgent(
        target=target,
        args=args,
        reset=reset,
        effects=effects,
        hold=hold_in_seconds(hold, "--hold"),
        invariants=invariants or [],
        error=error,
        timeout=timeout,
        export=export,
        request_rules=request_rules(
            clients=not no_clients,
            write=write or (),
            read=read or (),
            config=config,
            replay_model=replay_model,
        ),
        settings=Settings(
            key_lifetime=microseconds(key_lifetime, "--key-lifetime"), exactly_once=exactly_once
        ),
    )
    spans = BytesIO()
    with progress_bar() as progress:
        report = Search(
            partial(run_in_fresh_process, agent),
            agent.settings,
            scenarios=scenario,
            cases=case,
            depth=depth,
            max_runs=max_runs,
            spans_out=spans,
            progress=progress,
            rules=agent.request_rules,
            replay_model=replay_model,
        ).run(target, dry=dry_run)
    if spans_out:
        with replacing(spans_out) as file:
            file.write(spans.getvalue())
    if dry_run:
        outputs.finish_dry_run(report)
    outputs.finish(report, spans_in(spans.getvalue()))
