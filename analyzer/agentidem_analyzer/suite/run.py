"""One run of any target: reset, deliver until the faults bring no more, and look at the world."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from msgspec import structs
from opentelemetry.sdk.trace import SpanProcessor

from agentidem_otel.channels.guard import Guard
from agentidem_otel.channels.model_replay import ModelReplay
from agentidem_otel.channels.registry import FAILURES
from agentidem_otel.export.otlp_json import encode_line
from agentidem_otel.faults.injector import Injector
from agentidem_otel.faults.plan import FaultPlan
from agentidem_otel.recording.context import Clients
from agentidem_otel.recording.operation import ErrorSource

from ..engine.in_memory import analyze_spans
from ..errors import BaselineError, CommandBaselineError, InputError
from ..model.records import Span
from ..readers.sources.sdk import from_sdk
from ..running.deadline import call_in_time
from ..running.loops import Loop
from ..targets.invocation import new_delivery_id
from ..targets.runs import A_DAY_LATER, InvariantOutcome, RunPlan, RunRecord
from ..targets.target import Deliveries, Race, Stage, StartAgain, Target
from ..world.discovery import Discovery
from ..world.effects import EffectsFunction, change_from_now
from ..world.stand_in import StandIn
from ..world.stand_in.tape.player import Player
from ..world.stand_in.tape.recorder import Recorder
from ..world.stores import Stores
from ..world.witness import World
from .capture import SpanCapture
from .cases import errors_of
from .loading import DEFAULT_ERROR, load_error
from .setup import Setup


def run_once(
    target: Target,
    setup: Setup,
    loop: Loop,
    plan: RunPlan,
    *processors: SpanProcessor,
    labels: Mapping[str, str] | None = None,
) -> RunRecord:
    """`loop` is where the user's functions run. `labels` are attributes for every span."""
    timeout, name = setup.options.timeout, target.name
    with setup.guarded() as guard, closing(setup.discovery(guard)) as discovery:
        if setup.reset:
            call_in_time(setup.reset, f"the reset of {name}", loop, timeout)
        witness = setup.effects and EffectsFunction(setup.effects, name, loop, timeout)
        change = witness and change_from_now(witness)
        guard.substitute = stand_in = StandIn(
            setup.script, addresses=setup.addresses, catalogue=setup.settings.catalogue
        )
        with_the_tape = _put_on_the_tape(plan, guard, stand_in)
        processors = (*processors, stand_in.stubborn)
        try:
            record = _deliver(target, setup, plan, guard, discovery, processors, labels or {})
        except BaselineError:
            if stand_in.misfit:  # which is why the command failed
                raise InputError(stand_in.misfit) from None
            raise
        guard.substitute, guard.is_replaying = None, False
        record = with_the_tape(record)
        if stand_in.misfit and not plan.faults:
            raise InputError(stand_in.misfit)
        # A hung run may still hold a lock that a witness needs.
        world = World() if record.cut_short else discovery.world()
        stood_in = stand_in.stood_in()
        if plan.cue and plan.cue.tape:
            stood_in = replace(stood_in, services=(*stood_in.services, ("the tape", "tape")))
        world = replace(world, seen=[*world.seen, *stand_in.seen()], stood_in=stood_in)
        world = replace(world, ended=world.ended + record.redelivered_after)
        record = _by_the_agents_clock(replace(record, world=world, shared=discovery.all_shared()))
        # Before any reset, and on the user's thread, since invariants may look at the real state.
        check = partial(check_invariants, setup, record.spans, cut_short=record.cut_short)
        invariants = loop.call(check)
        made = change() if change and not record.cut_short else None
    return setup.ran(replace(record, invariants=invariants, sandbox=made))


def _by_the_agents_clock(record: RunRecord) -> RunRecord:
    """A retry after minutes that were skipped has outlived a short key all the same."""
    if not record.skips.times:
        return record
    moved, stood_in = record.skips.as_they_saw, record.world.stood_in
    stood_in = replace(stood_in, guesses=tuple(map(moved, stood_in.guesses)))
    return replace(
        record,
        spans=[structs.replace(x, start=moved(x.start), end=moved(x.end)) for x in record.spans],
        world=replace(record.world, stood_in=stood_in),
    )


def _put_on_the_tape(
    plan: RunPlan, guard: Guard, stand_in: StandIn
) -> Callable[[RunRecord], RunRecord]:
    """Gives what adds the tape's part to the run's record."""
    if plan.cue is None:
        return lambda record: record
    if plan.cue.tape is None:
        guard.substitute = recorder = Recorder(stand_in)
        return lambda record: replace(record, taped=recorder.calls())
    guard.substitute = player = Player(plan.cue.tape, plan.cue, stand_in, guard)
    guard.is_replaying = True
    return lambda record: replace(record, off_the_tape=sorted(set(player.guessed)))


