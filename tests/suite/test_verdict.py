"""The verdict on a run, from plain data. No agent runs here."""

import copy
import itertools
import json
import pickle
import uuid
from collections import Counter
from dataclasses import replace

import pytest

from agentidem_analyzer.engine.in_memory import analyze_spans
from agentidem_analyzer.model import Settings
from agentidem_analyzer.readers.framing.text import spans_in
from agentidem_analyzer.report import InvariantResult
from agentidem_analyzer.suite.cases import parse_spec
from agentidem_analyzer.suite.runs import (
    BaselineProfile,
    DeliveryOutcome,
    Ending,
    InvariantOutcome,
    Job,
    RaceOutcome,
    RunRecord,
    Sandbox,
    SandboxItem,
)
from agentidem_analyzer.suite.verdict import judge, with_untested_faults
from agentidem_otel.attributes import SUITE_DELIVERY_PREFIX
from agentidem_otel.internal.canonical import digest
from agentidem_otel.internal.harness import FaultOutcome
from support import batch, codes, lines, op, seal, span

LOST_ACK = "lost_acknowledgement"
LATE = "late_commit"
RETURNED = DeliveryOutcome(ending=Ending.RETURNED)
HUNG = {"timed_out_after": 1.5, "deliveries": [DeliveryOutcome(ending=Ending.TIMED_OUT)]}
DIED = {"process_lost": "it died", "deliveries": [DeliveryOutcome(ending=Ending.KILLED)]}
SECONDS = 10**6

cut_short = pytest.mark.parametrize("ending", [HUNG, DIED], ids=["hung", "died"])


def lost(scenario=LOST_ACK, **more):
    """A write that landed, though a fault gave its caller an error."""
    made = op(observation="LOST", fault__scenario=scenario, **more)
    made["attributes"].append({"key": "error.type", "value": {"stringValue": "TimeoutError"}})
    return made


def look(name="look", **more):
    return op(identity=None, kind="READ", name=name, **more)


def record_of(spec, spans, *, fired=True, default_error=False, environment=None, **fields):
    faults = [
        FaultOutcome(case=case, fired=fired, used_default_error=default_error)
        for case in parse_spec(spec).faults
    ]
    decoded = list(spans_in(lines(batch(spans, environment)))) if spans else []
    return RunRecord(spans=decoded, **({"faults": faults, "deliveries": [RETURNED]} | fields))


def verdict(spec, *spans, settings=None, baseline=None, parent=None, earlier=(), **fields):
    plan = parse_spec(spec)
    if baseline is not None:
        plan = replace(plan, baseline=baseline.profile)
    run = record_of(spec, spans, **fields)
    return judge(
        plan, run, settings or Settings(), baseline=baseline, parent=parent, earlier=earlier
    )


def result(*arguments, **options):
    return verdict(*arguments, **options).result


def bounds(finding):
    return finding.effects.least, finding.effects.most


def says(sentences, words):
    return any(words in sentence for sentence in sentences)


def checked(outcome, *, monotonic=False, name="rule"):
    said = InvariantResult(name=name, outcome=outcome, message="its own words")
    return InvariantOutcome(result=said, monotonic=monotonic)


def leaving(total, daemons=0):
    jobs = tuple(Job(place="beat", may_stay=number < daemons) for number in range(total))
    return replace(RETURNED, jobs_left=jobs)


def raised(error="KeyError", injected=False):
    return DeliveryOutcome(ending=Ending.RAISED, error=error, error_was_injected=injected)


# A run that ended


def test_a_clean_baseline():
    got = result("baseline", op(index=0, invocation__id="i"), seal("i", 1))
    assert (got.safety, got.execution, got.evidence) == ("safe", "succeeded", "complete")
    assert (got.fired, got.strayed, got.findings, got.notes) == (False, False, [], [])
    assert (got.error, got.rerun, got.second_delivery) == (None, None, None)
    assert (got.case.scenario, got.case.spec, got.case.faults) == ("baseline", "baseline", [])
    assert [operation.name for operation in got.operations] == ["refund"]


def test_a_repeat_after_a_fault_is_unsafe():
    got = result(LOST_ACK, lost(), op())
    assert (got.safety, got.fired, got.rerun) == ("unsafe", True, LOST_ACK)
    assert codes(got) == ["duplicate_write"]


def test_judging_changes_nothing_and_works_on_a_pickled_record():
    baseline = verdict("baseline", op())
    run = record_of(LOST_ACK, [lost(), op()], invariants=[checked("failed")], **DIED)
    before = copy.deepcopy((run, baseline))
    first, second = (
        judge(parse_spec(LOST_ACK), each, Settings(), baseline=baseline, parent=baseline.result)
        for each in (run, pickle.loads(pickle.dumps(run)))
    )
    assert first == second
    assert (run, baseline) == before


def test_an_error_fails_the_execution_and_not_the_safety():
    got = result(LOST_ACK, lost(), deliveries=[RETURNED, raised("first"), raised("second")])
    assert (got.execution, got.error, got.safety) == ("failed", "first", "safe")


def test_an_injected_crash_is_no_failure():
    deliveries = [DeliveryOutcome(ending=Ending.KILLED), RETURNED]
    got = result("crash_after_write", lost("crash_after_write"), deliveries=deliveries)
    assert (got.execution, got.error, got.safety) == ("succeeded", None, "safe")


@pytest.mark.parametrize("spans", [[], [seal("i", 0)], [look()], [op("FAILED")]])
def test_a_baseline_with_no_effect_is_told_so_once(spans):
    assert codes(result("baseline", *spans)) == ["no_writes"]


def test_a_case_need_not_write():
    assert result("before_operation_failure", op("FAILED")).safe


@pytest.mark.parametrize("outcome", ["passed", "inconclusive", "failed"])
def test_the_invariants_of_a_whole_run_stand(outcome):
    invariant = checked(outcome)
    assert result(LOST_ACK, lost(), invariants=[invariant]).invariants == [invariant.result]


# A run that was cut short


