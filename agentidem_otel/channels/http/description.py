"""A request as a span describes it: its kind, name, identity and key."""

import re
from typing import Any
from urllib.parse import unquote

from ... import attributes as attr
from ...catalogue.places import Pattern, holds, is_place, text_of, values_at, without
from ...catalogue.schema import Call, Service
from ...contract import in_steps
from ...contract.canonical import digest, encodable, to_json
from ...contract.capture import capture
from ...contract.masking import credentials, mask_where
from ...contract.masking.addresses import is_secret_in_a_query, tokens_in
from ...contract.masking.names import is_secret_in_a_body
from ...contract.masking.randomness import is_random
from ...contract.masking.values import (
    known_in,
    latest_requests,
    only_settings,
    remember_carried,
    spellings_of,
)
from ..channel import Exchange
from ..keys import Key, key_in_headers, split_key
from ..paths import hidden, read_path
from ..rules import RequestRules
from . import graphql, json_rpc
from .calls import call_hash
from .kinds import meaning_of
from .request import Request, form_fields

# Parameters that sign a request, and so differ between its sends.
_SIGNATURE = re.compile(
    r"x-(amz|goog)-.*|oauth_.*|sig(nature)?|expires|access_token|api_?key", re.IGNORECASE
)
# Headers that repeat other values for tracing, and that no service deduplicates on.
_NOT_FOR_THE_SERVICE = ("baggage", "traceparent", "tracestate", "user-agent", "content-length")
# Such as a UUID or a ULID, and neither a time nor a number.
_RANDOM_ID = re.compile(r"(?<![\w.-])(?=[\w-]{0,63}\d)(?=[\w-]{0,63}[A-Za-z_][\w-]{3})[\w-]{16,}+")
# So much of a body that is neither JSON nor a form is searched for credentials.
_MAX_MARKUP = 4096
# No larger an address or a body is kept, for an error that may quote it.
_MAX_KEPT = 16384


def describe(
    request: Request, rules: RequestRules, *, only_reads: bool, captures: bool
) -> Exchange | None:
    exchange = meaning_of(request, rules.catalogue)
    fields = None
    if exchange and exchange.kind != attr.MODEL:
        fields = exchange.fields = request.fields if exchange.fields is None else exchange.fields
    listed = listed_secrets(request, exchange.service) if exchange and exchange.service else []
    if carried := _credentials_in(request, fields) + listed:
        remember_carried(carried)
    kept = fields if request.body.size <= _MAX_KEPT else None
    latest_requests.append(credentials.Sent(request.target[:_MAX_KEPT], request.headers, kept))
    if exchange is None:
        return None
    method, path = request.method, read_path(request.path).shown
    secrets = _secrets_in(path, carried) if known_in(path) else []
    for each in listed:
        secrets += [each] if f"/{each}" in path else []
    for each in listed:
        # What follows a colon may have been kept as a verb, as in `models/m1:predict`.
        secrets += [end] if (end := each.rpartition(":")[2]) and f":{end}" in path else []
    exchange.attributes = {
        attr.HTTP_METHOD: method,
        attr.URL_PATH: encodable(hidden(path, secrets)),
    }
    exchange.is_opaque = "websocket" in request.headers.get("upgrade", "").lower()
    rule = rules.match(exchange.name, method=method, shown_path=path) if rules.rules else None
    exchange.settle(request, rule, only_reads=only_reads, secrets=secrets)
    if exchange.writes or (captures and exchange.kind == attr.READ):
        _describe_content(request, exchange, captures=captures)
    return exchange


def _credentials_in(request: Request, fields: Any) -> list[str]:
    headers = request.headers
    found = list(tokens_in(request.path))
    for name in credentials.secret_headers_among(tuple(headers)):
        found += credentials.in_header(name, headers[name])
    if "?" in request.target:
        found += credentials.in_query(request.query)
    if fields is not None:
        found += credentials.in_fields(fields)
    elif request.body and request.body.start.startswith((b"<", b"--")):
        found += credentials.in_markup(request.body.start[:_MAX_MARKUP].decode(errors="replace"))
    return found


def listed_secrets(request: Request, service: Service) -> list[str]:
    """Those in the places that the catalogue names, whatever they look like."""
    found: list[object] = []
    for each in service.secrets:
        if is_place(each):
            found += values_at(each, request.part)
        elif given := Pattern.of(each).match(f"{request.method} {request.path}"):
            found += given.values()
    return [each for each in found if isinstance(each, str) and each]


def _secrets_in(path: str, carried: list[str]) -> list[str]:
    """Not those of earlier requests, or a request's name would depend on what came before it."""
    found = [each for each in known_in(path) if unquote(each) in carried]
    with only_settings():
        found += known_in(path)
    return sorted(found, key=lambda each: (-len(each), each))


