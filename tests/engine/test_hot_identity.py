"""Most attempts at an identity that was written very often are only counted."""

from random import Random
from unittest.mock import patch

import pytest

from agentidem_analyzer import analyze, at_most_once
from agentidem_analyzer.checks import findings
from agentidem_analyzer.engine import reducing
from agentidem_otel.contract.canonical import digest
from engine.test_compiled import assert_same, needs_module
from support import batch, lines, op, seal, span

pytestmark = needs_module
# Under a default identity, a trace with an unknown outcome goes through Python.
BY_DEFAULT = {"identity": None, "identity_hash": digest("p1")}
RARE = [{"approval.decision": "DENIED"}, {"probe.count": 1, "probe.settled": True}]


@pytest.fixture
def short_lists(monkeypatch):
    """Make a few dozen attempts take the path that a million take."""
    for name in ("MAX_ATTEMPTS_LISTED", "_MAX_TRACES_LISTED", "_MAX_VALUES_LISTED"):
        monkeypatch.setattr(findings, name, 4)


@pytest.fixture
def checked():
    """The spy on what Python is given."""
    with patch.object(reducing, "check_writes", wraps=reducing.check_writes) as spy:
        yield spy


def habit(random):
    """What some attempts in a row have in common."""
    return {
        "status": random.choice(["SUCCESS"] * 5 + ["FAILED", "UNKNOWN"]),
        "idempotency_key": random.choice([None, "fresh", "a", "a", "b"]),
        "effect_id": random.choice([None, None, "fresh", "a", "b"]),
        "replayed": random.random() < 0.2 or None,
        "idempotent": random.random() < 0.15 or None,
        "status_basis": random.choice([None] * 12 + ["own_error", "unclassified"]),
        "key_lifetime_seconds": random.choice([None] * 9 + [7]),
    }


def hot_export(random):
    habits = [habit(random) for _ in range(random.randint(1, 4))]
    usual, pace, batches = habits[0], random.choice([[0.5], [0, 0.5, 1], [0.5, 3, 40]]), []
    at = 0
    identity = random.choice([{}, BY_DEFAULT])
    for trace in range(1, random.randint(3, 12)):
        spans = [root := span({"user.id": random.choice([None, *"uuvwxyz"])}, trace=trace, at=at)]
        for _ in range(random.randint(1, 20)):
            if random.random() < 0.06:
                usual = random.choice(habits)
            fields = random.choice(habits) if random.random() < 0.06 else usual
            fields = {k: f"{random.random()}" if v == "fresh" else v for k, v in fields.items()}
            at += random.choice([0, 1, 1, 1])
            placing = {"at": at, "lasts": random.choice(pace), "trace": trace, "parent": root}
            spans.append(op(**identity, **fields, **placing))
            if random.random() < 0.05:
                about = {"operation.name": "refund", "operation.identity": "p1"}
                about |= random.choice([{"approval.decision": "APPROVED"}] * 30 + RARE)
                spans.append(span({f"agentidem.{k}": v for k, v in about.items()}, **placing))
        batches.append(batch(spans, "staging" if random.random() < 0.05 else None))
        batches[-1]["resourceSpans"][0]["resource"]["attributes"] += [
            {"key": f"service.{name}", "value": {"stringValue": random.choice("aaab")}}
            for name in ("name", "version")
            if random.random() < 0.5
        ]
    random.shuffle(batches)
    return lines(*batches)


def check_hot_export(seed, path):
    random = Random(seed)
    path.write_bytes(hot_export(random))
    rare = [{"window": "20s"}, {"scope": "trace"}, {"invariants": [at_most_once("refund")]}]
    assert_same(path, **random.choice([{}] * 8 + [{"key_lifetime": "25s"}] * 8 + rare))


def test_the_report_is_that_of_all_the_attempts(tmp_path, short_lists, checked):
    for seed in range(200):
        print("seed", seed)
        check_hot_export(seed, tmp_path / "spans")
    given = (call.kwargs["by_identity"] for call in checked.call_args_list)
    assert sum(any(each.times > 1 for each in records) for records in given) > 60


@pytest.mark.parametrize(
    ("fields", "code", "effects"),
    [
        (
            lambda n: {"idempotency_key": f"k{n}", "effect_id": f"e{n}"},
            "duplicate_write",
            (896, 900),
        ),
        (
            lambda n: BY_DEFAULT | {"invocation__delivery_id": f"m{n}"},
            "duplicate_write",
            (896, 900),
        ),
        (lambda n: {"idempotency_key": "k"}, "deduplicated_write", (1, 1)),
        (lambda n: {"idempotent": True, "effect_id": "e"}, "deduplicated_write", (1, 1)),
    ],
)
def test_python_sees_few_of_them(tmp_path, short_lists, checked, fields, code, effects):
    spans = []
    for n in range(1000):
        status = "FAILED" if n % 10 == 3 else "UNKNOWN" if n % 250 == 7 else "SUCCESS"
        usual = {"invocation__id": f"i{n}", "invocation__delivery_id": "m1", "index": 0}
        spans += [op(status, trace=n + 1, **usual | fields(n)), seal(f"i{n}", 1, trace=n + 1)]
    (tmp_path / "spans").write_bytes(lines(batch(spans)))
    report = analyze(tmp_path / "spans")
    [found] = report.findings
    assert (found.code, (found.effects.least, found.effects.most)) == (code, effects)
    assert found.attempts == report.counts.writes == 1000
    given = checked.call_args.kwargs
    assert len(given["by_identity"]) + len(given["by_delivery"]) < 50
