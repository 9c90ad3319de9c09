"""A server gets its deliveries as a sender makes them."""

import json
import sys
from pathlib import Path

import psutil
import pytest

from agentidem_analyzer import BaselineError, InputError
from agentidem_analyzer.targets.command import pace
from agentidem_analyzer.targets.command.waits import Waits
from loopback import Answer

RACE = "concurrent_delivery@POST%20/refunds"
CRASHES = [f"crash_{when}_write@POST%20/refunds" for when in ("before", "after")]
IN_MEMORY = """
    seen = {}
    def handle(path, event, headers):
        if seen.setdefault(event["event_id"], event) is event:
            later(send)
"""
CLAIMED = """
    def handle(path, event, headers):
        if claim(event["event_id"]):
            later(send)
"""


def verdicts(report):
    return [each.safety for each in report.results]


def losses(report):
    found = (each for each in report.findings if each.code == "lost_write")
    return {each.cause for each in found if each.operation == "POST /refunds"}


@pytest.mark.parametrize(("replicas", "safety"), [(2, "unsafe"), (1, "safe")])
def test_ids_in_memory_do_not_stop_a_race_between_replicas(served, replicas, safety):
    report = served(IN_MEMORY, cases=["duplicate_delivery", RACE], replicas=replicas)
    assert verdicts(report) == ["safe", safety]


def test_a_race_within_one_process_is_called_a_race(served):
    source = """
        def handle(*_): later(lambda: (send("/typing", method="PUT"), send()))
    """
    report = served(source, cases="concurrent_delivery@PUT%20/typing", replicas=1)
    assert [x.cause for x in report.findings if x.code == "duplicate_write"] == ["race"]


@pytest.mark.parametrize("case", [RACE, "lost_acknowledgement@POST%20/refunds+error=502"])
def test_a_run_ends_although_a_fault_keeps_the_bot_typing(served, clock, case):
    source = """
        def work():
            done = threading.Event()
            def type():
                while not done.wait(1.5):
                    send("/typing", method="PUT")
            send("/typing", method="PUT")
            later(type)
            send()
            done.set()
        def handle(*_): later(work)
    """
    [result] = served(source, cases=case).results
    assert (result.safety, result.evidence) == ("unsafe" if case == RACE else "safe", "complete")


def test_a_unique_constraint_is_safe_and_may_lose_what_was_accepted(served, clock):
    report = served(CLAIMED, sender="slack", cases=[RACE, "lost_delivery", *CRASHES])
    assert report.safety == "safe"
    assert "accepted_too_early" in losses(report)
    assert "retry_dropped" not in losses(report)


def test_a_crash_before_the_reply_brings_a_retry_and_loses_nothing(served):
    source = "def handle(*_): send()"
    report = served(source, cases="crash_before_write@POST%20/refunds", exactly_once=True)
    assert (report.safety, len(served.effects)) == ("safe", 1)


def test_work_that_is_taken_up_after_a_restart_is_part_of_the_run(served):
    source = """
        def work():
            if sql("select 1 from events where id = 'due'"):
                send()
                sql("update events set id = 'done'")
        def handle(*_):
            claim("due")
            later(work)
        work()
    """
    assert served(source, cases="crash_after_write@POST%20/refunds").safety == "unsafe"


def test_a_redelivery_is_not_caught_in_the_first_ones_outage(served):
    source = "def handle(*_): send()"
    assert served(source, cases="redelivery_after_error@POST%20/refunds").safety == "unsafe"


def test_a_server_that_drops_retries_loses_an_event_whose_first_try_was_lost(served):
    source = """
        def handle(path, event, headers):
            if "X-Slack-Retry-Num" not in headers and claim(event["event_id"]):
                send()
    """
    report = served(source, sender="slack", scenarios="lost_delivery", exactly_once=False)
    assert (losses(report), served.effects) == ({"retry_dropped"}, [])


def test_a_slow_reply_brings_a_retry_while_the_first_try_still_runs(served, clock):
    source = """
        def handle(path, event, headers):
            retry = [headers[f"X-Slack-Retry-{each}"] for each in ("Num", "Reason")]
            try:
                send("/refunds" if retry[0] is None else "/retry-" + "-".join(retry), timeout=20)
            except TimeoutError:
                send("/gave-up", method="GET")
    """
    served(source, sender="slack", cases="lost_acknowledgement@POST%20/refunds+error=timeout")
    assert [each.path for each in served.got] == ["/refunds", "/retry-1-http_timeout", "/gave-up"]


def test_a_retry_that_is_minutes_away_is_seen(served, clock):
    source = """
        def work():
            try:
                send()
            except OSError:
                time.sleep(240)
                send()
        def handle(*_): later(work)
    """
    assert served(source, cases="lost_acknowledgement@POST%20/refunds").safety == "unsafe"


