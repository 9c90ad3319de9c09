"""One reading: all that is new in the inputs is judged with what is remembered, and saved."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from sqlite3 import Connection

from msgspec import structs

from agentidem_otel.tools.config import Columns

from ..checks.findings import in_report_order, plural
from ..checks.totals import Counted, InputTotals
from ..checks.whole import Conclusion, check_input, check_whole, unreadable
from ..dialects.survey import survey
from ..durations import spell
from ..engine import compiled
from ..engine.job import Job
from ..engine.rows import ONE_FOR_EACH_GROUP
from ..errors import InputError, NothingThere
from ..model import Problem, Span
from ..readers.problems import PAGE_IS_MISSING
from ..readers.sources.files import InputFile, Query, is_on_disk, opened
from ..report import About, Counts, Evidence, Finding, InvariantResult, Report
from . import breaches, database
from .batches import Batch
from .database import now
from .files import Files, files_named
from .findings import AT_ONCE, Findings, Found, Moment, News
from .groups import Groups, context_in, digest_of, forget_groups
from .ledgers import Ledgers
from .memory import Memory
from .queries import Queries, Store, name_of

# However short the grace, a writer gets this long to finish a line, and a store to show a span.
_LEAST_WAIT = 60_000_000
# A commit waits for the disk, so several batches share one.
_SECONDS_IN_A_TRANSACTION = 1


@dataclass(kw_only=True)
class Reading:
    """How one went."""

    began: int
    # What the state had counted until then.
    newest_before: int
    counted_before: Counted
    unsealed_before: int
    inputs: list[str] = field(default_factory=list)
    seen: InputTotals = field(default_factory=InputTotals)
    # Why an input had no spans, and why one could not be read.
    empty: list[str] = field(default_factory=list)
    errors: list[InputError] = field(default_factory=list)


@contextmanager
def open_state(path: Path, job: Job, *, grace: int, retain: int) -> Iterator["State"]:
    with database.for_writing(path) as connection:
        yield State(path, connection, job, grace=grace, retain=retain)


class State:
    def __init__(
        self, path: Path, connection: Connection, job: Job, *, grace: int, retain: int
    ) -> None:
        self.path, self.database, self.grace, self.retain = path, connection, grace, retain
        self._job = replace(
            job,
            # With any grace, the map stage notes the times of all spans.
            settings=structs.replace(job.settings, grace=1),
            # A tool may not have been called yet, so its absence alone is no mistake.
            tool_rules={k: replace(x, from_command_line=False) for k, x in job.tool_rules.items()},
            partitions=ONE_FOR_EACH_GROUP,
            compiled=compiled.is_available(),
        )
        self.memory = Memory.load(connection)
        self.findings = Findings(connection, self.memory)
        self._ledgers = Ledgers(connection, self.memory, self.findings)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """If it fails, the memory is as it was too."""
        before = database.packed(self.memory)
        try:
            with database.explained(self.path), database.transaction(self.database):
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
        after_each_commit: Callable[[], None] = lambda: None,
    ) -> Reading:
        memory = self.memory
        reading = Reading(
            began=now(),
            newest_before=memory.newest,
            counted_before=copy(memory.counted),
            unsealed_before=memory.unsealed,
        )
        oldest_doubt = min(self._waiting()[1], default=None)
        # The rest of an invocation may be in the next file. So no grace runs out until all is read.
        self.findings.ripe_until = AT_ONCE
        files = Files(self.database, self.findings, self._job, max(0, _LEAST_WAIT - self.grace))
        overlap = max(self.grace, _LEAST_WAIT)
        queries = Queries(self.database, memory, self._job, overlap, oldest_doubt)
        batches = self._batches(inputs, spans, columns, files, queries, reading)
        for first in batches:
            with self.transaction():
                deadline = time.monotonic() + _SECONDS_IN_A_TRANSACTION
                for batch in chain([first], batches):
                    self._add(batch, reading)
                    batch.remember()
                    if time.monotonic() > deadline:
                        break
            after_each_commit()
        while self._judge_stale(reading):
            after_each_commit()
        if not reading.errors:
            self._finish(files, reading)
        return reading

    def _batches(
        self,
        inputs: list[str | InputFile | Query],
        spans: list[Span],
        columns: Columns | None,
        files: Files,
        queries: Queries,
        reading: Reading,
    ) -> Iterator[Batch]:
        if spans:
            yield Batch.of_spans(self._job, spans, reading.began)
        listed: dict[str, InputFile] = {}
        for each in inputs:
            with _noting_failure(reading):
                if isinstance(each, Store):
                    reading.inputs.append(name_of(each))
                    yield from queries.batches(each, columns)
                elif isinstance(each, str) and is_on_disk(each):
                    reading.inputs.append(each)
                    listed |= {x.location: replace(x, columns=columns) for x in files_named(each)}
                else:
                    with opened([each], columns) as others:
                        reading.inputs += (file.name for file in others)
                        for file in files.changed(others):
                            yield from files.batches(file)
        ours = database.own_files(self.path)
        for file in files.changed([x for x in listed.values() if x.location not in ours]):
            with _noting_failure(reading):
                yield from files.batches(file)

    def _add(self, batch: Batch, reading: Reading) -> None:
        memory, totals = self.memory, batch.summary.totals
        memory.newest = max(memory.newest, min(max(totals.input.end_times, default=0), now()))
        memory.counted.spans += totals.counted.spans
        memory.learn(totals)
        reading.seen.note_period(totals.input.period)
        since = Moment(reading.newest_before, min(batch.written, reading.began))
        groups = self._groups(reading)
        groups.add(batch.outbox)
        groups.judge(since)
        ledgers, totals.input.ledgers = totals.input.ledgers, {}
        for key, ranges in () if self._job.settings.per_trace else ledgers.items():
            self._ledgers.add(key, ranges, since)
        context = context_in(memory, self._job)
        for damage in check_input(totals, batch.problems, context).findings:
            self.findings.replace(f"input {digest_of(damage.message)}", [Found(damage, AT_ONCE)])
        for file, _, state in batch.summary.splits_read:
            memory.pages |= state.pages
            memory.pages_needed |= dict.fromkeys(state.pages_needed, file.name)
        if not (memory.has_tool_spans or memory.write_names.all or self._job.tool_rules):
            memory.has_tool_spans = any(survey([span]) for span in batch.spans())

    def _groups(self, reading: Reading) -> Groups:
        forget_before = reading.newest_before - self.retain
        return Groups(self.database, self.memory, self.findings, self._job, forget_before)

    def _judge_stale(self, reading: Reading) -> bool:
        """Whether there were any. With no batch to judge, this also notices changed options."""
        with self.transaction():
            groups = self._groups(reading)
            groups.add_stale()
            groups.judge(Moment(reading.newest_before, reading.began))
            return groups.has_stale()

    def _finish(self, files: Files, reading: Reading) -> None:
        """Everything has been read, so graces can run out, and the oldest can be forgotten."""
        memory, forget_before = self.memory, self.memory.newest - self.retain
        self.findings.ripe_until = Moment(memory.newest - self.grace, reading.began - self.grace)
        with self.transaction():
            self._note_rules(forget_before)
            self._judge_whole(Moment(memory.newest, reading.began))
            self._ledgers.judge(forget_before)
            self.findings.forget(forget_before)
            memory.has_forgotten |= forget_groups(self.database, forget_before)
            files.forget_those_gone()
        with database.explained(self.path):
            database.give_back_space(self.database)

    def _note_rules(self, forget_before: int) -> None:
        memory, rules = self.memory, digest_of(self._job.tool_rules)
        if memory.judged_under.get("rules", rules) != rules:
            memory.rules_changed_at = memory.newest
        elif (memory.rules_changed_at or 0) < forget_before:
            memory.rules_changed_at = None
        memory.judged_under["rules"] = rules

    def _conclusion(self) -> Conclusion:
        memory = self.memory
        conclusion = check_whole(
            memory.totals(), context_in(memory, self._job), lambda: memory.has_tool_spans
        )
        if not conclusion.notes:  # then no write is only a quiet time, and not a missing rule
            conclusion.findings = [x for x in conclusion.findings if x.code != "no_writes"]
        return conclusion

    def _judge_whole(self, since: Moment) -> None:
        memory = self.memory
        # Only one of these has neither an operation nor a fix by rules: that of --require-sealed.
        found = [
            Found(x, since, number=0 if x.operation or x.code == "no_writes" else memory.unsealed)
            for x in self._conclusion().findings
        ]
        for name in {
            name for page, name in memory.pages_needed.items() if page not in memory.pages
        }:
            found.append(Found(unreadable(Problem(name, "", PAGE_IS_MISSING)), since))
        self.findings.replace("whole", found)

    def _waiting(self) -> tuple[int, list[int]]:
        """How many doubts are within their grace, and when the spans of the oldest began."""
        (number, began), gaps = self.findings.waiting(), list(self._ledgers.waiting())
        return number + len(gaps), gaps + ([began] if began else [])

    @property
    def doubts_waiting(self) -> int:
        return self._waiting()[0]

    def blind_spots(self, reading: Reading) -> Iterator[str]:
        """What keeps this state from seeing a duplicate, beyond what any analysis may miss."""
        memory = self.memory
        if not memory.write_names.all:
            yield from (f"{why}." for why in reading.empty)
            yield "No write has been seen yet."
        for name, rule in self._job.tool_rules.items():
            if rule.kind == "write" and name not in memory.tools:
                yield f"No call of {name} has been seen yet. Check that this is its name."
        if memory.rules_changed_at is not None:
            yield (
                "The rules have changed, and the spans read before that were kept only as far as "
                "the old rules needed them. A new state file would read them again."
            )

    def report(self, news: list[News], reading: Reading) -> Report:
        memory, before, conclusion = self.memory, reading.counted_before, self._conclusion()
        assumptions, not_covered = conclusion.assumptions, [*self.blind_spots(reading)]
        if waiting := self.doubts_waiting:
            assumptions.insert(
                0,
                f"Spans that are still to come will settle {plural(waiting, 'open question')}. Any "
                f"that is still open after --grace {spell(self.grace)} becomes a finding.",
            )
        if earlier := sum(n for (_, severity, *_), n in memory.told.items() if severity != "INFO"):
            not_covered.append(
                f"This leaves out {plural(earlier, 'finding')} of earlier runs. `agentidem-otel "
                f"report {self.path}` has all that the state remembers."
            )
        if memory.has_forgotten:
            not_covered.append(
                f"Repeats more than {spell(self.retain)} apart were not compared. Raise --retain."
            )
        is_proven = memory.seals and not waiting and memory.unsealed <= reading.unsealed_before
        first, last = reading.seen.period or (None, None)
        report = _report_of(
            [each.finding for each in news],
            Counted(**{k: max(0, n - getattr(before, k)) for k, n in vars(memory.counted).items()}),
            evidence="complete" if is_proven else "unsealed",
            invariants=(each.name for each in self._job.invariants),
        )
        report.about = About(first_us=first, last_us=last)
        report.assumptions, report.not_covered = assumptions, not_covered + conclusion.not_covered
        return report


def stored_report(path: Path) -> Report:
    """All the findings that a state remembers, with the doubts that are within their grace."""
    with database.for_reading(path) as connection:
        memory = Memory.load(connection)
        findings = list(Findings(connection, memory).all())
    conclusion = check_whole(memory.totals(), context_in(memory, Job()), lambda: False)
    if not any(each.code == "no_writes" for each in findings):
        findings += (each for each in conclusion.findings if each.code == "no_writes")
    report = _report_of(findings, memory.counted, evidence=conclusion.evidence)
    report.about = About(inputs=[str(path)], input_count=1)
    report.assumptions, report.not_covered = conclusion.assumptions, sorted(memory.not_covered)
    return report


def _report_of(
    findings: list[Finding], counted: Counted, *, evidence: Evidence, invariants: Iterable[str] = ()
) -> Report:
    results: list[InvariantResult] = breaches.as_results(findings, invariants)
    has_losses = any(each.code == "incomplete_evidence" for each in findings)
    return Report(
        evidence="incomplete" if has_losses else evidence,
        counts=Counts(spans=counted.spans, operations=counted.operations, writes=counted.writes),
        model_calls=counted.model_calls,
        findings=in_report_order([each for each in findings if each.code != breaches.CODE]),
        invariants=results,
    )


@contextmanager
def _noting_failure(reading: Reading) -> Iterator[None]:
    """One input that cannot be read keeps none of the others from it."""
    try:
        yield
    except NothingThere as error:
        reading.empty.append(str(error))
    except InputError as error:
        reading.errors.append(error)
    except OSError as error:
        reading.errors.append(InputError(f"{error.filename}: {error.strerror}"))
