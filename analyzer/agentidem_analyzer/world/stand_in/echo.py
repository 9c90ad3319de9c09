"""The answers for a service of which nothing is known: what it was sent, and a new id."""

import json
import secrets
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.lookup import Catalogue
from agentidem_otel.channels.channel import Exchange
from agentidem_otel.channels.http import Request
from agentidem_otel.channels.messages import Reply
from agentidem_otel.channels.paths import read_path
from agentidem_otel.channels.substitute import Answerer, Given

_Item = dict[str, Any]


def json_reply(data: object, status: int = 200, headers: dict[str, str] | None = None) -> Reply:
    body = json.dumps(data).encode()
    usual = {"content-type": "application/json", "content-length": str(len(body))}
    return Reply(status=status, headers=usual | (headers or {}), body=body)


def wrapped(envelope: Mapping[str, Any], answerer: Answerer, scenario: str | None) -> Given:
    """With the fields that the service has in each success. A list has no place beside them."""
    given = answerer(scenario)
    if not envelope or given.reply.status != 200:
        return given
    data = json.loads(given.reply.body or b"{}")
    return given._replace(
        reply=json_reply({**(data if isinstance(data, dict) else {}), **envelope})
    )


def new_id() -> str:
    """It has a digit and a letter, so that a path with it is always read as having an id."""
    return f"1a{secrets.token_hex(11)}"


def take_mail(_scenario: str | None) -> Given:
    made = new_id()
    return Given(Reply(status=250, body=f"2.0.0 OK: queued as {made}".encode()), effect_id=made)


class Echo:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        # By a collection's address, and then by the last segment of each item's.
        self._collections: defaultdict[str, dict[str, _Item]] = defaultdict(dict)
        self._first_replies: dict[tuple[str, str], Reply] = {}
        self._deleted: set[str] = set()

    def write(self, request: Request, exchange: Exchange, _scenario: str | None) -> Given:
        sent = request.fields if isinstance(request.fields, dict) else {}
        if exchange.idempotent and request.method != "POST":
            return Given(json_reply(self._put(request, sent)))
        key = _address_of(request), exchange.attributes.get(attr.KEY_HASH, "")
        call = exchange.call
        may_hold = bool(key[1]) and not (call and call.key == ())
        first = self._first_replies.get(key) if may_hold else None
        is_trusted = self._catalogue.trusts_keys_at(request.host, request.port)
        if first and (is_trusted or (call and call.key)):
            return Given(first, is_unsure_of_its_key=True)
        if exchange.idempotent:  # such as an upsert, whose repeat must not show a second id
            key = key[0], request.query + request.body.digest()
            if key in self._first_replies:
                return Given(self._first_replies[key])
        made = new_id()
        item = self._collections[_address_of(request)][made] = {**sent, "id": made}
        self._first_replies.setdefault(key, reply := json_reply(item))
        if first:
            return Given(reply, is_unsure_of_its_key=True, is_a_guess=True)
        return Given(reply, effect_id=None if exchange.idempotent else made)

    def _put(self, request: Request, sent: _Item) -> _Item:
        collection, _, name = (address := _address_of(request)).rpartition("/")
        item = {"id": name, **sent}
        if request.method == "DELETE":
            self._collections[collection].pop(name, None)
            self._deleted.add(address)
        else:
            self._collections[collection][name] = item
        return item

    def was_sent(self, request: Request) -> bool:
        """Whether it asks for an item, or a collection, that has been written."""
        collection, _, name = (address := _address_of(request)).rpartition("/")
        is_an_item = name in self._collections.get(collection, ()) or address in self._deleted
        return request.method in ("GET", "HEAD") and (is_an_item or address in self._collections)

    def read(self, request: Request, _scenario: str | None) -> Given:
        """Always a guess, since the real reply may have another form, or more fields."""
        collection, _, name = (address := _address_of(request)).rpartition("/")
        if (item := self._collections.get(collection, {}).get(name)) is not None:
            return Given(json_reply(item), is_a_guess=True)
        names_an_item = read_path(request.path.rstrip("/")).template.endswith("}")
        if address in self._deleted or (names_an_item and address not in self._collections):
            return Given(json_reply({"error": "not found"}, 404), is_a_guess=True)
        wanted = request.part("query").items()
        found = [
            each
            for each in self._collections.get(address, {}).values()
            if all(str(each.get(field, value)) == str(value) for field, value in wanted)
        ]
        return Given(json_reply(found), is_a_guess=True)


def _address_of(request: Request) -> str:
    """Some clients leave a usual port out."""
    port = "" if request.port in (None, 80, 443) else f":{request.port}"
    return f"{request.host}{port}{request.path.rstrip('/')}"
