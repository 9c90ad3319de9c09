import json
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from agentidem_analyzer.world.stand_in.services import FOLDER, Services, routes_of
from agentidem_analyzer.world.stand_in.templates import filled, fresh_values
from stand_in_requests import ask

REFUNDS, ISSUES = "api.stripe.com/v1/refunds", "api.github.com/repos/acme/shop/issues"


@pytest.fixture
def call():
    services = Services()
    return lambda *request: ask(services, *request)


def data(given):
    return json.loads(given.reply.body)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.toml")), ids=lambda each: each.stem)
def test_each_file_belongs_to_an_entry_and_its_templates_can_be_filled(path):
    assert not re.search(r'livemode"\s*:\s*true', path.read_text())
    assert any(each.action == "create" for each in routes_of(path.stem))
    for route in routes_of(path.stem):
        forms = (route.partial, route.repeat, route.mismatch, route.missing)
        texts = [route.shape, route.each, route.change, route.partial.get("each")]
        texts += [each.get("reply") for each in forms]
        texts += [route.reply] * ("content-type" not in route.headers)
        for text in filter(None, texts):
            json.dumps(filled(json.loads(text), {"new": fresh_values(1)}))
        for terms in route.filters.values():
            for expression, test in terms.items() if isinstance(terms, dict) else ():
                assert not test or "v" in re.compile(expression).groupindex


def test_a_look_up_in_slacks_directory_is_a_guess_only_after_a_write_that_was_missed(call):
    def is_a_guess(look_up):
        return call("GET", f"slack.com/api/{look_up}").is_a_guess

    for method in ("assistant.threads.setStatus", "chat.startStream"):
        assert data(call("POST", f"slack.com/api/{method}", {"channel": "C1"}))["ok"]
    assert not is_a_guess("users.info?user=U1") and not is_a_guess("conversations.info?channel=C1")
    assert call("POST", "slack.com/api/conversations.setTopic", {"channel": "C1"}) is None
    assert is_a_guess("conversations.info?channel=C1")


def test_a_key_is_honoured_once_among_many_threads(call):
    def refund(_):
        return data(call("POST", REFUNDS, {"charge": "ch_1"}, {"idempotency-key": "k"}))["id"]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(refund, range(40)))) == 1
    assert len(data(call("GET", REFUNDS))["data"]) == 1


@pytest.mark.parametrize(
    ("url", "body", "made"),
    [
        (ISSUES, {"title": "A"}, 2),
        ("discord.com/api/v10/channels/1/messages", {"nonce": "n"}, 2),
        ("discord.com/api/v10/channels/1/messages", {"nonce": "n", "enforce_nonce": True}, 1),
        ("acme.zendesk.com/api/v2/tickets.json", {"ticket": {"subject": "A"}}, 1),
    ],
)
def test_the_catalogue_says_which_keys_count(call, url, body, made):
    for _ in range(2):
        call("POST", url, body, {"idempotency-key": "k"})
    listed = data(call("GET", url))
    assert len(listed["tickets"] if "zendesk" in url else listed) == made


@pytest.mark.parametrize(
    ("search", "found", "is_a_guess"),
    [
        ("repo:acme/shop is:open disk", 1, False),
        ('"disk full" label:bug', 1, False),
        ("repo:acme/other disk", 0, False),
        ("memory", 0, False),
        ("disk OR memory", 0, True),
        ("disk -label:bug", 0, True),
        ("disk author:ada", 0, True),
    ],
)
def test_a_search_is_answered_truly_or_is_a_guess(call, search, found, is_a_guess):
    call("POST", ISSUES, {"title": "Disk full", "labels": ["bug"]})
    given = call("GET", f"api.github.com/search/issues?q={quote(search)}")
    assert (data(given)["total_count"], given.is_a_guess) == (found, is_a_guess)


def test_what_it_does_not_keep_is_a_guess(call):
    unknown = call("GET", "api.stripe.com/v1/charges/ch_1")
    assert unknown.is_a_guess and data(unknown)["id"] == "ch_1"
    charge = data(call("POST", "api.stripe.com/v1/charges", {"amount": 5}))["id"]
    assert not call("GET", f"api.stripe.com/v1/charges/{charge}").is_a_guess
    for _ in range(2):
        call("POST", REFUNDS, {"charge": charge})
    assert call("GET", f"api.stripe.com/v1/charges/{charge}").is_a_guess
    assert call("GET", f"{REFUNDS}?limit=1").is_a_guess
    assert call("GET", f"{REFUNDS}?starting_after=re_1").is_a_guess
    assert not call("GET", REFUNDS).is_a_guess
    assert call("POST", "api.stripe.com/v1/credit_notes", {"refund_amount": 5}) is None
    assert call("GET", REFUNDS).is_a_guess


def test_a_reply_with_no_id_is_given_one(call):
    url, body = "hooks.slack.com/services/T1/B1/abc", {"text": "Hello"}
    assert len({call("POST", url, body).effect_id for _ in range(2)} - {None}) == 2


def test_graphql_arguments_may_be_written_in_the_document(call):
    url = "api.linear.app/graphql"
    create = 'mutation($t: String!) { issueCreate(input: {teamId: "a", title: $t}) { success } }'
    call("POST", url, {"query": create, "variables": {"t": "Disk full"}})
    search = '{ issues(filter: {title: {contains: "Disk"}}) { nodes { title } } }'
    (found,) = data(call("POST", url, {"query": search}))["data"]["issues"]["nodes"]
    assert found["title"] == "Disk full"


def test_whatsapp_and_postmark_give_ids(call):
    text = {"messaging_product": "whatsapp", "to": "15005550006", "text": {"body": "Hello"}}
    sent = data(call("POST", "graph.facebook.com/v21.0/1/messages", text))
    assert sent["messages"][0]["id"].startswith("wamid.")
    made = data(call("POST", "api.postmarkapp.com/email", {"To": "a@example.com", "Tag": "t"}))
    found = data(call("GET", "api.postmarkapp.com/messages/outbound?count=5&offset=0&tag=t"))
    assert [each["MessageID"] for each in found["Messages"]] == [made["MessageID"]]
