"""Alerts as spans, each in the trace where its finding happened.

They have none of the attributes that mark an operation, and lie within the times of the spans that
they are about. So reading them back changes no verdict.
"""

import logging
import re

from msgspec import msgpack
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags

from agentidem_otel import attributes as attr
from agentidem_otel.internal.otlp_export import default_protocol, otlp_exporter

from ..readers.sources.http import public_address
from ..report import Finding
from .alerts import Alert, Message, NotTaken

SERVICE = "agentidem-otel"
_PREFIX = "agentidem.finding."
_MAX_TEXT = 2000  # so that a full message stays below gRPC's usual limit


class Otlp:
    name = "otlp"

    def __init__(self, url: str) -> None:
        self._address = public_address(
            url, store="The OTLP receiver", example="http://127.0.0.1:4318"
        )
        self._exporter = otlp_exporter(url, protocol=default_protocol(url))
        # It would log each of its own retries, some with a traceback.
        logging.getLogger("opentelemetry.exporter").setLevel(logging.CRITICAL)

    def topic_of(self, finding: Finding) -> str:
        return ""

    def compose(self, topic: str, alerts: list[Alert]) -> list[Message]:
        return [Message(alerts[0].key, msgpack.encode(alerts))]

    def send(self, message: Message) -> None:
        spans = list(map(_span, msgpack.decode(message.body, type=list[Alert])))
        try:
            is_taken = self._exporter.export(spans) is SpanExportResult.SUCCESS
        except OSError:  # which requests' errors are, and older exporters let them through
            is_taken = False
        if not is_taken:
            hint = "for gRPC on another port than 4317, set OTEL_EXPORTER_OTLP_PROTOCOL=grpc"
            raise NotTaken(f"{self._address} did not take the spans ({hint})")


def _span(alert: Alert) -> ReadableSpan:
    """Its id is made of the alert's key, so a resend is the same span."""
    finding = alert.finding
    repeats = [each for each in finding.operations if each.effect in ("again", "possible")]
    place = next(reversed(repeats or finding.operations), None)
    trace_id = place.trace_id if place else finding.trace_id
    context = _context(trace_id, alert.key[:16]) or _context(alert.key, alert.key[:16])
    parent = _context(place.trace_id, place.span_id) if place else None
    others = (_context(x.trace_id, x.span_id) for x in finding.operations if x is not place)
    effects = finding.effects
    fields = {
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
    }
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
            if isinstance(value, str | int)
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
