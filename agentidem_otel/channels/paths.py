"""The ids in a path: left out of a request's name, and kept from spans if they may be secret."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from ..contract.canonical import digest
from ..contract.masking.addresses import DIGEST, secret_segments
from ..contract.masking.randomness import ORDINARY_ID
from ..contract.masking.shapes import KNOWN_SHAPE

ID = "{id}"

# Segments that have a digit and are no id: versions, and such words as oauth2 and s3.
_NOT_AN_ID = re.compile(
    r"v\d+[a-z\d.]{0,8}|\d\.\d|20\d\d-\d\d(-\d\d)?|oauth2|s3|ec2|2fa|i18n|k8s|x509|b2[bc]|p2p"
)
# What follows an id in `messages/7.json` or `models/m1:predict`.
_SUFFIX = re.compile(r"(\.(json|xml)|:[a-z][A-Za-z]{2,29})\Z")
_MAX_PATH = 512


class Path(NamedTuple):
    """Stored hashes are made from these, so they never change. `hidden` gives what a span shows."""

    # With each id as `{id}`.
    template: str
    # With a digest in place of each id that may be secret.
    shown: str
    # As they are shown.
    ids: tuple[str, ...]


@lru_cache(maxsize=1024)
def read_path(path: str) -> Path:
    template, shown, ids = [], [], []
    for segment in path.split("/"):
        stem, suffix = _id_in(segment)
        if stem is None:
            template.append(segment)
            shown.append(segment)
        else:
            ids.append(stem)
            template.append(ID + suffix)
            shown.append(stem + suffix)
    return Path(_cut("/".join(template)), _cut("/".join(shown)), tuple(ids))


@lru_cache(maxsize=1024)
def _id_in(segment: str) -> tuple[str | None, str]:
    """As it is shown, and what follows it. A path with a new id has mostly known segments."""
    suffix = found[0] if (found := _SUFFIX.search(segment)) else ""
    stem = segment.removesuffix(suffix)
    return _shown(stem) if _is_id(stem) else None, suffix


def _is_id(segment: str) -> bool:
    if any(each.isdigit() or each in "@%" for each in segment):
        return not _NOT_AN_ID.fullmatch(segment)
    # Random letters have more capitals than a name in camel case does.
    return len(segment) >= 16 and 4 * sum(map(str.isupper, segment)) > len(segment)


def _shown(identifier: str) -> str:
    """Any but an ordinary id may be a credential, as the end of a webhook's address is."""
    is_harmless = ORDINARY_ID.fullmatch(identifier) and not KNOWN_SHAPE.match(identifier)
    return identifier if is_harmless or DIGEST.fullmatch(identifier) else _digest_of(identifier)


def _digest_of(identifier: str) -> str:
    return f"~{digest(unquote(identifier))[:16]}"


def hidden(path: str, known: Iterable[str] = (), *, in_a_name: bool = False) -> str:
    """A `Path`'s text or a request's name, without the secrets that only look like words or ids.

    Args:
        known: Values that are secret, whatever they look like.
    """
    for secret in known:
        path = path.replace(secret, ID if in_a_name else _digest_of(secret))
    return _hidden(path, in_a_name)


@lru_cache(maxsize=1024)
def _hidden(path: str, in_a_name: bool) -> str:
    # Zapier's account number leads to its token, and is {id} in a name.
    segments = path.split("/")
    for place in secret_segments(path.replace(ID, "0").split("/")):
        stem = _SUFFIX.sub("", segments[place])
        if place and "{" not in stem:
            stand_in = ID if in_a_name else _digest_of(stem)
            segments[place] = stand_in + segments[place].removeprefix(stem)
    return "/".join(segments)


def _cut(path: str) -> str:
    return (path or "/")[:_MAX_PATH]
