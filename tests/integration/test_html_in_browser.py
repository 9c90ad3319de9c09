"""The HTML report in Chromium, opened from a file as users open it."""

import csv
import os
import re
import subprocess
import sysconfig
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from agentidem_analyzer import SuiteReport, analyze
from agentidem_analyzer import test_agent as run_suite
from agentidem_analyzer.model.report import Write
from agentidem_analyzer.outputs.html import render
from agentidem_analyzer.outputs.text import clock
from agentidem_otel import write
from agentidem_otel.export.otlp_json import encode_attributes
from integration.binaries import require
from outputs.incident import incident
from outputs.test_advice import after_the_probe
from outputs.test_html import (
    HOSTILE,
    SPELLED,
    analysis,
    attempt,
    finding,
    hostile_reports,
    run,
    suite,
)
from support import EPOCH, batch, command, judge, lines, op, span

expect.set_options(timeout=60_000)  # the machine may be busy

CLIPBOARD = ["clipboard-read", "clipboard-write"]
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
        page = pages.enter_context(browser.new_page(permissions=CLIPBOARD, **options))
        page.on(
            "request",
            lambda each: (
                each.url.startswith((path.as_uri(), "blob:")) or surprises.append(each.url)
            ),
        )
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda each: surprises.append(each))
        page.goto(path.as_uri())
        return page

    with ExitStack() as pages:
        yield show
    assert surprises == []


@pytest.fixture(params=[1200, 360], ids=["desktop", "phone"])
def opened(request, show):
    """At this width. Every job is done by keyboard alone."""
    return lambda report: show(report, viewport={"width": request.param, "height": 760})


@pytest.fixture(scope="module")
def production(tmp_path_factory):
    path = incident(tmp_path_factory.mktemp("incident") / "spans.jsonl")
    return analyze(path, jaeger_ui="http://127.0.0.1:16686", window="1d")


SHOP = """
from pathlib import Path
from agentidem_otel import read, write

def reset():
    Path("refunds").write_text("")

@read
def refunds():
    return len(Path("refunds").read_text())

@write(identity=lambda payment: payment)
def refund(payment):
    Path("refunds").write_text(Path("refunds").read_text() + "x")

def agent(payment=None, api_key=None):
    if payment and not refunds():
        refund(payment)
"""


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """An agent whose bug shows only with its --args and its --reset."""
    folder = tmp_path_factory.mktemp("shop")
    (folder / "shop.py").write_text(SHOP)
    given = """{"payment": "it's 42", "api_key": "hunter2"}"""
    done = command(
        "test", "shop:agent", "--args", given, "--reset", "shop:reset", "--json", cwd=folder
    )
    return folder, SuiteReport.model_validate_json(done.stdout)


def tab_to(page, target, backwards=False):
    element = target.element_handle()
    for _ in range(200):
        if element.evaluate("it => it === document.activeElement"):
            expect(target).to_be_in_viewport()
            return
        page.keyboard.press("Shift+Tab" if backwards else "Tab")
    raise AssertionError(f"Tab does not reach {target}")


def press(page, target, **how):
    tab_to(page, target, **how)
    page.keyboard.press("Enter")


def downloaded(page):
    with page.expect_download() as download:
        press(page, page.get_by_role("button", name="as CSV"))
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def follow(page, address):
    """As a link from elsewhere does: the page is loaded afresh."""
    page.goto(f"{page.url.partition('#')[0]}#{address}")
    page.reload()


def is_within_the_page(locator):
    edges = "all => all.every(x => x.getBoundingClientRect().right <= innerWidth)"
    return locator.count() > 0 and locator.evaluate_all(edges)


def test_count_the_bugs(opened, production):
    page = opened(production)
    expect(page.get_by_role("heading", name="Found 3 bugs")).to_be_in_viewport()
    expect(page.locator(".bug h3")).to_have_text(
        [
            "refund took effect more than once, in billing",
            "send_email took effect more than once, in mailer",
            "refund took effect more than once, in support",
        ]
    )
    press(page, page.get_by_role("link", name="in billing"))
    first = page.locator(".bug").first
    for words in (
        "lost_acknowledgement (400), redelivery (200)",
        "billing.py:7",
        "idempotency key",
    ):
        expect(first).to_contain_text(words)
    press(page, first.get_by_role("link", name="See all 600 findings"))
    expect(page.get_by_role("status")).to_contain_text("of 600 findings")


