"""What counts as a secret, in data and in text, and how it is hidden.

The text may come from anyone, so the time taken is linear in its length: a pattern either has a
bounded length, or begins at the start of a word and never backtracks.
"""

import json
import logging
import re
import traceback
from base64 import b64decode
from functools import lru_cache
from typing import Any

from ..attributes import MASKED
from .canonical import MAX_DEPTH

# The name of a field is a sure sign, so one of these anywhere in it is enough.
_SECRET_FIELD = re.compile(
    r"passw|passphrase|secret|token(?!s)|(api|access|private|signing).?key|authorization|cookie"
    r"|credential|card.?number|(^|[^a-z])(auth|pwd|pin|cvv|cvc|ssn|jwt|bearer)($|[^a-z])",
    re.IGNORECASE,
)
# What merely looks like a name must end in one of these, unlike "InvalidTokenError" or "token_7".
_SECRET_NAME = re.compile(
    r"(passw(or)?d|passphrase|secret|token|authorization|cookie|credentials?|card.?number"
    r"|(api|access|private|signing|secret|account|subscription|auth).?key"
    r"|(^|[^a-z])(auth|pwd|pin|cvv|cvc|ssn|jwt|bearer))\Z",
    re.IGNORECASE,
)
_HARMLESS_TOKEN = re.compile(r"(idempotency|page|next|continuation).?token\Z", re.IGNORECASE)
# These are secrets in a URL's query, and ordinary words elsewhere.
_SECRET_PARAMETER = re.compile(r"key|sig|pass|appid|(.*-)?signature", re.IGNORECASE)
# Ordinary names, under which a card's number or an authorization code may stand.
_SECRET_IF_SHAPED = {
    "number": re.compile(r"[2-6]\d{3}([ -]?\d){11,12}"),
    "code": re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[\w/+=.-]{20,512}"),
}
_HEADER = re.compile(r"-|(authorization|cookie)\Z", re.IGNORECASE)
# Before a colon, these begin an error's message, as in "InvalidToken: it has expired".
_BEGINS_A_MESSAGE = re.compile(
    r"((invalid|expired|missing|bad|no)_?(token|credentials?|password)|auth)\Z", re.IGNORECASE
)
# Only so much of a name's end is looked at.
_NAME_LENGTH = 64


def mask(data: Any, depth: int = 0) -> Any:
    """Plain data with its secrets hidden, be they known by their name or by their shape."""
    if isinstance(data, str):
        return _mask_string(data, depth)
    if isinstance(data, dict):
        holds_secret = any(
            key.lower() in ("name", "key", "header") and _is_secret_name(value)
            for key, value in data.items()
        )
        return {
            mask_text(key): MASKED
            if _is_secret_field(key)
            or _is_secret_by_its_value(key, value)
            or (holds_secret and key.lower() in ("value", "values"))
            else mask(value, depth + 1)
            for key, value in data.items()
        }
    if isinstance(data, list):
        # Two words alone, as in ["token", "amount"], are a pair only if the first is a header.
        if _is_secret_pair(data) and _HEADER.search(_from_hex(data[0])):
            return [data[0], MASKED]
        items = _mask_command(data)
        return [[x[0], MASKED] if _is_secret_pair(x) else mask(x, depth + 1) for x in items]
    return data


def _mask_string(text: str, depth: int) -> str:
    if (decoded := _from_hex(text)) is not text:
        return text if mask_text(decoded) == decoded else MASKED
    if depth < MAX_DEPTH and text.startswith(("{", "[")):
        try:
            data = json.loads(text)
            masked = mask(data, depth + 1)
            return text if masked == data else json.dumps(masked, ensure_ascii=False)
        except (ValueError, RecursionError):
            pass
    return mask_text(text)


_HEX = re.compile(r"(?:[2-7][0-9a-f]){3}[0-9a-f]*+")


def _from_hex(text: str) -> str:
    """Bytes are captured in hex, and raw headers and bodies are bytes. Other text is returned."""
    if len(text) % 2 == 0 and _HEX.fullmatch(text):
        return bytes.fromhex(text).decode("latin-1")
    return text


def _is_secret_field(key: str) -> bool:
    return _SECRET_FIELD.search(key) is not None or _is_secret_name(key)


