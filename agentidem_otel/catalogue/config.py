"""Rules, settings and suites, from `agentidem.toml`, `pyproject.toml` and `--write` specs."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

from ..contract.durations import seconds
from .rules import ToolRule, is_http_name

FILE_NAME = "agentidem.toml"
MAX_BYTES = 1 << 20

_EXAMPLES = {"tools": "[tools.refund]", "requests": '[requests."POST /v1/refunds"]'}
_LISTS = {
    "sandbox": 'hosts, such as ["api.example.com"]',
    "trust_keys": 'hosts, such as ["api.example.com"]',
    "service": 'hosts and their services, such as ["127.0.0.1:8080=stripe"]',
    "store": 'variables, such as ["DATABASE_URL"]',
    "stand_in": 'variables and their services, such as ["STRIPE_URL=stripe"]',
    "harmless": 'names, such as ["audit_log"]',
    "preload": 'packages, such as ["numpy"]',
}
_WITH_A_HOST = re.compile(r"\s*([A-Za-z]+\s+)?https?://")
_CHOICES = {"kind": ("write", "read"), "match": ("exact", "loose")}
_UNITS = ("s", "ms", "us", "ns")
_FLAGS = ("idempotent", "guess")
_KEYS = ("kind", "identity", "idempotency_key", "key_lifetime", "effect_id", "match", *_FLAGS)


class ConfigError(ValueError):
    """A rule cannot be used. The message names the file, the place and the cause."""


class RuleOptions(TypedDict, total=False):
    """Where a hook gets its rules. By default, from `agentidem.toml` or `pyproject.toml`."""

    write: Iterable[str]  # as `--write` takes them: "refund:payment_id"
    read: Iterable[str]
    config: str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class Columns:
    """`[columns]`: where a table of spans keeps each thing. Other columns are attributes."""

    span_id: str
    start: str
    name: str | None = None
    trace_id: str | None = None
    parent_id: str | None = None
    end: str | None = None
    duration: str | None = None
    status: str | None = None
    error: str | None = None
    attributes: str | None = None
    environment: str | None = None
    tool: str | None = None
    arguments: str | None = None
    result: str | None = None
    duration_unit: str = "ns"

    @cached_property
    def named(self) -> frozenset[str]:
        keys = (each.name for each in fields(self) if each.name != "duration_unit")
        return frozenset(filter(None, (getattr(self, key) for key in keys)))


def load_columns(config: str | os.PathLike[str] | None) -> Columns | None:
    given = None if config is None else _table_in(Path(config)).get("columns")
    if given is None:
        return None
    place = f"{config}, [columns]"
    check_keys(given, tuple(each.name for each in fields(Columns)), place)
    for key, value in given.items():
        if not _is_name(value):
            raise ConfigError(f"{place}: {key} is the name of a column, not {str(value)[:60]!r}")
    if not {"span_id", "start"} <= given.keys() or given.keys().isdisjoint({"name", "tool"}):
        raise ConfigError(f"{place}: give at least span_id, start, and name or tool")
    if given.get("duration_unit", "ns") not in _UNITS:
        raise ConfigError(f"{place}: duration_unit is one of {', '.join(_UNITS)}")
    return Columns(**{key: value.strip() for key, value in given.items()})


def load_list(config: str | os.PathLike[str] | None, key: str) -> list[str]:
    """One of the settings at the top of the file."""
    given = [] if config is None else _table_in(Path(config)).get(key, [])
    values = [given] if isinstance(given, str) else given
    if not isinstance(values, list) or not all(map(_is_name, values)):
        raise ConfigError(f"{config}: {key} is a list of {_LISTS[key]}, not {str(given)[:60]!r}")
    return values


def load_tape(config: str | os.PathLike[str] | None) -> Path | None:
    """It is named from the config's own folder."""
    if config is None or (given := _table_in(Path(config)).get("tape")) is None:
        return None
    if not _is_name(given):
        raise ConfigError(f"{config}: tape is the name of a file, not {str(given)[:60]!r}")
    return Path(config).parent / str(given)


