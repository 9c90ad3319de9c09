"""`analyze` on the spans of real requests, against what the service recorded."""

import uuid
from contextlib import nullcontext, suppress

import httpx
import pytest

from agentidem_analyzer import analyze, at_most_once
from agentidem_otel import (
    annotate,
    instrument_clients,
    invocation,
    read,
    uninstrument_clients,
    write,
)
from loopback import Answer, Service
from support import codes, ours, python


@pytest.fixture
def post(service, spans):
    instrument_clients(write=())
    with httpx.Client(base_url=service.url) as client:

        def send(path="/refunds", body=None, key=None, method="POST"):
            headers = {"Idempotency-Key": key} if key else {}
            reply = client.request(method, path, json=body or {"charge": "c"}, headers=headers)
            return reply.raise_for_status().json()

        yield send
    uninstrument_clients()


def retried(action, *args, **kwargs):
    with suppress(httpx.HTTPError):
        return action(*args, **kwargs)
    return action(*args, **kwargs)


def marked(body, **options):
    return write(name="refund", identity=lambda: "c", **options)(body)


def statuses(spans):
    writes = [ours(each) for each in spans() if each.name == "refund"]
    return [(each["status"], each["observation"]) for each in writes]


def test_a_resend_inside_a_write_is_another_attempt(service, post, spans):
    service.spoil += ["drop"]
    marked(lambda: retried(post))()
    [found] = analyze(spans()).findings
    assert len(service.effects) == 2
    assert (found.code, found.operation, found.attempts) == (
        "possible_duplicate_write",
        "refund",
        2,
    )
    assert [each.request for each in found.operations] == ["POST /refunds"] * 2


def test_an_error_after_an_accepted_request_is_a_lost_success(service, post, spans):
    def body():
        post()
        raise ValueError("the app's own")

    for _ in range(2):
        with suppress(ValueError):
            marked(body)()
    assert statuses(spans) == [("SUCCESS", "LOST")] * 2
    assert (len(service.effects), analyze(spans()).safety) == (2, "unsafe")


def test_a_refusal_after_an_unanswered_request_proves_nothing(service, post, spans):
    service.spoil += ["drop", 402]
    with suppress(httpx.HTTPError):
        marked(lambda: retried(post))()
    assert statuses(spans) == [("UNKNOWN", "LOST")]


def test_failed_on_speaks_only_of_the_last_request(service, post, spans):
    service.spoil += [None, 402]
    checkout = marked(lambda: [post("/customers"), post()], failed_on=httpx.HTTPStatusError)
    retried(checkout)
    assert [path for path, _ in service.effects] == ["/customers", "/customers", "/refunds"]
    assert analyze(spans()).safety == "unsafe"


def test_different_requests_of_one_write_are_not_repeats(service, post, spans):
    marked(lambda: [post("/items", {"n": n}) for n in range(3)] + [post()])()
    report = analyze(spans())
    assert (len(service.effects), report.safety, report.counts.writes) == (4, "safe", 1)


def test_a_write_that_resumes_after_its_finished_step_is_safe(service, post, spans):
    service.spoil += [None, 429]
    left = ["/customers", "/charges"]

    def body():
        while left:
            post(left[0])
            left.pop(0)

    retried(marked(body))
    assert (len(service.effects), analyze(spans()).safety) == (2, "safe")


def test_a_second_call_is_a_repeat_whatever_it_sends(service, post, spans):
    for path, stamp in [("/refunds", 1), ("/refunds", 2), ("/backup/refunds", 3)]:
        marked(lambda path=path, stamp=stamp: post(path, {"at": stamp}))()
    [found] = analyze(spans()).findings
    assert (found.code, found.effects.least) == ("duplicate_write", len(service.effects))


@pytest.mark.parametrize("on_the_wire", [lambda: None, lambda: uuid.uuid4().hex])
def test_a_declared_key_that_is_not_sent_joins_nothing(service, post, spans, on_the_wire):
    refund = marked(lambda: post(key=on_the_wire()), idempotency_key=lambda: "refund:c")
    refund(), refund()
    [found] = analyze(spans()).findings
    assert (len(service.effects), found.code, found.cause) == (2, "duplicate_write", "key_not_sent")


