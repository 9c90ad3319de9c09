"""Prometheus metrics, through the OpenTelemetry SDK. No label is ever an identity."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.resources import Resource
from prometheus_client import start_http_server

from agentidem_otel import attributes as attr

from ..errors import InputError
from ..state import State
from .otlp import SERVICE

_ADDRESS = re.compile(r"(?:(?:\[(?P<v6>[\w:]+)\]|(?P<host>[\w.-]+))?:)?(?P<port>\d{1,5})")
_FINDING_LABELS = ("code", "severity", "operation", "cause")


@dataclass
class Figures:
    """The server's thread reads these, so each is replaced whole and never changed in place."""

    spans: int = 0
    writes: Mapping[str, int] = field(default_factory=dict)
    findings: Mapping[tuple[str, str, str, str], int] = field(default_factory=dict)
    open_questions: int = 0
    undelivered: Mapping[str, int] = field(default_factory=dict)
    newest_span: float = 0
    # All that the input held at this time has been judged.
    caught_up_at: float = field(default_factory=time.time)

    def copy_from(self, state: State) -> None:
        memory = state.memory
        self.spans, self.newest_span = memory.counted.spans, memory.newest / 1e6
        # Two layers can turn out to be one write, and Prometheus takes any fall for a restart.
        self.writes = {k: max(n, self.writes.get(k, 0)) for k, n in memory.writes_by_name.items()}
        self.findings = dict(memory.told)
        self.open_questions = state.doubts_waiting

    @property
    def evidence_gaps(self) -> int:
        return sum(n for (code, *_), n in self.findings.items() if code == "incomplete_evidence")


@contextmanager
def serving(address: str, figures: Figures) -> Iterator[None]:
    found = _ADDRESS.fullmatch(address.strip())
    if found is None or int(found["port"]) > 65535:
        raise InputError(f"--metrics is an address such as 127.0.0.1:9464, not {address!r}")
    with ExitStack() as running:
        resource = Resource({attr.SERVICE_NAME: SERVICE})
        provider = MeterProvider([PrometheusMetricReader()], resource, shutdown_on_exit=False)
        running.callback(provider.shutdown)
        _register(provider, figures)
        try:
            server, _ = start_http_server(
                int(found["port"]), found["v6"] or found["host"] or "127.0.0.1"
            )
        except OSError as error:
            raise InputError(f"--metrics {address}: {error.strerror}") from None
        running.callback(server.server_close)
        running.callback(server.shutdown)
        yield


def _register(provider: MeterProvider, figures: Figures) -> None:
    meter = provider.get_meter("agentidem_analyzer")

    def counter(name: str, about: str, read: Callable[[], list[Observation]]) -> None:
        meter.create_observable_counter(f"agentidem.{name}", [lambda _: read()], description=about)

    def gauge(name: str, unit: str, about: str, read: Callable[[], list[Observation]]) -> None:
        meter.create_observable_gauge(f"agentidem.{name}", [lambda _: read()], unit, about)

    counter("spans", "Spans read.", lambda: [Observation(figures.spans)])
    counter(
        "writes",
        "Attempts at a write.",
        lambda: [Observation(n, {"operation": name}) for name, n in figures.writes.items()],
    )
    counter(
        "findings",
        "Findings that were new or had grown.",
        lambda: [
            Observation(n, dict(zip(_FINDING_LABELS, kind, strict=True)))
            for kind, n in figures.findings.items()
        ],
    )
    counter(
        "evidence_gaps",
        "Findings of lost or unreadable spans.",
        lambda: [Observation(figures.evidence_gaps)],
    )
    gauge(
        "open_questions",
        "",
        "Doubts that are within their grace.",
        lambda: [Observation(figures.open_questions)],
    )
    gauge(
        "undelivered_alerts",
        "",
        "Alerts that their receiver has not taken yet.",
        lambda: [Observation(n, {"receiver": name}) for name, n in figures.undelivered.items()],
    )
    gauge(
        "lag",
        "s",
        "How long ago the input held only what has been judged.",
        lambda: [Observation(max(0.0, time.time() - figures.caught_up_at))],
    )
    gauge(
        "newest_span_timestamp",
        "s",
        "When the newest span ended.",
        lambda: [Observation(figures.newest_span)],
    )
