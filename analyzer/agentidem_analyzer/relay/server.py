"""The relay's ports, the variables that lead a command to them, and what each connection is."""

import os
import selectors
import socket
import ssl
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from pathlib import Path

from agentidem_otel.internal.errors import describe

from .certificates import Authority, verifying_context
from .connections import Connections, why_unreachable
from .http import HttpSession, Route, is_http
from .smtp import SmtpSession
from .traffic import Traffic
from .upstreams import LOOPBACK, ProxiedHost, Upstream, Variable
from .wire import Hangup, Wire

_TLS_HANDSHAKE = b"\x16"


class Relay:
    """Its addresses stay the same for a whole suite, since an agent's key may be made of one.

    Args:
        folder: For the certificate authority. The caller deletes it.
    """

    def __init__(
        self, variables: Sequence[Variable], hosts: Sequence[ProxiedHost], folder: Path
    ) -> None:
        self.variables = {_listen(): variable for variable in variables}
        self.hosts = hosts
        self.proxy = _listen() if hosts else None
        self.verifying_context = cache(verifying_context)
        self._folder = folder

    @cached_property
    def authority(self) -> Authority:
        return Authority(self._folder)

    @property
    def listeners(self) -> list[socket.socket]:
        return [*self.variables, *filter(None, [self.proxy])]

    @property
    def ways_in(self) -> list[str]:
        """The variables and the proxied hosts, by the names that `Traffic.used` has."""
        return [*(each.name for each in self.variables.values()), *map(str, self.hosts)]

    def environment(self) -> dict[str, str]:
        """The command's."""
        changed = {each.name: each.through(_port(at)) for at, each in self.variables.items()}
        if self.hosts or any(each.upstream.is_mail for each in self.variables.values()):
            changed |= self.authority.environment
        # Nothing may go round our proxy; and the relay must not be sought through another's.
        if self.proxy is not None:
            url = f"http://{LOOPBACK}:{_port(self.proxy)}"
            proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": ""}
            changed["NODE_USE_ENV_PROXY"] = "1"
        else:
            others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
            proxies = {
                "no_proxy": others if others == "*" else f"{others or 'localhost'},{LOOPBACK}"
            }
        changed |= proxies | {name.upper(): value for name, value in proxies.items()}
        return {**os.environ, **changed}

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
                    with suppress(OSError):  # the command has left already
                        self._start(listener, self._connections.add(listener.accept()[0]))

    def _start(self, listener: socket.socket, client: Wire) -> None:
        thread = threading.Thread(target=self._serve, args=(listener, client), daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _serve(self, listener: socket.socket, client: Wire) -> None:
        by_reset = False
        try:
            with self._traffic.connection():
                if listener is not self._relay.proxy:
                    self._serve_route(client, self._route_of(listener))
                elif server := self._http(client, None).serve():
                    self._serve_tunnel(client, server)
        except Hangup:
            by_reset = True
        except OSError:  # one side has left
            pass
        except Exception as error:
            self._traffic.failures.add(f"the relay failed with {describe(error)}")
        finally:
            self._connections.close(client, by_reset=by_reset)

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
        names = [str(host) for host in self._relay.hosts if host.matches(server)]
        self._traffic.used.update(names)
        return Route(server, is_judged=bool(names))

    def _serve_route(self, client: Wire, route: Route) -> None:
        upstream = route.upstream
        if upstream.is_mail:
            start_tls = partial(self._answer_as, LOOPBACK, client)
            SmtpSession(client, self._traffic, self._connections, upstream, start_tls).serve()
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
            what = f"Requests to {server.authority}, which --proxy does not name,"
            self._pass(client, server, what, tls=False)
        elif route.relay_url:
            self._serve_route(client, route)
        elif not (start := client.peek()).startswith(_TLS_HANDSHAKE):
            self._serve_route(client, Route(server._replace(scheme="http")))
        elif b"\x02h2" in start and b"\x08http/1.1" not in start:  # it offers nothing else
            self._pass(client, server, f"HTTP/2, such as gRPC, to {server.authority}", tls=False)
        else:
            self._answer_as(server.host, client)
            if client.has_more():
                self._serve_route(client, route)
            else:  # some clients look at the certificate only after the handshake
                self._note_refusal(server.host)

    def _note_refusal(self, host: str) -> None:
        self._traffic.troubles.add(
            f"The command seems to have refused the relay's certificate for {host}. Its client "
            "must trust the file that SSL_CERT_FILE names; or give it the address with --upstream."
        )

    def _answer_as(self, host: str, client: Wire) -> None:
        try:
            client.start_tls(self._relay.authority.context_for(host))
        except (ssl.SSLError, ConnectionError):
            self._note_refusal(host)
            raise

    def _pass(self, client: Wire, to: Upstream, what: str, *, tls: bool | None = None) -> None:
        self._traffic.unjudged.add(what)
        try:
            service = self._connections.open(to, tls=tls)
        except OSError as error:
            self._traffic.troubles.add(why_unreachable(to, error))
            raise Hangup from None
        try:
            client.join(service)
        finally:
            self._connections.close(service)


def _listen() -> socket.socket:
    listener = socket.create_server((LOOPBACK, 0), backlog=1024)
    listener.setblocking(False)
    return listener


def _port(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])
