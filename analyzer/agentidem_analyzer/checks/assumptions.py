"""What a verdict takes on trust, and what it leaves untried, as sentences for the report.

A sentence is made only where it applies to this input, and ends with what would remove it. It names
an operation and never an identity, so that there are few of them however large the input is.
"""

import shlex
from collections.abc import Iterator
from operator import attrgetter

from agentidem_otel import attributes as attr

from ..durations import spell
from ..model.records import Record, Settings, given_delivery_id
from .effects import BY_IDEMPOTENCE, BY_KEY, BY_METHOD, is_live
from .findings import plural, rule_for
from .grouping import LogicalWrite, group_by
from .trust import sure_lifetime_of

_MAX_NAMED = 5
_WHO_SAYS = {
    "": "you have said",
    "catalogue": "the catalogue says",
    "lookalike": "the service that it looks like does",
    "replay": "another of its replies has shown",
}
_IN_AN_INVOCATION = (
    "Make each call inside `with invocation(...)`. Another thread is inside only if it is given "
    "the context, as by executor.submit(contextvars.copy_context().run, function, ...)."
)


def of_write(write: LogicalWrite, settings: Settings) -> Iterator[str]:
    """What the count of one logical write's effects rests on, where that count is at most 1."""
    if write.bounds.most > 1:
        return  # there is a finding, and trust made no difference
    name = write.records[0].name
    for effect in write.effects:
        lifetime = spell(sure_lifetime_of(effect.attempts[0], settings.key_lifetime))
        facts = effect.attempts[0].request
        if facts and facts.call and effect.rests_on and not facts.call.declares_key:
            yield (
                f"{name} makes no effect besides {facts.name}, which its service deduplicated. "
                f"To check that, use {_way_to_check(settings)}."
            )
        if BY_KEY in effect.rests_on and facts and not facts.only_idempotent:
            yield (
                f"The service honours the key of {facts.name} for {lifetime}, as "
                f"{_WHO_SAYS[effect.attempts[0].key_basis]}. To check that, use "
                f"{_way_to_check(settings)}."
            )
        elif BY_KEY in effect.rests_on:
            yield (
                f"The key of {name} reaches its service, which honours it for {lifetime}. "
                f"To check that, give effect_id= or {_way_to_check(settings)}."
            )
        if effect.rests_on & {BY_IDEMPOTENCE, BY_METHOD}:
            why = "is idempotent" if facts and not facts.call else "is declared idempotent"
            yield (
                f"Repeating {name} does no harm, as it {why}. "
                f"To check that, use {_way_to_check(settings)}."
            )
    if write.bounds.most < len(write.effects):
        yield (
            f"No late effect of {name} followed a probe that was recorded as settled. Without "
            "settled=True, a probe lowers no count."
        )
    yield from _of_errors(write)


def _way_to_check(settings: Settings) -> str:
    return "--effects" if settings.under_test else "record_probe"


def _of_errors(write: LogicalWrite) -> Iterator[str]:
    has_acted = False
    for attempt in write.records:
        if attempt.basis == attr.OWN_ERROR and has_acted and not is_live(attempt):
            yield (
                f"{attempt.name} made no further effect when it was called again and its own code "
                f"raised {attempt.error}. Confirm that with failed_on=, or deny it with "
                "unknown_on=."
            )
        elif attempt.basis == attr.UNCLASSIFIED and write.bounds.least == 0:
            if attempt.error:
                yield (
                    f"{attempt.name} may have taken effect before it raised {attempt.error}, and "
                    "is taken not to be retried later. Classify that error with failed_on= or "
                    "unknown_on=."
                )
            else:
                yield (
                    f"{attempt.name} ended with no sign of whether it took effect, and is taken "
                    "not to be retried later. Give its status with annotate(status=...)."
                )
        has_acted = has_acted or is_live(attempt)


def of_resumed_delivery(write: Record) -> str:
    return (
        f"A redelivery that called {write.name} under a new identity went on with the rest of its "
        "work. `agentidem-otel test` shows whether an identity changes between deliveries."
    )


def of_key(records: list[Record]) -> Iterator[str]:
    """For writes that carry one key, under any name."""
    for same_run in group_by(
        filter(is_live, records), attrgetter("run_id", "environment")
    ).values():
        if len(names := sorted({record.name for record in same_run})) > 1:
            yield (
                f"One key is used by {' and '.join(names[:_MAX_NAMED])}, and their services are "
                "taken to allow that; Stripe does not. Make each key of the operation and the "
                "identity."
            )


