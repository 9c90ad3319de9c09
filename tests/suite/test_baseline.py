"""More and fewer effects than the baseline, ground truth and leases, with real agents."""

import itertools
import json
import signal
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest

import agentidem_analyzer
from agentidem_analyzer import AgentidemError, InputError
from agentidem_otel import invocation, write
from support import assert_refused, case, codes, command, hang, in_run_order, retry

# With an error chosen, each case is run once, whichever clients have been imported.
run_suite = partial(agentidem_analyzer.test_agent, error=TimeoutError)
LOST_ACK = {"scenarios": ["lost_acknowledgement"]}


def claim(world):
    """True once in each run."""
    is_first = not hasattr(world, "claimed") or world.claimed is not world.effects
    world.claimed = world.effects
    return is_first


def safe_runs_had_no_repeat(report, world):
    """For a suite in which every run is reported, but for a second baseline."""
    repeats = [max(Counter(effects).values(), default=0) > 1 for effects in world.runs]
    doubted = [not run.safe for run in in_run_order(report)]
    if len(doubted) < len(repeats):  # it follows the first run with an unusual write
        doubted.insert(doubted.index(True) + 1, False)
    return doubted == repeats


@pytest.mark.usefixtures("only_at_once")
def test_a_respelled_retry_is_not_safe(world):
    send = write(identity=lambda to: to, idempotency_key=lambda to: to)(
        lambda to: world.make("mail", to)
    )

    def agent():
        spellings = iter(["a@example.test", "A@example.test"])
        if claim(world):
            retry(lambda: send(next(spellings)))

    report = run_suite(agent, reset=world.reset)
    assert {each.cause for each in report.findings if each.severity != "INFO"} == {"respelled"}
    assert safe_runs_had_no_repeat(report, world)
    assert run_suite(agent, reset=world.reset, effects=lambda: world.effects).safety == "unsafe"


@pytest.mark.usefixtures("only_at_once")
def test_an_identity_made_for_each_delivery_is_not_safe(world):
    rows = itertools.count()
    refund = write(identity=lambda row: row, idempotency_key=lambda row: row)(
        lambda row, charge: world.make(charge, row)
    )
    report = run_suite(
        lambda: refund(f"row_{next(rows)}", "ch_1"),
        reset=world.reset,
        scenarios=["core", "concurrent_delivery", "crash_after_write"],
    )
    assert {each.cause for each in report.findings} == {"identity_changed"}
    assert safe_runs_had_no_repeat(report, world)


def test_a_loop_that_polls_a_queue_does_new_work(world):
    refund = write(identity=lambda charge: charge)(lambda charge, amount: world.make(charge))
    numbers = itertools.count()

    def agent():
        number = next(numbers)
        with invocation("consume", delivery_id=f"m{number}"):
            refund(f"ch_{number}", 500)

    assert run_suite(agent, reset=world.reset).safe
    assert all(len(set(effects)) == len(effects) for effects in world.runs)


def test_another_card_is_no_repeat_nor_is_an_alert_that_is_declared_harmless(world):
    class Declined(Exception):
        pass

    @write(identity=lambda card: card, idempotency_key=lambda card: card)
    def charge(card, amount):
        if card == "first":
            raise Declined
        world.make("charge", card)

    @write(identity=lambda to: to, idempotency_key=lambda to: to)
    def notify(to, text):
        world.make(to, to)

    def agent():
        try:
            try:
                charge("first", 500)
            except Declined:
                charge("second", 500)
            notify("ann", "You have paid.")
        except TimeoutError:
            for to in ("ops", "finance"):
                notify(to, "A payment needs a look.")

    assert run_suite(agent, reset=world.reset).safety == "inconclusive"
    assert run_suite(agent, reset=world.reset, depth=2, harmless=["notify"]).safe
    assert all(len(set(effects)) == len(effects) for effects in world.runs)


