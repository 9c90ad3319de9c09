"""What a reply says of its request: whether it took effect, and the id of what it made.

The catalogue says where a service puts those. For any other, the usual places are tried.
"""

import json
import re
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import msgspec

from ... import attributes as attr
from ...catalogue.places import Parts, holds, values_at
from ...catalogue.schema import Call
from ...contract import in_steps
from ...contract.canonical import digest
from ...outcomes import Outcome, outcome_of_status
from ..channel import UNCLEAR, Exchange, Reading
from ..messages import Headers, Reply, decoded
from ..paths import read_path
from . import graphql, json_rpc
from .description import has_the_value
from .request import Request

_ID_FIELDS = ("id", "Id", "ID", "_id", "sid", "uuid", "MessageId", "message_id", "messageId")
_ENVELOPES = ("data", "result")
_REPLAY_HEADERS = ("idempotent-replayed", "idempotency-replayed", "x-idempotent-replayed")
_READABLE = re.compile(r"xml|text/(plain|event-stream)|\A\Z")
# With more whole digits it is a time, which differs between two replies about one thing.
_FIGURE = re.compile(r"-?\d{1,9}(\.\d+)?")
_SHORT_ID = re.compile(r'id"?\s*[:=]\s*"?(\d{1,5})\b', re.IGNORECASE | re.ASCII)
_NOT_LISTED = Call()


def body_may_tell(status: int, headers: Headers) -> bool:
    """Whether the body of a write's reply could hold an id, or a refusal under a 2xx."""
    if not 200 <= status < 300 or status == 204 or headers.get("content-length") == "0":
        return False
    content_type = headers.get("content-type", "")
    return "json" in content_type or _READABLE.search(content_type) is not None


def read_reply(request: Request, exchange: Exchange, reply: Reply) -> Reading:
    outcome, call = outcome_of_status(reply.status), exchange.call or _NOT_LISTED
    content = decoded(reply.body, reply.headers) or b""
    data = data_in(content, reply.headers)

    def parts(name: str) -> Any:
        if name == "xml":
            return content.decode(errors="replace")
        return {"status": reply.status, "header": reply.headers, "body": data}.get(name)

    if outcome.status != attr.SUCCESS:
        # Some services refuse a repeated key, and so say that its first use took effect.
        by_status = [each for each in call.replayed if "status" in each]
        is_a_replay = attr.KEY_HASH in exchange.attributes and holds(by_status, parts)
        return Reading(Outcome(attr.SUCCESS), replayed=True) if is_a_replay else Reading(outcome)
    listed = exchange.call and _listed_refusal(call, parts)
    if refusal := listed or _refusal_in(data, exchange, reply.status):
        return Reading(refusal)
    replayed = _says_it_is_replayed(reply.headers) or holds(call.replayed, parts)
    result = data
    if exchange.protocol == json_rpc.PROTOCOL and isinstance(data, dict):
        result = json_rpc.result_in(data)
    if exchange.rule and exchange.rule.rule.effect_id:
        return Reading(outcome, exchange.rule.rule.effect_id_in(result), replayed)
    for place in call.effect_id or ():
        if ids := [str(each) for each in values_at(place, parts) if _is_new_id(each, request)]:
            return Reading(outcome, ",".join(ids), replayed, "", holds(call.key_ignored, parts))
    if call.effect_id == ():
        return Reading(outcome, None, replayed)
    if (made := _usual_id(result, request, exchange, reply.headers)) is not None:
        is_tied = replayed or exchange.idempotent
        return Reading(outcome, made, replayed, "" if is_tied else _figures_in(result))
    if exchange.idempotent and (wrapped := _wrapped_id(result, request)):
        # It may be an owner's id. Beside the path it can show two effects, and never joins two.
        return Reading(outcome, f"{wrapped} at {exchange.attributes[attr.URL_PATH]}", replayed)
    return Reading(outcome, None, replayed)


def data_in(content: bytes, headers: Headers) -> Any:
    if "event-stream" in headers.get("content-type", ""):  # the last event has the result
        events = [line for line in content.split(b"\n") if line.startswith((b"data:{", b"data: {"))]
        content = events[-1].removeprefix(b"data:") if events else b""
    if not in_steps.is_wanted():
        try:
            return msgspec.json.decode(content)
        except (ValueError, RecursionError):
            pass
    try:  # slower, but it also takes what is not quite JSON, such as NaN or a BOM
        return in_steps.loads(content.decode(json.detect_encoding(content), "surrogatepass"))
    except (ValueError, RecursionError):
        return None


