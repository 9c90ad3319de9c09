from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from ... import attributes as attr
from ..scenario import Scenario

if TYPE_CHECKING:
    from ..._attempt import Attempt
    from ..plan import Fault


class BeforeOperationFailure(Scenario):
    """The operation never runs, and its caller gets the same error as for a lost reply."""

    name = "before_operation_failure"
    phase = attr.BEFORE_OPERATION
    kinds = (attr.READ, attr.WRITE)

    def before(self, fault: Fault, attempt: Attempt, body: Callable[[], Any]) -> NoReturn:
        error = fault.fire_error(attempt, never_ran=True)
        attempt.end_unstarted(error)
        raise error
