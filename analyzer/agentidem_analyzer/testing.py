"""What the pytest fixtures give a test."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, Unpack

import pytest
from opentelemetry.sdk.trace import ReadableSpan

from agentidem_otel.faults.case import FaultCase
from agentidem_otel.faults.processor import FaultInjectingSpanProcessor

from .api import analyze
from .checks.findings import finding
from .outputs.terminal import as_text
from .report import Report, SuiteReport
from .suite.api import Options, test_agent, test_agent_async
from .suite.background import context_carried, started_work
from .suite.recorder import Recorder

R = TypeVar("R", Report, SuiteReport)


def _require_safe(report: R) -> R:
    if not report.safe:
        pytest.fail(as_text(report, case_option="--fault-case"), pytrace=False)
    return report


class RecordedSpans:
    def __init__(self, recorder: Recorder, faults: FaultInjectingSpanProcessor) -> None:
        self._recorder = recorder
        self._faults = faults
        self._injected = False

    @property
    def spans(self) -> list[ReadableSpan]:
        return list(self._recorder.spans)

    def inject(self, *cases: FaultCase) -> None:
        """Aim faults at the operations that follow."""
        self._faults.install(cases)
        self._injected = bool(cases)

    def analyze(self, **options: Any) -> Report:
        """The report on the spans so far. It takes the options of `analyze`."""
        self._faults.force_flush()
        report = analyze(self.spans, **options)
        if self._injected and not self._faults.fired:
            fix = "Aim the case at an operation that the test reaches."
            report.findings.append(
                finding("incomplete_evidence", "An injected fault never fired.", fix=fix)
            )
        return report

    def assert_safe(self, **options: Any) -> Report:
        return _require_safe(self.analyze(**options))


@contextmanager
def recording() -> Iterator[RecordedSpans]:
    faults = FaultInjectingSpanProcessor()
    recorder = Recorder(faults, export=True)
    token = started_work.set([])
    try:
        with context_carried(), recorder.run.active():
            yield RecordedSpans(recorder, faults)
            faults.clear()  # a late write lands in this test, not in the next
    finally:
        started_work.reset(token)


class FaultSuite:
    """Call it as `test_agent`; in an async test, `await fault_suite.run_async(...)`."""

    def __init__(self, cases: list[str] | None) -> None:
        self._only: Options = {"cases": cases} if cases else {}

    def __call__(
        self, agent: Callable[..., object], args: Iterable[Any] = (), **options: Unpack[Options]
    ) -> SuiteReport:
        return _require_safe(test_agent(agent, args, **(options | self._only)))

    async def run_async(
        self, agent: Callable[..., object], args: Iterable[Any] = (), **options: Unpack[Options]
    ) -> SuiteReport:
        return _require_safe(await test_agent_async(agent, args, **(options | self._only)))
