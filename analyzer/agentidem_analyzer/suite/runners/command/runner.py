"""One run of a command: reset, deliver through the relay, and check the invariants."""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Self

from agentidem_otel.faults.failures import FAILURES
from agentidem_otel.internal.harness import FaultPlan, Injector
from agentidem_otel.network.model_replay import ModelReplay
from agentidem_otel.network.rules import RequestRules
from agentidem_otel.network.watch import Clients

from ....errors import InputError
from ....readers.sources.sdk import from_sdk
from ....relay.server import Relay
from ....relay.traffic import Stalls
from ...cases import errors_of
from ...runs import RelayOutcome, RunPlan, RunRecord
from .. import sandbox
from ..in_process import check_invariants
from ..loops import OwnLoop
from ..programs import temporary_folder
from ..span_capture import SpanCapture, as_json_lines
from .definition import Command
from .deliveries import Deliveries
from .diagnosis import check_baseline


class CommandRunner:
    """A `Runner`, for as long as it is open."""

    def __init__(self, command: Command) -> None:
        self._command = command
        self._stalls = Stalls(command.max_stall)
        self._loop = OwnLoop()

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(temporary_folder())
            self._relay = Relay(self._command.variables, self._command.hosts, folder)
            cleanup.callback(self._relay.close)
            cleanup.callback(self._loop.abandon)
            self._environment = self._relay.environment()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def __call__(self, plan: RunPlan) -> RunRecord:
        command, loop = self._command, self._loop
        if unknown := set(errors_of(plan)) - {None, *FAILURES}:
            known = ", ".join(FAILURES)
            raise InputError(f"a request fails with one of {known}, not with {unknown.pop()}")
        sandbox.reset(command, loop)
        held_before = sandbox.effects_before(command, loop)
        record = self._deliver(plan)
        return replace(
            record,
            invariants=check_invariants(command, record.spans, cut_short=record.cut_short),
            sandbox=None if record.cut_short else sandbox.effects_since(held_before, command, loop),
        )

    def _deliver(self, plan: RunPlan) -> RunRecord:
        command, faults, injector = self._command, FaultPlan(plan.faults), Injector()
        replay = None if plan.model_replies is None else ModelReplay(plan.model_replies)
        clients = Clients(
            rules=command.request_rules or RequestRules(),
            model_replay=replay,
            requests_are_its_writes=plan.requests_are_writes,
        )
        capture = SpanCapture(injector, clients=clients)
        deliveries = Deliveries(command, plan, faults, capture.run, self._environment, self._stalls)
        injector.follow(faults, failures=errors_of(plan), start_race=deliveries.start_race)
        traffic = deliveries.traffic
        with closing(injector), self._relay.serving(traffic), closing(deliveries):
            finished = deliveries.deliver_all()
        deliveries.seal()
        if not plan.faults:
            check_baseline(command, deliveries, finished=finished)
        spans = list(capture.spans)
        return RunRecord(
            spans=[from_sdk(span) for span in spans],
            otlp_lines=as_json_lines(spans),
            faults=faults.outcomes(),
            deliveries=[delivery.outcome() for delivery in deliveries.made],
            races=[race.outcome() for race in deliveries.races],
            suite_errors=sorted(traffic.failures),
            seconds_waited_for_jobs=deliveries.seconds_waited,
            model_replies=dict(replay.learned) if replay else {},
            relay=RelayOutcome(
                unjudged=sorted(traffic.unjudged),
                unused=[name for name in self._relay.ways_in if name not in traffic.used],
                sat_out=dict(self._stalls.sat_out),
                workers=deliveries.workers_outcome(),
            ),
            timed_out_after=None if finished else command.timeout,
        )
