"""The rows that flow through the analyzer. Structs, since there is one for every span.

Times are microseconds since the epoch: the finest that every format keeps.
"""

import re
from functools import cache
from typing import Any, Final, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.lookup import Catalogue

# The kinds of record that are not attempts. An attempt's kind is READ, WRITE, COMMIT or REQUEST.
PROBE: Final = "PROBE"
APPROVAL: Final = "APPROVAL"

HOUR: Final = 3_600_000_000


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
    # Equal for the spans of one process, as far as their resource tells.
    process: str = ""
    service: str = ""
    version: str = ""
    failed: bool = False
    message: str = ""
    events: tuple[tuple[str, dict[str, Any]], ...] = ()
    # It is of a request that came in. False where the format does not say.
    is_server: bool = False

    @property
    def error_type(self) -> str | None:
        raised = (
            fields.get("exception.type") for name, fields in self.events if name == "exception"
        )
        found = self.attributes.get("error.type") or next(raised, None)
        return str(found) if found else None


class Call(Struct, gc=False, array_like=True, kw_only=True):
    """The call of a write that a request was sent inside."""

    span_id: str
    start: int
    end: int
    declares_key: bool
    # The key that it declares is in none of the write's requests.
    key_not_sent: bool


# Why a key counts, or does not. Empty for the user's word. `checks.trust` has the rules.
KeyBasis = Literal["", "catalogue", "lookalike", "replay", "unproven", "absent"]


class Remedy(Struct, frozen=True, gc=False, array_like=True, omit_defaults=True, kw_only=True):
    """What keeps a request from taking effect twice, as far as its service is known."""

    title: str
    # "key", one of the catalogue's other fixes, or empty if it is not known.
    fix: str = ""
    key_place: str = ""
    key_lifetime: int | None = None
    hint: str = ""


class RequestFacts(Struct, gc=False, array_like=True, omit_defaults=True, kw_only=True):
    """What a record knows of the request that it stands for."""

    name: str
    # READ, WRITE or MODEL.
    kind: str
    method: str = ""
    path: str = ""
    server: str = ""
    http_status: int | None = None
    # Among its invocation's requests that write.
    index: int | None = None
    in_operation: bool = False
    # The rule that it was described under, if any.
    rule: str = ""
    # For a mail to several people, its identity for each.
    recipient_hashes: tuple[str, ...] = ()
    # A digest of the counts and sums in its reply, beside an id that may be a cart's.
    reply_figures: str = ""
    # Only a test run records these two. The first is equal for sends from the same code.
    call_site: str = ""
    can_be_resent: bool = True
    # A repeat of it is certain only if the replies show two things made.
    needs_proof: bool = False
    # These three are set by `checks.sends`, which describes them. Outside any write, a request of
    # another instrumentation's shares a `step` with its resends.
    call: Call | None = None
    step: int | None = None
    only_idempotent: bool = False
    # For another instrumentation's span: a digest of where it went, how many earlier sends the
    # span also covers, and how many it says have spans of their own.
    address: str = ""
    hidden_resends: int = 0
    # Under test: it is to a model, whose reply called a tool.
    calls_a_tool: bool = False
    resend_number: int = 0
    # These four are as the hook recorded them.
    upsert_ids: str = ""
    service: str = ""
    operation: str = ""
    key_place: str = ""
    # The catalogue or the protocol says that each send of it makes something.
    is_listed: bool = False
    remedy: Remedy | None = None
    # In a test run: what could be cut of its reply.
    reply_form: str = ""
    # It tells apart the calls that share a name.
    call_hash: str = ""

    @property
    def place(self) -> str:
        """Where a PUT or an upsert puts its thing. A repeat is harmless only at the same place."""
        return self.upsert_ids + (self.path if self.method == "PUT" else "")


