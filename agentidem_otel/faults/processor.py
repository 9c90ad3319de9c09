"""The span processor that aims faults."""

import os
from collections.abc import Iterable

from opentelemetry.context import Context
from opentelemetry.sdk.trace import Span, SpanProcessor

from .. import attributes as attr
from .._attempt import chosen_faults
from .._context import log
from .._operation import ErrorSource
from .._steps import due
from .case import FaultCase
from .plan import FaultPlan


class FaultInjectingSpanProcessor(SpanProcessor):
    """Chooses the fault and labels the span; the `@read` or `@write` wrapper carries it out.

    It never raises from a hook, because the SDK would lose the span. A provider cannot drop a
    processor, so add one, and switch it with `install` and `clear`.
    """

    def __init__(
        self,
        case: FaultCase | Iterable[FaultCase] | None = None,
        *,
        error: ErrorSource | None = None,
    ) -> None:
        self.install(case or (), error=error)

    def install(
        self, case: FaultCase | Iterable[FaultCase], *, error: ErrorSource | None = None
    ) -> None:
        """Replace the installed faults. Each fires once."""
        plan = FaultPlan([case] if isinstance(case, FaultCase) else case, error)
        for fault in plan.faults:
            if fault.scenario.needs_suite:
                raise ValueError(
                    f"{fault.case.scenario} has to call the agent, which a span processor "
                    "cannot do. Run it with test_agent or `agentidem-otel test`."
                )
        self._follow(plan)

    def _follow(self, plan: FaultPlan) -> None:
        self._plan = plan
        self._process = os.getpid()

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Land any late write that has no invocation to land it."""
        for step in due(None):
            step.run()
        return True

    def clear(self) -> None:
        self.force_flush()
        self.install(())

    @property
    def fired(self) -> bool:
        """Whether every installed fault has fired. A span that is not sampled gets none."""
        return bool(self._plan.faults) and all(fault.fired for fault in self._plan.faults)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        try:
            if self._plan.faults and self._process == os.getpid():
                self._aim(span)
        except Exception:
            log.exception("could not choose a fault")

    def _aim(self, span: Span) -> None:
        attributes, scope = span.attributes or {}, span.instrumentation_scope
        # Only our own wrappers can carry a fault out.
        if attr.KIND not in attributes or scope is None or scope.name != attr.TRACER_NAME:
            return
        index = attributes.get(attr.INDEX)
        fault = self._plan.choose(
            str(attributes[attr.KIND]), span.name, index if isinstance(index, int) else None
        )
        if fault is not None:
            span.set_attribute(attr.FAULT_SCENARIO, fault.case.scenario)
            span.set_attribute(attr.FAULT_PHASE, fault.case.phase or "")
            chosen_faults[span.get_span_context().span_id] = fault


def processor_for(plan: FaultPlan) -> FaultInjectingSpanProcessor:
    """For the suite, which also carries out the scenarios that call the agent."""
    processor = FaultInjectingSpanProcessor()
    processor._follow(plan)
    return processor
