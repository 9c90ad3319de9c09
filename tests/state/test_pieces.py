"""However an input is cut, with a restart after each piece, the state ends as `analyze` does."""

import gzip
import re
from random import Random

import pytest

from agentidem_analyzer import InputError, analyze
from agentidem_analyzer.state import files, helper, stored_report
from engine import traffic

# Findings of these codes say, with a state, that a tool or a write has not been seen *yet*.
NOT_YET = ("no_writes", "unmatched_rule")


class Pieces:
    """Gives an export to a state in one of the ways in which spans reach a disk."""

    def __init__(self, random, folder, options):
        self.random, self.options = random, options
        self.input, self.state = folder / "spans", folder / "state"
        self.input.mkdir(parents=True)
        self.told = []

    def run(self, grace=None):
        grace = grace or self.random.choice(["0", "2s", "1h"])
        self.told += analyze(self.input, state=self.state, grace=grace, **self.options).findings

    def append(self, data):
        """Cut at any byte."""
        cuts = sorted(self.random.choices(range(len(data) + 1), k=self.random.randint(1, 6)))
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            with (self.input / "live").open("ab") as file:
                file.write(data[start:end])
            self.run()

    def rotate(self, documents):
        for number, document in enumerate(documents):
            with (live := self.input / "live").open("ab") as file:
                file.write(document)
            way = self.random.randrange(10)
            if way == 0:
                live.rename(self.input / f"old-{number}")
            elif way == 1:
                (self.input / f"old-{number}.gz").write_bytes(gzip.compress(live.read_bytes()))
                live.write_bytes(b"")
            if self.random.random() < 6 / len(documents):
                self.run()

    def scatter(self, documents):
        """In any order, with some twice, and each file deleted once it is read."""
        documents = documents + self.random.sample(documents, len(documents) // 5)
        self.random.shuffle(documents)
        while documents:
            size = self.random.randint(1, 1 + len(documents) // 2)
            (self.input / "piece").write_bytes(b"".join(documents[:size]))
            documents = documents[size:]
            self.run()
            (self.input / "piece").unlink()


def comparable(findings):
    return [each.model_dump() for each in findings if each.code not in NOT_YET]


def check(seed, folder):
    random = Random(seed)
    documents, options = traffic.Traffic(random).documents(), traffic.options(random)
    options.pop("grace", None)
    (whole := folder / f"whole-{seed}").write_bytes(b"".join(documents))
    try:
        expected = analyze(whole, **options)
    except InputError:
        return 0
    pieces = Pieces(random, folder / str(seed), options)
    way = random.choice(["append", "rotate", "scatter"])
    getattr(pieces, way)(b"".join(documents) if way == "append" else documents)
    pieces.run(grace="0")
    found = stored_report(pieces.state)
    if any(str(folder) in each.message for each in (*expected.findings, *found.findings)):
        return 0  # damage is named by its file and line, which differ
    for ours, theirs in zip(comparable(found.findings), comparable(expected.findings), strict=True):
        assert ours == theirs
    assert (found.counts.operations, found.counts.writes) == (
        expected.counts.operations,
        expected.counts.writes,
    )
    assert failed(found) >= failed(expected)
    assert failed(found) == failed(expected) or expected.evidence == "incomplete"
    told = {subject(each) for each in pieces.told}
    assert told >= {subject(x) for x in expected.findings if x.code not in NOT_YET}
    assert analyze(pieces.input, state=pieces.state, grace=0, **options).findings == []
    return len(expected.findings)


def subject(finding):
    return finding.code, finding.operation, finding.identity_hash, finding.invocation_id


def failed(report):
    return {each.name for each in report.invariants if each.outcome == "failed"}


def drafting(self, splits, written, _size):
    """What the other process does, under a context that is two batches old."""
    bases = [self._basis()] * 2
    for split in splits:
        bases.append(self._basis())
        yield helper.batch_of(
            helper.drafted(self._job, split, bases[-3]), split, bases[-3], written
        )


@pytest.mark.parametrize("first", range(0, 240, 60))
def test_any_pieces(tmp_path, monkeypatch, first):
    compared = 0
    for seed in range(first, first + 60):
        print("seed", seed)
        monkeypatch.setattr(files, "BATCH_BYTES", 3000 if seed % 4 == 0 else 1 << 20)
        with monkeypatch.context() as patch:
            if seed % 8 < 3:
                patch.setattr(helper.Helper, "batches", drafting)
            compared += check(seed, tmp_path)
    assert compared > 60


@pytest.mark.parametrize("seed", range(4))
def test_damage_is_reported_once_and_at_its_own_line(tmp_path, seed):
    random = Random(seed)
    documents = [b'{"resourceSpans":[]}\n'] * 20
    for at in random.sample(range(19), 3):
        documents[at] = b'{"resourceSpans":[{"scopeSpans":[{"spans":[{"name":"cut\n'
    pieces = Pieces(random, tmp_path, {})
    pieces.append(b"".join(documents))
    lines = [int(re.search(r"live, line (\d+)", each.message)[1]) for each in pieces.told]
    assert sorted(lines) == [at for at, x in enumerate(documents, 1) if b"cut" in x]
