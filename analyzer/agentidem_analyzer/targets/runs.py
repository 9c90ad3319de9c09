"""What a runner is asked to do, and what it reports back. All of it is plain data, and pickles.

A run is one execution of a case: a reset, then one or more deliveries. A delivery is one call of
the agent. The baseline is the run with no fault.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from agentidem_otel.channels.messages import Reply
from agentidem_otel.channels.model_replay import Asked
from agentidem_otel.faults.case import FaultCase
from agentidem_otel.faults.plan import FaultOutcome

from ..model.records import Span
from ..model.report import InvariantResult
from ..relay.tool_work import ToolCallOutcome
from ..world.effects import Sandbox
from ..world.stand_in.tape.file import Call
from ..world.stand_in.tape.player import Cue
from ..world.witness import World

# Delays. After the first, a short claim has run out. After the other, the hour and the date differ.
MINUTES_LATER, A_DAY_LATER = 310.0, 26 * 3600.0


@dataclass(frozen=True, kw_only=True, order=True)
class Job:
    """A thread, task, timer or executor job that was still there after its delivery."""

    # Where in the code it was waiting, or what a timer will call. The same in every process.
    place: str
    # A program may keep it for good: a daemon thread, a task, or a timer that leads to no write.
    may_stay: bool = True
    # It waits on an empty queue, or where it did before the run.
    at_rest: bool = False
    # A write was made in it during this run.
    wrote: bool = False
    # It may go on by itself, without being given new work.
    polls: bool = False
    # It polls in the agent's own code, from which it has made a write or can reach one.
    may_retry: bool = False


def pending_jobs(jobs: tuple[Job, ...], usual: tuple[Job, ...]) -> int:
    """How many of these may still write. One is idle if a `usual` job waited in the same place."""
    waiting = Counter(job.place for job in jobs if job.may_stay and not job.at_rest)
    unusual = waiting - Counter(job.place for job in usual)
    return unusual.total() + sum(not job.may_stay for job in jobs)


@dataclass(frozen=True, kw_only=True)
class BaselineProfile:
    """What the baseline showed to be usual for this agent."""

    seconds: float = 0
    operations: int = 0
    # The jobs that it left running, which are taken for the agent's permanent ones.
    permanent_jobs: tuple[Job, ...] = ()
    # It made one `scope="invocation"` write in several invocations that had no delivery id.
    repeats_across_invocations: bool = False
    # If it marked no write, its requests stand in for them.
    marks_writes: bool = False


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    faults: tuple[FaultCase, ...] = ()
    # "module:Class" or, at a request, one of `FAILURES`, in place of the default.
    error: str | None = None
    baseline: BaselineProfile = BaselineProfile()
    # The seconds before a redelivery, by the agent's clock. It is no part of the spec.
    delay: float = 0
    # With `--replay-model`: the replies that earlier runs got.
    model_replies: Mapping[Asked, Reply] | None = field(default=None, compare=False, repr=False)
    # With `--tape`.
    cue: Cue | None = field(default=None, compare=False, repr=False)

    @property
    def judge_requests(self) -> bool:
        """Not yet known in the baseline, which needs it for nothing."""
        return bool(self.faults) and not self.baseline.marks_writes

    @property
    def separates_invocations(self) -> bool:
        """Whether each invocation that the agent opens with no delivery id is new work.

        With no fault it is, as in production. After a fault it may be a retry, and is taken for
        one, unless the agent is known to repeat a write from one invocation to the next.
        """
        return not self.faults or self.baseline.repeats_across_invocations


@dataclass(frozen=True, kw_only=True)
class Steps:
    """The deliveries that make up the work, such as a start and an approval. Often there is one."""

    names: tuple[str, ...] = ("",)
    # They go to a server; and their sender says so when it tries again.
    are_served: bool = False
    retries_are_marked: bool = False


@dataclass(frozen=True)
class Skips:
    """How the programs' clock was moved: when each step began, and the seconds before each."""

    # In a span's time.
    times: tuple[int, ...] = ()
    sums: tuple[float, ...] = (0,)

    @property
    def seconds(self) -> float:
        return self.sums[-1]

    def as_they_saw(self, moment: int) -> int:
        return moment + round(self.sums[bisect_left(self.times, moment)] * 1e6)


class Ending(Enum):
    RETURNED = auto()
    RAISED = auto()
    # By an injected crash, or with its process.
    KILLED = auto()
    TIMED_OUT = auto()


