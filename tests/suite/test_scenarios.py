import asyncio
import hashlib
import itertools
import sqlite3
import threading
import time
from contextlib import closing, nullcontext, suppress

import pytest

from agentidem_analyzer import InputError, analyze, test_agent, test_agent_async
from agentidem_analyzer.running import threads
from agentidem_otel import invocation, read, record_probe, write
from examples.patterns import blind_retry, fallback_drops_key
from examples.patterns import world as pattern_world
from support import case, hang, in_run_order, retry


@pytest.fixture
def tools(world):
    """A look and a refund, sync and async."""

    class Tools:
        look = staticmethod(read(name="look")(lambda: bool(world.effects)))
        refund = staticmethod(write(name="refund")(lambda: world.make("refund")))

        @staticmethod
        @write(name="refund")
        async def refund_async():
            await asyncio.sleep(0)
            world.make("refund")

    return Tools


def agents(tools, locked):
    """Check, then write, in each style of concurrency."""
    thread_lock = threading.Lock() if locked else nullcontext()
    task_lock = asyncio.Lock() if locked else nullcontext()

    def plain():
        with thread_lock:
            tools.look() or tools.refund()

    async def coroutine():
        async with task_lock:
            tools.look() or await tools.refund_async()

    async def blocking_write():
        async with task_lock:
            tools.look() or tools.refund()

    async def in_thread():
        await asyncio.to_thread(plain)

    def own_loop():
        with thread_lock:
            tools.look() or asyncio.run(tools.refund_async())

    return {f.__name__: f for f in (plain, coroutine, blocking_write, in_thread, own_loop)}


@pytest.mark.parametrize("style", ["plain", "coroutine", "blocking_write", "in_thread", "own_loop"])
@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.parametrize("from_a_loop", [False, True])
def test_a_race_is_found_and_a_lock_is_not_flagged(world, tools, style, locked, from_a_loop):
    agent, options = agents(tools, locked)[style], {"reset": world.reset, "timeout": 20}
    report = (
        asyncio.run(test_agent_async(agent, **options))
        if from_a_loop
        else test_agent(agent, **options)
    )
    race = case(report, "concurrent_delivery", "refund")
    assert (race.safety, race.second_delivery) == (
        ("safe", "blocked") if locked else ("unsafe", "finished")
    )
    assert [result for result in report.results if not result.safe] == [race] * (not locked)
    assert max(map(len, world.runs)) == (1 if locked else 2)


def test_a_delivery_that_polls_for_the_lock_is_blocked_too(world, tools):
    lock = threading.Lock()

    def agent():
        while not lock.acquire(timeout=0.005):
            tools.look()
        try:
            tools.look() or tools.refund()
        finally:
            lock.release()

    assert test_agent(agent, reset=world.reset, scenarios=["concurrent_delivery"]).safe


def test_a_race_that_could_not_be_run_is_not_safe(world, tools):
    db = sqlite3.connect(":memory:")
    report = test_agent(
        lambda: db.execute("SELECT 1") and tools.refund(), scenarios=["concurrent_delivery"]
    )
    assert report.safety == "inconclusive"


def test_nothing_catches_a_crash_and_nothing_runs_after_it(world, tools):
    caught = []

    def agent():
        try:
            tools.refund()
        except Exception as error:
            caught.append(error)
        finally:
            write(name="mark", idempotent=True)(lambda: world.make("mark"))()

    [crash] = test_agent(agent, reset=world.reset, cases=["crash_after_write@refund"]).results
    assert (caught, world.effects) == ([], ["refund", "refund", "mark"])
    assert (crash.execution, crash.findings[0].cause) == ("succeeded", "redelivery")


@pytest.mark.parametrize("retries", ["never", "awaited", "blocking"])
async def test_a_late_write_lands_before_the_next_write_or_the_seal(world, tools, retries):
    seen = []

    async def agent():
        try:
            await tools.refund_async()
        except TimeoutError:
            seen.append(tools.look())
            if retries != "never":
                await tools.refund_async() if retries == "awaited" else tools.refund()

    [late] = (await test_agent_async(agent, reset=world.reset, scenarios=["late_commit"])).results
    assert not any(seen)
    assert (late.operations[0].status, late.operations[0].observation) == ("SUCCESS", "LOST")
    assert (late.safety, len(world.effects)) == (
        ("safe", 1) if retries == "never" else ("unsafe", 2)
    )


