"""A real Dask scheduler and workers, reading from an S3 server, all on 127.0.0.1."""

import gzip
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import islice
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import boto3
import pytest
from distributed import Client

from agentidem_analyzer import analyze
from agentidem_analyzer.engine import compiled
from agentidem_analyzer.engine.dispatch import INLINE_BYTES
from agentidem_analyzer.engine.executors import dask as engine
from agentidem_analyzer.errors import AgentidemError, InputError
from agentidem_analyzer.readers.framing import tasks
from agentidem_analyzer.readers.sources.files import InputFile
from benchmarks.otlp_text import BATCH_SIZE, render_batch
from benchmarks.shapes import generator_for
from engine import traffic
from engine.test_compiled import outcome, pure_python
from integration.servers import PATIENCE, free_addresses, wait_until

RULES = """
from agentidem_analyzer import at_most_once, invariant

one_refund = at_most_once("refund")

def is_short(history):
    return len(history.writes()) < 22

@invariant(per="invocation")
def few_writes(history):
    assert is_short(history), "too many writes"

@invariant
def has_steps(history):
    return len(history) > 0
"""


@contextmanager
def process(folder, *words):
    """It has a folder of its own for everything, so that no disk is shared."""
    folder.mkdir()
    env = {**os.environ, "TMPDIR": str(folder)}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, "-m", *words], cwd=folder, env=env, stdout=log, stderr=log
        ) as started,
    ):
        try:
            yield started
        finally:
            started.kill()


def wait_for(server, address, folder):
    def is_listening():
        assert server.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(address.partition(":")[2]))) == 0

    wait_until(is_listening, address)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    (address,) = free_addresses(1)
    settings = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_CONFIG_FILE": str(folder / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "DASK_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        port = address.partition(":")[2]
        with process(folder / "moto", "moto.server", "-H", "127.0.0.1", "-p", port) as server:
            wait_for(server, address, folder / "moto")
            store = boto3.client("s3", endpoint_url=f"http://{address}")
            store.create_bucket(Bucket="spans")
            yield store


@contextmanager
def running_cluster(folder, size=2):
    address, *pages = free_addresses(2 + size)
    # Dask serves HTTP even with no dashboard, and on every interface unless it is told otherwise.
    loopback = ["--host", "127.0.0.1", "--protocol", "tcp", "--no-dashboard", "--dashboard-address"]
    with ExitStack() as stack:
        words = ["scheduler", "--port", address.partition(":")[2], *loopback, pages.pop()]
        scheduler = stack.enter_context(process(folder / "scheduler", "dask", *words))
        wait_for(scheduler, address, folder / "scheduler")
        address, workers = f"tcp://{address}", {}
        for number, page in enumerate(pages):
            home = folder / f"worker-{number}"
            # With no nanny, a killed worker stays dead.
            words = ["worker", address, "--no-nanny", "--nthreads", "1", *loopback, page]
            worker = stack.enter_context(process(home, "dask", *words, "--local-directory", home))
            workers[worker.pid] = worker
        client = stack.enter_context(Client(address, set_as_default=False))
        client.wait_for_workers(size, timeout=PATIENCE)
        by_address = {at: workers[pid] for at, pid in client.run(os.getpid).items()}
        yield SimpleNamespace(address=address, client=client, workers=by_address)


