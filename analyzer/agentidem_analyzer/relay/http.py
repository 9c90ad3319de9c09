"""HTTP/1.1 on one connection from the command. Each request is read whole, then sent on."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple

import h11

from agentidem_otel import attributes as attr
from agentidem_otel.channels.cuts import BodyCut, SocketCut
from agentidem_otel.channels.http import HTTP, Request, boundary_in
from agentidem_otel.channels.messages import MAX_BODY as MAX_PARSED
from agentidem_otel.channels.messages import Body, Break, Reply, headers_from
from agentidem_otel.recording.send import Send

from .connections import Connections, why_unreachable
from .traffic import Traffic
from .upstreams import Upstream, upstream_at
from .waiters import Pauses
from .websocket import WebSocket
from .wire import MAX_BODY, MAX_HEAD, Hangup, Wire

Fields = list[tuple[bytes, bytes]]

_FOR_THE_PROXY = (b"proxy-connection", b"proxy-authorization")
_WHOLE_URL = re.compile(rb"(?i)([a-z]+://[^/?#]*)(.*)")
_STARTS_A_REQUEST = re.compile(rb"(?!PRI \* HTTP/2)(\r?\n)*[A-Za-z-]+( |\Z)")
# A reset discards what the command has not read yet.
_SECONDS_TO_READ = 0.05


class Route(NamedTuple):
    """Where a request goes, and what the relay does with it."""

    upstream: Upstream
    is_judged: bool = True
    # The relay's own address, where the command was given that in place of the service's.
    relay_url: str | None = None


def is_http(start: bytes) -> bool:
    return _STARTS_A_REQUEST.match(start) is not None


def not_named(server: Upstream) -> str:
    return f"Requests to {server.authority}, which --proxy does not name,"


@dataclass(frozen=True, kw_only=True)
class _Message:
    head: h11.Request
    body: bytes
    end: h11.EndOfMessage


class _Peer:
    """A wire, and how far HTTP has got on it."""

    def __init__(self, wire: Wire, role: Any) -> None:
        self.wire = wire
        self.state = h11.Connection(role, max_incomplete_event_size=MAX_HEAD)

    def next_event(self, unless: Callable[[], bool] | None = None) -> Any:
        while (event := self.state.next_event()) is h11.NEED_DATA:
            self.state.receive_data(self.wire.read(unless=unless))
        return event

    def send(self, *events: h11.Event) -> None:
        self.wire.write(b"".join(self.state.send(event) or b"" for event in events))

    def is_done(self) -> bool:
        """Both messages are whole, and the connection may carry another pair."""
        return self.state.our_state is self.state.their_state is h11.DONE

    def leave_http(self) -> Wire:
        self.wire.put_back(self.state.trailing_data[0])
        self.wire.is_answering = False
        return self.wire

    def ask(self, message: _Message, unless: Callable[[], bool] | None = None) -> Iterator[Any]:
        """Send a request, and give the events of its reply."""
        with suppress(OSError):  # a service may refuse it, and close, before it has read it all
            self.send(message.head, h11.Data(data=message.body), message.end)
        while not isinstance(event := self.next_event(unless), h11.EndOfMessage):
            if event is h11.PAUSED:  # the protocol was switched
                return
            yield event
        yield event


class HttpSession:
    """With no `route` it is a proxy's: each request names its server, and `route_to` is asked."""

    def __init__(
        self,
        client: Wire,
        traffic: Traffic,
        connections: Connections,
        route: Route | None,
        route_to: Callable[[Upstream], Route],
    ) -> None:
        self.client = _Peer(client, h11.SERVER)
        self.traffic = traffic
        self.connections = connections
        self._route = route
        self._route_to = route_to
        self._kept: tuple[Upstream, _Peer] | None = None

    def serve(self) -> Upstream | None:
        """Until the connection ends, or the command asks for a tunnel to the server returned."""
        try:
            while (message := self._read()) is not None:
                try:
                    if message.head.method == b"CONNECT" and self._route is None:
                        return self._open_tunnel(message.head)
                    route, message = self._addressed(message)
                except ValueError:
                    self._refuse(HTTPStatus.BAD_REQUEST, "it names no server")
                    return None
                with self.client.wire.answering():
                    _Exchange(self, route, message).carry()
                if not self.client.is_done():
                    return None
                self.client.state.start_next_cycle()
                is_pipelined = bool(self.client.state.trailing_data[0])
                if not (is_pipelined or self.traffic.waiters.keep_alive(self.client.wire)):
                    return None
            return None
        finally:
            self._drop_service()

    def _read(self) -> _Message | None:
        too_large = f"its body is over {MAX_BODY >> 20} MiB"
        try:
            if not isinstance(head := self.client.next_event(), h11.Request):
                return None
            if int(dict(head.headers).get(b"content-length", 0)) > MAX_BODY:
                self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, too_large)
                return None
            if self.client.state.they_are_waiting_for_100_continue:
                go_on = h11.InformationalResponse(status_code=100, headers=[], reason="Continue")
                self.client.send(go_on)
            body = bytearray()
            while isinstance(event := self.client.next_event(), h11.Data):
                body += event.data
                if len(body) > MAX_BODY:
                    self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, too_large)
                    return None
        except h11.RemoteProtocolError as error:
            status = HTTPStatus(error.error_status_hint)
            if status is HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE:
                self._refuse(status, f"its headers are over {MAX_HEAD >> 10} KiB")
            elif not self.client.state.trailing_data[1]:  # or else the command left half way
                self._refuse(status, "it is not valid HTTP/1.1")  # h11's text may quote a secret
            return None
        return _Message(head=head, body=bytes(body), end=event)

    def _refuse(self, status: HTTPStatus, why: str) -> None:
        self.traffic.failures.add(f"the relay refused a request, as {why}")
        self.explain(status, f"The relay refused this request, as {why}.")

    def explain(self, status: HTTPStatus, text: str) -> None:
        body = f"agentidem-otel: {text}\n".encode()
        headers = {"content-type": "text/plain", "content-length": str(len(body))}
        self.answer(Reply(status=status, headers=headers | {"connection": "close"}, body=body))

    def answer(self, reply: Reply, *, is_to_head: bool = False) -> None:
        fields = [(k.encode("latin-1"), v.encode("latin-1")) for k, v in reply.headers.items()]
        reason = HTTPStatus(reply.status).phrase
        head = h11.Response(status_code=reply.status, headers=fields, reason=reason)
        self.client.send(head, h11.Data(data=b"" if is_to_head else reply.body), h11.EndOfMessage())

    def _open_tunnel(self, head: h11.Request) -> Upstream:
        upstream = upstream_at(f"https://{head.target.decode()}")
        self.client.send(h11.Response(status_code=200, headers=[], reason="Connection established"))
        self.client.leave_http()
        return upstream

    def _addressed(self, message: _Message) -> tuple[Route, _Message]:
        """The request as its service is to get it."""
        head, route = message.head, self._route
        target, fields = head.target, head.headers.raw_items()
        if route is None:
            whole = _WHOLE_URL.fullmatch(target)
            route = self._route_to(upstream_at(whole[1].decode() if whole else ""))
            target = b"/" + whole[2].removeprefix(b"/") if whole else target
            fields = _without(fields, *_FOR_THE_PROXY)
        known = dict(head.headers)
        if route.relay_url or b"host" not in known:
            fields = [(b"Host", route.upstream.authority.encode()), *_without(fields, b"host")]
        if known.get(b"upgrade") == b"h2c":  # only an offer, and HTTP/2 could not be judged
            fields = _without(fields, b"upgrade", b"http2-settings", b"connection")
        if route.is_judged:  # a compressed message could not be given on another connection
            fields = _without(fields, b"sec-websocket-extensions")
        head = h11.Request(method=head.method, target=target, headers=fields)
        return route, _Message(head=head, body=message.body, end=message.end)

    def service(self, upstream: Upstream) -> _Peer:
        """The connection of the last request, if it can carry this one."""
        if self._kept is not None:
            address, peer = self._kept
            if address == upstream and peer.is_done() and peer.wire.is_idle():
                peer.state.start_next_cycle()
                return peer
        self._drop_service()
        self._kept = upstream, _Peer(self.connections.open(upstream), h11.CLIENT)
        return self._kept[1]

    def _drop_service(self) -> None:
        if self._kept is not None:
            self.connections.close(self._kept[1].wire)
            self._kept = None


