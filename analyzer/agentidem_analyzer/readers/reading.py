"""What every reader shares: the limits, and the account of one pass over some input."""

from dataclasses import dataclass, field
from typing import Any

from agentidem_otel import attributes as attr

MIB = 1 << 20
MAX_RECORD_BYTES = 256 * MIB
MAX_VALUE_DEPTH = 64
MAX_FLAWS_KEPT = 20

TOO_LARGE = f"a record is larger than the limit of {MAX_RECORD_BYTES // MIB} MiB"
TOO_DEEP = f"a record is nested too deeply (the limit for a value is {MAX_VALUE_DEPTH} levels)"


class BadRecord(Exception):
    """A record that cannot be read. The reading goes on with the next."""


@dataclass(frozen=True)
class Sieve:
    """Which spans matter. A reader may pass over a span that holds none of the needles."""

    needles: tuple[bytes, ...] | None = (attr.PREFIX.encode(),)


@dataclass(slots=True)
class Flaw:
    """An unreadable place, counted from the start of the split that it was found in."""

    unit: str
    position: int
    cause: str
    # Plain text, which is no flaw in a format that is printed among other output.
    is_noise: bool = False


@dataclass
class Reading:
    sieve: Sieve
    spans: int = 0
    records: int = 0
    lines: int = 0
    bytes: int = 0
    among_other_output: bool = False
    flaws: list[Flaw] = field(default_factory=list)
    # By `is_noise`: exact, where `flaws` keeps only the first few of each.
    flaw_counts: list[int] = field(default_factory=lambda: [0, 0])
    # Whether the last batch was mostly wanted, which decides how the next is decoded.
    dense: bool = False

    def flaw(self, unit: str, position: int, cause: str, *, is_noise: bool = False) -> None:
        self.flaw_counts[is_noise] += 1
        if self.flaw_counts[is_noise] <= MAX_FLAWS_KEPT:
            self.flaws.append(Flaw(unit, position, cause, is_noise))


def environment_of(resource: dict[str, Any]) -> str:
    return str(resource.get(attr.ENVIRONMENT) or resource.get(attr.OLD_ENVIRONMENT) or "")