def _is_secret_by_its_value(key: str, value: object) -> bool:
    shape = _SECRET_IF_SHAPED.get(key)
    return shape is not None and isinstance(value, str) and shape.fullmatch(value) is not None


def _is_secret_pair(item: object) -> bool:
    return isinstance(item, list) and len(item) == 2 and _is_secret_name(item[0])


def _is_secret_name(name: object) -> bool:
    return isinstance(name, str) and _ends_like_a_secret(name[-_NAME_LENGTH:])


@lru_cache(maxsize=1024)
def _ends_like_a_secret(name: str) -> bool:
    name = _from_hex(name)
    return " " not in name and bool(_SECRET_NAME.search(name)) and not _HARMLESS_TOKEN.search(name)


# Too short and too plain for any of the rules below, as most ids and keys are.
_PLAIN_WORD = re.compile(r"[\w.-]{0,11}")
# One word has no name before it and no address around it, so only its shape can give it away.
_ONE_WORD = re.compile(r"\w[\w-]*+", re.ASCII)


def mask_text(text: str) -> str:
    """The text with `[masked]` in place of each secret, and otherwise as it was."""
    if _PLAIN_WORD.fullmatch(text):
        return text
    if _ONE_WORD.fullmatch(text) and not _KNOWN_SHAPE.match(text):
        return text
    text = _KNOWN_SHAPE.sub(MASKED, text)
    if "/" in text or "@" in text:
        for pattern in _IN_ADDRESSES:
            text = pattern.sub(rf"\g<before>{MASKED}", text)
    if "-" in text:
        text = _mask_options(text)
    text = _mask_named_values(text)
    return _CREDENTIALS.sub(_mask_credentials, text) if " " in text else text


_KNOWN_SHAPE = re.compile(
    r"""
    -----BEGIN[A-Z0-9 ]{1,20}PRIVATE\ KEY (?s:.*?) (?:-----END[A-Z0-9 ]{1,40}-----|\Z)
    | (?: (?<![\w-]) | (?<=\\[nrt]) | (?<=%3D) | (?<=%20) ) (?:
        (?:[sr]k_(?:live|test)|whsec)_\w{4,}+                   # Stripe
        | sk-(?=[\w-]{0,200}[A-Z0-9])(?=[\w-]{0,200}?\w{16})[\w-]{20,}+  # OpenAI, Anthropic
        | (?:AKIA[A-Z0-9]{16}|ASIA[A-Z2-7]{16})\b               # AWS
        | AIza[\w-]{30,}+ | ya29\.[\w-]{20,}+                   # Google
        | (?:gh[pousr]|github_pat)_\w{20,}+ | glpat-[\w-]{20,}+ # GitHub, GitLab
        | xox[abeprs]-[\w-]{10,}+                               # Slack
        | SG\.[\w-]{16,}+\.[\w-]{16,}+                          # SendGrid
        | (?:hf|npm)_[A-Za-z0-9]{30,}+                          # Hugging Face, npm
        | eyJ[\w-]{4,}+\.[\w-]++\.[\w.-]*+                      # a JWT
    )
    """,
    re.VERBOSE | re.ASCII,
)

_IN_ADDRESSES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        # A key in place of the user's name: https://KEY@host
        r"(?P<before>://)[\w-]{20,}+(?=:?@)",
        # scheme://user:PASSWORD@host, but not a port and a path, as in host:80/@me
        r"(?P<before>://[^\s/:\"\[]{0,128}+:)(?!\d{1,5}[/?#,;])"
        r"(?:[^\s/\"]+|[^\s@\"]{1,128}+)(?=@)",
        # MySQL's user:PASSWORD@tcp(host)
        r"(?P<before>(?<![\w.-])[\w.-]++:)[^\s:]{1,128}(?=@(?:tcp|unix)\()",
        # Slack's and Discord's webhooks, and Telegram's bots, have their key in the path.
        r"(?P<before>/services/T\w++/B\w++/|/api/webhooks/\d++/|/bot\d++:)[\w-]{20,}+",
    )
]

_CREDENTIALS = re.compile(r"\b(?P<scheme>[Bb]earer|BEARER|[Bb]asic) ++(?P<value>[\w.~+/-]++=*+)")
_ORDINARY_WORD = re.compile(r"[A-Za-z][a-z]{0,14}(-[a-z]{1,14})?\W*+")


