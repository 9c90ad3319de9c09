"""The pytest plugin of mutate.py: it chooses the tests that a mutant meets, and their order."""

from pathlib import Path

import pytest
from hypothesis import is_hypothesis_test
from mutmut.state import state

import agentidem_analyzer

# The functions of tests/support.py that start a process, which takes seconds with mutated code.
_STARTS_A_PROCESS = {"command", "python", "script"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--properties", action="store_true", help="keep the property tests")


def pytest_configure(config: pytest.Config) -> None:
    imported = Path(agentidem_analyzer.__file__).resolve()
    if not imported.is_relative_to(config.rootpath.resolve()):
        raise pytest.UsageError(f"the tests would import {imported}, not the mutated copy")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    items[:] = [item for item in items if _STARTS_A_PROCESS.isdisjoint(item.obj.__code__.co_names)]
    if not config.getoption("--properties"):
        items[:] = [item for item in items if not is_hypothesis_test(item.obj)]
    # A mutant's run stops at its first failure, so the quickest tests go first.
    seconds = state().duration_by_test
    items.sort(key=lambda item: seconds.get(item.nodeid, 0))
