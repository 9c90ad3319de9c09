"""Real exports of a refund agent on each framework."""

import json
from pathlib import Path

import pytest

from agentidem_analyzer import analyze
from support import SHARED, assert_refused, codes, command

EXPORTS = Path(__file__).parent / "exports"
DUPLICATE = EXPORTS / "langgraph-otel-genai-content.duplicate.jsonl"


@pytest.mark.parametrize(
    ("name", "attempts", "expected"),
    [
        ("langgraph-otel-genai-content.duplicate", 2, ["duplicate_write"]),
        ("langgraph-traceloop.duplicate", 2, ["duplicate_write"]),
        ("langgraph-otel-genai.duplicate", 2, ["identity_missing"]),
        ("mcp.client_timeout_retry", 2, ["identity_missing"]),
        ("openai-agents-openinference.via_mcp_clean", 1, []),
        ("openai-agents-otel-genai-content.via_mcp_timeout_retry", 2, ["possible_duplicate_write"]),
        ("openai-agents-otel-genai-content.approval_resume", 2, ["possible_duplicate_write"]),
        ("strands.interrupt_resume", 2, ["possible_duplicate_write"]),
    ],
)
@pytest.mark.parametrize("rule", ["refund:payment_id", "refund"])
def test_exports(name, attempts, expected, rule):
    report = analyze(EXPORTS / f"{name}.jsonl", write=[rule])
    assert (report.counts.writes, codes(report)) == (attempts, expected)


@pytest.mark.skipif(not SHARED.is_dir(), reason="the full set of exports is not in this repository")
def test_the_full_set(tmp_path):
    folder, config = SHARED / "traces/frameworks", tmp_path / "rules.toml"
    config.write_text('[tools.refund]\nidentity = ["payment_id"]\neffect_id = "refund_id"')
    for sample in json.loads((folder / "manifest.json").read_text()):
        for rules in ({"write": ["refund:payment_id"]}, {"config": config}):
            assert analyze(folder / sample["file"], **rules).safety in sample["safety"], sample


def test_a_client_error_over_a_server_success_is_a_lost_acknowledgement():
    [finding] = analyze(EXPORTS / "mcp.client_timeout_retry.jsonl", write=["refund"]).findings
    assert (finding.operations[0].status, finding.operations[0].observation) == ("SUCCESS", "LOST")


def test_missing_arguments_come_with_the_setting():
    [finding] = analyze(EXPORTS / "langgraph-otel-genai.duplicate.jsonl", write=["refund"]).findings
    assert "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY" in finding.fix


@pytest.mark.parametrize(
    ("rule", "near"),
    [
        ("refnd:payment_id", "refund"),
        ("refund:payment", "payment_id"),
    ],
)
def test_a_name_that_matches_nothing_is_reported(rule, near):
    report = analyze(DUPLICATE, write=[rule])
    assert report.safety == "inconclusive"
    assert f"the nearest are: {near}" in report.findings[-1].message


def test_from_no_config_to_a_finding(tmp_path):
    assert "agentidem-otel init" in command("analyze", DUPLICATE, cwd=tmp_path).stdout
    listed = command("init", DUPLICATE, cwd=tmp_path).stdout
    assert "get_payment" in listed
    assert 'identity = ["payment_id"]' in (tmp_path / "agentidem.toml").read_text()
    assert command("analyze", DUPLICATE, "--bundle", "b", cwd=tmp_path).returncode == 1
    assert command("analyze", "b/spans.jsonl", cwd=tmp_path).returncode == 1
    assert_refused(command("init", DUPLICATE, cwd=tmp_path), "exists already")


def test_rules_in_pyproject(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.agentidem.tools.refund]\nkind = "write"')
    assert command("analyze", DUPLICATE, cwd=tmp_path).returncode == 1
