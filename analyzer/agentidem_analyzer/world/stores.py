"""The stores that `--store` names: which kind each is, and their copies for one suite."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from agentidem_otel.channels.guard import Guard
from agentidem_otel.channels.stores import FILES, POSTGRESQL, REDIS, SERVERS, SQLITE

from ..errors import InputError
from .contents import path_in
from .sqlite_file import SUFFIXES, has_header
from .witness import Copy, Seen, Store

# By a URL's scheme, less any driver after a "+".
_KINDS = {
    **dict.fromkeys(("postgresql", "postgres"), POSTGRESQL),
    **dict.fromkeys(("redis", "rediss"), REDIS),
    **dict.fromkeys(("sqlite", "sqlite3"), SQLITE),
}
# In place of a URL, for a server that the suite is to start.
_EMPTY_REDIS = "redis:empty"
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SCHEME = re.compile(r"([a-z][a-z\d]+)(?:\+\w+)?:(//)?", re.IGNORECASE)


def module_for(kind: str) -> Any:
    """It has `spelling_of`, `copy_of` and `in_place`. It is imported only when needed."""
    return import_module(f".{kind}", __package__)


def server_kind(url: str) -> str | None:
    scheme = _SCHEME.match(url)
    kind = _KINDS.get(scheme[1].lower()) if scheme and scheme[2] else None
    return kind if kind in SERVERS else None


def named_in(specs: Iterable[str], environment: Mapping[str, str]) -> dict[str, str]:
    """By each variable, where its original is."""
    named = {}
    for spec in specs:
        variable, has_value, value = (each.strip() for each in spec.partition("="))
        if not _VARIABLE.fullmatch(variable):
            raise InputError(
                "--store takes the name of the variable in which the agent looks for its database "
                "or folder, as DATABASE_URL or DATABASE_URL=shop.db"
            )
        named[variable] = value if has_value else environment.get(variable, "").strip()
        if not named[variable]:
            raise InputError(
                f"--store {variable}: {variable} is not set. Set it, or give {variable}=URL."
            )
    return named


def kind_of(variable: str, value: str) -> str:
    scheme = _SCHEME.match(value)
    if scheme and (kind := _KINDS.get(scheme[1].lower())):
        return kind
    if scheme and scheme[2] and scheme[1].lower() != "file":
        raise InputError(
            f"--store {variable}: a {scheme[1]}:// store cannot be copied. Name a SQLite file, a "
            "folder, or a postgresql:// or redis:// address, or list its effects with --effects."
        )
    path = path_in(value)
    # By its name too, so that one which is corrupt or encrypted is refused.
    is_sqlite = value.startswith(("file:", ":memory:")) or has_header(path)
    is_sqlite = is_sqlite or (path.suffix in SUFFIXES and not os.path.isdir(path))  # noqa: PTH112
    return SQLITE if is_sqlite else FILES


class Stores:
    def __init__(self, stores: Sequence[Store], shares: Sequence[Copy] = ()) -> None:
        """`shares` are for the variables that name one of these again, or something in one."""
        self._stores = stores
        self.copies = (*(each.copy for each in stores), *shares)

    def reset(self) -> None:
        for each in self._stores:
            each.reset()

    def seen(self) -> Iterator[Seen]:
        for store in self._stores:
            copy = store.copy
            yield Seen(
                kind=copy.kind,
                name=copy.variable,
                is_named=True,
                changes=store.changes(),
                path="" if copy.kind in SERVERS else copy.place,
            )


@contextmanager
def private_copies(named: Mapping[str, str], guard: Guard) -> Iterator[Stores]:
    """Variables that share an original, however they spell it, share a copy."""
    with ExitStack() as cleanup:
        if serverless := [variable for variable, value in named.items() if value == _EMPTY_REDIS]:
            from .redis_server import empty_redis

            url = cleanup.enter_context(empty_redis(f"--store {serverless[0]}={_EMPTY_REDIS}"))
            named = {**named, **dict.fromkeys(serverless, url)}
        kinds = {variable: kind_of(variable, value) for variable, value in named.items()}
        spellings = {x: module_for(kinds[x]).spelling_of(x, value) for x, value in named.items()}
        made: dict[tuple[str, ...], Store] = {}
        shares = []
        # A folder comes before what is in it.
        for variable in sorted(named, key=lambda each: len(spellings[each].where)):
            (where, value_at), kind = spellings[variable], kinds[variable]
            if (outer := next((x for x in made if where[: len(x)] == x), None)) is None:
                copying = module_for(kind).copy_of(variable, named[variable], guard)
                made[where] = cleanup.enter_context(copying)
                continue
            copy = made[outer].copy
            inside = where[len(outer) :]
            value = value_at(str(Path(copy.place, *inside)) if inside else copy.place)
            shares.append(replace(copy, variable=variable, value=value, shared_with=copy.variable))
        stores = Stores(list(made.values()), shares)
        with variables_set({each.variable: each.value for each in stores.copies}):
            yield stores


@contextmanager
def variables_set(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
