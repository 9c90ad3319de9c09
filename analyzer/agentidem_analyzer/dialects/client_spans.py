"""The spans of OpenTelemetry's own HTTP and RPC client instrumentations.

They have an address and a status, and no body, header or reply. So one is judged as a write only if
a rule names it. `client_sends` says what the others show together.
"""

import pickle
import re
from functools import lru_cache
from typing import Any, Final
from urllib.parse import urlsplit

from msgspec.structs import astuple, replace

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.lookup import Catalogue
from agentidem_otel.channels.http import HTTP, Request
from agentidem_otel.channels.http.description import listed_secrets
from agentidem_otel.channels.http.kinds import meaning_of
from agentidem_otel.channels.http.request import form_fields
from agentidem_otel.channels.messages import Body
from agentidem_otel.channels.paths import hidden, read_path
from agentidem_otel.channels.rules import Matched, RequestRules
from agentidem_otel.contract.canonical import digest
from agentidem_otel.contract.masking.addresses import is_secret_in_a_query

from ..model.records import Record, RequestFacts, Span
from . import contract
from .services import describe_client_span

LAYER: Final = "client span"
SETTING = (
    "call configure(), or name a part of the path in the rule. HTTP and RPC "
    "instrumentations have no setting that records a body"
)
_ACTING_METHODS = ("POST", "PATCH", "PUT")
_READING_METHODS = ("GET", "HEAD", "OPTIONS")

HTTP_METHODS = (attr.HTTP_METHOD, "http.method")
RPC_METHOD = "rpc.method"
URLS = ("url.full", "http.url")

# One that `is_marked` has one of these somewhere in its bytes, or a match of one of `patterns`.
MARKERS = (RPC_METHOD.encode(),)
_ACTING = re.compile("|".join(_ACTING_METHODS).encode())

_PLACE: dict[str, Any] = dict.fromkeys(("trace_id", "span_id", "parent_id", "start", "end"))
_MOST_KNOWN = 1024
_METHODS = frozenset({*HTTP_METHODS, RPC_METHOD})
_OF_A_SERVER = ("http.route", "http.server_name", "client.address", "http.client_ip")
_NEVER_SENT = re.compile(
    r"(?i)connection refused|ECONNREFUSED|ENOTFOUND|NameResolution|ConnectTimeout|ConnectError"
)
# gRPC's codes for a call that was refused, as numbers and as names.
_REFUSALS = re.compile(
    r"[35679]|1[126]|INVALID_ARGUMENT|NOT_FOUND|ALREADY_EXISTS|PERMISSION_DENIED|UNAUTHENTICATED"
)
# One address for many operations, which only the body tells apart.
SHARED_PATH = re.compile(r"(?i)(graphql(\.json)?|gql|rpc|mcp)/?\Z")
_PER_SEND = re.compile(
    r"(?i)(_|t|ts|cb|(\w+[_-])?(timestamp|nonce|signature|attempt)|sig|retry|x-amz-date)="
)
# The places of a body that a span shows all the same, and the attributes that may have each.
_OF_THE_BODY = {
    "body.QueueUrl": ("aws.sqs.queue.url", "aws.queue_url"),
    "body.TopicArn": ("aws.sns.topic.arn", "messaging.destination.name"),
    "body.TargetArn": ("aws.sns.topic.arn", "messaging.destination.name"),
}


def is_of_a_request(span: Span) -> bool:
    return not _METHODS.isdisjoint(span.attributes)


class Reader:
    """`read`, which is slow, remembered: most of an app's requests differ only in their ids."""

    def __init__(self, rules: RequestRules) -> None:
        self._rules = rules
        self._known: dict[bytes, Record | None] = {}

    def read(self, span: Span) -> Record | None:
        if not is_of_a_request(span):
            return None
        place = {name: getattr(span, name) for name in _PLACE}
        question = pickle.dumps(astuple(replace(span, **_PLACE)))
        if question not in self._known:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            self._known[question] = read(span, self._rules)
        known = self._known[question]
        return known and replace(known, request=known.request and replace(known.request), **place)


