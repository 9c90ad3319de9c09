"""Why a command's baseline is of no use, with the likely cause and the end of its own output."""

from ...errors import CommandBaselineError
from ...relay.traffic import Traffic
from ...running.programs import name_of
from ...world.discovery import Discovery
from .definition import Command
from .deliveries import Run


def check_baseline(command: Command, run: Run, timeout: float) -> None:
    traffic, name, finished, causes = run.traffic, command.name, run.has_finished, troubles(run)
    culprit = run.processes.started[-1]
    if run.processes.replaced:
        culprit = run.processes.replaced[0]
        what = f"the worker {name_of(culprit.program)} {culprit.ending} with no fault injected."
    elif not finished and culprit.was_cut_short:
        what = f"{name} hung with no fault injected, and was ended after {timeout:g} s."
        causes.append("Raise --timeout. If it is a server that never exits, give it as --serve.")
    elif not finished:
        what = f"{name} had exited, but requests were still being sent after {timeout:g} s."
        causes.append("If a worker polls with a POST, name that request with --read.")
    elif culprit.exit_code:
        what = f"{name} failed with no fault injected: it {culprit.ending}."
        causes = causes or ["It must exit with 0 when nothing goes wrong."]
    elif traffic.failures:
        what = f"{name} could not be tested."
    else:
        return
    raise CommandBaselineError(explained(what, causes, traffic) + culprit.tail())


def why_idle(command: Command, run: Run, discovery: Discovery) -> str | None:
    if _has_sent_any(run.traffic):
        return None
    what = f"{command.name} sent no request that the relay could judge, and changed no store."
    causes = troubles(run) or _why_nothing_came(command, run.traffic)
    causes += (f"It {each.what}, unseen." for each in discovery.unseen)
    causes += discovery.blind_spots
    return explained(what, causes, run.traffic) + run.processes.started[0].tail()


def _has_sent_any(traffic: Traffic) -> bool:
    return traffic.requests > traffic.local_writes


def troubles(run: Run) -> list[str]:
    return [*(f"{x[0].upper()}{x[1:]}." for x in run.traffic.failures), *run.traffic.troubles]


def explained(what: str, causes: list[str], traffic: Traffic) -> str:
    unseen = [] if _has_sent_any(traffic) else sorted(traffic.unjudged)
    return "\n".join([what, *causes, *(f"{each} passed through unseen." for each in unseen)])


def _why_nothing_came(command: Command, traffic: Traffic) -> list[str]:
    causes = []
    if names := [each.name for each in command.variables if each.name not in traffic.used]:
        causes.append(
            f"Check that it takes its service's address from {' or '.join(names)}, and that no "
            ".env file overrides that. A $VARIABLE on the command line is filled in too early: "
            "put it inside sh -c '...'."
        )
    if command.hosts and not traffic.unjudged:
        causes.append(
            "Its client may ignore HTTPS_PROXY, as aiohttp does without trust_env=True. "
            "Give it the address with --upstream instead."
        )
    if not command.variables and not command.hosts:
        causes.append(
            "Name its service on this machine with --upstream or --proxy, or its database or "
            "folder with --store."
        )
    if command.workers or not command.argv:
        causes.append("If it is slow to begin the work, raise --settle.")
    causes.append("If it took the work for done already, clear that with --reset-command.")
    return causes