def of_attempt(write: Record) -> Iterator[str]:
    """What is taken on trust of a write, whether or not it was repeated."""
    if write.identity is None and write.identity_hash:
        option = f"--write {rule_for(write.name)}" if write.layer else "identity="
        yield (
            f"Calls of {write.name} with different arguments are different writes, even if only a "
            "timestamp differs, unless a delivery id or an error ties them. Name what makes "
            f"two calls the same with {option}."
        )
        if not (write.invocation_id or write.delivery_id or write.foreign):
            yield (
                f"{write.name} ran outside any invocation, so no delivery id ties its calls. "
                f"{_IN_AN_INVOCATION}"
            )
    if write.per_invocation and not given_delivery_id(write):
        yield (
            f"Each invocation that calls {write.name} is new work, and none a redelivery. "
            "Give invocation(delivery_id=...) to have them compared."
        )
    if write.is_a_guess:
        yield (
            f"Each span named {write.name} is one call of it, though nothing says that it is a "
            "tool's. Put @write on the function to be sure."
        )
    if write.stands_for:
        yield (
            f"The tool {write.stands_for} makes its effect through {write.name}, and no other way. "
            f'If so, @write(name="{write.stands_for}") says it; if not, add a second @write.'
        )


def of_harmless(name: str) -> str:
    return (
        f"Repeats of {name} mean nothing, as it is declared harmless. To have them judged, remove "
        "that declaration."
    )


def of_grace(settings: Settings, *, writes: int, invocations: int, length: int) -> Iterator[str]:
    """`length` is how long the export is, and the counts are of what `--grace` excused."""
    excused = []
    if writes:
        excused.append(f"a gap of {plural(writes, 'write')}")
    if invocations:
        excused.append(plural(invocations, "incomplete invocation"))
    if not excused:
        return
    where = "near the export's edges"
    if 2 * settings.grace >= length:
        where = f"anywhere in the export, which is only {spell(length)} long"
    yield (
        f"--grace {spell(settings.grace)} excused {' and '.join(excused)} {where}. What is missing "
        "is taken to hold no repeat; a shorter --grace would report it."
    )


UNSEALED = (
    "No span was lost, though nothing proves it. Run each delivery in `with invocation(...)`; "
    "--require-sealed insists on that."
)
PARTLY_SEALED = (
    "No span was lost, though only some calls were in an invocation that counted them. Export "
    f"from the start of the process. {_IN_AN_INVOCATION}"
)


def of_guessed_read(request: Record) -> str:
    return (
        f"{request.name} changes nothing, as its name suggests. Confirm that with --read "
        f"{shlex.quote(request.name)}, or deny it with --write."
    )


def of_unjudged_repeat(request: Record) -> str:
    return (
        f"{request.name} was repeated outside any @write, and was not judged. If it makes an "
        f"effect, add --write {shlex.quote(request.name)}."
    )


def of_unseen_retries(writes: set[str], settings: Settings) -> Iterator[str]:
    """For the writes that were not seen to send any request."""
    if settings.under_test:  # one each, so that those of different runs coincide
        groups = [[name] for name in sorted(writes)]
    else:
        groups = [sorted(writes)] if writes else []
    hooks = "" if settings.under_test else ", or the client hooks if it uses HTTP or SMTP,"
    for names in groups:
        yield (
            f"A retry inside the body of {_listed(names)} would leave no span, as no request of it "
            f"was seen. Only {_way_to_check(settings)}{hooks} would show it."
        )


def not_covered(settings: Settings, *, writes: set[str], tools_without_rule: set[str]) -> list[str]:
    sentences = list(of_unseen_retries(writes, settings))
    if tools_without_rule:
        sentences.append(
            f"Repeats of {_listed(sorted(tools_without_rule))} were not looked for, as no rule "
            "says which tools write. Add --write TOOL:FIELD, or a rule in agentidem.toml."
        )
    if settings.per_trace:
        sentences.append("Repeats in different traces were not compared. Drop --scope trace.")
    if settings.window is not None:
        sentences.append(
            f"Repeats more than {spell(settings.window)} apart were not compared. Drop --window."
        )
    return sentences


def _listed(names: list[str]) -> str:
    if len(names) > _MAX_NAMED:
        return f"{', '.join(names[:_MAX_NAMED])} or {len(names) - _MAX_NAMED:,} more"
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
