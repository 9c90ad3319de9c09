"""Invariants: the user's own rules over a history."""

import inspect
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args, overload

from agentidem_otel.internal.errors import describe

from ..checks.findings import MAX_ATTEMPTS_LISTED
from ..model import Record
from ..report import InvariantResult, Outcome
from .history import History, Inconclusive

Per = Literal["run", "invocation", "identity"]
Check = Callable[[History], object]


@dataclass(frozen=True)
class Invariant:
    name: str
    check: Check
    per: Per = "run"
    # No missing span could undo a violation, so one seen over gaps still counts.
    monotonic: bool = False
    # It decides for itself what writes with no identity mean to it.
    handles_anonymous: bool = False
    about: str | None = None  # the write that a builder was given

    def __call__(self, history: History) -> object:
        return self.check(history)


@overload
def invariant(check: Check, /) -> Invariant: ...
@overload
def invariant(
    *, per: Per = "run", name: str | None = None, monotonic: bool = False
) -> Callable[[Check], Invariant]: ...
def invariant(
    check: Any = None, /, *, per: Per = "run", name: str | None = None, monotonic: bool = False
) -> Any:
    """Mark a function that takes a `History`, and asserts or returns a bool.

    Args:
        per: One history for each "run" (a fault case, else a trace), "invocation" or "identity".
        name: The name in reports; by default the function's.
        monotonic: No missing span could undo a violation, so it fails even over gaps.
    """
    if per not in get_args(Per):
        raise ValueError(f"per= is 'run', 'invocation' or 'identity', not {per!r}")

    def mark(function: Check) -> Invariant:
        lazy = inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function)
        if lazy or not callable(function):
            raise TypeError(f"an invariant is a plain function of a history, not {function!r}")
        return Invariant(
            name or getattr(function, "__name__", "invariant"), function, per, monotonic
        )

    return mark if check is None else mark(check)


def as_invariants(given: Iterable[Invariant | Check]) -> tuple[Invariant, ...]:
    return tuple(each if isinstance(each, Invariant) else invariant(each) for each in given)


def evaluate(rule: Invariant, history: History) -> tuple[Outcome, str]:
    outcome, message = _call(rule, history)
    if history.has_gaps and outcome == "passed":
        return "inconclusive", "it holds for the spans present, but some are missing"
    if history.has_gaps and outcome == "failed" and not rule.monotonic:
        return "inconclusive", f"spans are missing, and without them: {message}"
    return outcome, message


def _call(rule: Invariant, history: History) -> tuple[Outcome, str]:
    try:
        verdict = rule.check(history)
    except AssertionError as error:
        line = traceback.extract_tb(error.__traceback__)[-1].line
        return "failed", str(error) or line or "an assertion failed"
    except Inconclusive as error:
        return "inconclusive", str(error)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if type(error).__name__ == "Failed":  # pytest.fail
            return "failed", str(error)
        return "inconclusive", f"it raised {describe(error)}"
    if inspect.iscoroutine(verdict):
        verdict.close()
        return "inconclusive", "it returned a coroutine, which is never awaited"
    return ("passed", "") if verdict is None or verdict else ("failed", "it returned False")


@dataclass
class Tally:
    """One invariant's outcomes over many histories, with the first example of each."""

    failed: int = 0
    inconclusive: int = 0
    histories: int = 0
    example: tuple[int, str, str, list[str]] | None = None

    def add(self, outcome: Outcome, message: str, where: str, records: list[Record]) -> None:
        example = None
        if outcome != "passed":
            traces = sorted({record.trace_id for record in records})[:MAX_ATTEMPTS_LISTED]
            example = (int(outcome != "failed"), where, message, traces)
        self.merge(Tally(outcome == "failed", outcome == "inconclusive", 1, example))

    def merge(self, other: "Tally") -> None:
        self.failed += other.failed
        self.inconclusive += other.inconclusive
        self.histories += other.histories
        self.example = min(filter(None, (self.example, other.example)), default=None)

    def result(self, rule: Invariant, writes: set[str], *, evidence_lost: bool) -> InvariantResult:
        if self.example is None:
            if evidence_lost:
                message = "it holds for the spans present, but some are missing"
                return InvariantResult(name=rule.name, outcome="inconclusive", message=message)
            message = "" if self.histories else "there was nothing for it to check"
            if rule.about and rule.about not in writes:
                known = ", ".join(sorted(writes)[:10]) or "none"
                message = f"no write is named {rule.about}; the writes are: {known}"
            return InvariantResult(name=rule.name, outcome="passed", message=message)
        _, where, message, traces = self.example
        if self.histories > 1 and (rule.per != "identity" or self.failed > 1):
            number = self.failed or self.inconclusive
            message = f"{message} ({where}; {number:,} of {self.histories:,} histories)"
        outcome: Outcome = "failed" if self.failed else "inconclusive"
        return InvariantResult(name=rule.name, outcome=outcome, message=message, trace_ids=traces)
