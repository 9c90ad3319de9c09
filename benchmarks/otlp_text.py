"""OTLP JSON, spelled as the Collector's file exporter spells it.

It is put together from strings, which is several times quicker than encoding dictionaries.
"""

from hashlib import sha256
from json.encoder import encode_basestring as quoted

BATCH_SIZE = 512


def escaped(value: str) -> str:
    """The inside of a JSON string. The Collector does not escape non-ASCII characters."""
    return quoted(value)[1:-1]


def text(key: str, value: str) -> str:
    """A string attribute. The value must be `escaped` already, or need no escaping."""
    return f'{{"key":"{key}","value":{{"stringValue":"{value}"}}}}'


def integer(key: str, value: int) -> str:
    return f'{{"key":"{key}","value":{{"intValue":"{value}"}}}}'


def true(key: str) -> str:
    return f'{{"key":"{key}","value":{{"boolValue":true}}}}'


def digest(value: str) -> str:
    return sha256(value.encode()).hexdigest()[:32]


def text_and_hash(key: str, value: str) -> str:
    """Two attributes: an identity, a key or an effect id, and its hash."""
    return (
        f'{{"key":"{key}","value":{{"stringValue":{quoted(value)}}}}},'
        f'{{"key":"{key}_hash","value":{{"stringValue":"{digest(value)}"}}}}'
    )


_RESOURCE = ",".join(
    [
        text("telemetry.sdk.language", "python"),
        text("telemetry.sdk.name", "opentelemetry"),
        text("telemetry.sdk.version", "1.45.3"),
        text("service.instance.id", "6f1f6c0e-5b0a-4d55-9a53-0c6a2f1d7e42"),
        text("service.name", "support-agent"),
        text("deployment.environment.name", "production"),
    ]
)


def render_batch(spans: list[str]) -> str:
    """One export request, as one line. The SDK groups its spans by the tracer that made them."""
    by_tracer: dict[str, list[str]] = {}
    for span in spans:
        tracer = "agentidem_otel" if '"key":"agentidem.' in span else "support-agent"
        by_tracer.setdefault(tracer, []).append(span)
    scopes = ",".join(
        f'{{"scope":{{"name":"{tracer}"}},"spans":[{",".join(group)}]}}'
        for tracer, group in by_tracer.items()
    )
    resource = f'{{"attributes":[{_RESOURCE}]}}'
    return f'{{"resourceSpans":[{{"resource":{resource},"scopeSpans":[{scopes}]}}]}}\n'
