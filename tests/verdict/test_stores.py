"""What a run changed in stores, against two baselines. Each world is built by hand."""

import gzip
import itertools
import json
import uuid
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from agentidem_analyzer.model.records import Settings
from agentidem_analyzer.world.contents import changed_content, content_of
from support import codes, op, request
from verdict.notation import (
    LOST_ACK,
    REFUSED,
    RETURNED,
    added,
    altered,
    bounds,
    commit,
    does,
    in_stores,
    look,
    lost,
    verdict,
    world_of,
)

DUPLICATE, POSSIBLE, LOST = "duplicate_write", "possible_duplicate_write", "lost_write"
_ticks = itertools.count(1)


def now(days=0):
    return (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days, next(_ticks))).isoformat()


def refund(order="o1", **more):
    fields = {"id": next(_ticks), "order": order, "ref": str(uuid.uuid4()), "at": now()}
    return added("refunds", **fields | more)


def line(text):
    return added("app.log", noun="line", text=f"{now()} {text}")


def found(*arguments, **options):
    return [(x.code, x.operation) for x in in_stores(*arguments, **options).result.findings]


def test_a_doubled_row_is_certain_only_in_a_named_store():
    [doubled] = in_stores(lambda: [refund()], [refund(), refund()]).result.findings
    assert (doubled.code, doubled.operation, bounds(doubled)) == (DUPLICATE, "refunds", (2, 2))
    assert (len(doubled.held.baseline), len(doubled.held.here)) == (1, 2)
    [doubt] = in_stores(lambda: [refund()], [refund(), refund()], is_named=False).result.findings
    assert (doubt.code, "--store" in doubt.fix) == (POSSIBLE, True)
    assert found(lambda: [refund(), refund()], [refund(), refund()]) == []


def test_a_repeat_is_found_in_a_run_that_then_stops():
    def usual():
        return [refund("o1"), refund("o2"), line("paid o1"), line("paid o2")]

    got = found(usual, [refund("o1"), refund("o1"), line("paid o1"), line("paid o1")])
    assert got == [(code, x) for code in (DUPLICATE, LOST) for x in ("refunds", "app.log")]


def test_a_repeat_that_differs_does_not_pass_for_the_row_that_is_missing():
    def usual():
        return [refund("o1", by="card"), refund("o2", by="card")]

    got = found(usual, [refund("o1", by="card"), refund("o1", by="bank")])
    assert got == [(POSSIBLE, "refunds"), (LOST, "refunds")]


def test_another_line_is_no_certain_repeat_though_its_time_makes_noise():
    got = found(lambda: [line("paid o1")], [line("timed out"), line("paid o1")])
    assert got == [(POSSIBLE, "app.log")]


@pytest.mark.parametrize(
    ("usual", "left"),
    [({"state": "done"}, {"state": "claimed"}), ({"sent": 1}, {"sent": 0})],
    ids=["a claim", "an outbox"],
)
def test_a_row_that_the_work_did_not_finish_is_no_repeat(usual, left):
    def rows(last):
        return [added("jobs", id=1, job="a", **usual), added("jobs", id=2, job="b", **last)]

    assert found(lambda: rows(usual), rows(left), commits=(4, 3)) == []


@pytest.mark.parametrize("harmless", [None, "jobs", "attempts", "jobs.attempts", "/data/app.db"])
def test_a_count_of_attempts_is_a_repeat_until_it_is_declared_harmless(harmless):
    def job(attempts):
        return [altered("jobs", {"id": 1}, attempts=(0, attempts))]

    got = in_stores(lambda: job(1), job(2), harmless=[harmless or "other.attempts"]).result
    assert codes(got) == ([] if harmless else [DUPLICATE])
    assert all("--harmless jobs.attempts" in each.fix for each in got.findings)


def test_a_harmless_column_or_file_hides_no_other():
    def changes(times):
        account = altered("accounts", {"id": 1}, attempts=(0, times), balance=(0, 5 * times))
        return [account, *(line("paid") for _ in range(times))]

    got = found(lambda: changes(1), changes(2), harmless=["attempts", "*.log"])
    assert got == [(DUPLICATE, "accounts")]


