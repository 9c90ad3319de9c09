"""Secrets in the path and the query of an address. A webhook's address is its own password."""

import re
from functools import lru_cache
from urllib.parse import unquote

from ...attributes import MASKED
from .. import in_steps
from .names import is_secret_in_a_body, is_secret_parameter, names_an_id
from .randomness import ORDINARY_ID, is_opaque, is_random, is_token

# A path alone counts only where HTTP puts one, since a file's path is no address.
_ADDRESS = re.compile(
    r"""
    (?: :\\?/\\?/[^\s/?\#"'<>\\]*+                                      # after scheme://host
        | (?i:%3A%2F%2F)[\w.-]*+(?i:%3A\d++)?
        | (?<![\w./-])(?:[a-z0-9-]++\.){1,8}[a-z]{2,8}(?::\d++)?(?=/)   # after a host
        | \b(?:GET|HEAD|POST|PUT|PATCH|DELETE|(?i:url|uri))\W{1,4}?(?=/)
        | (?<![^\s"'])(?=/[\w./-]{0,512}+\?[\w.-]{1,64}+=)              # before a query
    )
    (?P<path>(?:[^\s?\#"'<>\\]|\\/)*+) (?P<query>(?:[^\s"'<>\\]|\\/|\\u0026)*+)
    """,
    re.VERBOSE | re.ASCII,
)
_SLASH = re.compile(r"(\\?/|%2[Ff])")
_VALUE = re.compile(r"(?<=[?&#;])(?:(?P<name>[^=&#;?]{0,128}+)=)?(?P<value>[^&#;]*+)")
_PUNCTUATION = ".,:;)]}"
_HOOK = re.compile(r"(?i)hook|trigger|callback")
_LONG_WORD = re.compile(r"/[A-Za-z]{16}")
_SHORT_ID = re.compile(r"[a-z]{2,8}_\w{1,10}")
# Zapier's is too short to be told from a word.
_BEFORE_A_SHORT_TOKEN = re.compile(r"/hooks/(catch|standard)/\d+\Z")
# How a span shows an id that may be a secret.
DIGEST = re.compile(r"~[0-9a-f]{16}")
_NO_SECRET = re.compile(r"None|null|[Tt]rue|[Ff]alse|~[0-9a-f]{16}")
_MAX_SEGMENTS = 64


def secret_segments(segments: list[str], *, is_a_hook: bool = False) -> list[int]:
    """Which segments of a path may be secret. After /hooks/ or /key/, even a UUID may be."""
    found = []
    for place, segment in enumerate(map(unquote, segments[:_MAX_SEGMENTS])):
        if len(segment) < 4 or MASKED in segment or DIGEST.match(segment):
            continue
        is_suspect = is_a_hook or (place > 0 and is_secret_parameter(segments[place - 1]))
        if (
            is_random(segment)
            or (is_suspect and is_opaque(segment) and not _SHORT_ID.fullmatch(segment))
            or (is_a_hook and _BEFORE_A_SHORT_TOKEN.search("/".join(segments[:place])))
        ):
            found.append(place)
        is_a_hook = is_a_hook or _HOOK.search(segment) is not None
    return found


@lru_cache(maxsize=256)
def tokens_in(path: str) -> tuple[str, ...]:
    """A webhook's, and random letters. Any other is most often an id, which reports should show."""
    if not (hook := _HOOK.search(path)) and not _LONG_WORD.search(path):
        return ()
    segments = path.split("/")
    first = path.count("/", 0, hook.start()) if hook else len(segments)
    places = secret_segments(segments)
    return tuple(segments[x] for x in places if x > first or segments[x].isalpha())


def random_parts(target: str) -> list[str]:
    """Whatever may be secret in a path and its query, by its look."""
    path, _, query = target.partition("?")
    segments = path.split("/")
    found = [segments[place] for place in secret_segments(segments)]
    values = _VALUE.finditer(f"?{query}")
    found += [x["value"] for x in values if _is_random(x["name"] or "", unquote(x["value"]))]
    return [each for secret in found for each in (secret, unquote(secret)) if is_opaque(each)]


def _is_random(name: str, value: str) -> bool:
    return is_random(value) or (not names_an_id(name) and is_token(value))


def mask_paths_and_queries(text: str) -> str:
    return in_steps.sub(_ADDRESS, _address, text)


def _address(found: re.Match[str]) -> str:
    start = found.string[found.start() : found.start("path")]
    return start + _path(found["path"]) + _VALUE.sub(_parameter, found["query"])


def _path(text: str) -> str:
    path = text if text.endswith(MASKED) else text.rstrip(_PUNCTUATION)
    pieces = _SLASH.split(path)
    for place in secret_segments(pieces[::2]):
        pieces[2 * place] = MASKED
    return "".join(pieces) + text[len(path) :]


def is_secret_in_a_query(name: str, value: str) -> bool:
    if not value or _NO_SECRET.fullmatch(value):
        return False
    is_a_code = name == "code" and is_opaque(value) and not ORDINARY_ID.fullmatch(value)
    return is_a_code or is_secret_parameter(name) or _is_random(name, value)


def is_secret_in_a_form(name: str, value: str) -> bool:
    """As in a query, but where only the look tells, a body's sentences and hashes are kept."""
    is_named = name == "code" or is_secret_parameter(name)
    return is_secret_in_a_query(name, value) and (is_named or is_secret_in_a_body(name, value))


def _parameter(found: re.Match[str]) -> str:
    value = found["value"].rstrip(_PUNCTUATION)
    if MASKED in found[0] or not is_secret_in_a_query(found["name"] or "", unquote(value)):
        return found[0]
    return found[0].removesuffix(found["value"]) + MASKED + found["value"][len(value) :]
