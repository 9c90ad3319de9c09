"""What an invariant is, how it is called, and how its outcomes add up."""

import inspect
import traceback
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Set, ValuesView
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args, overload

from agentidem_otel.contract.canonical import digest
from agentidem_otel.contract.errors import describe

from ..checks.totals import Context
from ..model.records import Record
from ..model.report import MAX_ATTEMPTS_LISTED, InvariantResult, Outcome
from .history import History, Inconclusive

Per = Literal["run", "invocation", "identity"]
Check = Callable[[History], object]

_HOLDS_BUT_GAPS = "it holds for the spans present, but some are missing"


@dataclass(frozen=True, kw_only=True)
class Invariant:
    name: str
    check: Check
    per: Per = "run"
    # No missing span could undo a violation, so one seen over gaps still counts.
    monotonic: bool = False
    # It decides for itself what writes with no identity mean to it.
    handles_missing_identity: bool = False
    # The name of the write that a builder was given.
    operation: str | None = None
    # It holds for any identity that has at most one attempt which may have taken effect.
    only_counts_repeats: bool = False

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
        shown = name or getattr(function, "__name__", "invariant")
        return Invariant(name=str(shown), check=function, per=per, monotonic=monotonic)

    return mark if check is None else mark(check)


def as_invariants(given: Iterable[Invariant | Check]) -> tuple[Invariant, ...]:
    return tuple(each if isinstance(each, Invariant) else invariant(each) for each in given)


class Verdict(NamedTuple):
    outcome: Outcome
    message: str = ""


def evaluate(invariant: Invariant, history: History) -> Verdict:
    verdict = _call(invariant, history)
    if history.has_gaps and verdict.outcome == "passed":
        return Verdict("inconclusive", _HOLDS_BUT_GAPS)
    if history.has_gaps and verdict.outcome == "failed" and not invariant.monotonic:
        return Verdict("inconclusive", f"spans are missing, and without them: {verdict.message}")
    return verdict


def _call(invariant: Invariant, history: History) -> Verdict:
    try:
        return _verdict_of(invariant.check(history))
    except AssertionError as error:
        line = traceback.extract_tb(error.__traceback__)[-1].line
        return Verdict("failed", str(error) or line or "an assertion failed")
    except Inconclusive as error:
        return Verdict("inconclusive", str(error))
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if type(error).__name__ == "Failed":  # pytest.fail
            return Verdict("failed", str(error))
        return Verdict("inconclusive", f"it raised {describe(error)}")


def _verdict_of(returned: object) -> Verdict:
    """Python takes nearly any object as true, including one whose checks have not run yet."""
    if inspect.iscoroutine(returned):
        returned.close()  # or Python warns that it was never awaited
    if inspect.isawaitable(returned):
        return Verdict("inconclusive", "it returned a coroutine, which is never awaited")
    if isinstance(returned, Iterator | AsyncIterator):
        reason = "it returned a generator or an iterator, which is never run; wrap it in all(...)"
        return Verdict("inconclusive", reason)
    if callable(returned):
        return Verdict("inconclusive", "it returned a function, which is never called")
    if _holds_false(returned):
        return Verdict("failed", "it returned a collection with False in it")
    if returned is None or returned:
        return Verdict("passed")
    return Verdict("failed", "it returned False")


def _holds_false(value: object) -> bool:
    if isinstance(value, dict) and value and all(type(x) is bool for x in value.values()):
        return _holds_false(value.values())
    if isinstance(value, list | tuple | Set | ValuesView):
        return any(each is False or _holds_false(each) for each in value)
    return False


class _Example(NamedTuple):
    """A history that did not pass. The smallest is shown, so a failure comes first."""

    is_only_inconclusive: bool
    where: str
    message: str
    trace_ids: list[str]


@dataclass
class Tally:
    """One invariant's outcomes over many histories."""

    failed: int = 0
    inconclusive: int = 0
    histories: int = 0
    example: _Example | None = None
    # Of the spans of those that did not pass. It is a sum, so that their order does not matter.
    spans_hash: int = 0

    def add(self, verdict: Verdict, where: str, records: list[Record]) -> None:
        self.histories += 1
        if verdict.outcome == "passed":
            return
        failed = verdict.outcome == "failed"
        traces = sorted({record.trace_id for record in records})[:MAX_ATTEMPTS_LISTED]
        example = _Example(not failed, where, verdict.message, traces)
        self.spans_hash += sum(int(digest(x.trace_id + x.span_id)[:16], 16) for x in records)
        self.merge(Tally(failed=int(failed), inconclusive=int(not failed), example=example))

    def merge(self, other: "Tally") -> None:
        self.failed += other.failed
        self.inconclusive += other.inconclusive
        self.histories += other.histories
        self.spans_hash += other.spans_hash
        self.example = min(filter(None, (self.example, other.example)), default=None)

    def result(self, invariant: Invariant, context: Context) -> InvariantResult:
        name, example = invariant.name, self.example
        if example is not None:
            message = example.message
            if self.histories > 1 and (invariant.per != "identity" or self.failed > 1):
                number = self.failed or self.inconclusive
                message += f" ({example.where}; {number:,} of {self.histories:,} histories)"
            outcome: Outcome = "failed" if self.failed else "inconclusive"
            return InvariantResult(
                name=name,
                outcome=outcome,
                message=message,
                trace_ids=example.trace_ids,
                spans_hash=f"{self.spans_hash:x}",
            )
        if context.completeness.something_is_lost:
            return InvariantResult(name=name, outcome="inconclusive", message=_HOLDS_BUT_GAPS)
        message = "" if self.histories else "there was nothing for it to check"
        writes = context.write_names.all
        if invariant.operation and invariant.operation not in writes:
            known = ", ".join(sorted(writes)[:10]) or "none"
            message = f"no write is named {invariant.operation}; the writes are: {known}"
        return InvariantResult(name=name, outcome="passed", message=message)
