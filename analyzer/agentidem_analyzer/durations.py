"""Durations as people write them."""

import re
from datetime import timedelta

from .errors import InputError

Duration = str | float | timedelta

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = r"(\d{1,12}(?:\.\d+)?)\s*(ms|s|m|h|d|w)\s*"


def spell(microseconds: int) -> str:
    """A duration as `microseconds` would take it, to the nearest second: "24h", "8m59s"."""
    if microseconds < 1e6:
        return f"{round(microseconds / 1e3)}ms"
    left, parts = round(microseconds / 1e6), []
    units = ["d", "h", "m", "s"] if left >= 2 * _SECONDS["d"] else ["h", "m", "s"]
    for unit in units:
        number, left = divmod(left, int(_SECONDS[unit]))
        if number:
            parts.append(f"{number}{unit}")
    return "".join(parts)


def microseconds(value: Duration, option: str) -> int:
    """From "90s", "1h30m" and the like, a number of seconds, or a timedelta."""
    text = str(value.total_seconds() if isinstance(value, timedelta) else value).strip().lower()
    if re.fullmatch(r"\d{1,12}(\.\d+)?", text):
        text += "s"
    if not re.fullmatch(f"({_PART})+", text):
        raise InputError(f"{option}: {value!r} is not a duration, such as 30s, 5m, 1h or 7d")
    return round(sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_PART, text)) * 1e6)