def read(span: Span, rules: RequestRules) -> Record | None:
    """A request that may write, or that a rule names."""
    attributes = span.attributes
    if not is_of_a_request(span) or span.is_server or "mcp.method.name" in attributes:
        return None
    request = _request_of(attributes)
    if request is None or any(name in attributes for name in _OF_A_SERVER):
        return None
    path = read_path(request.path)
    action = request.headers.get("x-amz-target", "").rpartition(".")[2]
    is_a_plain_read = request.method in _READING_METHODS and not _at_a_writing_host(
        attributes, rules.catalogue
    )
    if is_a_plain_read and not rules:
        return None
    meaning = meaning_of(request, rules.catalogue)
    name = action or f"{request.method} {path.template}"
    kind, is_idempotent = (meaning.kind, meaning.idempotent) if meaning else (attr.READ, False)
    kind = attr.READ if is_a_plain_read else kind
    rule = None
    if rules:
        rule = rules.match(name, method=request.method, shown_path=path.shown, or_a_guess=True)
        if action and not rule:
            rule = rules.match(span.name, method="", shown_path="", or_a_guess=True)
    if (rule.rule.kind.upper() if rule else kind) != attr.WRITE:
        return None
    http_status = contract.count(_first(attributes, attr.HTTP_STATUS, "http.status_code"))
    status = _status(span, request, http_status)
    called = rule.name if rule else span.name if action else name
    listed = listed_secrets(request, meaning.service) if meaning and meaning.service else []
    in_the_path = [each for each in listed if f"/{each}" in path.shown]
    record = Record(
        trace_id=span.trace_id,
        span_id=span.span_id,
        parent_id=span.parent_id,
        start=span.start,
        end=span.end,
        kind=attr.REQUEST,
        name=hidden(called, in_the_path, in_a_name=rule is None),
        status=status,
        observation=attr.USUAL_OBSERVATION[status],
        environment=span.environment,
        process=span.process,
        service=span.service,
        version=span.version,
        error=span.error_type if status != attr.SUCCESS else None,
        idempotent=rule.rule.idempotent if rule else is_idempotent,
        layer=LAYER,
        foreign=True,
    )
    record.request = RequestFacts(
        name=record.name,
        kind=attr.WRITE,
        method=request.method,
        path=hidden(path.shown, in_the_path),
        server=f"{request.host}:{request.port or ''}",
        http_status=http_status,
        rule=rule.label if rule else "",
        needs_proof=rule is None or rule.rule.guess,
        hidden_resends=contract.count(attributes.get("retry_attempts")) or 0,
        resend_number=contract.count(attributes.get("http.request.resend_count")) or 0,
    )
    facts = record.request
    # Where one address has many operations, it may be any of them.
    if meaning is not None and not SHARED_PATH.search(request.path):
        body = {x: _first(attributes, *names) for x, names in _OF_THE_BODY.items()}
        seen = {place: str(value) for place, value in body.items() if value}
        describe_client_span(record, request, meaning, seen, rules.catalogue)
    # Under a rule, the address may serve as the identity, and another key as a sign of another.
    target = _target_of(request, without="" if rule else facts.key_place)
    facts.address = digest(f"{called} {request.host} {target} {_queue_of(attributes)}")
    if rule is not None:
        _identify(record, facts, request, rule, listed)
    return record


def is_marked(span: Span, catalogue: Catalogue) -> bool:
    """Whether a repeat of it could matter with no rule to name it."""
    attributes = span.attributes
    if RPC_METHOD in attributes or _first(attributes, *HTTP_METHODS) in _ACTING_METHODS:
        return True
    return _at_a_writing_host(attributes, catalogue)


def patterns(catalogue: Catalogue) -> tuple[re.Pattern[bytes], ...]:
    return _ACTING, _addresses_of(catalogue.hosts_that_write_by_get)


@lru_cache(maxsize=16)
def _addresses_of(hosts: tuple[str, ...]) -> re.Pattern[bytes]:
    """JSON may escape their slashes."""
    # Reading to the host's end and then looking back is twice as fast as searching within it.
    endings = "|".join(f"(?<={re.escape(host)})" for host in hosts)
    return re.compile(rf'/\\?/(?:[^/"@]*+@)?+(?:\[[\w:]*+|[\w.-]*+)(?:{endings})'.encode())


