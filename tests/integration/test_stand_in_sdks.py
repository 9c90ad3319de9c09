"""Each service's SDK, unmodified and with its real address, creates a thing and looks it up."""

import asyncio
import base64
import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from agentidem_analyzer import test_agent
from agentidem_analyzer.world.stand_in.services import Services
from integration.binaries import require
from integration.sdks import MAIL, SECRET, google
from stand_in_requests import ask

AGENTS = []


def agent(function):
    AGENTS.append(function)


@agent
def stripe_refunds():
    import stripe

    stripe.enable_telemetry = False
    api, key = stripe.StripeClient(SECRET).v1, {"idempotency_key": "k1"}
    sent = {"charge": "ch_1", "amount": 500, "metadata": {"order": "7"}}
    made, again = api.refunds.create(sent, key), api.refunds.create(sent, key)
    assert (again.id, again.amount, again.metadata["order"]) == (made.id, 500, "7")
    assert again.last_response.headers["Idempotent-Replayed"] == "true"
    with pytest.raises(stripe.IdempotencyError):
        api.refunds.create(sent | {"amount": 600}, key)
    api.refunds.create({"charge": "ch_2"})
    assert [x.id for x in api.refunds.list({"charge": "ch_1"}).auto_paging_iter()] == [made.id]
    customer = api.customers.create({"email": MAIL, "metadata": {"user": "9"}})
    assert api.customers.search({"query": "metadata['user']:'9'"}).data[0].id == customer.id


@agent
def slack_messages():
    from slack_sdk import WebClient, WebhookClient

    api = WebClient(SECRET)
    first = api.chat_postMessage(channel="C1", text="Hello")["ts"]
    api.chat_postMessage(channel="C1", text="Again", thread_ts=first)
    assert [x["ts"] for x in api.conversations_history(channel="C1")["messages"]] == [first]
    thread = api.conversations_replies(channel="C1", ts=first)["messages"]
    assert [x["text"] for x in thread] == ["Hello", "Again"]
    hook = WebhookClient(f"https://hooks.slack.com/services/T01/B01/{SECRET}")
    assert hook.send(text="Hello").body == "ok"


@agent
def slack_streams():
    from slack_sdk import WebClient

    api = WebClient(SECRET)
    stream = api.chat_stream(channel="C1", thread_ts="1.5", buffer_size=1)
    first = stream.append(markdown_text="Hel")["ts"]
    assert stream.append(markdown_text="lo")["ts"] == stream.stop()["ts"] == first
    assert api.conversations_info(channel="C1")["channel"]["id"] == "C1"
    # Only echoed, and the client raises unless the reply says "ok".
    api.pins_add(channel="C1", timestamp=first)


@agent
def github_issues():
    from github import Auth, Github

    api = Github(auth=Auth.Token(SECRET), seconds_between_requests=0, seconds_between_writes=0)
    repo = api.get_repo("acme/shop")
    issue = repo.create_issue("Disk full", body="ref-7", labels=["bug"])
    comment = issue.create_comment("Looking")
    assert [x.number for x in repo.get_issues(labels=["bug"])] == [issue.number]
    assert [x.id for x in api.search_issues("repo:acme/shop is:issue ref-7")] == [issue.id]
    assert [x.id for x in repo.get_issue(issue.number).get_comments()] == [comment.id]


@agent
def sendgrid_mails():
    from sendgrid import Mail, SendGridAPIClient

    api = SendGridAPIClient(SECRET)
    made = api.send(Mail(MAIL, MAIL, "Hello", "Hello")).headers["X-Message-Id"]
    found = api.client.messages.get(query_params={"query": f'to_email="{MAIL}"', "limit": 5})
    assert [x["msg_id"] for x in found.to_dict["messages"]] == [made]


@agent
def resend_mails():
    import resend

    resend.api_key, resend.api_url = SECRET, "https://api.resend.com"
    mail, key = {"from": MAIL, "to": MAIL, "subject": "Hi", "text": "Hi"}, {"idempotency_key": "k"}
    made = resend.Emails.send(mail, key)["id"]
    assert resend.Emails.send(mail, key)["id"] == made
    assert resend.Emails.get(made)["to"] == [MAIL]
    assert len(resend.Batch.send([mail, mail])["data"]) == 2
    assert len(resend.Emails.list()["data"]) == 3