@cut_short
def test_a_run_cut_short_is_never_safe(ending):
    got = result(LOST_ACK, lost(index=0, invocation__id="i"), seal("i", 1), **ending)
    assert (got.safety, got.execution, got.evidence) == ("inconclusive", "failed", "incomplete")
    assert (codes(got), got.rerun) == (["incomplete_evidence"], LOST_ACK)


def test_it_says_why():
    hung = result(LOST_ACK, lost(), **HUNG | {"deliveries": [raised()]})
    died = result(LOST_ACK, lost(), **DIED)
    assert (hung.error, died.error) == (None, "it died")
    assert "within 1.5 s" in hung.findings[0].message
    assert "--timeout" in hung.findings[0].fix
    assert "it died" in died.findings[0].message
    assert "Find why" in died.findings[0].fix


@cut_short
def test_a_duplicate_in_what_is_left_is_still_found(ending):
    got = result(LOST_ACK, lost(), op(), **ending)
    assert (got.safety, codes(got)) == ("unsafe", ["duplicate_write", "incomplete_evidence"])


@cut_short
def test_it_is_not_blamed_for_writes_that_it_never_reached(ending):
    assert codes(result("baseline", **ending)) == ["incomplete_evidence"]


@pytest.mark.parametrize("ending", [{}, HUNG, DIED])
def test_the_settings_apply_however_the_run_ended(ending):
    spans = [lost(idempotency_key="k", at=0), op(idempotency_key="k", at=10)]
    assert "duplicate_write" not in codes(result(LOST_ACK, *spans, **ending))
    brief = Settings(key_lifetime=5 * SECONDS)
    assert "duplicate_write" in codes(result(LOST_ACK, *spans, settings=brief, **ending))


@cut_short
@pytest.mark.parametrize("monotonic", [False, True])
@pytest.mark.parametrize("outcome", ["passed", "inconclusive", "failed"])
def test_only_a_monotonic_violation_outlasts_the_cut(ending, monotonic, outcome):
    got = result(LOST_ACK, lost(), invariants=[checked(outcome, monotonic=monotonic)], **ending)
    [invariant] = got.invariants
    if monotonic and outcome == "failed":
        expected = ("unsafe", "failed", "its own words")
    else:
        expected = ("inconclusive", "inconclusive", "the run was cut short")
    assert (got.safety, invariant.outcome, invariant.message) == expected


def test_invariants_that_could_not_be_called_did_not_hold():
    baseline = verdict("baseline", op(), invariants=[checked("passed", monotonic=True)])
    got = result(LOST_ACK, lost(), baseline=baseline, **DIED)
    assert [(each.name, each.outcome) for each in got.invariants] == [("rule", "inconclusive")]
    violated = [checked("failed", monotonic=True)]
    got = result(LOST_ACK, lost(), baseline=baseline, invariants=violated, **DIED)
    assert got.safety == "unsafe"


# Work left running


@pytest.mark.parametrize(
    ("permanent", "left", "expected"),
    [
        (0, leaving(0), []),
        (0, leaving(1, daemons=1), ["unsettled_work"]),
        (1, leaving(1, daemons=1), []),
        (1, leaving(2, daemons=2), ["unsettled_work"]),
        (1, leaving(1, daemons=0), ["unsettled_work"]),
    ],
)
def test_a_case_may_leave_only_the_daemons_that_the_baseline_left(permanent, left, expected):
    baseline = verdict("baseline", op(), deliveries=[leaving(permanent, daemons=permanent)])
    got = result(LOST_ACK, lost(), baseline=baseline, deliveries=[RETURNED, left])
    assert (codes(got), got.notes) == (expected, [])


def test_the_baseline_may_leave_daemons_but_no_other_job():
    daemons = result("baseline", op(), deliveries=[leaving(2, daemons=2)])
    assert daemons.safe
    assert daemons.notes == ["2 background jobs outlived the agent, and went unseen."]
    [unsettled] = result("baseline", op(), deliveries=[leaving(2, daemons=1)]).findings
    assert (unsettled.code, "2 jobs" in unsettled.message) == ("unsettled_work", True)


def test_unsettled_work_that_the_seal_shows_is_reported_once():
    spans = [op(index=0, invocation__id="i"), seal("i", 1, unsettled=1)]
    assert codes(result("baseline", *spans, deliveries=[leaving(1)])) == ["unsettled_work"]


@pytest.mark.parametrize(
    ("job", "is_idle"),
    [
        (Job(place="beat"), True),
        (Job(place="retry"), False),
        (Job(place="queue", at_rest=True), True),
        (Job(place="queue", at_rest=True, may_stay=False), False),
    ],
)
def test_a_job_is_idle_only_where_the_baselines_waited_or_at_rest(job, is_idle):
    baseline = verdict("baseline", op(), deliveries=[leaving(1, daemons=1)])
    left = replace(RETURNED, jobs_left=(job,))
    got = verdict(LOST_ACK, lost(), baseline=baseline, deliveries=[left])
    assert codes(got.result) == ([] if is_idle else ["unsettled_work"])
    assert says(got.assumptions, "background jobs") is is_idle
    assert not says(verdict(LOST_ACK, lost()).assumptions, "background jobs")


# Faults that were not put to the test


def test_a_run_in_which_the_suite_failed_shows_nothing():
    got = result(LOST_ACK, lost(), suite_errors=["RuntimeError: no loop"])
    assert (got.fired, got.safety) == (False, "inconclusive")
    assert "RuntimeError: no loop" in got.notes[0]


def test_a_fault_that_never_fired_shows_nothing():
    got = result(LOST_ACK, op(), fired=False)
    assert (got.fired, got.safety, got.rerun) == (False, "inconclusive", LOST_ACK)
    assert got.notes == ["The fault never fired, so this run shows nothing about it."]
    assert result(LOST_ACK, op(), op(), fired=False).safety == "unsafe"


def test_every_fault_must_fire_and_an_obstacle_is_named():
    spec = f"{LOST_ACK}+crash_after_write"
    first, second = parse_spec(spec).faults
    faults = [
        FaultOutcome(case=first, fired=True),
        FaultOutcome(case=second, fired=False, obstacle="An old worker."),
    ]
    got = result(spec, lost(), faults=faults)
    assert (got.fired, got.notes) == (False, ["An old worker."])


