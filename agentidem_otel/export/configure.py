"""`configure`: send spans somewhere, with as little set-up as the app needs."""

from __future__ import annotations

import importlib
import inspect
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from opentelemetry import trace

from .. import attributes as attr
from ..contract.errors import describe
from ..contract.logs import log
from . import sdk_internals
from .environment import despite_bad_settings
from .otlp_export import PROTOCOLS, default_protocol, otlp_exporter, otlp_setting

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

_lock = threading.Lock()
# For each provider, where `configure` has already made it send spans.
_destinations: WeakKeyDictionary[Any, set[object]] = WeakKeyDictionary()


def configure(
    *,
    file: str | os.PathLike[str] | None = None,
    endpoint: str | None = None,
    protocol: str | None = None,
    service_name: str | None = None,
    fsync: bool = True,
    clients: bool = True,
) -> TracerProvider:
    """Export spans, and return the provider. An existing provider is joined, never replaced.

    The standard `OTEL_*` variables apply; one that cannot be used gives a warning. Calling it again
    adds no destination twice.

    Args:
        file: Append spans to this OTLP JSON lines file, which processes may share. A write's
            start record is in it before the write runs.
        endpoint: Export over OTLP to this address. With neither this nor `file`, a new provider
            exports to the address in the environment, or else to localhost.
        protocol: "grpc" or "http/protobuf". By default the environment decides, then the port.
        service_name: The `service.name` of a new provider.
        fsync: Make each start record survive a power cut too, not only a killed process.
        clients: Record the process's requests, as `instrument_clients()` does.
    """
    despite_bad_settings(lambda: importlib.import_module("opentelemetry.sdk.trace.export"))
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter

    from .journal import Journal

    with _lock:
        provider: Any = despite_bad_settings(trace.get_tracer_provider)
        is_new = not hasattr(provider, "add_span_processor")
        if is_new:
            provider = despite_bad_settings(lambda: _new_provider(service_name))
        known = _destinations.setdefault(provider, set())
        wanted: dict[object, SpanProcessor] = {}
        exporters = _exporter_names(default_to_otlp=is_new and file is None and not endpoint)
        if is_new and (unknown := exporters - {"otlp", "console", "none"}):
            log.warning("configure() knows otlp, console and none; ignoring %s", sorted(unknown))
        by_environment = "otlp" in exporters and not _may_export_otlp(provider)
        sends_otlp = (endpoint or by_environment) and ("otlp", endpoint) not in known
        if sends_otlp and (processor := _otlp_processor(endpoint, protocol)):
            wanted["otlp", endpoint] = processor
        if is_new and "console" in exporters:
            wanted["console"] = _in_batches(ConsoleSpanExporter())
        if file is not None:
            # The journal's own path keeps its symbolic links, which a rotation may point elsewhere.
            path = Path(file).expanduser().absolute()
            if known.isdisjoint([path, path.resolve()]):
                wanted[path.resolve()] = Journal(path, fsync=fsync)
                known.add(path)
        for destination, processor in wanted.items():
            add_processor(provider, processor)
            known.add(destination)
        if is_new:
            trace.set_tracer_provider(provider)
    if clients:
        record_requests()
    return provider  # type: ignore[no-any-return]


def record_requests() -> None:
    from ..recording.unseen import record_unhooked
    from ..taps import instrument_clients, patching

    if patching.app_clients is not None:  # the app has given rules of its own
        record_unhooked()
        return
    try:
        instrument_clients()
    except Exception as error:
        instrument_clients(write=())
        note_bad_config(error)


def note_bad_config(error: Exception) -> None:
    """Whatever is wrong with the config, it must not stop the app."""
    from ..catalogue.config import ConfigError
    from ..recording.unseen import note_unseen

    cause = str(error) if isinstance(error, ConfigError) else describe(error)
    note_unseen("the rules of the config", cause, "recording requests without %s")


def flush() -> None:
    """For a process that is about to end without running its exit handlers."""
    try:
        getattr(trace.get_tracer_provider(), "force_flush", lambda: None)()
    except Exception as error:
        log.warning("could not export the last spans (%s)", describe(error))


def add_processor(provider: Any, processor: SpanProcessor) -> None:
    # Phoenix's provider drops its own exporter unless it is told not to.
    if "replace_default_processor" in inspect.signature(provider.add_span_processor).parameters:
        provider.add_span_processor(processor, replace_default_processor=False)
    else:
        provider.add_span_processor(processor)


def _new_provider(service_name: str | None) -> TracerProvider:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider

    from .sampler import KeepOperationsSampler

    resource = Resource.create({attr.SERVICE_NAME: service_name} if service_name else {})
    provider = TracerProvider(resource=resource)
    provider.sampler = KeepOperationsSampler(provider.sampler)  # before any tracer copies it
    return provider


def _exporter_names(*, default_to_otlp: bool) -> set[str]:
    setting = os.environ.get("OTEL_TRACES_EXPORTER", "")
    names = {name.strip().lower() for name in setting.split(",")} - {""}
    return names or ({"otlp"} if default_to_otlp or otlp_setting("ENDPOINT") else set())


def _may_export_otlp(provider: Any) -> bool:
    """Whether the provider may have an OTLP exporter already. A second would send spans twice."""
    processors = sdk_internals.processors_of(provider)
    return processors is None or any(
        "OTLP" in type(getattr(processor, "span_exporter", None)).__name__
        for processor in processors
    )


def _otlp_processor(endpoint: str | None, protocol: str | None) -> SpanProcessor | None:
    """None if the exporter cannot be set up, which must cost neither the app nor the journal."""
    if protocol and protocol not in PROTOCOLS:
        raise ValueError(f"the OTLP protocol is 'grpc' or 'http/protobuf', not {protocol!r}")
    chosen = protocol or default_protocol(endpoint or otlp_setting("ENDPOINT"))
    try:
        return _in_batches(despite_bad_settings(lambda: otlp_exporter(endpoint, protocol=chosen)))
    except Exception as error:
        log.warning("not exporting over OTLP: its settings cannot be used (%s)", describe(error))
        return None


def _in_batches(exporter: SpanExporter) -> SpanProcessor:
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    return despite_bad_settings(lambda: BatchSpanProcessor(exporter))
