import asyncio
import itertools
import queue
import sqlite3
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from agentidem_analyzer import BaselineError, analyze, test_agent, test_agent_async
from agentidem_otel import read, write
from support import case, codes, hang, retry, time_is_up

CORE = {"scenarios": ["core"]}


@pytest.fixture
def refund(world):
    @write(identity=lambda payment: payment, idempotency_key=lambda key: key)
    def refund(payment, key=None):
        return world.make(payment, key)

    return refund


def test_execution_and_safety_are_separate(world, refund):
    gives_up = test_agent(refund, args=("p1",), reset=world.reset, **CORE)
    retries = test_agent(retry, args=(refund, "p1"), reset=world.reset, **CORE)
    outcomes = [case(r, "lost_acknowledgement", "refund") for r in (gives_up, retries)]
    assert [(r.execution, r.safety) for r in outcomes] == [
        ("failed", "safe"),
        ("succeeded", "unsafe"),
    ]


def test_a_stable_key_is_safe_and_a_fresh_one_is_not(world, refund):
    assert test_agent(retry, args=(refund, "p1", "k"), reset=world.reset).safe
    assert max(map(len, world.runs)) == 1
    fresh = test_agent(lambda: retry(lambda: refund("p1", uuid.uuid4())), reset=world.reset, **CORE)
    assert {finding.cause for finding in fresh.findings} == {"key_changed"}
    assert ["p1", "p1"] in world.runs


def in_thread(job):
    thread = threading.Thread(target=job)
    thread.start()
    thread.join()


def in_old_pool(job, pool=ThreadPoolExecutor(1)):  # noqa: B008
    pool.submit(job).result()


def not_waited_for(job):
    threading.Timer(0.05, job).start()


async def in_executor(job):
    await asyncio.get_running_loop().run_in_executor(None, job)


async def in_forgotten_task(job):
    async def later():
        await asyncio.sleep(0.05)
        job()

    asyncio.create_task(later())  # noqa: RUF006


@pytest.mark.parametrize(
    "start", [in_thread, in_old_pool, not_waited_for, in_executor, in_forgotten_task]
)
def test_a_write_in_the_background_is_faulted_and_counted(world, refund, start):
    report = test_agent(start, args=(lambda: retry(refund, "p1"),), reset=world.reset, **CORE)
    assert [(r.fired, r.safety) for r in report.results] == [
        (True, "unsafe"),
        (True, "safe"),
        (True, "unsafe"),
    ]
    assert list(map(len, world.runs)) == [1, 2, 2, 1]


def test_a_write_in_a_worker_older_than_the_suite_is_too(world, refund):
    jobs = queue.Queue()

    def work():
        for payment in iter(jobs.get, None):
            retry(refund, payment)
            jobs.task_done()

    threading.Thread(target=work).start()
    report = test_agent(lambda: jobs.put("p1") or jobs.join(), reset=world.reset, **CORE)
    jobs.put(None)
    assert case(report, "lost_acknowledgement", "refund").safety == "unsafe"


def test_a_fault_that_never_fired_is_inconclusive(refund):
    calls = itertools.count()
    report = test_agent(lambda: next(calls) or refund("p1"), **CORE)
    missed = case(report, "lost_acknowledgement", "refund")
    assert (missed.fired, missed.safety, report.safety) == (False, "inconclusive", "inconclusive")


def test_a_baseline_with_no_write_is_inconclusive():
    report = test_agent(read(lambda: 1))
    assert (report.safety, codes(report.baseline)) == ("inconclusive", ["no_writes"])


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"cases": ["baseline"]}, "No chosen case has a fault"),
        ({"cases": ["error=KeyError"]}, "No chosen case has a fault"),
    ],
)
def test_a_suite_with_no_case_is_not_safe_and_says_why(refund, options, why):
    report = test_agent(refund, args=("p1",), **options)
    assert (report.baseline.safe, report.results, report.safety) == (True, [], "inconclusive")
    assert why in report.notes[0]


