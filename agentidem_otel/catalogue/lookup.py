"""Which service a request is for: one of the user's, a file in `services/`, or one from a spec."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, cached_property, lru_cache
from pathlib import Path

from . import specs
from .hosts import HostPattern
from .places import Pattern, expression
from .schema import Service, Table, service_of

FOLDER = Path(__file__).with_name("services")


@cache
def heads() -> Mapping[str, Service]:
    """Each file's entry without its calls, which is all that finding the right one needs."""
    texts = {path.stem: path.read_text("utf-8") for path in sorted(FOLDER.glob("*.toml"))}
    return {
        name: service_of(name, tomllib.loads(text.partition("\n[[calls]]")[0]))
        for name, text in texts.items()
    }


@lru_cache(maxsize=256)
def named(name: str) -> Service | None:
    table = _table_of(name)
    return service_of(name, table) if table else None


def _table_of(name: str) -> Table | None:
    if name not in heads():
        return None if "#" in name else specs.value_of(name)
    return _extended(tomllib.loads((FOLDER / f"{name}.toml").read_text("utf-8")))


def _extended(table: Table) -> Table:
    """Its own calls come before those of the entry that it extends."""
    base = _table_of(table.get("extends", "")) or {}
    return base | table | {"calls": [*table.get("calls", ()), *base.get("calls", ())]}


@lru_cache(maxsize=1024)
def _at_host(host: str) -> list[tuple[str, str]]:
    """The start of the paths that each service has on this host, and its name. Longest first."""
    found = []
    for head in heads().values():
        for each in head.hosts + head.test_hosts:
            pattern, slash, start = each.partition("/")
            if host.endswith(pattern.rpartition("*")[2]) and fnmatchcase(host, pattern):
                found.append((len(start), len(pattern), slash + start, head.name))
    entries = [(start, name) for *_, start, name in sorted(found, reverse=True)]
    generated = specs.name_for_host(host)
    return [*entries, ("", _best_for(generated))] if generated else entries


def _best_for(generated: str) -> str:
    """A file may add what a spec does not say, such as a key's lifetime."""
    whole = (x for x in heads().values() if not all("/" in host for host in x.hosts))
    return next((each.name for each in whole if each.extends == generated), generated)


def has_built_in_at(host: str) -> bool:
    """For any path."""
    return bool(_at_host(host.lower().rstrip(".")))


def built_in_at(host: str, path: str) -> Service | None:
    for start, name in _at_host(host.lower().rstrip(".")):
        if not start or fnmatchcase(path, f"{start}*"):
            return named(name)
    return None


@lru_cache(maxsize=256)
def of_user_agent(user_agent: str) -> tuple[Service, ...]:
    """Those whose own SDK calls itself so."""
    fitting = (
        head.name
        for head in heads().values()
        if any(expression(each).fullmatch(user_agent) for each in head.user_agents)
    )
    return tuple(filter(None, map(named, fitting)))


@lru_cache(maxsize=256)
def of_aws_client(label: str) -> tuple[Service, ...]:
    return tuple(filter(None, (named(_best_for(x)) for x in specs.names_for_aws_client(label))))


@cache
def _anywhere() -> list[tuple[Pattern, str]]:
    return [(Pattern.of(text), head.name) for head in heads().values() for text in head.anywhere]


def of_request(subject: str) -> tuple[Service, ...]:
    """Those to which this "METHOD /path" or operation belongs, whatever its host."""
    names = [
        name
        for pattern, name in _anywhere()
        if pattern.literal in subject
        and pattern.is_http == (" " in subject)
        and pattern.match(subject) is not None
    ]
    return tuple(filter(None, map(named, names)))


def _writes_by_get(service: Service) -> bool:
    """Or by another method that is not meant for it, such as DELETE."""
    writes = (call for call in service.calls if call.kind in ("write", "may-write"))
    methods = {text.partition(" ")[0] for call in writes for text in call.requests if " " in text}
    return not methods <= {"POST", "PATCH", "PUT"}


@cache
def _built_in_hosts_that_write_by_get() -> list[str]:
    """Only a file that may have such a call in it is parsed."""
    method = re.compile(r"""["'](GET|HEAD|OPTIONS|DELETE|\*) """)
    writes = re.compile(r"""kind\s*=\s*["'](may-)?write""")

    def may_have_one(text: str) -> bool:
        return any(writes.search(call) and method.search(call) for call in text.split("[[calls]]"))

    texts = (path.read_text("utf-8") for path in sorted(FOLDER.glob("*.toml")))
    services = (service_of("", tomllib.loads(text)) for text in texts if may_have_one(text))
    hosts = (x.hosts + x.test_hosts for x in services if _writes_by_get(x))
    return [host.partition("/")[0] for each in hosts for host in each]


@dataclass(frozen=True)
class Catalogue:
    """The built-in entries, and what the user has added to them.

    Args:
        own: The user's tables, each beside the hosts that it is for. The first that fits counts.
        trusted: The hosts of `--trust-keys`.
    """

    own: list[tuple[HostPattern, Table]] = field(default_factory=list)
    trusted: list[HostPattern] = field(default_factory=list)

    def at(self, host: str, port: int | None, path: str) -> Service | None:
        """The service that is known to be there."""
        built_in = built_in_at(host, path)
        for number, (pattern, table) in enumerate(self.own):
            if pattern.matches(host, port):
                base = table.get("extends") or (built_in.name if built_in else "")
                if (number, base) not in self._made:
                    # `--service` does not say that the host takes the service's keys for tests.
                    hosts = {"hosts": [pattern.name]} if "test_credentials" in table else {}
                    whole = _extended(table | hosts | ({"extends": base} if base else {}))
                    self._made[number, base] = service_of(base or str(pattern), whole)
                return self._made[number, base]
        return built_in

    def heads(self) -> list[Service]:
        return [*heads().values(), *(service_of(str(host), table) for host, table in self.own)]

    def has_its_own_for(self, host: str, port: int | None) -> bool:
        return any(pattern.matches(host, port) for pattern, _ in self.own)

    def trusts_keys_at(self, host: str, port: int | None) -> bool:
        return any(pattern.matches(host, port) for pattern in self.trusted)

    @cached_property
    def hosts_that_write_by_get(self) -> tuple[str, ...]:
        """How each one's name ends, by which to pick their requests from a great many."""
        own = [x.name for x, table in self.own if _writes_by_get(service_of("", _extended(table)))]
        hosts = _built_in_hosts_that_write_by_get() + own
        return tuple(sorted({host.rpartition("*")[2] for host in hosts}))

    @cached_property
    def _made(self) -> dict[tuple[int, str], Service]:
        return {}
