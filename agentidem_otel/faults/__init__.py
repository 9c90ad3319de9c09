"""Fault injection. Nothing is injected unless someone installs a case."""

from typing import TYPE_CHECKING

from ..internal.lazy import lazy_exports

if TYPE_CHECKING:
    from ..internal.errors import InjectedFaultError
    from .case import FaultCase
    from .processor import FaultInjectingSpanProcessor
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "FaultCase": ".case",
            "FaultInjectingSpanProcessor": ".processor",
            "InjectedFaultError": "..internal.errors",
        },
    )

__all__ = ["FaultCase", "FaultInjectingSpanProcessor", "InjectedFaultError"]
