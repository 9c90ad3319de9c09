"""The entry points of `opentelemetry-instrument`. A failure in one would stop every later one."""

import os
from collections.abc import Collection
from typing import Any

from opentelemetry import trace
from opentelemetry.instrumentation.instrumentor import BaseInstrumentor  # type: ignore[attr-defined]

from ..catalogue.config import find_config, rules_or_default
from ..contract.errors import describe
from ..export.configure import configure, note_bad_config, record_requests
from ..export.sampler import KeepOperationsSampler
from ..recording.unseen import note_unseen, record_unhooked
from ..taps import patching, uninstrument_clients
from ..taps.patching import Method
from .ending import flush_on_sigterm, leave_sigterm
from .imports import LazyPatches
from .servers import hook_servers
from .webhooks import listed

_NAME = "agentidem"


class AgentidemInstrumentor(BaseInstrumentor):  # type: ignore[misc]
    """Records the process's requests, its deliveries, and the tool calls that the config names.

    In `OTEL_PYTHON_DISABLED_INSTRUMENTATIONS`, `agentidem` is all of it, and a name such as
    `agentidem_flask` is one part.
    """

    _patches: LazyPatches
    _has_hooked_clients = False

    def instrumentation_dependencies(self) -> Collection[str]:
        """None, since each library is hooked if and when the app imports it."""
        return ()

    def _instrument(self, **kwargs: Any) -> None:
        self._patches = patches = LazyPatches()
        self._has_hooked_clients = False
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
            return
        _keep_writes(trace.get_tracer_provider())
        patches.patch("opentelemetry.trace:set_tracer_provider", _around_set_provider)
        _open_journal()
        flush_on_sigterm()
        if _is_wanted("clients") and patching.app_clients is None:
            self._has_hooked_clients = True
            record_requests()
        hook_servers(patches, _is_wanted)
        try:
            _hook_tools(patches)
        except Exception as error:
            note_bad_config(error)

    def _uninstrument(self, **kwargs: Any) -> None:
        self._patches.undo_all()
        leave_sigterm()
        if self._has_hooked_clients:
            uninstrument_clients()


def before_any_tracer() -> None:
    """A tracer keeps the sampler that it was made with, and other instrumentors make theirs."""
    if {_NAME, "*"}.isdisjoint(_disabled()):
        _keep_writes(trace.get_tracer_provider())


def _disabled() -> list[str]:
    return listed(os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", ""))


def _is_wanted(part: str) -> bool:
    return f"{_NAME}_{part}" not in _disabled()


def _keep_writes(provider: Any) -> None:
    """Whatever the sampler, and whatever a caller's `traceparent` says."""
    provider = getattr(provider, "provider", provider)  # Logfire wraps the SDK's provider
    sampler = getattr(provider, "sampler", None)
    if sampler is not None and not isinstance(sampler, KeepOperationsSampler):
        provider.sampler = KeepOperationsSampler(sampler)


def _around_set_provider(original: Method) -> Method:
    """With no distro, the app sets up the SDK itself, later."""

    def set_tracer_provider(tracer_provider: Any) -> None:
        _keep_writes(tracer_provider)
        original(tracer_provider)
        record_unhooked()

    return set_tracer_provider


def _open_journal() -> None:
    if file := os.environ.get("AGENTIDEM_JOURNAL", "").strip():
        try:
            configure(file=file, clients=False)
        except Exception as error:
            note_unseen("AGENTIDEM_JOURNAL", describe(error), "going without %s")


def _hook_tools(patches: LazyPatches) -> None:
    config = find_config()
    if config and not all(rule.for_requests for rule in rules_or_default({}).values()):
        from .tools import hook_tools

        hook_tools(patches, config.absolute(), _is_wanted)
