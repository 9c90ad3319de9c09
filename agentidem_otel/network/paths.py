"""The ids in a path: left out of a request's name, and kept from spans if they may be secret."""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from ..internal.canonical import digest
from ..internal.masking import mask_text

ID = "{id}"

# Segments that have a digit and are no id: versions, and such words as oauth2 and s3.
_NOT_AN_ID = re.compile(
    r"v\d+[a-z\d.]{0,8}|\d\.\d|20\d\d-\d\d(-\d\d)?|oauth2|s3|ec2|2fa|i18n|k8s|x509|b2[bc]|p2p"
)
# What follows an id in `messages/7.json` or `models/m1:predict`.
_SUFFIX = re.compile(r"(\.(json|xml)|:[a-z][A-Za-z]{2,29})\Z")
# A number, a code such as ORD-17, a UUID, or a prefixed id such as ch_3Nx. Any other id may be a
# credential, as the last segment of a webhook's address is.
_HARMLESS = re.compile(
    r"[A-Za-z]{0,12}[-_]?\d[\d-]{0,19}"
    r"|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|[a-z]{2,8}_[A-Za-z0-9]{1,27}"
)
_MAX_PATH = 512


class Path(NamedTuple):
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
        suffix = found[0] if (found := _SUFFIX.search(segment)) else ""
        stem = segment.removesuffix(suffix)
        if _is_id(stem):
            ids.append(_shown(stem))
            template.append(ID + suffix)
            shown.append(ids[-1] + suffix)
        else:
            template.append(segment)
            shown.append(segment)
    return Path(_cut("/".join(template)), _cut("/".join(shown)), tuple(ids))


def _is_id(segment: str) -> bool:
    if any(each.isdigit() or each in "@%" for each in segment):
        return not _NOT_AN_ID.fullmatch(segment)
    # Random letters have more capitals than a name in camel case does.
    return len(segment) >= 16 and 4 * sum(map(str.isupper, segment)) > len(segment)


def _shown(identifier: str) -> str:
    if _HARMLESS.fullmatch(identifier) and mask_text(identifier) == identifier:
        return identifier
    return f"~{digest(unquote(identifier))[:16]}"


def _cut(path: str) -> str:
    return (path or "/")[:_MAX_PATH]
