"""Secrets that follow their name in text: in JSON, a query, a header, XML or a sentence."""

import re
from functools import lru_cache

from ...attributes import MASKED
from .. import in_steps
from .names import (
    HEADER,
    is_secret_by_its_value,
    is_secret_field,
    is_secret_name,
    is_secret_parameter,
    may_name_a_secret,
)
from .shapes import ORDINARY_WORD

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
        | \s{0,40}+ (?P<block>:) (?:\s|\\{1,7}[nrt]){0,80}+ (?=(?:\\{0,7}"){3})  # name: block
        | (?P<literal>:) (?=\\{0,7}["'][^\s,:)}\]])                     # name:"value"
        | (?P<colon>:) [ \t]{0,40}+                                     # Name: value
    )
    """,
    re.VERBOSE | re.ASCII,
)
_OPENING_QUOTE = re.compile(r"""b?((\\{0,7}["'])(?:\2\2)?)""")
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
# Before a colon, these begin an error's message, as in "InvalidToken: it has expired".
_BEGINS_A_MESSAGE = re.compile(
    r"((invalid|expired|missing|bad|no)_?(token|credentials?|password)|auth)\Z", re.IGNORECASE
)
_LINE_START = re.compile(r"(?:\A|\n)[ \t<>]*\Z")
_WORD = re.compile(r"""b?(?:\\{0,7}["']){0,3}((?:[^\s"'\\&,;)}\]]|,(?=v\d=)){1,512}+)""")
_ELEMENT = re.compile(
    r"(?P<tag><(?:[\w.-]++:)?(?P<name>[\w.-]++)(?:\s[^<>]{0,300}+)?(?<!/)>)"
    r"(?P<value><!\[CDATA\[.{0,512}?\]\]>|[^<]++)(?=</)"
)


def mask_elements(text: str) -> str:
    return in_steps.sub(_ELEMENT, _element, text)


def _element(found: re.Match[str]) -> str:
    name, value = found["name"], found["value"].strip()
    is_secret = is_secret_field(name) or is_secret_by_its_value(name, value)
    return found["tag"] + MASKED if is_secret and value else found[0]


def mask_named_values(text: str) -> str:
    pieces: list[str] = []
    copied = position = 0
    while named := in_steps.search(_NAMED, text, position):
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
    is_a_header = "-" in name and not named[0].endswith(":")
    is_given = named["field"] or named["equals"] or _OPENING_QUOTE.match(text, named.end())
    if is_a_header or (is_given and may_name_a_secret(name)):
        word = _WORD.match(text, named.end())
        if word and is_secret_by_its_value(name, word[1]):
            return True
    if named["field"] or named["block"]:
        return is_secret_field(name)
    before = text[max(0, start - 16) : start]
    if named["equals"] and before.endswith(("?", "&", "&amp;")):
        return is_secret_parameter(name)
    if not is_secret_name(name) and not f"{before}{name}".lower().endswith("api key"):
        return False
    if named["pair"]:
        opener = before.rstrip("\\\"'b")
        return opener.endswith("(") or (opener.endswith("[") and bool(HEADER.search(name)))
    if named["colon"]:
        if named[0].endswith(":"):  # with no space it may be a host and its port, or an ARN
            return bool(HEADER.search(name)) and not before.endswith(("/", ":", "@"))
        is_message = not name.lower().startswith("x-") and _BEGINS_A_MESSAGE.search(name)
        if not is_message and (_begins_a_header(named) or "_" in name):
            return True
        # In a sentence, as in "invalid token: expired", a word is not taken for a secret.
        said = text[named.end() : named.end() + 40].partition(" ")[0].partition("\n")[0]
        return any(map(str.isalnum, said)) and not ORDINARY_WORD.fullmatch(said)
    return True


def _begins_a_header(named: re.Match[str]) -> bool:
    line_start = _LINE_START.search(named.string, max(0, named.start() - 16), named.start())
    return bool(line_start or HEADER.search(named["name"]))


def _extent_of_value(named: re.Match[str]) -> tuple[int, int]:
    """Where the value after this name starts and ends, without its quotes."""
    text, start = named.string, named.end()
    if inside := quoted(text, start):
        return inside
    if text.startswith(("{", "[", "("), start) and not text.startswith(MASKED, start):
        end = _end_of_brackets(text, start)
        if text[end : end + 1].isalnum():  # a password that happens to begin with a bracket
            end = end_of(_BARE_VALUE, text, end)
        return start, end
    if named["quote"]:
        return start, end_of(_NUMBER, text, start)
    if named["colon"] and _begins_a_header(named):
        return start, end_of(_REST_OF_LINE, text, start)
    end = end_of(_BARE_VALUE, text, start)
    if text[start:end].lower() in ("bearer", "basic") and text.startswith(" ", end):
        end = end_of(_BARE_VALUE, text, end + 1)
    return start, start + len(text[start:end].rstrip(".,;:)}>"))


def quoted(text: str, start: int) -> tuple[int, int] | None:
    """If a quote opens at `start`, where the text inside it starts and ends."""
    opening = _OPENING_QUOTE.match(text, start)
    return (opening.end(), end_of(_inside(opening[1]), text, opening.end())) if opening else None


@lru_cache
def _inside(quote: str) -> re.Pattern[str]:
    """What lies before the closing quote or, if that is missing, the end of the line or block."""
    if quote.count(quote[-1]) == 3:
        return re.compile(rf"(?s:(?!(?<!\\){re.escape(quote)}).)*+")
    if len(quote) == 1:
        return re.compile(rf"(?:\\.|[^\n{quote}])*+")
    return re.compile(rf"(?:(?!(?<!\\){re.escape(quote)}).)*+")


def end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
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
