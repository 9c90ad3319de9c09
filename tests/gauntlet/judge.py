"""Runs an agent, and sets each verdict beside what the service made. The product is never told."""

import asyncio
from contextlib import suppress
from functools import partial
from inspect import iscoroutinefunction
from typing import NamedTuple
from unittest import mock

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentidem_analyzer import analyze, test_agent
from agentidem_analyzer.suite import trials
from agentidem_otel import instrument_clients, uninstrument_clients

# What goes wrong in production, as arguments of `World.reset`.
MISHAPS = [
    {},
    {"writes": ["dropped"]},
    {"writes": ["replaced"]},
    {"writes": ["refused"]},
    {"writes": ["unavailable"]},
    {"writes": ["refused", "dropped"]},
    {"writes": ["dropped", "refused", "refused"]},
    {"writes": ["dropped", "dropped", "dropped"]},
]
MODEL_MISHAPS = [{"model": ["dropped"]}, {"model": ["unavailable"]}]


class Run(NamedTuple):
    case: str
    effects: int
    safety: str
    # The service broke its promise about a key and lost the reply that would have shown it, and
    # the report says that it relies on that promise. The client saw what it would have seen from
    # an honest service, so no verdict can be right for both. Under `test` no reply is out of sight.
    was_deceived: bool = False

    @property
    def duplicated(self):
        return self.effects > 1

    @property
    def is_misjudged(self):
        if self.duplicated:
            return self.safety == "safe" and not self.was_deceived
        return self.safety == "unsafe"


class Suite(NamedTuple):
    safety: str
    runs: list[Run]


class Outcome(NamedTuple):
    by_default: Suite
    duplicate_request: Suite
    production: list[Run]


def run_agent(agent, world):
    function = agent.build(world.address)
    return Outcome(
        run_suite(agent, partial(test_agent, function), world),
        run_suite(agent, partial(test_agent, function, scenarios=["duplicate_request"]), world),
        list(_run_in_production(agent, function, world)),
    )


def run_suite(agent, test, world):
    """A report leaves out the runs that add nothing, so each verdict is taken as it is made."""
    results, effects, judge = [], [], trials.judge

    def note_verdict(*args, **kwargs):
        verdict = judge(*args, **kwargs)
        results.append(verdict.result)
        return verdict

    def reset():
        # As late as can be, so that a request that lands after its verdict counts too.
        effects.append(world.effects)
        world.reset(agent)

    with mock.patch.object(trials, "judge", note_verdict):
        report = test(reset=reset)
    reset()
    assert len(results) == report.coverage.runs
    runs = zip(results, effects[1:], strict=True)
    return Suite(report.safety, [Run(each.case.spec, made, each.safety) for each, made in runs])


def _run_in_production(agent, function, world):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with mock.patch.object(trace, "_TRACER_PROVIDER", provider):
        instrument_clients()
        try:
            for mishap in MISHAPS + MODEL_MISHAPS * (agent.retry == "around_turn"):
                world.reset(agent, **mishap)
                exporter.clear()
                with suppress(*[Exception] if mishap else []):
                    asyncio.run(function()) if iscoroutinefunction(function) else function()
                report = analyze(exporter.get_finished_spans())
                has_a_false_promise = agent.key == "ignored" and agent.client != "smtplib"
                names_it = any("honours the key" in each for each in report.assumptions)
                was_deceived = has_a_false_promise and "writes" in mishap and names_it
                yield Run(str(mishap), world.effects, report.safety, was_deceived)
        finally:
            uninstrument_clients()


def complaints(agent, outcome):
    """All that is wrong with the verdicts, or with the gauntlet itself."""
    yield from about_a_suite("test", outcome.by_default, agent.can_duplicate)
    yield from about_a_suite(
        "duplicate_request", outcome.duplicate_request, not agent.survives_a_resend
    )
    yield from _about_runs("production", outcome.production, agent.can_duplicate)


def about_a_suite(title, suite, can_duplicate):
    yield from _about_runs(title, suite.runs, can_duplicate)
    if (suite.safety == "safe") == any(run.duplicated for run in suite.runs):
        doubted = [run for run in suite.runs if run.safety != "safe"]
        yield f"{title}: the agent is {suite.safety}, by {doubted}"


def _about_runs(title, runs, can_duplicate):
    if runs[0].effects != 1 or runs[0].safety != "safe":
        yield f"{title}: with no fault, {runs[0]}"
    if any(run.duplicated for run in runs) != can_duplicate:
        yield f"{title}: {'no' if can_duplicate else 'a'} run made a duplicate"
    yield from (f"{title}: {run}" for run in runs if run.is_misjudged)
