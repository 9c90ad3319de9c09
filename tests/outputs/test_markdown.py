"""The Markdown summary, as a CommonMark parser with GitHub's tables reads it."""

import os
import random
import re
import subprocess
import sysconfig

import pytest
import yaml
from markdown_it import MarkdownIt

from agentidem_analyzer.model.report import Write
from agentidem_analyzer.outputs.markdown import render
from agentidem_analyzer.outputs.text import visible
from docs.snippets import BLOCK
from outputs.test_html import HOSTILE, analysis, finding, hostile_reports, run, suite
from support import ROOT, batch, command_in_process, judge, lines, op

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [
    *("@octocat", "#12", "GH-12", "a@b.test", "www.x.test", "http://x.test", ":smile:", "$x$"),
    *("[a](b)", "![a](b)", "[^1]", "<b>", "</details>", "<!--", "&amp;", "**a**", "_a_", "~~a~~"),
    *("|", "\\|", "\\", "`", "``", "```", "\n\n# a", "\r", "1.", "-", " ", "  ", "a", "deadbeef12"),
    *("(", ")", ",", "'", '"', "[", "]", "_", "*", "!", ":", ":+1:", ":100:"),
]


def shape_of(summary):
    """Its blocks, with the text that is not code, and the text as a whole."""
    tokens = PARSER.parse(summary)
    inline = [child for each in tokens for child in each.children or ()]
    assert {each.type for each in inline} <= {"text", "code_inline", "strong_open", "strong_close"}
    blocks = [(each.type, each.content * (each.type == "html_block")) for each in tokens]
    bare = " ".join(each.content for each in inline if each.type == "text")
    return blocks, bare, "".join(each.content for each in inline)


def all_forms(words):
    export, tested = hostile_reports(words)
    several = render({words: tested, "b": tested}, {f"x{words}": words})
    return render({"": export}, {}) + render({"": tested}, {}) + several


def test_users_text_stays_text():
    usual, chance = shape_of(all_forms("a"))[0], random.Random(1)
    mixed = ("".join(chance.choices(PIECES, k=4)) for _ in range(60))
    for words in (HOSTILE, *filter(str.strip, [*PIECES, *mixed])):
        blocks, bare, whole = shape_of(all_forms(words))
        assert blocks == usual, words
        assert not re.search(r"[@#$<&|\\]|GH-|www\.|://|:(?!\d\d:)\w+:|deadbeef", bare), words
        assert "".join(visible(words).split()) in "".join(whole.split()), words


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ('put harmless = ["stock.n"] in the config', []),
        ("call record_probe(name, identity, count, settled=True) if that succeeded.", []),
        (
            "set @write(identity=lambda to: to), or see 'http://x.test'.",
            ["@write", "http://x.test"],
        ),
    ],
)
def test_only_what_github_would_act_on_is_code(words, code):
    summary = render({"": analysis(finding(words))}, {})
    assert (re.findall("`(.*?)`", summary), words in shape_of(summary)[2]) == (code, True)


def test_the_title_names_the_input(tmp_path):
    (tmp_path / "spans").write_bytes(lines(batch([op(), op()])))
    command_in_process("analyze", "spans", "--markdown", "out", cwd=tmp_path)
    assert (tmp_path / "out").read_text().startswith("## ❌ Unsafe: `spans`\n")


def test_it_has_no_secret():
    secret = "https://ann:hunter2222@example.test/x"
    export = judge(*(op(identity=secret, invocation__delivery_id=secret) for _ in "12"))
    tested = suite(run("late_commit"), target=secret)
    summary = render({"a": export, "b": tested}, {"c": f"{'x' * 580} {secret}"})
    assert ("example.test" in summary, "hunt" in summary) == (True, False)
    assert "hunt" not in export.model_dump_json()


def large_suite():
    found = [finding("é" * 5000, operation=f"write_{n}", fix="Fix. " * 80) for n in range(300)]
    report = suite(run("late_commit", findings=found))
    report.writes = [Write(name=x.operation, guarantee="none", evidence=x.fix) for x in found]
    return report


def test_it_fits_a_comment_and_counts_what_it_left_out():
    summary = render({"": large_suite()}, {})
    writes, bugs = re.search(r"Left out for length:\*\* (\d+) writes, (\d+) bugs", summary).groups()
    assert len(summary.encode()) <= 65_536
    assert int(writes) + summary.count("| `write_") == int(bugs) + summary.count("**Bug:") == 300


def test_many_suites_fit_too_and_the_worst_come_first():
    reports = {f"safe_{n}": suite(run("late_commit")) for n in range(900)} | {"bad": large_suite()}
    summary = render(reports, {})
    assert len(summary.encode()) <= 65_536
    assert summary.index("| `bad`") < summary.index("| `safe_0`") < summary.index("**Bug:")
    assert int(re.search(r"(\d+) suites\. `--html", summary)[1]) + summary.count("### ") == 901


def test_an_accepted_bug_says_so():
    summary = render({"": analysis(finding(accepted=True), accepted=1)}, {})
    assert ("Unsafe (all accepted)" in summary, "**Bug, accepted:**" in summary) == (True, True)


@pytest.mark.parametrize("free", [1_000_000, 900, 10])
def test_a_steps_summary_keeps_its_text_and_its_limit(tmp_path, monkeypatch, free):
    (tmp_path / "spans").write_bytes(lines(batch(op(name=f"w{n // 2}") for n in range(20))))
    earlier = "x" * ((1 << 20) - free)
    for name in ("step", "other"):
        (tmp_path / name).write_text(earlier)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "step"))
    done = command_in_process("analyze", "spans", "--markdown", "step", cwd=tmp_path)
    summary = (tmp_path / "step").read_text()
    assert (done.returncode, summary.startswith(earlier)) == (1, True)
    assert len(summary.encode()) <= 1 << 20
    assert ("x\n\n## ❌ Unsafe" in summary, "limit" in done.stderr) == (free > 10, free == 10)
    assert ("Left out" in summary) == (free == 900)
    command_in_process("analyze", "spans", "--markdown", "other", cwd=tmp_path)
    assert (tmp_path / "other").read_text().startswith("## ")


def test_the_manuals_workflow_fails_only_on_what_is_new(tmp_path):
    workflow = yaml.safe_load(dict(BLOCK.findall((ROOT / "docs/findings.md").read_text()))["yaml"])
    _install, *steps = (x["run"] for x in workflow["jobs"]["duplicates"]["steps"] if "run" in x)
    step = " && ".join(steps) + " --case duplicate_delivery"
    agent = "from agentidem_otel import write\n@write(identity=lambda: 1)\ndef agent(): ..."
    (tmp_path / "shop.py").write_text(agent)
    path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    codes = [
        subprocess.run(each, shell=True, cwd=tmp_path, env=env, capture_output=True).returncode
        for each in (step, f"{step} --update-accepted", step)
    ]
    verdicts = re.findall(r"(?m)^## ❌ (.*?):", (tmp_path / "summary").read_text())
    assert (codes, verdicts) == ([1, 0, 0], ["Unsafe", *["Unsafe (all accepted)"] * 2])