@agent
def twilio_messages():
    from twilio.rest import Client

    api = Client("AC1", SECRET).messages
    made = api.create(to="+15005550006", from_="+15005550001", body="Hello")
    assert [x.sid for x in api.list(to="+15005550006")] == [made.sid]
    assert api(made.sid).fetch().date_created.year > 2000


@agent
def discord_messages():
    import discord

    async def run():
        async with discord.Client(intents=discord.Intents.none()) as client:
            await client.login(SECRET)
            channel = client.get_partial_messageable(42)
            made = await channel.send("Hello", nonce="n1")
            assert (await channel.send("Hello", nonce="n1")).id == made.id
            assert [x.id async for x in channel.history(limit=5)] == [made.id]

    asyncio.run(run())


@agent
def telegram_messages():
    from telebot import TeleBot

    api = TeleBot(f"1:{SECRET}", threaded=False)
    assert api.delete_webhook() is api.set_webhook("https://bot.example.com/hook") is True
    made = api.send_message(42, "Hello")
    assert api.set_message_reaction(42, made.message_id) is True
    edited = api.edit_message_text("Bye", 42, made.message_id)
    assert (edited.message_id, edited.text, edited.chat.id) == (made.message_id, "Bye", 42)


@agent
def notion_pages():
    from notion_client import Client

    api = Client(auth=SECRET)
    for text in ("other", "ref-7"):
        name = {"Name": {"title": [{"text": {"content": text}}]}}
        made = api.pages.create(parent={"data_source_id": "d1"}, properties=name)
    found = api.data_sources.query("d1", filter={"property": "Name", "title": {"equals": "ref-7"}})
    assert [x["id"] for x in found["results"]] == [made["id"]]


@agent
def jira_issues():
    from jira import JIRA

    api = JIRA("https://acme.atlassian.net", basic_auth=(MAIL, SECRET))
    fields = {"project": {"key": "OPS"}, "issuetype": {"name": "Bug"}, "labels": ["ref-7"]}
    made = api.create_issue(fields | {"summary": "Disk full"})
    comment = api.add_comment(made, "Looking")
    assert made.fields.summary == "Disk full"
    assert [x.key for x in api.search_issues('project = OPS AND labels = "ref-7"')] == [made.key]
    assert [x.id for x in api.comments(made)] == [comment.id]


@agent
def gitlab_issues():
    from gitlab import Gitlab

    project = Gitlab(private_token=SECRET).projects.get(7)
    made = project.issues.create({"title": "Disk full"})
    note = made.notes.create({"body": "Looking"})
    assert [x.iid for x in project.issues.list(search="disk")] == [made.iid]
    assert [x.id for x in made.notes.list()] == [note.id]


@agent
def hubspot_contacts():
    from hubspot import HubSpot

    api = HubSpot(access_token=SECRET).crm.contacts
    made = api.basic_api.create({"properties": {"email": MAIL}})
    test = {"propertyName": "email", "operator": "EQ", "value": MAIL}
    found = api.search_api.do_search({"filterGroups": [{"filters": [test]}]})
    assert [x.id for x in found.results] == [made.id]


@agent
def airtable_records():
    from pyairtable import Api
    from pyairtable.formulas import match

    table = Api(SECRET).table("app1", "Orders")
    made = table.batch_create([{"Ref": "a"}, {"Ref": "b"}])
    assert table.all(formula=match({"Ref": "b"})) == [made[1]]
    assert table.get(table.create({"Ref": "c"})["id"])["fields"] == {"Ref": "c"}


@agent
def pagerduty_incidents():
    from pagerduty import EventsApiV2Client, RestApiV2Client

    assert EventsApiV2Client(SECRET).trigger("Disk full", "db1", dedup_key="k1") == "k1"
    api = RestApiV2Client(SECRET, default_from=MAIL)
    made = api.rpost("/incidents", json={"title": "Disk full", "incident_key": "k2"})
    assert api.rget("/incidents", params={"incident_key": "k2"}) == [made]