@pytest.mark.parametrize("declared", ["before", "after", "derived", "never"])
def test_the_key_on_the_wire_counts_once_its_host_is_trusted(service, post, spans, declared):
    service.gives_ids = False
    service.routes["/by_ref"] = lambda got: service.perform(got, "the ref") and Answer(body={})

    def body():
        if declared in ("before", "after"):
            post("/by_ref", {"ref": "refund:c"})
        else:
            post(key="shop/refund:c")
        if declared == "after":
            annotate(idempotency_key="refund:c")

    key = (lambda: "refund:c") if declared in ("before", "derived") else None
    refund = marked(body, idempotency_key=key)
    refund(), refund()
    assert [each.cause for each in analyze(spans()).findings] == ["key_unproven"]
    report = analyze(spans(), trust_keys=["127.0.0.1"])
    assert (len(service.effects), codes(report)) == (1, ["deduplicated_write"])
    assert any("honours the key of POST" in each for each in report.assumptions)


def test_a_key_that_the_service_ignores_shows_in_the_replies(service, post, spans):
    service.honours_keys = False
    refund = marked(lambda: post(key="k"), idempotency_key=lambda: "k")
    refund(), refund()
    assert [each.cause for each in analyze(spans()).findings] == ["key_ignored"]


def test_one_undeclared_key_on_two_writes_is_reused(service, post, spans):
    refund = write(name="refund", identity=lambda charge: charge)(
        lambda charge: post(body={"charge": charge}, key="constant")
    )
    refund("a"), refund("b")
    assert (len(service.effects), codes(analyze(spans()))) == (1, ["key_reused"])


def test_an_effect_id_in_another_spelling_is_the_same_effect(service, post, spans):
    refund = marked(lambda: post(key="k"), effect_id=lambda reply: f"refund {reply['id']}")
    unparsed = marked(lambda: post(key="k")["absent"])
    with suppress(KeyError):
        unparsed()
    refund()
    assert (len(service.effects), analyze(spans()).safety) == (1, "safe")


def test_a_side_request_without_ids_is_only_doubt(service, post, spans):
    service.routes["/quote"] = lambda _: Answer(body={"price": 3})
    refund = marked(lambda: [post("/quote"), post(key="k")], idempotency_key=lambda: "k")
    refund(), refund()
    [found] = analyze(spans()).findings
    assert found.code == "possible_duplicate_write"
    assert "--read 'POST /quote'" in found.message
    assert analyze(spans(), read=["POST /quote"]).safe


def test_a_write_whose_request_is_refused_may_still_act_unseen(service, post, spans):
    service.routes["/webhook"] = lambda _: Answer(401)
    rows = []

    def body():
        rows.append("c")
        with suppress(httpx.HTTPError):
            post("/webhook")

    marked(body)()
    assert analyze(spans()).safe
    marked(body)()
    assert (len(rows), analyze(spans()).safety) == (2, "inconclusive")


def test_a_write_that_only_puts_is_doubt_until_it_is_marked(post, spans):
    for _ in range(2):
        marked(lambda: post("/orders/1", method="PUT"))()
    [found] = analyze(spans()).findings
    assert (found.code, "idempotent=True" in found.message) == ("possible_duplicate_write", True)


def test_inside_a_read_every_request_reads(service, post, spans):
    look = read(lambda: post("/quotes"))
    with invocation():
        look(), look()
    assert (len(service.got), analyze(spans()).findings) == (2, [])


@pytest.mark.parametrize(
    ("gives_ids", "rules", "code"),
    [
        (True, [], "duplicate_write"),
        (False, [], "possible_duplicate_write"),
        (False, ["POST /refunds"], "duplicate_write"),
    ],
)
def test_an_unmarked_repeat_needs_proof_or_a_rule(service, post, spans, gives_ids, rules, code):
    service.gives_ids = gives_ids
    post(), post()
    [found] = analyze(spans(), write=rules).findings
    assert (found.code, found.operation) == (code, "POST /refunds")
    assert ("--write 'POST /refunds';" in found.message) == code.startswith("possible")
    assert found.source.file == __file__
    assert (
        analyze(spans(), invariants=[at_most_once("POST /refunds")]).invariants[0].outcome
        != "passed"
    )


