"""Findings and reports: what users read, store and program against."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Safety = Literal["safe", "inconclusive", "unsafe"]
Severity = Literal["ERROR", "WARNING", "INFO"]
Evidence = Literal["complete", "unsealed", "incomplete"]
Outcome = Literal["passed", "inconclusive", "failed"]

_WORST_FIRST: tuple[Safety, ...] = ("unsafe", "inconclusive", "safe")


class _Model(BaseModel):
    # Deferred, so that a command pays only for the models that it uses.
    model_config = ConfigDict(defer_build=True)


class Effects(_Model):
    """Bounds on how many times a logical write took effect."""

    least: int
    most: int


class OperationRecord(_Model):
    """One attempt, probe or approval. Times are microseconds since the epoch."""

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


class Source(_Model):
    file: str
    line: int | None = None


class Finding(_Model):
    """One thing found. `operations` lists at most 20 attempts; `attempts` counts them all."""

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


class InvariantResult(_Model):
    name: str
    outcome: Outcome
    message: str = ""
    # Of the history that the message is about.
    trace_ids: list[str] = []


class Counts(_Model):
    """`spans` counts every record read, resends included; the others count each span once."""

    spans: int
    operations: int
    writes: int


class _Verdict(_Model):
    safety: Safety

    @property
    def safe(self) -> bool:
        """True only for "safe": inconclusive is not."""
        return self.safety == "safe"


class _Versioned(_Model):
    schema_version: Literal[1] = 1


class Report(_Verdict, _Versioned):
    """The result of `analyze`."""

    evidence: Evidence
    counts: Counts
    findings: list[Finding]
    invariants: list[InvariantResult]
    notes: list[str] = []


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
    error: str | None = None
    notes: list[str] = []
    # The `--case` argument with the fewest faults that still show what is wrong.
    rerun: str | None = None
    strayed: bool = False
    second_delivery: Literal["finished", "blocked"] | None = None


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


class SuiteReport(_Verdict, _Versioned):
    """The result of `test_agent`."""

    target: str
    baseline: CaseResult
    results: list[CaseResult]
    coverage: Coverage
    notes: list[str] = []

    @property
    def findings(self) -> list[Finding]:
        return [finding for run in (self.baseline, *self.results) for finding in run.findings]

    @property
    def invariants(self) -> list[InvariantResult]:
        return [each for run in (self.baseline, *self.results) for each in run.invariants]


def worst(verdicts: Iterable[Safety]) -> Safety:
    return min(verdicts, key=_WORST_FIRST.index, default="safe")


def safety_of(findings: Iterable[Finding], invariants: Iterable[InvariantResult]) -> Safety:
    signs = {finding.severity for finding in findings} | {each.outcome for each in invariants}
    if signs & {"ERROR", "failed"}:
        return "unsafe"
    return "inconclusive" if signs & {"WARNING", "inconclusive"} else "safe"
