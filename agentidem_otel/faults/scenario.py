"""What a scenario can do. Each lives in one file under `scenarios/`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from .. import attributes as attr

if TYPE_CHECKING:
    from .._attempt import Attempt
    from .._steps import Step
    from .plan import Fault


class Scenario:
    name: ClassVar[str]
    phase: ClassVar[str | None] = None
    # The kinds of operation that it hits; none, if it applies to the invocation.
    kinds: ClassVar[tuple[str, ...]] = (attr.WRITE,)
    # It only makes sense on a write that takes effect.
    needs_effect: ClassVar[bool] = False
    # It calls the agent, which a span processor cannot do.
    needs_suite: ClassVar[bool] = False

    def before(self, fault: Fault, attempt: Attempt, body: Callable[[], Any]) -> Step | None:
        """Before the body: raise in place of running it, or return something to wait for."""
        return None

    def after(self, fault: Fault, attempt: Attempt) -> BaseException | None:
        """After the body has returned: the error that the caller gets in place of the result."""
        return None

    def delivers_again(self, fault: Fault) -> bool:
        """After a delivery: whether this fault brings another."""
        return False