def _mask_credentials(found: re.Match[str]) -> str:
    scheme, value = found["scheme"], found["value"]
    if scheme.lower() == "basic":
        try:
            decoded = b64decode(value.rstrip(".=") + "==").decode()
        except ValueError:
            return found[0]
        is_secret = ":" in decoded and decoded.isprintable()
    else:
        is_whole_header = scheme == "Bearer" and len(found[0]) == len(found.string)
        is_secret = is_whole_header or not _ORDINARY_WORD.fullmatch(value)
    return f"{scheme} {MASKED}" if is_secret else found[0]


# A name, and what leads from it to a value. A quote is escaped in JSON that is inside a string.
_NAMED = re.compile(
    r"""
    (?<![\w.-]) (?P<name>[\w.-]++)
    (?:
        (?P<quote>\\{0,7}["']) \s{0,40}+ (?:
            (?P<field>:|=>)                                             # "name": value
            | ,\s{0,40}+ \\{0,7}["'] [Vv]alue \\{0,7}["'] \s?:          # "name", "value": value
            | (?P<pair>,) (?=\s?b?\\{0,7}["'])                          # ("name", "value")
        ) \s{0,40}+
        | (?:\]|%5[Dd])? (?P<equals> =(?!=) | \ =\  | %3[Dd] )          # name=value
        | (?P<colon>:) [ \t]{0,40}+                                     # Name: value
    )
    """,
    re.VERBOSE | re.ASCII,
)
_OPENING_QUOTE = re.compile(r"""b?(\\{0,7}["'])""")
_NO_VALUE = re.compile(r"(?:None|null|[Tt]rue|[Ff]alse)(?![^\s,;&)}\]])")
_BRACKET_OR_STRING = re.compile(r"""[\[\]{}()]|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?""")
_NUMBER = re.compile(r"[\w.+-]*+")
# A value without quotes ends at a space or a quote, or where the next parameter begins.
_BARE_VALUE = re.compile(
    r"""(?:(?!
        [&;,][\w.%\[\]-]{1,40}= | ;[A-Z]\w{1,20}\ [A-Z]\w{1,20}= | %26[\w.-]{1,40}%3[Dd]
        | \\[rn"'] | ["'](?!\w)
    )\S)*+""",
    re.VERBOSE,
)
_REST_OF_LINE = re.compile(r"""(?:(?!\\[rn]|\\?["'](?:[\s)\]}]|,\s?["']|\Z))[^\r\n])*+""")
_LINE_START = re.compile(r"(?:\A|\n)[ \t<>]*\Z")


def _mask_named_values(text: str) -> str:
    pieces: list[str] = []
    copied = position = 0
    while named := _NAMED.search(text, position):
        position = named.end()
        if not _names_a_secret(named) or _NO_VALUE.match(text, position):
            continue
        start, end = _extent_of_value(named)
        if end > start:
            # So that JSON stays JSON, a number or an object gives way to a string.
            quote = named["quote"] if named["quote"] and start == position else ""
            pieces += [text[copied:start], quote, MASKED, quote]
            copied = position = end
    return "".join(pieces) + text[copied:]


def _names_a_secret(named: re.Match[str]) -> bool:
    name, text, start = named["name"], named.string, named.start()
    if named["field"]:
        return _is_secret_field(name)
    before = text[max(0, start - 16) : start]
    if named["equals"] and before.endswith(("?", "&", "&amp;")):
        return _is_secret_name(name) or bool(_SECRET_PARAMETER.fullmatch(name[-_NAME_LENGTH:]))
    if not _is_secret_name(name) and not f"{before}{name}".lower().endswith("api key"):
        return False
    if named["pair"]:
        opener = before.rstrip("\\\"'b")
        return opener.endswith("(") or (opener.endswith("[") and bool(_HEADER.search(name)))
    if named["colon"]:
        if named[0].endswith(":"):  # with no space it may be a host and its port, or an ARN
            return bool(_HEADER.search(name)) and not before.endswith(("/", ":", "@"))
        is_message = not name.lower().startswith("x-") and _BEGINS_A_MESSAGE.search(name)
        if not is_message and (_begins_a_header(named) or "_" in name):
            return True
        # In a sentence, as in "invalid token: expired", a word is not taken for a secret.
        word = text[named.end() : named.end() + 40].partition(" ")[0].partition("\n")[0]
        return any(map(str.isalnum, word)) and not _ORDINARY_WORD.fullmatch(word)
    return True


