import pytest

from agentidem_analyzer.engine import dispatch
from agentidem_analyzer.readers.framing import tasks


@pytest.fixture
def small_splits(monkeypatch):
    """Make a few kilobytes take the path that gigabytes take."""
    monkeypatch.setattr(tasks, "SPLIT_BYTES", 2000)
    for name, size in {"INLINE": 0, "PARTITION": 50_000, "TASK": 20_000}.items():
        monkeypatch.setattr(dispatch, f"{name}_BYTES", size)