def _listed_refusal(call: Call, parts: Parts) -> Outcome | None:
    if call.unclear and holds(call.unclear, parts):
        return UNCLEAR
    return Outcome(attr.FAILED) if call.failed and holds(call.failed, parts) else None


def _refusal_in(data: Any, exchange: Exchange, status: int) -> Outcome | None:
    """Some services answer 200 whatever has happened."""
    if not isinstance(data, dict) or status == 201:
        return None
    if exchange.protocol == json_rpc.PROTOCOL:
        return json_rpc.refusal_in(data)
    holder: Any = data
    if exchange.protocol == graphql.PROTOCOL:
        if refusal := graphql.refusal_in(data):
            return refusal
        holder = next(iter(graphql.payloads_in(data)), None)
    # It looks like a refusal, but nothing says that it did no part of the work first.
    looks_refused = isinstance(holder, dict) and (
        holder.get("ok") is False or holder.get("success") is False or holder.get("userErrors")
    )
    return UNCLEAR if looks_refused else None


def _says_it_is_replayed(headers: Headers) -> bool:
    if headers.keys().isdisjoint(_REPLAY_HEADERS):
        return False
    return any(headers.get(name, "").lower() == "true" for name in _REPLAY_HEADERS)


def _usual_id(data: Any, request: Request, exchange: Exchange, headers: Headers) -> str | None:
    """The reply's own id; or that of the one thing in it, if that is plainly what was made."""
    places: list[tuple[Any, tuple[str, ...]]] = []
    if isinstance(data, dict) and exchange.protocol == graphql.PROTOCOL:
        places = [(each, _ID_FIELDS) for each in graphql.payloads_in(data)]
    elif isinstance(data, dict):  # as {"refund": {...}} from POST /refunds
        noun, id_fields = _noun_of(request.path)
        places = [(data, id_fields)]
        for name in (*_ENVELOPES, noun):
            if name in data:
                places.append((data[name], _ID_FIELDS))
    for holder, names in places:
        for name in names if isinstance(holder, dict) else ():
            if name in holder and _is_new_id(holder[name], request):
                return str(holder[name])
    # One with no id, such as /thanks, is the same after any repeat.
    if location := headers.get("location"):
        path = read_path(urlsplit(location).path)
        is_of_one_thing = path.ids and path.template.rstrip("/").endswith("{id}")
        if is_of_one_thing and _is_new_id(path.shown, request):
            return path.shown
    return None


@lru_cache(maxsize=1024)
def _noun_of(path: str) -> tuple[str, tuple[str, ...]]:
    """What the path makes, and the fields for the id of one, first those that are named for it."""
    noun = path.rstrip("/").rpartition("/")[2].partition(".")[0].removesuffix("s")
    return noun, (f"{noun}_id", f"{noun}Id", *_ID_FIELDS) if noun else _ID_FIELDS


def _wrapped_id(data: Any, request: Request) -> str | None:
    """That of the one object in a reply that has no id itself, as in {"refund": {"id": ...}}."""
    if not isinstance(data, dict) or not data.keys().isdisjoint(_ID_FIELDS):
        return None
    inside = [each for each in data.values() if isinstance(each, dict)]
    ids = map(inside[0].get, _ID_FIELDS) if len(inside) == 1 else ()
    return next((str(each) for each in ids if _is_new_id(each, request)), None)


def _is_new_id(value: Any, request: Request) -> bool:
    """An id that the request gave is that of the thing acted on, and is the same after a repeat."""
    if type(value) not in (str, int) or value == "":
        return False
    last = str(value).rstrip("/").rpartition("/")[2]
    if last.isdigit() and len(last) < 6:  # it may equal an amount by chance
        given = in_steps.matches(_SHORT_ID, request.body.start.decode("latin-1"))
        return last not in request.path.split("/") and not any(each[1] == last for each in given)
    return not has_the_value(request, last)


def _figures_in(data: Any) -> str:
    """An id may be that of a cart or a wallet. A repeat then shows as a changed count or sum."""
    if not isinstance(data, dict):
        return ""
    for name in _ENVELOPES:
        if isinstance(data.get(name), dict):
            data = data[name]
            break
    figures = []
    for name, value in data.items():
        if name in _ID_FIELDS:
            continue
        if type(value) is list:
            figures.append(f"({name!r}, {len(value)})")
        elif type(value) in (int, float, str) and _FIGURE.fullmatch(str(value)):
            figures.append(f"({name!r}, {value!r})")
    return digest(f"[{', '.join(figures)}]")[:16] if figures else ""
