"""The compiled module changes how long an analysis takes, and nothing else."""

import os
import weakref
from contextlib import contextmanager
from random import Random
from unittest.mock import patch

import pytest

from agentidem_analyzer import AgentidemError, InputError, analyze, at_most_once
from agentidem_analyzer.dialects import contract
from agentidem_analyzer.engine import compiled, decoding, dispatch, mapping, reducing, traces
from agentidem_analyzer.engine.job import Job
from agentidem_analyzer.engine.rows import Stage, TraceRows
from agentidem_analyzer.outputs import json
from benchmarks import recorded
from benchmarks.formats import WRITERS
from benchmarks.shapes import generator_for
from engine import layered, traffic
from readers.conftest import exports, run  # noqa: F401
from support import ROOT, batch, command, lines, op, python

pytestmark = pytest.mark.filterwarnings("ignore:Bool value:FutureWarning")
needs_module = pytest.mark.skipif(not compiled.is_available(), reason="it is not built")


@contextmanager
def pure_python():
    with patch.dict(os.environ, {compiled.SWITCH_OFF: "1"}):
        yield


def outcome(path, **options):
    try:
        report = analyze(path, **options)
    except InputError as error:
        return [str(error)]
    return [*json.pieces(report), report.about.model_dump_json()]


def assert_same(path, **options):
    with pure_python():
        expected = outcome(path, **options)
    found = outcome(path, **options)
    # One line at a time, or pytest would take minutes to compare two large reports.
    for ours, theirs in zip(found, expected, strict=False):
        assert ours == theirs
    assert len(found) == len(expected)


def check_traffic(seed, path, **more):
    random = Random(seed)
    path.write_bytes(traffic.Traffic(random).export())
    assert_same(path, **traffic.options(random), **more)


def check_layers(seed, folder, **more):
    random = Random(seed)
    (folder / "spans").write_bytes(layered.Layered(random).export())
    assert_same(folder / "spans", **layered.options(random, folder), **more)


def test_ci_has_built_it():
    if os.environ.get("CI") and not compiled.is_switched_off():
        assert compiled.is_available()
    else:
        pytest.skip("only CI is sure to have Rust")


@needs_module
@pytest.mark.parametrize("first", range(0, 600, 100))
def test_reordered_escaped_damaged_and_duplicated_input(tmp_path, first):
    for seed in range(first, first + 100):
        print("seed", seed)
        check_traffic(seed, tmp_path / "spans")


@needs_module
@pytest.mark.parametrize("first", range(0, 200, 50))
def test_calls_that_are_folded_by_an_example(tmp_path, first):
    for seed in range(first, first + 50):
        print("seed", seed)
        check_layers(seed, tmp_path)


@needs_module
def test_such_calls_in_splits_and_partitions(tmp_path, small_splits):
    for seed in range(1000, 1020):
        print("seed", seed)
        check_layers(seed, tmp_path, jobs=1 + (seed % 10 == 0))


@needs_module
@pytest.mark.parametrize("set_up", recorded.SET_UPS)
def test_python_folds_few_of_a_real_apps_calls(tmp_path, set_up):
    generator, path = generator_for(set_up), tmp_path / "spans"
    WRITERS["jsonl"](generator.spans(10_000), path)
    options = {} if set_up == "hooks" else {"write": ["refund:charge"]}
    with patch.object(traces, "fold", wraps=traces.fold) as fold:
        report = analyze(path, **options)
    assert [x.code for x in report.findings] == ["duplicate_write"] * generator.truth.duplicates
    assert 0 < fold.call_count < generator.truth.traces / 8
    assert_same(path, **options)


@needs_module
def test_the_same_in_splits_and_partitions(tmp_path, small_splits):
    for seed in range(1000, 1080):
        print("seed", seed)
        check_traffic(seed, tmp_path / "spans", jobs=1 + (seed % 10 == 0))


@needs_module
def test_every_way_of_writing_an_export(exports, tmp_path):  # noqa: F811
    for name, data in exports.items():
        (tmp_path / name).write_bytes(data)
        assert_same(tmp_path / name)
    assert_same(tmp_path)