@pytest.mark.parametrize("gives_ids", [True, False])
def test_beside_a_marked_write_an_unmarked_repeat_is_doubt(service, post, spans, gives_ids):
    service.gives_ids = gives_ids
    marked(post)()
    post("/audit"), post("/audit"), post("/once")
    [found] = analyze(spans()).findings
    assert [path for path, _ in service.effects].count("/audit") == 2
    assert (found.code, found.operation) == ("possible_duplicate_write", "POST /audit")
    assert "--read 'POST /audit'" in found.message
    assert analyze(spans(), read=["POST /audit"]).safe
    assert analyze(spans(), write=["POST /audit"]).safety == "unsafe"


@pytest.mark.parametrize("knows", ["the hook", "a capture", "nobody"])
def test_a_rules_field_needs_the_hook_or_a_capture(post, spans, monkeypatch, knows):
    rule = ["POST /refunds:charge"]
    instrument_clients(write=rule if knows == "the hook" else ())
    monkeypatch.setenv("AGENTIDEM_CAPTURE", str(knows == "a capture"))
    post(body={"charge": "c", "at": 1}), post(body={"charge": "c", "at": 2})
    [found] = analyze(spans(), write=rule).findings
    expected = ("unmatched_rule", None) if knows == "nobody" else ("duplicate_write", "c")
    assert (found.code, found.identity) == expected


def test_a_path_rule_needs_no_body(post, spans):
    for payment, note in [("p_1", "a"), ("p_2", "a"), ("p_1", "b")]:
        post(f"/payments/{payment}/refund", {"note": note})
    [found] = analyze(spans(), write=["POST /payments/{payment}/refund"]).findings
    assert (found.code, found.identity) == ("duplicate_write", "p_1")


def test_a_rule_that_matches_no_request_is_a_warning(post, spans):
    post()
    [found] = analyze(spans(), write=["POST /refund"]).findings
    assert (found.severity, "POST /refunds" in found.message) == ("WARNING", True)


@pytest.mark.parametrize(("first", "safety"), [(None, "safe"), ("drop", "inconclusive")])
def test_another_server_is_a_subscriber_or_a_failover(service, post, spans, first, safety):
    other = Service()
    service.spoil += [first]
    with invocation():
        for each in (service, other):
            with suppress(httpx.HTTPError):
                post(f"{each.url}/hook")
    other.close()
    assert analyze(spans()).safety == safety


@pytest.mark.parametrize("sealed", [True, False])
def test_a_lost_request_span_is_noticed(service, post, spans, sealed):
    with invocation() if sealed else nullcontext():
        marked(lambda: [post(), post()])()
    if not sealed:
        post("/later")  # a gap shows only once the ledger has gone past it
    resend = [each for each in spans() if each.name == "POST /refunds"][1]
    kept = [each for each in spans() if each is not resend]
    assert "incomplete_evidence" in codes(analyze(kept))


def test_requests_leave_the_indexes_of_operations_alone_and_model_calls_are_counted(
    service, post, spans
):
    service.routes["/v1/chat/completions"] = lambda _: Answer(body={"id": uuid.uuid4().hex})
    with invocation():
        post("/v1/chat/completions"), marked(post)(), post("/v1/chat/completions")
    assert [ours(x)["index"] for x in spans() if "index" in ours(x)] == [0]
    report = analyze(spans(), spans())
    assert (report.safety, report.model_calls) == ("safe", 2)
    assert report.counts.operations == 1


def test_a_killed_request_leaves_a_start_record(service, tmp_path):
    journal = tmp_path / "spans.jsonl"
    source = f"""
import os, httpcore, httpx
from agentidem_otel import configure
configure(file={str(journal)!r}, clients=True)
httpx.post("{service.url}/refunds", json={{"charge": "c"}})
httpcore.HTTP11Connection._receive_response_headers = lambda *_, **__: os._exit(9)
httpx.post("{service.url}/refunds", json={{"charge": "c"}})
"""
    assert python("-c", source).returncode == 9
    assert codes(analyze(journal)) == ["possible_duplicate_write"]


@pytest.mark.parametrize(
    ("events", "rules", "expected"),
    [
        (["m1", "m2"], [], "possible_duplicate_write"),
        (["m1", "m2"], ["POST /refunds"], "duplicate_write"),
        (["m1", "m2", "m2"], [], "duplicate_write"),
        (["m1", None], [], "duplicate_write"),
    ],
)
def test_two_events_may_mean_the_same_request(service, post, spans, events, rules, expected):
    for event in events:
        with invocation(delivery_id=event):
            post()
    assert len(service.effects) == len(events)
    assert codes(analyze(spans(), write=rules)) == [expected]