def _at_a_writing_host(attributes: dict[str, Any], catalogue: Catalogue) -> bool:
    url = str(_first(attributes, *URLS)).encode(errors="replace")
    return _addresses_of(catalogue.hosts_that_write_by_get).search(url) is not None


def may_write(method: str, url: str, rules: RequestRules) -> bool:
    """Whether `read` could make a record of an HTTP span that has this method and address."""
    attributes = {attr.HTTP_METHOD: method, URLS[0]: url}
    return read(Span("", "", "", "", 0, 0, attributes, ""), rules) is not None


def harmless_methods(rules: RequestRules) -> list[str]:
    """Those for which `may_write` is false, except at the hosts that write by GET."""
    names = [name.upper() for name in rules.rules]
    return [x for x in _READING_METHODS if not any(re.search(rf"{x}\s", y) for y in names)]


def _first(attributes: dict[str, Any], *names: str) -> Any:
    return next((attributes[name] for name in names if attributes.get(name) is not None), None)


def _target_of(request: Request, *, without: str) -> str:
    """The path and query, without that place, and what a client makes anew for each send."""
    fields = [each for each in request.query.split("&") if not _PER_SEND.match(each)]
    fields = [each for each in fields if f"query.{each.partition('=')[0]}" != without]
    return f"{request.path}?{'&'.join(fields)}"


def _queue_of(attributes: dict[str, Any]) -> Any:
    return _first(attributes, "messaging.destination.name", "messaging.destination")


def _request_of(attributes: dict[str, Any]) -> Request | None:
    """An RPC is given as AWS sends one, with its method in a header."""
    host: str | None
    if action := attributes.get(RPC_METHOD):
        service, _, action = str(action).rpartition("/")
        headers = {"x-amz-target": f"{attributes.get('rpc.service', service)}.{action}"}
        host = str(attributes.get("server.address") or "")
        port = contract.count(attributes.get("server.port"))
        return Request(
            method="POST", host=host, port=port, target="/", headers=headers, body=Body()
        )
    try:
        url = urlsplit(str(_first(attributes, *URLS) or ""))
        host, port = url.hostname, url.port
    except ValueError:
        return None
    if not host:
        return None
    method = str(_first(attributes, *HTTP_METHODS)).upper()
    target = f"{url.path}?{url.query}" if url.query else url.path
    return Request(method=method, host=host, port=port, target=target, headers={}, body=Body())


def _status(span: Span, request: Request, http_status: int | None) -> str:
    if http_status:
        return HTTP.outcome_of(http_status).status
    code = _first(span.attributes, "rpc.grpc.status_code", "rpc.response.status_code")
    if not span.failed and not span.error_type:
        return attr.SUCCESS
    is_refused = _REFUSALS.fullmatch(str(code)) or _NEVER_SENT.search(span.message)
    return attr.FAILED if is_refused else attr.UNKNOWN


def _identify(
    record: Record, facts: RequestFacts, request: Request, rule: Matched, listed: list[str]
) -> None:
    query = form_fields(request.query)
    fields = query | rule.parameters
    if rule.rule.identity:
        if fields.keys() >= set(rule.rule.identity):
            described = rule.attributes_for(fields)
            if attr.KEY_HASH in described:
                record.key_basis, facts.key_place = "", attr.BY_RULE
            in_the_query = {attr.KEY: record.key, attr.KEY_HASH: record.key_hash}
            contract.describe_write(record, in_the_query | described)
            record.idempotent = rule.rule.idempotent
            secrets = [x for x in rule.parameters.values() if x not in facts.path]
            secrets += [
                x for k, x in query.items() if x in listed or is_secret_in_a_query(k, str(x))
            ]
            for secret in map(str, secrets if record.identity else ()):
                record.identity = str(record.identity).replace(secret, f"~{digest(secret)[:16]}")
    elif read_path(request.path).ids or request.query:  # two of them may differ in their bodies
        record.identity_hash, facts.needs_proof = facts.address, True
