"""Replacing a library's methods, so that other patches of them survive in either order."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any

from ..channels.guard import Guard
from ..recording.context import Clients
from ..recording.watch import Watch, watch_for

Method = Callable[..., Any]

# Set by `instrument_clients`.
app_clients: Clients | None = None
# Of the tests under way. The last holds for the whole process, whatever thread sends.
guards: list[Guard] = []
# An async client connects from tasks and threads of its own, whose stacks do not show it.
is_in_a_client: ContextVar[bool] = ContextVar("agentidem_in_a_client", default=False)


async def as_a_client(sending: Awaitable[Any]) -> Any:
    token = is_in_a_client.set(True)
    try:
        return await sending
    finally:
        with suppress(ValueError):  # a coroutine that is dropped ends in any context
            is_in_a_client.reset(token)


def watching() -> Watch | None:
    """None if a hook is to do nothing for the calling code."""
    return watch_for(app_clients, guards[-1] if guards else None)


class Patches:
    def __init__(self) -> None:
        # By the class and the method's name: the original, and ours.
        self._made: dict[tuple[Any, str], tuple[Method, Method]] = {}

    def patch(self, owner: Any, name: str, make: Callable[[Method], Method]) -> None:
        """Put `make(original)` in the method's place, unless that is done already."""
        original = inspect.getattr_static(owner, name)
        # Another library, in undoing its own patch, may have put the original back.
        if self._made.get((owner, name), [original])[0] is original:
            # A wrapper of wrapt's takes its first argument for `self` only if got from the class.
            function = (
                original.__func__ if isinstance(original, classmethod) else getattr(owner, name)
            )
            ours: Any = wraps(function)(make(function))
            ours = classmethod(ours) if isinstance(original, classmethod) else ours
            self._made[owner, name] = original, ours
            setattr(owner, name, ours)

    def undo_all(self) -> None:
        """One that another library has since wrapped stays in place, where it does nothing."""
        for (owner, name), (original, ours) in list(self._made.items()):
            if vars(owner).get(name) is ours:
                setattr(owner, name, original)
                del self._made[owner, name]


_of_clients = Patches()
patch, undo_all = _of_clients.patch, _of_clients.undo_all
