"""How services deliver their webhooks. `senders.toml` is read when it is first asked for."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Signature:
    """An HMAC under the secret."""

    # What is signed, from {body}, {url}, {id}, {timestamp} and {fields}. The last is each name and
    # value of a form, sorted, with nothing between them.
    over: str
    hash: str = "sha256"
    encoding: Literal["hex", "base64"] = "hex"
    # A value has {digest}, and may have {timestamp}.
    headers: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class SenderEntry:
    name: str
    title: str
    aliases: tuple[str, ...] = ()
    sources: tuple[str, ...]
    # What no source of the service's own bears out.
    unconfirmed: tuple[str, ...] = ()
    # How many seconds it waits for a reply.
    patience: float
    # The place of the id that a retry shares with the first try: `header.NAME` or `body.PATH`.
    id: str
    # Another header for the same id, which some deliveries have in place of the first.
    second_id: str = ""
    # For these two: {uuid}, {hex}, {letters} or {base64}, after any prefix. The key of a secret in
    # {base64} is the bytes that it spells.
    id_form: str = "{uuid}"
    secret_form: str = "{hex}"
    secret_pattern: str = ".+"
    secret_header: str = ""
    signatures: tuple[Signature, ...] = ()
    content_type: str = "application/json"
    # A body that is no form is signed through this parameter of the URL, which has its SHA-256.
    body_hash_parameter: str = ""
    # A value may have {id}, {other_id}, {timestamp} of this try, and {first_tried} in ISO 8601.
    headers: Mapping[str, str] = field(default_factory=dict)
    # Only on the retry of an event, which a form is not. A value may have {retry} and {reason}.
    retry_headers: Mapping[str, str] = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict)
    # This header names the first topic whose fields the body has. Its default is in `headers`.
    topic_header: str = ""
    topics: Mapping[str, list[str]] = field(default_factory=dict)

    @property
    def id_by_sign(self) -> dict[str, str]:
        """The place of the id, by each header that shows a request to be this sender's.

        Many bodies have a field such as `id`, so that counts only beside the signature or secret.
        """
        if self.id.startswith("header."):
            return {x.removeprefix("header.").lower(): x for x in (self.id, self.second_id) if x}
        signs = [self.secret_header, *(name for each in self.signatures for name in each.headers)]
        return {sign.lower(): self.id for sign in signs if sign}


@cache
def entries() -> Mapping[str, SenderEntry]:
    found = {}
    for name, table in tomllib.loads(
        Path(__file__).with_suffix(".toml").read_text("utf-8")
    ).items():
        table["signatures"] = [Signature(**each) for each in table.get("signatures", ())]
        table |= {key: tuple(value) for key, value in table.items() if isinstance(value, list)}
        found[name] = SenderEntry(name=name, **table)
    return found


def entry_named(name: str) -> SenderEntry | None:
    """In any case of letters, and however its words are joined."""
    by_name = {_bare(x): each for each in entries().values() for x in (each.name, *each.aliases)}
    return by_name.get(_bare(name))


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