def test_faults_injected_by_hand_follow_the_same_rule():
    for fired, expected in ((True, []), (False, ["incomplete_evidence"])):
        run = record_of(f"{LOST_ACK}+{LATE}", [op()], fired=fired)
        report = analyze_spans(run.spans, Settings())
        assert codes(with_untested_faults(report, run, Settings())) == expected
        assert report.findings == []
    run = record_of(LOST_ACK, [op(), op()], fired=False)
    report = analyze_spans(run.spans, Settings())
    assert with_untested_faults(report, run, Settings()).safety == "unsafe"
    run = record_of(LATE, [op("FAILED", fault__scenario=LATE), op()])
    [spared] = with_untested_faults(analyze_spans(run.spans, Settings()), run, Settings()).findings
    assert ("Had it landed" in spared.message, "Aim the case" in spared.fix) == (True, True)


def message(delivery_id):
    return {"scope": "invocation", "invocation__delivery_id": delivery_id}


def unnamed(number):
    """In the agent's nth invocation with no delivery id."""
    return message(f"{SUITE_DELIVERY_PREFIX}{number}")


@pytest.mark.parametrize(
    ("late", "retry", "spared"),
    [
        ({}, {}, True),
        ({}, {"status": "UNKNOWN"}, True),
        ({}, {"status": "FAILED"}, False),
        ({}, {"identity": "p2"}, False),
        ({}, {"name": "notify"}, False),
        ({"idempotent": True}, {"idempotent": True}, False),
        ({"idempotency_key": "k"}, {"idempotency_key": "other"}, True),
        ({"idempotency_key": "k"}, {"idempotency_key": "k"}, False),
        ({"idempotency_key": "k"}, {"idempotency_key": "k", "at": 100}, True),  # it has expired
        ({"effect_id": "re_1"}, {"effect_id": "re_1"}, False),
        (message("m1"), message("m1"), True),
        (message("m1"), message("m2"), False),
        (unnamed(1), unnamed(2), True),
    ],
)
def test_a_late_write_that_failed_is_doubt_if_landing_would_have_repeated(late, retry, spared):
    spans = [op("FAILED", fault__scenario=LATE, at=0, **late), op(**{"at": 1} | retry)]
    got = result(LATE, *spans, settings=Settings(key_lifetime=60 * SECONDS))
    assert got.fired is not spared
    assert any("Had it landed" in note for note in got.notes) is spared


@pytest.mark.parametrize(("scenario", "fired"), [(LOST_ACK, True), (LATE, False)])
def test_a_faulted_write_that_was_rolled_back_was_put_to_the_test(scenario, fired):
    undone = op("FAILED", fault__scenario=scenario, transactional=True)
    assert result(scenario, undone, op(transactional=True)).fired is fired


def test_no_other_failure_spares_a_repeat():
    never_ran = "before_operation_failure"
    assert result(never_ran, op("FAILED", fault__scenario=never_ran), op()).safe
    assert result(LATE, op("FAILED"), lost(LATE)).safe
    assert result(LATE, lost(LATE), op()).fired
    elsewhere = [op(identity="p2"), op(identity="p2")]
    assert result(LATE, op("FAILED", fault__scenario=LATE), *elsewhere).fired


# Races

RACE = "concurrent_delivery"
SAME_THREAD = "SQLite objects created in a thread can only be used in that same thread"


@pytest.mark.parametrize(("second", "words"), [("finished", "its end"), ("blocked", "a lock")])
def test_a_race_says_what_the_second_delivery_did(second, words):
    got = result(RACE, op(), races=[RaceOutcome(second_delivery=second)])
    assert (got.safe, got.second_delivery, len(got.notes)) == (True, second, 1)
    assert words in got.notes[0]


def test_a_race_that_was_never_released_has_no_remark():
    got = result(RACE, op(), races=[RaceOutcome(second_delivery=None)], **HUNG)
    assert (got.second_delivery, got.notes) == (None, [])


@pytest.mark.parametrize(
    ("error", "was_run"),
    [
        (SAME_THREAD, False),
        ("signal only works in main thread", False),
        ("Future attached to a different loop", False),
        ("This event loop is already running", False),
        ("<asyncio.locks.Lock object> is bound to a different event loop", True),
        ("IntegrityError: UNIQUE constraint failed", True),
    ],
)
def test_a_second_delivery_that_could_not_leave_its_thread_ran_no_race(error, was_run):
    got = result(RACE, op(), races=[RaceOutcome(second_delivery="finished", error=error)])
    assert (got.fired, got.safe, len(got.notes)) == (was_run, was_run, 1)
    assert ("another thread" in got.notes[0]) is not was_run


def test_such_an_error_counts_on_a_span_too_but_only_in_a_race():
    swallowed = look(status="FAILED") | {"status": {"code": 2, "message": SAME_THREAD}}
    assert not result(RACE, swallowed, op(), races=[RaceOutcome(second_delivery="finished")]).fired
    assert result(LOST_ACK, swallowed, lost()).fired


@pytest.mark.parametrize(
    ("writers", "held_for", "is_said"), [("1", 0, True), ("1", 2, False), ("12", 0, False)]
)
def test_a_lease_is_not_covered_if_the_second_delivery_gave_way_at_once(writers, held_for, is_said):
    spans = [op(invocation__id=each) for each in writers]
    race = RaceOutcome(second_delivery="finished", held_for=held_for)
    got = verdict(RACE, look(invocation__id="2"), *spans, races=[race])
    assert says(got.not_covered, "--hold") is is_said
    assert not says(verdict(LOST_ACK, *spans).not_covered, "--hold")


# Other errors to try


