"""What a request is, where no rule says: the catalogue decides, or else its protocol."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from ... import attributes as attr
from ...catalogue import lookup
from ...catalogue.lookup import Catalogue
from ...catalogue.places import holds
from ...catalogue.schema import Call, Service
from ..channel import MAX_NAME, Exchange
from ..paths import read_path
from . import graphql, json_rpc
from .request import Request

_READING_METHODS = ("GET", "HEAD", "OPTIONS", "QUERY", "PROPFIND", "REPORT", "SEARCH")
_IDEMPOTENT_METHODS = ("PUT", "DELETE")

_KINDS = {"read": attr.READ, "telemetry": attr.READ, "model": attr.MODEL}

_AWS = "aws"
_SIGNED_FOR = re.compile(r"AWS4-\S+ Credential=[^,\s]*/([\w.-]+)/aws4_request")
_AWS_CBOR_PATH = re.compile(r"/service/[\w.]+/operation/(\w+)")


def meaning_of(request: Request, catalogue: Catalogue) -> Exchange | None:
    """None for an export of telemetry, which is not the agent's work."""
    route = f"{request.method} {request.path}"
    at_its_host = catalogue.at(request.host, request.port, request.path)
    service, call = _listing(request, route, at_its_host)
    # These two are the bulk of the traffic, and their bodies need no parsing.
    is_settled = call is not None and call.kind in ("model", "telemetry")
    exchange = (None if is_settled else _of_a_protocol(request)) or _of_its_method(request)
    kind = call.kind if call and not exchange.protocol else None
    if exchange.operation:
        by_operation = _listing(request, exchange.operation, at_its_host)
        if by_operation[1] is not None:
            service, call = by_operation
            kind = by_operation[1].kind
    if kind == "telemetry":
        return None
    if kind is not None:
        exchange.kind, exchange.idempotent = meaning_of_kind(kind)
    exchange.service, exchange.call = service, call or (service.other if service else None)
    return exchange


def meaning_of_kind(kind: str) -> tuple[str, bool]:
    """For a kind of the catalogue's: that of the span, and whether it is idempotent."""
    return _KINDS.get(kind, attr.WRITE), kind in ("idempotent", "upsert")


def _listing(
    request: Request, subject: str, at_its_host: Service | None
) -> tuple[Service | None, Call | None]:
    """The service, and its call that lists this route or operation."""
    if at_its_host:
        candidates = _listed_at(at_its_host, subject)
    else:
        headers = request.headers
        signed = _SIGNED_FOR.match(headers["authorization"]) if "authorization" in headers else None
        candidates = _listed_by_lookalikes(
            subject, headers.get("user-agent"), headers.get("x-amz-target"), signed and signed[1]
        )
    for service, calls, kinds in candidates:
        call = next((x for x in calls if not x.when or holds(x.when, request.part)), None)
        if call and (kinds is None or call.kind in kinds):
            return service, call
    return at_its_host, None


class _Candidate(NamedTuple):
    service: Service
    # Those that list the request, whatever their `when` says.
    calls: list[Call]
    # Its call counts only if it is of one of these kinds.
    kinds: tuple[str, ...] | None = None


@lru_cache(maxsize=1024)
def _listed_at(service: Service, subject: str) -> list[_Candidate]:
    """A service's host may speak a protocol of others too, as when it takes OTLP."""
    return _candidates([service], subject) + [
        each._replace(kinds=("model", "telemetry"))
        for each in _candidates(lookup.of_request(subject), subject)
    ]


@lru_cache(maxsize=1024)
def _listed_by_lookalikes(
    subject: str, user_agent: str | None, aws_target: str | None, signed_for: str | None
) -> list[_Candidate]:
    """An unknown host may be a fake or a copy of a service, if that lists the request."""
    services = [*lookup.of_user_agent(user_agent or "")]
    if aws_target:
        services += lookup.of_aws_client(aws_target.rpartition(".")[0])
    if signed_for:
        services += lookup.of_aws_client(signed_for)
    return _candidates([*services, *lookup.of_request(subject)], subject)


def _candidates(services: Iterable[Service], subject: str) -> list[_Candidate]:
    return [_Candidate(x, calls) for x in services if (calls := list(x.calls_for(subject)))]


def _of_its_method(request: Request) -> Exchange:
    method = request.method
    return Exchange(
        name=_name_of(method, request.path),
        kind=attr.READ if method in _READING_METHODS else attr.WRITE,
        idempotent=method in _IDEMPOTENT_METHODS,
    )


@lru_cache(maxsize=1024)
def _name_of(method: str, path: str) -> str:
    return f"{method} {read_path(path).template}"


def _of_a_protocol(request: Request) -> Exchange | None:
    """Those that ride on HTTP, and say what a request is better than its method does."""
    if action := _aws_action(request)[:MAX_NAME]:
        return Exchange(name=action, kind=attr.WRITE, protocol=_AWS, operation=action)
    if request.method in _READING_METHODS or request.method in _IDEMPOTENT_METHODS:
        return None
    fields = request.fields
    if not isinstance(fields, dict) or "jsonrpc" in fields or "query" in fields:
        return json_rpc.exchange_of(request) or graphql.exchange_of(fields, request.path)
    if "grant_type" in fields:  # OAuth's request for a token
        return Exchange(name=_name_of(request.method, request.path), kind=attr.READ)
    return None


def _aws_action(request: Request) -> str:
    if target := request.headers.get("x-amz-target"):
        return target.rpartition(".")[2]
    if "smithy-protocol" in request.headers and (found := _AWS_CBOR_PATH.fullmatch(request.path)):
        return found[1]
    for fields in (request.fields, "Action=" in request.query and request.part("query")):
        if isinstance(fields, dict) and "Version" in fields and type(fields.get("Action")) is str:
            return str(fields["Action"])
    return ""
