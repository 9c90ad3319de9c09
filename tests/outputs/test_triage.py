"""Every output starts from the bugs, and says whom they touched and how to run them again."""

import csv
import io
import json
import shlex
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from agentidem_analyzer import Report, analyze, at_most_once, test_agent, test_command
from agentidem_analyzer.model.report import fingerprint_of
from agentidem_analyzer.outputs import csv as csv_output
from agentidem_analyzer.outputs import junit, sarif
from agentidem_analyzer.outputs.terminal import as_text
from agentidem_analyzer.suite.options import Options
from agentidem_analyzer.suite.rerun import rerun_of
from agentidem_otel import write
from outputs.incident import incident
from support import batch, command, judge, lines, op, span


@pytest.fixture(scope="module")
def spans_file(tmp_path_factory):
    return incident(tmp_path_factory.mktemp("incident") / "spans.jsonl")


@pytest.fixture(scope="module")
def report(spans_file):
    return analyze(spans_file)


def rows_of(report):
    text = b"".join(csv_output.render(report)).decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(text, newline="")))


def results_of(report, root=Path()):
    return json.loads(sarif.render({"": report}, root.resolve()))["runs"][0]["results"]


def test_a_thousand_findings_are_three_groups(report):
    assert [(x.operation, x.service, x.count, x.causes) for x in report.groups] == [
        ("refund", "billing", 600, {"lost_acknowledgement": 400, "redelivery": 200}),
        ("send_email", "mailer", 300, {"redelivery": 300}),
        ("refund", "support", 100, {"race": 100}),
    ]
    billing = report.groups[0]
    assert (billing.source.line, round((billing.last_us - billing.first_us) / 1e6)) == (7, 11982)
    assert Report.model_validate_json(report.model_dump_json()).groups == report.groups
    assert (
        len(results_of(report))
        == len(ElementTree.fromstring(junit.render({"": report}, {}))[0])
        == 3
    )


def test_the_terminal_fits_a_screen(report):
    text = as_text(report)
    assert len(text.splitlines()) <= 40
    assert text.count("took effect more than once") == 3
    assert "UNSAFE Found 3 bugs." in text
    assert len(as_text(report, verbose=True).splitlines()) > 1000
    many = judge(*(op(name=f"write_{n // 2}") for n in range(60)))
    assert len(as_text(many).splitlines()) <= 45
    assert as_text(many, verbose=True).count("more than once") == 30


def test_the_csv_has_each_identity_and_its_user(spans_file, tmp_path):
    assert command("analyze", spans_file, "--csv", tmp_path / "out.csv").returncode == 1
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        found = {(x["identity"], x["user.id"], x["version"]) for x in csv.DictReader(file)}
    assert found == {(f"pay_{n}", f"user_{n % 10}", "1.4.0") for n in range(1000)}


@pytest.mark.parametrize(
    "identity", ["=1+1", "+1", "-1", "@a", " =1", "007", "1e5", "1" * 16, "3-4"]
)
def test_a_cell_stays_text(identity):
    [row] = rows_of(judge(op(identity=identity), op(identity=identity), op(identity="ok")))
    assert row["identity"] == f"'{identity}"


def test_attributes_come_from_the_nearest_ancestor_and_from_no_neighbour():
    root = span({"user.id": "robot", "tenant": "acme"}, at=0, lasts=99)
    writes = []
    for user in ("ann", "bob"):  # both are at work at once
        handler = span(
            {"enduser.id": user, "session.id": f"of {user}"}, parent=root, at=1, lasts=50
        )
        between = span({}, parent=handler, at=2, lasts=40)
        writes += [handler, between, *(op(identity=user, parent=between, at=n) for n in (3, 4))]
    found = {x.identity: x.attributes for x in judge(root, *writes, attributes=["tenant"]).findings}
    assert found == {x: {"user.id": x, "session.id": f"of {x}", "tenant": "acme"} for x in found}
    assert len(found) == 2
    # Without --attribute the plain spans are not decoded, and the two cannot be told apart.
    for each in judge(root, *writes).findings:
        assert each.attributes.get("user.id") in (None, each.identity)


def test_a_duplicate_that_only_a_probe_saw_keeps_its_fingerprint():
    probe = {"operation.name": "refund", "operation.identity": "p1", "probe.count": 2}
    [found] = judge(op(), span({f"agentidem.{k}": v for k, v in probe.items()})).findings[:1]
    assert (found.cause, "The client hooks" in found.fix) == ("unseen_repeat", True)
    earlier = fingerprint_of(found.code, "refund", found.identity_hash, "repeated_call", None)
    assert found.fingerprint == earlier


