"""The scenarios, by their stable names."""

from collections.abc import Iterable

from ..scenario import Scenario
from .before_operation_failure import BeforeOperationFailure
from .concurrent_delivery import ConcurrentDelivery
from .crash_after_write import CrashAfterWrite
from .duplicate_delivery import DuplicateDelivery
from .late_commit import LateCommit
from .lost_acknowledgement import LostAcknowledgement

_CORE = (LostAcknowledgement(), BeforeOperationFailure(), DuplicateDelivery())
_ALL = (*_CORE, ConcurrentDelivery(), CrashAfterWrite(), LateCommit())

SCENARIOS: dict[str, Scenario] = {scenario.name: scenario for scenario in _ALL}


def find(name: str) -> Scenario:
    if name not in SCENARIOS:
        raise ValueError(f"unknown scenario {name!r}; the scenarios are {', '.join(SCENARIOS)}")
    return SCENARIOS[name]


def select(names: Iterable[str] | None) -> list[Scenario]:
    """The named scenarios in their usual order: all by default, the first three for "core"."""
    chosen: set[Scenario] = set()
    for name in [names] if isinstance(names, str) else names or SCENARIOS:
        chosen.update(_CORE if name == "core" else [find(name)])
    return [scenario for scenario in SCENARIOS.values() if scenario in chosen]