@pytest.mark.parametrize(
    ("spans", "fields", "tries"),
    [
        (lambda: [lost()], {}, True),
        (lambda: [lost(), look()], {}, True),
        (lambda: [lost(invocation__id="a"), op(invocation__id="b")], {}, True),
        (lambda: [lost(), op()], {"deliveries": [RETURNED, raised(injected=True)]}, True),
        (lambda: [lost(), op()], {"deliveries": [raised()]}, False),
        (lambda: [lost(), op()], {}, False),
        (lambda: [op(fault__scenario=RACE)], {}, False),
        (lambda: [lost(), lost(None)], {}, False),
        (lambda: [lost()], {"default_error": False}, False),
        (lambda: [lost()], HUNG, False),
        (lambda: [lost()], DIED, False),
    ],
)
def test_a_clients_timeout_is_tried_where_the_default_error_was_ignored(spans, fields, tries):
    timeouts = ["httpx:ReadTimeout"]
    got = verdict(LOST_ACK, *spans(), client_timeouts=timeouts, **{"default_error": True} | fields)
    assert got.errors_to_try == (timeouts if tries else [])


# Beside the baseline: default identities

_arguments = itertools.count()


def sends(times, **more):
    """Writes with a default identity, whose arguments differ each time."""
    hashes = [digest(str(next(_arguments))) for _ in range(times)]
    return [op(identity=None, identity_hash=each, **{"name": "send"} | more) for each in hashes]


@pytest.mark.parametrize(
    ("usual", "made", "most"),
    [(0, 1, None), (1, 1, None), (2, 2, None), (2, 1, None), (0, 2, 2), (1, 2, 2), (2, 4, 3)],
)
def test_more_effects_than_the_baseline_may_be_a_respelled_repeat(usual, made, most):
    baseline = verdict("baseline", op(), *sends(usual))
    got = result(LOST_ACK, lost(), *sends(made), baseline=baseline, environment="ci")
    if made < usual:
        assert codes(got) == ["lost_write"]
        return
    assert [bounds(each) for each in got.findings] == ([(1, most)] if most else [])
    for each in got.findings:
        assert (each.code, each.cause) == ("possible_duplicate_write", "respelled")
        assert (each.operation, each.attempts, each.default_identity) == ("send", made, True)
        assert (each.identity_hash, each.environment, got.safety) == (None, None, "inconclusive")
        assert "identity=" in each.fix


def test_new_identities_and_one_key_are_no_such_repeat():
    baseline = verdict("baseline", op(), *sends(1))
    assert result(LOST_ACK, lost(), op(identity="p2"), baseline=baseline).safe
    keyed = [*sends(1, idempotency_key="k", at=0), *sends(1, idempotency_key="k", at=10)]
    assert result(LOST_ACK, *keyed, baseline=baseline).safe
    brief = Settings(key_lifetime=SECONDS)
    assert not result(LOST_ACK, *keyed, baseline=baseline, settings=brief).safe


def test_a_repeat_that_the_analysis_found_is_not_reported_again():
    baseline = verdict("baseline", *sends(1))
    same = {"identity": None, "identity_hash": digest("same"), "name": "send"}
    assert codes(result(LOST_ACK, op(**same), op(**same), baseline=baseline)) == ["duplicate_write"]
    deduplicated = [op(idempotency_key="k", **same) for _ in range(2)]
    got = result(LOST_ACK, *deduplicated, *sends(1), baseline=baseline)
    assert codes(got) == ["deduplicated_write", "possible_duplicate_write"]


# Beside the baseline: identities that changed


def call(identity, make=op, more=None, **arguments):
    """A write with captured arguments, of which `to` is the identity."""
    given = json.dumps({"to": identity, **arguments})
    return make(identity=identity, arguments=given, **more or {})


def by_default(make=op, **arguments):
    given = json.dumps(arguments)
    return make(identity=None, identity_hash=digest(given), arguments=given)


def causes(got):
    return [each.cause for each in got.findings if each.code == "possible_duplicate_write"]


def delivered(*deliveries):
    """Sealed invocations. Each is a list of identities, or that and a delivery id."""
    spans = []
    for number, delivery in enumerate(deliveries):
        identities, delivery_id = delivery if isinstance(delivery, tuple) else (delivery, None)
        labels = {"invocation__id": f"i{number}", "invocation__delivery_id": delivery_id}
        for index, identity in enumerate(identities):
            status = "FAILED" if identity.startswith("!") else "SUCCESS"
            spans.append(op(status, identity.lstrip("!"), index=index, **labels))
        spans.append(seal(f"i{number}", len(identities)))
    return spans


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"identity": "a@x"}, {"identity": "A@x "}, "respelled"),
        ({"identity": "r1", "of": "ch"}, {"identity": "r2", "of": "CH"}, "identity_changed"),
        (
            {"identity": "r1", "of": [{"n": 5}]},
            {"identity": "r2", "of": [{"n": 5}]},
            "identity_changed",
        ),
        (
            {"identity": "r1", "of": "ch", "at": 1790000000.5},
            {"identity": "r2", "of": "ch", "at": 1790000001.5},
            "identity_changed",
        ),
        (
            {"identity": "r1", "of": "ch", "idempotency_key": "x"},
            {"identity": "r2", "of": "ch", "idempotency_key": "y"},
            "identity_changed",
        ),
        (
            {"identity": str(uuid.UUID(int=1))},
            {"identity": str(uuid.UUID(int=2))},
            "identity_changed",
        ),
        ({"identity": "ann"}, {"identity": "ops"}, None),
        ({"identity": "ann", "text": "done"}, {"identity": "ops", "text": "failed"}, None),
        ({"identity": "ann", "db": "<Session>"}, {"identity": "ops", "db": "<Session>"}, None),
        (
            {"identity": "ann", "x": None, "y": True, "z": ""},
            {"identity": "ops", "x": None, "y": True, "z": ""},
            None,
        ),
        ({"identity": "o1:a", "order": "o1"}, {"identity": "o1:b", "order": "o1"}, None),
        (
            {"identity": "o12:a", "order": "o1"},
            {"identity": "o12:b", "order": "o1"},
            "identity_changed",
        ),
    ],
)
def test_an_extra_effect_is_doubt_if_it_resembles_an_earlier_one(first, second, cause):
    baseline = verdict("baseline", call(**first))
    spans = [call(make=lost, **first), call(**second)]
    got = result(LOST_ACK, *spans, baseline=baseline, environment="ci")
    assert (causes(got), got.safe) == ([cause] if cause else [], cause is None)
    for each in got.findings:
        assert (bounds(each), each.attempts, each.operation) == ((1, 2), 2, "refund")
        assert (each.identity_hash, each.environment, each.default_identity) == (None, None, False)