def test_every_sarif_result_has_a_place_and_a_hash_that_lasts(tmp_path):
    def results(*more):
        (tmp_path / "s").write_bytes(lines(batch([op(), op(), *more])) + b'{"resourceSpans": [')
        return results_of(analyze(tmp_path / "s", invariants=[at_most_once("refund")]), tmp_path)

    first, later = results(), results(op(identity="p2"), op(identity="p2"))
    places = [each["locations"][0]["physicalLocation"] for each in first]
    assert places == [{"artifactLocation": {"uri": "s"}, "region": {"startLine": 1}}] * 3
    hashes = [
        [x["partialFingerprints"]["primaryLocationLineHash"] for x in each]
        for each in (first, later)
    ]
    assert (hashes[0], len(set(hashes[0]))) == (hashes[1], 3)


@write(identity=lambda payment: payment)
def refund(payment):
    return payment


def agent(payment, token=None):
    refund(payment)


def test_a_suite_has_one_group_with_its_simplest_case():
    report = test_agent(agent, kwargs={"payment": "p 1", "token": "hunter2"}, depth=2, hold=0.01)
    [group] = [each for each in report.groups if each.severity == "ERROR"]
    assert (group.count > 3, group.case) == (True, "duplicate_delivery")
    assert shlex.split(group.command)[2:] == [
        f"{__name__}:agent",
        *("--args", '{"payment": "p 1", "token": "[masked]"}'),
        *("--hold", "0.01s", "--case", "duplicate_delivery"),
    ]


@pytest.mark.parametrize(
    "options",
    [{"reset": lambda: None}, {"invariants": [at_most_once("refund")]}, {"args": [(1, 2)]}],
)
def test_no_command_is_given_that_would_leave_an_option_out(options):
    report = test_agent(agent, **{"args": ["p1"], "scenarios": ["duplicate_delivery"]} | options)
    assert report.results[0].command is None
    assert "the same call, with only the case duplicate_delivery" in as_text(report)


def test_a_commands_case_runs_again(service):
    post = "import os, urllib.request as r; r.urlopen(os.environ['API'], b'{}').read()"
    upstream = {"API": service.url}
    [group] = test_command(
        [sys.executable, "-c", post], upstream=upstream, scenarios=["duplicate_delivery"]
    ).groups
    assert command(*shlex.split(group.command)[1:]).returncode == 1


def test_every_affected_user_is_named_and_no_other():
    users = {"never": "FAILED", "carol": "SUCCESS", "dave": "SUCCESS"}
    roots = [span({"user.id": user}, trace=n + 1) for n, user in enumerate(users)]
    writes = [op(x, parent=roots[n], trace=n + 1) for n, x in enumerate(users.values())]
    report = judge(*roots, *writes)
    assert report.findings[0].attributes == {"user.id": "carol"}
    assert rows_of(report)[0]["user.id"] == "carol; dave"


def test_a_key_that_had_expired_is_not_blamed_on_the_service():
    report = judge(*(op(idempotency_key="k", at=hours * 3600) for hours in (0, 25)))
    assert "it had expired" in report.findings[0].message
    assert "before the key expires" in report.groups[0].fix


def test_the_example_is_one_that_the_fix_is_for(report):
    assert "never heard back" in as_text(report).splitlines()[1]


def test_the_terminal_says_what_would_settle_a_doubt():
    assert 'record_probe("refund", "p1", count, settled=True)' in as_text(
        judge(op("UNKNOWN"), op())
    )


@pytest.mark.parametrize(
    ("argv", "options", "shown"),
    [
        (["env", "SHOP_KEY=hunter2", "run"], {}, "SHOP_KEY=[masked]"),
        (["run", "--key", "a1b2c3d4e5f6a7b8c9"], {}, "--key [masked]"),
        (["sh", "-c", "run --stripe-key hunter2"], {}, "--stripe-key [masked]"),
        (["run", "--key", "refund:p1"], {}, "--key refund:p1"),
        (["run"], {"args": '{"openai_key": "hunter2"}'}, '{"openai_key": "[masked]"}'),
        (["run"], {"args": '{"retry_token": true}'}, '{"retry_token": true}'),
        (["run"], {"worker": 'curl -H "Authorization: Bearer $TOK" -u a:b'}, '$TOK" -u a:[masked]'),
    ],
)
def test_a_command_hides_keys_and_keeps_what_is_no_secret(argv, options, shown):
    given = Options(**{name.replace("-", "_"): value for name, value in options.items()})
    assert shown in " ".join(shlex.split(rerun_of(tuple(argv), given).command("x")))


@pytest.mark.parametrize(("secret", "code"), [("hunter2", 0), ("[masked]", 3)])
def test_a_command_with_its_secret_still_masked_is_not_safe(tmp_path, secret, code):
    agent = "from agentidem_otel import write\n@write(idempotent=True)\ndef agent(secret): ..."
    (tmp_path / "shop.py").write_text(agent)
    words = ["--args", json.dumps([secret]), "--case", "duplicate_delivery"]
    assert command("test", "shop:agent", *words, cwd=tmp_path).returncode == code
