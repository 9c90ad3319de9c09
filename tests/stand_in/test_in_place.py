"""A write to a host off this machine is answered in place, and no name is resolved."""

import asyncio
import contextlib
import io
import os
import smtplib
import subprocess
import sys

import aiohttp
import httpx
import pytest
import requests

from agentidem_analyzer import InputError, test_agent, test_command
from agentidem_analyzer.world.stand_in import StandIn
from agentidem_otel import write
from support import command

URL = "https://pay.test/refunds"
BODY = b'{"charge": "ch_1"}'
TWICE = {"cases": ["duplicate_delivery"]}


@pytest.fixture(autouse=True)
def no_name_is_resolved(looked_up):
    yield
    assert looked_up == []


def codes(report):
    return {each.code for each in report.findings if "duplicate_write" in each.code}


def by_aiohttp(data):
    async def send():
        async with aiohttp.ClientSession() as session, session.post(URL, data=data) as response:
            return await response.json()

    return asyncio.run(send())


def by_async_httpx():
    async def pieces():
        yield BODY

    async def send():
        async with httpx.AsyncClient(verify=False) as client:
            return (await client.post(URL, content=pieces())).json()

    return asyncio.run(send())


SENDS = {
    "requests": lambda: requests.post(URL, BODY).json(),
    "chunked": lambda: requests.post(URL, iter([BODY[:5], BODY[5:]])).json(),
    "expect": lambda: requests.post(URL, BODY, headers={"Expect": "100-continue"}).json(),
    "httpx": lambda: httpx.post(URL, content=BODY, verify=False).json(),
    "httpx stream": lambda: httpx.post(URL, content=iter([BODY]), verify=False).json(),
    "async httpx stream": by_async_httpx,
    "aiohttp": lambda: by_aiohttp(BODY),
    "aiohttp stream": lambda: by_aiohttp(io.BytesIO(BODY)),
}


@pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)
def test_each_client_gets_the_echo_and_its_faults(send):
    replies = []

    def agent():
        try:
            replies.append(send())
        except Exception:
            replies.append(send())

    report = test_agent(
        agent, scenarios=["lost_acknowledgement", "late_commit", "duplicate_request"]
    )
    assert {each["charge"] for each in replies} == {"ch_1"}
    assert all(x.fired and codes(x) == {"duplicate_write"} for x in report.results)
    assert (report.safety, report.stood_in) == ("unsafe", ["pay.test"])
    assert any("stand-in answered for pay.test" in each for each in report.assumptions)


def test_a_large_body():
    report = test_agent(lambda: requests.post(URL, io.BytesIO(b"x" * 2**21)).json(), **TWICE)
    assert codes(report) == {"duplicate_write"}


@pytest.mark.parametrize("client", [smtplib.SMTP, smtplib.SMTP_SSL])
def test_a_mail(client):
    def agent():
        with client("mail.test", local_hostname="here") as server:
            if client is smtplib.SMTP:
                server.starttls()
            server.login("ann", "secret")
            server.sendmail("a@shop.test", ["b@shop.test"], "Subject: Hi\n\nHello")

    report = test_agent(agent, **TWICE)
    assert (codes(report), report.stood_in) == ({"duplicate_write"}, ["mail.test"])


@pytest.mark.parametrize(
    "mark", [lambda x: x, write(identity=lambda: "a", effect_id=lambda x: x["id"])]
)
@pytest.mark.parametrize(
    "key, options, expected",
    [
        (lambda: "k1", {}, {"possible_duplicate_write"}),
        (lambda: "k1", {"trust_keys": "pay.test"}, set()),
        (lambda: os.urandom(8).hex(), {"trust_keys": "pay.test"}, {"duplicate_write"}),
    ],
)
def test_it_knows_nothing_of_keys(mark, key, options, expected):
    def refund():
        return requests.post(URL, BODY, headers={"Idempotency-Key": key()}).json()

    assert codes(test_agent(mark(refund), **options, **TWICE)) == expected


def test_a_repeated_put_is_no_duplicate():
    assert test_agent(lambda: requests.put(f"{URL}/1", BODY), **TWICE).safety == "safe"


@pytest.mark.parametrize(
    "path, expected", [("/refunds?charge=ch_1", set()), ("/search", {"possible_duplicate_write"})]
)
def test_a_look_up_is_answered_or_else_leaves_a_doubt(path, expected):
    def agent():
        if not requests.get(os.environ["PAY"] + path).json():
            made = requests.post(os.environ["PAY"] + "/refunds", BODY).json()
            assert requests.get(f"{os.environ['PAY']}/refunds/{made['id']}").json() == made

    report = test_agent(agent, stand_in="PAY", **TWICE)
    assert (codes(report), report.baseline.execution) == (expected, "succeeded")
    assert "PAY" not in os.environ


@pytest.mark.parametrize("streams", [False, True])
def test_what_the_echo_cannot_answer_is_refused(streams):
    body = b'{"query": "mutation { pay { id } }"}'
    with pytest.raises(InputError, match="was not sent"):
        test_agent(lambda: httpx.post(URL, content=iter([body]) if streams else body, verify=False))


def test_a_stand_in_that_fails_lets_nothing_out(monkeypatch):
    monkeypatch.setattr(StandIn, "answerer_for", lambda *_, **__: 1 / 0)
    with pytest.raises(InputError, match="was not sent"):
        test_agent(SENDS["requests"])


