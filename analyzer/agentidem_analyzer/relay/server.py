"""The relay's ports, the variables that lead a command to them, and what each connection is."""

import os
import selectors
import socket
import ssl
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from pathlib import Path

from agentidem_otel.catalogue.hosts import HostPattern
from agentidem_otel.channels.guard import is_this_machine
from agentidem_otel.contract.errors import SimulatedCrash, describe

from ..world.witness import Copy
from . import node
from .certificates import Authority, verifying_context
from .connections import Connections, why_unreachable
from .http import HttpSession, Route, is_http, not_named
from .postgresql import PostgresqlSession
from .redis import RedisSession
from .smtp import SmtpSession
from .traffic import THREAD, Traffic
from .upstreams import LOOPBACK, Upstream, Variable
from .wire import Hangup, Wire

_TLS_HANDSHAKE = b"\x16"
# After which a client is taken to be waiting for its server to speak first.
_SECONDS_TO_SPEAK = 0.5
# By the scheme of an upstream's URL. Any other is HTTP's, which a proxy speaks too.
_SESSIONS: dict[str, type[SmtpSession | PostgresqlSession | RedisSession]] = {
    **dict.fromkeys(("smtp", "smtps"), SmtpSession),
    **dict.fromkeys(("postgresql", "postgres"), PostgresqlSession),
    **dict.fromkeys(("redis", "rediss"), RedisSession),
}


class Relay:
    """Its addresses stay the same for a whole suite, since an agent's key may be made of one.

    Args:
        folder: For the certificate authority. The caller deletes it.
    """

    def __init__(
        self, variables: Sequence[Variable], hosts: Sequence[HostPattern], folder: Path
    ) -> None:
        self.variables = {_listen(variable.port): variable for variable in variables}
        self.hosts = hosts
        self.proxy = _listen()
        # The sandbox hosts whose HTTPS the relay has failed to open, and so passes on as it is.
        self.unopened: set[str] = set()
        self.folder = folder
        self.verifying_context = cache(verifying_context)

    @cached_property
    def authority(self) -> Authority:
        """It is slow to make, and a function's stores seldom need one."""
        return Authority(self.folder)

    @property
    def listeners(self) -> list[socket.socket]:
        return [*self.variables, self.proxy]

    @property
    def ports(self) -> list[int]:
        return [_port(each) for each in self.listeners]

    @property
    def ways_in(self) -> list[str]:
        """The variables and the proxied hosts, by the names that `Traffic.used` has."""
        return [*(each.name for each in self.variables.values()), *map(str, self.hosts)]

    @cached_property
    def environment(self) -> dict[str, str]:
        """The command's."""
        return {**os.environ, **self._changes}

    def variables_for_a_tool(self, copies: Iterable[Copy]) -> dict[str, str]:
        """What the suite has put in the environment, which an MCP client does not pass on."""
        return {each.variable: each.value for each in copies} | self._changes

    @cached_property
    def _changes(self) -> dict[str, str]:
        changed = {each.name: each.through(_port(at)) for at, each in self.variables.items()}
        url = f"http://{LOOPBACK}:{_port(self.proxy)}"
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": ""}
        routing = proxies | {name.upper(): value for name, value in proxies.items()}
        routing |= self.authority.environment
        for_node = node.variables(self.folder, _port(self.proxy), self.ports, routing)
        return changed | routing | for_node

    @contextmanager
    def serving(self, traffic: Traffic) -> Iterator[None]:
        """For one run. Afterwards no connection is open, and nothing more is sent."""
        run = _Run(self, traffic)
        try:
            yield
        finally:
            run.stop()

    def close(self) -> None:
        for listener in self.listeners:
            listener.close()