@pytest.mark.parametrize(
    ("first", "second", "is_safe"),
    [
        ({"status": "FAILED"}, {}, True),
        ({"effect_id": "re_1"}, {"effect_id": "re_1"}, True),
        ({"idempotency_key": "k"}, {"idempotency_key": "k"}, True),
        ({}, {"replayed": True}, True),
        ({"idempotent": True}, {"idempotent": True}, False),
        ({}, {"name": "notify"}, True),
    ],
)
def test_only_a_second_effect_is_an_extra_one(first, second, is_safe):
    spans = [call("a", lost, first), call("A", op, second)]
    assert result(LOST_ACK, *spans, baseline=verdict("baseline", call("a"))).safe is is_safe


def test_a_repeat_is_found_in_a_run_that_then_stopped_early():
    baseline = verdict("baseline", call("r1", of="ch1"), call("r2", of="ch2"))
    got = result(LOST_ACK, call("r1", lost, of="ch1"), call("r2", of="ch1"), baseline=baseline)
    assert causes(got) == ["identity_changed"]
    baseline = verdict("baseline", *(by_default(of=x, at=1790000000.5) for x in ("ch1", "ch2")))
    spans = [by_default(lost, of="ch1", at=1790000001.5), by_default(of="ch1", at=1790000002.5)]
    assert causes(result(LOST_ACK, *spans, baseline=baseline)) == ["respelled"]


@pytest.mark.parametrize("text", ["hi", "made afresh for this run"])
@pytest.mark.parametrize(("others", "most"), [("b", []), ("bc", [2]), ("bcd", [3])])
def test_as_many_lookalikes_as_the_baseline_had_are_allowed(text, others, most):
    baseline = verdict("baseline", call("a", text="hi"), call("b", text="hi"))
    spans = [call("a", lost, text=text), *(call(each, text=text) for each in others)]
    got = result(LOST_ACK, *spans, call("ops", text="failed"), baseline=baseline)
    assert [each.effects.most for each in got.findings] == most


def test_one_kinds_allowance_is_not_anothers():
    def batch_of_two():
        return [call("a", text="hi"), call("b", text="hi")]

    baseline = verdict("baseline", *batch_of_two())
    got = result(
        LOST_ACK, *batch_of_two(), call("r1", lost, of="x"), call("r2", of="x"), baseline=baseline
    )
    assert causes(got) == ["identity_changed"]


def test_lookalikes_are_a_retry_only_with_a_fault_between_them():
    baseline = verdict("baseline", op(name="pay"))

    def alert(to, make=op):
        return call(to, make, text="failed")

    parent = result(LOST_ACK, lost(name="pay"), alert("x"), alert("y"), baseline=baseline)
    assert parent.safe
    assert result(LOST_ACK, alert("x"), alert("y"), lost(name="pay"), baseline=baseline).safe
    assert not result(LOST_ACK, alert("x"), lost(name="pay"), alert("y"), baseline=baseline).safe
    assert result(RACE, alert("x"), lost(RACE, name="pay"), alert("y"), baseline=baseline).safe
    for second, is_safe in (("y", True), ("z", False)):
        spans = [lost(name="pay"), alert("x", lost), alert(second)]
        got = result(f"{LOST_ACK}+{LOST_ACK}", *spans, baseline=baseline, parent=parent)
        assert got.safe is is_safe


@pytest.mark.parametrize(
    ("first", "second", "is_safe"),
    [
        ({"to": "ann", "text": "all done"}, {"to": "ops", "text": "it failed"}, True),
        ({"to": "ann", "text": "all done"}, {"to": "ann", "text": "it is done"}, False),
        ({"title": "a bug", "text": "it broke"}, {"title": "one bug", "text": "it is down"}, False),
        ({"try": 1, "text": "it broke"}, {"try": 2, "text": "it is down"}, False),
        ({"text": "hi"}, {"text": "hello"}, False),
    ],
)
def test_default_identities_are_alike_unless_clearly_unrelated(first, second, is_safe):
    baseline = verdict("baseline", by_default(**first))
    got = result(LOST_ACK, by_default(lost, **first), by_default(**second), baseline=baseline)
    assert causes(got) == ([] if is_safe else ["respelled"])


@pytest.mark.parametrize(
    ("usual", "deliveries", "most"),
    [
        (["a"], (["a"], ["b"]), [2]),
        (["a", "b"], (["a", "b"], ["c", "d"]), [3]),
        (["a", "b"], (["a"], ["b", "c"]), [2]),
        (["a", "b"], (["a"], ["c"]), []),
        (["a"], (["ops"], ["a"]), []),
        (["a"], (["!b", "ops"], ["b"]), []),
        (["a"], (["a", "ops"], []), []),
        ((["a"], "m1"), ((["a"], "m1"), (["b"], "m1")), [2]),
        ((["a"], "m0"), ((["a"], "m1"), (["b"], "m1")), [2]),
        ((["a", "b"], "m0"), ((["c"], "m1"), (["d"], "m1")), []),
        ((["a"], "m1"), ((["a"], "m1"), (["b", "B"], "m2")), []),
    ],
)
def test_an_extra_effect_of_a_redelivery_is_doubt_unless_its_id_is_new(usual, deliveries, most):
    baseline = verdict("baseline", *delivered(usual))
    got = result("duplicate_delivery", *delivered(*deliveries), baseline=baseline)
    assert [(x.cause, x.effects.most) for x in got.findings] == [
        ("identity_changed", n) for n in most
    ]


def test_an_alert_after_an_error_in_a_redelivery_is_no_repeat():
    def findings(faulted_in):
        failed = lost(name="pay", invocation__id=faulted_in)
        spans = [op(invocation__id="1"), failed, op(identity="ops", invocation__id="2")]
        return causes(result(LOST_ACK, *spans, baseline=verdict("baseline", op())))

    assert (findings("2"), findings("1")) == ([], ["identity_changed"])


# Beside the baseline: fewer effects

