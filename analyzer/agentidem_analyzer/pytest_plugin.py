"""Two pytest fixtures. They import the rest only when a test asks for them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .testing import FaultSuite, RecordedSpans


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("agentidem-otel")
    group.addoption(
        "--no-clients",
        action="store_true",
        help="keep the fixtures from recording and faulting HTTP and SMTP requests",
    )
    group.addoption(
        "--fault-case",
        action="append",
        metavar="SPEC",
        help="make the fault_suite fixture run only this case",
    )


@pytest.fixture
def agentidem_spans(request: pytest.FixtureRequest) -> Iterator[RecordedSpans]:
    """Records this test's reads and writes. Call `.analyze()` or `.assert_safe()` on it."""
    from .testing import capture_spans

    with capture_spans(clients=not request.config.getoption("--no-clients")) as recorded:
        yield recorded


@pytest.fixture
def fault_suite(request: pytest.FixtureRequest) -> FaultSuite:
    """Runs `test_agent`, and fails the test unless the agent is safe."""
    from .testing import FaultSuite

    option = request.config.getoption
    return FaultSuite(option("--fault-case"), clients=not option("--no-clients"))
