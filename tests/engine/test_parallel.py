import errno
import gzip
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

from agentidem_analyzer import AgentidemError, analyze, at_most_once, invariant
from agentidem_analyzer.engine import compiled, dispatch
from agentidem_analyzer.engine.executors import local, pool
from agentidem_analyzer.outputs.json import line_of
from readers.conftest import exports, run  # noqa: F401
from support import ROOT, batch, judge, lines, op, python, seal, span

RULES = [
    at_most_once("refund"),
    invariant(per="invocation", name="short")(lambda history: len(history) < 30),
]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Planted duplicates, and some of everything else that can be found."""
    path = tmp_path_factory.mktemp("export") / "spans.jsonl"
    python("-m", "benchmarks.generate", "--spans", 4000, "--out", path)
    generated = path.read_bytes().splitlines(keepends=True)
    odd = [op(identity=None, name="x"), op(name="x"), op("UNKNOWN"), seal("gone", 3)]
    odd += [op(identity=identity, idempotency_key="k") for identity in "ab"]
    generated[3] = generated[3][:5000] + b"\n" + lines(*(batch([each]) for each in odd))
    path.write_bytes(b"".join(generated))
    return path


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder that spill files go to."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


@pytest.mark.parametrize("rules", [[], RULES])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_one_process_and_many_give_identical_reports(
    export, tmp_path, scratch, request, rules, pack
):
    (path := tmp_path / "spans").write_bytes(pack(export.read_bytes()))
    expected = analyze(path, invariants=rules)
    assert len({finding.code for finding in expected.findings}) == 6
    request.getfixturevalue("small_splits")
    for jobs in (1, 3):
        assert analyze(path, invariants=rules, jobs=jobs) == expected
    assert list(scratch.iterdir()) == []


def test_a_finding_is_the_same_after_its_journey_and_as_a_line_of_json(export):
    captured = {"arguments": '{"é":[1.5,null,12345678901234567890123]}', "result": "no JSON"}
    findings = analyze(export).findings + judge(op(**captured), op(**captured)).findings
    for finding, copy in zip(findings, pickle.loads(pickle.dumps(findings)), strict=True):
        assert copy == finding
        assert line_of(copy).decode() == copy.model_dump_json() == finding.model_dump_json()
    assert findings[-1].operations[0].result == "no JSON"


def test_workers_that_are_spawned_get_the_invariants_too(export, small_splits, monkeypatch):
    rules = [
        at_most_once("refund"),
        eval("lambda history: len(history) < 30", {"__name__": "__main__"}),
    ]
    expected = analyze(export, invariants=rules, jobs=1)
    for module in (pool, local):
        monkeypatch.setattr(module, "FORKS", False)
    assert analyze(export, invariants=rules, jobs=2) == expected


def test_every_format_can_be_split(exports, tmp_path, request):  # noqa: F811
    for name, data in exports.items():
        (tmp_path / name).write_bytes(data)
    expected = analyze(tmp_path)
    request.getfixturevalue("small_splits")
    assert analyze(tmp_path, jobs=2) == expected


def test_tool_spans_are_folded_across_splits(request):
    path = (
        ROOT / "tests/dialects/exports/openai-agents-otel-genai-content.via_mcp_timeout_retry.jsonl"
    )
    expected = analyze(path, write=["refund:payment_id"])
    request.getfixturevalue("small_splits")
    assert analyze(path, write=["refund:payment_id"], jobs=2) == expected


def test_a_dead_worker_is_an_error(export, small_splits, scratch):
    with pytest.raises(AgentidemError, match="worker process died"):
        analyze(export, jobs=2, invariants=[lambda history: os.kill(os.getpid(), signal.SIGKILL)])
    assert list(scratch.iterdir()) == []


def test_a_full_disk_is_an_error(export, small_splits, scratch, monkeypatch):
    real = Path.open

    def full(path, mode="r", *args, **kwargs):
        if mode == "ab":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", full)
    with pytest.raises(AgentidemError, match="No space left"):
        analyze(export, jobs=2)
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_it_stops_cleanly(export, tmp_path, scratch, stop):
    (tmp_path / "big").write_bytes(
        export.read_bytes() * (dispatch.INLINE_BYTES // export.stat().st_size + 1)
    )
    (tmp_path / "slow.py").write_text(
        "import os, pathlib, time\nfrom agentidem_analyzer import invariant\n"
        "parent, end = os.getpid(), time.time() + 60\n"
        "@invariant\ndef slow(history):\n    pathlib.Path('reached').touch()\n"
        "    while os.getppid() == parent and time.time() < end: time.sleep(0.01)"
    )
    words = [
        sys.executable,
        "-m",
        "agentidem_analyzer",
        "analyze",
        "big",
        "--invariants",
        "slow",
        "--jobs",
        "2",
    ]
    environment = {**os.environ, "TMPDIR": str(scratch)}
    if not compiled.is_available():
        environment[compiled.SWITCH_OFF] = "1"  # or an input this large gets the hint to build it
    # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
    hears = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        words,
        preexec_fn=hears,
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        while not (tmp_path / "reached").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(stop)
        said = process.communicate()[0]  # ends only when the workers have let go of the pipe
    assert (process.returncode, said.strip()) == (-stop if stop == signal.SIGKILL else 130, b"")
    assert list(scratch.iterdir()) == []


def test_a_hot_identity_is_counted_exactly_and_listed_briefly():
    [finding] = judge(*(op() for _ in range(5000))).findings
    assert (finding.effects.least, finding.attempts, len(finding.operations)) == (5000, 5000, 20)


def test_a_deep_trace_is_no_trouble():
    spans = [span({})]
    for _ in range(5000):
        spans.append(span({"gen_ai.tool.name": f"t{len(spans)}"}, parent=spans[-1]))
    assert judge(*spans, op(parent=spans[-1]), write=["t7"]).counts.writes == 1
