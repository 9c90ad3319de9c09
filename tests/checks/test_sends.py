"""A write that is counted by its requests. tests/network does the same with real clients."""

import pytest

from agentidem_otel.contract.canonical import digest
from checks.notation import K, bounds, ids, listed
from support import codes, judge, op, request, sending

TWICE = [("duplicate_write", 2, 2)]
MAYBE_TWICE = [("possible_duplicate_write", 1, 2)]
ONCE = [("deduplicated_write", 1, 1)]
UNKNOWN = [("unknown_outcome", 0, 1)]

OK, REFUSED, UNANSWERED = {}, {"status": "FAILED"}, {"status": "UNKNOWN"}
FAULT = {"fault__scenario": "lost_acknowledgement"}
HIDDEN = {"observation": "LOST", **FAULT}
KEPT_BACK = {"status": "FAILED", "fault__scenario": "before_operation_failure"}
CUSTOMER, QUOTE = {"name": "POST /customers"}, {"name": "POST /quotes"}
BACKUP, LOOK, PUT = {"name": "POST /backup"}, {"name": "GET /refunds"}, {"name": "PUT /orders"}
RAISED = {"status": "UNKNOWN", "error": "OSError"}


def made(effect_id):
    return {"effect_id": effect_id}


def report(*calls, **options):
    """Each call is the keywords of a write, followed by those of each of its requests.

    The service is said to honour keys. test_key_evidence.py has those that are not.
    """
    spans = [each for write, *sends in calls for each in sending(op(**write), *sends)]
    return judge(*spans, trust_keys="*", **options)


def table(rows):
    """Parameters from names and rows, each of which is some calls and then the findings."""
    cases = [pytest.param(row[:-1], row[-1], id=name) for name, row in rows.items()]
    return pytest.mark.parametrize(("calls", "expected"), cases)


@table(
    {
        "a resend": ([OK, OK, OK], MAYBE_TWICE),
        "a resend with two ids": ([OK, made("a"), made("b")], TWICE),
        "a resend of a hidden success": ([OK, HIDDEN, OK], TWICE),
        "a resend that a fault made": ([OK, OK, FAULT], TWICE),
        "a resend that a rule names": ([OK, *[{"request__rule": "POST /refunds"}] * 2], TWICE),
        "a mail sent again": ([OK, *[{"name": "SMTP send"}] * 2], TWICE),
        "different requests": ([OK, OK, {"body": "b"}, CUSTOMER], []),
        "a changed resend after no reply": ([OK, UNANSWERED, {"body": "b"}], MAYBE_TWICE),
        "another name after no reply": ([OK, UNANSWERED, BACKUP], UNKNOWN),
        "a changed resend under its key": ([OK, HIDDEN | K, {"body": "b"} | K], ONCE),
        "the next item after a hidden success": ([OK, HIDDEN, {"body": "b"}], []),
        "the next item under another key": (
            [OK, HIDDEN | K, {"body": "b", "idempotency_key": "j"}],
            [],
        ),
        "two items under one key": ([OK, K, {"body": "b"} | K], []),
        "two calls": ([OK, OK], [OK, OK], TWICE),
        "a second call with a new timestamp": ([OK, OK], [OK, {"body": "b"}], TWICE),
        "changed requests keep their order": (
            [OK, K, {"body": "b", "idempotency_key": "j"}],
            [OK, {"body": "c"} | K, {"body": "d", "idempotency_key": "j"}],
            ONCE,
        ),
        "a changed request is not taken for one that is sent again": (
            [OK, K, {"body": "b", "idempotency_key": "j"}],
            [OK, {"body": "c", "idempotency_key": "j"}, K],
            ONCE,
        ),
        "a changed side request is known by its name": (
            [OK, made("a"), QUOTE | K],
            [OK, {"body": "b"} | made("b"), QUOTE | K],
            TWICE,
        ),
        "and two of them by their order": (
            [OK, made("a"), {"body": "b"} | made("b"), QUOTE | K],
            [OK, {"body": "c"} | made("a"), {"body": "d"} | made("b"), QUOTE | K],
            ONCE,
        ),
        "a second call does more": ([OK, K], [OK, K, BACKUP], ONCE),
        "a second call does more, after two": (
            [OK, K],
            [OK, K, CUSTOMER, BACKUP],
            ONCE,
        ),
        "a second call prepares something new": ([OK, K], [OK, CUSTOMER, K], ONCE),
        "a second call prepares, and goes elsewhere": ([OK, OK], [OK, CUSTOMER, BACKUP], TWICE),
        "a second call goes elsewhere": ([OK, OK], [OK, BACKUP], TWICE),
        "it replaces the last request that was not refused": (
            [OK, CUSTOMER, QUOTE, made("a"), {"name": "POST /mail"} | REFUSED],
            [OK, BACKUP | made("a")],
            ONCE,
        ),
        "elsewhere after a refused call": ([REFUSED, REFUSED], [OK, BACKUP], []),
        "a refused call between": ([OK, OK], [REFUSED, QUOTE | REFUSED], [OK, BACKUP], TWICE),
        "elsewhere after the call's reply was hidden": (
            [HIDDEN | {"error": "TimeoutError"}, OK],
            [OK, BACKUP],
            TWICE,
        ),
        "it resumes after an error": ([RAISED, CUSTOMER], [OK, OK], []),
        "it resumes after a fault": ([FAULT, CUSTOMER, KEPT_BACK], [OK, BACKUP], []),
        "it may fall back after a lost reply": ([RAISED, HIDDEN], [OK, BACKUP], MAYBE_TWICE),
        "it looks first, and resumes": ([RAISED, CUSTOMER | HIDDEN], [OK, LOOK, OK], []),
    }
)
def test_which_sends_repeat_each_other(calls, expected):
    assert bounds(report(*calls)) == expected


