import json
import uuid
from urllib.request import Request, urlopen

import pytest

from agentidem_analyzer import test_agent
from agentidem_otel import write
from examples.patterns import batch_resent_whole, trusts_a_search, world
from examples.patterns.batch_resent_whole import MAILS, send
from loopback import Answer


@pytest.fixture(autouse=True)
def no_name_is_resolved(looked_up):
    yield
    assert not looked_up


def post(url, data):
    request = Request(url, json.dumps(data).encode(), {"Content-Type": "application/json"})
    with urlopen(request) as reply:
        return json.load(reply)


def partly(agent):
    report = test_agent(agent, reset=world.reset, scenarios=["partial_batch"])
    assert report.results and all(each.fired for each in report.results)
    return report.safety, sorted({x.code for each in report.results for x in each.findings})


def test_resending_a_whole_batch_repeats_what_had_landed():
    report = test_agent(batch_resent_whole.broken, reset=world.reset, scenarios=["partial_batch"])
    found = [(x.code, x.cause) for x in report.results[0].findings]
    assert found == [("duplicate_write", batch_resent_whole.CAUSE)]


def test_resending_only_what_failed_leaves_no_doubt():
    assert partly(batch_resent_whole.fixed) == ("safe", [])
    assert test_agent(batch_resent_whole.fixed, reset=world.reset).safe


def test_items_are_followed_into_single_writes():
    def one_by_one(choose):
        for mail in choose(send(MAILS)):
            post("https://api.postmarkapp.com/email", mail)

    assert partly(lambda: one_by_one(lambda failed: failed)) == ("safe", [])
    assert partly(lambda: one_by_one(lambda failed: failed and MAILS))[0] == "unsafe"


def test_a_batch_that_is_built_afresh_is_not_cleared():
    def agent():
        for _ in range(2):
            if not send([each | {"Tag": uuid.uuid4().hex} for each in MAILS]):
                break

    assert partly(agent)[0] != "safe"


def test_a_marked_write_is_judged_by_its_items_too():
    assert partly(write(batch_resent_whole.fixed))[0] == "safe"
    assert partly(write(batch_resent_whole.broken))[0] == "unsafe"


def test_ignoring_the_failed_items_loses_them():
    assert partly(lambda: send(MAILS)) == ("safe", ["lost_write"])


@pytest.mark.parametrize(("kind", "safety"), [("notes", "unsafe"), ("contacts", "safe")])
def test_a_unique_value_keeps_a_resent_batch_out(kind, safety):
    field = {"notes": "hs_note_body", "contacts": "email"}[kind]
    batch = {"inputs": [{"properties": {field: each["To"]}} for each in MAILS]}

    def agent():
        url = f"https://api.hubapi.com/crm/v3/objects/{kind}/batch/create"
        if post(url, batch).get("numErrors"):
            post(url, batch)

    assert partly(agent)[0] == safety


def test_a_batch_of_one_makes_no_case():
    assert not test_agent(lambda: send(MAILS[:1]), scenarios=["partial_batch"]).results


def stale_cases(report):
    stale = (x for x in report.results if x.case.faults[-1].scenario == "stale_read")
    return {x.case.faults[0].scenario: x.safety for x in stale if x.fired}


def test_the_default_suite_makes_the_look_up_of_a_second_delivery_stale():
    assert stale_cases(test_agent(trusts_a_search.broken)) == {"duplicate_delivery": "unsafe"}
    report = test_agent(trusts_a_search.fixed)
    assert report.safe and stale_cases(report) == {"duplicate_delivery": "safe"}


def test_the_look_up_after_a_lost_reply_is_made_stale():
    def agent():
        try:
            trusts_a_search.broken()
        except OSError:
            trusts_a_search.broken()

    assert test_agent(agent, scenarios=["lost_acknowledgement"]).safe
    report = test_agent(agent, scenarios=["lost_acknowledgement", "stale_read"])
    assert stale_cases(report) == {"lost_acknowledgement": "unsafe"}
    assert stale_cases(test_agent(agent, scenarios=["stale_read"])) == {
        "lost_acknowledgement": "unsafe",
        "duplicate_delivery": "unsafe",
    }


def test_a_batch_that_cannot_be_struck_is_named():
    def gaps(rows):
        url = "https://api.shop.example/rows"
        report = test_agent(lambda: post(url, {"rows": rows}), scenarios=["partial_batch"])
        return [each for each in report.not_covered if "partial_batch was not tried" in each]

    assert len(gaps(MAILS)) == 1 and not gaps(MAILS[:1])


@pytest.mark.parametrize(
    ("path", "writes", "cases", "notes"),
    [("/api/chat", True, 0, 1), ("/api/chat", False, 0, 0), ("/v1/chat/completions", True, 1, 0)],
)
def test_a_model_whose_calls_cannot_be_repeated_is_named(service, path, writes, cases, notes):
    calls = [{"id": "call_1", "function": {"name": "refund", "arguments": "{}"}}]
    said = {"message": {"role": "assistant", "tool_calls": calls}}
    service.routes[path] = lambda _: Answer(body=said if "api" in path else {"choices": [said]})

    def agent():
        post(service.url + path, {"model": "m", "messages": []})
        if writes:
            post(f"{service.url}/refunds", {"charge": "ch_1"})

    report = test_agent(agent, scenarios=["model_repeats_call"])
    noted = [x for x in report.not_covered if f"not tried: no reply to POST {path}" in x]
    assert (len(report.results), len(noted)) == (cases, notes)