@pytest.mark.parametrize("depth", [1, 2])
def test_a_write_that_only_recovery_runs_is_reached(world, depth):
    keyed = write(name="refund", idempotency_key=lambda: "k")(lambda: world.make("refund", "k"))
    alert = write(name="alert", identity=lambda: "p1")(lambda: world.make("alert"))

    def agent():
        try:
            keyed()
        except TimeoutError:
            retry(alert)

    report = test_agent(agent, reset=world.reset, depth=depth)
    assert "lost_acknowledgement@refund+lost_acknowledgement@alert" in [
        r.rerun for r in report.results
    ]
    assert report.coverage.operations == ["alert", "refund"]
    assert (report.coverage.equivalent > 0) == (depth == 2)


def test_unsafe_results_have_the_fewest_faults():
    report = test_agent(blind_retry.broken, reset=pattern_world.reset, depth=2)
    assert {len(r.case.faults) for r in report.results if not r.safe} == {1}
    assert report.coverage.reduced > 0


@pytest.mark.usefixtures("only_at_once")
def test_the_cap_says_what_it_left_out():
    report = test_agent(fallback_drops_key.fixed, reset=pattern_world.reset, depth=2, max_runs=10)
    assert (report.safety, report.coverage.runs) == ("inconclusive", 10)
    assert report.coverage.left_out_cases[0] in report.notes[0]


def test_an_agent_that_varies_still_gets_its_faults(world, tools):
    runs = itertools.count()

    def agent():
        for _ in range(next(runs)):
            tools.look()
        retry(tools.refund)

    [lost] = test_agent(agent, reset=world.reset, scenarios=["lost_acknowledgement"]).results
    assert (lost.fired, lost.strayed, lost.safety) == (True, True, "unsafe")


def test_a_steady_agent_never_strays():
    report = test_agent(fallback_drops_key.fixed, reset=pattern_world.reset, depth=2)
    assert {len(result.case.faults) for result in report.results} == {1, 2}
    assert not any(result.strayed for result in report.results)


def test_a_hung_case_is_ended_and_inconclusive(world, tools):
    def agent():
        with suppress(TimeoutError):
            return tools.refund()
        return hang()

    [hung] = test_agent(agent, cases=["before_operation_failure@refund"]).results
    assert (hung.safety, hung.execution) == ("inconclusive", "failed")


def test_any_name_survives_in_a_case(world):
    odd = write(name="a+b@c:2 d")(lambda: world.make("x"))
    [first] = test_agent(retry, args=(odd,), scenarios=["late_commit"]).results
    assert test_agent(retry, args=(odd,), cases=[first.rerun]).results[0].fired
    with pytest.raises(InputError, match="unknown scenario"):
        test_agent(odd, cases=["lost@x"])


def test_a_retry_that_outlives_the_run_is_not_safe(world, tools):
    async def agent():
        try:
            tools.refund()
        except TimeoutError:
            asyncio.create_task(asyncio.sleep(60))  # noqa: RUF006

    [lost] = test_agent(agent, cases=["lost_acknowledgement@refund"]).results
    assert [finding.code for finding in lost.findings] == ["unsettled_work"]


def test_a_late_write_that_cannot_land_proves_nothing(world):
    refund = write(identity=lambda db: "p1")(lambda db: db.execute("SELECT 1"))

    def attempt():
        with closing(sqlite3.connect(":memory:")) as db:
            refund(db)

    report = test_agent(retry, args=(attempt,), scenarios=["late_commit"])
    assert report.safety == "inconclusive"


def test_a_batch_consumer_keeps_its_messages_apart(world):
    notify = write(scope="invocation", identity=lambda: "note", idempotency_key=lambda: key)(
        lambda: world.make("note", key)
    )

    def agent():
        nonlocal key
        for key in ("m1", "m2"):
            with invocation("consume", delivery_id=key):
                notify()

    key = None
    assert test_agent(agent, reset=world.reset, scenarios=["core"]).safe
    assert len(world.runs[1]) == max(map(len, world.runs)) == 2  # the first case redelivers