@needs_module
def test_the_frameworks_exports():
    paths = [path for path in (ROOT / "tests/dialects").glob("*/**/*") if "json" in path.name]
    assert len(paths) > 10
    for path in paths:
        assert_same(path, write=["refund:payment_id"])


@needs_module
@pytest.mark.parametrize("suffix", ["jsonl", "binpb", "journal"])
@pytest.mark.parametrize("options", [{}, {"grace": "1s", "invariants": [at_most_once("refund")]}])
def test_python_sees_few_of_a_usual_agents_spans(tmp_path, suffix, options):
    generator, path = generator_for("dense"), tmp_path / "spans"
    WRITERS[suffix](generator.spans(3000), path)
    with (
        patch.object(contract, "parse", wraps=contract.parse) as parse,
        patch.object(reducing, "check_invocation", wraps=reducing.check_invocation) as invocation,
        patch.object(reducing, "check_writes", wraps=reducing.check_writes) as writes,
    ):
        analyze(path, **options)
    assert (parse.call_count, invocation.call_count) == (0, 0)
    assert 0 < len(writes.call_args.kwargs["by_identity"]) < generator.truth.writes / 8
    assert_same(path, **options)


@needs_module
def test_a_task_frees_its_decoder(tmp_path):
    made, make = [], decoding.decoder_for

    def remembered(*given):
        made.append(weakref.ref(decoder := make(*given)))
        return decoder

    WRITERS["jsonl"](generator_for("everything").spans(50), tmp_path / "spans")
    with patch.object(decoding, "decoder_for", remembered):
        analyze(tmp_path / "spans", write=["refund:charge"])
    assert [each() for each in made] == [None]


@needs_module
def test_damaged_rows_raise_an_error_and_never_panic():
    from agentidem_analyzer import _compiled

    decoder = decoding.decoder_for(Job(), None, None)
    decoder.read_json(lines(batch([op(), op(idempotency_key="k")])))
    [whole] = decoder.finish()["traces"]["records"]
    refused = 0
    for at in range(len(whole)):
        try:
            rows = [whole[:at] + b"\xff" + whole[at + 1 :]]
            _compiled.sift_traces(wanted=set(), partitions=0, records=rows)
        except ValueError:
            refused += 1
    assert refused > 20


def test_a_worker_without_it_never_passes_over_packed_rows():
    job, rows = Job(compiled=True), [TraceRows(packed={"records": b"any"})]
    with pure_python(), pytest.raises(AgentidemError, match="lacks the compiled module"):
        mapping.map_splits(job, [])
    with pure_python(), pytest.raises(AgentidemError, match="lacks the compiled module"):
        reducing.reduce(job, Stage.TRACES, None, rows)


def without_module(*words):
    start = "import sys; sys.modules['agentidem_analyzer._compiled'] = None; "
    start += "from agentidem_analyzer.cli import main; main()"
    return python("-c", start, *words, env={compiled.SWITCH_OFF: ""})


def test_version_says_which_is_in_use():
    expected = "compiled" if compiled.is_available() else "pure Python"
    first, second = command("version").stdout.splitlines()
    assert first.startswith("agentidem-otel ")
    assert second.startswith(f"analyzer: {expected}")
    assert "pure Python; for more speed" in without_module("version").stdout


def test_only_a_large_input_on_the_slow_path_gets_a_hint(tmp_path):
    line = lines(batch([op()]))
    (small := tmp_path / "small").write_bytes(line)
    (large := tmp_path / "large").write_bytes(line + b" " * dispatch.INLINE_BYTES)
    assert without_module("analyze", small).stderr == ""
    done = without_module("analyze", large)
    [hint] = done.stderr.splitlines()
    assert "pure Python" in hint and "cargo" in hint
    assert done.returncode == 0
    if compiled.is_available() or compiled.is_switched_off():
        assert command("analyze", large).stderr == ""