@pytest.fixture(scope="module")
def cluster(s3, tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


def planted(s3, folder, shape, count):
    """One object that is read in ranges and one that is compressed, with copies on disk."""
    generator, lines = generator_for(shape), []
    spans = generator.spans(count)
    while batch := list(islice(spans, BATCH_SIZE)):
        lines.append(render_batch(batch).encode())
    files = {"a.jsonl": b"".join(lines[:-5]), "b.jsonl.gz": gzip.compress(b"".join(lines[-5:]))}
    assert len(files["a.jsonl"]) > INLINE_BYTES, "--jobs would start no processes"
    for name, content in files.items():
        (folder / name).write_bytes(content)
        s3.put_object(Bucket="spans", Key=f"{shape}/{name}", Body=content)
    return SimpleNamespace(
        url=f"s3://spans/{shape}", folder=folder, content=b"".join(lines), truth=generator.truth
    )


@pytest.fixture(scope="module")
def dense(s3, tmp_path_factory):
    return planted(s3, tmp_path_factory.mktemp("dense"), "dense", 36_000)


def command(folder, *words, stdin=b""):
    return subprocess.run(
        [sys.executable, "-m", "agentidem_analyzer", "analyze", "--json", *map(str, words)],
        cwd=folder,
        input=stdin,
        capture_output=True,
        timeout=PATIENCE,
    )


def report_of(folder, *words, stdin=b""):
    done = command(folder, *words, stdin=stdin)
    assert (done.returncode, done.stderr.decode()) == (1, "")
    return json.loads(done.stdout)


def assert_true(report, truth):
    assert [each["code"] for each in report["findings"]].count(
        "duplicate_write"
    ) == truth.duplicates
    assert truth.duplicates > 0
    assert report["counts"]["spans"] == truth.spans
    assert report["counts"]["operations"] == truth.operations


def test_one_process_many_and_dask_agree_with_invariants(cluster, dense, tmp_path):
    (tmp_path / "shop_rules.py").write_text(RULES)
    with pytest.raises(ModuleNotFoundError):
        cluster.client.run(__import__, "shop_rules")
    rules, dask = ("--invariants", "shop_rules"), ("--scheduler", cluster.address)

    alone = report_of(tmp_path, dense.folder, "--jobs", 1, *rules)

    assert_true(alone, dense.truth)
    outcomes = [each["outcome"] for each in alone["invariants"]]
    assert outcomes[1:] == ["failed", "passed"]
    assert report_of(tmp_path, dense.folder, "--jobs", 3, *rules) == alone
    assert report_of(tmp_path, dense.url, "--jobs", 2, *rules) == alone
    assert report_of(tmp_path, dense.url, *dask, *rules) == alone
    assert report_of(tmp_path, "-", *dask, *rules, stdin=dense.content) == alone


def test_tool_spans_agree(s3, cluster, tmp_path_factory, tmp_path):
    tools = planted(s3, tmp_path_factory.mktemp("tools"), "tools", 34_000)
    rule = ("--write", "refund:payment_id")

    alone = report_of(tmp_path, tools.folder, "--jobs", 1, *rule)

    assert_true(alone, tools.truth)
    assert report_of(tmp_path, tools.folder, "--jobs", 2, *rule) == alone
    assert (
        report_of(tmp_path, f"{tools.url}/*.jsonl*", "--scheduler", cluster.address, *rule) == alone
    )


def test_random_exports_give_the_bytes_that_pure_python_gives_here(cluster, tmp_path, monkeypatch):
    if not compiled.is_available():
        pytest.skip("the compiled module is not built")
    monkeypatch.setattr(tasks, "SPLIT_BYTES", 8000)
    with patch.object(engine, "DaskExecutor", wraps=engine.DaskExecutor) as executor:
        for seed in range(25):
            random = Random(seed)
            (path := tmp_path / f"{seed}").write_bytes(traffic.Traffic(random).export())
            options = traffic.options(random)
            if len(options.get("invariants", ())) > 1:
                del options["invariants"]  # a worker cannot import their module's neighbours
            with pure_python():
                expected = outcome(path, **options)
            assert outcome(path, scheduler=cluster.address, **options) == expected, seed
    assert all(call.args[1].compiled for call in executor.call_args_list)


def test_a_cluster_in_which_one_worker_is_pure_python(cluster, dense):
    one = [next(iter(cluster.workers))]
    switch = f"__import__('os').environ.update({compiled.SWITCH_OFF}='%s')"
    cluster.client.run(eval, switch % 1, workers=one)
    try:
        assert_true(analyze(dense.url, scheduler=cluster.address).model_dump(), dense.truth)
    finally:
        cluster.client.run(eval, switch % "", workers=one)


def holders(client):
    """Which workers hold each result of the map stage."""
    return {key: set(at) for key, at in client.who_has().items() if key.startswith("_map")}


def test_a_worker_killed_midway_leaves_the_report_right(dense, tmp_path):
    seen = SimpleNamespace(victim=None, lost=set(), share=None, at_end={})
    with running_cluster(tmp_path) as cluster:

        def progress(done, total, label):
            # The run waits for this call, and has not yet asked for either reduce stage.
            if seen.victim is None and label.startswith("read") and done > total / 3:
                held = holders(cluster.client)
                (seen.victim,) = next(at for at in held.values() if len(at) == 1)
                seen.lost = {key for key, at in held.items() if at == {seen.victim}}
                seen.share = done / total
                cluster.workers[seen.victim].kill()
                cluster.workers[seen.victim].wait()
            elif label == "checking writes":
                seen.at_end = holders(cluster.client)

        report = analyze(dense.url, scheduler=cluster.address, progress=progress)
        (survivor,) = cluster.client.nthreads()

    assert 0 < seen.share < 1
    assert seen.lost
    assert survivor != seen.victim
    assert all(seen.at_end[key] == {survivor} for key in seen.lost), "they were computed again"
    assert_true(report.model_dump(), dense.truth)
    assert report == analyze(dense.folder, jobs=1)


def test_losing_every_worker_is_an_error(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "_WORKER_SECONDS", 1)
    with running_cluster(tmp_path, size=1) as cluster:
        (worker,) = cluster.workers.values()
        with pytest.raises(AgentidemError, match="no workers"):
            analyze(dense.url, scheduler=cluster.address, progress=lambda *_: worker.kill())


def test_objects_added_since_an_earlier_run_are_read(s3, dense):
    first, second = dense.content.split(b"\n", 2)[:2]
    s3.put_object(Bucket="spans", Key="live/1.jsonl", Body=first)
    assert analyze("s3://spans/live").counts.spans == BATCH_SIZE
    s3.put_object(Bucket="spans", Key="live/1.jsonl", Body=first + b"\n" + second)
    s3.put_object(Bucket="spans", Key="live/2.jsonl", Body=second)
    assert analyze("s3://spans/live").counts.spans == 3 * BATCH_SIZE


def error_of(done):
    assert (done.returncode, done.stdout) == (2, b"")
    (line,) = done.stderr.decode().splitlines()
    return line


@pytest.mark.parametrize("url", ["s3://absent/a.jsonl", "s3://spans/absent", "s3://spans/*.absent"])
def test_a_missing_bucket_or_object_is_one_error(cluster, tmp_path, url):
    done = command(tmp_path, url, "--scheduler", cluster.address)
    assert error_of(done) == f"error: {url}: there is no such bucket or object"


def test_a_scheduler_that_is_not_there_is_one_error(dense, tmp_path):
    with socket.socket() as reserved:  # bound, so that nothing else can listen there
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        done = command(tmp_path, dense.url, "--scheduler", address)
    assert error_of(done).startswith(f"error: no Dask scheduler answers at {address}")


def test_an_object_that_a_worker_finds_gone_is_an_input_error(cluster):
    listed = InputFile("s3://spans/gone", "s3://spans/gone", 100)
    with pytest.raises(InputError, match="s3://spans/gone: there is no such bucket or object"):
        analyze(listed, scheduler=cluster.address)