def load_services(config: str | os.PathLike[str] | None) -> dict[str, Any]:
    """The tables under `[services]`, unchecked."""
    given = {} if config is None else _table_in(Path(config)).get("services", {})
    if not isinstance(given, dict):
        raise ConfigError(f'{config}: give each service a table, as in [services."example.com"]')
    return given


def load_suites(config: Path) -> dict[str, dict[str, Any]]:
    """The tables under `[test]`, by name. Their keys are unchecked."""
    given, section = _table_in(config).get("test", {}), section_of_suites(config)
    if not isinstance(given, dict) or not all(isinstance(x, dict) for x in given.values()):
        raise ConfigError(f"{config}: give each suite a table of its own, as in [{section}.refund]")
    return given


def section_of_suites(config: Path) -> str:
    """As this file spells it, or would if it were there."""
    is_nested = _is_nested(config, _document_in(config) if config.is_file() else {})
    return "tool.agentidem.test" if is_nested else "test"


def rules_or_default(options: RuleOptions) -> dict[str, ToolRule]:
    """With no option at all, those of the current folder's config, if it has any."""
    if options:
        return load_rules(**options)
    found = find_config()
    return _finished(rules_in(found)) if found else {}


def load_rules(
    *,
    write: Iterable[str] = (),
    read: Iterable[str] = (),
    config: str | os.PathLike[str] | None = None,
) -> dict[str, ToolRule]:
    """The rule of each tool, by name, from a file and from specs such as "refund:payment_id".

    Where both name a tool, the spec's identity wins and the file's other settings stay.
    """
    rules: dict[str, ToolRule] = {}
    if config is not None:
        rules = rules_in(Path(config))
        if not rules and not _table_in(Path(config)).keys() - _EXAMPLES.keys():
            raise ConfigError(f"{config}: it has no rules: no [tools.NAME] or [requests.NAME]")
    return with_specs(rules, write=write, read=read)


def with_specs(
    rules: dict[str, ToolRule], *, write: Iterable[str], read: Iterable[str]
) -> dict[str, ToolRule]:
    rules = dict(rules)
    for name in map(_name, _as_list(read)):
        rules[name] = ToolRule(kind="read", from_command_line=True)
    for spec in _as_list(write):
        name, identity = _parse_spec(spec)
        known = rules.get(name, ToolRule())
        if known.guess:  # the spec confirms only what it says
            known = replace(known, identity=None, guess=False)
        rules[name] = replace(
            known, kind="write", identity=identity or known.identity, from_command_line=True
        )
    return _finished(rules)


def _parse_spec(spec: str) -> tuple[str, tuple[str, ...] | None]:
    name, colon, paths = spec.partition(":")
    if colon and is_http_name(spec.strip()):
        # A path may have a colon of its own. One at the very end then says that no field follows.
        name, _, paths = spec.rpartition(":")
        colon = ":" * bool(paths.strip())
    identity = tuple(path.strip() for path in paths.split(",")) if colon else None
    if not name.strip() or (identity and not all(identity)):
        raise ConfigError(f"the write {spec!r} is not of the form TOOL or TOOL:FIELD,FIELD")
    if _WITH_A_HOST.match(spec):
        raise ConfigError(
            f"the write {spec!r} has an address; give only a method and a path: 'POST /v1/refunds'"
        )
    return _name(name), identity


def _name(name: str) -> str:
    name = name.strip()
    if not is_http_name(name):
        return name
    method, path = name.split(maxsplit=1)
    return f"{method.upper()} {path.partition('?')[0]}"


def _finished(rules: dict[str, ToolRule]) -> dict[str, ToolRule]:
    return {
        name: replace(_without_key(rule), for_requests=rule.for_requests or is_http_name(name))
        for name, rule in rules.items()
        # What is taken for a read is never checked, and under test is really sent.
        if not (rule.guess and rule.kind == "read")
    }


