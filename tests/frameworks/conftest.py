"""What the frameworks' tests share. What each sends out by default is off before it is imported."""

import os

import pytest

os.environ.update(
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LANGCHAIN_TRACING_V2="false",
    LANGSMITH_OTEL_ENABLED="false",
    OPENAI_AGENTS_DISABLE_TRACING="true",
    AWS_EC2_METADATA_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
)
os.environ.pop("LANGCHAIN_TRACING", None)


@pytest.fixture
def refund_rules(tmp_path):
    """A config file for `refund(payment_id, key)`."""
    path = tmp_path / "agentidem.toml"
    path.write_text(
        '[tools.refund]\nkind = "write"\nidentity = ["payment_id"]\n'
        'idempotency_key = "key"\neffect_id = "id"\n'
    )
    return path


@pytest.fixture
def world(world, only_at_once):
    """These tests pair each case with one of its runs."""
    return world


@pytest.fixture
def duplicating_scenarios(world):
    """Runs every scenario, holds each verdict to the world's record, and names the unsafe."""
    from agentidem_analyzer import test_agent
    from support import in_run_order

    def run(agent):
        report = test_agent(agent, reset=world.reset)
        assert len({result.case.scenario for result in report.results if result.fired}) == 7
        for result, effects in zip(in_run_order(report), world.runs, strict=True):
            assert effects, result
            assert result.safety == ("unsafe" if len(effects) > 1 else "safe"), result
        return {result.case.scenario for result in report.results if not result.safe}

    return run


@pytest.fixture
def with_no_edit(spans, refund_rules, monkeypatch):
    """Switches on what `opentelemetry-instrument` would. It gives a check of two refunds."""
    from agentidem_analyzer import analyze
    from agentidem_otel.auto.instrumentor import AgentidemInstrumentor

    def assert_both_are_seen(world):
        report = analyze(spans())
        [found] = report.findings
        assert (found.code, found.identity) == ("duplicate_write", "pay_1")
        assert report.counts.writes == found.effects.least == len(world.effects) == 2

    monkeypatch.chdir(refund_rules.parent)
    AgentidemInstrumentor().instrument()
    yield assert_both_are_seen
    AgentidemInstrumentor().uninstrument()
