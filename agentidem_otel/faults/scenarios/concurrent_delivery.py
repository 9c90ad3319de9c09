from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ... import attributes as attr
from ..scenario import Scenario

if TYPE_CHECKING:
    from ..._attempt import Attempt
    from ..._steps import Step
    from ..plan import Fault


class ConcurrentDelivery(Scenario):
    """One delivery is held just before the write while another runs."""

    name = "concurrent_delivery"
    phase = attr.BEFORE_OPERATION
    needs_suite = True

    def before(self, fault: Fault, attempt: Attempt, body: Callable[[], Any]) -> Step | None:
        if fault.plan.race is None:
            return None
        fault.fired = True
        return fault.plan.race()
