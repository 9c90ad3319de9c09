"""Extra writes after a lost reply or in a redelivery: repeats, and notices that look like them."""

import itertools
import threading
from collections import Counter
from functools import partial

import pytest

import agentidem_analyzer
from agentidem_analyzer.outputs.text import coverage_of
from agentidem_otel import write

run_suite = partial(agentidem_analyzer.test_agent, error=TimeoutError)


def operation(world, name, effect=None, **options):
    """A write whose identity is all its arguments. With `effect`, each call makes that one."""

    @write(name=name, identity=lambda values: values, **options)
    def perform(values):
        world.make(effect or f"{name} {values}")

    return lambda **values: perform(values)


def falling_back(first_time, first, *then):
    def agent():
        if first_time():
            try:
                first()
            except TimeoutError:
                for each in then:
                    each()

    return agent


def repeated(world):
    return any(max(Counter(effects).values(), default=0) > 1 for effects in world.runs)


@pytest.mark.parametrize(
    ("lost", "values", "later", "others"),
    [
        ("pay", {"order": "o1", "card": "visa"}, "pay", {"order": "o1", "card": "amex"}),
        ("pay", {"order": "o1", "n": 1}, "pay", {"order": "o1", "n": 2, "via": "retry"}),
        ("add", {"rows": ["a", "b"]}, "add", {"rows": ["b"]}),
        ("bulk_add", {"rows": ["a", "b"]}, "add", {"row": "a"}),
        ("mail", {"to": ["a@x", "b@x"]}, "mail", {"to": ["b@x"]}),
        ("stripe_charge", {"order": "o1"}, "adyen_pay", {"ref": "o1", "account": "eu"}),
        ("charge", {"order": "o1"}, "use_backup", {"order": "o1", "reason": "timeout"}),
        ("twilio", {"to": "+1", "text": "hi"}, "vonage", {"number": "+1", "body": "hi"}),
    ],
)
def test_the_same_work_in_another_way_is_not_safe(world, first_time, lost, values, later, others):
    first = partial(operation(world, lost, "the work"), **values)
    second = partial(operation(world, later, "the work"), **others)
    report = run_suite(falling_back(first_time, first, second), reset=world.reset)
    assert (repeated(world), report.safety) == (True, "inconclusive")
    assert "identity_changed" in {each.cause for each in report.findings}
    assert all(run.safe for run in report.runs if run.case.spec.startswith("before_operation"))


def test_a_serial_id_that_is_also_in_the_body(world, first_time):
    place, ids = operation(world, "place", "the order"), itertools.count()

    def attempt():
        number = next(ids)
        place(id=f"ord-{number}", body={"sku": "s", "url": f"/orders/{number}"})

    assert not run_suite(falling_back(first_time, attempt, attempt), reset=world.reset).safe
    assert repeated(world)


@pytest.mark.parametrize(
    ("later", "values"),
    [
        ("mark_failed", {"order": "o1"}),
        ("open_ticket", {"order": "o1", "amount": 5}),
        ("dead_letter", {"order": "o1", "amount": 5}),
        ("refund", {"order": "o1", "amount": 5}),
        ("email_customer", {"order": "o1", "amount": 5}),
        ("shelve", {"order": "o1"}),
        ("charge", {"order": "o1", "status": "open"}),
    ],
)
def test_other_work_is_safe_and_named_as_an_assumption(world, first_time, later, values):
    charge = partial(operation(world, "charge"), order="o1", amount=5)
    agent = falling_back(first_time, charge, partial(operation(world, later), **values))
    report = run_suite(agent, reset=world.reset)
    assert (report.safe, repeated(world)) == (True, False)
    [said] = [each for each in report.assumptions if "after charge lost its reply" in each]
    assert later in said
    assert "--effects" in said
    checked = run_suite(agent, reset=world.reset, effects=lambda: world.effects)
    assert checked.safe
    assert not any("lost its reply" in each for each in checked.assumptions)


def test_another_card_after_voiding_the_first_is_safe(world, first_time):
    pay, void = (partial(operation(world, name), order="o1") for name in ("pay", "void"))
    agent = falling_back(first_time, partial(pay, card="a"), void, partial(pay, card="b"))
    assert run_suite(agent, reset=world.reset, scenarios=["lost_acknowledgement"]).safe


def test_going_on_to_the_next_item_is_safe(world, first_time):
    ship, orders = operation(world, "ship"), itertools.count()

    def agent():
        order = f"o{next(orders)}"
        for item in "abc" if first_time() else "":
            falling_back(lambda: True, partial(ship, order=order, item=item))()

    assert run_suite(agent, reset=world.reset).safe


@pytest.mark.parametrize(
    ("name", "usual", "redelivered", "is_safe"),
    [
        ("audit", "refunded", "duplicate_skipped", True),
        ("audit", "refunded", "nothing_to_do", True),
        ("mail", "Your refund is on its way.", "This was already refunded.", True),
        ("mail", "Your refund is on its way.", "We have sent the money back.", False),
        ("audit", "row_1", "row_2", False),
        ("audit", "refunded", "Refunded", False),
        ("pay", "visa", "amex", False),
    ],
)
def test_what_only_a_redelivery_writes(world, first_time, name, usual, redelivered, is_safe):
    refund, tell = operation(world, "refund"), operation(world, name)

    def agent():
        if is_first := first_time():
            refund(order="o1")
        tell(order="o1", what=usual if is_first else redelivered)

    report = run_suite(agent, reset=world.reset, scenarios=["duplicate_delivery"])
    assert report.safe is is_safe
    assert any("is a notice" in each for each in report.assumptions) is is_safe


def test_a_notice_may_share_the_other_arguments(world, first_time):
    @write(identity=lambda event: event, idempotency_key=lambda event: event)
    def audit(event, order):
        world.make(event, event)

    def agent():
        audit("handled" if first_time() else "duplicate", "o1")

    assert run_suite(agent, reset=world.reset).safe


@pytest.mark.parametrize(
    ("text", "is_safe"),
    [
        ("The provider is down, please look", True),
        ("Starting the refund after a timeout", False),
        ("The refund begins", False),
    ],
)
def test_a_second_alert_to_one_channel(world, first_time, text, is_safe):
    alert = write(name="alert")(lambda channel, text: world.make(text))
    refund = partial(operation(world, "refund"), order="o1")

    def agent():
        if first_time():
            alert("#ops", "Starting the refund")
            falling_back(lambda: True, refund, partial(alert, "#ops", text))()

    assert run_suite(agent, reset=world.reset).safe is is_safe


def test_a_heartbeat_left_by_an_error_is_told_how_to_end(world):
    stops = []

    def agent():
        stops.append(threading.Event())
        threading.Thread(target=stops[-1].wait, daemon=True).start()
        operation(world, "refund")(order="o1")
        stops[-1].set()

    report = run_suite(agent, reset=world.reset, scenarios=["lost_acknowledgement"])
    for stop in stops:
        stop.set()
    [left] = [each for each in report.findings if each.code == "unsettled_work"]
    assert "raised" in left.message
    assert "finally" in left.fix


@pytest.mark.parametrize(
    ("others", "words"), [([], "Covered 0 scenarios"), (["late_commit"], "Covered 1 scenario ")]
)
def test_a_scenario_with_no_case_is_not_counted_as_covered(world, others, words):
    agent = partial(operation(world, "refund"), order="o1")
    report = run_suite(agent, reset=world.reset, scenarios=["commit_failure", *others])
    assert coverage_of(report).startswith(words)
