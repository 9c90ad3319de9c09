"""Secrets that show by their shape: a service's keys, logins in addresses, and credentials."""

import re
from base64 import b64decode

from ...attributes import MASKED
from .. import in_steps

KNOWN_SHAPE = re.compile(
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
        | (?:hf|npm|gsk|r8)_[A-Za-z0-9]{30,}+                   # Hugging Face, npm, Groq, Replicate
        | (?:xai|pplx)-[A-Za-z0-9]{30,}+                        # xAI, Perplexity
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
ORDINARY_WORD = re.compile(r"[A-Za-z][a-z]{0,14}(-[a-z]{1,14})?\W*+")


def mask_known_shapes(text: str) -> str:
    return in_steps.sub(KNOWN_SHAPE, lambda _: MASKED, text)


def mask_logins(text: str) -> str:
    for pattern in _IN_ADDRESSES:
        text = in_steps.sub(pattern, lambda found: found["before"] + MASKED, text)
    return text


def mask_credentials(text: str) -> str:
    return in_steps.sub(_CREDENTIALS, _credentials, text)


def _credentials(found: re.Match[str]) -> str:
    scheme, value = found["scheme"], found["value"]
    if scheme.lower() == "basic":
        try:
            decoded = b64decode(value.rstrip(".=") + "==").decode()
        except ValueError:
            return found[0]
        is_secret = ":" in decoded and decoded.isprintable()
    else:
        is_whole_header = scheme == "Bearer" and len(found[0]) == len(found.string)
        is_secret = is_whole_header or not ORDINARY_WORD.fullmatch(value)
    return f"{scheme} {MASKED}" if is_secret else found[0]
