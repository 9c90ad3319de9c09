"""Which records make up each history, and running the invariants on one."""

from collections.abc import Iterator

from msgspec import Struct

from ..checks.grouping import across_scopes, group_by, is_about_a_write, write_key
from ..checks.invocation import Invocation, InvocationResult
from ..checks.ordering import in_causal_order
from ..checks.totals import Context
from ..dialects.overlap import without_other_views
from ..model.records import Execution, Record, Settings
from ..model.resends import in_order
from .evaluation import Invariant, Per, Tally, Verdict, evaluate
from .history import History


class HistoryPart(Struct, gc=False, array_like=True, kw_only=True):
    """What one invocation adds to one history. Parts with equal `per` and `key` belong together."""

    per: Per
    key: str
    records: list[Record]
    execution: Execution | None
    sealed: bool
    has_gaps: bool


def history_parts(
    invariants: tuple[Invariant, ...],
    invocation: Invocation,
    result: InvocationResult,
    settings: Settings,
) -> Iterator[HistoryPart]:
    for per in {invariant.per for invariant in invariants if not invariant.only_counts_repeats}:
        for key, records in _divide(per, invocation, result, settings).items():
            yield HistoryPart(
                per=per,
                key=key,
                records=records,
                execution=result.seal.outcome if result.seal else None,
                sealed=result.sealed,
                has_gaps=result.has_gaps,
            )


def _divide(
    per: Per, invocation: Invocation, result: InvocationResult, settings: Settings
) -> dict[str, list[Record]]:
    records = invocation.records
    if per == "invocation":
        if invocation.invocation_id:
            return {f"invocation {invocation.invocation_id}": records}
        return {f"trace {invocation.trace_id}": records}
    if per == "run":
        runs = group_by(records, lambda record: _run_key(record.run_id, record.trace_id))
        if result.seal:  # an invocation that did nothing is a history too
            runs.setdefault(_run_key(result.seal.run_id, result.seal.trace_id), [])
        return runs
    # One identity's history has all its operations, so that `never_after` can compare two names.
    relevant = (record for record in records if is_about_a_write(record) or record.identity_hash)
    return group_by(
        relevant, lambda record: "\0".join(write_key(record, settings, scope="")._replace(name=""))
    )


def _run_key(run_id: str, trace_id: str) -> str:
    return f"run {run_id}" if run_id else f"trace {trace_id}"


def check_history(
    invariants: tuple[Invariant, ...],
    parts: list[HistoryPart],
    context: Context,
    tallies: dict[int, Tally],
) -> None:
    """Run the invariants on one history, and add to `tallies`, which go by their positions."""
    per, where = parts[0].per, parts[0].key
    records = in_causal_order(in_order(record for part in parts for record in part.records))
    lacks_identity = False
    if per == "identity":
        # Any lost span may have had this identity.
        has_gaps = context.completeness.something_is_lost
        where = _identity_of(records)
        lacks_identity = not records[0].identity_hash
    else:
        unplaced = bool(context.completeness.unplaced_gaps)
        has_gaps = any(part.has_gaps or (unplaced and not part.sealed) for part in parts)
    history = History(records, context.settings, _succeeded(parts), has_gaps, context.known_tools)
    for position, invariant in enumerate(invariants):
        if invariant.per != per or invariant.only_counts_repeats:
            continue
        if lacks_identity and not invariant.handles_missing_identity:
            verdict = Verdict("inconclusive", f"{records[0].name} has no identity")
        else:
            verdict = evaluate(invariant, history)
        tallies.setdefault(position, Tally()).add(verdict, where, records)


def check_repeats(
    invariants: tuple[Invariant, ...],
    records: list[Record],
    plain_identities: int,
    context: Context,
    tallies: dict[int, Tally],
) -> None:
    """The same for those that only count repeats, given the writes that may have been repeated.

    A lost span could hide a repeat of any identity, which `Tally.result` allows for.
    """
    for position, invariant in enumerate(invariants):
        if not invariant.only_counts_repeats:
            continue
        tally = tallies.setdefault(position, Tally())
        tally.histories += plain_identities
        for group in across_scopes(records, context.settings):
            if group[0].name != invariant.operation:
                tally.histories += 1
                continue
            ordered = in_causal_order(without_other_views(in_order(group)))
            history = History(ordered, context.settings, tools=context.known_tools)
            verdict = evaluate(invariant, history)
            tally.add(verdict, _identity_of(ordered), ordered)


def _identity_of(records: list[Record]) -> str:
    return f"identity {records[0].identity or records[0].identity_hash}"


def _succeeded(parts: list[HistoryPart]) -> bool | None:
    """None if no seal says. A crash counts as a failure only if no other delivery finished."""
    executions = {part.execution for part in parts if part.execution}
    return executions - {"crashed"} == {"succeeded"} if executions else None
