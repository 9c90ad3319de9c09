"""What `init` writes: rules for the tools that were seen, or a suite. It loses nothing else."""

import json
import re
import textwrap
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from agentidem_otel.catalogue.config import Columns, text_of
from agentidem_otel.catalogue.rules import is_http_name, words_in
from agentidem_otel.contract.identity import is_key_name

from ..checks.findings import plural
from ..dialects import client_spans
from ..dialects.survey import ToolSeen
from ..dialects.tools import setting_for
from ..errors import InputError
from ..files import replacing
from .text import visible

_READ_VERBS = re.compile(
    r"get|list|read|fetch|find|search|query|lookup|look|describe|show|view|retrieve"
)
# After a reading verb, as in get_or_create and search_replace.
_SIGNS_OF_A_WRITE = re.compile(
    r"and|or|then|create|update|delete|send|write|set|add|remove|replace"
)

# Tools that a framework adds to end a turn or to hand it over.
_OF_A_FRAMEWORK = (
    "final_answer",
    "final_output",
    "final_result",
    "transfer_to_agent",
    "exit_loop",
    "handoff",
)
_IF_IT_WRITES = "# It is a traced function, and no tool. If it makes an effect itself:\n"

# A table's heading, with the comments just above it.
_HEADING = re.compile(r"^(?:[ \t]*#.*\n)*[ \t]*\[+\s*([\w-]+).*\]", re.MULTILINE)
_RULES = ("tools", "requests")

_HEADER = """\
# Tool rules for agentidem-otel, guessed from names. Check each, and then delete its guess = true.
# Until then a "write" only raises doubt, and a "read" counts for nothing.
#
#   kind             "write" if the tool changes anything, else "read"
#   identity         the arguments that make two calls one effect; without it, all of them
#   idempotency_key  the argument that the service deduplicates on
#   effect_id        the field of the result that names the thing made
#   match            "loose" also takes "$222.00" for "222"
"""
_ANY_HEADER = re.compile(
    r"^# Tool rules for agentidem-otel.*\n(?:#.*\n)*?#   match .*\n", re.MULTILINE
)
_GUESS = "guess = true"


def guess_kind(name: str) -> str:
    """Only a suggestion, which the user confirms. A write taken for a read is never checked."""
    name = name.rstrip("/").rpartition("/")[2] if is_http_name(name) else name
    words = words_in(name)
    only_looks = (
        words
        and _READ_VERBS.fullmatch(words[0])
        and not any(map(_SIGNS_OF_A_WRITE.fullmatch, words))
    )
    return "read" if only_looks or name in _OF_A_FRAMEWORK else "write"


def arguments_of(seen: ToolSeen) -> str:
    """Their names; or, where the spans show none, whether `analyze` has anything to compare."""
    if names := visible(
        ", ".join(sorted(seen.arguments - {"path"} if seen.is_a_request else seen.arguments))
    ):
        return names
    return "(compared as a whole)" if seen.comparable else "(none recorded)"


def starter_config(tools: Mapping[str, ToolSeen]) -> str:
    has_marked_tools = any(seen.calls > seen.unmarked_calls for seen in tools.values())
    tables = []
    for name, seen in tools.items():
        table = _request_table(name, seen) if seen.is_a_request else _table(name, seen)
        if has_marked_tools and seen.calls and seen.calls == seen.unmarked_calls:
            # Most traced functions only call the tools, and are run many times on purpose.
            about, *settings = table.splitlines(keepends=True)
            table = "".join(
                [about, _IF_IT_WRITES, *(f"# {x.removeprefix('# ')}" for x in settings)]
            )
        tables.append(f"\n{table}")
    return _HEADER + "".join(tables)


def for_a_pyproject(rules: str) -> str:
    return re.sub(r"(?m)^(# )?\[(?=tools\.|requests\.)", r"\1[tool.agentidem.", rules)


def columns_table(columns: Columns | None) -> str:
    """The user's own `[columns]`, which a new config must not lose."""
    given = asdict(columns).items() if columns else ()
    lines = [f"{key} = {_toml(value)}\n" for key, value in given if value]
    return "".join(["\n[columns]\n", *lines]) if lines else ""


class Remark(NamedTuple):
    """A comment in a suite's table, and perhaps a setting to go with it, commented out too."""

    text: str
    key: str = ""
    value: str | list[str] = ""


