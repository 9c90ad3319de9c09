"""The addresses that `--stand-in` puts in variables."""

import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass

from agentidem_otel.catalogue import lookup
from agentidem_otel.catalogue.hosts import HostPattern
from agentidem_otel.catalogue.rules import nearest

from ...errors import InputError

_LOOPBACK = "127.0.0.1"
_SMTP = "smtp"
# Where an SDK's base URL has more than the catalogue's hosts say.
_BASE_PATHS = {"openai": "/v1", "openai-compatible": "/v1"}


@dataclass(frozen=True, kw_only=True)
class Address:
    # Empty for a service that was only named, and is met at its real address.
    variable: str
    port: int
    scheme: str = "http"
    path: str = ""
    # The catalogue's name for it, if it was given one.
    service: str = ""
    real_hosts: tuple[HostPattern, ...] = ()

    @property
    def host(self) -> HostPattern:
        return HostPattern(_LOOPBACK, self.port)

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.host}{self.path}"


def reserve(
    specs: Iterable[str], reserved: list[socket.socket], *, has_a_model: bool
) -> tuple[Address, ...]:
    """Each keeps its port until its socket in `reserved` is closed. A relay listens there."""
    addresses: dict[str, Address] = {}
    for spec in dict.fromkeys(specs):
        name, _, service = spec.partition("=")
        if spec in lookup.heads():
            name, service = "", spec
        elif not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InputError(
                "--stand-in takes the name of the variable in which the agent looks for the "
                "address, as PAYMENTS_URL or STRIPE_URL=stripe, or a service's name alone"
            )
        if name in addresses:
            raise InputError(f"--stand-in {name} is given more than once")
        reserved.append(holder := socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.bind((_LOOPBACK, 0))
        port = holder.getsockname()[1]
        called = service.strip().lower()
        addresses[name or spec] = _address(name, called, port, has_a_model=has_a_model)
    return tuple(addresses.values())


def _address(name: str, called: str, port: int, *, has_a_model: bool) -> Address:
    if called in ("", _SMTP):
        return Address(variable=name, port=port, scheme=called or "http")
    if (service := lookup.named(called)) is None:
        raise InputError(
            f"--stand-in {name}: no service is named {called[:60]!r}; the nearest are "
            f"{nearest(called, [*lookup.heads(), _SMTP])}. `agentidem-otel services` lists them"
        )
    if not has_a_model and any(call.kind == "model" for call in service.calls):
        raise InputError(
            f"--stand-in {name and f'{name}='}{called}: a model needs something to say. "
            "Give --model-script FILE or --tape FILE."
        )
    _, slash, start = next(iter(service.hosts), "").partition("/")
    path = _BASE_PATHS.get(called, "" if "*" in start else slash + start)
    hosts = (HostPattern(each.partition("/")[0]) for each in service.hosts + service.test_hosts)
    return Address(variable=name, port=port, path=path, service=called, real_hosts=tuple(hosts))
