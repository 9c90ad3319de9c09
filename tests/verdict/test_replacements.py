"""A write that follows a lost reply: the same work done in another way, or other work."""

import pytest

from support import codes, op
from verdict.notation import LOST_ACK, bounds, delivery, does, lost, result, says, verdict

REPEAT, ASSUMED, UNRELATED = "a possible repeat", "taken for other work", "not mentioned"
ORDER = {"order": "o1"}
CHARGE = {"order": "o1", "amount": 5}
VISA, AMEX = ORDER | {"card": "visa"}, ORDER | {"card": "amex"}
LOST = {"make": lost}


def taken_as(usual, spans, spec=LOST_ACK, **more):
    got = verdict(spec, *spans, baseline=verdict("baseline", *usual), **more)
    is_doubted = "possible_duplicate_write" in codes(got.result)
    is_assumed = says(got.assumptions, "lost its reply")
    assert not (is_doubted and is_assumed)
    return REPEAT if is_doubted else ASSUMED if is_assumed else UNRELATED


def after_losing(first, *then):
    """Each write is as in `delivery`. The baseline makes only the first."""
    name, values, *more = first
    return taken_as(delivery(0, first), delivery(1, (name, values, LOST | dict(*more)), *then))


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        (VISA, AMEX, REPEAT),
        (VISA, {"order": "O1", "card": "amex"}, REPEAT),
        ({"rows": ["a", "b"]}, {"rows": ["b"]}, REPEAT),
        (VISA, AMEX | {"reason": "timeout"}, REPEAT),
        (VISA, AMEX | {"why": {"causeList": ["it", "failed"]}}, REPEAT),
        (VISA, {"order": "o2", "card": "amex"}, ASSUMED),
        (VISA, ORDER | {"card": "failed"}, ASSUMED),
        (VISA, ORDER | {"card": "skipped"}, ASSUMED),
        (VISA, AMEX | {"status": "open"}, ASSUMED),
        (VISA, AMEX | {"status": {"of": {"card": "open"}}}, REPEAT),
        (VISA, AMEX | {"recipients": ["ann"]}, ASSUMED),
        (VISA, AMEX | {"who": "ann@example.com"}, ASSUMED),
        (VISA, AMEX | {"where": "#ops"}, ASSUMED),
    ],
)
def test_the_same_operation(first, then, expected):
    assert after_losing(("pay", first), ("pay", then)) == expected


@pytest.mark.parametrize(
    ("first", "then", "values", "expected"),
    [
        ("bulk_add", "add", ORDER, REPEAT),
        ("add", "add_one", ORDER, REPEAT),
        ("add", "use_backup", ORDER, REPEAT),
        ("ups_ship", "dhlShip", ORDER, REPEAT),
        ("stripe_charge", "adyen_pay", ORDER, REPEAT),
        ("mail_ann", "sms_bob", ORDER, REPEAT),
        ("log_a", "log_a_again", ORDER, REPEAT),
        ("stripe", "adyen", CHARGE, REPEAT),
        ("stripe", "adyen", CHARGE | {"account": "eu"}, ASSUMED),
        ("stripe", "adyen", ORDER, ASSUMED),
        ("charge", "shelve", ORDER, ASSUMED),
        ("shelve", "charge", ORDER, ASSUMED),
        ("charge", "ship", ORDER, ASSUMED),
        ("charge", "charge_failed", CHARGE, ASSUMED),
        ("charge", "skip_charge", CHARGE, ASSUMED),
        ("charge", "void_charge", CHARGE, ASSUMED),
        ("charge", "record_charge", CHARGE, ASSUMED),
        ("charge", "email_charge", CHARGE, ASSUMED),
        ("charge", "backup_charge", CHARGE | {"to": "bob"}, ASSUMED),
        ("charge", "backup_charge", {"order": "o2"}, UNRELATED),
    ],
)
def test_another_operation(first, then, values, expected):
    assert after_losing((first, CHARGE), (then, values)) == expected


def test_the_same_sentence_by_another_route_is_a_repeat_whoever_it_is_addressed_to():
    mail = ("mail", {"to": "ann@example.com", "text": "It is done"})
    assert after_losing(mail, ("sms", {"to": "+1", "text": "It is done"})) == REPEAT


