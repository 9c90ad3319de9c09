"""Databases, queues, files and child processes, as places where a fault can strike under test.

A request is whatever makes a change last: a commit, a statement outside any transaction, a write to
a file, or a program's run. Nothing is judged by its span, since a witness reads what it did.
"""

from dataclasses import dataclass, field

from .. import attributes as attr
from ..contract.canonical import encodable
from ..contract.masking import mask_text
from ..outcomes import Outcome
from .channel import MAX_NAME, Channel, Exchange, Reading
from .messages import Ask, Body, Break, Reply
from .rules import RequestRules

POSTGRESQL, REDIS, SQLITE, FILES, GIT, PROGRAM = (
    "postgresql",
    "redis",
    "sqlite",
    "files",
    "git",
    "program",
)
# Its caller would wait for ever, so it cannot finish unheard.
PROGRAM_WITH_NO_TIMEOUT = "program with no timeout"
PROGRAMS = (PROGRAM, PROGRAM_WITH_NO_TIMEOUT)
SERVERS = (POSTGRESQL, REDIS)

# The statuses that `Send.replied` takes. One that changed nothing is no place for a fault.
CHANGED, UNCHANGED = 200, 409

# By kind. The others answer within the agent's own process, so they have no reply to lose.
FAILURES = {
    POSTGRESQL: (Break.RESET.value,),
    REDIS: (Break.RESET.value,),
    PROGRAM: (Break.TIMEOUT.value,),
}


@dataclass(slots=True, kw_only=True)
class StoreAsk(Ask):
    """Its `host` is the store's name, which is the same in every run: see the witness's `Seen`."""

    kind: str
    # Such as "commit", "EXEC", "write" or "run". It holds none of the data.
    verb: str
    # The only scenario that can strike it, if there is such.
    open_to: str = ""
    port: int | None = None
    body: Body = field(default_factory=lambda: Body(b""))


class Stores(Channel[StoreAsk]):
    def describe(
        self, ask: StoreAsk, rules: RequestRules, *, only_reads: bool, captures: bool
    ) -> Exchange:
        name = encodable(mask_text(f"{ask.verb} {ask.host}"))[:MAX_NAME]
        attributes: attr.Attributes = {
            attr.KIND: attr.REQUEST,
            attr.NAME: name,
            attr.REQUEST_KIND: attr.STORE,
            attr.SERVICE: ask.kind,
            attr.SERVER_ADDRESS: encodable(mask_text(ask.host)),
        }
        if ask.open_to:
            attributes[attr.OPEN_TO] = ask.open_to
        return Exchange(name=name, kind=attr.STORE, attributes=attributes)

    def outcome_of(self, status: int) -> Outcome:
        return Outcome(attr.SUCCESS if status == CHANGED else attr.FAILED)

    def read(self, ask: StoreAsk, exchange: Exchange, reply: Reply) -> Reading:
        return Reading(self.outcome_of(reply.status))

    def refusal(self, failure: str) -> Reply:
        return Reply(status=UNCHANGED)


STORES = Stores()
