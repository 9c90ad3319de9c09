from __future__ import annotations

from typing import TYPE_CHECKING

from ... import attributes as attr
from ..._context import is_adopted
from ...internal.errors import SimulatedCrash
from ..scenario import Scenario

if TYPE_CHECKING:
    from ..._attempt import Attempt
    from ..plan import Fault


class CrashAfterWrite(Scenario):
    """The write takes effect, then the invocation dies, and is delivered again."""

    name = "crash_after_write"
    phase = attr.AFTER_OPERATION
    needs_effect = True

    def after(self, fault: Fault, attempt: Attempt) -> BaseException | None:
        if is_adopted():  # a real restart would bring the worker back, which we cannot do
            fault.note = (
                "The write ran in a worker that is older than the run, and a crash would end it "
                "for good. Start the worker inside the agent, or leave this scenario out."
            )
            return None
        fault.fired = True
        if attempt.invocation is not None:
            attempt.invocation.dead = True
        return SimulatedCrash(fault.case.message or f"crashed after {attempt.operation.name}")

    def delivers_again(self, fault: Fault) -> bool:
        return fault.fired
