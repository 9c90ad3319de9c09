"""The promises to users. surface.txt only gains lines, and what is stored here never changes."""

import gzip
import json
from pathlib import Path

import pytest

from agentidem_analyzer import Report, SuiteReport, analyze
from contract.surface import surface
from integration.servers import wait_until
from support import batch, codes, command, lines, op
from watching import alerted, watching

HERE = Path(__file__).parent
V1 = HERE / "v1"
STATE_V1 = HERE / "state-v1.db.gz"


def test_names_flags_and_keys_are_pinned():
    pinned, present = set((HERE / "surface.txt").read_text().splitlines()), set(surface())
    assert pinned - present == set(), "users depend on these"
    assert present - pinned == set(), "add these to surface.txt, if they are meant to be public"


@pytest.mark.parametrize(
    ("spans", "words", "code"),
    [
        ([op()], [], 0),
        ([op(), op()], [], 1),
        ([op(), op()], ["--fail-on", "unsafe"], 1),
        ([op()], ["--no-such-flag"], 2),
        ([op("UNKNOWN")], [], 3),
        ([op("UNKNOWN")], ["--fail-on", "unsafe"], 0),
    ],
)
def test_exit_codes(spans, words, code):
    assert command("analyze", "-", *words, input=lines(batch(spans))).returncode == code


def holds(present, stored):
    """All that was stored is still there; keys may have been added."""
    if isinstance(stored, dict):
        return all(key in present and holds(present[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(present) == len(stored) and all(map(holds, present, stored))
    return present == stored


@pytest.mark.parametrize(
    ("model", "name"), [(SuiteReport, "suite.json"), (Report, "bundle/report.json")]
)
def test_a_stored_report_opens_whole(model, name):
    text = (V1 / name).read_text()
    assert holds(model.model_validate_json(text).model_dump(mode="json"), json.loads(text))


@pytest.mark.parametrize("name", ["suite.json", "bundle/report.json"])
def test_a_stored_report_is_drawn(name, tmp_path):
    page, summary = tmp_path / "r.html", tmp_path / "r.md"
    shown = command("report", V1 / name, "--html", page, "--markdown", summary, "--verbose")
    assert (shown.returncode, shown.stderr) == (1, "")
    for text in (shown.stdout, page.read_text(), summary.read_text()):
        assert "took effect more than once" in text


def test_a_stored_bundle_verifies_and_its_accepted_findings_still_match():
    shown = command("report", V1 / "bundle", "--json")
    assert shown.returncode == 1
    assert holds(json.loads(shown.stdout), json.loads((V1 / "bundle/report.json").read_text()))
    assert codes(analyze(V1 / "bundle/spans.jsonl")) == ["duplicate_write"] * 2
    assert (
        command("analyze", "bundle/spans.jsonl", "--accept", "accepted.json", cwd=V1).returncode
        == 0
    )


def test_a_stored_state_goes_on_where_it_was(tmp_path, service):
    """It has p1 refunded once, p2 twice with its alert not sent, and an invocation with no seal."""
    (state := tmp_path / "state.db").write_bytes(gzip.decompress(STATE_V1.read_bytes()))
    (spans := tmp_path / "spans").write_bytes(lines(batch([op(at=100, trace=9)])))
    with watching(tmp_path, spans, "--webhook", service.url):
        wait_until(lambda: len(service.effects) == 3, "the stored alert, and two new ones")
    assert set(alerted(service)) == {"p1", "p2", None}
    report = json.loads(command("report", state, "--json").stdout)
    assert (len(report["findings"]), report["counts"]["writes"]) == (3, 5)


def test_a_stored_recording_replays():
    report = analyze(V1 / "recording.jsonl")
    assert (report.safety, report.evidence, report.counts.operations) == ("safe", "complete", 2)
    assert command("replay", "recording.jsonl", cwd=V1).returncode == 0
