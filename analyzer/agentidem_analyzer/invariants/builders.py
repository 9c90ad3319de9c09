"""Ready-made invariants. They count effects, not spans."""

from collections.abc import Callable
from dataclasses import replace

from agentidem_otel import attributes as attr

from ..checks.findings import label
from .evaluation import Check, Invariant, Per
from .history import History, Inconclusive, writes_in


def _require(condition: bool, message: str) -> None:
    if not condition:  # not `assert`, which -O removes
        raise AssertionError(message)


def at_most_once(operation: str, *, name: str | None = None) -> Invariant:
    """`operation` takes effect at most once for each identity, across traces."""

    def check(history: History) -> None:
        doubt = None
        for write in writes_in(history, operation):
            least, most = write.bounds
            first = write.records[0]
            if most > 1 and not first.identity_hash:
                doubt = f"{operation} has no identity, so its {most} effects cannot be compared"
            elif most > 1:
                _require(least <= 1, f"{label(first)} took effect {least} times")
                doubt = f"{label(first)} may have taken effect {most} times"
        if doubt:
            raise Inconclusive(doubt)

    made = _for_each_identity(name or f"at_most_once({operation})", check, operation)
    return replace(made, only_counts_repeats=True)


def exactly_once(
    operation: str,
    *,
    when: Callable[[History], bool] | None = None,
    per: Per = "run",
    name: str | None = None,
) -> Invariant:
    """`operation` takes effect once in each history to which `when` applies.

    A failed execution may have no effect; it still may not have two.
    """

    def check(history: History) -> None:
        if when is not None and not when(history):
            return
        count = history.effect_count(operation)
        _require(count.least <= 1, f"{operation} took effect {count.least} times")
        if count.most > 1 or (count.least < count.most and history.succeeded is not False):
            raise Inconclusive(f"{operation} took effect {count.least} to {count.most} times")
        if count.most == 0 and history.succeeded is not False:
            if history.succeeded is None:
                raise Inconclusive(
                    f"{operation} never took effect, and no seal says it should have"
                )
            if history.has_gaps:
                raise Inconclusive(f"{operation} is not among the spans, but some are missing")
            raise AssertionError(f"execution succeeded, but {operation} never took effect")

    return Invariant(
        name=name or f"exactly_once({operation})",
        check=check,
        per=per,
        monotonic=True,
        operation=operation,
    )


def never_after(operation: str, after: str, *, name: str | None = None) -> Invariant:
    """`operation` never takes effect once `after` has, for the same identity, across traces."""

    def check(history: History) -> None:
        stops = [step for step in history.writes(after) if step.status != attr.FAILED]
        may_stop = min((step.start_us for step in stops), default=None)
        stopped = min((s.end_us for s in stops if s.status == attr.SUCCESS), default=None)
        doubt = None
        for write in writes_in(history, operation):
            for effect in write.effects:
                first = effect.attempts[0]
                if stopped is not None and effect.confirmed and first.identity_hash:
                    late = all(attempt.start >= stopped for attempt in effect.attempts)
                    _require(not late, f"{label(first)} took effect after {after}")
                confirmations = [a.end for a in effect.attempts if a.status == attr.SUCCESS]
                done = min(confirmations, default=max(a.end for a in effect.attempts))
                # An attempt whose outcome is unknown can land at any later time.
                may_land_later = not effect.confirmed and write.bounds.least < write.bounds.most
                if may_stop is not None and (done > may_stop or may_land_later):
                    doubt = f"{label(first)} may have taken effect after {after}"
        for step in (*stops, *history.writes(operation)):
            if step.identity is None and step.status != attr.FAILED:
                doubt = f"{step.name} needs an identity= that it shares with the other write"
        if doubt:
            raise Inconclusive(doubt)

    return _for_each_identity(name or f"never_after({operation}, {after})", check, operation)


def _for_each_identity(name: str, check: Check, operation: str) -> Invariant:
    return Invariant(
        name=name,
        check=check,
        per="identity",
        monotonic=True,
        handles_missing_identity=True,
        operation=operation,
    )
