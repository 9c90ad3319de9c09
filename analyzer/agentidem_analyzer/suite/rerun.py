"""The whole shell command that runs one case again, with no secret in it."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentidem_otel.internal.masking import mask, mask_text

from .runners.programs import Program


@dataclass(frozen=True)
class Rerun:
    """The words before a case's option, and those after it."""

    before: Sequence[str]
    after: Sequence[str] = ()
    option: str = "--case"

    def command(self, spec: str) -> str:
        return shlex.join([*self.before, self.option, spec, *self.after])


def of_the_command(target: Sequence[str], options: Mapping[str, Any], *, is_argv: bool) -> Rerun:
    """`options` are by their names on the command line. One that is None or False is left out."""
    words = ["agentidem-otel", "test", *(() if is_argv else target)]
    for name, given in options.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is True:
                words.append(f"--{name}")
            elif value is not None and value is not False:
                words += [f"--{name}", _masked(name, value)]
    return Rerun(words, ["--", *mask(list(target))] if is_argv else ())


def _masked(option: str, value: object) -> str:
    if option == "args":
        try:
            data = json.loads(str(value))
        except (ValueError, RecursionError):
            return mask_text(str(value))
        return str(value) if mask(data) == data else json.dumps(mask(data), ensure_ascii=False)
    is_a_name = option in ("reset", "effects", "error", "invariants", "write", "read", "config")
    return str(value) if is_a_name else mask_text(str(value))


class Unnamed(Exception):
    """Something was given in Python that no command line can give."""


def name_for(thing: object) -> str | None:
    """`module:name` for a function or a class that another process could import."""
    if thing is None:
        return None
    module, path = getattr(thing, "__module__", ""), getattr(thing, "__qualname__", "")
    found = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, name, None)
    if found is not thing or module == "__main__":
        raise Unnamed
    return f"{module}:{path}"


def arguments_for(args: Sequence[object], kwargs: Mapping[str, object]) -> str | None:
    given: object = dict(kwargs) if kwargs else list(args)
    try:
        text = json.dumps(given, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise Unnamed from None
    if (args and kwargs) or json.loads(text) != given:
        raise Unnamed
    return text if given else None


def shell_lines(programs: Iterable[Program | None]) -> list[str]:
    lines = (x if isinstance(x, str) else shlex.join(map(os.fsdecode, x)) for x in programs if x)
    return list(lines)