def test_handle_an_incident(opened, production):
    page = opened(production)
    status = page.get_by_role("status")
    expect(page.get_by_label("By operation").locator("li")).to_have_text(
        ["refund 700", "send_email 300"]
    )
    press(page, page.get_by_label("By service").get_by_role("link", name="mailer"))
    expect(status).to_contain_text("of 300 findings")
    press(page, page.get_by_label("Over time").get_by_role("link").first)
    expect(status).to_contain_text("of 13 findings")
    press(page, page.get_by_role("button", name="Clear the filters"))
    tab_to(page, page.get_by_label("Exact identity or user"), backwards=True)
    page.keyboard.type("pay_1")  # and not pay_10 or pay_100
    expect(page.locator(".entry .title")).to_have_text([re.compile(r"refund\(pay_1\)")])
    page.get_by_label("Exact identity or user").fill("user_3")
    expect(status).to_contain_text("of 100 findings")
    rows = downloaded(page)
    assert {row["user.id"] for row in rows} == {"user_3"}
    assert {row["identity"] for row in rows} == {f"pay_{n}" for n in range(3, 1000, 10)}


def test_see_what_happened(opened, shop):
    page = opened(shop[1])
    press(page, page.get_by_role("link", name="concurrent_delivery at refund: unsafe"))
    steps = page.locator(".case[open] .step").filter(has_not_text="· store ·")
    expect(steps).to_have_text(
        [
            re.compile(r"Delivery 1 · read.*returned 0", re.S),
            re.compile(r"Delivery 2 · read.*returned 0", re.S),
            re.compile(r"Delivery 2 · write.*took effect\s*$", re.S),
            re.compile(r"Delivery 1 · write.*took effect again", re.S),
        ]
    )
    expect(steps.last).to_be_in_viewport()
    assert is_within_the_page(steps)


def test_run_it_again(opened, shop):
    folder, report = shop
    page = opened(report)
    press(page, page.locator(".bug").get_by_role("button", name="Copy the command"))
    expect(page.locator(".bug").get_by_role("button")).to_have_text("Copied")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert "hunter2" not in copied + page.content()
    path = {"PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        copied, shell=True, cwd=folder, env=os.environ | path, capture_output=True, text=True
    )
    assert (done.returncode, "refund(it's 42) took effect 2 times" in done.stdout) == (1, True)


def test_know_what_the_verdict_means(opened, production, tmp_path):
    page = opened(judge(op("UNKNOWN"), op()))
    why = page.locator("#why li")
    expect(why).to_be_in_viewport()
    expect(why).to_contain_text(re.compile("may have taken effect.*To settle it: Once no"))
    press(page, why.get_by_role("link"))
    expect(page.locator(".bug")).to_be_focused()

    (tmp_path / "keyed.py").write_text(
        SHOP.replace("@write(", "@write(idempotency_key=lambda: 'k', ")
    )
    words = ("keyed:agent", "--args", '["p"]', "--reset", "keyed:reset", "--scenario", "core")
    done = command("test", *words, "--json", cwd=tmp_path)
    page = opened(SuiteReport.model_validate_json(done.stdout))
    expect(page.locator("h1")).to_have_text("Safe")
    expect(page.locator("#assumptions, #not-covered").first).to_be_in_viewport()
    expect(page.locator("#not-covered")).to_contain_text("did not run: concurrent_delivery")

    about = opened(production).locator("#about")
    expect(about).to_contain_text(re.compile(r"spans\.jsonl, from 20\d\d-.* to .* --window 24h"))


