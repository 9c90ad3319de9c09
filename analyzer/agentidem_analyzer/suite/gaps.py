"""What the search itself left untried, as sentences for the report's `not_covered`."""

from collections import defaultdict

from agentidem_otel.faults.handlers.reach import Reach
from agentidem_otel.faults.scenarios import Scenario

from ..checks.findings import plural
from ..dialects.requests import is_model_call
from ..targets.runs import DeliveryOutcome, RelayOutcome, RunPlan
from .cases import errors_of, scenario_of
from .verdict import Verdict

# What a handler raises when the error that it was given lacks something.
_ERRORS_OF_A_BAD_INSTANCE = ("AttributeError", "KeyError", "TypeError")


class Gaps:
    def __init__(self) -> None:
        # The case that is running, by its place in the report. Sentences come in that order.
        self.case_number = 0
        self._by_case: defaultdict[int, list[str]] = defaultdict(list)
        self._alike: dict[str, str] = {}
        self._scenarios_left_out: list[Scenario] = []
        # By the depth that would fault them.
        self._retries: defaultdict[int, set[str]] = defaultdict(set)

    @property
    def _sentences(self) -> list[str]:
        return self._by_case[self.case_number]

    def note_alike(self, name: str, *, left_out: int, of: int) -> None:
        self._alike.setdefault(
            name,
            f"Of the {of:,} times of {name}, {left_out:,} got no case, for being like the others. "
            "Add --exhaustive.",
        )

    def note_chosen_cases(self) -> None:
        self._sentences.append("Only the chosen cases ran. Drop --case to run them all.")

    def note_scenario_left_out(self, scenario: Scenario) -> None:
        self._scenarios_left_out.append(scenario)

    def note_cap(self, *, left_out: int) -> None:
        self._sentences.append(
            f"The cap on runs left out {plural(left_out, 'case')}. Raise --max-runs."
        )

    def note_retry_not_faulted(self, operation: str, *, depth: int) -> None:
        self._retries[depth].add(operation)

    def note_cannot_resend(self, scenario: str, request: str) -> None:
        self._sentences.append(
            f"{scenario} was not tried at {request}, which the suite cannot send by itself: it is "
            "a mail, is streamed, is large, or goes through a proxy."
        )

    def note_whole_batch(self, request: str) -> None:
        self._sentences.append(
            f"{request} holds several items, and partial_batch was not tried. If its service "
            "can fail only some of them, what the agent does then was not tried."
        )

    def note_model_calls(self, baseline: Verdict) -> None:
        if any(each.leads_to_a_write for each in baseline.requests) or not baseline.writes:
            return
        if names := ", ".join(sorted({x.name for x in baseline.attempts if is_model_call(x)})):
            self._sentences.append(
                f"model_repeats_call was not tried: no reply to {names} was seen to call a tool "
                "that writes. Tool calls are read only in OpenAI's chat and responses, Anthropic's "
                "and Gemini's APIs."
            )

    def note_request_not_sent_again(self, request: str, *, by_a_child: bool) -> None:
        self._sentences.append(
            f"{request} was not faulted, as later runs did not send it. If its answer is cached, "
            "have --reset clear that."
            + " If its program is older than the run, start that inside the agent."
            * by_a_child
        )

    def note_relay(self, relay: RelayOutcome, *, is_baseline: bool) -> None:
        for what in relay.unjudged:
            self._sentences.append(f"{what} passed through the relay unseen.")
        for name in relay.unused if is_baseline else ():
            self._sentences.append(
                f"With no fault, nothing was sent through {name}. Check that the command uses it."
            )
        for name, seconds in relay.sat_out.items():
            self._sentences.append(
                f"The client of {name} did not time out within {seconds:g} s, so its timeout was "
                "not tried. Shorten that for the test, or raise --max-stall."
            )

    def note_tool_call_sat_out(self, name: str) -> None:
        self._sentences.append(
            f"The caller of {name} could not be made to time out, so it got an error instead. "
            "If it has a timeout, that was not tried."
        )

    def note_error_is_fixed(self, reach: Reach, *, by: str) -> None:
        """`by` is the option with which the user chose the error."""
        if reach.errors:
            self._sentences.append(
                f"{reach.operation} raised only the chosen error, so the handlers around it for "
                f"other errors were not tried. Drop {by} to try them."
            )

    def note_handlers(
        self, reach: Reach, *, plan: RunPlan, deliveries: list[DeliveryOutcome], sends: bool
    ) -> None:
        """With `sends`, the operation's requests are faulted too, which gives it real failures."""
        what = "a lost reply" if scenario_of(plan.faults[-1]).follows_effect else "a failure"
        for name in reach.unfit:
            self._sentences.append(
                f"The handler of {name.rpartition(':')[2].rpartition('.')[2]} was not tried with "
                f"{what} of {reach.operation}, which that error is not known to mean. If it can, "
                f"give --error {name}, or fault_error=."
            )
        for place in reach.unread:
            self._sentences.append(
                f"It is not known which errors of {reach.operation} the handler at {place} acts "
                "on. Inject one of them with --error or fault_error=."
            )
        for test in reach.one_sided:
            self._sentences.append(
                f"The test of the error's {test} went only one way with {what} of "
                f"{reach.operation}. If it can go the other, give fault_error= such an error."
            )
        for name in reach.already_done:
            self._sentences.append(
                f"{reach.operation} was not made to raise {name}, which says that the work is "
                "already done. If it can mean something else, give it as --error."
            )
        for place in reach.deadlines:
            self._sentences.append(
                f"The reply of {reach.operation} could not be made too slow for the deadline at "
                f"{place}, so what the agent does when that passes was not tried."
            )
        if reach.returned_failures and not sends:
            self._sentences.append(
                f"{reach.operation} may return a failure instead of raising it (see "
                f"{', '.join(reach.returned_failures)}). No such result was injected, so a retry "
                "that goes by its result was not tried."
            )
        error = errors_of(plan)[-1]
        tripped = any(
            each.error_was_injected and (each.error or "").startswith(_ERRORS_OF_A_BAD_INSTANCE)
            for each in deliveries
        )
        if error and tripped and not error.endswith(_ERRORS_OF_A_BAD_INSTANCE):
            self._sentences.append(
                f"A handler around {reach.operation} failed on the {error} that the suite built. "
                "Give fault_error= a function that builds a whole one."
            )

    def sentences(self) -> list[str]:
        sentences = list(self._alike.values())
        sentences += (x for _, of_a_case in sorted(self._by_case.items()) for x in of_a_case)
        if names := ", ".join(x.name for x in self._scenarios_left_out if x.by_default):
            sentences.append(f"These scenarios apply, and did not run: {names}. Drop --scenario.")
        for depth, operations in self._retries.items():
            sentences.append(
                f"A retry of {' or '.join(sorted(operations))} after a fault was not itself "
                f"faulted. Add --depth {depth}."
            )
        for name in (x.name for x in self._scenarios_left_out if not x.by_default):
            sentences.append(f"{name} applies, and runs only with --scenario {name}.")
        return sentences
