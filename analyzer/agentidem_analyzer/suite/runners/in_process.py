"""One run in this process: reset, deliver, and check the invariants."""

from dataclasses import replace

from agentidem_otel.internal.harness import FaultPlan, Injector, Journal, imported_client_timeouts

from ...engine.in_memory import analyze_spans
from ...model import Span
from ...readers.sources.sdk import from_sdk
from ..runs import InvariantOutcome, RunPlan, RunRecord
from ..targets import load_error
from . import sandbox
from .agent import Agent
from .background import context_carried
from .deadline import finishes_in_time
from .deliveries import Deliveries, WriteWatch
from .loops import Loop
from .span_capture import SpanCapture, as_json_lines


def run_in_process(agent: Agent, loop: Loop, plan: RunPlan) -> RunRecord:
    sandbox.reset(agent, loop)
    held_before = sandbox.effects_before(agent, loop)
    faults, injector = FaultPlan(plan.faults), Injector()
    journals = [Journal(agent.journal, fsync=False)] if agent.journal else []
    writes = WriteWatch()
    capture = SpanCapture(injector, writes, *journals, export=agent.export, labels=agent.labels)
    deliveries = Deliveries(agent, plan, capture.run, loop)
    writes.on_write = deliveries.note_write
    error = load_error(plan.error) if plan.error else agent.error
    injector.follow(faults, error=error, start_race=deliveries.start_race)
    with context_carried(), capture.run.active():
        finished = finishes_in_time(lambda: deliveries.deliver_all(faults), deliveries.time_allowed)
        if not finished:
            deliveries.abandon()
    sdk_spans = list(capture.spans)
    record = RunRecord(
        spans=[from_sdk(span) for span in sdk_spans],
        otlp_lines=as_json_lines(sdk_spans),
        faults=faults.outcomes(),
        deliveries=deliveries.outcomes(),
        races=deliveries.race_outcomes(),
        suite_errors=deliveries.suite_errors(),
        seconds_waited_for_jobs=deliveries.seconds_waited_for_jobs(),
        client_timeouts=imported_client_timeouts(),
        timed_out_after=None if finished else agent.timeout,
    )
    # Before any reset, and on the user's thread, since invariants may look at the real state.
    invariants = loop.call(lambda: check_invariants(agent, record.spans, cut_short=not finished))
    # A hung run may still hold a lock that the effects function needs.
    made = sandbox.effects_since(held_before, agent, loop) if finished else None
    return replace(record, invariants=invariants, sandbox=made)


def check_invariants(agent: Agent, spans: list[Span], *, cut_short: bool) -> list[InvariantOutcome]:
    if not agent.invariants:
        return []
    invariants = agent.invariants
    if cut_short:
        # The verdict will use only the monotonic ones. The others are not called, since the hung
        # run may still hold a lock that they need.
        invariants = tuple(
            each if each.monotonic else replace(each, check=lambda _history: None)
            for each in invariants
        )
    results = analyze_spans(spans, agent.settings, invariants).invariants
    return [
        InvariantOutcome(result=result, monotonic=invariant.monotonic)
        for invariant, result in zip(invariants, results, strict=True)
    ]