@pytest.mark.parametrize(
    ("start", "once", "twice", "code"),
    [
        (100, 90, 80, DUPLICATE),
        ("1.10", "1.20", "1.30", DUPLICATE),
        (0.1, 0.1 + 0.1, 0.1 + 0.1 + 0.1, DUPLICATE),
        (0, 10**18, 2 * 10**18, DUPLICATE),
        (100, 110, 121, POSSIBLE),
        (None, 10, 20, DUPLICATE),
        (None, 90, 80, POSSIBLE),
        (None, 1, 0, POSSIBLE),
        ("2026-01-01", "2026-01-31", "2026-03-02", DUPLICATE),
        ("Hello. ", "Hello. Refunded. ", "Hello. Refunded. Refunded. ", DUPLICATE),
        ("7,", "7,8,", "7,8,8,", POSSIBLE),
        ("", "a;b;", "a;a;b;", POSSIBLE),
        (*(json.dumps([{"order": "o1"}] * times) for times in (0, 1, 2)), DUPLICATE),
        (None, ["o1"], ["o1", "o1"], DUPLICATE),
    ],
)
def test_a_value_that_was_changed_twice(start, once, twice, code):
    def account(value):
        if start is None:
            return [added("accounts", owner="ann", value=value, at=now())]
        return [altered("accounts", {"id": 1}, value=(start, value), at=("2025-01-01", now()))]

    assert found(lambda: account(once), account(twice)) == [(code, "accounts")]
    assert found(lambda: account(once), account(once)) == []


def test_a_number_that_moves_by_chance_is_in_doubt_after_more_commits_but_a_time_is_not():
    def account(unit):
        return [altered("accounts", {"id": 1}, value=(5, unit + next(_ticks)))]

    assert found(lambda: account(10), account(20)) == [(POSSIBLE, "accounts")]
    assert found(lambda: account(10), account(10), commits=(1, 1)) == []
    for epoch in (2 * 10**each for each in (9, 12, 15, 18)):
        assert found(partial(account, epoch), account(epoch)) == []


@pytest.mark.parametrize(("is_an_id", "expected"), [(False, [POSSIBLE]), (True, [])])
def test_a_services_id_in_a_new_row_is_no_sum(is_an_id, expected):
    def run(spec, number, times, **known):
        spans = [op(effect_id=str(number + (not is_an_id))), *(commit() for _ in range(times))]
        return verdict(spec, *spans, world=world_of([added("jobs", ticket=number)]), **known)

    known = {"baseline": run("baseline", 11, 1), "again": [run("baseline", 12, 1)]}
    assert codes(run(LOST_ACK, 13, 2, **known).result) == expected


@pytest.mark.parametrize(
    ("once", "commits", "expected"), [(50, 3, [POSSIBLE]), (50, 2, []), (1, 3, [])]
)
def test_a_number_in_a_new_row_that_ends_at_zero(once, commits, expected):
    def run(spec, left, times, **known):
        first = commit(observation="LOST", fault__scenario=LOST_ACK) if known else commit()
        spans = [op(), first, *(commit() for _ in range(times - 1))]
        return verdict(spec, *spans, world=world_of([added("stock", sku="a", left=left)]), **known)

    assert codes(run(LOST_ACK, 0, commits, baseline=run("baseline", once, 3)).result) == expected


@pytest.mark.parametrize(("first_try", "expected"), [("SUCCESS", []), ("FAILED", [POSSIBLE])])
def test_a_change_before_the_fault_is_in_doubt_if_the_run_had_strayed(first_try, expected):
    def run(spec, left, status, *then, **known):
        spans = [commit(at=1), look(status=status, at=3), commit(at=5), *then]
        return verdict(spec, *spans, world=world_of([added("stock", left=left)]), **known)

    baseline = run("baseline", 7, "SUCCESS", op(at=7), commit(at=9))
    got = run(LOST_ACK, 8, first_try, lost(at=7), baseline=baseline).result
    assert [each for each in codes(got) if each != LOST] == expected


def test_a_fallback_after_a_refusal_is_in_doubt_once_a_redelivery_makes_the_usual_write():
    def codes_after(*then):
        refused = does("refund", ["o1"], status="FAILED", fault__scenario=REFUSED, at=1)
        baseline = verdict("baseline", does("refund", ["o1"]))
        got = verdict(REFUSED, refused, does("credit", ["o1"], at=5), *then, baseline=baseline)
        return [x.operation for x in got.result.findings if x.code == POSSIBLE]

    assert codes_after() == []
    assert codes_after(does("refund", ["o1"], at=9, invocation__id="second")) == ["credit"]


def test_a_subscription_that_begins_now_is_extended_twice():
    def plan(days):
        return [added("plans", owner="ann", ends=now(days))]

    assert (found(lambda: plan(30), plan(60)), found(lambda: plan(30), plan(30))) == (
        [(POSSIBLE, "plans")],
        [],
    )


