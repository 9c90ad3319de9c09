"""`test` with the suites that a config names."""

import csv
import json
import shlex
import sys
from dataclasses import fields
from xml.etree import ElementTree

import pytest

from agentidem_analyzer import InputError
from agentidem_analyzer.suite.named import suite_of
from agentidem_analyzer.suite.options import Options, flag_name
from support import assert_refused, command, command_in_process

NOTIFY = """
import os, sys
from pathlib import Path

sent = Path(os.environ["OUTBOX"], "sent.txt")
if not (os.environ.get("CAREFUL") and sent.exists()):
    with sent.open("a") as file:
        print(os.environ["WHO"], file=file)
"""

SUITES = f"""
[test.careful]
command = [{sys.executable!r}, "notify.py"]
env = {{ OUTBOX = "outbox", WHO = "ann", CAREFUL = 1 }}
store = "OUTBOX"
scenario = "duplicate_delivery"

[test.typo]
function = "shop:naive"
timeuot = 5

[test.fails]
function = "shop:fails"

[test.naive]
command = {shlex.join([sys.executable, "notify.py"])!r}
env = {{ WHO = "bob" }}
store = {{ OUTBOX = "outbox" }}
scenarios = ["duplicate_delivery"]
"""


def table(tmp_path, typed=None, **keys):
    return suite_of(
        tmp_path / "agentidem.toml", "x", {"command": "run", **keys}, typed or {}
    ).options


def test_several_suites_are_each_reported_in_every_output(project):
    (project / "agentidem.toml").write_text(SUITES)
    (project / "notify.py").write_text(NOTIFY)
    (project / "outbox").mkdir()
    (ci := project / "ci").mkdir()
    files = "--out r.json --html r.html --junit r.xml --sarif r.sarif --csv r.csv --bundle b"
    words = ["--config", "../agentidem.toml", "--spans-out", "s.jsonl", *files.split()]
    words += ["--markdown", "r.md"]
    done = command("test", *words, cwd=ci)

    assert done.returncode == 1, done.stderr
    assert [line[12:].split()[0] for line in done.stdout.splitlines()[-4:]] == [
        *("careful", "typo", "fails", "naive")
    ]
    assert "[test.typo]: unknown key 'timeuot'; did you mean timeout?" in done.stderr
    assert "[test.fails]: shop:fails failed with no fault" in done.stderr
    assert "test naive --config ../agentidem.toml --case duplicate_delivery\n" in done.stdout
    assert list((project / "outbox").iterdir()) == []

    whole = json.loads((ci / "r.json").read_text())
    verdicts = {name: each["safety"] for name, each in whole["suites"].items()}
    assert verdicts == {"careful": "safe", "naive": "unsafe"}
    assert (whole["safety"], list(whole["errors"])) == ("unsafe", ["typo", "fails"])
    counts = {
        each.get("name"): (each.get("failures"), each.get("errors"))
        for each in ElementTree.parse(ci / "r.xml").getroot()
    }
    assert counts == {
        "careful": ("0", "0"),
        "naive": ("1", "0"),
        **dict.fromkeys(("typo", "fails"), ("0", "1")),
    }
    runs = json.loads((ci / "r.sarif").read_text())["runs"]
    assert {x["automationDetails"]["id"]: len(x["results"]) for x in runs} == {
        "careful/": 0,
        "naive/": 1,
    }
    [row] = csv.DictReader((ci / "r.csv").read_text("utf-8-sig").splitlines())
    assert (row["suite"], row["case"]) == ("naive", "duplicate_delivery")
    index, spans = (ci / "r.html").read_text(), (ci / "s.jsonl").read_text()
    assert "timeuot" in index
    for name, report in whole["suites"].items():
        assert f'href="./r.{name}.html"' in index
        assert f"<title>{report['safety'].title()}" in (ci / f"r.{name}.html").read_text()
        assert report["baseline"]["requests"][0]["span_id"] in spans
    summary = (ci / "r.md").read_text()
    assert (summary.count("Not run"), summary.count("### ")) == (2, 2)
    assert summary.index("Unsafe: `naive`") < summary.index("Safe: `careful`")
    again = command_in_process("report", "r.json", "--markdown", "again.md", cwd=ci)
    assert (again.returncode, (ci / "again.md").read_text()) == (1, summary)
    assert command_in_process("report", "b/naive", cwd=ci).returncode == 1
    assert command_in_process("report", "b/careful", cwd=ci).returncode == 0


def test_a_broken_suite_beside_no_unsafe_one_exits_with_2(project):
    (project / "agentidem.toml").write_text("[test.a]\n[test.b]\ncommand = 1")
    done = command_in_process("test", "--fail-on", "unsafe", cwd=project)
    assert (done.returncode, done.stderr.count("error: agentidem.toml, [test.")) == (2, 2)


def test_the_rerun_command_names_the_suite_and_works(project):
    (project / "pyproject.toml").write_text(
        '[tool.agentidem.test.refund]\nfunction = "shop:naive"\nargs = ["p9"]\ntimeout = 200\n'
        'reset = "shop:reset"\nscenario = "lost_acknowledgement"\nharmless = ["effects"]'
    )
    report = json.loads(command("test", "--json", "--timeout", "60", cwd=project).stdout)
    rerun = report["groups"][0]["command"]
    assert rerun == "agentidem-otel test refund --timeout 60 --case lost_acknowledgement@refund"
    assert command(*shlex.split(rerun)[1:], cwd=project).returncode == 1
    assert (project / "effects").read_text() == "p9\np9\n"


