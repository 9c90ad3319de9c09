"""Judging a batch as if nothing were stored, which another process can do.

Nearly every group of a backlog is new and has no finding, so its *draft* is saved as it is. Where
one meets something that is stored, or was made under a context that has changed since, it is
*opened*: its parts are judged as any others are, and so are those of each group that it sent to.
"""

from collections import defaultdict
from typing import NamedTuple

from msgspec import Struct, field

from ..checks.totals import Context
from ..checks.write import needs_every_write
from ..engine.job import Job
from ..engine.reducing import reduce
from ..engine.rows import Stage, decode_rows
from .database import hash_of, packed, unpacked
from .judging import (
    INVOCATIONS,
    TRACES,
    WRITES,
    Counted,
    Incoming,
    Part,
    StoredGroup,
    counted_in,
    is_plain,
    is_sensitive,
    nothing_incoming,
    sent_by,
    writes_in,
)
from .memory import lesson_of


class Basis(NamedTuple):
    """What a draft is made under."""

    context: Context
    # As the memory has it.
    newest: int
    layout: int


class Share(Struct, array_like=True, frozen=True, gc=False):
    """What one group adds to the memory."""

    counted: Counted = Counted()
    lesson: bytes = b""
    writes: tuple[str, ...] = ()


class Draft(Struct, array_like=True, gc=False):
    """These three are columns of its row."""

    hash: int
    is_sensitive: bool
    content: bytes
    # Its place in `Drafts.shares`, as there are few that differ.
    share: int


class Drafts(Struct):
    """All the rows of a batch."""

    # Those that are yet to be judged.
    incoming: Incoming = field(default_factory=nothing_incoming)
    by_stage: dict[Stage, dict[str, Draft]] = field(default_factory=lambda: {x: {} for x in Stage})
    shares: list[Share] = []
    # That of each draft's parts.
    time: int = 0

    def open(self, stage: Stage, key: str) -> dict[str, bytes | None]:
        """Gives the rows that have come for a group, which has no draft from now on."""
        if draft := self.by_stage[stage].pop(key, None):
            stored = unpacked(draft.content, StoredGroup)
            self.incoming[stage][key] = {x: part.rows for x, part in stored.parts.items()}
            for target in stored.sent_to:
                del self.open(*target)[f"{stage} {key}"]
        return self.incoming[stage].setdefault(key, {})

    def open_outdated(self, stage: Stage, made_under: Context, context: Context) -> None:
        drafts, outdated = self.by_stage[stage], []
        if stage is TRACES and made_under.tools != context.tools:
            outdated = [key for key, draft in drafts.items() if draft.is_sensitive]
        elif stage not in (TRACES, INVOCATIONS) and needs_every_write(context):
            outdated = list(drafts)
        for key in outdated:
            self.open(stage, key)


def drafts_of(incoming: Incoming, job: Job, basis: Basis) -> Drafts:
    """No invariant is run here, and a group that has a finding gets no draft."""
    drafts, (context, time, layout) = Drafts(time=basis.newest), basis
    shares: defaultdict[Share, int] = defaultdict(lambda: len(shares))
    every_write, nothing = needs_every_write(context), shares[Share()]
    for stage in Stage:
        name, made, left = stage.value, drafts.by_stage[stage], drafts.incoming[stage]
        for key, sent_here in incoming[stage].items():
            parts = {sender: Part(time, rows) for sender, rows in sent_here.items() if rows}
            rows = list(decode_rows(stage, filter(None, sent_here.values())))
            stored, share, sensitive = StoredGroup(parts, layout=layout), nothing, False
            if not is_plain(stage, rows, needs_every_write=every_write):
                is_early = stage is TRACES or stage is INVOCATIONS
                summary, outbox = reduce(job, stage, context, rows) if is_early else (None, None)
                if not (summary and outbox) or summary.totals.findings:
                    left[key] = sent_here
                    continue
                sent, owner = sent_by(outbox), f"{name} {key}"
                for (later, its_key), encoded in sent.items():
                    incoming[later].setdefault(its_key, {})[owner] = encoded
                stored.sent_to, stored.counted = list(sent), counted_in(summary.totals)
                lesson = lesson_of(summary.totals) if stage is TRACES else b""
                share, sensitive = shares[Share(stored.counted, lesson)], is_sensitive(stage, rows)
            elif stage is WRITES:
                writes = [x for each in rows for x in writes_in(each, job.settings)]
                share = shares[Share(writes=tuple(writes))] if writes else nothing
            made[key] = Draft(hash_of(name, key), sensitive, packed(stored), share)
    drafts.shares = list(shares)
    return drafts
