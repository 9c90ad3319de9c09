"""Which cases need no run, since one that has been made, their twin, shows all that they would."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from agentidem_otel import attributes as attr
from agentidem_otel.channels.channel import TOO_MANY_REQUESTS
from agentidem_otel.faults.scenarios import READ_REQUEST, Effect, Redelivery

from ..dialects.requests import is_model_call
from ..targets.runs import Ending, RunPlan, RunRecord
from .cases import errors_of, scenario_of, spec_of
from .verdict import Verdict

_LOST_REPLY = "lost_acknowledgement"


class Twins:
    """For one suite. Runs are known by their specs."""

    def __init__(self) -> None:
        self._made: set[str] = set()
        self._request_names: set[str] = set()
        # Those in which no delivery failed; and in which nothing was resent.
        self._never_failed: set[str] = set()
        self._never_resent: set[str] = set()
        # By a case without its error, and then by each error: what the agent went on to do blindly.
        self._sequels: defaultdict[str, dict[str | None, Hashable]] = defaultdict(dict)

    def note(self, plan: RunPlan, record: RunRecord, verdict: Verdict) -> None:
        self._made.add(spec := spec_of(plan))
        self._request_names.update(x.record.name for x in verdict.requests if x.kind != attr.STORE)
        if record.faults and record.faults[-1].struck_a_request and not record.faults[-1].resends:
            self._never_resent.add(spec)
        if all(delivery.ending is Ending.RETURNED for delivery in record.deliveries):
            self._never_failed.add(spec)
        if len(plan.faults) == 1 and (sequel := _blind_sequel(record, verdict)):
            self._sequels[spec_of(replace(plan, error=None))][plan.error] = sequel

    def has_run(self, plan: RunPlan) -> bool:
        return spec_of(plan) in self._made

    def is_never_redelivered(self, plan: RunPlan) -> bool:
        """Its last fault redelivers only after a failure, and the same run without it had none."""
        if not plan.faults or scenario_of(plan.faults[-1]).redelivery is not Redelivery.IF_FAILED:
            return False
        return self._without_redelivery(plan) in self._never_failed

    def is_like_another(self, plan: RunPlan, *, is_default: bool) -> bool:
        """Of a fault at a request, with its default failure or another."""
        scenario = scenario_of(plan.faults[-1])
        if scenario.redelivery is Redelivery.IF_FAILED:
            return self.is_never_redelivered(plan)
        if is_default:
            return False
        if scenario.resends_fail:
            return self._is_never_resent(plan)
        return self._is_never_looked_into(plan)

    def may_be_like_another(self, plan: RunPlan, *, is_default: bool) -> bool:
        """Whether `is_like_another` holds, or may yet."""
        scenario = scenario_of(plan.faults[-1])
        if scenario.redelivery is Redelivery.IF_FAILED:
            twin = self._without_redelivery(plan)
            return twin not in self._made or twin in self._never_failed
        if is_default:
            return False
        if scenario.resends_fail:
            twin = _failing_once(plan)
            return twin not in self._made or twin in self._never_resent
        first = self._with_the_first_like_error(plan)
        return first is not None and (not self.has_run(first) or self._is_never_looked_into(plan))

    def _without_redelivery(self, plan: RunPlan) -> str:
        if not scenario_of(plan.faults[-1]).follows_effect:
            return _spec_as(plan, "before_operation_failure")
        is_at_a_request = plan.faults[-1].operation_name in self._request_names
        return _spec_as(plan, "outage" if is_at_a_request else _LOST_REPLY)

    def _is_never_resent(self, outage: RunPlan) -> bool:
        """An outage is a single failure where the client does not resend, and that has been run."""
        twin = _failing_once(outage)
        if twin in self._never_resent and twin in self._never_failed:
            self._never_failed.add(spec_of(outage))
        return twin in self._never_resent

    def _is_never_looked_into(self, plan: RunPlan) -> bool:
        """After a lost reply the agent did the same with this error as with an earlier one, and
        looked nothing up. With that one it made no difference if or when the write landed, so with
        this one it cannot either.
        """
        if (first := self._with_the_first_like_error(plan)) is None:
            return False
        sequels = self._sequels[spec_of(replace(plan, error=None))]
        return sequels.get(first.error) == self._after_a_lost_reply(plan)[plan.error]

    def _with_the_first_like_error(self, plan: RunPlan) -> RunPlan | None:
        sequels = self._after_a_lost_reply(plan)
        if not (_differs_only_in_its_effect(plan) and plan.error in sequels):
            return None
        error = next(x for x, sequel in sequels.items() if sequel == sequels[plan.error])
        return None if error == plan.error else replace(plan, error=error)

    def _after_a_lost_reply(self, plan: RunPlan) -> dict[str | None, Hashable]:
        return self._sequels[_spec_as(replace(plan, error=None), _LOST_REPLY)]


def _blind_sequel(record: RunRecord, verdict: Verdict) -> Hashable:
    """What followed the fault in a safe run. None if the agent may have looked for the write.

    Only a request can show what the stand-in holds, whereas a sandbox may be looked at unseen.
    """
    attempts = verdict.attempts
    struck = max((at for at, each in enumerate(attempts) if each.fault), default=None)
    if struck is None or not verdict.result.safe:
        return None
    stood_in = {each.span_id for each in record.spans if attr.STOOD_IN in each.attributes}
    reads = (x.record for x in verdict.requests if x.position > struck and x.kind == READ_REQUEST)
    if attempts[struck].span_id not in stood_in or not all(map(is_model_call, reads)):
        return None
    return verdict.result.execution, tuple(
        (each.name, each.status, each.replayed, each.request and each.request.http_status)
        for each in attempts[struck + 1 :]
    )


def _differs_only_in_its_effect(plan: RunPlan) -> bool:
    """From a lost reply, with which it shares the error."""
    scenario = scenario_of(plan.faults[-1])
    is_plain = scenario.raises and scenario.redelivery is Redelivery.NONE
    return is_plain and scenario.effect is not Effect.HAPPENS


def _failing_once(outage: RunPlan) -> str:
    is_refused = errors_of(outage)[-1] == TOO_MANY_REQUESTS
    return _spec_as(outage, "before_operation_failure" if is_refused else _LOST_REPLY)


def _spec_as(plan: RunPlan, scenario: str) -> str:
    """Of the same plan with another scenario at its last fault's target."""
    *earlier, last = plan.faults
    return spec_of(replace(plan, faults=(*earlier, replace(last, scenario=scenario, phase=None))))
