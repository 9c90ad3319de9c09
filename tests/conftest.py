import os

import pytest
from hypothesis import HealthCheck, settings
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from loopback import Service
from support import World

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("OTEL_", "AGENTIDEM_CAPTURE"))]:
    del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture
def use_provider(monkeypatch):
    """Make a provider the global one for this test, and give its exporter."""

    def use(provider):
        exporter = InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
        return exporter

    return use


@pytest.fixture
def spans(use_provider):
    """A function that gives the spans finished so far."""
    return use_provider(TracerProvider()).get_finished_spans


@pytest.fixture
def world():
    return World()


@pytest.fixture
def service():
    made = Service()
    yield made
    made.close()