@table(
    {
        "a side request": ([OK, QUOTE, K], [OK, QUOTE, K], MAYBE_TWICE),
        "a side request with ids": ([OK, QUOTE | made("a"), K], [OK, QUOTE | made("b"), K], TWICE),
        "a side request with one id": ([OK, QUOTE, K], [OK, QUOTE | made("b"), K], MAYBE_TWICE),
        "the last is the main one": ([OK, QUOTE | K, OK], [OK, QUOTE | K, OK], TWICE),
        "that with the declared key is": ([K, K, QUOTE], [K, K, QUOTE], MAYBE_TWICE),
        "that with the declared id is": (
            [made("a"), made("a"), QUOTE],
            [made("a"), made("a"), QUOTE],
            MAYBE_TWICE,
        ),
        "the last of the call that got furthest is": (
            [RAISED, QUOTE],
            [OK, QUOTE, CUSTOMER, OK],
            MAYBE_TWICE,
        ),
        "a proven repeat is worse than three doubtful ones": (
            [OK, QUOTE, QUOTE, QUOTE, HIDDEN, OK],
            TWICE,
        ),
        "doubt is worse than a resend that was deduplicated": (
            [OK, K, K, K, QUOTE | UNANSWERED],
            UNKNOWN,
        ),
        "a failover to another server": (
            [RAISED, HIDDEN, {"server": "b"}],
            MAYBE_TWICE,
        ),
        "one id with a changed balance": (
            [OK, made("wallet") | {"request__reply_figures": "5"}],
            [OK, made("wallet") | {"request__reply_figures": "10"}],
            MAYBE_TWICE,
        ),
        "one id with the same balance": (
            *[[OK, made("wallet") | {"request__reply_figures": "5"}]] * 2,
            ONCE,
        ),
        "two ids with two balances": (
            [OK, made("a") | {"request__reply_figures": "5"}],
            [OK, made("b") | {"request__reply_figures": "10"}],
            TWICE,
        ),
    }
)
def test_a_repeat_needs_proof_unless_it_is_of_the_main_request(calls, expected):
    assert bounds(report(*calls)) == expected