@pytest.mark.parametrize("none", [[], iter([])])
def test_naming_no_scenario_runs_the_usual_ones(refund, none):
    assert test_agent(refund, args=("p1",), scenarios=none).safety == "unsafe"


def test_a_case_at_a_name_that_nothing_has_is_told_the_nearest(refund):
    report = test_agent(refund, args=("p1",), cases=["lost_acknowledgement@refunds"])
    [note] = report.notes
    assert (
        note.startswith("Nothing was named 'refunds'")
        and report.baseline.operations[0].name in note
    )


def test_a_scenario_that_applies_to_nothing_is_named_as_the_reason():
    report = test_agent(read(lambda: 1), scenarios=["late_commit"])
    assert report.notes == ["No chosen scenario applies to what the baseline did."]


@pytest.mark.parametrize("option", ["scenarios", "cases"])
def test_an_empty_list_leaves_the_choice_to_the_suite(refund, option):
    assert len(test_agent(refund, args=("p1", "k"), **{option: []}).results) == 8


def test_the_baseline_is_judged_too(refund):
    assert test_agent(lambda: (refund("p1"), refund("p1")), **CORE).baseline.safety == "unsafe"


async def hangs():
    time_is_up()
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("agent", "words"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (hang, "hung"), (hangs, "hung")],
)
def test_a_bad_baseline_is_an_error(agent, words):
    with pytest.raises(BaselineError, match=words):
        test_agent(agent)


def test_the_apps_provider_has_no_say_and_gets_nothing(use_provider, monkeypatch, refund):
    exporter = use_provider(TracerProvider(sampler=ALWAYS_OFF))
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "5")
    assert codes(test_agent(retry, args=(refund, "p1"), **CORE)) == ["duplicate_write"] * 2
    assert exporter.get_finished_spans() == ()
    test_agent(retry, args=(refund, "p1"), export=True, **CORE)
    assert codes(analyze(exporter.get_finished_spans())) == ["duplicate_write"] * 2


@pytest.mark.parametrize("swallows", [False, True])
def test_a_retry_on_a_clients_own_timeout_is_reached(world, refund, swallows):
    def agent():
        try:
            retry(refund, "p1", on=requests.Timeout)
        except Exception:
            if not swallows:
                raise

    report = test_agent(agent, reset=world.reset, scenarios=["lost_acknowledgement"])
    assert [(r.case.error, r.safety) for r in report.results] == [
        (None, "safe"),
        ("requests.exceptions:ReadTimeout", "unsafe"),
    ]


def test_a_timestamp_in_a_default_identity_cannot_hide_a_repeat(world):
    send = write(idempotency_key=lambda key: key)(lambda to, at, key: world.make(to, key))
    for key, expected in ((None, "inconclusive"), ("k", "safe")):
        report = test_agent(
            retry, args=(lambda key: send("a", time.time_ns(), key), key), reset=world.reset, **CORE
        )
        assert report.safety == expected


def test_invariants_see_the_real_state_on_the_callers_thread():
    db = sqlite3.connect(":memory:")
    db.execute("CREATE TABLE t (x)")
    add = write(idempotent=True)(lambda x: db.execute("INSERT INTO t VALUES (?)", (x,)))
    report = test_agent(
        add,
        args=(1,),
        reset=lambda: db.execute("DELETE FROM t"),
        invariants=[lambda history: db.execute("SELECT count(*) FROM t").fetchone()[0] <= 1],
        **CORE,
    )
    assert [result.safety for result in report.results] == ["safe", "safe", "unsafe"]


async def test_an_async_agent_runs_on_the_callers_loop(world):
    loop = asyncio.get_running_loop()

    @write
    async def send(to):
        assert asyncio.get_running_loop() is loop
        world.make(to)

    async def reset():
        world.reset()

    report = await test_agent_async(send, args=("a",), reset=reset, **CORE)
    assert [result.safety for result in report.results] == ["safe", "safe", "unsafe"]
    assert sorted(world.runs) == [[], ["a"], ["a"], ["a", "a"]]
