"""What happened, as steps in the order in which they took effect.

Whether a step made an effect is not worked out here. The checks say that, in `effect`.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from agentidem_otel import attributes as attr

from ..model.records import APPROVAL, PROBE
from ..model.report import CaseResult, Finding, OperationRecord
from .text import deliveries_of, details_of

# A longer run of steps in which nothing happened is folded away.
_MOST_PLAIN_STEPS = 6
_MAX_RESULT = 300
# What a step did, in words, and the tone that goes with it.
_EFFECTS = {
    "first": ("took effect", "made"),
    "again": ("took effect again", "bad"),
    "possible": ("may have taken effect", "warn"),
    "none": ("made no new effect", "good"),
}


@dataclass(frozen=True, kw_only=True)
class Step:
    operation: OperationRecord
    # None for a probe or an approval.
    delivery: int | None
    verb: str
    outcome: str
    tone: str
    # What its caller saw, where that was not the plain result.
    reply: str
    details: str
    # Microseconds from the first attempt's start to this one's end.
    after: int

    @property
    def matters(self) -> bool:
        is_odd = self.tone in ("bad", "warn")
        return bool(is_odd or self.reply or self.operation.fault or self.operation.effect)


def of_finding(finding: Finding) -> list[Step]:
    return _steps(_with_effects(finding))


def of_case(run: CaseResult) -> list[Step]:
    """A finding's word on an attempt comes before that of the run as a whole."""
    said = {x.span_id: x.effect for each in run.findings for x in _with_effects(each) if x.effect}
    # A request that is judged as a write is in both lists.
    operations = {each.span_id: each for each in [*run.requests, *run.operations]}
    effects = ((x, said.get(x.span_id, x.effect)) for x in operations.values())
    return _steps([x.model_copy(update={"effect": effect}) for x, effect in effects])


def start_of(operations: Iterable[OperationRecord]) -> int:
    """That of the first attempt, if there is one."""
    return min(operations, key=lambda each: (not each.is_an_attempt, each.start_us)).start_us


def stretches(steps: list[Step]) -> Iterator[tuple[bool, list[Step]]]:
    """The steps in runs, each after whether it may be folded away."""
    for matters, run in groupby(steps, lambda step: step.matters):
        stretch = list(run)
        if matters or len(stretch) <= _MOST_PLAIN_STEPS:
            yield False, stretch
        else:
            yield from ((False, stretch[:2]), (True, stretch[2:-2]), (False, stretch[-2:]))


def _with_effects(finding: Finding) -> list[OperationRecord]:
    """A stored report may be older than `effect`. Its bounds then settle the plain cases."""
    operations, bounds = finding.operations, finding.effects
    successes = [x for x in operations if (x.kind, x.status) == (attr.WRITE, attr.SUCCESS)]
    if any(each.effect for each in operations) or bounds is None or not successes:
        return operations
    if bounds.most > 1 and bounds.least < len(successes):
        return operations
    first = min(successes, key=lambda each: each.end_us)
    effects = {
        id(x): "first" if x is first else "again" if bounds.most > 1 else "none" for x in successes
    }
    return [each.model_copy(update={"effect": effects.get(id(each))}) for each in operations]


def _steps(operations: list[OperationRecord]) -> list[Step]:
    """By when each ended: a write that a race holds, or that lands late, began long before."""
    by_start = sorted(operations, key=lambda each: each.start_us)
    numbered = zip(by_start, deliveries_of(by_start), strict=True)
    steps, began = [], start_of(operations)
    for each, delivery in sorted(numbered, key=lambda pair: (pair[0].end_us, -pair[0].start_us)):
        outcome, tone = _outcome_of(each)
        steps.append(
            Step(
                operation=each,
                delivery=delivery,
                verb=_verb_of(each),
                outcome=outcome,
                tone=tone,
                reply=_reply_of(each),
                details=_details_of(each),
                after=each.end_us - began,
            )
        )
    return steps


def _verb_of(step: OperationRecord) -> str:
    if step.request_kind == attr.MODEL:
        return "model call"
    if step.request_kind == attr.STORE:
        return "program" if step.name.startswith("run ") else "store"
    return "request" if step.request == step.name else step.kind.lower()


def _outcome_of(step: OperationRecord) -> tuple[str, str]:
    if step.kind == PROBE:
        return f"found {step.count}", "info"
    if step.kind == APPROVAL:
        return ("denied", "bad") if step.status == attr.DENIED else ("approved", "good")
    writes = attr.WRITE in (step.kind, step.request_kind)
    if step.request_kind == attr.STORE and step.status == attr.FAILED and not step.fault:
        return "changed nothing", "plain"
    if step.status == attr.FAILED:
        return "failed, with no effect" if writes else "failed", "warn"
    if step.effect is not None:
        words, tone = _EFFECTS[step.effect]
        return words + " late" * (step.fault == "late_commit" and step.effect != "none"), tone
    return ("succeeded", "plain") if step.status == attr.SUCCESS else ("outcome unknown", "warn")


def _reply_of(step: OperationRecord) -> str:
    if step.fault in ("crash_after_write", "crash_before_write"):
        return "the agent was killed"
    if step.fault == "tool_crash":
        return "the process that made it was killed"
    if step.observation != attr.LOST:
        return ""
    return "its reply was lost" if step.status == attr.SUCCESS else "no reply came"


def _details_of(step: OperationRecord) -> str:
    parts = [details_of(step).removeprefix(f"found {step.count}, ")]
    if step.kind == attr.READ and step.status == attr.SUCCESS:
        result = json.dumps(step.result, ensure_ascii=False)
        parts.append(
            f"returned {result if len(result) <= _MAX_RESULT else result[:_MAX_RESULT] + '…'}"
        )
    if step.request and step.request != step.name:
        parts.append(f"by {step.request}")
    if step.http_status:
        parts.append(f"HTTP {step.http_status}")
    if step.fault and step.error:
        parts.append(f"as {step.error}")
    return ", ".join(filter(None, parts))
