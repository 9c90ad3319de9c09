"""Prometheus metrics, through the OpenTelemetry SDK. No label is ever an identity."""

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.resources import Resource
from prometheus_client import start_http_server

from agentidem_otel import attributes as attr

from ..errors import InputError
from ..state import State
from . import SERVICE

_ADDRESS = re.compile(r"(?:(?:\[(?P<v6>[\w:]+)\]|(?P<host>[\w.-]+))?:)?(?P<port>\d{1,5})")
_LABELS = ("code", "severity", "operation", "cause")
_COUNTERS = {
    "spans": "Spans read.",
    "writes": "Attempts at a write.",
    "findings": "Findings that were new or had grown.",
    "retractions": "Findings that were reported, and that later spans overturned.",
    "evidence_gaps": "Findings of lost or unreadable spans.",
}
# Each with its unit.
_GAUGES = {
    "open_questions": ("", "Doubts that are within their grace."),
    "undelivered_alerts": ("", "Alerts that their receiver has not taken yet."),
    "lag": ("s", "How long ago the input held only what has been judged."),
    "newest_span_timestamp": ("s", "When the newest span ended."),
}


class Figures:
    def __init__(self) -> None:
        self._caught_up_at = 0.0
        self._writes: dict[str, int] = {}
        # The server's thread reads this, so it is replaced whole and never changed in place.
        self._observed: dict[str, list[Observation]] = {}

    def copy_from(self, state: State, undelivered: dict[str, int], caught_up_at: float) -> None:
        self._caught_up_at = caught_up_at
        memory, told = state.memory, state.memory.told.items()
        # Two layers can turn out to be one write, and Prometheus takes any fall for a restart.
        self._writes = {k: max(n, self._writes.get(k, 0)) for k, n in memory.writes_by_name.items()}
        gaps = sum(n for (code, *_), n in told if code == "incomplete_evidence")
        self._observed = {
            "spans": [Observation(memory.counted.spans)],
            "writes": [Observation(n, {"operation": k}) for k, n in self._writes.items()],
            "findings": _by_kind(memory.told),
            "retractions": _by_kind(memory.retracted),
            "evidence_gaps": [Observation(gaps)],
            "open_questions": [Observation(state.doubts_waiting)],
            "undelivered_alerts": [Observation(n, {"receiver": k}) for k, n in undelivered.items()],
            "newest_span_timestamp": [Observation(memory.newest / 1e6)],
        }

    def observe(self, name: str, _options: CallbackOptions) -> list[Observation]:
        if name == "lag":
            return [Observation(max(0.0, time.time() - self._caught_up_at))]
        return self._observed[name]


def _by_kind(counts: dict[tuple[str, str, str, str], int]) -> list[Observation]:
    return [Observation(n, dict(zip(_LABELS, kind, strict=True))) for kind, n in counts.items()]


@contextmanager
def serving(address: str, figures: Figures) -> Iterator[None]:
    found = _ADDRESS.fullmatch(address.strip())
    if found is None or int(found["port"]) > 65535:
        raise InputError(f"--metrics is an address such as 127.0.0.1:9464, not {address!r}")
    with ExitStack() as running:
        resource = Resource({attr.SERVICE_NAME: SERVICE})
        provider = MeterProvider([PrometheusMetricReader()], resource, shutdown_on_exit=False)
        running.callback(provider.shutdown)
        meter = provider.get_meter("agentidem_analyzer")
        for name, about in _COUNTERS.items():
            callbacks = [partial(figures.observe, name)]
            meter.create_observable_counter(f"agentidem.{name}", callbacks, description=about)
        for name, (unit, about) in _GAUGES.items():
            callbacks = [partial(figures.observe, name)]
            meter.create_observable_gauge(f"agentidem.{name}", callbacks, unit, about)
        try:
            server, _ = start_http_server(
                int(found["port"]), found["v6"] or found["host"] or "127.0.0.1"
            )
        except OSError as error:
            raise InputError(f"--metrics {address}: {error.strerror}") from None
        running.callback(server.server_close)
        running.callback(server.shutdown)
        yield
