"""Judge an agent by its spans: did it do that twice?"""

from typing import TYPE_CHECKING

from agentidem_otel._lazy import lazy_exports

if TYPE_CHECKING:
    from .checks.builders import at_most_once, exactly_once, never_after
    from .checks.history import History, Inconclusive
    from .checks.invariants import invariant
    from .engine.api import analyze
    from .errors import AgentidemError, BaselineError, InputError
    from .readers.jaeger_query import Jaeger
    from .report import CaseResult, Finding, Report, SuiteReport
    from .suite.api import test_agent, test_agent_async
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "AgentidemError": ".errors",
            "BaselineError": ".errors",
            "CaseResult": ".report",
            "Finding": ".report",
            "History": ".checks.history",
            "Inconclusive": ".checks.history",
            "InputError": ".errors",
            "Jaeger": ".readers.jaeger_query",
            "Report": ".report",
            "SuiteReport": ".report",
            "analyze": ".engine.api",
            "at_most_once": ".checks.builders",
            "exactly_once": ".checks.builders",
            "invariant": ".checks.invariants",
            "never_after": ".checks.builders",
            "test_agent": ".suite.api",
            "test_agent_async": ".suite.api",
        },
    )

__all__ = [
    "AgentidemError",
    "BaselineError",
    "CaseResult",
    "Finding",
    "History",
    "Inconclusive",
    "InputError",
    "Jaeger",
    "Report",
    "SuiteReport",
    "analyze",
    "at_most_once",
    "exactly_once",
    "invariant",
    "never_after",
    "test_agent",
    "test_agent_async",
]
