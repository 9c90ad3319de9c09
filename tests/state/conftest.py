import time

import pytest

from agentidem_analyzer import analyze
from support import batch, lines


class Cron:
    """Runs `analyze` with one state, as spans are appended to a file."""

    def __init__(self, folder):
        self.file, self.state = folder / "spans/spans.jsonl", folder / "state.db"
        self.file.parent.mkdir()
        self.file.touch()

    def append(self, *spans, data=b""):
        with self.file.open("ab") as file:
            file.write(lines(batch(spans)) if spans else data)

    def __call__(self, *spans, data=b"", **options):
        if spans or data:
            self.append(*spans, data=data)
        return analyze(self.file.parent, state=self.state, **options)


@pytest.fixture
def cron(tmp_path):
    return Cron(tmp_path)


@pytest.fixture
def wait(monkeypatch):
    """Moves the wall clock on, by seconds."""

    def move(seconds):
        before = time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: before() + int(seconds * 1e9))

    return move
