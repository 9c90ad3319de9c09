"""HTTP, and the protocols that ride on it: GraphQL, JSON-RPC and AWS's."""

import base64
from collections.abc import Container
from contextlib import suppress
from functools import partial
from http import HTTPStatus

from ... import attributes as attr
from ...contract.canonical import digest, to_json
from ...outcomes import Outcome, outcome_of_status
from ..channel import BREAKS, TOO_MANY_REQUESTS, Exchange, Reading, ServiceChannel, Transcript
from ..cuts import form_of
from ..messages import Reply, decoded
from ..model_turns import TurnRequest
from ..rules import RequestRules
from .description import describe, has_the_value
from .json_rpc import PROTOCOL as JSON_RPC
from .json_rpc import note_tools
from .replies import body_may_tell, data_in, read_reply
from .request import Request, boundary_in
from .transcript import transcript_of

__all__ = ["HTTP", "Http", "Request", "boundary_in"]


class Http(ServiceChannel[Request]):
    failures = (*BREAKS, "502", "503", TOO_MANY_REQUESTS)
    rare_failures = ("500", "504")
    status_attribute = attr.HTTP_STATUS

    def describe(
        self, ask: Request, rules: RequestRules, *, only_reads: bool, captures: bool
    ) -> Exchange | None:
        return describe(ask, rules, only_reads=only_reads, captures=captures)

    def outcome_of(self, status: int) -> Outcome:
        return outcome_of_status(status)

    def read(self, ask: Request, exchange: Exchange, reply: Reply) -> Reading:
        return read_reply(ask, exchange, reply)

    def transcript(self, ask: Request, exchange: Exchange, ids: Container[str]) -> Transcript:
        return transcript_of(ask, exchange, ids)

    def turn_request(self, ask: Request) -> TurnRequest | None:
        return TurnRequest.at(ask.path, ask.query, partial(ask.part, "body"))

    def carries(self, ask: Request, key: str) -> bool:
        return has_the_value(ask, key)

    def learn(self, ask: Request, reply: Reply) -> None:
        note_tools(ask, data_in(decoded(reply.body, reply.headers) or b"", reply.headers))

    def body_may_tell(self, head: Reply) -> bool:
        return body_may_tell(head.status, head.headers)

    def form_of(self, ask: Request, exchange: Exchange, head: Reply) -> str:
        form = "" if ask.method == "HEAD" else form_of(head)
        # An MCP client goes on waiting for the result of a call whose stream has ended.
        return "" if form == attr.STREAM and exchange.protocol == JSON_RPC else form

    def refusal(self, failure: str) -> Reply:
        """A gateway's page."""
        status = HTTPStatus(int(failure))
        body = f"<html><body><h1>{status.value} {status.phrase}</h1></body></html>\n".encode()
        headers = {"content-type": "text/html", "content-length": str(len(body))}
        if failure in ("503", TOO_MANY_REQUESTS):
            headers["retry-after"] = "0"
        return Reply(status=status.value, headers=headers, body=body)

    def credentials(self, ask: Request) -> str:
        """Not the body, where a key may only be quoted, as in a prompt."""
        parts = [ask.query, *ask.headers.values()]
        scheme, _, encoded = ask.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                parts.append(base64.b64decode(encoded).decode("latin-1"))
        return "\n".join(parts)

    def outline(self, ask: Request) -> object:
        return {"header": dict(ask.headers), "query": ask.part("query"), "body": ask.fields}

    def content_hash(self, ask: Request) -> str:
        # Without the port, which a model's stand-in may choose anew in each run.
        return digest(to_json([ask.host, ask.path, ask.fields or ask.body.digest()]))


HTTP = Http()