def _begins_a_header(named: re.Match[str]) -> bool:
    line_start = _LINE_START.search(named.string, max(0, named.start() - 16), named.start())
    return bool(line_start or _HEADER.search(named["name"]))


def _extent_of_value(named: re.Match[str]) -> tuple[int, int]:
    """Where the value after this name starts and ends, without its quotes."""
    text, start = named.string, named.end()
    if opening := _OPENING_QUOTE.match(text, start):
        return opening.end(), _end_of(_inside(opening[1]), text, opening.end())
    if text.startswith(("{", "[", "("), start) and not text.startswith(MASKED, start):
        end = _end_of_brackets(text, start)
        if text[end : end + 1].isalnum():  # a password that happens to begin with a bracket
            end = _end_of(_BARE_VALUE, text, end)
        return start, end
    if named["quote"]:
        return start, _end_of(_NUMBER, text, start)
    if named["colon"] and _begins_a_header(named):
        return start, _end_of(_REST_OF_LINE, text, start)
    end = _end_of(_BARE_VALUE, text, start)
    if text[start:end].lower() in ("bearer", "basic") and text.startswith(" ", end):
        end = _end_of(_BARE_VALUE, text, end + 1)
    return start, start + len(text[start:end].rstrip(".,;:)}>"))


@lru_cache
def _inside(quote: str) -> re.Pattern[str]:
    """What lies before the closing quote or, if that is missing, the end of the line."""
    if len(quote) == 1:
        return re.compile(rf"(?:\\.|[^\n{quote}])*+")
    return re.compile(rf"(?:(?!(?<!\\){re.escape(quote)}).)*+")


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _end_of_brackets(text: str, start: int) -> int:
    depth = 0
    for found in _BRACKET_OR_STRING.finditer(text, start):
        if found[0] in ("{", "[", "("):
            depth += 1
        elif found[0] in ("}", "]", ")"):
            depth -= 1
            if depth == 0:
                return found.end()
    return len(text)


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


def _mask_command(items: list[Any]) -> list[Any]:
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


def _mask_options(text: str) -> str:
    pieces: list[str] = []
    copied = position = 0
    while found := _OPTION.search(text, position):
        position = found.end()
        before = text[max(0, found.start() - _COMMAND_LENGTH) : found.start()]
        attached = _attached_value(found, before)
        option = found["option"][:2] if attached else found["option"]
        if not attached and not (found["gap"] and _may_take_a_secret(option, before)):
            continue
        start = attached or position
        if opening := _OPENING_QUOTE.match(text, start):
            start, end = opening.end(), _end_of(_inside(opening[1]), text, opening.end())
        else:
            end = _end_of(_SHELL_WORD, text, start)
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
    is_named = _is_secret_name(option) or _PASSWORD_OPTION.fullmatch(option) is not None
    return is_named and not option.startswith(("--no-", "--ask-"))


def _may_take_a_secret(option: str, before: str) -> bool:
    return _LOGIN_OPTION.fullmatch(option) is not None or _takes_a_password(option, before)


def _option_value(option: str, value: str, before: str, *, attached: bool) -> str:
    """The value as it may be shown."""
    if not value or value.startswith("--"):
        return value
    if (attached and option == "-p") or _takes_a_password(option, before):
        return MASKED
    if _LOGIN_OPTION.fullmatch(option) and (user := _USER.match(value)):
        if _KEY_AS_USER.match(value):
            return MASKED
        return user[0] + MASKED if user.end() < len(value) else value
    return value


def stack_trace(error: BaseException) -> str:
    """The error as Python would print it, with its causes and the members of a group."""
    return mask_text("".join(traceback.format_exception(error)))


def mask_log_record(record: logging.LogRecord) -> bool:
    """A logging filter that lets every record pass, without its secrets."""
    try:
        record.msg, record.args = mask_text(record.getMessage()), ()
        if record.exc_info and (error := record.exc_info[1]) is not None:
            record.exc_text = stack_trace(error).rstrip()
    except Exception:  # an argument cannot be printed
        record.args = ()
    record.exc_info = None  # or a handler could format the error anew
    return True
