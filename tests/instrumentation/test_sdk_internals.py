"""Each private name of the OpenTelemetry SDK that we use still does what we use it for."""

from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentidem_otel.export import sdk_internals


def test_a_providers_processors_are_listed():
    provider = TracerProvider(shutdown_on_exit=False)
    assert sdk_internals.processors_of(provider) == ()
    processors = tuple(SimpleSpanProcessor(InMemorySpanExporter()) for _ in range(2))
    for processor in processors:
        provider.add_span_processor(processor)
    assert sdk_internals.processors_of(provider) == processors


def test_a_provider_that_hides_its_processors_is_not_taken_to_have_none():
    assert sdk_internals.processors_of(trace.NoOpTracerProvider()) is None


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_span_is_exported_through_a_provider_that_did_not_start_it(wrapped):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    span = TracerProvider(shutdown_on_exit=False).get_tracer("other").start_span("refund")
    span.end()
    sdk_internals.export_through(trace.NoOpTracerProvider(), span)
    sdk_internals.export_through(SimpleNamespace(provider=provider) if wrapped else provider, span)
    assert [each.name for each in exporter.get_finished_spans()] == ["refund"]


def test_an_enabled_provider_records_while_the_sdk_is_disabled(monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    provider = TracerProvider(shutdown_on_exit=False)
    assert not provider.get_tracer("before").start_span("refund").is_recording()
    sdk_internals.enable(provider)
    assert provider.get_tracer("after").start_span("refund").is_recording()


def test_a_finished_spans_times_are_changed():
    span = TracerProvider(shutdown_on_exit=False).get_tracer("t").start_span("pay", start_time=5)
    span.end(end_time=7)
    sdk_internals.change_times(span, lambda time: time - 4)
    assert (span.start_time, span.end_time) == (1, 3)
