"""What every reader shares: the limits, and the account of one pass over some input."""

import re
from dataclasses import dataclass, field
from typing import Any

from agentidem_otel import attributes as attr

MIB = 1 << 20
MAX_RECORD_BYTES = 256 * MIB
MAX_VALUE_DEPTH = 64
MAX_PROBLEMS_KEPT = 20

TOO_LARGE = f"a record is larger than the limit of {MAX_RECORD_BYTES // MIB} MiB"
TOO_DEEP = f"a record is nested too deeply (the limit for a value is {MAX_VALUE_DEPTH} levels)"

_CLUSTER_BYTES = 1536
_ESCAPED_NAME = re.compile(rb"\\u00(?:2[eEfF]|[4-7])")


class BadRecord(Exception):
    """A record that cannot be read. The reading goes on with the next."""


@dataclass(frozen=True)
class Prefilter:
    """Which spans matter. A reader may pass over a span that holds none of the markers."""

    markers: tuple[bytes, ...] | None = (attr.PREFIX.encode(),)

    def wants(self, data: bytes) -> bool:
        return self.markers is None or any(marker in data for marker in self.markers)

    def wants_json(self, data: bytes) -> bool:
        return self.wants(data) or may_hide_markers(data)


def may_hide_markers(json: bytes) -> bool:
    """Whether a letter, a dot or a slash is written as an escape."""
    at = 0
    # A single byte is found many times faster, and backslashes come in clusters.
    while (at := json.find(b"\\", at)) >= 0:
        if _ESCAPED_NAME.search(json, at, at + _CLUSTER_BYTES + 5):
            return True
        at += _CLUSTER_BYTES
    return False


@dataclass(slots=True)
class Flaw:
    """An unreadable place, counted from the start of the split that it was found in."""

    unit: str
    position: int
    cause: str
    # Plain text, which is no flaw in a format that is printed among other output.
    is_noise: bool = False


@dataclass
class ReadState:
    prefilter: Prefilter
    spans: int = 0
    records: int = 0
    # JSON documents that are neither spans nor another OpenTelemetry signal.
    foreign: int = 0
    lines: int = 0
    bytes: int = 0
    among_other_output: bool = False
    # Whether a batch was mostly wanted spans, so that sifting the next would not pay.
    dense: bool = False
    flaws: list[Flaw] = field(default_factory=list)
    # By `is_noise`: exact, where `flaws` keeps only the first few of each.
    flaw_counts: list[int] = field(default_factory=lambda: [0, 0])

    def flaw(self, unit: str, position: int, cause: str, *, is_noise: bool = False) -> None:
        self.flaw_counts[is_noise] += 1
        if self.flaw_counts[is_noise] <= MAX_PROBLEMS_KEPT:
            self.flaws.append(Flaw(unit, position, cause, is_noise))


def environment_of(resource: dict[str, Any]) -> str:
    return str(resource.get(attr.ENVIRONMENT) or resource.get(attr.OLD_ENVIRONMENT) or "")
