"""Alerts as spans, each in the trace where its finding happened.

They have none of the attributes that mark an operation, and lie within the times of the spans that
they are about. So reading them back changes no verdict.
"""

import logging
import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import requests
from google.protobuf.message import DecodeError
from msgspec import msgpack
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags

from agentidem_otel import attributes as attr
from agentidem_otel.export.otlp_export import default_protocol, otlp_setting

from ..model.report import Finding, Retraction
from ..readers.sources.http import retry_after
from ..state.findings import Alert
from ..state.retractions import repeat_in
from . import SERVICE
from .alerts import Message
from .sending import TIMEOUT_SECONDS, Failure, NotTaken, host_of

_PREFIX = "agentidem.finding."
_MAX_TEXT = 2000  # so that a full message stays below gRPC's usual limit


class Otlp:
    name = "otlp"

    def __init__(self, url: str) -> None:
        self._url, self._protocol = url, default_protocol(url)
        self._host = host_of(url, receiver="The OTLP receiver", example="http://127.0.0.1:4318")
        self._exporter(_Session(self._host)).shutdown()  # a bad setting is refused at the start
        # It would log each of its own retries, some with a traceback.
        logging.getLogger("opentelemetry.exporter").setLevel(logging.CRITICAL)

    def topic_of(self, finding: Finding) -> str:
        return ""

    def groups(self, topic: str, alerts: list[Alert]) -> list[list[Alert]]:
        return [alerts]

    def compose(self, alerts: list[Alert]) -> Message:
        return Message(alerts[0].key, msgpack.encode(alerts), alerts)

    def send(self, message: Message) -> None:
        spans = list(map(_span, msgpack.decode(message.body, type=list[Alert])))
        exporter = self._exporter(session := _Session(self._host))
        try:
            is_taken = exporter.export(spans) is SpanExportResult.SUCCESS
        finally:
            exporter.shutdown()
        if not is_taken:
            # gRPC's exporter does not say why, and a span that is sent twice counts once.
            raise session.failure or NotTaken(
                f"{self._host} did not take the spans", Failure.REFUSED
            )

    def _exporter(self, session: "_Session") -> SpanExporter:
        """One for each message, as several may be under way."""
        timeout = None if otlp_setting("TIMEOUT") else TIMEOUT_SECONDS
        if self._protocol == "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter(self._url, timeout=timeout)
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        has_a_path = urlsplit(self._url).path not in ("", "/")
        url = self._url if has_a_path else self._url.rstrip("/") + "/v1/traces"
        return over_http.OTLPSpanExporter(url, timeout=timeout, session=session)


class _Session(requests.Session):
    """Judges the reply itself: the SDK's exporter takes a redirect, or a part, for a success."""

    def __init__(self, host: str) -> None:
        super().__init__()
        self._host = host
        self.failure: NotTaken | None = None

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        try:
            reply = super().send(request, **options | {"allow_redirects": False})
        except OSError as error:  # which requests' errors are
            hint = "for gRPC on another port than 4317, set OTEL_EXPORTER_OTLP_PROTOCOL=grpc"
            self.failure = NotTaken(f"no reply from {self._host} ({type(error).__name__}; {hint})")
            raise self.failure from None
        if not 200 <= reply.status_code < 300:
            pause = retry_after(reply.headers)
            self.failure = NotTaken.of_status(self._host, reply.status_code, pause)
            raise self.failure
        with suppress(DecodeError):
            if ExportTraceServiceResponse.FromString(reply.content).partial_success.rejected_spans:
                self.failure = NotTaken(f"{self._host} rejected some spans", Failure.REFUSED)
                raise self.failure
        return reply


def _span(alert: Alert) -> ReadableSpan:
    """Its id is made of the alert's key, so a resend is the same span."""
    finding = alert.finding
    place = repeat_in(finding)
    trace_id = place.trace_id if place else finding.trace_id
    context = _context(trace_id, alert.key[:16]) or _context(alert.key, alert.key[:16])
    parent = _context(place.trace_id, place.span_id) if place else None
    others = (_context(x.trace_id, x.span_id) for x in finding.operations if x is not place)
    effects = finding.effects
    fields: dict[str, Any] = {
        "code": finding.code,
        "severity": finding.severity,
        "message": finding.message,
        "operation": finding.operation,
        "identity": finding.identity,
        "service": finding.service,
        "cause": finding.cause,
        "fix": finding.fix,
        "effects.least": effects and effects.least,
        "effects.most": effects and effects.most,
        "fingerprint": finding.fingerprint,
        "alert_id": alert.key,
    }
    if isinstance(finding, Retraction):
        fields |= finding.model_dump(include={"reason", "retracted_code", "retracted_fingerprint"})
        fields["retracted_alerts"] = finding.retracted_alerts
    time = (place.end_us if place else alert.time) * 1000
    return ReadableSpan(
        name=f"finding {finding.code}",
        context=context,
        parent=parent,
        resource=Resource({attr.SERVICE_NAME: SERVICE}),
        instrumentation_scope=InstrumentationScope("agentidem_analyzer"),
        attributes={
            _PREFIX + name: value[:_MAX_TEXT] if isinstance(value, str) else value
            for name, value in fields.items()
            if isinstance(value, str | int | list)
        },
        links=[Link(each) for each in others if each],
        status=Status(StatusCode.ERROR if finding.severity == "ERROR" else StatusCode.UNSET),
        start_time=time,
        end_time=time,
    )


def _context(trace_id: str | None, span_id: str) -> SpanContext | None:
    """None for a store's own ids, which OTLP cannot hold. A send inside a span has a suffix."""
    found = re.fullmatch(r"([0-9a-f]{1,32}) ([0-9a-f]{1,16})(\.\d+)?", f"{trace_id} {span_id}")
    if found is None:
        return None
    sampled = TraceFlags(TraceFlags.SAMPLED)
    return SpanContext(int(found[1], 16), int(found[2], 16), is_remote=False, trace_flags=sampled)