def test_share_and_navigate(opened, production, shop):
    page = opened(production)
    status, cause = page.get_by_role("status"), page.get_by_label("Cause", exact=True)
    tab_to(page, cause)
    page.keyboard.type("race")
    expect(status).to_contain_text("of 100 findings")
    press(page, page.get_by_role("button", name="Next"))
    page.reload()
    expect(status).to_have_text("26\u201350 of 100 findings")
    expect(cause).to_have_value("race")
    press(page, page.locator(".entry summary").first)
    entry = page.locator(".entry[open]")
    assert entry.locator('a[href^="http://127.0.0.1:16686/trace/"]').count() == 2
    message = entry.locator(".title").inner_text()
    press(page, entry.get_by_role("link", name="Link to this finding"))
    expect(cause).to_have_value("")
    link = page.url
    page.go_back()
    expect(cause).to_have_value("race")

    later = production.model_copy(update={"findings": production.findings[:0:-1]})
    page = opened(later)
    page.goto(link)
    expect(page.locator(".entry[open] .title")).to_have_text(message)
    expect(page.locator(".entry[open] summary")).to_be_in_viewport()

    page = opened(shop[1])
    for cell in page.locator("#grid a").all():
        tab_to(page, cell)
    assert page.locator("#grid a").count() == len(shop[1].runs)


def test_no_cell_of_a_wide_grid_is_off_its_edge(opened):
    cases = [run("late_commit", at=f"a_rather_long_step_{n}") for n in range(40)]
    page = opened(suite(*cases, run("late_commit", at="last", findings=[finding()])))
    assert is_within_the_page(page.locator("#grid a"))
    for _ in range(2):  # the second time, the address is already the case's
        page.get_by_role("link", name="step_39: safe").click()
        expect(page.locator(".case[open]")).to_contain_text("step_39")
        expect(page.locator(".case[open]")).to_be_in_viewport()


def test_filters_narrow_the_findings_together(show):
    unknown = finding("email(a)", code="unknown_outcome", severity="WARNING")
    page = show(analysis(finding("pay(a)"), finding("pay(b)", accepted=True), unknown, accepted=1))
    messages = page.locator(".title")
    page.get_by_label("Search for any text").fill("(A)")
    expect(messages).to_have_text(["pay(a)", "email(a)"])
    page.get_by_label("Severity").select_option("WARNING")
    expect(messages).to_have_text(["email(a)"])
    page.get_by_label("Kind of finding").select_option("duplicate_write")
    expect(page.get_by_role("status")).to_have_text("No findings match.")
    page.get_by_role("button", name="Clear the filters").click()
    page.get_by_label("New or accepted").select_option("yes")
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
    page.get_by_label("Search for any text").fill("absent")
    expect(page.locator(".entry")).to_have_count(0)
    page.get_by_label("Search for any text").fill("</script> \\x1b")
    expect(page.locator(".entry")).to_contain_text(SPELLED)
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
    assert page.get_by_text("its reply was lost").first.is_visible()
    assert "The first 25 of 30 findings" in page.get_by_role("status").inner_text()
    assert page.locator("form").is_hidden()


def test_ten_thousand_findings_are_drawn_by_the_page_and_all_reachable(show):
    page = show(analysis(*(finding(f"refund(p{n})") for n in range(10_000))))
    page.get_by_role("button", name="Next").click()
    expect(page.get_by_role("status")).to_contain_text("50 of 10,000 findings")
    expect(page.locator(".title")).to_have_text([f"refund(p{n})" for n in range(25, 50)])
    page.get_by_label("Search for any text").fill("p9999)")
    expect(page.locator(".title")).to_have_text(["refund(p9999)"])


def test_no_filter_is_unseen_and_the_csv_is_what_the_list_holds(show, production):
    page = show(production)
    download, matching = page.get_by_role("button", name="as CSV"), page.locator("#matching")
    page.get_by_label("Over time").get_by_role("link").first.click()
    expect(matching).to_have_text("The filters leave 42 of 1,000 findings.")
    expect(download).to_have_text("Download 42 findings as CSV")
    times = [page.get_by_label(x).input_value().replace("T", " ") for x in ("From (", "Before (")]
    rows = downloaded(page)
    assert len(rows) == 42
    assert all(times[0] <= row["last_time"] < times[1] for row in rows)
    page.get_by_label("Before (").fill("")
    expect(download).to_have_text("Download 1,000 findings as CSV")

    # An address may hold what no field can show, or what this report does not have.
    follow(page, "from=1&to=2")
    expect(matching).to_have_text("1,000 findings.")
    follow(page, "accepted=yes&cause=gone")
    expect(page.get_by_label("New or accepted")).to_be_visible()
    expect(page.get_by_label("Cause", exact=True)).to_have_value("gone")
    expect(matching).to_have_text("No findings match, so there is nothing to download.")
    expect(download).to_be_disabled()