class Record(Struct, gc=False, array_like=True, omit_defaults=True, kw_only=True):
    """One attempt at a read, a write or a commit, one send of a request, or a probe or approval.

    Rare fields come last, because trailing defaults take no space when a record is encoded.
    """

    trace_id: str
    span_id: str
    start: int
    end: int
    kind: str
    name: str
    # An approval has its decision here.
    status: str
    observation: str
    index: int | None = None
    invocation_id: str = ""
    run_id: str = ""
    environment: str = ""
    process: str = ""
    parent_id: str = ""
    # The text is for people. A default identity has only the hash, which is what is compared.
    identity: str | None = None
    identity_hash: str = ""
    ledger_id: str = ""
    sequence: int | None = None
    file: str | None = None
    line: int | None = None
    delivery_id: str = ""
    service: str = ""
    version: str = ""
    # `user.id` and the like: see `dialects.context`.
    context: dict[str, str] | None = None
    key: str | None = None
    key_hash: str = ""
    effect_id: str | None = None
    effect_hash: str = ""
    replayed: bool = False
    idempotent: bool = False
    per_invocation: bool = False
    # A start record: the copy that the journal saves before a write's body runs.
    pending: bool = False
    # In place of `Settings.key_lifetime`.
    key_lifetime: int | None = None
    # What the status rests on, where that is weak: `attr.UNCLASSIFIED` or `attr.OWN_ERROR`.
    basis: str = ""
    transactional: bool = False
    fault: str | None = None
    error: str | None = None
    # JSON text, where it was captured.
    arguments: str | None = None
    result: str | None = None
    # The hook or other instrumentation that saw the call. Empty for `@read` and `@write`.
    layer: str = ""
    # It comes from another instrumentation's tool span, not from a span of ours.
    foreign: bool = False
    # A hook saw some write start inside this call.
    wraps_writes: bool = False
    # The name of a write inside this call that may, or may not, be the call's own effect.
    maybe_same_as: str | None = None
    # The name of a tool around this write that was taken to be the same write.
    stands_for: str | None = None
    # Under a tool rule, the identity in its other spelling. With `match = "exact"`, the hash
    # that ignores spelling; with "loose", where `identity_hash` is that one, the exact hash.
    loose_hash: str = ""
    exact_hash: str = ""
    currency: str = ""
    # What a probe found.
    count: int = 0
    settled: bool = False
    request: RequestFacts | None = None
    # The requests that were sent inside a write, in order.
    sends: tuple["Record", ...] = ()
    key_sent_in: str = ""
    # Only a rule says that its span is a call.
    is_a_guess: bool = False
    # It may be only a wrapper around a span of the same tool and instrumentation.
    has_a_wrapper: bool = False
    # It declared other keys before `key`.
    key_changed: bool = False
    # For another instrumentation's span: the invocation around it, whose seal does not count it.
    delivered_in: str = ""
    key_basis: KeyBasis = ""
    # For how long a replay has shown its service to keep a key.
    key_shown_for: int = 0
    # Its repeats mean nothing, by `@write(harmless=True)`. `Settings.excuses` adds the option.
    harmless: bool = False
    # It stands for this many attempts that all did as it did: see compiled/src/repeats.rs.
    times: int = 1

    def as_tried_in(self, attempt: "Record") -> "Record":
        """One more attempt at this write, which only another instrumentation's span saw."""
        return replace(
            self,
            span_id=attempt.span_id,
            start=attempt.start,
            end=attempt.end,
            status=attempt.status,
            observation=attempt.observation,
            basis="",
            error=attempt.error,
            key=None if self.key_changed else self.key,
            key_hash="" if self.key_changed else self.key_hash,
            result=None,
            effect_id=None,
            effect_hash="",
            replayed=False,
        )


def given_delivery_id(record: Record) -> str:
    """The delivery id that the agent gave. One that the suite made up names no message."""
    return "" if record.delivery_id.startswith(attr.SUITE_DELIVERY_PREFIX) else record.delivery_id


Execution = Literal["succeeded", "failed", "crashed"]


class Seal(Struct, gc=False, array_like=True, kw_only=True):
    """An invocation's own span, which says how many records the invocation had."""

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
    outcome: Execution
    request_count: int = 0


class Problem(Struct, order=True):
    """Something in the input that could not be read, and may have held a write."""

    source: str
    place: str
    cause: str

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.source, self.place))) + f": {self.cause}"


@cache
def _any_of(names: tuple[str, ...]) -> re.Pattern[str]:
    patterns = (".*".join(map(re.escape, each.split("*"))) for each in names)
    return re.compile("|".join(patterns), re.DOTALL)


class Settings(Struct, frozen=True, kw_only=True):
    """The options that change what the checks conclude."""

    given_key_lifetime: int | None = None
    catalogue: Catalogue = field(default_factory=Catalogue)
    window: int | None = None
    per_trace: bool = False
    require_sealed: bool = False
    grace: int = 0
    # Under `test`: a write that a fault causes to be lost is an error.
    exactly_once: bool = False
    # The suite can look at the sandbox itself, so its advice is `--effects` and not a probe.
    under_test: bool = False
    # Whether requests that nothing marks are judged as writes. By default, if no write is marked.
    judge_requests: bool | None = None
    # The operations, requests, tables, columns and files whose repeats mean nothing.
    harmless: tuple[str, ...] = ()

    def is_harmless(self, name: str) -> bool:
        """Whether the option lists `name`. A `*` in it matches anything."""
        return bool(self.harmless) and _any_of(self.harmless).fullmatch(name) is not None

    def excuses(self, record: Record) -> bool:
        """Whether its repeats mean nothing, by its mark or by the option."""
        return record.harmless or self.is_harmless(record.name)

    @property
    def key_lifetime(self) -> int:
        """That of a key which rests on the user's word."""
        return 24 * HOUR if self.given_key_lifetime is None else self.given_key_lifetime
