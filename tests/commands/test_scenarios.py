"""Each scenario with real processes, held to the service's own record."""

import json
import shlex
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

import pytest

from agentidem_analyzer import analyze, at_most_once, test_command
from agentidem_analyzer.running import clock, threads
from agentidem_otel.faults.scenarios import SCENARIOS
from loopback import Answer, Service
from support import command

REFUND = "POST%20/refunds"


def not_safe(report):
    return {unquote(each.case.spec) for each in report.results if not each.safe}


def test_every_scenario_finds_a_blind_retry_and_passes_a_key(suite, script):
    every = set(SCENARIOS) - {"commit_failure", "partial_batch", "stale_read", "model_repeats_call"}
    every -= {"late_delivery", "lost_delivery", "crash_before_write", "tool_crash"}
    blind = suite(script("retry(send)"), scenarios=every)
    assert {spec.split("@")[0] for spec in not_safe(blind)} == every - {
        "before_operation_failure",
        "outage",
    }
    keyed = suite(script("retry(lambda: send(key='k'))"), scenarios=every)
    assert keyed.safe
    assert {each.case.scenario for each in keyed.results if each.fired} == every


def test_a_crash_is_a_kill_that_runs_no_cleanup(suite, script):
    argv = script("""
        if not os.path.exists("state/done"):
            try:
                send()
            finally:
                open("state/done", "w").close()
    """)
    report = suite(argv, scenarios=["crash_after_write", "duplicate_delivery"])
    assert not_safe(report) == {"crash_after_write@POST /refunds"}


def test_a_crash_takes_the_whole_tree(suite, script):
    argv = script("send(key='k'); open('state/alive', 'a').write('x')")
    wrapper = ["sh", "-c", f"setsid {shlex.join(argv)}; echo >> state/alive"]
    assert suite(wrapper, cases=[f"crash_after_write@{REFUND}"]).safe
    assert Path("state/alive").read_text() == "x\n"  # from the second delivery alone


@pytest.mark.parametrize(
    ("guard", "second"), [("", "finished"), ("fcntl.flock(lock, 2)", "blocked")]
)
def test_a_race_is_two_processes_at_once(suite, script, guard, second):
    argv = script(f"""
        import fcntl
        lock = open("state/lock", "w")
        {guard}
        if not os.path.exists("state/done"):
            send()
            open("state/done", "w").close()
    """)
    report = suite(argv, cases=["duplicate_delivery", f"concurrent_delivery@{REFUND}"])
    assert report.results[1].second_delivery == second
    assert not_safe(report) == (set() if guard else {"concurrent_delivery@POST /refunds"})


def test_a_hold_outwaits_a_lease(suite, script):
    argv = script("""
        if first() or time.time() - os.stat("state/claim").st_mtime > 2:
            send()
    """)
    assert suite(argv, scenarios=["concurrent_delivery"], hold=2.1).safety == "unsafe"


def test_an_outage_outlasts_the_clients_own_key(suite, script):
    argv = script("""
        def call():
            key = os.urandom(8).hex()
            retry(lambda: send(key=key))
        if first():
            retry(call)
    """)
    assert not_safe(suite(argv, scenarios=["lost_acknowledgement", "outage"])) == {
        "outage@POST /refunds"
    }


def test_a_failed_model_call_runs_the_turn_again(suite, script):
    argv = script("""
        def ask(text):
            retry(lambda: send("/v1/chat/completions", body=json.dumps({"messages": [text]})))
        def turn():
            ask("What now?")
            send()
            ask("It is done.")
        if first():
            retry(turn)
    """)
    report = suite(argv, cases=["outage@POST%20/v1/chat/completions:2"])
    assert report.safety == "unsafe"


def test_the_model_is_replayed(suite, script, service):
    argv = script("send('/v1/chat/completions'); send(key='k')")
    report = suite(argv, scenarios=["duplicate_delivery"], replay_model=True)
    assert (report.coverage.model_calls, report.coverage.model_calls_replayed) == (2, 5)
    assert not [each for each in service.got if each.path == "/v1/chat/completions"]


def test_a_timeout_is_the_clients_own(suite, script):
    argv = script("first() and retry(lambda: send(timeout=1), on=TimeoutError)")
    report = suite(argv, scenarios=["lost_acknowledgement"], max_stall=30, timeout=20)
    assert not_safe(report) == {"lost_acknowledgement@POST /refunds+error=timeout"}


