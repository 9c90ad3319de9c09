"""What one run's verdict takes on trust and leaves untried: the analysis's sentences, and ours."""

from collections.abc import Iterator

from agentidem_otel import attributes as attr

from ...checks import assumptions as sentences
from ...checks.grouping import logical_writes
from ...model.records import Record, Settings
from ...model.report import Finding, Report
from ...targets.runs import RunRecord
from .ground_truth import READ_AN_EMPTY_SANDBOX, GroundTruth

_IDLE_JOBS = (
    "The background jobs that outlived the agent were idle, and made no write later. "
    "End them before it returns to be sure."
)
_REPEAT_IN_BASELINE = (
    "The items that --effects returned more than once with no fault are different effects. "
    "Have it return items that tell them apart."
)
_ONLY_WITNESSED = (
    "No span shows the effects that --effects lists, so they were tried with a second delivery, "
    "but not with a lost reply, a crash or a race. Those need a request or a @write."
)
_LEASE = (
    "The second of two concurrent deliveries made no write, but the first was never held up "
    "until its lock, lease or visibility timeout ran out. Give --hold a duration longer than yours."
)


def assumptions(
    analysis: Report,
    run: RunRecord,
    records: list[Record],
    findings: list[Finding],
    settings: Settings,
    truth: GroundTruth | None,
) -> list[str]:
    moot: set[str] = set()
    if truth is not None:
        checked = [record for record in records if record.name in truth.checked]
        for write in logical_writes(checked, settings):
            moot.update(sentences.of_write(write, settings))
    found = [*_of_a_command(run), *(each for each in analysis.assumptions if each not in moot)]
    if truth is not None and truth.trusts_a_repeat():
        found.append(_REPEAT_IN_BASELINE)
    if truth is not None and truth.error:
        found.append(
            f"Before a run, {truth.error}. The sandbox is taken to have been empty then, and "
            f"settles no doubt. {READ_AN_EMPTY_SANDBOX}"
        )
    is_settled = all(each.code != "unsettled_work" for each in findings)
    if is_settled and any(delivery.jobs_left for delivery in run.deliveries):
        found.append(_IDLE_JOBS)
    for each in findings:
        if each.code == "lost_write" and not settings.exactly_once:
            found.append(
                f"It is acceptable that a fault can leave {each.operation or 'a write'} undone. "
                "--exactly-once makes that an error."
            )
    return found


def _of_a_command(run: RunRecord) -> Iterator[str]:
    if run.relay is None:
        return
    if run.races and run.races[0].error:
        yield (
            f"When the second of two concurrent deliveries {run.races[0].error}, it had been "
            "turned away by a lock, and had not failed by chance. Run that case again to be sure."
        )
    if run.relay.workers:
        yield (
            f"After {run.relay.workers.settle:g} s of quiet, nothing more would have been sent. "
            "Raise --settle if a retry or a redelivery can take longer."
        )


def not_covered(
    analysis: Report,
    run: RunRecord,
    records: list[Record],
    settings: Settings,
    truth: GroundTruth | None,
) -> list[str]:
    writes = [record for record in records if record.kind == attr.WRITE]
    names = {write.name for write in writes}
    found = list(analysis.not_covered)
    if truth is not None:
        about_writes = list(sentences.of_unseen_retries(names, settings))
        found = [each for each in found if each not in about_writes]
        found += [
            f"--effects could not confirm {name}. Have it return one item for each effect of "
            "every write, and empty the sandbox with --reset."
            for name in sorted(names - truth.checked)
        ]
        is_faulted = bool(writes) or run.world.has_changed
        if truth.baseline_sandbox is None and truth.sandbox.made and not is_faulted:
            found.append(_ONLY_WITNESSED)
    only_one_wrote = len({write.invocation_id for write in writes}) == 1
    if run.races and not run.races[0].held_for and only_one_wrote:
        found.append(_LEASE)
    return found