@pytest.mark.parametrize("baselines_differ_by", [0, 1])
@pytest.mark.parametrize(("ahead", "expected"), [(0, []), (900, [POSSIBLE])])
def test_a_time_is_held_against_the_clock(baselines_differ_by, ahead, expected):
    def run(spec, at, ahead=0, **known):
        ends = datetime.fromtimestamp(at + 900 + ahead, UTC).isoformat()
        world = world_of([altered("plans", {"id": 1}, ends=(None, ends))])
        return verdict(spec, op(), world=replace(world, began=at, ended=at + 1), **known)

    known = {"baseline": run("baseline", 0), "again": [run("baseline", baselines_differ_by)]}
    assert codes(run(LOST_ACK, 3600, ahead, **known).result) == expected


@pytest.mark.parametrize(
    ("off", "on", "has_a_time", "after_a_failure"),
    [(0, 1, False, [LOST]), (0, 1, True, [LOST]), ("off", "on", True, [])],
)
def test_a_switch_that_is_flipped_twice(off, on, has_a_time, after_a_failure):
    def run(spec, to, **known):
        row = altered("flags", {"id": 1}, on=(off, to), at=(None, now() if has_a_time else None))
        return verdict(spec, op(), world=world_of([row]), **known)

    known = {"baseline": run("baseline", on), "again": [run("baseline", on)]}
    known["deliveries"] = [RETURNED] * 2
    assert codes(run("duplicate_delivery", off, **known).result) == [POSSIBLE]
    assert codes(run("duplicate_delivery", on, **known).result) == []
    assert codes(run(LOST_ACK, off, **known).result) == after_a_failure


def written(path, before, after):
    path.write_bytes(before)
    was = content_of(path) if before else None
    path.write_bytes(before + after)
    return changed_content(was, path, path.name)


@pytest.mark.parametrize("before", [b"", b"\0" * 1000], ids=["new", "old"])
def test_a_binary_file_is_in_doubt_only_if_it_grew_again(tmp_path, before):
    def packed(times=1, more=b""):
        data = b"".join(gzip.compress(b"ch_1", mtime=next(_ticks)) for _ in range(times))
        return written(tmp_path / "x.gz", before, data + more)

    assert found(packed, packed(more=b"\0"), kind="files") == []
    assert found(packed, packed(2), kind="files") == [(DUPLICATE, "x.gz")]
    assert found(packed, packed(2, b"\0"), kind="files") == [(POSSIBLE, "x.gz")]


def test_a_column_of_a_csv_file_is_masked_and_declared_harmless_by_its_name(tmp_path):
    lines = partial(written, tmp_path / "u.csv", b"user,password,tries\n")
    once = partial(lines, b"bob,hunter2hunter2,1\n")
    [doubled] = in_stores(once, once() * 2, kind="files").result.findings
    assert doubled.held.baseline == ['user="bob" password="[masked]" tries="1"']

    def tried(times):
        once()
        was = content_of(path := tmp_path / "u.csv")
        path.write_text(f"user,password,tries\nbob,hunter2hunter2,{1 + times}\n")
        return changed_content(was, path, path.name)

    [moved] = in_stores(partial(tried, 1), tried(2), kind="files").result.findings
    assert "--harmless u.csv.tries" in moved.fix
    assert found(partial(tried, 1), tried(2), kind="files", harmless=["u.csv.tries"]) == []


def test_an_empty_folder_that_the_baseline_filled_is_no_repeat():
    def codes_with(folder):
        claim = added("claim", noun="file")
        baseline = verdict("baseline", op(), world=world_of([claim, added("out/a", noun="file")]))
        known = {"world": world_of([claim, added(folder, noun="folder")]), "baseline": baseline}
        return codes(verdict(LOST_ACK, op(), deliveries=[RETURNED] * 2, **known).result)

    assert (codes_with("out/"), codes_with("other/")) == ([LOST], [POSSIBLE, LOST])


@pytest.mark.parametrize(("kind", "family"), [("redis", "job:*"), ("files", "outbox/*.json")])
def test_keys_and_files_with_fresh_names(kind, family):
    def fresh():
        return added(family.replace("*", uuid.uuid4().hex), family=family, order="o1")

    assert found(lambda: [fresh()], [fresh()], kind=kind) == []
    assert found(lambda: [fresh()], [fresh(), fresh()], kind=kind) == [(DUPLICATE, family)]


def test_a_line_in_another_file_of_one_folder_is_blamed_on_that_file():
    def lines(*files):
        return [added(each, family="*.txt", text=each[0]) for each in files]

    for extra, name in (("errors.txt", "errors.txt"), ("try2.txt", "*.txt")):
        assert found(lambda: lines("paid.txt"), lines("paid.txt", extra)) == [(POSSIBLE, name)]