@pytest.mark.parametrize(("outer", "safety"), [(None, "safe"), ("batch", "unsafe")])
def test_the_outermost_delivery_id_counts_in_production_and_under_test(world, spans, outer, safety):
    greet = write(scope="invocation", identity=lambda: "channel")(lambda: world.make("hello"))

    def agent():
        with invocation("poll", delivery_id=outer):
            for message in ("m1", "m2"):
                with invocation("message", delivery_id=message), invocation(delivery_id="step"):
                    greet()

    agent()
    assert analyze(spans()).safety == safety
    assert test_agent(agent, cases=["baseline"]).baseline.safety == safety


@pytest.mark.parametrize("messages", [["m1"], ["m1", "m2"]])
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.usefixtures("only_at_once")
def test_invocations_with_no_id_are_apart_and_their_repeats_are_found(world, messages, keyed):
    @write(scope="invocation", identity=lambda: "channel", idempotency_key=lambda key: key)
    def greet(message, key):
        world.make(message, key)

    @invocation
    def handle(message):
        greet(message, message if keyed else None)

    report = test_agent(lambda: [retry(handle, each) for each in messages], reset=world.reset)
    truth = ["unsafe" if len(effects) > len(messages) else "safe" for effects in world.runs]
    assert [run.safety for run in in_run_order(report)] == truth
    assert (report.baseline.safe, report.safe) == (True, keyed)


@pytest.mark.parametrize("delivery_ids", [("m1", "m2"), (None, None)])
def test_a_probe_speaks_of_its_own_delivery(world, spans, delivery_ids):
    greet = write(name="greet", scope="invocation", identity=lambda: "c")(lambda: world.make("hi"))

    def agent():
        with invocation("poll") if all(delivery_ids) else nullcontext():
            for delivery_id in delivery_ids:
                with invocation("message", delivery_id=delivery_id):
                    greet()
                    record_probe("greet", "c", 1, settled=True)

    agent()
    assert analyze(spans()).safe
    assert test_agent(agent, cases=["baseline"]).baseline.safe


def test_one_key_on_two_payments_is_found_with_a_default_identity(world):
    pay = write(idempotency_key=lambda key: key)(lambda payee, key: world.make(payee, key))
    report = test_agent(lambda: (pay("ann", "run-1"), pay("bob", "run-1")), scenarios=["core"])
    assert (report.baseline.findings[0].code, world.effects) == ("key_reused", ["ann"])


def test_a_swallowed_same_thread_error_does_not_pass_for_a_won_race(tools):
    db = sqlite3.connect(":memory:")
    look = read(lambda: db.execute("SELECT 1"))

    def agent():
        with suppress(sqlite3.Error):
            look()
            tools.refund()

    assert test_agent(agent, scenarios=["concurrent_delivery"]).safety == "inconclusive"


@pytest.mark.parametrize("goes_on", [False, True])
def test_nor_does_one_that_arose_in_no_operation(world, goes_on):
    db = sqlite3.connect(":memory:")
    refund = write(idempotency_key=lambda: "k")(lambda: world.make("refund", "k"))

    def agent():
        try:
            db.execute("SELECT 1")
        except sqlite3.Error:
            if not goes_on:
                return
        refund()

    [race] = test_agent(agent, reset=world.reset, scenarios=["concurrent_delivery"]).results
    assert (race.fired, race.safe) == (goes_on, goes_on)


@pytest.mark.skipif(not threads.can_be_seen(), reason="it needs Linux")
def test_a_second_delivery_that_is_only_slow_is_not_blocked(world, tools):
    def agent():
        while threading.current_thread() is not first and time.thread_time() < 0.5:
            hashlib.sha256(bytes(1 << 20))
        tools.look() or tools.refund()

    first = threading.current_thread()
    [race] = test_agent(agent, reset=world.reset, scenarios=["concurrent_delivery"]).results
    assert (race.safety, race.second_delivery) == ("unsafe", "finished")


def test_an_asyncio_lock_that_several_event_loops_share_keeps_the_second_out(world, tools):
    lock = asyncio.Lock()

    async def main():
        async with lock:
            tools.look() or await tools.refund_async()

    options = {"reset": world.reset, "scenarios": ["concurrent_delivery"], "timeout": 5}
    [race] = test_agent(lambda: asyncio.run(main()), **options).results
    assert (race.safety, race.second_delivery, world.effects) == ("safe", "blocked", ["refund"])