class _Exchange:
    """One request and its reply. It is the `Forwarder` for HTTP."""

    def __init__(self, session: HttpSession, route: Route, message: _Message) -> None:
        self._session = session
        self._client = session.client
        self._route = route
        self._message = message
        self._held: list[h11.Event] = []
        self._cut: BodyCut | None = None
        self._pauses = Pauses(session.traffic.waiters, session.client.wire)

    def carry(self) -> None:
        head, upstream, traffic = self._message.head, self._route.upstream, self._session.traffic
        headers = headers_from(head.headers)
        self._request = request = Request(
            method=head.method.decode(),
            host=upstream.host,
            port=upstream.port,
            target=head.target.decode(),
            headers=headers,
            body=Body(self._message.body, boundary=boundary_in(headers)),
            send_again=partial(_send_again, self._session.connections, upstream, self._message),
        )
        if not self._route.is_judged or ("upgrade" in headers and head.method == b"GET"):
            traffic.guard.check(HTTP, request, None)
            if not self._route.is_judged:
                traffic.pass_unjudged(self._client.wire, upstream, not_named(upstream), request)
            self.forward(None)
        else:
            traffic.carry(HTTP, request, self, self._client.wire)

    def forward(self, send: Send | None) -> None:
        upstream, guard = self._route.upstream, self._session.traffic.guard
        if guard.has_no_service_at(upstream.host, upstream.port):
            if exchange := HTTP.describe(
                self._request, guard.rules, only_reads=False, captures=False
            ):
                guard.refuse_unanswered(exchange.name)
            self.answer(Reply(status=HTTPStatus.NO_CONTENT))  # to an export of telemetry
            return
        try:
            service = self._session.service(upstream)
        except OSError as error:
            why = why_unreachable(upstream, error)
            self._session.traffic.troubles.add(why)
            if not self._route.is_judged:  # a page would pass for the reply of a server that is up
                raise Hangup from None
            if send:
                send.failed(error, was_sent=False)
            self._session.explain(HTTPStatus.BAD_GATEWAY, why)
            raise ConnectionAbortedError(why) from None
        has_replied = False
        try:
            for event in service.ask(self._message, partial(self._is_unwanted, send)):
                has_replied |= isinstance(event, h11.Response)
                self._session.traffic.answering.add(upstream)
                self._take(event, send)
        except (OSError, h11.RemoteProtocolError) as error:
            if self._cut and self._cut.ending:
                raise
            lost = error if isinstance(error, OSError) else ConnectionResetError("no whole reply")
            if send:
                send.end(lost) if has_replied else send.failed(lost)
            if not self._client.wire.has_ended():
                self._session.traffic.troubles.add(why_unreachable(upstream, lost))
            raise Hangup from None
        if service.state.their_state is h11.SWITCHED_PROTOCOL:
            self._switch(self._client.leave_http(), service.leave_http())

    def _switch(self, client: Wire, server: Wire) -> None:
        traffic, to = self._session.traffic, self._route.upstream.authority
        note_unjudged = partial(traffic.unjudged.add, f"A WebSocket or the like to {to}")
        if self._route.is_judged and self._request.headers["upgrade"].lower() == "websocket":
            cut = traffic.note_websocket(self._request, client)
            assert cut is None or isinstance(cut, SocketCut)
            WebSocket(client, server, note_unjudged).carry(cut, traffic.waiters)
        else:
            note_unjudged()
            client.join(server)

    def _is_unwanted(self, send: Send | None) -> bool:
        """A write's fate must be learned, whoever has left. A poll must end with its worker."""
        if self._cut and self._cut.is_a_stream:  # the command may act while the service is silent
            self._give_pieces(self._cut)
        return not (send and send.exchange.writes) and self._client.wire.has_ended()

    def _take(self, event: Any, send: Send | None) -> None:
        if isinstance(event, h11.InformationalResponse) and event.status_code == 100:
            return  # the command has had ours
        if send and isinstance(event, h11.Response):
            send.replied(event.status_code, lambda: headers_from(event.headers))
        elif send and isinstance(event, h11.Data):
            send.received(bytes(event.data))
        if not (send and send.exchange.kind == attr.MODEL):
            self._show_the_guard(event)
        if isinstance(event, h11.Response | h11.InformationalResponse):
            fields = self._readdressed(event.headers.raw_items())
            # Made anew, since the service's may be of HTTP/1.0, which h11 does not send.
            event = type(event)(status_code=event.status_code, headers=fields, reason=event.reason)
        if send and isinstance(send.cut, BodyCut):
            self._cut = send.cut
        if send and send.must_read_ahead:
            self._held.append(event)
        elif self._cut:
            self._give_in_part(self._cut, event)
        elif not (send and send.wants_body):
            self._client.send(event)
        elif isinstance(event, h11.EndOfMessage) and self._client.state.our_state is h11.ERROR:
            raise BrokenPipeError("the command had stopped waiting")
        elif self._client.state.our_state is not h11.ERROR:
            try:
                self._client.send(event)
            except OSError:  # it has left, but the rest of the reply may hold the effect's id
                self._client.state.send_failed()

    def _show_the_guard(self, event: Any) -> None:
        """Before the command has the reply, upon which it may write again at once."""
        if isinstance(event, h11.Response):
            self._so_far = Reply(status=event.status_code, headers=headers_from(event.headers))
        elif isinstance(event, h11.Data) and len(self._so_far.body) < MAX_PARSED:
            self._so_far.body += event.data
            if "json" in self._so_far.headers.get("content-type", "json"):
                self._session.traffic.guard.note_reply(self._route.upstream.host, self._so_far)

    def _readdressed(self, fields: Fields) -> Fields:
        """So that a redirect to the same service does not lead the command past the relay."""
        for place, (name, value) in enumerate(fields):
            whole = _WHOLE_URL.fullmatch(value) if name.lower() == b"location" else None
            with suppress(ValueError):
                url = self._route.relay_url
                if url and whole and upstream_at(whole[1].decode()) == self._route.upstream:
                    fields[place] = name, url.encode() + whole[2]
        return fields

    def release(self) -> None:
        if self._cut:
            self._give_in_part(self._cut, *self._held)
        else:
            self._client.send(*self._held)

    def answer_in_part(self, reply: Reply, cut: BodyCut) -> None:
        headers = reply.headers | {"content-length": str(len(reply.body))}
        fields = [(k.encode("latin-1"), v.encode("latin-1")) for k, v in headers.items()]
        head = h11.Response(status_code=reply.status, headers=fields)
        self._give_in_part(cut, head, h11.Data(data=reply.body), h11.EndOfMessage())

    def _give_in_part(self, cut: BodyCut, *events: Any) -> None:
        for event in events:
            if isinstance(event, h11.Response) and cut.is_a_stream:
                fields = _without(event.headers.raw_items(), b"content-length")
                self._client.send(h11.Response(status_code=event.status_code, headers=fields))
            elif isinstance(event, h11.Response):
                self._client.send(event)
            elif isinstance(event, h11.EndOfMessage):
                cut.feed(b"")
                self._give_pieces(cut)
            elif isinstance(event, h11.Data) and event.data:
                cut.feed(bytes(event.data))
                self._give_pieces(cut)

    def _give_pieces(self, cut: BodyCut) -> None:
        while piece := cut.next_piece():
            self._client.send(h11.Data(data=piece))
            self._pauses.for_a_write(lambda: cut.awaits_a_write)
        if piece is None:
            return
        if cut.ending is Break.RESET:
            self._client.wire.has_ended(within=_SECONDS_TO_READ)
            raise Hangup
        if cut.ends_cleanly:
            self._client.send(h11.EndOfMessage())
        if cut.ending:
            raise ConnectionAbortedError  # upon which the connection is closed in the usual way

    def answer(self, reply: Reply) -> None:
        if self._session.traffic.guard.holds_back(self._request.host, self._request.port):
            self._session.traffic.answering.add(self._route.upstream)
        self._session.answer(reply, is_to_head=self._message.head.method == b"HEAD")


def _send_again(connections: Connections, upstream: Upstream, message: _Message) -> Reply:
    wire = connections.open(upstream)
    try:
        events = list(_Peer(wire, h11.CLIENT).ask(message))
    finally:
        connections.close(wire)
    head = next(event for event in events if isinstance(event, h11.Response))
    body = b"".join(event.data for event in events if isinstance(event, h11.Data))
    return Reply(status=head.status_code, headers=headers_from(head.headers), body=body)


def _without(fields: Fields, *names: bytes) -> Fields:
    return [(name, value) for name, value in fields if name.lower() not in names]
