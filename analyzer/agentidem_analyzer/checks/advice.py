"""Advice by service. One that has no idempotency key is never advised to send one."""

import re
from collections.abc import Iterable
from functools import lru_cache

from agentidem_otel.catalogue.schema import A_CENTURY

from ..dialects.requests import facts_of, writes
from ..durations import spell
from ..model.records import Record, Remedy

CLAIM = (
    "Claim the work before the write, as by a unique row, and never resend after an unclear error. "
    "That loses the write if it fails."
)
_RECIPES = {
    "claim": CLAIM,
    "look-up": (
        "Put a reference of your own on what you make, and claim the work before the write, as by "
        "a row under a unique constraint. After an error, look for that reference. If it is not "
        "there, do not send again, since the first request can still land: have a person look."
    ),
    "upsert": "Make it an upsert by a reference of your own, so that a repeat adds nothing.",
}
_PARTS = {"header": "the header", "query": "the query's", "body": "the body's", "directive": "the"}
_WITH_A_KEY = re.compile("<key>(.*?)(?:<else>(.*?))?</key>")


def with_a_key(sentences: str, *, otherwise: str | None = None) -> str:
    """Marks the part of a fix that works only where the service has keys.

    Elsewhere it gives way to the service's own recipe, or to `otherwise`.
    """
    return f"<key>{sentences}{'' if otherwise is None else f'<else>{otherwise}'}</key>"


def for_its_service(fix: str, attempts: Iterable[Record]) -> str:
    """The last of `attempts` that was seen to send a request says which service that is."""
    if "<key>" not in fix:
        return fix
    sends = [each for attempt in attempts for each in attempt.sends or [attempt] if each.request]
    acting = [each for each in sends if writes(each) and not each.idempotent] or sends
    remedy = facts_of(acting[-1]).remedy if acting else None
    return _with_remedy(fix, remedy)


@lru_cache(maxsize=256)
def _with_remedy(fix: str, remedy: Remedy | None) -> str:
    return _WITH_A_KEY.sub(lambda found: _adapted(found[1], found[2], remedy), fix).rstrip()


def _adapted(with_a_key: str, otherwise: str | None, remedy: Remedy | None) -> str:
    if otherwise is not None:
        return otherwise if remedy and remedy.fix not in ("", "key") else with_a_key
    if remedy is None or not remedy.fix:
        return f"{with_a_key} That works only if the service honours such a key. If not: {CLAIM}"
    if remedy.fix != "key":
        lack = f"{remedy.title} cannot tell this request from its repeat."
        return f"{lack} {_RECIPES[remedy.fix]} {remedy.hint}".rstrip()
    part, _, name = remedy.key_place.partition(".")
    name = f"@{name.replace('.', '(')}:) directive" if part == "directive" else name
    lifetime = remedy.key_lifetime
    for_how_long = f", for {spell(lifetime)}" if lifetime and lifetime < A_CENTURY * 1e6 else ""
    place = f"{remedy.title} reads the key from {_PARTS[part]} {name}{for_how_long}."
    return f"{with_a_key} {place} {remedy.hint}".rstrip()