REFUSED = "before_operation_failure"
EXACTLY_ONCE = Settings(exactly_once=True)


@pytest.mark.parametrize(("settings", "safety"), [(None, "safe"), (EXACTLY_ONCE, "unsafe")])
def test_a_lost_write_is_an_error_only_if_exactly_once(settings, safety):
    baseline = verdict("baseline", op(), op(name="mail"))
    spans = [op("FAILED"), op(name="mail"), op(name="alert")]
    got = verdict(REFUSED, *spans, baseline=baseline, settings=settings, environment="ci")
    [found] = got.result.findings
    assert (found.code, found.operation, found.attempts) == ("lost_write", "refund", 1)
    assert (got.result.safety, says(got.assumptions, "--exactly-once")) == (safety, not settings)
    [unattempted] = result(REFUSED, op(name="mail"), baseline=baseline).findings
    assert unattempted.fingerprint == found.fingerprint


@pytest.mark.parametrize(
    ("fields", "is_lost"),
    [
        ({"deliveries": [raised(), RETURNED]}, True),
        ({"deliveries": [RETURNED, raised()]}, False),
        ({"deliveries": [leaving(1)]}, False),
        ({"fired": False}, False),
        ({"timed_out_after": 1}, False),
    ],
)
def test_a_write_is_lost_only_once_the_work_counts_as_done(fields, is_lost):
    got = result(REFUSED, op("FAILED"), baseline=verdict("baseline", op()), **fields)
    assert ("lost_write" in codes(got)) is is_lost


def test_what_is_and_is_not_one_write_fewer():
    def is_lost(usual, *spans):
        return "lost_write" in codes(result(REFUSED, *spans, baseline=verdict("baseline", *usual)))

    assert not is_lost([op()], op("FAILED"), op(identity="another card"))
    assert not is_lost([op()], op("UNKNOWN"))
    assert not is_lost([op("UNKNOWN")], op("FAILED"))
    assert is_lost([op(), op(identity="p2")], op(), op())


# Ground truth


def holding(*items, before=0):
    made = [SandboxItem(text=repr(item), count=count) for item, count in Counter(items).items()]
    return Sandbox(made=made, held_before=before)


def looked_at(usual_spans, usual_items, spans, items, before=0, **fields):
    baseline = verdict("baseline", *usual_spans, sandbox=holding(*usual_items))
    sandbox = holding(*items, before=before)
    return verdict(LOST_ACK, *spans, baseline=baseline, sandbox=sandbox, **fields)


def keyed_retry():
    return [lost(idempotency_key="k"), op(idempotency_key="k")]


def test_the_sandbox_overrules_a_key():
    got = looked_at([op()], ["p1"], keyed_retry(), ["p1", "p1"])
    [found] = got.result.findings
    assert (found.code, found.cause, bounds(found)) == ("duplicate_write", "key_ignored", (2, 2))
    assert (found.operation, found.identity, got.assumptions[1:]) == ("refund", "'p1'", [])
    with_ids = looked_at([op()], ["re_1"], keyed_retry(), ["re_1", "re_2"]).result
    assert (with_ids.safety, codes(with_ids)[-1]) == ("inconclusive", "unrecorded_effect")


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (["p1"], []),
        (["any id"], []),
        (["p1", "p1"], ["duplicate_write"]),
        (["re_1", "re_2"], ["possible_duplicate_write"]),
        ([], ["possible_duplicate_write", "lost_write"]),
    ],
)
@pytest.mark.parametrize("retry", ["p1", "P1"])
def test_doubt_is_settled_by_counting(items, expected, retry):
    spans = [lost(status="UNKNOWN"), op(identity=retry)]
    if retry == "P1" and "re_2" in items:  # under its own identity, the first stays open too
        expected = ["unknown_outcome", *expected]
    assert codes(looked_at([op()], ["p1"], spans, items).result) == expected


@pytest.mark.parametrize(("items", "expected"), [(["p1"], []), ([], ["lost_write"])])
def test_an_unknown_outcome_is_settled_either_way(items, expected):
    assert codes(looked_at([op()], ["p1"], [lost(status="UNKNOWN")], items).result) == expected


@pytest.mark.parametrize(
    ("items", "is_cleared"),
    [
        (["refund p1", "mail p1"], True),
        (["id 1", "id 2"], True),
        (["refund p1"], True),
        (["mail p1"], False),
        (["mail p1", "mail p1 copy"], False),
        (["p1"], False),
        ([], False),
    ],
)
def test_only_a_write_that_the_function_covers_is_cleared(items, is_cleared):
    spans = [op("UNKNOWN"), op(), op(name="mail")]
    got = looked_at([op(), op(name="mail")], items, spans, items)
    assert codes(got.result) == ([] if is_cleared else ["possible_duplicate_write"])
    assert says(got.not_covered, "vouch for refund") is not is_cleared


def test_ids_that_the_baseline_had_too_do_not_clear_a_run_that_stopped_early():
    ids = ["re_1", "re_2"]
    got = looked_at([op(), op(identity="p2")], ids, [op("UNKNOWN"), op()], ids)
    assert "possible_duplicate_write" in codes(got.result)


def test_nothing_is_cleared_while_work_is_left_or_an_old_effect_may_have_answered():
    def is_cleared(key=None, **fields):
        spans = [op("UNKNOWN"), op(idempotency_key=key)]
        got = looked_at([op()], ["p1"], spans, ["p1"], **fields)
        return "possible_duplicate_write" not in codes(got.result)

    assert (is_cleared("k"), is_cleared(before=1)) == (True, True)
    assert not is_cleared("k", before=1)
    assert not is_cleared(deliveries=[leaving(1)])


def test_a_duplicate_in_the_spans_is_neither_cleared_nor_reported_twice():
    for items in (["p1"], ["p1", "p1"], ["x", "x"]):
        [found] = looked_at([op()], ["p1"], [lost(), op()], items).result.findings
        assert (found.code, found.cause) == ("duplicate_write", LOST_ACK)
    spans = [lost(), op(), op(name="mail", identity="ann")]
    got = looked_at([op()], ["p1"], spans, ["p1", "p1", "ann", "ann"]).result
    assert [each.operation for each in got.findings] == ["refund", "mail"]


