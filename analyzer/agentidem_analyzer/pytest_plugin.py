"""Two pytest fixtures. They import the rest only when a test asks for them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .testing import FaultSuite, RecordedSpans


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("agentidem-otel").addoption(
        "--fault-case",
        action="append",
        metavar="SPEC",
        help="make the fault_suite fixture run only this case",
    )


@pytest.fixture
def agentidem_spans() -> Iterator[RecordedSpans]:
    """Records this test's reads and writes. Call `.analyze()` or `.assert_safe()` on it."""
    from .testing import capture_spans

    with capture_spans() as recorded:
        yield recorded


@pytest.fixture
def fault_suite(request: pytest.FixtureRequest) -> FaultSuite:
    """Runs `test_agent`, and fails the test unless the agent is safe."""
    from .testing import FaultSuite

    return FaultSuite(request.config.getoption("--fault-case"))