def test_a_key_runs_out_in_the_time_that_is_skipped(served, clock):
    source = """
        def handle(*_):
            try:
                send(key="k")
            except OSError:
                later(lambda: (time.sleep(240), send(key="k")))
    """
    options = {"cases": "lost_acknowledgement@POST%20/refunds+error=502", "trust_keys": "127.0.0.1"}
    assert served(source, key_lifetime="5m", **options).safe
    assert served(source, key_lifetime="3m", **options).safety == "inconclusive"


def test_work_that_begins_minutes_after_the_reply_is_seen(served, clock):
    source = "def handle(*_): later(lambda: (time.sleep(200), send()))"
    assert served(source, cases="duplicate_delivery").safety == "unsafe"


def test_a_server_that_writes_by_the_clock_is_not_watched_for_ever(served, clock):
    source = """
        def beat():
            while not time.sleep(100):
                send("/beat", time.time())
        later(beat)
    """
    report = served(source + CLAIMED.replace("\n", "\n    "), cases="duplicate_delivery")
    assert report.safety == "safe"


def test_with_a_real_clock_silence_after_a_fault_is_doubt(served, monkeypatch):
    monkeypatch.setenv("AGENTIDEM_REAL_TIME", "1")
    report = served(CLAIMED, cases="lost_acknowledgement@POST%20/refunds+error=502")
    assert [each.code for each in report.findings] == ["unsettled_work"]


def test_what_a_server_sends_as_it_starts_is_not_faulted(served, service):
    source = "send('/hello', os.getpid())\ndef handle(*_): send()"
    planned = served(source, dry_run=True).coverage.planned_cases
    assert "/hello" in dict(service.effects)
    assert RACE in planned
    assert not any("hello" in each for each in planned)


def test_a_later_step_can_use_an_earlier_reply_and_is_repeated_late(served):
    source = """
        state = {}
        def handle(path, event, headers):
            if path == "/runs":
                return {"run": {"id": "r 1"}}
            assert (event, headers["X-User"]) == ({"run": "r 1"}, "ann")
            if state.get("last") != path:
                state["last"] = path
                send(path)
    """
    Path("run.json").write_text('{"run": "{{1.run.id}}"}')
    later = "POST /runs/{{1.run.id}}/%s run.json 'X-User: ann'"
    report = served(
        source,
        deliver=["POST /runs", later % "approve", later % "close"],
        scenarios=["duplicate_delivery", "late_delivery"],
    )
    assert verdicts(report) == ["safe"] * 4 + ["unsafe", "safe"]
    assert served.effects[0][0] == "/runs/r%201/approve"


@pytest.mark.parametrize(
    ("source", "options", "said"),
    [
        ("sys.exit('no database')", {}, ["exited with 1 before it listened", "| no database"]),
        ("print('hm', flush=True); time.sleep(999)", {"timeout": 3}, ["did not listen within"]),
        ("def handle(*_): raise OSError('no such shop')", {}, ["with 500", "no such shop"]),
        ("def handle(*_): print('bye', flush=True); os._exit(3)", {}, ["exited with 3", "| bye"]),
        ("def handle(*_): pass", {}, ["sent no request"]),
        (
            "def handle(*_): send()",
            {"deliver": ["POST /a", "POST /b/{{1.id}}"]},
            ["the reply to step 1 is not JSON with a field id"],
        ),
    ],
)
def test_a_server_that_cannot_be_tested_says_why(served, source, options, said):
    with pytest.raises(BaselineError) as raised:
        served(source, **options)
    assert [each for each in said if each not in str(raised.value)] == []


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"deliver": ()}, "needs something to deliver"),
        ({"deliver": "/events event.json"}, "is not of the form"),
        ({"deliver": "POST /events missing.json"}, "missing.json: No such file"),
        ({"deliver": "POST /events 'event.json"}, "No closing quotation"),
        ({"deliver": "POST /runs/{{1.id}}"}, "names no earlier step"),
        ({"replicas": 0}, "at least 1"),
        ({"serve": None}, "are for a server"),
    ],
)
def test_bad_options(served, options, said):
    with pytest.raises(InputError, match=said):
        served("", **options)


def test_no_process_outlives_the_suite(served):
    source = """
        import subprocess
        child = subprocess.Popen(["sleep", "9999"], start_new_session=True)
        def handle(*_): send(body=[os.getpid(), child.pid])
    """
    served(source, cases=RACE)
    pids = [pid for _, body in served.effects for pid in json.loads(body)["charge"]]
    assert len(set(pids)) == 4
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize(("lifetime", "safety"), [(240, "unsafe"), (86_400, "safe")])
def test_a_late_retry_finds_an_id_that_is_soon_forgotten(served, clock, lifetime, safety):
    source = f"""
        until = {{}}
        def handle(path, event, headers):
            if until.get(event["event_id"], 0) < time.time():
                until[event["event_id"]] = time.time() + {lifetime}
                send()
    """
    assert served(source, scenarios="late_delivery").safety == safety


