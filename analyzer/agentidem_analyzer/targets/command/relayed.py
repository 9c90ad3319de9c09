"""A command and its relay, which last for a whole suite."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy

from agentidem_otel.channels.guard import Stopped
from agentidem_otel.channels.stores import SERVERS

from ...relay.mcp_door import Host, door_open
from ...relay.server import Relay
from ...relay.traffic import Stalls, Traffic
from ...relay.upstreams import Variable
from ...running.programs import temporary_folder
from ...world.witness import Copy
from ..runs import Steps
from ..target import Stage, StartAgain
from .definition import Command
from .deliveries import Lessons, Run
from .diagnosis import check_baseline, why_idle

# Each can cost another baseline, and a command may use a new host in every run.
_MOST_UNOPENED = 5
_OR_UPSTREAM = " Or give the command its address with --upstream, so that its reads can pass."


@contextmanager
def relay_for(command: Command, copies: Iterable[Copy]) -> Iterator[Relay]:
    servers = (each for each in copies if each.kind in SERVERS)
    stores = (Variable.of_a_store(x.variable, x.value, x.shared_with) for x in servers)
    variables = (*command.variables, *stores)
    with (
        temporary_folder() as folder,
        closing(Relay(variables, command.hosts, folder)) as relay,
    ):
        yield relay


class Relayed:
    def __init__(self, command: Command, relay: Relay) -> None:
        self.name = command.name
        self.steps = Steps()
        self._command = command
        self._relay = relay
        self._lessons = Lessons(stalls=Stalls(command.max_stall, command.extra_stall))

    @property
    def learned(self) -> tuple[Lessons, set[str]]:
        """A copy of all that one run leaves for the next."""
        return deepcopy((self._lessons, self._relay.unopened))

    @learned.setter
    def learned(self, given: tuple[Lessons, set[str]]) -> None:
        self._lessons, self._relay.unopened = deepcopy(given)

    @contextmanager
    def deliveries(self, stage: Stage) -> Iterator[Run]:
        run = self._run(stage)
        host = Host(run.processes.client_of, run.traffic.failures)
        cached = self._lessons.bytecode.variables(
            self._relay.folder, is_baseline=not stage.plan.faults, timeout=stage.timeout
        )
        with cached as variables, door_open(host), self._relay.serving(run.traffic), closing(run):
            run.processes.variables |= variables
            yield run
        host.await_sessions()
        run.processes.seal()
        stage.discovery.note_messages(run.traffic.messages)
        if stage.guard.refusal:
            raise Stopped
        if run.traffic.waiters.closed_too_soon:
            self._lessons.tempo.bear_closing = False
            raise StartAgain
        if run.must_start_again:
            raise StartAgain
        if not stage.plan.faults:
            self._give_up_opening(run.traffic)
            self._check_baseline(run, stage.timeout)
            run.why_idle = why_idle(self._command, run, stage.discovery)

    def _run(self, stage: Stage) -> Run:
        return Run(self._command, stage, self._relay, self._lessons)

    def _check_baseline(self, run: Run, timeout: float) -> None:
        check_baseline(self._command, run, timeout)

    def _give_up_opening(self, traffic: Traffic) -> None:
        """Where the command refused the relay's certificate, or the relay the service's."""
        failed = set()
        for server in traffic.tunnelled - traffic.answering:
            if any(each.matches(server.host, server.port) for each in self._command.hosts):
                continue
            if server in traffic.refusing:
                what = "A request that the relay could not open, as its certificate was refused,"
                traffic.guard.check_connection(server.host, server.port, what, _OR_UPSTREAM)
            if traffic.guard.permits(server.host, server.port):
                failed.add(server.host)
        if failed and len(self._relay.unopened) < _MOST_UNOPENED:
            self._relay.unopened |= failed
            raise StartAgain