def test_a_gap_in_a_sequence_is_no_repeat_in_the_rows_that_refer_to_it():
    def orders(first):
        numbered = list(enumerate("ab", first))
        parents = [added("orders", id=number, sku=sku) for number, sku in numbered]
        return parents + [added("items", id=x, of=x, sku=sku) for x, sku in numbered]

    assert found(lambda: orders(1), orders(2), commits=(1, 1)) == []
    assert set(found(lambda: orders(1), orders(2), commits=(1, 2))) == {(POSSIBLE, "items")}


def test_a_store_that_is_not_reset():
    def moved(start, by=5):
        return [altered("accounts", {"id": 1}, balance=(start, start + by)), refund()]

    starts = itertools.count(0, 5)
    assert found(lambda: moved(next(starts)), moved(50), is_named=False) == []
    assert found(lambda: moved(next(starts)), moved(50, 10), is_named=False) == [
        (POSSIBLE, "accounts")
    ]
    later = verdict("baseline", op(), world=world_of([], is_named=False))
    first = verdict("baseline", op(), world=world_of([refund()], is_named=False), again=[later])
    assert [(x.code, x.operation) for x in first.result.findings] == [
        ("unwitnessed_effect", "refunds")
    ]


@pytest.mark.parametrize(
    ("service", "status", "expected"),
    [("stripe", "SUCCESS", []), (None, "SUCCESS", [POSSIBLE]), (None, "FAILED", [LOST])],
)
def test_an_extra_row_after_a_lost_reply(service, status, expected):
    fault = {"observation": "LOST", "fault__scenario": LOST_ACK}
    baseline = verdict("baseline", request(request__service=service))
    send = request(None, status, request__service=service, **fault)
    got = verdict(LOST_ACK, send, baseline=baseline, world=world_of([refund()]))
    assert codes(got.result) == expected


def test_each_place_has_its_own_finding_and_no_write_is_blamed_for_it():
    def usual():
        return [refund(), added("mails", to="ann"), added("claims", event="e1")]

    got = found(usual, usual() + usual()[:2])
    assert got == [(DUPLICATE, "refunds"), (DUPLICATE, "mails")]


def test_what_is_missing_is_lost_and_fails_only_where_that_was_asked():
    def usual():
        return [refund(), altered("accounts", {"id": 1}, balance=(0, 5), seen=(False, True))]

    here = [altered("accounts", {"id": 1}, balance=(0, 0), seen=(False, True))]
    got = in_stores(usual, here, commits=(2, 1)).result
    assert ([x.operation for x in got.findings], got.safe) == (["refunds", "accounts"], True)
    strict = in_stores(usual, here, commits=(2, 1), exactly_once=True).result
    assert (codes(strict), strict.safe) == ([LOST, LOST], False)


def test_the_next_message_may_add_its_own_row_but_not_the_same_one():
    def codes_with(order):
        def under(each):
            return op(identity=each, invocation__delivery_id=each)

        rows = [added("refunds", order=each, at=now()) for each in ("o1", "o1", "o1", order)]
        first, second = (verdict("baseline", under("m1"), world=world_of([x])) for x in rows[:2])
        known = {"baseline": first, "again": [second], "world": world_of(rows[2:])}
        return codes(verdict("duplicate_delivery", under("m1"), under("m2"), **known).result)

    assert (codes_with("o2"), codes_with("o1")) == ([], [POSSIBLE])


def test_a_witness_settles_a_write_whose_commit_was_struck_but_not_a_fallback():
    def codes_after(*then):
        world = world_of([added("refunds", order="o1")])
        save = does("save", ["o1"], status="UNKNOWN", at=1, lasts=2)
        struck = commit(at=2, observation="LOST", fault__scenario=LOST_ACK)
        baseline = verdict("baseline", does("save", ["o1"]), commit(), world=world)
        return codes(verdict(LOST_ACK, save, struck, *then, baseline=baseline, world=world).result)

    assert (codes_after(), codes_after(does("post", ["o1"], at=9))) == ([], [POSSIBLE])


def test_an_extra_row_after_a_refusal_is_no_repeat():
    refused = lost(REFUSED, status="FAILED")
    known = {"baseline": verdict("baseline", op()), "settings": Settings(harmless=("refund",))}
    assert verdict(REFUSED, refused, world=world_of([refund()]), **known).result.safe


def test_ten_thousand_rows_are_matched_though_many_differ():
    """Comparing each with each would not end within the tests' time limit."""

    def rows(unfinished=0):
        states = ["claimed"] * unfinished + ["done"] * (10_000 - unfinished)
        return [added("jobs", job=f"j{x}", state=y, at=now()) for x, y in enumerate(states)]

    assert found(rows, [*rows(5_000), added("jobs", job="j9999", state="done", at=now())]) == [
        (DUPLICATE, "jobs")
    ]