def test_a_long_rerun_command_is_printed_once(project):
    words = ["test", "shop:naive", "--reset", "shop:reset", "--args", f'["{"p " * 20}"]', "-v"]
    printed = command(*words, "--scenario", "core", cwd=project).stdout
    assert printed.count("agentidem-otel test shop:naive") == 1
    assert "as above, with --case duplicate_delivery" in printed


def test_a_suite_accepts_and_updates_only_its_own_findings(project):
    same = 'function = "shop:naive"\ncase = "lost_acknowledgement@refund"\nharmless = "effects"\n'
    (project / "agentidem.toml").write_text(f"[test.a]\n{same}[test.b]\n{same}")
    (known := project / "known.json").write_text('{"accepted": [{"fingerprint": "of-analyze"}]}')

    def owners():
        return {each.get("suite") for each in json.loads(known.read_text())["accepted"]}

    accept = ["--accept", "known.json"]
    assert command("test", "a", *accept, "--update-accepted", cwd=project).returncode == 0
    assert command("test", "b", *accept, cwd=project).returncode == 1
    assert command("test", "b", *accept, "--update-accepted", cwd=project).returncode == 0
    assert owners() == {None, "a", "b"}
    command(
        "test",
        "a",
        *accept,
        "--update-accepted",
        "--case",
        "before_operation_failure@refund",
        cwd=project,
    )
    assert owners() == {None, "b"}


@pytest.mark.parametrize("option", [x for x in fields(Options) if x.metadata], ids=flag_name)
def test_every_option_is_a_key_in_both_spellings(tmp_path, option):
    default = option.default
    value = not default if isinstance(default, bool) else 7 if default or default == 0 else "v"
    keys = {option.name: value, flag_name(option): True if default is True else value}
    for key, given in keys.items():
        keys = {key: given} if key == "serve" else {key: given, "command": "run"}
        options = suite_of(tmp_path / "agentidem.toml", "x", keys, {}).options
        assert getattr(options, option.name) == (("v",) if default == () else value)


def test_flags_add_to_lists_and_replace_the_rest(tmp_path):
    typed = {"harmless": ("b",), "depth": 1, "stand_in": ("URL=slack",), "scenarios": ("outage",)}
    keys = {"harmless": "a", "depth": 2, "upstream": ["URL", "OTHER"], "case": "duplicate_delivery"}
    got = table(tmp_path, typed, **keys)
    assert (got.harmless, got.depth, got.scenarios, got.cases) == (("a", "b"), 1, ("outage",), ())
    assert (got.upstream, got.stand_in) == (("OTHER",), ("URL=slack",))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"depth": "2"}, 'depth is a whole number, not "2"'),
        ({"timeout": True}, "timeout is a number"),
        ({"exactly-once": "yes"}, "exactly-once is true or false"),
        ({"store": [1]}, 'store is text, as "VAR[=URL]", or a list'),
        ({"command": ["sleep", 1]}, "command is a line for the shell or its words"),
        ({"command": []}, "command is a line"),
        ({"command": "run --key [masked]"}, "command has [masked] in place of a secret"),
        ({"function": "shop"}, 'function is "module:function"'),
        ({"function": "shop:agent"}, "it has both command and function"),
        ({"env": {"V": 3.10}}, "env is a table of texts; put the value of V in quotes"),
        ({"env": {"V": "a\0"}}, "env is text with no NUL"),
        ({"stand_in": "A", "stand-in": "B"}, "stand_in and stand-in are one option"),
        ({"v2": {"command": "x"}}, "unknown key 'v2'; quote a name that has a dot"),
    ],
)
def test_a_bad_value_is_named(tmp_path, keys, cause):
    with pytest.raises(InputError) as raised:
        table(tmp_path, **keys)
    assert f"agentidem.toml, [test.x]: {cause}" in str(raised.value)


@pytest.mark.parametrize(
    ("config", "words", "cause"),
    [
        ("", [], "init -- COMMAND"),
        ('[test]\ncommand = "run"', [], "give each suite a table of its own"),
        (
            '[test.refund]\ncommand = "run"',
            ["refnd"],
            "no suite named 'refnd'; did you mean refund",
        ),
        ('[test."a/b"]\ncommand = "run"', [], '[test."a/b"]: a suite\'s name has only'),
        ('[test.a]\ncommand = "run"\nsettle = "soon"', [], "agentidem.toml, [test.a]: --settle"),
        (
            '[test.a]\nspans_out = "s"\ncommand = "x"\n[test.b]\nspans_out = "s"\ncommand = "x"',
            [],
            "also another output",
        ),
    ],
)
def test_a_config_that_cannot_be_run(tmp_path, config, words, cause):
    (tmp_path / "agentidem.toml").write_text(config)
    assert_refused(command_in_process("test", *words, cwd=tmp_path), cause)
