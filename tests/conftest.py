import gc
import os
import socket
import ssl
import sys

import pytest
import trustme
from hypothesis import HealthCheck, settings
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentidem_otel.contract.masking.values import forget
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
# The tests keep every core busy as it is.
os.environ["AGENTIDEM_JOBS"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests and their libraries stay to the end, so no search for garbage need visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


def pytest_collection_finish():
    # A test may rewrite a module within a second, and Python would then run the old bytecode.
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"


@pytest.fixture(autouse=True)
def no_remembered_secrets():
    forget()


@pytest.fixture(scope="session")
def unused_authority(tmp_path_factory):
    trustme.CA().cert_pem.write_to_path(file := tmp_path_factory.mktemp("trust") / "authority.pem")
    return str(file)


@pytest.fixture(autouse=True)
def no_public_authorities(unused_authority):
    """Each new client would load them all, which takes longer than its requests do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", unused_authority)
        yield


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
def only_at_once(monkeypatch):
    """For a test that counts runs: no redelivery is tried again, minutes or a day later."""
    monkeypatch.setattr("agentidem_analyzer.suite.trials._may_come_later", lambda _run: False)


@pytest.fixture
def world():
    return World()


@pytest.fixture
def service():
    made = Service()
    yield made
    made.close()


@pytest.fixture
def tls_service(tmp_path):
    """A service for the hosts api.test and pay.test, and the file of its authority."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("api.test", "pay.test").configure_cert(context)
    authority.cert_pem.write_to_path(file := tmp_path / "authority.pem")
    made = Service(tls=context)
    yield made, str(file)
    made.close()


@pytest.fixture
def looked_up(monkeypatch):
    """The names that this process would have resolved. Each leads to 127.0.0.1 instead."""
    names, resolve = [], socket.getaddrinfo

    def to_this_machine(host, *args, **kwargs):
        names.extend({host} - {"127.0.0.1", "localhost"})
        return resolve("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", to_this_machine)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return names