@dataclass(frozen=True, kw_only=True)
class DeliveryOutcome:
    ending: Ending
    # What it raised and where, and whether an injected error was behind that.
    error: str | None = None
    error_was_injected: bool = False
    jobs_left: tuple[Job, ...] = ()
    # A command ended as a launcher does when its program has been killed.
    passed_on_a_kill: bool = False


@dataclass(frozen=True, kw_only=True)
class RaceOutcome:
    """What a second delivery did while the first was held, and what it raised."""

    second_delivery: Literal["finished", "blocked"] | None
    error: str | None = None
    # Seconds for which the first was held before the second began.
    held_for: float = 0
    # Those that arose in the agent's code on the second's thread, even if it caught them.
    errors_met: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class InvariantOutcome:
    """An invariant may look at the agent's live state, so it is the runner that calls it."""

    result: InvariantResult
    monotonic: bool


@dataclass(frozen=True, kw_only=True)
class WorkersOutcome:
    # Seconds for which they were quiet; and whether the user chose that, or it was minutes.
    settle: float
    is_long_enough: bool
    # Their clock could be moved through minutes of quiet.
    keep_our_time: bool = False
    # A fault struck one of their requests, and they did not send it again.
    fell_silent: bool
    # The jobs that a queue still held, each as a store's variable, a key, and their number.
    backlog: tuple[tuple[str, str, int], ...] = ()
    # They kept asking something whose clock cannot be moved, and the user has not said how long
    # to wait; and that was more than a database.
    polls_in_real_time: bool = False
    polls_a_service: bool = False
    # The one that fell silent has ended, so it has no retry in its memory.
    struck_one_is_gone: bool = False
    # No `--worker` made a request or a commit; and one of them ended, and was started again.
    did_nothing: bool = False
    has_crashed: bool = False


@dataclass(frozen=True, kw_only=True)
class RelayOutcome:
    """What only a command's run has."""

    # What passed through unseen, as phrases; and the ways in through which nothing came.
    unjudged: list[str]
    unused: list[str]
    # By a request's name, the seconds for which its client waited without timing out.
    sat_out: dict[str, float]
    workers: WorkersOutcome | None


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What happened in one run, with no judgement of it."""

    spans: list[Span]
    # The same spans as OTLP JSON lines, for saving.
    otlp_lines: bytes = b""
    faults: list[FaultOutcome] = field(default_factory=list)
    deliveries: list[DeliveryOutcome] = field(default_factory=list)
    steps: Steps = Steps()
    # Those that were not delivered, as one before them had failed.
    steps_left: int = 0
    races: list[RaceOutcome] = field(default_factory=list)
    invariants: list[InvariantOutcome] = field(default_factory=list)
    # None without an effects function, and after a run that was cut short.
    sandbox: Sandbox | None = None
    # A function of the user's resets a world, which may be in the agent's own memory.
    has_its_own_world: bool = False
    # What it changed in stores. Empty after a run that was cut short.
    world: World = field(default_factory=World)
    # What else it did that a run beside it could meet. Each is to follow "The agent".
    shared: frozenset[str] = frozenset()
    # Errors that arose in the suite's own code, and not in the agent's.
    suite_errors: list[str] = field(default_factory=list)
    # Time that the spans cover in which the agent had returned, and jobs it left were awaited.
    seconds_waited_for_jobs: float = 0
    skips: Skips = Skips()
    # The seconds by which its clock was moved before a redelivery. Spans do not show these.
    redelivered_after: float = 0
    # The timeout classes, as "module:Class", of the clients that the agent has imported.
    client_timeouts: list[str] = field(default_factory=list)
    # With `--replay-model`: the replies that this run was the first to get.
    model_replies: Mapping[Asked, Reply] = field(default_factory=dict)
    # While a tape is recorded: what this run adds to it.
    taped: list[Call] = field(default_factory=list)
    # While one is replayed: the look-ups that it could only guess at.
    off_the_tape: list[str] = field(default_factory=list)
    relay: RelayOutcome | None = None
    tool_calls: list[ToolCallOutcome] = field(default_factory=list)
    # Why there is nothing to test, unless a witness shows an effect.
    why_idle: str | None = None
    # The timeout in seconds, if the run reached it and was ended.
    timed_out_after: float | None = None
    # How the run's process was lost, if it was. `spans` are then those that it had saved.
    process_lost: str | None = None

    @property
    def timed_out(self) -> bool:
        return self.timed_out_after is not None

    @property
    def has_witnessed_effects(self) -> bool:
        """Each is a write, whether or not a span shows it."""
        return bool(self.sandbox and self.sandbox.made) or self.world.has_changed

    @property
    def cut_short(self) -> bool:
        return self.timed_out or self.process_lost is not None
