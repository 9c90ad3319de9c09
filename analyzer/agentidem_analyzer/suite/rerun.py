"""The whole shell command that runs one case again, with no secret in it."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from agentidem_otel.attributes import MASKED
from agentidem_otel.internal.masking import mask, mask_text

from ..report import SuiteReport
from .runners.programs import Program

_NAMED_KEY = re.compile(r"""(?i)(?<![\w-])(-{0,2}[\w-]{0,40}key)(=["']?| +)([^\s"'&;]+)""")
_ORDINARY_KEY = re.compile(r"(?i)idem|dedup|partition|sort|routing|primary|cache|public")
_OF_A_SERVICE = re.compile(r"(?i)openai|anthropic|gemini|stripe|sendgrid|master|admin|licen[cs]e")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=-]{16,512}")
_NO_SECRET = re.compile(r"(Bearer |Basic )?\$\{?[A-Z_][A-Z0-9_]*\}?|none")
_MAX_SECRETS = 5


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
    return Rerun(words, ["--", *_masked_argv(list(target))] if is_argv else ())


def doubted_if_masked(report: SuiteReport, given: Iterable[object]) -> SuiteReport:
    """With a stand-in for its secret, an agent may do nothing, and so look safe."""
    if not report.safe or not any(MASKED in str(each) for each in given):
        return report
    note = f"The command still has {MASKED} in it. Put the secret back, and run it again."
    return report.model_copy(update={"notes": [note]})


def _masked_argv(words: list[str]) -> list[str]:
    shown: list[str] = []
    for before, word, masked in zip(["", *words], words, mask(words), strict=False):
        is_a_key = before.startswith("--") and _is_a_secret_key(before, word)
        shown.append(MASKED if is_a_key else _for_a_shell(word, masked))
    return shown


def _is_a_secret_key(name: str, value: str) -> bool:
    """Spans keep keys, as most are business ids. A command is shared, so it shows fewer."""
    if not name.lower().endswith("key") or _ORDINARY_KEY.search(name) or value.startswith("$"):
        return False
    is_a_variable = name.isupper() and "_" in name
    return is_a_variable or bool(_OF_A_SERVICE.search(name) or _RANDOM.fullmatch(value))


def _for_a_shell(text: str, masked: str) -> str:
    """`masked` with the keys hidden too, and with references such as `$TOKEN` put back."""
    kept = masked.split(MASKED)
    if 1 < len(kept) <= _MAX_SECRETS and (
        hidden := re.fullmatch("(.*?)".join(map(re.escape, kept)), text, re.DOTALL)
    ):
        values = [each if _NO_SECRET.fullmatch(each) else MASKED for each in hidden.groups()]
        masked = "".join(chain(*zip(kept, [*values, ""], strict=True)))
    return _NAMED_KEY.sub(
        lambda x: x[1] + x[2] + MASKED if _is_a_secret_key(x[1], x[3]) else x[0], masked
    )


def _for_arguments(data: Any, masked: Any, name: str = "") -> Any:
    """The same for JSON, in which no flag is a secret."""
    if isinstance(data, dict) and isinstance(masked, dict) and data.keys() == masked.keys():
        return {key: _for_arguments(data[key], masked[key], key) for key in data}
    if isinstance(data, list) and isinstance(masked, list):
        return list(map(_for_arguments, data, masked))
    if isinstance(data, str) and _is_a_secret_key(name, data):
        return MASKED
    return data if data is None or isinstance(data, bool) else masked


def _masked(option: str, value: object) -> str:
    if option == "args":
        try:
            data = json.loads(str(value))
        except (ValueError, RecursionError):
            return mask_text(str(value))
        shown = _for_arguments(data, mask(data))
        return str(value) if shown == data else json.dumps(shown, ensure_ascii=False)
    is_a_name = option in ("reset", "effects", "error", "invariants", "write", "read", "config")
    return str(value) if is_a_name else _for_a_shell(str(value), mask_text(str(value)))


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
