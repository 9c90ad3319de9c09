"""Secrets in the options of a command, be it a line of text or a list of arguments."""

import re
from typing import Any

from ...attributes import MASKED
from .. import in_steps
from .named_values import end_of, quoted
from .names import is_secret_by_its_value, is_secret_name, may_name_a_secret

# An option of a command, and what leads from it to a value, in a shell's line or a printed list.
_OPTION = re.compile(
    r"""
    (?<![^\s"'\[(]) (?P<option>--?[A-Za-z][\w-]{0,63}+)
    (?P<gap> = | [ \t]{1,40}+ | \\{0,7}["'],\s{0,40}+(?=b?\\{0,7}["']) )?
    """,
    re.VERBOSE | re.ASCII,
)
# These take user:password. With curl, -u may end a run of flags, as in -sSu.
_LOGIN_OPTION = re.compile(r"-[sSfLkvi]{0,6}u|-[Ua]|--(?:proxy-)?user")
_USER = re.compile(r"(?!\d++:\d++\Z)[^\s:/]{0,128}+:(?!//)")
_KEY_AS_USER = re.compile(r"[\w-]{20,}+:")
_PASSWORD_OPTION = re.compile(r"--?(?:[\w-]*-)?(?:pass|passin|passout|storepass|keypass|pw)")
# A short option means a password only to some programs: to most, -p is a port.
_PROGRAMS = {
    "-p": re.compile(r"\b(?:sshpass\W*\Z|login\b|mongo(?:sh|dump|restore|import|export)?\b)"),
    "-P": re.compile(r"\b(?:sqlcmd|bcp|mosquitto_[ps]ub|zip|unzip)\b"),
    "-a": re.compile(r"\b(?:redis|valkey)-cli\b"),
    "-b": re.compile(r"\bcurl\b"),
    "-w": re.compile(r"\bldap[a-z]{3,6}\b"),
}
_MYSQL = re.compile(r"\b(?:mysql|mariadb)")
_SHELL_WORD = re.compile(r"""(?:\\[^"'nr]|["'](?=\w)|[^\s"'\\])*+""")
# How far before an option its program is looked for.
_COMMAND_LENGTH = 300


def mask_command(items: list[Any]) -> list[Any]:
    """A list that may be a command's arguments."""
    masked = list(items)
    for position, item in enumerate(items):
        if not isinstance(item, str) or not (found := _OPTION.match(item)):
            continue
        earlier = items[max(0, position - 20) : position]
        before = " ".join(x[:_COMMAND_LENGTH] for x in earlier if isinstance(x, str))
        value = items[position + 1] if position + 1 < len(items) else None
        if start := _attached_value(found, before):
            masked[position] = item[:start] + _option_value(
                item[:2], item[start:], before, attached=True
            )
        elif found["option"] == item and isinstance(value, str):
            masked[position + 1] = _option_value(item, value, before, attached=False)
    return masked


def mask_options(text: str) -> str:
    pieces: list[str] = []
    copied = position = 0
    while found := in_steps.search(_OPTION, text, position):
        position = found.end()
        before = text[max(0, found.start() - _COMMAND_LENGTH) : found.start()]
        attached = _attached_value(found, before)
        option = found["option"][:2] if attached else found["option"]
        if not attached and not (found["gap"] and _may_take_a_secret(option, before)):
            continue
        start = attached or position
        start, end = quoted(text, start) or (start, end_of(_SHELL_WORD, text, start))
        value = text[start:end]
        if (masked := _option_value(option, value, before, attached=bool(attached))) != value:
            pieces += [text[copied:start], masked]
            copied = end
        if not value.startswith("-") or masked != value:
            position = max(position, end)
    return "".join(pieces) + text[copied:]


def _attached_value(found: re.Match[str], before: str) -> int:
    """Where the value starts in -uann:secret or MySQL's -psecret. Otherwise 0."""
    option, text, start = found["option"], found.string, found.start() + 2
    if option.startswith("-u") and _USER.match(text, start) and text[start] not in "\"'\\":
        return start
    is_attached = len(option) > 2 or (not found["gap"] and start < len(text))
    return start if option.startswith("-p") and is_attached and _MYSQL.search(before) else 0


def _takes_a_password(option: str, before: str) -> bool:
    if option in _PROGRAMS:
        return _PROGRAMS[option].search(before) is not None
    is_named = is_secret_name(option) or _PASSWORD_OPTION.fullmatch(option) is not None
    return is_named and not option.startswith(("--no-", "--ask-"))


def _may_take_a_secret(option: str, before: str) -> bool:
    is_a_login = _LOGIN_OPTION.fullmatch(option) is not None
    return is_a_login or may_name_a_secret(_in_full(option)) or _takes_a_password(option, before)


def _in_full(option: str) -> str:
    return {"-k": "--key", "-t": "--token"}.get(option, option)


def _option_value(option: str, value: str, before: str, *, attached: bool) -> str:
    """The value as it may be shown."""
    if not value or value.startswith("--"):
        return value
    if (attached and option == "-p") or _takes_a_password(option, before):
        return MASKED
    if is_secret_by_its_value(_in_full(option), value):
        return MASKED
    if _LOGIN_OPTION.fullmatch(option) and (user := _USER.match(value)):
        if _KEY_AS_USER.match(value):
            return MASKED
        return user[0] + MASKED if user.end() < len(value) else value
    return value
