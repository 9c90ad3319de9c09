"""Findings and reports: what users read, store and program against."""

import re
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field
from pydantic.json_schema import SkipJsonSchema

from agentidem_otel.contract.canonical import digest

from .records import APPROVAL, PROBE
from .volatile import without_volatile

Safety = Literal["safe", "inconclusive", "unsafe"]
Severity = Literal["ERROR", "WARNING", "INFO"]
Evidence = Literal["complete", "unsealed", "incomplete"]
Stop = Literal["interrupted", "fail_fast", "max_time"]
Guarantee = Literal["exactly_once", "at_most_once", "at_least_once", "none", "unknown"]
Outcome = Literal["passed", "inconclusive", "failed"]

MAX_ATTEMPTS_LISTED = 20

_WORST_FIRST: tuple[Safety, ...] = ("unsafe", "inconclusive", "safe")
SEVERITIES: tuple[Severity, ...] = ("ERROR", "WARNING", "INFO")


class _Model(BaseModel):
    # Deferred, so that a command pays only for the models that it uses.
    model_config = ConfigDict(defer_build=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """Findings come from the workers by the thousand, and pydantic's own form is bulky."""
        return _unpickled, (type(self), *vars(self).values())


def _unpickled(cls: type[_Model], *values: Any) -> _Model:
    empty, names = _shared_by(cls)
    fields = empty.copy()
    fields.update(zip(empty, values, strict=True))
    model = cls.__new__(cls)
    object.__setattr__(model, "__dict__", fields)
    object.__setattr__(model, "__pydantic_fields_set__", names)
    object.__setattr__(model, "__pydantic_extra__", None)
    object.__setattr__(model, "__pydantic_private__", None)
    return model


@cache
def _shared_by(cls: type[_Model]) -> tuple[dict[str, Any], set[str]]:
    """The names of its fields. A table and a set of them each would be half of a report's size.

    Copies of a plain object's `__dict__` share their keys (PEP 412).
    """
    plain = type("Plain", (), {})()
    for name in cls.model_fields:
        setattr(plain, name, None)
    return vars(plain), set(cls.model_fields)


class Effects(_Model):
    """Bounds on how many times a logical write took effect."""

    model_config = ConfigDict(frozen=True)  # findings share them

    least: int
    most: int


class OperationRecord(_Model):
    """One attempt, request, probe or approval. Times are microseconds since the epoch."""

    trace_id: str
    span_id: str
    kind: str
    name: str
    status: str
    observation: str
    start_us: int
    end_us: int
    identity: str | None = None
    index: int | None = None
    invocation_id: str | None = None
    idempotency_key: str | None = None
    effect_id: str | None = None
    fault: str | None = None
    error: str | None = None
    arguments: Any = None
    result: Any = None
    # The hook or the other instrumentation that recorded it.
    layer: str | None = None
    wraps_writes: bool = False
    count: int | None = None
    settled: bool | None = None
    # Where it is one send of a request: that request's name, and READ, WRITE or MODEL.
    request: str | None = None
    request_kind: str | None = None
    http_status: int | None = None
    # What an attempt at a write made: the first effect, one more, perhaps one, or nothing new.
    effect: Literal["first", "again", "possible", "none"] | None = None
    # The id of the message or the event that it was made for, where the agent gave one.
    delivery_id: str | None = None

    @property
    def is_an_attempt(self) -> bool:
        return self.kind not in (PROBE, APPROVAL)


class Source(_Model):
    model_config = ConfigDict(frozen=True)

    file: str
    line: int | None = None


class Held(_Model):
    """The first few of the rows or lines that a finding about a store compares, as text."""

    store: str
    baseline: list[str]
    here: list[str]


class Finding(_Model):
    """One thing found.

    `operations` lists at most 20 attempts, probes and approvals. `attempts` counts every attempt.
    """

    code: str
    severity: Severity
    message: str
    operation: str | None = None
    identity: str | None = None
    identity_hash: str | None = None
    default_identity: bool = False
    cause: str | None = None
    fix: str | None = None
    effects: Effects | None = None
    attempts: int = 0
    operations: list[OperationRecord] = []
    missing: int | None = None
    source: Source | None = None
    run_id: str | None = None
    link: str | None = None
    # Where the finding is about an invocation or a ledger, and not about a write.
    trace_id: str | None = None
    invocation_id: str | None = None
    ledger_id: str | None = None
    environment: str | None = None
    accepted: bool = False
    service: str | None = None
    version: str | None = None
    # `user.id`, `session.id` and those of `--attribute`.
    attributes: dict[str, str] = {}
    # Where its attempts differ in one of those, or in `service.name`: the further values.
    other_values: dict[str, list[str]] = {}
    # Of all its attempts, whether or not `operations` lists them; and each one's `link`.
    trace_ids: list[str] = []
    links: list[str] = []
    # Where `operation` is a table, a key or a file.
    held: Held | None = None
    # What would settle a doubt, where a count of the write's effects is not the way.
    settled_by: str | None = None

    @property
    def all_trace_ids(self) -> list[str]:
        """Also for a finding about an invocation, or from a report that has no `trace_ids`."""
        listed = [each.trace_id for each in self.operations] or [self.trace_id or ""]
        return self.trace_ids or list(dict.fromkeys(filter(None, listed)))

    @property
    def all_attributes(self) -> dict[str, list[str]]:
        first = {name: [value] for name, value in self.attributes.items()}
        return first | {k: first.get(k, []) + more for k, more in self.other_values.items()}

    @property
    def unlisted_attempts(self) -> int:
        listed = len(self.operations)
        if listed >= MAX_ATTEMPTS_LISTED:  # only then can a probe have taken an attempt's place
            listed = sum(each.is_an_attempt for each in self.operations)
        return max(0, self.attempts - listed)

    @property
    def attempted_us(self) -> tuple[int, int] | tuple[None, None]:
        """When it happened. A probe may come days later, so it counts only if it is alone."""
        timed = [each for each in self.operations if each.is_an_attempt] or self.operations
        if not timed:
            return None, None
        return min(each.start_us for each in timed), max(each.end_us for each in timed)

    @property
    def first_us(self) -> int | None:
        return min((each.start_us for each in self.operations), default=None)

    @property
    def last_us(self) -> int | None:
        return max((each.end_us for each in self.operations), default=None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fingerprint(self) -> str:
        """The same for the same finding in any run: it leaves out span ids, times and lines."""
        subject = self.identity_hash or (None if self.operation else self.message)
        if self.run_id:  # a test run makes its ids afresh
            subject = without_volatile(self.identity) if self.identity else subject
            subject = subject if self.operation else re.sub("[0-9a-f]{16,}", "", self.message)
        # Stored reports, accepted findings and users' trackers know these by this fingerprint.
        cause = "repeated_call" if self.cause == "unseen_repeat" else self.cause
        return fingerprint_of(self.code, self.operation, subject, cause, self.environment)


class Retraction(Finding):
    """Later spans have overturned a finding that was reported.

    It has the code `retraction` and the severity INFO, so nothing takes it for a new problem.
    """

    reason: str
    retracted_code: str
    retracted_fingerprint: str
    # The `alert_id` of each time that `watch` reported it.
    retracted_alerts: list[str]


class Group(_Model):
    """One bug: the findings that have one code, operation and service."""

    code: str
    severity: Severity
    operation: str | None
    service: str | None
    count: int
    accepted: int
    # How many have each cause, the commonest first.
    causes: dict[str, int]
    # Of all that its findings list, probes and approvals included.
    first_us: int | None
    last_us: int | None
    source: Source | None
    fix: str | None
    # Under `test`: the `--case` argument of the simplest case that shows it, and its `command`.
    case: str | None = None
    command: str | None = None


class About(_Model):
    """What was analyzed. The times are of the first and last span that means something to us."""

    # At most 100 are named.
    inputs: list[str] = []
    input_count: int = 0
    first_us: int | None = None
    last_us: int | None = None
    options: list[str] = []


class InvariantResult(_Model):
    name: str
    outcome: Outcome
    message: str = ""
    # Of the history that the message is about.
    trace_ids: list[str] = []
    # Of the spans of every history that did not pass.
    spans_hash: str | None = None
    accepted: bool = False


class Counts(_Model):
    """`spans` counts every record read, resends included; the others count each span once."""

    spans: int
    operations: int
    writes: int


class _Verdict(_Model):
    @computed_field  # type: ignore[prop-decorator]
    @property
    def safety(self) -> Safety:
        """Derived from the rest of the report, so the two can never disagree."""
        return self._judge(count_accepted=True)

    @property
    def new_safety(self) -> Safety:
        """The verdict on what has not been accepted, which decides the exit code."""
        return self._judge(count_accepted=False)

    @abstractmethod
    def _judge(self, *, count_accepted: bool) -> Safety: ...

    @property
    def safe(self) -> bool:
        """True only for "safe": inconclusive is not."""
        return self.safety == "safe"


class _WholeReport(_Model):
    schema_version: Literal[1] = 1
    # How many findings and invariants `--accept` knew. They count for `safety` all the same.
    accepted: int = 0
    # What the verdict takes on trust, and what was left untried. Each says how to remove it.
    assumptions: list[str] = []
    not_covered: list[str] = []


class Report(_Verdict, _WholeReport):
    """The result of `analyze`."""

    evidence: Evidence
    counts: Counts
    # As far as the client hooks saw them.
    model_calls: int = 0
    findings: list[Finding]
    invariants: list[InvariantResult]
    notes: list[str] = []
    # With a state: the findings of earlier runs that no longer hold.
    retractions: list[Retraction] = []
    # For the terminal and the page. Equal spans give equal reports, wherever they were read from.
    about: SkipJsonSchema[About | None] = Field(default=None, exclude=True)

    def __eq__(self, other: object) -> bool:
        unnamed = {"about": None}
        return isinstance(other, Report) and vars(self) | unnamed == vars(other) | unnamed

    @computed_field  # type: ignore[prop-decorator]
    @property
    def groups(self) -> list[Group]:
        return _groups((finding, None) for finding in self.findings)

    def _judge(self, *, count_accepted: bool) -> Safety:
        return safety_of(self.findings, self.invariants, count_accepted)


class Fault(_Model):
    scenario: str
    operation_index: int | None = None
    operation_name: str | None = None
    phase: str | None = None
    message: str | None = None
    occurrence: int | None = None


class Case(Fault):
    """A run's first fault, and all of its `faults`. `spec` is the `--case` argument for them."""

    faults: list[Fault] = []
    error: str | None = None
    spec: str = ""


class CaseResult(_Verdict):
    """One run of the agent. An exception alone is never unsafe, so `execution` stands apart."""

    case: Case
    fired: bool
    execution: Literal["succeeded", "failed"]
    evidence: Evidence
    findings: list[Finding]
    invariants: list[InvariantResult]
    operations: list[OperationRecord]
    # Each send that the client hooks saw. Those that are judged as writes are operations too.
    requests: list[OperationRecord] = []
    error: str | None = None
    notes: list[str] = []
    # The `--case` argument with the fewest faults that still show what is wrong.
    rerun: str | None = None
    # The shell command that runs this case again. None if no command line can give its options.
    command: str | None = None
    strayed: bool = False
    second_delivery: Literal["finished", "blocked"] | None = None

    def _judge(self, *, count_accepted: bool) -> Safety:
        found = safety_of(self.findings, self.invariants, count_accepted)
        untested = self.case.faults and not self.fired
        return worst([found, "inconclusive"]) if untested else found


class Coverage(_Model):
    """What the suite ran, and what it did not."""

    depth: int
    scenarios: list[str]
    operations: list[str] = []
    runs: int = 0
    # Cases skipped as the same as another, and unsafe ones that fewer faults already show.
    equivalent: int = 0
    reduced: int = 0
    left_out: int = 0
    left_out_cases: list[str] = []
    # Cases skipped as they strike an attempt like one that was struck. `--exhaustive` runs them.
    alike: int = 0
    # Only the cases or the scenarios that the user named were to run.
    chosen: bool = False
    # Why it ended before all its cases had run, if it did.
    stopped: Stop | None = None
    # In all the runs: those that reached the model, and those that `--replay-model` answered.
    model_calls: int = 0
    model_calls_replayed: int = 0
    # Only after `--dry-run`: the cases that would be run.
    planned_cases: list[str] = []


class Write(_Model):
    """What a whole suite shows of one write, or of one table, key or file."""

    name: str
    # Its service or store, if it was seen to reach one.
    destination: str | None = None
    guarantee: Guarantee
    evidence: str
    # These three are of the worst finding about it, in the simplest case that has that.
    severity: Severity | None = None
    fix: str | None = None
    case: str | None = None


class SuiteReport(_Verdict, _WholeReport):
    """The result of `test_agent`."""

    target: str
    baseline: CaseResult
    results: list[CaseResult]
    coverage: Coverage
    # For each write, and each table, key or file.
    guarantees: dict[str, Guarantee] = {}
    # The same with their evidence, the worst first. A place that is all of one write is in its row.
    writes: list[Write] = []
    # The services that the stand-in answered for: by name, or else by variable or host.
    stood_in: list[str] = []
    # Why the suite as a whole is inconclusive.
    notes: list[str] = []

    @property
    def runs(self) -> list[CaseResult]:
        return [self.baseline, *self.results]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def groups(self) -> list[Group]:
        return _groups((x, run) for run in simplest_first(self.runs) for x in run.findings)

    def _judge(self, *, count_accepted: bool) -> Safety:
        found = worst(run._judge(count_accepted=count_accepted) for run in self.runs)
        untested = self.notes or not self.results
        return worst([found, "inconclusive"]) if untested else found

    @property
    def findings(self) -> list[Finding]:
        return [finding for run in self.runs for finding in run.findings]

    @property
    def invariants(self) -> list[InvariantResult]:
        return [each for run in self.runs for each in run.invariants]


def runs_of(report: Report | SuiteReport) -> Sequence[Report | CaseResult]:
    return report.runs if isinstance(report, SuiteReport) else [report]


def simplest_first(runs: Iterable[CaseResult]) -> list[CaseResult]:
    return sorted(runs, key=lambda run: (len(run.case.faults), bool(run.case.error)))


def group_key(finding: Finding) -> tuple[str, str | None, str | None]:
    return finding.code, finding.operation, finding.service


def _groups(found: Iterable[tuple[Finding, CaseResult | None]]) -> list[Group]:
    """The worst and the largest first."""
    members = defaultdict(list)
    for finding, run in found:
        members[group_key(finding)].append((finding, run))
    groups = [_group(each) for each in members.values()]
    return sorted(groups, key=lambda group: (SEVERITIES.index(group.severity), -group.count))


def _group(members: list[tuple[Finding, CaseResult | None]]) -> Group:
    findings = [finding for finding, _ in members]
    causes = dict(Counter(each.cause for each in findings if each.cause).most_common())
    example, run = min(members, key=lambda member: (member[0].accepted, not member[0].cause))
    if run is None and causes:
        example = next(each for each in findings if each.cause == next(iter(causes)))
    operations = [attempt for each in findings for attempt in each.operations]
    return Group(
        code=example.code,
        severity=min((each.severity for each in findings), key=SEVERITIES.index),
        operation=example.operation,
        service=example.service,
        count=len(findings),
        accepted=sum(each.accepted for each in findings),
        causes=causes,
        first_us=min((each.start_us for each in operations), default=None),
        last_us=max((each.end_us for each in operations), default=None),
        source=example.source or next((each.source for each in findings if each.source), None),
        fix=example.fix,
        case=run.case.spec if run else None,
        command=run.command if run else None,
    )


def worst(verdicts: Iterable[Safety]) -> Safety:
    return min(verdicts, key=_WORST_FIRST.index, default="safe")


def safety_of(
    findings: list[Finding], invariants: list[InvariantResult], count_accepted: bool = True
) -> Safety:
    signs: set[str] = {each.severity for each in findings if count_accepted or not each.accepted}
    signs |= {each.outcome for each in invariants if count_accepted or not each.accepted}
    if signs & {"ERROR", "failed"}:
        return "unsafe"
    return "inconclusive" if signs & {"WARNING", "inconclusive"} else "safe"


def fingerprint_of(*parts: str | None) -> str:
    return digest("\0".join(part or "" for part in parts))[:16]
