"""What one run is given, and what comes back from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from agentidem_otel._operation import ErrorSource
from agentidem_otel.faults.case import FaultCase

from ..errors import InputError
from ..invariants.evaluation import Invariant
from ..model import Settings
from ..report import CaseResult

DEFAULT_TIMEOUT = 60.0


@dataclass(frozen=True, kw_only=True)
class Subject:
    """The agent under test, and all that stays the same between its runs."""

    name: str
    call: Callable[[], object]
    reset: Callable[[], object] | None = None
    invariants: tuple[Invariant, ...] = ()
    error: ErrorSource | None = None
    timeout: float = DEFAULT_TIMEOUT
    export: bool = False
    settings: Settings = field(default_factory=Settings)
    # Attributes for every span, and a file that keeps the spans should the process die.
    labels: dict[str, str] = field(default_factory=dict)
    journal: Path | None = None

    def __post_init__(self) -> None:
        check_timeout(self.timeout)


def check_timeout(seconds: float) -> None:
    if not 0 < seconds < 1e6:
        raise InputError(f"the timeout is a number of seconds above 0, not {seconds}")


@dataclass(frozen=True)
class Pace:
    """How long the baseline took, and how much it did."""

    seconds: float = 0
    operations: int = 0
    # Daemon threads and tasks that it left running: the agent's permanent ones.
    left_running: int = 0


@dataclass(frozen=True)
class Trial:
    """One run to make. With no faults it is the baseline."""

    faults: tuple[FaultCase, ...] = ()
    # "module:Class", in place of the default error.
    error: str | None = None
    pace: Pace = Pace()


@dataclass
class TrialResult:
    result: CaseResult
    spans: bytes = b""
    hung: bool = False
    pace: Pace = Pace()
    # Client timeouts that the agent might catch, where it did nothing about the default error.
    errors_to_try: list[str] = field(default_factory=list)
    # By name: the most effects made by writes that have only a default identity.
    default_effects: dict[str, int] = field(default_factory=dict)