def test_with_no_arguments_the_identity_gives_the_values():
    bare = {"arguments": None}
    assert after_losing(("pay", VISA, bare), ("pay", AMEX, bare)) == REPEAT
    hidden = [{"identity": "r1"}, {"identity": "r2"}]
    assert after_losing(("stripe", CHARGE, hidden[0]), ("adyen", CHARGE, hidden[1])) == REPEAT


@pytest.mark.parametrize(
    ("first", "then", "values", "expected"),
    [
        ({"effect_id": "e1"}, {"effect_id": "e1"}, ORDER, ASSUMED),
        ({"effect_id": "e1"}, {"effect_id": "e2"}, ORDER, REPEAT),
        ({"idempotent": True}, {"idempotent": True}, ORDER, ASSUMED),
        ({"idempotent": True}, {"idempotent": True}, AMEX, REPEAT),
        ({"idempotent": True}, {}, ORDER, REPEAT),
        ({}, {"idempotent": True}, ORDER, REPEAT),
    ],
)
def test_one_effect_id_or_an_upsert_of_the_same_values_is_no_repeat(first, then, values, expected):
    assert after_losing(("bulk_add", VISA, first), ("add", values, then)) == expected


def test_the_finding_is_about_the_later_operation_and_is_made_once():
    spans = [does("bulk_add", {"rows": ["a", "b"]}, lost), *(does("add", [x]) for x in "ab")]
    baseline = verdict("baseline", does("bulk_add", {"rows": ["a", "b"]}))
    [found] = result(LOST_ACK, *spans, baseline=baseline, environment="ci").findings
    assert (found.operation, found.cause, bounds(found)) == ("add", "identity_changed", (1, 2))
    assert [each.name for each in found.operations] == ["bulk_add", "add"]
    assert (found.identity, found.environment) == (None, None)
    assert "same idempotency key" in found.fix


def test_the_assumption_names_both_operations():
    def assumptions(then, values):
        spans = [does("charge", CHARGE, lost), does(then, values)]
        baseline = verdict("baseline", does("charge", CHARGE))
        return verdict(LOST_ACK, *spans, baseline=baseline).assumptions[-1]

    assert assumptions("shelve", ORDER).startswith("shelve, made after charge lost its reply")
    assert assumptions("charge", {"order": "o2"}).startswith("A further charge, made after")
    assert "--effects" in assumptions("shelve", ORDER)


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (("void", ORDER), ASSUMED),
        (("void", ORDER, {"status": "UNKNOWN"}), REPEAT),
        (("void", {"order": "o2"}), REPEAT),
        (("note", ORDER), REPEAT),
    ],
)
def test_another_card_is_fine_once_the_first_is_surely_voided(between, expected):
    spans = delivery(1, ("pay", VISA, LOST), between, ("pay", AMEX))
    got = result(LOST_ACK, *spans, baseline=verdict("baseline", does("pay", VISA)))
    assert any(each.operation == "pay" for each in got.findings) is (expected == REPEAT)


@pytest.mark.parametrize("place", [0, 2], ids=["before both", "after both"])
def test_a_void_counts_only_between_the_two(place):
    writes = [("pay", VISA, LOST), ("pay", AMEX)]
    writes.insert(place, ("void", ORDER))
    baseline = verdict("baseline", does("pay", VISA))
    assert not result(LOST_ACK, *delivery(1, *writes), baseline=baseline).safe


def test_a_refund_does_not_undo_a_refund():
    spans = delivery(1, ("refund", VISA, LOST), ("note_refund", ORDER), ("refund", AMEX))
    assert not result(LOST_ACK, *spans, baseline=verdict("baseline", does("refund", VISA))).safe


@pytest.mark.parametrize(
    ("writes", "expected"),
    [
        ([("pay", VISA), ("pay", AMEX)], UNRELATED),
        ([("pay", AMEX), ("pay", VISA, LOST)], UNRELATED),
        ([("pay", VISA, {"status": "FAILED"}), ("pay", AMEX)], UNRELATED),
        ([("pay", VISA, {"status": "UNKNOWN", "observation": "RECEIVED"}), ("pay", AMEX)], REPEAT),
        ([("lock", [1]), ("note", [2]), ("pay", VISA, LOST), ("pay", AMEX)], REPEAT),
    ],
)
def test_only_what_follows_an_unanswered_write_is_compared(writes, expected):
    assert taken_as([does("pay", VISA)], delivery(1, *writes)) == expected