def test_what_a_server_flushes_after_it_has_drained_is_seen(served, clock):
    source = """
        import signal
        held = []
        def handle(path, event, headers):
            send() if claim(event["event_id"]) else held.append(event)
        def stop(*_):
            time.sleep(10)
            for _ in held:
                send()
            os._exit(0)
        signal.signal(signal.SIGTERM, stop)
    """
    assert served(source, cases="duplicate_delivery").safety == "unsafe"


def test_a_failed_write_that_is_taken_up_at_the_next_start_is_seen(served, clock):
    source = """
        def handle(path, event, headers):
            try:
                if claim(event["event_id"]):
                    send()
            except OSError:
                claim("failed")
        if sql("delete from events where id = 'failed'"):
            send()
    """
    assert served(source, cases="lost_acknowledgement@POST%20/refunds+error=502").safety == "unsafe"


@pytest.mark.parametrize("asks", [True, False])
def test_a_note_left_with_a_service_brings_a_start_that_can_find_it(served, service, clock, asks):
    service.routes["/notes"] = lambda _: Answer(body=[x.path for x in service.got])
    source = f"""
        import urllib.request
        def handle(path, event, headers):
            try:
                send()
            except OSError:
                send("/failed", method="PUT")
        if {asks} and b"/failed" in urllib.request.urlopen(os.environ["API"] + "/notes").read():
            send()
    """
    case = "lost_acknowledgement@POST%20/refunds+error=502"
    report = served(source, cases=case, harmless="PUT /failed")
    deliveries = {each.invocation_id for each in report.results[0].requests}
    assert (report.safety, len(deliveries)) == (("unsafe", 2) if asks else ("safe", 1))


def test_a_delivery_that_computes_for_long_is_awaited(served, clock):
    source = """
        def work(again):
            end = time.monotonic() + 4 * again
            while time.monotonic() < end:
                pass
            send()
        def handle(path, event, headers):
            again = not claim(event["event_id"])
            later(lambda: work(again))
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pace, "SECONDS_TO_REST", 0.1)
        patch.setattr(Waits, "for_rest", lambda *_: None)
        assert served(source, cases="duplicate_delivery").safety == "unsafe"


def test_what_a_server_sends_at_every_stop_is_no_deliverys_work(served):
    source = """
        import signal
        held = []
        def handle(path, event, headers):
            held.append(event)
        def stop(*_):
            send("/offline")
            for _ in held:
                send()
            os._exit(0)
        signal.signal(signal.SIGTERM, stop)
    """
    planned = served(source, dry_run=True).coverage.planned_cases
    assert RACE in planned
    assert not any("offline" in each for each in planned)


def test_a_heartbeat_does_not_hide_delayed_work(served, clock):
    source = """
        def beat():
            while not time.sleep(100):
                send("/beat", time.time())
        later(beat)
        def handle(*_): later(lambda: (time.sleep(20), send()))
    """
    assert served(source, cases="duplicate_delivery").safety == "unsafe"


def test_what_a_server_sends_at_every_start_is_not_missed_as_a_lost_span(served):
    source = """
        send("/hello", method="PUT")
        def handle(*_):
            for path in ("/refunds", "/mails"):
                if claim(path):
                    send(path)
    """
    report = served(source, cases="crash_after_write@POST%20/refunds")
    assert report.safety == "safe"
    assert not any("seals" in each for each in report.assumptions)


def test_a_server_behind_a_shell_is_no_tool(served):
    source, serve = "def handle(*_): send()", f"{sys.executable} -S app.py; true"
    assert not served(
        source, serve=serve, scenarios="tool_crash", dry_run=True
    ).coverage.planned_cases


@pytest.mark.parametrize(("lease", "safety"), [(60, "unsafe"), (3600, "safe")])
def test_a_lease_may_have_run_out_by_the_retry_after_a_crash(served, clock, lease, safety):
    source = f"""
        def handle(*_):
            sql("create table if not exists leases (id text unique, until text)")
            take = (
                "insert into leases values ('Ev1', datetime('now', '+{lease} seconds')) "
                "on conflict do update set until = excluded.until where until < datetime('now')"
            )
            if sql(take):
                send()
                sql("update leases set until = 'never'")
    """
    report = served(source, cases="crash_after_write@POST%20/refunds")
    assert report.safety == safety
    assert any("5 minutes later" in x.message for x in report.findings) == (safety == "unsafe")


@pytest.mark.parametrize(("days", "safety"), [(1, "inconclusive"), (0, "safe")])
def test_a_key_is_made_on_the_next_day_too_for_a_freshly_signed_event(served, clock, days, safety):
    source = f"""
        def handle(path, event, headers):
            if abs(time.time() - int(headers["X-Slack-Request-Timestamp"])) < 300:
                send(key=f"Ev1 {{time.time() // 86400 * {days}}}")
    """
    assert served(source, sender="slack", cases="duplicate_delivery").safety == safety


def test_the_wait_for_a_retry_after_a_crash_is_not_held_against_a_key(served, clock):
    source = """
        def handle(*_):
            claim("begun")
            send(key="Ev1")
    """
    assert served(source, cases="crash_after_write@POST%20/refunds").safety == "safe"