def _as_list(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _without_key(rule: ToolRule) -> ToolRule:
    """The key is never part of the identity: a fresh one would make every retry look new."""
    identity = tuple(path for path in rule.identity or () if path != rule.idempotency_key)
    return replace(rule, identity=identity or rule.identity)


def find_config() -> Path | None:
    """The current folder's `agentidem.toml`, or else its `pyproject.toml` if that has rules."""
    own, project = Path(FILE_NAME), Path("pyproject.toml")
    if own.is_file():
        return own
    if not project.is_file():
        return None
    data = project.read_bytes()
    text = data.decode(json.detect_encoding(data), errors="replace")
    return project if "tool.agentidem" in text else None


def _document_in(path: Path) -> dict[str, Any]:
    text = text_of(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path}: it is not valid TOML: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: it is nested too deeply") from None


def _is_nested(path: Path, document: dict[str, Any]) -> bool:
    """Whether ours is under `[tool.agentidem]`."""
    others = document.get("tool")
    return path.name == "pyproject.toml" or (isinstance(others, dict) and "agentidem" in others)


def _table_in(path: Path) -> dict[str, Any]:
    table: Any = _document_in(path)
    if _is_nested(path, table):
        others = table.get("tool")
        table = others.get("agentidem", {}) if isinstance(others, dict) else {}
    check_keys(table, (*_EXAMPLES, "services", "columns", "test", "tape", *_LISTS), str(path))
    return dict(table)


def rules_in(path: Path) -> dict[str, ToolRule]:
    table, rules = _table_in(path), {}
    for section, example in _EXAMPLES.items():
        entries = table.get(section, {})
        if not isinstance(entries, dict):
            each = section.removesuffix("s")
            raise ConfigError(f"{path}: give each {each} a table of its own, as in {example}")
        for name, entry in entries.items():
            rule = _rule(entry, f"{path}, [{section}.{name}]")
            rules[_name(name)] = replace(rule, for_requests=section == "requests")
    return rules


def text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{path}: it is larger than the limit of 1 MiB")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: it is not {error.encoding.upper()} text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def check_keys(table: Any, allowed: Sequence[str], place: str, if_nested: str = "") -> None:
    """`if_nested` is the hint for a table within it, which an unquoted dot in its name makes."""
    if not isinstance(table, dict):
        raise ConfigError(f"{place}: it must be a table, not {str(table)[:40]!r}")
    for key in sorted(table.keys() - set(allowed)):
        near = get_close_matches(key.lower(), allowed, 1)
        hint = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(allowed)}"
        if key in _LISTS:
            hint = "put it at the top of the file, above every [table]"
        if if_nested and isinstance(table[key], dict) and not near:
            hint = if_nested
        raise ConfigError(f"{place}: unknown key {key!r}; {hint}")


def _rule(entry: Any, place: str) -> ToolRule:
    check_keys(
        entry,
        _KEYS,
        place,
        if_nested='quote a tool name that has a dot in it: [tools."shop.refund"]',
    )
    settings: dict[str, Any] = {}
    for key, value in entry.items():
        if key in _FLAGS:
            valid, expected = isinstance(value, bool), "true or false"
        elif key == "identity":
            paths = value.split(",") if isinstance(value, str) else value
            valid = isinstance(paths, list) and bool(paths) and all(map(_is_name, paths))
            value = tuple(path.strip() for path in paths) if valid else value
            expected = 'a list of argument names, such as ["payment_id"]'
        elif key == "key_lifetime":
            expected = 'a duration, such as "5m" or "24h"'
            try:
                valid, value = True, seconds(value, key)
            except ValueError:
                valid = False
        elif key in _CHOICES:
            value = value.strip().lower() if isinstance(value, str) else value
            valid, expected = value in _CHOICES[key], " or ".join(f'"{c}"' for c in _CHOICES[key])
        else:
            valid, expected = _is_name(value), "a dotted path, as text"
            value = value.strip() if valid else value
        if not valid:
            raise ConfigError(f"{place}: {key} is {expected}, not {str(value)[:60]!r}")
        settings[key] = value
    return ToolRule(**settings)


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
