"""`configure`: send spans somewhere, with as little set-up as the app needs."""

from __future__ import annotations

import inspect
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from opentelemetry import trace

from .. import attributes as attr
from .._context import log
from ..internal import sdk_internals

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
) -> TracerProvider:
    """Export spans, and return the provider. An existing provider is joined, never replaced.

    The standard `OTEL_*` variables apply. Calling it again adds no destination twice.

    Args:
        file: Append spans to this OTLP JSON lines file, which processes may share. A write's
            start record is in it before the write runs.
        endpoint: Export over OTLP to this address. With neither this nor `file`, a new provider
            exports to the address in the environment, or else to localhost.
        protocol: "grpc" or "http/protobuf". By default the environment decides, then the port.
        service_name: The `service.name` of a new provider.
        fsync: Make each start record survive a power cut too, not only a killed process.
    """
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

    from .journal import Journal

    with _lock:
        provider: Any = trace.get_tracer_provider()
        is_new = not hasattr(provider, "add_span_processor")
        if is_new:
            provider = _new_provider(service_name)
        known = _destinations.setdefault(provider, set())
        wanted: dict[object, SpanProcessor] = {}
        exporters = _exporter_names(default_to_otlp=is_new and file is None and not endpoint)
        by_environment = "otlp" in exporters and not _may_export_otlp(provider)
        if (endpoint or by_environment) and ("otlp", endpoint) not in known:
            wanted["otlp", endpoint] = BatchSpanProcessor(_otlp_exporter(endpoint, protocol))
        if is_new and "console" in exporters:
            wanted["console"] = BatchSpanProcessor(ConsoleSpanExporter())
        if file is not None and (path := Path(file).expanduser().resolve()) not in known:
            wanted[path] = Journal(path, fsync=fsync)
        for destination, processor in wanted.items():
            add_processor(provider, processor)
            known.add(destination)
        if is_new:
            trace.set_tracer_provider(provider)
        return provider  # type: ignore[no-any-return]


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


def _otlp_setting(name: str) -> str:
    specific = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return (specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")).strip()


def _exporter_names(*, default_to_otlp: bool) -> set[str]:
    setting = os.environ.get("OTEL_TRACES_EXPORTER", "")
    names = {name.strip().lower() for name in setting.split(",")} - {""}
    if unknown := names - {"otlp", "console", "none"}:
        log.warning("configure() knows otlp, console and none; ignoring %s", sorted(unknown))
    return names or ({"otlp"} if default_to_otlp or _otlp_setting("ENDPOINT") else set())


def _may_export_otlp(provider: Any) -> bool:
    """Whether the provider may have an OTLP exporter already. A second would send spans twice."""
    processors = sdk_internals.processors_of(provider)
    return processors is None or any(
        "OTLP" in type(getattr(processor, "span_exporter", None)).__name__
        for processor in processors
    )


def _otlp_exporter(endpoint: str | None, protocol: str | None) -> SpanExporter:
    address = endpoint or _otlp_setting("ENDPOINT")
    protocol = protocol or _otlp_setting("PROTOCOL")
    if not protocol:
        protocol = "grpc" if address.rstrip("/").endswith(":4317") else "http/protobuf"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint=endpoint)
    if protocol not in ("http/protobuf", "http"):
        raise ValueError(f"the OTLP protocol is 'grpc' or 'http/protobuf', not {protocol!r}")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    if endpoint and urlsplit(endpoint).path in ("", "/"):
        endpoint = endpoint.rstrip("/") + "/v1/traces"
    return over_http.OTLPSpanExporter(endpoint=endpoint)