@table(
    {
        "declared and sent": ([K, K], [K, K], ONCE),
        "sent and not declared": ([OK, K], [OK, K], ONCE),
        "declared and not sent": ([K, OK], [K, OK], TWICE),
        "another one is sent": (
            [K, {"idempotency_key": "a"}],
            [K, {"idempotency_key": "b"}],
            TWICE,
        ),
        "a call that sent nothing, under the key": ([K, K], [K], []),
        "that call came first": ([K], [K, K], [K, made("b")], TWICE),
        "a call that sent nothing, under another key": ([K, K], [{"idempotency_key": "j"}], TWICE),
        "a call that sent nothing, under no key": ([OK, OK], [OK], TWICE),
        "a call that sent nothing, after a refusal": ([K | REFUSED, K | REFUSED], [K], [OK], TWICE),
        "a call that only looked": ([OK, OK], [OK, LOOK], TWICE),
        "the service replayed": ([OK, OK], [OK, {"replayed": True}], ONCE),
        "the write says that it replayed": ([OK, OK], [{"replayed": True}, OK], ONCE),
        "either may say so": ([OK, OK], [made("a"), {"replayed": True}], ONCE),
        "its word is about the main request": (
            [OK, QUOTE | made("q1"), OK],
            [{"replayed": True}, QUOTE | made("q2"), OK],
            TWICE,
        ),
        "one declared id": ([made("a"), OK], [made("a"), OK], ONCE),
        "two declared ids": ([made("a"), K], [made("b"), K], TWICE),
        "an id in another spelling": (
            [RAISED, made("a")],
            [made("refund a"), made("a")],
            ONCE,
        ),
        "an id that only one reply shows": ([made("x"), made("a")], [made("x"), OK], ONCE),
        "one id declared for two things": ([made("x"), made("a")], [made("x"), made("b")], TWICE),
        "one id for two replies under one key": (
            [made("x"), K | made("a")],
            [made("x"), K | made("b")],
            ONCE,
        ),
        "the id is of the last resend": ([made("a"), UNANSWERED, OK], [made("a"), OK], MAYBE_TWICE),
        "the id is not of a refused resend": ([made("a"), OK, REFUSED], [made("a"), OK], ONCE),
        "the id is of the send that has it": ([made("a"), made("a"), made("b")], TWICE),
        "the id is of the main request, which has none": (
            *[[made("a"), QUOTE | K, OK]] * 2,
            ONCE,
        ),
        "the id may be of another request": (
            [made("x"), QUOTE | K, K | made("a")],
            [made("x"), QUOTE | K, K | made("b")],
            TWICE,
        ),
        "a result with an id shows success": ([made("a"), UNANSWERED], [made("b"), OK], TWICE),
        "an error with an id shows none": ([RAISED | made("a"), UNANSWERED], UNKNOWN),
    }
)
def test_keys_and_ids(calls, expected):
    assert bounds(report(*calls)) == expected


@pytest.mark.parametrize(("body", "expected"), [("a", ONCE), ("another", TWICE)])
def test_a_key_that_was_given_afterwards_counts_for_the_request_that_held_it(body, expected):
    write = K | {"key_sent_in": digest(f"POST /refunds {body}")}
    assert bounds(report([write, OK], [write, OK])) == expected


@pytest.mark.parametrize(
    ("declared", "on_the_request", "expected"),
    [(None, None, ONCE), (1, None, TWICE), (None, 1, TWICE), (100, 1, ONCE)],
)
def test_the_writes_key_lifetime_overrides_its_requests(declared, on_the_request, expected):
    call = [K | {"key_lifetime_seconds": declared}, K | {"key_lifetime_seconds": on_the_request}]
    assert bounds(report(call, call)) == expected


@table(
    {
        "failed_on denies the last request": ([REFUSED, OK], [OK, OK], []),
        "and an unanswered one": ([REFUSED, UNANSWERED], [OK, OK], []),
        "but not one before it": ([REFUSED, UNANSWERED, REFUSED], [OK, OK], MAYBE_TWICE),
        "nor the third from last": ([REFUSED, CUSTOMER | K, QUOTE | K, OK], [OK, OK], []),
        "nor one before a read": ([REFUSED, OK, LOOK], [OK, OK], TWICE),
        "nor a hidden success": ([REFUSED, HIDDEN], [OK, OK], TWICE),
        "a rollback undoes no request": ([REFUSED | {"transactional": True}, OK], [OK, OK], TWICE),
        "it returned, though refused": ([OK, REFUSED], [OK, OK], MAYBE_TWICE),
        "it returned, as the thing was there": ([OK, OK], [OK, REFUSED | {"http": 409}], []),
        "it returned, though a fault kept it back": ([OK, KEPT_BACK], [OK, OK], []),
        "it returned with no reply": ([OK, UNANSWERED], []),
        "it raised with no reply": ([RAISED, UNANSWERED], UNKNOWN),
        "it raised after a reply that said nothing": (
            [RAISED, UNANSWERED | {"status_basis": "unclassified"}],
            [],
        ),
        "it was rolled back with no reply": (
            [REFUSED | {"transactional": True}, UNANSWERED],
            UNKNOWN,
        ),
        "it raised after a refusal": ([RAISED, REFUSED], [OK, OK], []),
    }
)
def test_what_only_the_call_around_them_knows(calls, expected):
    assert bounds(report(*calls)) == expected