def test_a_named_service_is_stood_in_even_with_a_key_for_tests():
    def agent():
        url, key = "https://api.stripe.com/v1/refunds", {"Authorization": "Bearer sk_test_1"}
        with contextlib.suppress(Exception):
            requests.post(url, {"charge": "ch_1"}, headers=key)

    assert test_agent(agent, stand_in="A=stripe", dry_run=True).stood_in == ["stripe"]
    with pytest.raises(InputError, match="stand-in cannot answer"):
        test_agent(lambda: None, reset=agent, stand_in="A=stripe")


def test_a_service_that_is_named_alone_has_its_reads_answered_and_needs_no_variable():
    script = "import urllib.request as r; assert b'ok' in r.urlopen('%s').read()"
    read = script % "https://slack.com/api/team.info"
    report = test_command([sys.executable, "-S", "-c", read], stand_in="slack", dry_run=True)
    assert report.stood_in == ["slack"]
    assert not any("nothing was sent" in each for each in report.not_covered)


def test_a_baseline_with_no_write_shows_what_the_tool_told_the_model(tmp_path):
    (script := tmp_path / "model.json").write_text('[{"text": "Sorry."}]')
    secret = "sk-ant-api03-" + "Zq7Lm2Xv9Rt4" * 4
    told = {"role": "tool", "tool_call_id": "1", "content": f"No consent for {secret}"}

    def agent():
        requests.post("https://api.openai.com/v1/chat/completions", json={"messages": [told]})

    [found] = test_agent(agent, model_script=script, dry_run=True).baseline.findings
    assert "last tool call gave: No consent for" in found.message and secret not in found.message


CHILD = """
import os, smtplib, urllib.request
assert os.environ["SLACK"].endswith("/api/")
urllib.request.urlopen(os.environ["PAY"] + "/refunds", b"{}").read()
with smtplib.SMTP(os.environ["MAIL"].removeprefix("smtp://"), local_hostname="here") as server:
    server.starttls()
    server.login("ann", "secret")
    server.sendmail("a@shop.test", ["b@shop.test"], "Subject: Hi")
"""
NAMED = ["PAY", "MAIL=smtp", "SLACK=slack"]


@pytest.mark.parametrize("is_a_child", [False, True])
def test_another_process_reaches_it_by_its_variables(is_a_child):
    argv = [sys.executable, "-c", CHILD]
    if is_a_child:
        report = test_agent(lambda: subprocess.run(argv, check=True), stand_in=NAMED, **TWICE)
    else:
        report = test_command(argv, stand_in=NAMED, **TWICE)
    repeated = {each.operation for each in report.findings if each.code == "duplicate_write"}
    assert (repeated, report.stood_in) == ({"POST /refunds", "SMTP send"}, ["MAIL", "PAY"])


def test_the_address_is_set_before_the_import_and_never_changes(tmp_path):
    (tmp_path / "agentidem.toml").write_text('stand_in = ["PAY"]')
    (tmp_path / "shop.py").write_text(
        "import os, urllib.request\nURL = os.environ['PAY']\n"
        "print(URL, file=open('seen', 'a'), flush=True)\n"
        "def agent(): urllib.request.urlopen(URL + '/refunds', b'{}').read()"
    )
    done = command("test", "shop:agent", "--case", "duplicate_delivery", cwd=tmp_path)
    seen = (tmp_path / "seen").read_text().split()
    assert (done.returncode, len(seen) > 1, len(set(seen))) == (1, True, 1)


@pytest.mark.parametrize(
    "spec, error",
    [("A=strip", "nearest are.*stripe"), ("A=openai", "--model-script"), ("a.b", "variable")],
)
def test_a_bad_name(spec, error):
    with pytest.raises(InputError, match=error):
        test_agent(lambda: None, stand_in=spec)


@pytest.mark.parametrize(("looks", "safety"), [(False, "safe"), (True, "unsafe")])
def test_a_late_commit_gets_each_error_only_where_the_agent_goes_on(looks, safety):
    url = "https://api.stripe.com/v1/refunds"

    def agent():
        is_unsure = requests.post(url, {"charge": "ch_1"}).status_code == 503
        if is_unsure and looks and not requests.get(url, {"charge": "ch_1"}).json()["data"]:
            requests.post(url, {"charge": "ch_1"})

    report = test_agent(agent, scenarios=["lost_acknowledgement", "late_commit"])
    assert report.safety == safety
    late = [each.case.error for each in report.results if each.case.scenario == "late_commit"]
    assert late == ([None, "503"] if looks else [None])
    assert report.coverage.equivalent >= 2


@pytest.mark.parametrize(("looks", "safety", "runs"), [(False, "safe", 1), (True, "unsafe", 2)])
def test_errors_that_are_met_alike_and_blindly_share_a_late_commit(looks, safety, runs):
    url = "https://api.stripe.com/v1/refunds"

    def agent():
        is_late = False
        try:
            requests.post(url, {"charge": "ch_1"}, timeout=5)
        except requests.RequestException as error:
            is_late = isinstance(error, requests.Timeout)
        if looks and not requests.get(url, {"charge": "ch_1"}).json()["data"] and is_late:
            requests.post(url, {"charge": "ch_1"})
        requests.put("https://shop.test/orders/1", json={"state": "closed"})

    report = test_agent(agent, scenarios=["lost_acknowledgement", "late_commit"])
    late = [x for x in report.results if x.case.spec.startswith("late_commit@POST")]
    assert (report.safety, len(late)) == (safety, runs)
    assert report.coverage.equivalent == 3 + 4 * (not looks)  # 3 are at the PUT
