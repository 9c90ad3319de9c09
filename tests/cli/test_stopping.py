"""What `test` says while it runs, and what it leaves when it stops early."""

import json
import signal
import sys
import time
from types import SimpleNamespace

import pytest

import warm
from agentidem_analyzer.cli import suite_progress
from support import command, command_in_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sends signals")

AGENT = """
import os, pathlib, time
from agentidem_otel import write

pay = write(name="pay", identity=lambda: "p1", idempotent=True)(lambda: None)
mail = write(name="mail", identity=lambda: "m1")(lambda: None)
text = write(name="text", identity=lambda: "t1")(lambda: None)

def hang():
    pathlib.Path("hangs").touch()
    time.sleep(600)

def hangs_at_a_fault():
    try:
        pay()
    except TimeoutError:
        hang()

def two_bugs():
    mail()
    if not os.environ.get("SENT"):
        os.environ["SENT"] = "1"
        try:
            text()
        except TimeoutError:
            text()
"""
ACCEPTED = '{"accepted": [{"fingerprint": "0123456789abcdef"}]}'
OUTPUTS = ["--out", "r.json", "--html", "r.html", "--junit", "r.xml", "--spans-out", "spans"]


@pytest.fixture
def project(tmp_path):
    (tmp_path / "shop.py").write_text(AGENT)
    (tmp_path / "known.json").write_text(ACCEPTED)
    return tmp_path


def interrupted(folder, stop, *words):
    """The output of a command that gets the signal once its agent hangs."""
    lenient = ["--fail-on", "unsafe", "--accept", "known.json", "--update-accepted"]
    words = ["-m", "agentidem_analyzer", "test", *words, *OUTPUTS, *lenient, "--timeout", "600"]
    with (folder / "out").open("w") as out:
        process = warm.Process(words, stdout=out, stderr=out, cwd=folder)
    try:
        while not (folder / "hangs").exists():
            assert process.poll() is None, (folder / "out").read_text()
            time.sleep(0.02)
        process.send_signal(stop)
        assert process.wait(120) == 130
    finally:
        process.kill()
    assert (folder / "known.json").read_text() == ACCEPTED
    assert "<failure" in (folder / "r.xml").read_text()
    assert "Stopped early, as it was interrupted." in (folder / "r.html").read_text()
    return (folder / "out").read_text()


def test_an_interrupt_gives_what_has_run_and_never_as_safe(project):
    output = interrupted(project, signal.SIGTERM, "shop:hangs_at_a_fault")
    assert "INCONCLUSIVE 1 case: 1 safe. Stopped early" in output
    report = json.loads((project / "r.json").read_text())
    assert (report["safety"], report["guarantees"]) == ("inconclusive", {"pay": "unknown"})
    assert (project / "spans").read_text().count('"name":"pay"') == 3
    assert command_in_process("report", "r.json", "--fail-on", "unsafe", cwd=project).returncode


def test_an_interrupt_in_a_baseline_of_several_suites(project):
    tables = (f'[test.{each}]\nfunction = "shop:hang"\n' for each in "ab")
    (project / "agentidem.toml").write_text("".join(tables))
    output = interrupted(project, signal.SIGTERM)
    assert output.endswith("INCONCLUSIVE  a (stopped early)\nNOT RUN       b\n")


def test_a_second_ctrl_c_ends_it_at_once(tmp_path):
    source = """
import os, signal, time
from agentidem_analyzer.cli.ending import Signals

signal.signal(signal.SIGINT, signal.SIG_DFL)
try:
    with Signals().raising():
        signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print("tidying up", flush=True)
    time.sleep(0.2)
    signal.raise_signal(signal.SIGINT)
finally:
    print("went on", flush=True)
"""
    done = warm.run(["-c", source], tmp_path)
    assert (done.returncode, done.stdout) == (130, "tidying up\n")


def test_fail_fast_passes_over_an_accepted_bug(project):
    def run(*words):
        done = command("test", "shop:two_bugs", "--accept", "known.json", *words, cwd=project)
        return done, [line for line in done.stderr.splitlines() if line.startswith("found: ")]

    done, found = run("--case", "duplicate_delivery", "--update-accepted")
    assert found == ["found: duplicate_write of mail, with --case duplicate_delivery"]
    assert "1 case: 1 unsafe. Only chosen cases ran." in done.stdout
    done, found = run("--fail-fast", "--json")
    assert found == ["found: duplicate_write of text, with --case lost_acknowledgement@text"]
    assert (done.returncode, json.loads(done.stdout)["coverage"]["stopped"]) == (1, "fail_fast")


def test_piped_progress_comes_at_a_modest_rate(monkeypatch, capsys):
    clock = iter(range(1000))
    monkeypatch.setattr(suite_progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    progress = suite_progress.PrintedProgress("shop", {})
    for done in range(10):
        progress.show(done, 10, "outage@pay")
    assert capsys.readouterr() == (
        "",
        "progress: shop: 1 of about 10 cases in 2 s; now outage@pay\n"
        "progress: shop: 6 of about 10 cases in 7 s; now outage@pay\n",
    )