@table(
    {
        "the same again": ([OK, PUT], [OK, PUT], MAYBE_TWICE),
        "and again": ([OK, PUT], [OK, PUT], [OK, PUT], [("possible_duplicate_write", 1, 3)]),
        "another": ([OK, PUT], [OK, PUT | {"body": "b"}], TWICE),
        "marked idempotent": (*[[{"idempotent": True}, PUT]] * 2, ONCE),
        "kept back by a fault": ([RAISED, PUT | KEPT_BACK], [OK, PUT], []),
        "refused": ([RAISED, PUT | REFUSED], [OK, PUT], MAYBE_TWICE),
        "hidden by a fault": ([RAISED, PUT | HIDDEN], [OK, PUT], MAYBE_TWICE),
        "beside a call that posts": ([OK, PUT], [OK, OK], TWICE),
    }
)
def test_a_call_that_only_puts(calls, expected):
    assert bounds(report(*calls)) == expected


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ([[K, OK], [K, OK]], "key_not_sent"),
        ([[K, K], [K, OK]], "key_changed"),
        ([[OK, K], [OK, {"idempotency_key": "made up by the client"}]], "repeated_call"),
        ([[OK, K | HIDDEN, {"idempotency_key": "j"}]], "key_changed"),
        ([[OK, OK, {"fault__scenario": "duplicate_request"}]], "duplicate_request"),
        ([[HIDDEN, OK], [OK, OK]], "lost_acknowledgement"),
        ([[OK, HIDDEN, OK]], "lost_acknowledgement"),
        ([[OK, made("a"), made("b")]], "repeated_call"),
        ([[{"at": 0, "lasts": 9}, OK], [{"at": 1}, OK]], "race"),
        ([[{"at": 0, "lasts": 1}, OK], [{"at": 1}, OK]], "repeated_call"),
        (
            [
                [{"at": 0, "lasts": 9}, QUOTE | K | {"at": 1}, {"at": 2}],
                [{"at": 3}, QUOTE | K | {"at": 3}, {"at": 4}],
            ],
            "race",
        ),
        ([[OK, OK], [OK]], "repeated_call"),
    ],
)
def test_the_cause(calls, cause):
    assert [each.cause for each in report(*calls).findings] == [cause]


def test_a_single_send_is_listed_as_its_call_and_several_as_themselves():
    alone = sending(
        op(error="TimeoutError", at=0, **HIDDEN), {"at": 0.1, "lasts": 0.1, "http": 201}
    )
    refused = REFUSED | K | {"error": "HTTPError", "at": 2}
    several = sending(op(at=2, lasts=9), refused, made("b") | {"at": 3})
    [found] = judge(*alone, *several).findings
    assert listed(found) == ids(alone[0], *several[1:])
    shown = [(x.status, x.observation, x.error, x.fault) for x in found.operations]
    assert shown == [
        ("SUCCESS", "LOST", "TimeoutError", "lost_acknowledgement"),
        ("FAILED", "FAILED", "HTTPError", None),
        ("SUCCESS", "RECEIVED", None, None),
    ]
    first, second, third = found.operations
    assert (first.http_status, second.idempotency_key, third.effect_id) == (201, "k", "b")
    assert [each.end_us - each.start_us for each in found.operations] == [500_000] * 3


def test_a_lost_result_is_shown_on_each_send_that_was_not_refused():
    [found] = report([{"observation": "LOST"}, REFUSED, FAULT], [OK, OK]).findings
    shown = [(each.observation, each.fault) for each in found.operations]
    assert shown == [("FAILED", None), ("LOST", "lost_acknowledgement"), ("RECEIVED", None)]


def test_a_call_that_only_puts_is_told_how_to_say_so():
    [found] = report([OK, PUT], [OK, PUT]).findings
    assert "give it idempotent=True" in found.message


def test_a_key_on_the_wire_can_be_reused():
    def refund(identity, *sends):
        return sending(op(identity=identity), *sends)

    [found] = judge(*refund("p1", K), *refund("p2", K)).findings
    assert (found.code, "'k'" in found.message) == ("key_reused", True)
    assert codes(judge(*refund("p1", K, QUOTE), *refund("p2", K, QUOTE))) == []


def test_a_failed_call_with_no_identity_counts_if_a_request_of_it_may_have_landed():
    call = [REFUSED | {"identity": None}, UNANSWERED, REFUSED]
    assert codes(report(call)) == ["unknown_outcome"]
    assert codes(report(call, call)) == codes(report(call, [OK, OK])) == ["identity_missing"]


def test_an_unmarked_repeat_beside_a_marked_write_is_a_possible_duplicate():
    [found] = judge(op(), request(), request()).findings
    assert (found.code, found.operation) == ("possible_duplicate_write", "POST /refunds")
    for others in ([request()], [request(**K), request(**K)]):
        assert judge(op(), *others, trust_keys="*").findings == []