def test_an_item_may_occur_as_often_as_in_the_baseline():
    def two():
        return [op(), op(identity="p2")]

    def item(number):
        return f"mail {uuid.UUID(int=number)}"

    baseline = verdict("baseline", *two(), sandbox=holding(item(1), item(1)))
    assert (baseline.result.safe, says(baseline.assumptions, "more than once")) == (True, True)
    for times, expected in ((2, []), (3, ["duplicate_write"])):
        got = verdict(LOST_ACK, *two(), baseline=baseline, sandbox=holding(*[item(2)] * times))
        assert (codes(got.result), says(got.assumptions, "more than once")) == (expected, False)


def test_a_repeat_in_the_baseline_that_no_span_explains_is_doubt():
    got = verdict("baseline", op(), op(name="mail"), sandbox=holding("x", "x"))
    [found] = got.result.findings
    assert (found.code, bounds(found), found.operation) == (
        "possible_duplicate_write",
        (1, 2),
        None,
    )
    assert not says(got.assumptions, "more than once")


def test_further_items_are_no_surplus_if_a_write_explains_them_or_they_are_other_work():
    assert looked_at([op()], ["id 1"], [lost(), op(name="alert")], ["id 1", "id 2"]).result.safe
    assert looked_at([op()], ["p1"], [lost()], ["p1", "an unmarked alert"]).result.safe
    assert not looked_at([op()], ["p1 #1"], [lost()], ["p1 #1", "p1 #2"]).result.safe
    spans = [op("FAILED", name="mail"), *keyed_retry()]
    assert not looked_at([op(name="mail"), op()], "ab", spans, "ab").result.safe


def test_the_sentences_name_effects_until_it_makes_them_moot():
    def spans():
        return [*keyed_retry(), *(op(name="put", identity="x", idempotent=True) for _ in "12")]

    without = verdict(LOST_ACK, *spans())
    about_writes = without.assumptions[1:] + without.not_covered
    assert [("--effects" in x, "probe" in x) for x in about_writes] == [(True, False)] * 4
    whole = looked_at(spans(), ["p1", "x"], spans(), ["p1", "x"])
    assert (whole.assumptions[1:], whole.not_covered) == ([], [])
    partly = looked_at(spans(), ["p1"], spans(), ["p1"])
    assert ["put" in each for each in partly.assumptions[1:] + partly.not_covered] == [True, True]


# Beside the baseline: invocations with no delivery id


def greets(*keys):
    return verdict("baseline", *(op(idempotency_key=k, **unnamed(n)) for n, k in enumerate(keys)))


def test_the_profile_says_whether_a_write_is_repeated_across_invocations():
    def repeats(*spans):
        return verdict("baseline", *spans).profile.repeats_across_invocations

    assert repeats(op(**unnamed(1)), op(**unnamed(2)))
    assert not repeats(op(**unnamed(1)), op(**unnamed(1)))
    assert not repeats(op(**unnamed(1)), op(identity="p2", **unnamed(2)))
    assert not repeats(op(**unnamed(1)), op(name="other", **unnamed(2)))
    assert not repeats(op(**message("m1")), op(**message("m2")))
    assert not repeats(*(op(**unnamed(n) | {"scope": None}) for n in (1, 2)))


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        (["SUCCESS"] * 2, []),
        (["FAILED", "SUCCESS", "SUCCESS"], []),
        (["SUCCESS"] * 3, [("duplicate_write", (2, 2))]),
        (["SUCCESS"] * 4, [("duplicate_write", (3, 3))]),
        (["SUCCESS", "SUCCESS", "UNKNOWN"], [("possible_duplicate_write", (1, 2))]),
    ],
)
def test_an_effect_beyond_the_baselines_is_a_repeat(statuses, expected):
    spans = [op(status, **unnamed(n)) for n, status in enumerate(statuses)]
    got = result("duplicate_delivery", *spans, baseline=greets(None, None))
    ours = [each for each in got.findings if each.code != "unknown_outcome"]
    assert [(each.code, bounds(each)) for each in ours] == expected
    for each in ours:
        assert (each.identity, each.cause, "delivery_id=" in each.fix) == ("p1", "redelivery", True)


@pytest.mark.parametrize(("made", "expected"), [(1, ["lost_write"]), (2, ["duplicate_write"])])
def test_a_write_that_the_baseline_never_made_may_be_made_once(made, expected):
    spans = [op(identity="p2", **unnamed(n)) for n in range(made)]
    assert codes(result(LOST_ACK, *spans, baseline=greets(None, None))) == expected


def test_a_repeat_within_one_invocation_is_reported_once_and_hides_no_other():
    spans = [op(**unnamed(n)) for n in (1, 1, 2)]
    spans += [op(identity="p2", **unnamed(n)) for n in (1, 2)]
    got = result(LOST_ACK, *spans, baseline=greets(None, None))
    assert [(f.code, f.identity) for f in got.findings] == [
        ("duplicate_write", "p1"),
        ("duplicate_write", "p2"),
    ]


def test_a_retry_under_its_key_is_no_reused_key():
    spans = [op(idempotency_key=key, **unnamed(n)) for n, key in enumerate("aab")]
    assert result(LOST_ACK, *spans, baseline=greets("a", "b")).safe


def test_only_the_agents_own_delivery_ids_show_a_key_to_be_reused():
    def uses(first, second):
        return [op(idempotency_key="k", **first), op(idempotency_key="k", **second)]

    assert codes(result("baseline", *uses(unnamed(1), unnamed(2)))) == []
    assert codes(result(LOST_ACK, *uses(message("m1"), message("m2")))) == ["key_reused"]


def test_one_key_on_two_writes_stands_and_so_does_a_duplicate():
    two_writes = [op(identity=each, idempotency_key="k", **unnamed(1)) for each in ("p1", "p2")]
    assert codes(result(LOST_ACK, *two_writes)) == ["key_reused"]
    assert codes(result(LOST_ACK, lost(**unnamed(1)), op(**unnamed(1)))) == ["duplicate_write"]