def _describe_content(request: Request, exchange: Exchange, *, captures: bool) -> None:
    attributes = exchange.attributes
    body, query = exchange.fields, {}
    if "?" in request.target:
        query = {k: v for k, v in form_fields(request.query).items() if not _SIGNATURE.fullmatch(k)}
    listed = None
    if exchange.call and exchange.call.key:
        listed, body, query = _split_listed_key(request, exchange, exchange.call, body, query)
    key_in_body, body = split_key(body, "body")
    key_in_query, query = split_key(query, "query") if query else (None, query)
    usual = key_in_headers(request.headers) or key_in_body or key_in_query
    if usual and exchange.call:
        usual = _unless_its_condition_failed(usual, exchange)
    exchange.set_key(listed or usual)
    content = request.body.digest() if body is None and request.body else body
    identity = [request.method, request.path.rstrip("/"), query, content]
    attributes[attr.IDENTITY_HASH] = digest(to_json(identity))
    if exchange.writes and not (exchange.call and exchange.call.key is not None):
        attributes[attr.CALL_HASH] = call_hash(request, exchange, query, body)
    if exchange.idempotent:
        attributes[attr.IDEMPOTENT] = True
        if exchange.call and exchange.call.kind == "upsert":
            ids = [x[0] for x in in_steps.matches(_RANDOM_ID, request.target + to_json(content))]
            attributes[attr.UPSERT_IDS] = digest(" ".join(ids))
    if exchange.rule and exchange.writes:
        exchange.apply_rule(_flattened(request, query, exchange.fields), attributes)
    if captures:
        query = {name: value for name, value in query.items() if not is_random(name)}
        query, body = mask_where(query, is_secret_in_a_query), mask_where(body, is_secret_in_a_body)
        attributes[attr.ARGUMENTS] = capture(_flattened(request, query, body))


def _unless_its_condition_failed(key: Key, exchange: Exchange) -> Key:
    """Such as a FIFO queue's key on another queue. The span does not show which `when` held."""
    others = exchange.service.calls if exchange.service and exchange.call else ()
    places = (place for each in others if each.when for place in each.key or ())
    if exchange.call and exchange.call.key == () and key.place in map(str.lower, places):
        return key._replace(place=attr.ELSEWHERE)
    return key


def _split_listed_key(
    request: Request, exchange: Exchange, call: Call, body: Any, query: dict[str, Any]
) -> tuple[Key | None, Any, dict[str, Any]]:
    """The key where the catalogue has the service read it, and the body and query without it."""
    for place in call.key or ():
        part, _, path = place.partition(".")
        values = values_at(place, request.part)
        if part == "directive" and exchange.protocol == graphql.PROTOCOL:
            directive, _, argument = path.partition(".")
            values[0], body = graphql.without_argument(body, directive, argument)
        elif part == "query":
            query = without(query, path)
        elif part == "body":
            # A protocol's fields are its call's own, without what is around them.
            is_inner = exchange.protocol in (graphql.PROTOCOL, json_rpc.PROTOCOL)
            body = without(body, path.partition(".")[2] if is_inner else path)
        if all(texts := [text_of(each).strip().strip('"') for each in values]):
            is_whole = not call.key_when or holds(call.key_when, request.part)
            # Of several mutations in one request, it would cover only one.
            is_whole &= part != "directive" or bool(exchange.operation)
            return Key(",".join(texts), place.lower() if is_whole else attr.ELSEWHERE), body, query
    return None, body, query


def _flattened(request: Request, query: dict[str, Any], body: Any) -> dict[str, Any]:
    """The path's ids, the query and the body as one set of fields, as a function's arguments."""
    ids = read_path(request.path).ids
    fields: dict[str, Any] = {"path": "/".join(ids)} if ids else {}
    if body is None and request.body:
        text = (request.body.data or b"\0").decode(errors="replace")
        is_text = text.isprintable() and "multipart" not in request.headers.get("content-type", "")
        body = text if is_text else f"sha256:{request.body.digest()[:16]}"
    if not isinstance(body, dict):
        body = {} if body is None else {"body": body}
    return {**fields, **query, **body}


def has_the_value(request: Request, text: str) -> bool:
    """Whether this value is anywhere in the request, and not merely inside a longer word."""
    places, body = [request.target, *request.headers.values()], request.body.start
    head = "\n".join(places).encode("utf-8", "replace")
    for spelling in spellings_of(text):
        wanted = spelling.encode("utf-8", "replace")
        if wanted in head or wanted in body:  # seldom, so only then are the headers sorted out
            places[1:] = (v for k, v in request.headers.items() if k not in _NOT_FOR_THE_SERVICE)
            head = "\n".join(places).encode(errors="replace")
            if _stands_alone(wanted, head) or _stands_alone(wanted, body):
                return True
    return False


def _stands_alone(wanted: bytes, place: bytes) -> bool:
    at = -1
    while (at := place.find(wanted, at + 1)) >= 0:
        end = at + len(wanted)
        if not place[at - 1 : at].isalnum() and not place[end : end + 1].isalnum():
            return True
    return False