@agent
def mailgun_mails():
    from mailgun.client import Client

    api, mail = Client(auth=("api", SECRET)), {"from": MAIL, "to": MAIL, "text": "Hello"}
    made = api.messages.create(data=mail, domain="example.com").json()["id"]
    (event,) = api.events.get(domain="example.com", filters={"recipient": MAIL}).json()["items"]
    assert f"<{event['message']['headers']['message-id']}>" == made


def checked(api, schema, request):
    """Its reply, which has only the fields and the types of the discovery document."""

    def check(value, form):
        form = api._rootDesc["schemas"].get(form.get("$ref"), form)
        types = {"string": str, "integer": int, "boolean": bool, "array": list, "object": dict}
        assert isinstance(value, types.get(form["type"], object)), (value, form["type"])
        for each in value if isinstance(value, list) else ():
            check(each, form["items"])
        for name, each in value.items() if isinstance(value, dict) else ():
            check(each, form.get("additionalProperties") or form["properties"][name])

    check(reply := request.execute(), {"$ref": schema})
    return reply


@agent
def gmail_mails():
    api = google("gmail", "v1", None)
    mails = api.users().messages()
    raw = base64.urlsafe_b64encode(f"To: {MAIL}\nSubject: Order 7\n\nHello".encode()).decode()
    made = checked(api, "Message", mails.send(userId="me", body={"raw": raw}))
    search = mails.list(userId="me", q=f'in:sent to:{MAIL} subject:"Order 7"')
    assert checked(api, "ListMessagesResponse", search)["messages"][0]["id"] == made["id"]
    assert checked(api, "Message", mails.get(userId="me", id=made["id"]))["snippet"] == "Hello"


@agent
def calendar_events():
    from googleapiclient.errors import HttpError

    api = google("calendar", "v3", None)
    insert = api.events().insert(calendarId="primary", body={"id": "abc12", "summary": "Call"})
    made = checked(api, "Event", insert)
    with pytest.raises(HttpError, match="409"):
        insert.execute()
    assert checked(api, "Events", api.events().list(calendarId="primary"))["items"] == [made]


@agent
def sheets_rows():
    api, where = google("sheets", "v4", None), {"spreadsheetId": "s1", "range": "Orders!A:B"}
    cells, rows = api.spreadsheets().values(), {"values": [["Ada", "1"]]}
    checked(api, "AppendValuesResponse", cells.append(valueInputOption="RAW", body=rows, **where))
    assert checked(api, "ValueRange", cells.get(**where))["values"] == rows["values"]


@pytest.mark.parametrize("function", AGENTS, ids=lambda each: each.__name__)
def test_a_python_sdk_creates_and_looks_up(function, looked_up):
    report = test_agent(function, dry_run=True)
    assert report.baseline.execution == "succeeded" and report.baseline.requests
    assert not looked_up


def test_the_node_sdks_create_and_look_up(tmp_path):
    """The program also checks GitHub's issues against its OpenAPI description."""
    services = Services()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items()}
            url = f"{self.server.stands_for}{self.path}"
            reply = ask(services, self.command, url, body, headers).reply
            self.send_response(reply.status)
            for each in reply.headers.items():
                self.send_header(*each)
            self.end_headers()
            self.wfile.write(reply.body)

        do_POST = do_PATCH = do_GET

    shutil.copytree(Path(__file__).with_name("programs") / "sdks", tmp_path, dirs_exist_ok=True)
    quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
    subprocess.run([require("npm"), "install", *quiet], cwd=tmp_path, check=True)
    hosts = ("api.stripe.com", "slack.com", "api.github.com", "api.linear.app")
    servers = {host: ThreadingHTTPServer(("127.0.0.1", 0), Handler) for host in hosts}
    for host, server in servers.items():
        server.stands_for = host
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        ports = json.dumps({host: each.server_port for host, each in servers.items()})
        command = [require("node"), "main.mjs", ports]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    finally:
        for server in servers.values():
            server.shutdown()
            server.server_close()
    assert done.stdout.split() == ["stripe", "slack", "github", "linear"], done.stderr[-2000:]
