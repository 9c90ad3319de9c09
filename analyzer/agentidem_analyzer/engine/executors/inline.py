"""The stages in this process and in memory: for small input, and for a test run's spans."""

from collections.abc import Iterable

from ...report import Report
from ..conclusion import after_reading, conclude, what_is_known
from ..invocations import reduce_invocations
from ..job import Job, Outbox, Summary
from ..writes import reduce_writes


def run_inline(job: Job, mapped: Iterable[tuple[Summary, Outbox]]) -> Report:
    summary, outboxes = Summary(), []
    for part, outbox in mapped:
        summary.merge(part)
        outboxes.append(outbox)
    overview = after_reading(job, summary)
    part, passed_on = reduce_invocations(
        job, overview, (outbox.invocations[0] for outbox in outboxes)
    )
    summary.merge(part)
    rows = (outbox.writes[0] for outbox in (*outboxes, passed_on))
    summary.merge(reduce_writes(job, what_is_known(summary), rows))
    return conclude(job, summary)