def test_a_client_that_outwaits_the_stall_is_named(suite, script):
    argv = script("first() and retry(send, on=TimeoutError)")
    report = suite(argv, scenarios=["lost_acknowledgement"])
    assert any("did not time out within 0.2 s" in each for each in report.not_covered)


@pytest.mark.skipif(not threads.can_be_seen(), reason="it needs Linux")
def test_a_client_with_no_timeout_is_not_waited_for(suite, script, monkeypatch):
    monkeypatch.setattr(clock, "LIBRARY", Path("missing.so"))
    argv = script("first() and retry(lambda: send(timeout=None), on=TimeoutError)")
    report = suite(argv, cases=[f"lost_acknowledgement@{REFUND}+error=timeout"], max_stall=3600)
    assert any("did not time out within 3600 s" in each for each in report.not_covered)


@pytest.mark.skipif(not clock.LIBRARY.is_file(), reason="the clock needs Rust")
def test_a_back_off_after_a_cut_reply_of_the_stand_in_is_not_waited_for():
    source = """
import http.client, os, time, urllib.request
for _ in range(2):
    try:
        urllib.request.urlopen(os.environ["PAY"] + "/v1/refunds", b"charge=ch_1").read()
        break
    except (OSError, http.client.HTTPException):
        time.sleep(200)
"""
    argv, case = [sys.executable, "-S", "-c", source], "cut_reply@POST%20/v1/refunds"
    assert test_command(argv, stand_in=["PAY=stripe"], cases=[case]).safety == "unsafe"


@pytest.mark.skipif(not clock.LIBRARY.is_file(), reason="the clock needs Rust")
def test_a_timeout_of_a_minute_is_outlasted_by_default(suite, script):
    argv = script("retry(lambda: send(timeout=60), on=TimeoutError)")
    case = f"lost_acknowledgement@{REFUND}+error=timeout"
    assert suite(argv, cases=[case], max_stall=None).safety == "unsafe"


def test_a_worker_that_is_at_work_is_not_quiet(suite, script, service, monkeypatch):
    """It computes for longer than `settle`, and then sleeps for less."""
    monkeypatch.setenv("AGENTIDEM_REAL_TIME", "1")
    work = "[0 for _ in iter(lambda: time.process_time() < 0.7, False)]; time.sleep(0.05); send()"
    suite(ENQUEUE, worker=[script(WORKER.format(work=work))], settle=0.5, dry_run=True)
    assert len(service.got) == 1


def test_an_mcp_call_is_named_by_its_tool(suite, script, service):
    def tool(got):
        made = service.perform(type(got)(got.method, got.path, got.headers, b""))
        result = {"jsonrpc": "2.0", "id": 1, "result": {"structuredContent": {"id": made}}}
        events = iter([f"event: message\ndata: {json.dumps(result)}\n\n".encode()])
        return Answer(body=events, headers={"Content-Type": "text/event-stream"})

    service.routes["/mcp"] = tool
    argv = script("""
        json.loads = str
        call = {"name": "refund", "arguments": {"payment_id": "p1"}}
        message = {"jsonrpc": "2.0", "id": os.getpid(), "method": "tools/call", "params": call}
        send("/mcp", body=json.dumps(message))
    """)
    report = suite(argv, scenarios=["duplicate_delivery"], write=["refund:payment_id"])
    [found] = report.findings
    assert (found.code, found.operation, found.identity) == ("duplicate_write", "refund", "p1")


def test_depth_invariants_and_saved_spans(suite, script, tmp_path):
    argv = script("""
        if first():
            keys = iter(["k", "k", "other"])
            retry(lambda: send(key=next(keys)))
    """)
    options = {"scenarios": ["lost_acknowledgement"], "invariants": [at_most_once("POST /refunds")]}
    assert suite(argv, **options).safe
    report = suite(argv, depth=2, spans_out=tmp_path / "spans.jsonl", **options)
    [broken, *_] = [each for each in report.results if not each.safe]
    assert [each.outcome for each in broken.invariants] == ["failed"]
    assert suite(argv, cases=[broken.rerun]).safety == "unsafe"
    saved = analyze(tmp_path / "spans.jsonl")
    assert (saved.safety, saved.evidence) == ("unsafe", "complete")


