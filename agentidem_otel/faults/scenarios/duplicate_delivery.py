from __future__ import annotations

from typing import TYPE_CHECKING

from ..scenario import Scenario

if TYPE_CHECKING:
    from ..plan import Fault


class DuplicateDelivery(Scenario):
    """The invocation runs twice in turn, on the same state."""

    name = "duplicate_delivery"
    kinds = ()
    needs_suite = True

    def delivers_again(self, fault: Fault) -> bool:
        fault.fired = True
        return True