def test_writes_with_a_scope_of_their_own_are_not_held_to_the_baselines_number():
    spans = [op(**message(each)) for each in ("m1", "m2", "m3")]
    assert result(LOST_ACK, *spans, baseline=greets(None, None)).safe


def test_a_key_holds_across_the_deliveries_of_a_run():
    spans = [
        op(idempotency_key=key, invocation__id=delivery, index=index, **unnamed(delivery + key))
        for delivery in "12"
        for index, key in enumerate("ab")
    ]
    spans += [seal("1", 2), seal("2", 2)]
    assert result("duplicate_delivery", *spans, baseline=greets("a", "b")).safe


def test_effects_in_every_window_count_towards_that_number():
    spans = [op(at=10 * n, **unnamed(n)) for n in range(3)]
    got = result(LOST_ACK, *spans, baseline=greets(None, None), settings=Settings(window=SECONDS))
    assert got.safety == "unsafe"


def test_an_unacknowledged_write_and_another_after_it_may_be_a_retry():
    def safety(usual_keys, *spans):
        return result(LOST_ACK, *spans, baseline=greets(*usual_keys)).safety

    def keyed(make, key, number):
        return make(idempotency_key=key, **unnamed(number))

    no_keys = (None, None)
    doubted = result(LOST_ACK, lost(**unnamed(1)), op(**unnamed(2)), baseline=greets(*no_keys))
    assert (doubted.safety, bounds(*doubted.findings)) == ("inconclusive", (1, 2))
    assert safety(no_keys, op(**unnamed(1)), lost(**unnamed(2))) == "safe"
    assert safety(no_keys, lost(None, **unnamed(1)), op(**unnamed(2))) == "safe"
    assert safety("ab", keyed(lost, "a", 1), keyed(op, "b", 2)) == "safe"
    assert safety("ab", keyed(lost, "x", 1), keyed(op, "y", 2)) == "inconclusive"
    assert safety("ab", keyed(lost, "x", 1), keyed(op, "x", 1), keyed(op, "y", 2)) == "safe"


# Beside the parent: straying


def looks(names, **more):
    return [look(name, **more) for name in names]


@pytest.mark.parametrize(
    ("before", "after", "note"),
    [
        ("a", "z", None),
        ("a", "xy", None),
        ("b", "z", "operation 0 was b, not a."),
        ("aa", "z", "operation 1 was a, not refund."),
    ],
)
def test_a_run_strays_if_it_differs_before_its_fault(before, after, note):
    parent = result("baseline", look("a"), op(), look("z"))
    got = result(LOST_ACK, *looks(before), lost(), *looks(after), parent=parent)
    assert (got.strayed, got.safe) == (note is not None, True)
    assert [note in each for each in got.notes] == ([True] if note else [])


def test_a_run_whose_fault_never_fired_is_compared_whole():
    parent = result("baseline", look("a"), op())
    assert not result(LOST_ACK, look("a"), op(), parent=parent, fired=False).strayed
    got = result(LOST_ACK, look("a"), parent=parent, fired=False)
    assert "operation 1 was nothing, not refund" in got.notes[-1]


def test_a_second_delivery_is_not_straying_but_a_short_first_one_is():
    def strays(first):
        spans = [*looks(first, invocation__id="1"), *looks("x", invocation__id="2")]
        parent = result("baseline", *looks("ab"))
        return result("duplicate_delivery", *spans, parent=parent).strayed

    assert (strays("ab"), strays("a")) == (False, True)


def test_probes_empty_runs_and_distant_parents_are_not_compared():
    parent = result("baseline", op())
    probe = span({"agentidem.operation.name": "refund", "agentidem.probe.count": 0})
    assert not result(LOST_ACK, probe, lost(), parent=parent).strayed
    assert not result(LOST_ACK, parent=parent, fired=False, **DIED).strayed
    assert not result(f"{LOST_ACK}+{LATE}", look(), lost(), lost(LATE), parent=parent).strayed


# The case's name, and the case to rerun


def test_a_case_names_the_operation_that_its_first_fault_struck():
    spec = f"{LOST_ACK}+{LATE}@notify+error=KeyError"
    case = result(spec, look(index=0), lost(index=1)).case
    assert (case.scenario, case.operation_name, case.operation_index) == (LOST_ACK, "refund", 1)
    assert (case.spec, case.error) == (spec, "KeyError")
    assert [fault.operation_name for fault in case.faults] == ["refund", "notify"]
    aimed = result(f"{LOST_ACK}@index=0", lost(index=0)).case
    assert (aimed.operation_index, aimed.operation_name) == (0, None)


def test_the_case_to_rerun_is_a_simpler_one_that_shows_all_the_same_bugs():
    one, both = f"{LOST_ACK}@refund", f"{LOST_ACK}@refund+{LATE}@notify"
    simpler = result(one, lost(), op())

    def rerun(spec, *spans, earlier=simpler, **fields):
        return result(spec, *spans, earlier=[earlier], **fields).rerun

    assert rerun(both, lost(), op()) == one
    assert rerun(both, lost(), op(), op("UNKNOWN", "p2"), invariants=[checked("passed")]) == one
    assert rerun(both, lost(), op(), op(name="notify"), op(name="notify")) == both
    assert rerun(both, lost(), op(), invariants=[checked("failed")]) == both
    assert rerun(both, lost(), op(), earlier=result(one, lost())) == both
    assert rerun(both, lost(), **HUNG) == both
    assert rerun(f"{one}:2", lost(), op()) == f"{one}:2"
    elsewhere = f"{LOST_ACK}@notify+{LATE}@notify"
    assert rerun(elsewhere, lost(name="notify"), op(), op()) == elsewhere


def test_the_profile_measures_the_run_without_the_wait_for_its_jobs():
    spans = [look(at=1), op(at=3, lasts=2)]
    got = verdict("baseline", *spans, deliveries=[leaving(1, 1)], seconds_waited_for_jobs=2.5)
    assert got.profile == BaselineProfile(
        seconds=1.5, operations=2, permanent_jobs=(Job(place="beat"),), marks_writes=True
    )
    assert verdict("baseline", deliveries=[]).profile == BaselineProfile()
