"""A first `agentidem.toml`, from the tools that were seen."""

import json
import re
from collections.abc import Mapping

from agentidem_otel.internal.identity import is_key_name

from ..checks.findings import plural
from ..dialects.survey import ToolSeen
from ..dialects.tools import setting_for
from .text import visible

_READ_VERBS = re.compile(r"get|list|read|fetch|find|search|lookup|look|describe|show|view|retrieve")
# After a reading verb, as in get_or_create and search_replace.
_SIGNS_OF_A_WRITE = re.compile(
    r"and|or|then|create|update|delete|send|write|set|add|remove|replace"
)

_HEADER = """\
# Tool rules for agentidem-otel. Each line marked "guess" was guessed from a name: check it.
#
#   kind             "write" if the tool changes anything, else "read"
#   identity         the arguments that make two calls one effect; without it, all of them
#   idempotency_key  the argument that the service deduplicates on
#   effect_id        the field of the result that names the thing made
#   match            "loose" also takes "$222.00" for "222"
"""


def guess_kind(name: str) -> str:
    """A write unless it clearly only looks: a write taken for a read would never be checked."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    only_looks = (
        words
        and _READ_VERBS.fullmatch(words[0])
        and not any(map(_SIGNS_OF_A_WRITE.fullmatch, words))
    )
    return "read" if only_looks else "write"


def starter_config(tools: Mapping[str, ToolSeen]) -> str:
    return _HEADER + "".join(f"\n{_table(name, seen)}" for name, seen in tools.items())


def _table(name: str, seen: ToolSeen) -> str:
    arguments, kind = sorted(seen.arguments), guess_kind(name)
    listed = visible(", ".join(arguments)) or "none recorded"
    lines = [
        f"# {plural(seen.calls, 'span')}; arguments: {listed}",
        f"[tools.{name if re.fullmatch(r'[A-Za-z0-9_-]+', name) else _toml(name)}]",
        f"kind = {_toml(kind)}  # guess",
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
            lines.append(f"identity = {_toml(ids)}  # guess")
        # A wrong guess at these two could hide a duplicate, so they are left commented out.
        if keys:
            lines.append(f"# idempotency_key = {_toml(keys[0])}  # guess")
        if made:
            lines.append(f"# effect_id = {_toml(made[0])}  # guess")
        if not arguments:
            lines += [
                f"# To record its arguments, {setting_for(d)}." for d in sorted(seen.dialects)
            ]
    return "".join(f"{line}\n" for line in lines)


def _is_id(path: str) -> bool:
    return re.search(r"(^|[._])id$|[a-z]I[dD]$", path) is not None


def _toml(value: str | list[str]) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
