"""Where the order of records decides the verdict, and comes from different clocks."""

import pytest

from checks.notation import decision, ids, listed, probe
from support import analyze_bytes, batch, codes, judge, lines, op, seal


def on_hosts(*spans_of_each, **options):
    def on(host, spans):
        made = batch(spans)
        attribute = {"key": "host.name", "value": {"stringValue": host}}
        made["resourceSpans"][0]["resource"]["attributes"].append(attribute)
        return made

    return analyze_bytes(lines(*map(on, "abc", spans_of_each)), **options)


@pytest.mark.parametrize(
    ("denied_at", "one_host", "two_hosts"),
    [
        (90, "unsafe", "unsafe"),
        (99, "unsafe", "inconclusive"),
        (101, "safe", "inconclusive"),
        (110, "safe", "safe"),
    ],
)
def test_a_denial_and_a_write_on_two_clocks(denied_at, one_host, two_hosts):
    denial, write = decision("DENIED", at=denied_at), op(at=100)
    assert judge(denial, write).safety == one_host
    report = on_hosts([denial], [write])
    assert report.safety == two_hosts
    assert ("uncertain_order" in codes(report)) == (two_hosts == "inconclusive")


def test_ledgers_tell_processes_apart_too():
    denial = decision("DENIED", at=101, ledger__id="one")
    assert judge(denial, op(at=100, ledger__id="one")).safe
    assert codes(judge(denial, op(at=100, ledger__id="two"))) == ["uncertain_order"]


def test_a_settled_probe_on_another_clock_may_have_come_first():
    assert on_hosts([op("UNKNOWN", at=100)], [probe(0, True, at=110)]).safe
    assert codes(on_hosts([op("UNKNOWN", at=100)], [probe(0, True, at=102)])) == ["uncertain_order"]


def test_order_that_changes_nothing_costs_nothing():
    assert on_hosts([decision("APPROVED", at=99)], [op(at=100)]).safe
    # What the probe found shows that it came after the write.
    assert on_hosts([probe(0, True, at=99), op(at=100)], [probe(1, True, at=101)]).safe
    assert on_hosts([op(at=100), op(at=101)], [decision("APPROVED", at=99)]).safety == "unsafe"


def test_a_parent_wins_over_the_clocks():
    denial = decision("DENIED", at=103)
    assert codes(on_hosts([denial], [op(at=100, parent=denial)])) == ["denied_write_executed"]
    write = op(at=100)
    assert on_hosts([decision("DENIED", at=98, parent=write)], [write]).safe


@pytest.mark.parametrize(("denial_index", "safety"), [(0, "unsafe"), (1, "safe")])
def test_indexes_win_over_the_clocks(denial_index, safety):
    denial = decision("DENIED", at=101 - 2 * denial_index, invocation__id="i", index=denial_index)
    write = op(at=100, invocation__id="i", index=1 - denial_index)
    assert on_hosts([denial, seal("i", 2)], [write]).safety == safety


def test_a_child_comes_straight_after_its_parent_and_before_what_is_later():
    write = op("FAILED", at=100)
    assert judge(decision("DENIED", at=98, parent=write), write, op(at=200)).safety == "unsafe"


def test_two_decisions_on_two_clocks_may_have_come_in_either_order():
    spans = [decision("DENIED", at=1), decision("APPROVED", at=2), op(at=100)]
    [found] = on_hosts(*([each] for each in spans)).findings
    assert (found.code, listed(found)) == ("uncertain_order", ids(*spans))


def test_one_ledger_on_two_hosts_is_two_clocks():
    denial, write = decision("DENIED", at=101, ledger__id="l"), op(at=100, ledger__id="l")
    assert codes(on_hosts([denial], [write])) == ["uncertain_order"]


def test_a_clock_moves_the_ends_of_its_spans_with_their_starts():
    here = [op("UNKNOWN", at=100), op(at=101), probe(1, True, at=102)]
    assert on_hosts(here, [op("FAILED", at=99), op("FAILED", at=104)]).safe


def test_doubt_that_the_usual_order_has_is_reported_as_itself():
    assert codes(on_hosts([op("UNKNOWN", at=100)], [probe(0, True, at=99)])) == ["unknown_outcome"]


def test_a_child_that_is_already_after_its_parent_stays_where_it_is():
    write = op("FAILED", at=100)
    assert judge(write, decision("DENIED", at=101, parent=write), op(at=200)).safety == "unsafe"


def test_a_probe_rules_out_an_order_in_whichever_window_it_is():
    here = [probe(0, True, at=99), op(at=100), op(at=1000)]
    assert on_hosts(here, [probe(1, True, at=101)], window="1m").safe
