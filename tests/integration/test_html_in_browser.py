"""The HTML report in Chromium, opened from a file as users open it."""

import os
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright
from render.test_html import (
    HOSTILE,
    SPELLED,
    analysis,
    attempt,
    finding,
    hostile_reports,
    run,
    suite,
)

from agentidem_analyzer.outputs.html import render
from integration.binaries import require

QUIET = [
    "--disable-background-networking",
    "--disable-breakpad",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    program = require("chromium")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=QUIET, chromium_sandbox=not is_root
        )


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Any request beyond the file, script error or dialog fails the test."""
    path, surprises = tmp_path / "report.html", []

    def show(report, **options):
        path.write_text(render(report), encoding="utf-8")
        page = pages.enter_context(browser.new_page(**options))
        page.on("request", lambda each: each.url == path.as_uri() or surprises.append(each.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda each: surprises.append(each))
        page.goto(path.as_uri())
        return page

    with ExitStack() as pages:
        yield show
    assert surprises == []


def test_filters_narrow_the_findings_together(show):
    unknown = finding("email(a)", code="unknown_outcome", severity="WARNING")
    page = show(analysis(finding("pay(a)"), finding("pay(b)", accepted=True), unknown, accepted=1))
    messages = page.locator("h3")
    page.get_by_label("Filter by text").fill("(A)")
    expect(messages).to_have_text(["pay(a)", "email(a)"])
    page.get_by_label("Level").select_option("WARNING")
    expect(messages).to_have_text(["email(a)"])
    page.get_by_label("Kind of finding").select_option("duplicate_write")
    expect(page.get_by_role("status")).to_have_text("No findings match.")
    page.get_by_label("Level").select_option("")
    page.get_by_label("Filter by text").fill("")
    page.get_by_label("New or accepted").select_option("true")
    expect(messages).to_have_text(["pay(b)"])


def test_the_policy_forbids_loading_anything(browser):
    with browser.new_page() as page:
        page.set_content(render(analysis(finding())))
        refused = page.evaluate(
            """() => new Promise((done) => {
                addEventListener("securitypolicyviolation", (e) => done(e.effectiveDirective));
                fetch("data:,x").then(() => done("loaded"), () => {});
            })"""
        )
    assert refused == "connect-src"


@pytest.mark.parametrize("report", hostile_reports(HOSTILE), ids=["analyze", "test"])
def test_users_text_stays_text_when_the_script_draws_it(show, report):
    page = show(report)
    page.get_by_label("Filter by text").fill("absent")
    expect(page.locator("h3")).to_have_count(0)
    page.get_by_label("Filter by text").fill("</script> \\x1b")
    expect(page.locator("h3")).to_have_text(SPELLED)
    assert page.locator("img, [onerror]").count() == 0


@pytest.mark.parametrize("width", [320, 1100])
@pytest.mark.parametrize("report", hostile_reports("w" * 300), ids=["analyze", "test"])
def test_the_page_never_scrolls_sideways(show, report, width):
    report.findings[0].operations = [attempt(n, n + 2, name="w" * 300) for n in range(20)]
    page = show(report, viewport={"width": width, "height": 700})
    expect(page.get_by_role("search")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == width


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_colours_follow_the_readers_scheme(show, scheme):
    page = show(analysis(finding()), color_scheme=scheme)
    red = "name => +getComputedStyle(document.body)[name].match(/\\d+/)[0]"
    ink, paper = page.evaluate(red, "color"), page.evaluate(red, "backgroundColor")
    assert (ink - paper if scheme == "dark" else paper - ink) > 150


def test_the_verdict_and_first_findings_need_no_script(show):
    page = show(analysis(*[finding()] * 30), java_script_enabled=False)
    assert page.locator("h1").inner_text() == "Unsafe"
    assert page.get_by_text("ack lost").first.is_visible()
    assert "The first 25 of 30 findings" in page.get_by_role("status").inner_text()
    assert page.locator("form").is_hidden()


def test_the_grid_opens_a_case_that_is_filtered_out_and_on_another_page(show):
    singles = [run("late_commit", at=f"step{n}") for n in range(30)]
    page = show(suite(*singles, run("late_commit", "crash_after_write", at="step0")))
    page.get_by_text("with more faults").click()
    for _ in range(2):  # the second time, the address is already the case's
        page.get_by_label("Filter by text").fill("absent")
        expect(page.locator(".entry")).to_have_count(0)
        page.get_by_role("link", name="crash_after_write").click()
        rerun = page.get_by_text("--case late_commit@step0+crash_after_write@step0")
        expect(rerun).to_be_in_viewport()


def test_ten_thousand_findings_are_drawn_by_the_page_and_all_reachable(show):
    page = show(analysis(*(finding(f"refund(p{n})") for n in range(10_000))))
    page.get_by_role("button", name="Next").click()
    expect(page.get_by_role("status")).to_contain_text("50 of 10,000 findings")
    expect(page.locator("h3")).to_have_text([f"refund(p{n})" for n in range(25, 50)])
    page.get_by_label("Filter by text").fill("p9999)")
    expect(page.locator("h3")).to_have_text(["refund(p9999)"])