def run_in(stores: Stores, runner: Callable[[RunPlan], RunRecord], plan: RunPlan) -> RunRecord:
    """The same from the suite's own process, which keeps the copies that `--store` asks for."""
    record = None
    while record is None:
        stores.reset()
        with suppress(StartAgain):
            record = runner(plan)
    if not record.cut_short:
        world = replace(record.world, seen=[*stores.seen(), *record.world.seen])
        record = replace(record, world=world)
    if record.why_idle and not record.has_witnessed_effects:
        raise CommandBaselineError(record.why_idle)
    return record


def _deliver(
    target: Target,
    setup: Setup,
    plan: RunPlan,
    guard: Guard,
    discovery: Discovery,
    processors: tuple[SpanProcessor, ...],
    labels: Mapping[str, str],
) -> RunRecord:
    options = setup.options
    faults = FaultPlan(
        plan.faults,
        error=_exceptions_of(plan) or setup.error,
        failures=[name if name in FAILURES else None for name in errors_of(plan)],
        judge_requests=plan.judge_requests,
        reads_handlers=True,
        steps=target.steps.names,
    )
    replay = None if plan.model_replies is None else ModelReplay(plan.model_replies)
    clients = None if setup.rules is None else Clients(setup.rules, replay, plan.judge_requests)
    injector = Injector(faults)
    capture = SpanCapture(
        injector, *processors, export=options.export, labels=labels, clients=clients
    )
    stage = Stage(
        plan=plan,
        faults=faults,
        provider=capture.provider,
        run=capture.run,
        guard=guard,
        discovery=discovery,
        delivery_ids=tuple(new_delivery_id() for _ in target.steps.names),
        timeout=options.timeout,
        hold=setup.hold,
    )
    races: list[Race] = []
    steps_left = deque(range(len(target.steps.names)))
    with closing(injector), target.deliveries(stage) as deliveries:

        def start_race() -> Race:
            races.append(race := deliveries.race(0 if races else setup.hold))
            return race

        faults.start_race = start_race
        finished = deliveries.in_time(
            partial(_each_step, steps_left, deliveries, faults, options.exactly_once, plan.delay)
        )
    spans = list(capture.spans)
    record = RunRecord(
        spans=[from_sdk(span) for span in spans],
        otlp_lines=b"".join(map(encode_line, spans)),
        faults=faults.outcomes(),
        steps=target.steps,
        steps_left=len(steps_left),
        has_its_own_world=bool(options.reset),
        races=[race.outcome() for race in races],
        model_replies=dict(replay.learned) if replay else {},
        timed_out_after=None if finished else options.timeout,
    )
    return deliveries.describe(record)


def _each_step(
    left: deque[int], deliveries: Deliveries, faults: FaultPlan, exactly_once: bool, delay: float
) -> None:
    """A step may need those before it, so none follows one that has failed, or is held up."""
    while left:
        step = left.popleft()
        # A later step might rightly fail after the wait, but a day later only repeats count.
        is_delayed = not left or delay == A_DAY_LATER
        if not _until_done(step, deliveries, faults, exactly_once, delay if is_delayed else 0):
            return
    for step in faults.late_steps():
        deliveries.deliver(step)


def _until_done(
    step: int, deliveries: Deliveries, faults: FaultPlan, exactly_once: bool, delay: float
) -> bool:
    """Whether any of its deliveries succeeded."""
    # Whether a write is lost shows only once a failed delivery has come again.
    owes_redelivery = exactly_once and bool(faults.faults)
    is_done = False
    while True:
        is_done |= (succeeded := deliveries.deliver(step))
        if faults.take_redelivery(step, delivery_failed=not succeeded):
            if delay:
                deliveries.move_the_clock(delay)
                delay = 0
            continue
        if succeeded or not owes_redelivery:
            return is_done
        owes_redelivery = False


def _exceptions_of(plan: RunPlan) -> ErrorSource | None:
    """The plan's errors, less those that are a request's failures."""
    names = [
        DEFAULT_ERROR if x in FAILURES else x for x in (plan.error or DEFAULT_ERROR).split(",")
    ]
    return None if set(names) == {DEFAULT_ERROR} else load_error(",".join(names))


def check_invariants(setup: Setup, spans: list[Span], *, cut_short: bool) -> list[InvariantOutcome]:
    if not setup.invariants:
        return []
    invariants = setup.invariants
    if cut_short:
        # The verdict will use only the monotonic ones. The others are not called, since the hung
        # run may still hold a lock that they need.
        invariants = tuple(
            each if each.monotonic else replace(each, check=lambda _history: None)
            for each in invariants
        )
    results = analyze_spans(spans, setup.settings, invariants).invariants
    return [
        InvariantOutcome(result=result, monotonic=invariant.monotonic)
        for invariant, result in zip(invariants, results, strict=True)
    ]
