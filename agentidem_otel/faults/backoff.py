"""Skipping a client's wait before it resends a request that a fault has struck.

None of the agent's code runs during that wait, so only the length of the test changes. A wait after
a real error, such as a model's rate limit, is kept.
"""

import sys
from contextvars import ContextVar
from typing import Any

# The modules that wait between tries, and the name of the module whose `sleep` each calls.
_CLIENTS = (
    ("anthropic._base_client", "time"),
    ("anthropic._base_client", "anyio"),
    ("botocore.endpoint", "time"),
    ("openai._base_client", "time"),
    ("openai._base_client", "anyio"),
    ("stripe._http_client", "time"),
    ("urllib3.util.retry", "time"),
)
# These run the agent's code again, so their waits are skipped only where that try will fail too.
_RETRY_LIBRARIES = (("tenacity.nap", "time"), ("backoff._sync", "time"))

_may_skip: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("agentidem_may_skip", default=())


class _Impatient:
    """Stands for `time` or `anyio` inside one module."""

    def __init__(self, real: Any, place: tuple[str, str]) -> None:
        self.real = real
        self._place = place

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def sleep(self, seconds: float) -> Any:
        if self._place in _may_skip.get():
            keep_waits()
            seconds = 0
        return self.real.sleep(seconds)


def skip_next_wait(*, of_retry_libraries: bool) -> None:
    places = _CLIENTS + _RETRY_LIBRARIES if of_retry_libraries else _CLIENTS
    _may_skip.set(places)
    for place in places:
        module, name = sys.modules.get(place[0]), place[1]
        if type(getattr(module, name, None)) is type(sys):
            setattr(module, name, _Impatient(getattr(module, name), place))


def keep_waits() -> None:
    _may_skip.set(())


def restore_clients() -> None:
    for module_name, name in _CLIENTS + _RETRY_LIBRARIES:
        module = sys.modules.get(module_name)
        if isinstance(stand_in := getattr(module, name, None), _Impatient):
            setattr(module, name, stand_in.real)
