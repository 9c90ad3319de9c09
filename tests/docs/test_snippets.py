"""The manual's snippets run and print what it shows, and its links lead somewhere."""

import re
import sysconfig
from pathlib import Path

import pytest

from docs.snippets import BLOCK, follow, shows
from examples.refund.service import serving
from support import ROOT

PROGRAMS = Path(sysconfig.get_path("scripts"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_readme_leads_to_a_finding_in_the_html_report(tmp_path):
    commands = follow(ROOT / "README.md", tmp_path, PROGRAMS)
    assert [command.split()[1] for command in commands] == ["test", "analyze"]
    assert "refund(pay_42) took effect 2 times" in (tmp_path / "report.html").read_text()


def test_getting_started_and_the_invariants_that_build_on_it(tmp_path):
    assert "pytest test_refunds.py" in follow(ROOT / "docs/getting-started.md", tmp_path, PROGRAMS)
    assert follow(ROOT / "docs/invariants.md", tmp_path, PROGRAMS)


def test_the_page_on_commands(tmp_path, monkeypatch):
    with serving(tmp_path / "payments.db") as address:
        monkeypatch.setenv("PAYMENTS_URL", address)
        assert follow(ROOT / "docs/commands.md", tmp_path, PROGRAMS)


def test_the_page_on_keeping_watch(tmp_path):
    assert follow(ROOT / "docs/watch.md", tmp_path, PROGRAMS)


def test_the_page_on_requests(tmp_path):
    assert follow(ROOT / "docs/requests.md", tmp_path, PROGRAMS)


@pytest.mark.parametrize(
    "text", ["```sh\nfalse\n```", "```sh\ntrue  # exits 1\n```", "```text\nSAFE\n```"]
)
def test_a_page_that_is_wrong_fails(tmp_path, text):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError):
        follow(tmp_path / "page.md", tmp_path, PROGRAMS)


def test_an_excerpt_is_whole_lines_in_order():
    assert shows("a\nb\nc\n", "a\n...\nc\n")
    assert not shows("a\nb\nc\n", "a\nc\n")
    assert not shows("a\nb\nc\n", "c\n...\na\n")
    assert not shows("UNSAFE\n", "SAFE\n")


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", prose(ROOT / "README.md")))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}
