"""The rows that flow through the analyzer. Structs, since there is one for every span.

Times are microseconds since the epoch: the finest that every format keeps.
"""

from typing import Any, Final, Literal

from msgspec import Struct

# Records that are not operations, but take a place among them.
PROBE: Final = "PROBE"
APPROVAL: Final = "APPROVAL"

HOUR: Final = 3_600_000_000
# Some formats round a time to the microsecond, where the others cut it.
TIME_ROUNDING: Final = 1


class Span(Struct, gc=False):
    """A span from any format. A number or a boolean may still be text, as Zipkin leaves it."""

    trace_id: str
    span_id: str
    parent_id: str
    name: str
    start: int
    end: int
    attributes: dict[str, Any]
    environment: str
    failed: bool = False
    message: str = ""
    events: tuple[tuple[str, dict[str, Any]], ...] = ()


class Record(Struct, gc=False, array_like=True, omit_defaults=True):
    """One attempt at a read or a write. Rare fields come last, where they cost no space."""

    trace_id: str
    span_id: str
    start: int
    end: int
    kind: str
    name: str
    status: str
    observation: str
    index: int | None = None
    invocation_id: str = ""
    run_id: str = ""
    environment: str = ""
    parent_id: str = ""
    identity: str | None = None
    identity_hash: str = ""
    ledger_id: str = ""
    sequence: int | None = None
    file: str | None = None
    line: int | None = None
    delivery_id: str = ""
    key: str | None = None
    key_hash: str = ""
    effect_id: str | None = None
    effect_hash: str = ""
    replayed: bool = False
    idempotent: bool = False
    per_invocation: bool = False
    pending: bool = False
    fault: str | None = None
    error: str | None = None
    arguments: str | None = None
    result: str | None = None
    # From a tool rule: the hook or instrumentation that saw the call, and its spelling.
    layer: str = ""
    wraps_writes: bool = False
    loose_hash: str = ""
    exact_hash: str = ""  # where `identity_hash` is the loose one
    currency: str = ""
    # Of a probe. An approval has its decision in `status`.
    count: int = 0
    settled: bool = False


class ToolCall(Struct, gc=False, array_like=True):
    """Another instrumentation's tool span. Arguments and result are JSON, where recorded."""

    span_id: str
    parent_id: str
    start: int
    end: int
    name: str
    dialect: str
    environment: str
    status: str
    error: str | None
    arguments: str | None
    result: str | None


class Seal(Struct, gc=False, array_like=True):
    """An invocation's own span."""

    invocation_id: str
    trace_id: str
    span_id: str
    name: str
    start: int
    end: int
    run_id: str
    delivery_id: str
    operation_count: int
    unsettled_count: int
    outcome: Literal["succeeded", "failed", "crashed"]


class Problem(Struct, order=True):
    """Something in the input that could not be read, and may have held a write."""

    source: str
    place: str
    cause: str

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.source, self.place))) + f": {self.cause}"


class Settings(Struct, frozen=True, kw_only=True):
    """The options that change what the checks conclude."""

    key_lifetime: int = 24 * HOUR
    window: int | None = None
    per_trace: bool = False
    require_sealed: bool = False
    grace: int = 0