def mixed_suite():
    """Each case has the same two findings."""
    cases = [
        run(
            "late_commit",
            at=f"step_{n}",
            findings=[
                finding("refund twice", operation="refund", cause="race"),
                finding("email twice", operation="email", cause="redelivery"),
            ],
        )
        for n in range(20)
    ]
    return suite(*cases)


def test_a_suites_filters_and_csv_are_of_findings(show):
    page = show(mixed_suite())
    page.locator(".bug", has_text="email").get_by_role("link", name="See all 20 findings").click()
    expect(page.get_by_role("status")).to_contain_text("of 20 findings")
    rows = downloaded(page)
    assert [(x["operation"], x["case"]) for x in rows] == [
        ("email", f"late_commit@step_{n}") for n in range(20)
    ]
    page.get_by_label("Cause", exact=True).select_option("race")
    expect(page.get_by_role("status")).to_have_text("No findings match.")


def test_a_link_leads_to_its_own_finding_or_says_that_it_is_not_here(show):
    page = show(mixed_suite())
    page.get_by_role("link", name="step_17: unsafe").click()
    page.locator(".case[open]").get_by_role("link", name="email twice").click()
    page.locator(".entry[open]").get_by_role("link", name="Link to this finding").click()
    address = page.url.partition("#")[2]
    follow(page, address)
    summary = page.locator(".entry[open] summary")
    expect(summary).to_contain_text(re.compile("email twice.*step_17"))
    expect(summary).to_be_in_viewport()
    expect(page.get_by_role("alert")).to_be_hidden()

    fewer = mixed_suite()
    del fewer.results[17]
    follow(page := show(fewer), address)
    expect(page.locator(".entry[open]").get_by_role("alert")).to_be_in_viewport()
    expect(page.locator(".entry[open]")).to_contain_text("email twice")

    page = show(suite(run("late_commit")))
    for gone, noun in ((address, "finding"), ("case-00", "case"), ("bug-00", "bug")):
        follow(page, gone)
        expect(page.get_by_role("alert")).to_contain_text(f"{noun} is not in this report")
        expect(page.get_by_role("alert")).to_be_in_viewport()


def test_an_unsafe_report_says_how_to_settle_a_question_and_that_settles_it(show, tmp_path):
    spans = [op("UNKNOWN", "p 1"), op(identity="p 1"), op(name="email"), op(name="email")]
    advice = show(judge(*spans)).locator("#why li").inner_text().partition("To settle it:")[2]
    report = after_the_probe(advice, spans, tmp_path, count=1)
    assert [each.operation for each in report.findings] == ["email"]


def test_a_probe_is_no_attempt_and_no_delivery(show):
    probe = {"operation.name": "refund", "operation.identity": "p1", "probe.count": 0}
    early = span({f"agentidem.{k}": v for k, v in probe.items()}, at=0, trace=7)
    probe["probe.count"] = 2
    late = span({f"agentidem.{k}": v for k, v in probe.items()}, at=86_400, trace=8)
    page = show(judge(early, op("UNKNOWN", at=3600), op(at=3601, trace=2), late))
    expect(page.locator(".bug .step p:first-child")).to_have_text(
        [
            "probe · -60.0 min",
            "Delivery 1 · write · +500.0 ms",
            "Delivery 2 · write · +1.5 s",
            "probe · +23.0 h",
        ]
    )
    first, last = clock((EPOCH + 3600) * 10**6), clock((EPOCH + 3601) * 10**6 + 500_000)
    expect(page.locator(".bug")).to_contain_text(f"{first.removesuffix(' UTC')} to {last}")
    [row] = downloaded(page)
    assert (row["attempts"], row["first_time"], row["last_time"]) == ("2", first, last)