def suite_table(heading: str, values: Mapping[str, Any], remarks: Iterable[Remark]) -> str:
    lines = [f"[{heading}]", *(f"{key} = {_toml(value)}" for key, value in values.items())]
    for text, key, value in remarks:
        wrapped = textwrap.wrap(visible(text), 98, break_long_words=False, break_on_hyphens=False)
        lines += (f"# {line}" for line in wrapped)
        lines += [f"# {key} = {_toml(value)}"] * bool(key)
    return "".join(f"{line}\n" for line in lines)


def with_addition(path: Path, tables: str) -> bytes:
    """The file as it is, in its own encoding and line ends, and then these."""
    data = path.read_bytes() if path.is_file() else b""
    old = text_of(path) if data else ""
    gap = "\n" * (2 - len(old[-2:]) + len(old[-2:].rstrip("\n"))) if old else ""
    try:
        tomllib.loads(old + gap + tables)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: a table cannot be added at its end: {error}") from None
    text = data.decode(encoding := json.detect_encoding(data)).rstrip("\x1a")
    line_end = "\r\n" if "\r\n" in text else "\n"
    return (text + (gap + tables).replace("\n", line_end)).encode(encoding)


def add_to(path: Path, tables: str) -> None:
    whole = with_addition(path, tables)
    with replacing(path, is_private=False) as file:
        file.write(whole)


def without_rules(path: Path) -> str:
    """The text of a valid config, less its rules and the comments on them."""
    text = _ANY_HEADER.sub("", text_of(path))
    headings = list(_HEADING.finditer(text))
    ends = [*(each.start() for each in headings), len(text)]
    tables = zip(headings, ends[1:], strict=True)
    kept = text[: ends[0]] + "".join(
        text[x.start() : end] for x, end in tables if x[1] not in _RULES
    )
    with suppress(tomllib.TOMLDecodeError):
        if tomllib.loads(kept) == {k: x for k, x in tomllib.loads(text).items() if k not in _RULES}:
            return kept.strip()
    raise InputError(f"{path}: its rules cannot be told from the rest; remove them, or use --out")


def _request_table(name: str, seen: ToolSeen) -> str:
    lines = [
        f"# {plural(seen.requests, 'request')}; fields: {arguments_of(seen)}",
        f"[requests.{_toml(name)}]",
        f"kind = {_toml(guess_kind(name))}",
        _GUESS,
    ]
    if client_spans.LAYER in seen.dialects:
        lines.append(f"# To record its fields, {client_spans.SETTING}.")
        # The id may be only that of a session or a cart, and two bodies may differ.
        if (named := _with_named_ids(name)) != name:
            lines.append(f"# If it is to happen once for each id, name it {_toml(named)}.")
    return "".join(f"{line}\n" for line in lines)


def _with_named_ids(name: str) -> str:
    """`/payments/{id}` becomes `/payments/{payment_id}`, which makes it the identity."""
    segments, used = name.split("/"), set()
    for place, segment in enumerate(segments):
        if "{id}" in segment:
            noun = re.sub(r"\W", "_", segments[place - 1]).strip("_").removesuffix("s")
            label = f"{noun}_id" if place > 1 and noun not in used else f"id_{place}"
            segments[place] = segment.replace("{id}", f"{{{label}}}")
            used.add(noun)
    return "/".join(segments)


def _table(name: str, seen: ToolSeen) -> str:
    arguments, kind = sorted(seen.arguments), guess_kind(name)
    lines = [
        f"# {plural(seen.calls, 'span')}; arguments: {arguments_of(seen)}",
        f"[tools.{name if re.fullmatch(r'[A-Za-z0-9_-]+', name) else _toml(name)}]",
        f"kind = {_toml(kind)}",
        _GUESS,
    ]
    if kind == "write":
        keys = [path for path in arguments if is_key_name(path.rpartition(".")[2])]
        ids = [
            path for path in arguments if _is_id(path) and not re.search("request|call|trace", path)
        ]
        made = [
            path
            for path in sorted(seen.results, key=lambda p: (len(p), p))
            if _is_id(path) and path not in arguments
        ]
        if ids:
            lines.append(f"identity = {_toml(ids)}")
        # A wrong guess at these two could hide a duplicate, so they are left commented out.
        if keys:
            lines.append(f"# idempotency_key = {_toml(keys[0])}")
        if made:
            lines.append(f"# effect_id = {_toml(made[0])}")
        if not (arguments or seen.comparable):
            lines += [
                f"# To record its arguments, {setting_for(d)}."
                for d in sorted(seen.dialects - {client_spans.LAYER})
            ]
    return "".join(f"{line}\n" for line in lines)


def _is_id(path: str) -> bool:
    return re.search(r"(^|[._])id$|[a-z]I[dD]$", path) is not None


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{key} = {_toml(each)}' for key, each in value.items())} }}"
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
