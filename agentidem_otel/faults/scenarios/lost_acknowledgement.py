from __future__ import annotations

from typing import TYPE_CHECKING

from ... import attributes as attr
from ..scenario import Scenario

if TYPE_CHECKING:
    from ..._attempt import Attempt
    from ..plan import Fault


class LostAcknowledgement(Scenario):
    """The write takes effect, and its caller gets an error."""

    name = "lost_acknowledgement"
    phase = attr.AFTER_OPERATION
    needs_effect = True

    def after(self, fault: Fault, attempt: Attempt) -> BaseException:
        return fault.fire_error(attempt)