def test_a_suite_leads_with_its_writes_and_has_one_number_of_cases(opened, shop):
    page, cases = opened(shop[1]), len(shop[1].results)
    assert set(re.findall(r"(\d+) (?:cases|runs)", page.inner_text("body"))) == {str(cases)}
    row = page.locator("main > section").first.locator("tbody tr")
    unsafe = sum(not each.safe for each in shop[1].results)
    expect(row.locator("th, td")).to_contain_text(
        ["refund", "refunds", "at least once", f"Repeated in {unsafe} of {cases} cases", "key"]
    )
    expect(row).to_be_in_viewport()
    press(page, row.get_by_role("link"))
    expect(page.locator(".case[open]")).to_contain_text("took effect again")


def test_search_finds_a_service_and_a_delivery_id_and_each_field_has_a_label(show, tmp_path):
    def repeated(identity, service):
        made = batch(op(identity=identity, invocation__delivery_id=f"evt_{identity}") for _ in "12")
        resource = made["resourceSpans"][0]["resource"]
        resource["attributes"] = encode_attributes({"service.name": service})
        return made

    (path := tmp_path / "spans").write_bytes(lines(repeated("a", "till"), repeated("b", "desk")))
    page = show(analyze(path))
    for words, identity in (("till", "a"), ("evt_b", "b")):
        page.get_by_label("Search for any text").fill(words)
        expect(page.locator(".title")).to_contain_text([f"refund({identity})"])
        expect(page.locator(".title")).to_have_count(1)
    fields = page.locator("form :is(input, select):visible")
    assert fields.count() >= 8
    assert fields.evaluate_all("all => all.every(x => x.labels[0].offsetWidth && !x.placeholder)")


def test_what_is_harmless_leads_nothing(show):
    harmless = [op(name="save", identity=f"n{n // 2}", idempotent=True) for n in range(10)]
    report = judge(*harmless, op("UNKNOWN"), op())
    page = show(report.model_copy(update={"evidence": "complete"}))
    expect(page.get_by_label("By operation").locator("li")).to_have_text(["refund 1"])
    expect(page.locator("header")).to_contain_text(re.compile(r"Inconclusive\s+1 possible_dup"))
    expect(page.locator("header")).not_to_contain_text("complete")
    page.get_by_role("link", name="Show 5 more, for information only").click()
    expect(page.get_by_label("Severity")).to_have_value("all")
    assert len(downloaded(page)) == 6
    follow(page, f"f-{report.findings[-1].fingerprint}")
    expect(page.locator(".entry[open]")).to_contain_text("save(n4)")


def test_the_page_has_none_of_our_own_words(show, world):
    refund = write(name="refund", identity=lambda: "p1")(lambda: world.make("p1"))
    save = write(name="save", identity=lambda: "p1", idempotent=True)(lambda: None)
    claimed = []
    reports = [
        run_suite(lambda: (refund(), save()), scenarios=["duplicate_delivery"]),
        run_suite(
            lambda: claimed or (claimed.append(1), refund()),
            reset=claimed.clear,
            scenarios=["concurrent_delivery"],
        ),
    ]
    words = " ".join(show(each).locator("main").text_content() for each in reports)
    assert all(each in words for each in ("no substitute", "--hold", "idempotent"))
    assert re.findall(r"(?i)\b(?:(?:un)?mark|outwait|stray|unsealed|vouch)\w*", words) == []


def test_search_for_a_service_or_store_as_the_table_names_it(show):
    places = {"refund": "127.0.0.1:8000", "stock": "SQLite (DB)"}
    report = suite(run("late_commit", findings=[finding(x, operation=x) for x in places]))
    report.writes = [
        Write(name=name, destination=where, guarantee="none", evidence="")
        for name, where in places.items()
    ]
    page = show(report)
    for name, words in (("refund", "127.0.0.1"), ("stock", "SQLite")):
        page.get_by_label("Search for any text or id").fill(words)
        expect(page.locator(".entry .title")).to_have_text([name])


def test_findings_with_one_message_are_told_apart_before_they_are_opened(show):
    found = (finding(service="billing", operations=[attempt(delivery_id=x)]) for x in "ab")
    expect(show(analysis(*found)).locator(".entry > summary")).to_contain_text(
        ["billing · delivery a · ", "billing · delivery b · "]
    )