def test_a_lost_write(service, script):
    argv = script("first() and send(key='k')")
    report = test_command(
        argv,
        upstream={"API": service.url},
        reset_command="rm -rf state/*",
        exactly_once=True,
        cases=[f"before_operation_failure@{REFUND}"],
    )
    assert (report.safety, [each.code for each in report.findings]) == ("unsafe", ["lost_write"])


def test_the_effects_command_sees_what_went_round_the_relay(script, service):
    argv = script("send(key='k'); open('state/mails', 'a').write('to ada\\n')")
    options = ["--scenario", "duplicate_delivery", "--reset-command", "rm -f state/*", "--json"]
    options += ["--upstream", f"API={service.url}"]
    unnamed = command("test", *options, "--", *argv, cwd=Path.cwd())
    assert json.loads(unnamed.stdout)["safety"] != "unsafe"
    checked = command(
        "test", *options, "--effects-command", "cat state/mails", "--", *argv, cwd=Path.cwd()
    )
    assert checked.returncode == 1, checked.stdout + checked.stderr


def test_a_write_from_a_process_that_outlives_the_command(suite, script):
    argv = script("time.sleep(0.1); send()")
    report = suite(
        ["sh", "-c", f"{shlex.join(argv)} &"], scenarios=["duplicate_delivery"], settle=30
    )
    assert report.safety == "unsafe"


WORKER = """
    while True:
        for job in sorted(os.listdir("state")):
            if job.startswith("job"):
                {work}
                os.rmdir(f"state/{{job}}")
        time.sleep(0.02)
"""
ENQUEUE = ["sh", "-c", "test -d state/seen || mkdir state/seen state/job"]


@pytest.mark.parametrize("key", [None, "k"])
def test_a_killed_worker_is_started_again(suite, script, service, key):
    worker = script(WORKER.format(work=f"send(key={key!r})"))
    scenarios = ["crash_after_write", "duplicate_delivery"]
    report = suite(ENQUEUE, worker=[worker], settle=0.5, scenarios=scenarios)
    assert not_safe(report) == (set() if key else {"crash_after_write@POST /refunds"})
    assert len(service.got) == 2


def test_a_workers_crash_does_not_run_the_command_again(suite, script):
    worker = script(WORKER.format(work="send(key='k')"))
    argv = ["sh", "-c", "echo >> state/count; mkdir state/job"]
    assert suite(argv, worker=[worker], settle=0.5, cases=[f"crash_after_write@{REFUND}"]).safe
    assert Path("state/count").read_text() == "\n"


def test_a_worker_that_dies_of_an_error_is_started_again(suite, script):
    worker = script(WORKER.format(work="send()"))
    report = suite(ENQUEUE, worker=[worker], settle=0.5, cases=[f"lost_acknowledgement@{REFUND}"])
    assert report.safety == "unsafe"


def test_a_worker_that_falls_silent_is_not_safe_until_settle_is_given(suite, script, monkeypatch):
    monkeypatch.setenv("AGENTIDEM_REAL_TIME", "1")
    worker = script(WORKER.format(work="first() and send()"))
    options = {"worker": [worker], "scenarios": ["crash_after_write"]}
    report = suite(ENQUEUE, **options)
    assert (report.safety, report.findings[0].code) == ("inconclusive", "unsettled_work")
    assert suite(ENQUEUE, settle=0.5, **options).safe


def test_a_worker_that_notes_its_failure_and_retries_late_is_not_safe(suite, script):
    worker = script("""
        while not os.path.exists("state/job"):
            time.sleep(0.02)
        try:
            send()
        except OSError:
            send("/status", key="failed")
            time.sleep(200)
            send()
    """)
    report = suite(ENQUEUE, worker=[worker], cases=[f"lost_acknowledgement@{REFUND}+error=504"])
    assert not report.safe


def test_a_second_delivery_that_fails_is_named(suite, script):
    report = suite(script("send() if first() else sys.exit(3)"), scenarios=["concurrent_delivery"])
    assert any("concurrent deliveries exited with 3" in each for each in report.assumptions)


