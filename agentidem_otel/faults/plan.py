"""The faults of one run: which operation each hits, and whether it has fired."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .._outcome import NEVER_RAN
from .case import FaultCase
from .errors import make_error
from .scenarios import find

if TYPE_CHECKING:
    from .._attempt import Attempt
    from .._operation import ErrorSource
    from .._steps import Step


class Fault:
    def __init__(self, case: FaultCase, plan: FaultPlan) -> None:
        self.case = case
        self.plan = plan
        self.scenario = find(case.scenario)
        self.aimed = False
        self.fired = False
        self.redelivered = False
        self.note: str | None = None
        self.used_default_error = False

    def before(self, attempt: Attempt, body: Callable[[], Any]) -> Step | None:
        return self.scenario.before(self, attempt, body)

    def after(self, attempt: Attempt) -> BaseException | None:
        return self.scenario.after(self, attempt)

    def fire_error(self, attempt: Attempt, *, never_ran: bool = False) -> BaseException:
        self.fired = True
        source = attempt.operation.fault_error or self.plan.error
        self.used_default_error = source is None
        # The same text in every scenario: the agent must not be able to tell them apart.
        error = make_error(source, self.case.message or f"{attempt.operation.name} timed out")
        with suppress(AttributeError):
            setattr(error, NEVER_RAN, never_ran)
        return error

    def matches(self, kind: str, name: str, index: int | None, occurrence: int) -> bool:
        case = self.case
        if self.aimed or kind not in self.scenario.kinds or case.operation_name not in (None, name):
            return False
        if case.occurrence is not None:
            return case.occurrence == occurrence
        return case.operation_index in (None, index)


class FaultPlan:
    def __init__(self, cases: Iterable[FaultCase], error: ErrorSource | None = None) -> None:
        self.faults = [Fault(case, self) for case in cases]
        self.error = error
        # Set by the suite: starts another delivery, and gives the step that waits for it.
        self.race: Callable[[], Step] | None = None
        self._calls: Counter[str] = Counter()
        self._lock = threading.Lock()

    def choose(self, kind: str, name: str, index: int | None) -> Fault | None:
        """The fault for the operation that is starting. Each fault is chosen once at most."""
        with self._lock:
            if index is None:  # outside any invocation
                index = self._calls.total()
            self._calls[name] += 1
            for fault in self.faults:
                if fault.matches(kind, name, index, self._calls[name]):
                    fault.aimed = True
                    return fault
        return None

    def delivers_again(self) -> bool:
        for fault in self.faults:
            if not fault.redelivered and fault.scenario.delivers_again(fault):
                fault.redelivered = True
                return True
        return False
