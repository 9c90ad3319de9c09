"""One run in this process: reset, deliver, judge."""

import inspect
from collections.abc import Awaitable

from agentidem_otel._export.journal import Journal
from agentidem_otel.faults.plan import FaultPlan
from agentidem_otel.faults.processor import processor_for
from agentidem_otel.internal.errors import describe

from ..errors import AgentidemError
from .background import context_carried
from .deadline import finishes_in_time
from .deliveries import Deliveries
from .judging import judge
from .loops import Loop
from .recorder import Recorder
from .targets import load_error
from .trial import Subject, Trial, TrialResult


def run_trial(subject: Subject, loop: Loop, trial: Trial) -> TrialResult:
    _reset(subject, loop)
    plan = FaultPlan(trial.faults, load_error(trial.error) if trial.error else subject.error)
    journals = [Journal(subject.journal, fsync=False)] if subject.journal else []
    recorder = Recorder(
        processor_for(plan), *journals, export=subject.export, labels=subject.labels
    )
    deliveries = Deliveries(subject, plan, recorder.run, loop, trial.pace)
    with context_carried(), recorder.run.active():
        hung = not finishes_in_time(deliveries.deliver_all, subject.timeout)
        if hung:
            deliveries.abandon()
    spans = list(recorder.spans)
    # Before any reset, and on the user's thread, since invariants may look at the real state.
    return loop.call(lambda: judge(subject, trial, plan, deliveries, spans, hung=hung))


def _reset(subject: Subject, loop: Loop) -> None:
    async def finish(pending: Awaitable[object]) -> None:
        await pending

    def reset() -> None:
        result = loop.call(subject.reset or (lambda: None))
        if inspect.isawaitable(result):
            loop.run(finish(result))

    try:
        finished = finishes_in_time(reset, subject.timeout)
    except AgentidemError:
        raise
    except Exception as error:
        raise AgentidemError(f"the reset of {subject.name} raised {describe(error)}") from error
    if not finished:
        raise AgentidemError(f"the reset of {subject.name} hung for {subject.timeout:g} s")