class _Run:
    def __init__(self, relay: Relay, traffic: Traffic) -> None:
        self._relay = relay
        self._traffic = traffic
        traffic.waiters.listeners = relay.listeners
        self._connections = Connections(relay.verifying_context)
        self._threads: list[threading.Thread] = []
        self._stop, self._stopped = socket.socketpair()
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def stop(self) -> None:
        self._stop.close()
        self._accepting.join()
        self._stopped.close()
        self._connections.interrupt_all()
        for thread in self._threads:
            thread.join(1)

    def _accept(self) -> None:
        with selectors.DefaultSelector() as selector:
            for each in (self._stopped, *self._relay.listeners):
                selector.register(each, selectors.EVENT_READ, each)
            while ready := [
                key.data for key, _ in selector.select() if key.data is not self._stopped
            ]:
                for listener in ready:
                    # The command may have left already.
                    with suppress(OSError), self._traffic.waiters.in_transit():
                        self._start(listener, self._connections.add(listener.accept()[0]))

    def _start(self, listener: socket.socket, client: Wire) -> None:
        variable = self._relay.variables.get(listener)
        if variable and _SESSIONS.get(variable.upstream.scheme) is SmtpSession:
            client.note_greeting_owed()
        self._traffic.waiters.clients.add(client)
        thread = threading.Thread(
            target=self._serve, args=(listener, client), name=THREAD, daemon=True
        )
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _serve(self, listener: socket.socket, client: Wire) -> None:
        by_reset = False
        try:
            if listener is not self._relay.proxy:
                self._serve_route(client, self._route_of(listener))
            elif server := node.server_named_by(client) or self._http(client, None).serve():
                self._serve_tunnel(client, server)
        except (Hangup, SimulatedCrash):  # a refusal, or a write by a delivery that has crashed
            by_reset = True
        except OSError:  # one side has left
            pass
        except Exception as error:
            self._traffic.failures.add(f"the relay failed with {describe(error)}")
        finally:
            self._connections.close(client, by_reset=by_reset)
            self._traffic.waiters.note_closed(client)

    def _http(self, client: Wire, route: Route | None) -> HttpSession:
        return HttpSession(client, self._traffic, self._connections, route, self._route_to)

    def _route_of(self, listener: socket.socket) -> Route:
        variable = self._relay.variables[listener]
        self._traffic.used.add(variable.name)
        return Route(variable.upstream, relay_url=f"http://{LOOPBACK}:{_port(listener)}")

    def _route_to(self, server: Upstream) -> Route:
        """For what the command asks of the proxy, which may be another of the relay's ports."""
        for listener in self._relay.variables:
            if (server.host, server.port) == (LOOPBACK, _port(listener)):
                return self._route_of(listener)
        names = [str(host) for host in self._relay.hosts if host.matches(server.host, server.port)]
        self._traffic.used.update(names)
        if names:
            return Route(server)
        # A server on this machine may be the command's own, or its queue.
        is_judged = not is_this_machine(server.host) and server.host not in self._relay.unopened
        return Route(server, is_judged=is_judged)

    def _serve_route(self, client: Wire, route: Route) -> None:
        upstream = route.upstream
        if session := _SESSIONS.get(upstream.scheme):
            start_tls = partial(self._answer_as, upstream._replace(host=LOOPBACK), client)
            session(client, self._traffic, self._connections, upstream, start_tls).serve()
        elif not (start := client.peek()):
            return
        elif is_http(start):
            self._http(client, route).serve()
        elif start.startswith(_TLS_HANDSHAKE):
            self._traffic.troubles.add(
                "The command spoke TLS to the relay, whose address begins with http://. "
                f"If it must use HTTPS, give --proxy {upstream.host} in place of --upstream."
            )
        else:
            self._pass(client, upstream, f"HTTP/2 or another protocol to {upstream.authority}")

    def _serve_tunnel(self, client: Wire, server: Upstream) -> None:
        route = self._route_to(server)
        if not route.is_judged:
            # Node sends even plain HTTP through a tunnel, and it may be only a read or an export.
            if is_http(client.peek(within=_SECONDS_TO_SPEAK)):
                self._serve_route(client, route._replace(upstream=server._replace(scheme="http")))
            else:
                self._pass(client, server, not_named(server), tls=False)
        elif route.relay_url:
            self._serve_route(client, route)
        elif not (start := client.peek()).startswith(_TLS_HANDSHAKE):
            self._serve_route(client, Route(server._replace(scheme="http")))
        elif b"\x02h2" in start and b"\x08http/1.1" not in start:  # it offers nothing else
            self._pass(client, server, f"HTTP/2, such as gRPC, to {server.authority}", tls=False)
        else:
            self._traffic.tunnelled.add(server)
            self._answer_as(server, client)
            if client.has_more():
                self._serve_route(client, route)
            else:  # some clients look at the certificate only after the handshake
                self._note_refusal(server)

    def _note_refusal(self, server: Upstream) -> None:
        self._traffic.refusing.add(server)
        self._traffic.troubles.add(
            f"The command seems to have refused the relay's certificate for {server.host}. Its "
            "client must trust the file that SSL_CERT_FILE names; or give it the address with "
            "--upstream."
        )

    def _answer_as(self, server: Upstream, client: Wire) -> None:
        try:
            client.start_tls(self._relay.authority.context_for(server.host))
        except (ssl.SSLError, ConnectionError):
            self._note_refusal(server)
            raise

    def _pass(self, client: Wire, to: Upstream, what: str, *, tls: bool | None = None) -> None:
        self._traffic.guard.check_connection(to.host, to.port, "Traffic that is not HTTP/1.1")
        self._traffic.pass_unjudged(client, to, what)
        try:
            service = self._connections.open(to, tls=tls)
        except OSError as error:
            self._traffic.troubles.add(why_unreachable(to, error))
            raise Hangup from None
        try:
            client.join(service)
        finally:
            self._connections.close(service)


def _listen(port: int = 0) -> socket.socket:
    listener = socket.create_server((LOOPBACK, port), backlog=1024, reuse_port=bool(port))
    listener.setblocking(False)
    return listener


def _port(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])
