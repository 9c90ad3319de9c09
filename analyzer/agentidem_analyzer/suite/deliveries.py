"""All the deliveries of one run."""

from contextvars import copy_context

from agentidem_otel._context import Run, locate
from agentidem_otel._ledger import new_id
from agentidem_otel._steps import WaitUntil
from agentidem_otel.faults.plan import FaultPlan

from .delivery import Delivery
from .loops import Loop
from .race import Race
from .trial import Pace, Subject


class Deliveries:
    def __init__(self, subject: Subject, plan: FaultPlan, run: Run, loop: Loop, pace: Pace) -> None:
        self._subject = subject
        self._plan = plan
        self._run = run
        self._loop = loop
        self._pace = pace
        self._delivery_id = new_id()
        self._abandoned = False
        self.made: list[Delivery] = []
        self.races: list[Race] = []
        plan.race = self._race

    def _new(self) -> Delivery:
        self.made.append(Delivery(self._subject, self._delivery_id, self._run, self._pace))
        return self.made[-1]

    def deliver_all(self) -> None:
        self._context = copy_context()
        while not self._abandoned and (not self.made or self._plan.delivers_again()):
            delivery = self._new()
            delivery.deliver(self._loop)
            rivals = WaitUntil(lambda: all(race.ended() for race in self.races))
            if delivery.loop:  # a rival may be on this loop, which must keep turning
                self._loop.run(rivals.run_async())
            else:
                rivals.run()

    def _race(self) -> Race:
        invocation = locate()[1]
        held = next((each for each in self.made if each.state is invocation), self.made[-1])
        self.races.append(Race(held, self._new(), self._context, self._pace, self._subject.timeout))
        return self.races[-1]

    def abandon(self) -> None:
        """Whatever is left of a hung run may write nothing more."""
        self._abandoned = True
        for delivery in self.made:
            if delivery.state is not None:
                delivery.state.dead = True
        self._loop.abandon()