def test_a_worker_that_polls_is_quiet(suite, script):
    worker = script(WORKER.format(work="send(key='k')") + "        send('/jobs', method='GET')")
    assert suite(ENQUEUE, worker=[worker], settle=0.5, scenarios=["duplicate_delivery"]).safe


def test_a_command_that_a_signal_ends_has_failed(suite, script):
    argv = script(f"""
        try:
            send()
        except OSError:
            os.kill(os.getpid(), {signal.SIGTERM.value})
    """)
    [result] = suite(argv, cases=[f"lost_acknowledgement@{REFUND}+error=502"]).results
    assert (result.execution, "signal 15" in result.error) == ("failed", True)


def test_a_run_that_hangs_is_inconclusive(suite, script):
    argv = script("""
        import signal
        try:
            send()
        except OSError:
            signal.pause()
    """)
    report = suite(argv, cases=[f"lost_acknowledgement@{REFUND}+error=502"], timeout=8)
    assert (report.safety, report.findings[0].code) == ("inconclusive", "incomplete_evidence")


def test_a_scripted_model_takes_a_lock_file_for_no_error(script, service):
    Path("script.json").write_text('[{"tool": "refund"}]')
    argv = script("""
        asked = {"messages": [], "tools": [{"type": "function", "function": {"name": "refund"}}]}
        api, model = URL, urlsplit(os.environ["MODEL"])
        while True:
            URL = model
            said = send("/v1/chat/completions", body=json.dumps(asked))["choices"][0]["message"]
            if not said.get("tool_calls"):
                break
            URL = api
            open("script.json", "a").close()
            send()
            result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "ok"}
            asked["messages"] += [said, result]
    """)
    model = {"stand_in": ["MODEL=openai"], "model_script": "script.json"}
    test_command(argv, upstream={"API": service.url}, dry_run=True, **model)
    assert len(service.effects) == 1


def test_no_time_is_skipped_between_the_parts_of_an_answer(suite, script, service):
    def slowly():
        yield b"["
        time.sleep(0.5)
        yield b"]"

    with closing(Service()) as unnamed:
        unnamed.routes["/list"] = lambda _: Answer(body=slowly())
        argv = script(f"""
            from urllib.request import urlopen
            try:
                send()
            except OSError:
                urlopen("{unnamed.url}/list", timeout=60).read()
        """)
        [result] = suite(argv, cases=[f"lost_acknowledgement@{REFUND}+error=502"]).results
    assert result.execution == "succeeded"


def test_a_crash_comes_right_after_a_commit_by_a_git_library(script, service):
    git = ["git", "-C", "state", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    argv = script("""
        from pathlib import Path
        heads = Path(os.environ["REPO"], ".git/refs/heads")
        with open(heads / "work.lock", "x") as lock:
            lock.write((heads / "main").read_text())
        os.rename(heads / "work.lock", heads / "work")
        send()
    """)
    for words in ("init -q -b main", "commit -q --allow-empty -m first"):
        subprocess.run([*git, *words.split()], check=True)
    options = {"upstream": {"API": service.url}, "store": ["REPO=state"], "reset": service.reset}
    (result,) = test_command(argv, cases=["crash_after_write@commit%20REPO"], **options).results
    # The first delivery did not get as far as its request.
    assert (result.fired, result.safety, len(service.effects)) == (True, "safe", 1)


def test_a_race_strikes_before_a_commit_has_read_its_parent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git = "git -c user.name=a -c user.email=a@example.com"
    start = f"git init -q repo; cd repo; {git} commit -q --allow-empty -m first; touch a; git add a"
    subprocess.run(start, shell=True, check=True)
    # As a library does it, with no lock from the look to the commit.
    line = f"""cd "$REPO"; git diff --cached --quiet && exit
        cp .git/index .git/index$$; tree=$(GIT_INDEX_FILE=.git/index$$ git write-tree)
        git update-ref HEAD $({git} commit-tree $tree -p HEAD -m work)"""
    options = {"store": ["REPO=repo"], "scenarios": ["concurrent_delivery", "crash_after_write"]}
    report = test_command(["sh", "-c", line], **options)
    assert report.safety != "safe"
    doubted = [each.case.spec for each in report.results if each.safety != "safe"]
    assert doubted == ["concurrent_delivery@stage%20REPO"]
