"""Telling the analyzer of requests that the client hooks could not record."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from opentelemetry import trace

from .. import attributes as attr
from ..contract.errors import describe
from ..contract.logs import log
from .context import app_tracer, locate
from .ledger import process_ledger
from .spans import start_span

# By library, why its hook is not in place.
_unhooked: dict[str, str] = {}
_reported: set[object] = set()

P = ParamSpec("P")
T = TypeVar("T")


def never_raises(function: Callable[P, T]) -> Callable[P, T | None]:
    """A failure of ours must not break the app's call."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            is_the_first = function not in _reported
            if is_the_first:
                _reported.add(function)
                log.warning("could not record a request: %s", describe(error))
            if is_the_first or locate()[0] is not None:
                record_unseen(f"a client's hook: {type(error).__name__} in {function.__name__}")
            return None

    return guarded


def note_hook_failed(library: str, error: Exception) -> None:
    note_unseen(library, describe(error), "requests are not recorded through %s")


def note_unseen(what: str, cause: str, warning: str) -> None:
    """Log the warning, in which %s stands for the first two, and mark the evidence."""
    if what not in _unhooked:
        _unhooked[what] = why = f"{what}: {cause}"
        log.warning(warning, why)
        # A later export may begin long after this moment, so each write says it again.
        process_ledger.labels = {attr.UNHOOKED: tuple(_unhooked.values())}
        record_unhooked()


def forget() -> None:
    """No hook is wanted any longer."""
    _unhooked.clear()
    process_ledger.labels = {}


def record_unhooked() -> None:
    for why in list(_unhooked.values()):
        record_unseen(why)


def record_unseen(why: str) -> None:
    """On a span of its own, where the calling code's requests would have been recorded."""
    run, _invocation = locate()
    tracer: trace.Tracer | None = (run.clients and run.tracer) if run else app_tracer()
    if tracer is not None:
        labels = run.labels if run else {}
        start_span(tracer, "requests not recorded", {attr.UNHOOKED: why, **labels}).end()