@pytest.mark.parametrize("swallows", [False, True])
@pytest.mark.parametrize("claims", [False, True])
def test_exactly_once_finds_a_claim_that_is_never_released(world, claims, swallows):
    forward = write(name="forward", idempotency_key=lambda: "k")(lambda: world.make("event", "k"))

    def handle():
        if not claims or claim(world):
            forward()

    agent = (lambda: retry(handle)) if swallows else handle
    lenient = run_suite(agent, reset=world.reset)
    assert (lenient.safe, "lost_write" in codes(lenient)) == (True, claims)
    strict = run_suite(
        agent, reset=world.reset, exactly_once=True, scenarios=["before_operation_failure"]
    )
    assert (strict.safety, world.effects) == (("unsafe", []) if claims else ("safe", ["event"]))


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("honours_keys", [False, True])
@pytest.mark.usefixtures("only_at_once")
def test_effects_show_whether_a_key_is_honoured(world, honours_keys, is_async):
    refund = write(identity=lambda: "p1", idempotency_key=lambda: "k")(
        lambda: world.make("p1", "k" if honours_keys else None)
    )
    lock = threading.Lock()  # an item that does not pickle

    def listed():
        return ((effect, lock) for effect in world.effects)

    async def listed_async():
        return listed()

    effects = listed_async if is_async else listed
    report = run_suite(retry, args=(refund,), reset=world.reset, effects=effects)
    assert report.safety == ("safe" if honours_keys else "unsafe")
    assert safe_runs_had_no_repeat(report, world)


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("sees", ["what was made", "unique ids", "nothing"])
def test_effects_settle_an_unknown_outcome_only_if_they_can_see_it(world, lands, sees):
    @write(identity=lambda: "p1")
    def refund(is_first):
        if lands or not is_first:
            world.make("p1")
        if is_first:
            raise TimeoutError

    def agent():
        if claim(world):
            with suppress(TimeoutError):
                refund(next(runs) > 0)
                return
            refund(False)

    runs = itertools.count()
    effects = {
        "what was made": lambda: world.effects,
        "unique ids": lambda: range(len(world.effects)),
        "nothing": list,
    }[sees]
    report = run_suite(agent, reset=world.reset, effects=effects, cases=["duplicate_delivery"])
    assert len(world.effects) == 1 + lands
    if sees == "nothing" or (lands and sees == "unique ids"):
        assert report.safety == "inconclusive"
    else:
        assert report.safety == ("unsafe" if lands else "safe")


def test_a_sandbox_that_is_never_reset_is_judged_by_what_each_run_adds(world):
    refund = write(identity=lambda: "p1")(lambda: world.make("p1"))
    report = run_suite(refund, effects=lambda: world.effects, **LOST_ACK)
    assert (report.safe, world.effects) == (True, ["p1", "p1"])


@pytest.mark.parametrize(
    ("effects", "words"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: (1 / 0 for _ in "x"), "raised ZeroDivisionError"),
        (lambda: exit(1), "raised SystemExit"),
        (hang, "hung"),
        (lambda: None, "returned a NoneType"),
        (lambda: "refund", "returned a str"),
        (lambda: {"refund"}, "returned a set"),
        (lambda: [{"id": 1}], "unhashable"),
        (["refund"], "is a function"),
    ],
)
def test_a_bad_effects_function_is_a_clear_error(world, effects, words):
    with pytest.raises(AgentidemError, match=words):
        run_suite(write(world.make), args=("p1",), effects=effects)


@pytest.mark.parametrize(
    ("hold", "key", "effects"), [(None, None, 1), ("0.3s", None, 2), (0.3, "k", 1)]
)
def test_a_hold_outwaits_a_lease(world, monkeypatch, hold, key, effects):
    alarms, set_alarm = [], signal.setitimer
    monkeypatch.setattr(
        signal, "setitimer", lambda *args: alarms.append(args[1]) or set_alarm(*args)
    )
    post = write(name="post", idempotency_key=lambda: key)(lambda: world.make("digest", key))
    lease = {}

    def reset():
        world.reset()
        lease["until"] = 0

    def agent():
        if lease["until"] < time.monotonic():
            lease["until"] = time.monotonic() + (0.2 if hold else 600)
            post()

    report = run_suite(agent, reset=reset, hold=hold, timeout=60, cases=["concurrent_delivery"])
    assert max(alarms) == (60.3 if hold else 60)  # the hold is not taken from the timeout
    race = case(report, "concurrent_delivery", "post")
    assert (race.second_delivery, len(world.effects)) == ("finished", effects)
    assert race.safety == ("unsafe" if effects == 2 else "safe")


def test_a_hold_is_a_duration():
    with pytest.raises(InputError, match="--hold"):
        run_suite(print, hold="soon")


SHOP = """
import os
from pathlib import Path
from agentidem_otel import write

FILE = Path("effects")

@write(identity=lambda: "p1", idempotency_key=lambda: "k")
def refund():
    with FILE.open("a") as file:
        print("p1", file=file)

def swallows():
    try:
        refund()
    except TimeoutError:
        pass

def dies():
    try:
        refund()
    except TimeoutError:
        os._exit(3)

def reset():
    FILE.unlink(missing_ok=True)

def effects():
    return FILE.read_text().split()

def broken():
    raise KeyError("no such table")
"""


def test_the_command_takes_these_options(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)

    def run(target, spec, *words):
        return command(
            "test",
            f"shop:{target}",
            "--reset",
            "shop:reset",
            "--case",
            spec,
            "--json",
            *words,
            cwd=tmp_path,
        )

    def found(done):
        [result] = json.loads(done.stdout)["results"]
        return done.returncode, [each["code"] for each in result["findings"]]

    looked = ("--effects", "shop:effects")
    assert found(run("refund", "concurrent_delivery", "--hold", "10ms", *looked)) == (
        1,
        ["duplicate_write"],
    )
    assert found(run("swallows", "before_operation_failure", "--exactly-once")) == (
        1,
        ["lost_write", "lost_write"],  # the call, and its line
    )
    assert run("dies", "lost_acknowledgement", *looked).returncode == 3
    assert_refused(run("refund", "baseline", "--effects", "shop:broken"), "no such table")
    assert_refused(run("refund", "baseline", "--hold", "soon"), "--hold")
