"""One reading: all that is new in the inputs is judged with what is remembered, and saved."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import replace
from itertools import chain
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from msgspec import structs

from agentidem_otel.catalogue.config import Columns

from ..checks.whole import Conclusion, check_input, check_whole, unreadable
from ..dialects.survey import survey
from ..engine import compiled
from ..engine.dispatch import cores
from ..engine.job import Job
from ..engine.rows import ONE_FOR_EACH_GROUP
from ..invariants.versions import files_opened, version_of
from ..model.records import Problem, Span
from ..readers.problems import PAGE_IS_MISSING
from ..readers.sources.files import InputFile, Query
from . import database
from .batches import Batch
from .database import now
from .drafts import Basis
from .files import Files, Following
from .findings import AT_ONCE, NEVER, WHOLE, Findings, Found, Moment
from .groups import Groups, context_in, digest_of, forget_groups, options_of
from .helper import Helper
from .layouts import Layouts
from .ledgers import Ledgers
from .memory import Memory, lesson_of
from .queries import Queries
from .reading import Reading, batches_in
from .writer import Writer, for_writing

# However short the grace, a writer gets this long to finish a line, and a store to show a span.
_LEAST_WAIT = 60_000_000
# A commit waits for the disk, so several batches share one.
_SECONDS_IN_A_TRANSACTION = 1
_OPENED = "opened "


@contextmanager
def open_state(path: Path, job: Job, *, grace: int, retain: int) -> Iterator["State"]:
    with for_writing(path) as writer, closing((following := Following()).held):
        yield State(writer, following, job, grace=grace, retain=retain)


class State:
    def __init__(
        self, writer: Writer, following: Following, job: Job, *, grace: int, retain: int
    ) -> None:
        connection, self.guarded, self._following = writer.database, writer.guarded, following
        self.path, self.database, self.grace, self.retain = writer.path, connection, grace, retain
        self.job = replace(
            job,
            # With any grace, the map stage notes the times of all spans.
            settings=structs.replace(job.settings, grace=1),
            partitions=ONE_FOR_EACH_GROUP,
            compiled=compiled.is_available(),
        )
        self.memory = Memory.load(connection)
        self._last_whole = now()
        self._invariants = version_of(job.invariants)
        with self.transaction():
            self._layouts = Layouts(connection)
            self._note_changed_files()
        self.findings = Findings(connection, self.memory, options_of(self.job, self._invariants))
        # With `--scope trace` nothing is compared across traces, so a lost trace does not matter.
        gaps_matter = not job.settings.per_trace
        self._ledgers = Ledgers(connection, self.memory, self.findings, gaps_matter)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """If it fails, the memory is as it was too."""
        before = database.packed(self.memory)
        try:
            with self.guarded(), database.transaction(self.database):
                yield
                if database.packed(self.memory) != before:
                    self.memory.save(self.database)
        except BaseException:
            for name, value in structs.asdict(database.unpacked(before, Memory)).items():
                setattr(self.memory, name, value)
            raise

    def read(
        self,
        inputs: list[str | InputFile | Query],
        spans: list[Span],
        columns: Columns | None,
        *,
        after_each_commit: Callable[[], None] = lambda: None,
        pause: int = 0,
        jobs: int | None = None,
    ) -> Reading:
        """`pause` is how long an error waits if another process's spans could overturn it."""
        memory = self.memory
        with self.transaction():
            self._note_rules()
            self._ledgers.note_options()
            memory.forgotten_before = max(memory.forgotten_before, memory.newest - self.retain)
        reading = Reading(
            began=now(),
            newest_before=memory.newest,
            counted_before=copy(memory.counted),
            unsealed_before=memory.unsealed,
        )
        oldest_doubt = min(self._waiting()[1], default=None)
        # The rest of an invocation may be in the next file. So no grace runs out until all is read.
        self.findings.ripe_until, self.findings.overturned_until = AT_ONCE, 0
        if pause:
            self.findings.shaky_since = Moment(NEVER, reading.began - max(0, self.grace - pause))
        patience = max(0, _LEAST_WAIT - self.grace)
        helper = Helper(self.job, self._basis, may_start=(jobs or cores()) > 1)
        files = Files(self.database, self.findings, self.job, self._following, helper, patience)
        overlap = max(self.grace, _LEAST_WAIT)
        queries = Queries(self.database, memory, self.job, overlap, oldest_doubt)
        in_memory = [Batch.of_spans(self.job, spans, reading.began)] if spans else []
        ours = database.own_files(self.path)
        batches = chain(in_memory, batches_in(inputs, columns, files, queries, reading, ours))
        with closing(helper):
            for first in batches:
                self._add_for_a_while(chain([first], batches), reading)
                after_each_commit()
        while self._judge_stale(reading):
            after_each_commit()
        if reading.is_whole:
            self._last_whole = reading.began
        # An input that stays unreadable must not silence the doubts about the others for good.
        if reading.is_whole or reading.began > self._last_whole + overlap:
            self._finish(files, reading)
            # As long as an error would, a retraction waits for the spans that could undo it.
            wait = min(pause, self.grace)
            self.findings.overturned_until = reading.began - wait if wait else NEVER
        return reading

    def _basis(self) -> Basis:
        return Basis(context_in(self.memory, self.job), self.memory.newest, self._layouts.present)

    def _add_for_a_while(self, batches: Iterator[Batch], reading: Reading) -> None:
        with self.transaction():
            deadline = time.monotonic() + _SECONDS_IN_A_TRANSACTION
            for batch in batches:
                self._add(batch, reading)
                batch.remember()
                if time.monotonic() > deadline:
                    break

    def _add(self, batch: Batch, reading: Reading) -> None:
        memory, totals = self.memory, batch.summary.totals
        memory.newest = max(memory.newest, batch.newest, batch.drafts.time)
        memory.counted.spans += totals.counted.spans
        memory.learn(lesson_of(totals))
        reading.seen.note_period(totals.input.period)
        since = Moment(reading.newest_before, min(batch.written, reading.began))
        groups = self._groups(reading)
        groups.add(batch.drafts, batch.drafted_under)
        self._judge(groups, since)
        ledgers, totals.input.ledgers = totals.input.ledgers, {}
        for key, ranges in ledgers.items():
            self._ledgers.add(key, ranges, since)
        context = context_in(memory, self.job)
        for damage in check_input(totals, batch.problems, context).findings:
            self.findings.replace(f"input {digest_of(damage.message)}", [Found(damage, AT_ONCE)])
        for file, _, state in batch.summary.splits_read:
            memory.pages |= state.pages
            memory.pages_needed |= dict.fromkeys(state.pages_needed, file.name)
        if not (memory.has_tool_spans or memory.write_names.all or self.job.tool_rules):
            catalogue = self.job.settings.catalogue
            memory.has_tool_spans = bool(survey(batch.spans(), catalogue, to_the_first=True))

    def _groups(self, reading: Reading) -> Groups:
        oldest = reading.newest_before - self.retain
        return Groups(self.database, self._layouts, self.memory, self.findings, self.job, oldest)

    def _judge(self, groups: Groups, since: Moment) -> None:
        """Notes each file that an invariant opens, such as a list of what is allowed."""
        with files_opened(self.job.invariants) as paths:
            groups.judge(since)
        for path in map(quote, paths):  # a name need not be valid text
            self.memory.judged_under.setdefault(_OPENED + path, _stamp(path))

    def _note_changed_files(self) -> None:
        """A change to a file that an invariant has opened counts as an edit of the invariant."""
        under = self.memory.judged_under
        opened = [key for key in under if key.startswith(_OPENED)]
        if any(under[key] != _stamp(key.removeprefix(_OPENED)) for key in opened):
            under["files changed"] = str(now())
            for key in opened:
                del under[key]
        self._invariants += under.get("files changed", "")

    def _judge_stale(self, reading: Reading) -> bool:
        """Whether there were any. With no batch to judge, this also notices changed options."""
        with self.transaction():
            groups = self._groups(reading)
            groups.add_stale()
            self._judge(groups, Moment(reading.newest_before, reading.began))
            return groups.has_stale()

    def _finish(self, files: Files, reading: Reading) -> None:
        """Everything has been read, so graces can run out, and the oldest can be forgotten."""
        memory, forget_before = self.memory, self.memory.newest - self.retain
        self.findings.ripe_until = Moment(memory.newest - self.grace, reading.began - self.grace)
        with self.transaction():
            self._judge_whole(Moment(memory.newest, reading.began))
            self._ledgers.judge(forget_before)
            self.findings.find_heirs()
            self.findings.forget(forget_before)
            memory.forgotten_before = max(memory.forgotten_before, forget_before)
            memory.has_forgotten |= forget_groups(self.database, forget_before)
            reading.gone = files.finish()
        with self.guarded():
            database.give_back_space(self.database)

    def _note_rules(self) -> None:
        """Other rules, or other invariants, have a use for other spans. So all is read again."""
        memory, job = self.memory, self.job
        entries = job.settings.catalogue.own  # one may say that a request writes
        # Stored digests were made of checked rules that had no `guess`.
        tool_rules = {
            name: {key: value for key, value in vars(rule).items() if value or key != "guess"}
            for name, rule in job.tool_rules.items()
        }
        rules = digest_of([tool_rules, job.attributes, job.needs_histories, *entries])
        if memory.note_change("rules", rules):
            memory.rules_changed_at = memory.newest
            Files.start_again(self.database)
            Queries.start_again(self.database, memory)
        elif (memory.rules_changed_at or 0) < memory.newest - self.retain:
            memory.rules_changed_at = None
        memory.judged_under["invariants"] = self._invariants

    def conclusion(self) -> Conclusion:
        # A tool may not have been called yet, so its absence alone is no mistake.
        rules = {k: replace(x, from_command_line=False) for k, x in self.job.tool_rules.items()}
        memory, job = self.memory, replace(self.job, tool_rules=rules)
        conclusion = check_whole(
            memory.totals(), context_in(memory, job), lambda: memory.has_tool_spans
        )
        if not conclusion.notes:  # then no write is only a quiet time, and not a missing rule
            conclusion.findings = [x for x in conclusion.findings if x.code != "no_writes"]
        return conclusion

    def _judge_whole(self, since: Moment) -> None:
        memory = self.memory
        # The finding of --require-sealed, which names no operation, grows with each unsealed trace.
        found = [
            Found(x, since, number=0 if x.operation or x.code == "no_writes" else memory.unsealed)
            for x in self.conclusion().findings
        ]
        lacking = {name for page, name in memory.pages_needed.items() if page not in memory.pages}
        found += (Found(unreadable(Problem(x, "", PAGE_IS_MISSING)), since) for x in lacking)
        self.findings.replace(WHOLE, found)

    def _waiting(self) -> tuple[int, list[int]]:
        """How many doubts are within their grace, and when the spans of the oldest began."""
        (number, began), gaps = self.findings.waiting(), list(self._ledgers.waiting())
        return number + len(gaps), gaps + ([began] if began else [])

    @property
    def doubts_waiting(self) -> int:
        return self._waiting()[0]


def _stamp(quoted: str) -> str:
    try:
        return database.signature(os.stat(unquote_to_bytes(quoted)))  # noqa: PTH116
    except (OSError, ValueError):
        return ""