def test_a_retry_that_was_answered_ends_the_doubt():
    key = {"idempotency_key": "k"}
    first, retry, other = ("pay", VISA, LOST | key), ("pay", VISA, key), ("pay", AMEX)
    assert taken_as([does("pay", VISA)], delivery(1, first, retry, other)) == UNRELATED
    assert taken_as([does("pay", VISA)], delivery(1, first, other, retry)) == REPEAT


def test_a_redelivery_repeats_only_an_operation_that_is_named_alike():
    def redelivered(then, **more):
        spans = [*delivery(1, ("charge", CHARGE, LOST)), *delivery(2, (then, CHARGE, more))]
        return taken_as([does("charge", CHARGE)], spans)

    assert (redelivered("backup_charge"), redelivered("adyen")) == (REPEAT, ASSUMED)
    assert redelivered("backup_charge", invocation__delivery_id="another message") == UNRELATED


def test_what_the_baseline_does_too_is_no_replacement():
    def shipped(order, items, make=op):
        first, *rest = items
        head = does("ship", {"order": order, "item": first}, make)
        return [head, *(does("ship", {"order": order, "item": each}) for each in rest)]

    assert taken_as(shipped("o1", "ab"), shipped("o1", "ab", lost)) == UNRELATED
    # An order's id may be made afresh for each run.
    assert taken_as(shipped("o1", "ab"), shipped("o2", "ab", lost)) == UNRELATED
    assert taken_as(shipped("o1", "ab"), shipped("o2", "abc", lost)) == REPEAT
    others = [does("ship", {"order": "o9", "item": each}) for each in "xy"]
    assert taken_as([*shipped("o1", "a"), *others], shipped("o1", "ab", lost)) == REPEAT


def test_a_batch_that_is_split_into_a_write_which_the_baseline_makes_once():
    usual = [does("add", {"row": "a", "table": "t"}), does("bulk_add", {"rows": ["a", "b"]})]
    again = [does("add", {"row": "a", "table": "t"}), does("bulk_add", {"rows": ["a", "b"]}, lost)]
    assert taken_as(usual, [*again, does("add", {"row": "a"})]) == REPEAT
    usual = [does("bulk_add", {"rows": ["a", "b"]}), does("add", {"row": "a"})]
    other_words = [does("bulk_add", {"rows": ["a", "b"]}, lost), does("add", ["a"])]
    assert taken_as(usual, other_words) == UNRELATED


def test_calls_that_a_safe_parent_made_too_are_meant():
    def both(make):
        return [does("look_up", [1], lost), does("pay", VISA, make), does("pay", AMEX)]

    parent = result(LOST_ACK, *both(op))
    usual, spec = [does("pay", VISA)], f"{LOST_ACK}+{LOST_ACK}"
    assert taken_as(usual, both(lost), spec, parent=parent) == ASSUMED
    assert taken_as(usual, both(lost), spec, parent=result("baseline", *both(op))) == REPEAT
    unsafe = result(LOST_ACK, *both(op), op(), op())
    assert taken_as(usual, both(lost), spec, parent=unsafe) == REPEAT


def test_a_write_that_began_with_the_lost_one_does_not_follow_it():
    spans = delivery(1, ("pay", VISA, LOST | {"at": 1}), ("pay", AMEX, {"at": 1}))
    assert taken_as([does("pay", VISA)], spans) == UNRELATED


@pytest.mark.parametrize("at", [1, 3])
def test_a_void_that_began_with_either_of_the_two_is_not_between_them(at):
    writes = [
        ("pay", VISA, LOST | {"at": 1}),
        ("void", ORDER, {"at": at}),
        ("pay", AMEX, {"at": 3}),
    ]
    baseline = verdict("baseline", does("pay", VISA))
    assert not result(LOST_ACK, *delivery(1, *writes), baseline=baseline).safe
