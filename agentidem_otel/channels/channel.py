"""The seam for a protocol. Hooks, the relay and faults know a request only through it."""

from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from .. import attributes as attr
from ..attributes import Attributes
from ..catalogue.schema import Call, Service
from ..contract.canonical import digest, encodable
from ..contract.masking import mask_text
from ..contract.masking.stand_ins import masked_ids
from ..contract.masking.values import carried, settings_version
from ..outcomes import Outcome
from .keys import Key
from .messages import Answer, Ask, Break, Reply
from .model_turns import TurnRequest
from .paths import hidden
from .rules import KEY_FIELD, Matched, RequestRules

A = TypeVar("A", bound=Ask)

# The ways in which a request fails, by the names that a case gives them after `error=`.
RESET = Break.RESET.value
BREAKS = tuple(each.value for each in Break)
# It says that nothing was done, so no gateway gives it for a request that it has passed on.
TOO_MANY_REQUESTS = "429"

# A reply that does not show whether anything was done.
UNCLEAR = Outcome(attr.UNKNOWN, attr.UNCLASSIFIED)

MAX_NAME = 128
_MAX_ID = 255


@dataclass(slots=True, kw_only=True)
class Exchange:
    """What a request means, and the attributes of its span."""

    name: str
    # READ, WRITE or MODEL.
    kind: str
    idempotent: bool = False
    # It opens a connection on which anything may follow, as a WebSocket does.
    is_opaque: bool = False
    # What it asks for, as data. None where that is not known, or was not looked at.
    fields: Any = None
    # One that rides on the channel's, such as "graphql", and has replies of its own form.
    protocol: str = ""
    # What that protocol calls it, as the catalogue would list it.
    operation: str = ""
    service: Service | None = None
    call: Call | None = None
    # Its reply says what later requests mean.
    teaches: bool = False
    rule: Matched | None = None
    attributes: Attributes = field(default_factory=dict)

    @property
    def writes(self) -> bool:
        return self.kind == attr.WRITE

    def settle(
        self, ask: Ask, rule: Matched | None, *, only_reads: bool, secrets: list[str]
    ) -> None:
        """Let the user's rule and a `@read` around it have the last word, and name the span."""
        attributes = self.attributes
        if rule is not None:
            self.rule, self.name = rule, rule.name
            self.idempotent = rule.rule.idempotent
            if rule.rule.kind == "write" or self.kind != attr.MODEL:
                self.kind = rule.rule.kind.upper()
            shown = hidden(rule.name, secrets)
            attributes[attr.REQUEST_RULE] = rule.label.replace(rule.name, shown)
        # Two rules that differ only in a token keep different names.
        self.name = encodable(hidden(self.name, secrets, in_a_name=rule is None))
        if only_reads and self.kind != attr.MODEL:
            self.kind = attr.READ
        attributes[attr.KIND] = attr.REQUEST
        attributes[attr.NAME] = self.name
        attributes[attr.REQUEST_KIND] = self.kind
        attributes[attr.SERVER_ADDRESS] = ask.host
        if ask.port:
            attributes[attr.SERVER_PORT] = ask.port
        if self.service:
            attributes[attr.SERVICE] = self.service.name
            if self.operation and self.operation != self.name:
                attributes[attr.REQUEST_OPERATION] = encodable(self.operation)

    def set_key(self, key: Key | None) -> None:
        if key is not None:
            self.attributes |= id_attributes(key.text, attr.KEY, attr.KEY_HASH)
            self.attributes[attr.KEY_PLACE] = _shown_place(
                key.place[:_MAX_ID], settings_version(), carried.additions
            )

    def apply_rule(self, fields: dict[str, Any], attributes: Attributes) -> None:
        """Put the identity and the key that its rule finds in `fields` among `attributes`."""
        if self.rule is not None:
            if self.rule.rule.identity:  # if its fields are absent, the request has no identity
                del attributes[attr.IDENTITY_HASH]
            if attr.KEY in attributes and KEY_FIELD in (self.rule.rule.identity or ()):
                fields = fields | {KEY_FIELD: attributes[attr.KEY]}
            found = self.rule.attributes_for(fields)
            attributes |= found | masked_ids(found)
            if attr.KEY_HASH in found:
                attributes[attr.KEY_PLACE] = attr.BY_RULE


class Reading(NamedTuple):
    """What a write's reply says."""

    outcome: Outcome
    effect_id: str | None = None
    # The service says that it answered from an earlier request.
    replayed: bool = False
    # A digest of the counts and sums beside an id that may be only a container's.
    figures: str = ""
    # It shows that the service takes no notice of this request's key.
    ignores_key: bool = False


class Channel(ABC, Generic[A]):
    # How its requests can fail. The first is the default, and the rare ones must be asked for.
    failures: ClassVar[tuple[str, ...]] = (*BREAKS, TOO_MANY_REQUESTS)
    rare_failures: ClassVar[tuple[str, ...]] = ()
    # The attribute that has a reply's status, if a standard names one.
    status_attribute: ClassVar[str | None] = None
    # The names of the requests that write by the protocol's own word, so that no proof is needed.
    sure_writes: ClassVar[tuple[str, ...]] = ()
    # Its name, if it has no idempotency key that servers honour.
    keyless_protocol: ClassVar[str] = ""

    @abstractmethod
    def describe(
        self, ask: A, rules: RequestRules, *, only_reads: bool, captures: bool
    ) -> Exchange | None:
        """None for one that is to be ignored.

        Args:
            only_reads: It is made inside a `@read`.
            captures: Its fields may be exported.
        """

    @abstractmethod
    def outcome_of(self, status: int) -> Outcome:
        """Of a write, as far as its reply's status tells."""

    @abstractmethod
    def read(self, ask: A, exchange: Exchange, reply: Reply) -> Reading:
        """For a write. The body may be empty or cut short."""

    @abstractmethod
    def refusal(self, failure: str) -> Reply:
        """The reply for one of its failures that is no `Break`."""

    def failure(self, name: str) -> Answer:
        """A failure that this protocol does not have is a reset."""
        if name in BREAKS:
            return Break(name)
        return self.refusal(name) if name in self.failures + self.rare_failures else Break.RESET

    def body_may_tell(self, head: Reply) -> bool:
        """Whether the body of this reply is worth reading."""
        return True

    def form_of(self, ask: A, exchange: Exchange, head: Reply) -> str:
        """What could be cut of this reply, if anything."""
        return ""

    def learn(self, ask: A, reply: Reply) -> None:
        """For an exchange that `teaches`. The body may not be whole yet."""

    def turn_request(self, ask: A) -> TurnRequest | None:
        """None unless it asks a model for a turn, in an API that we can read."""
        return None

    def carries(self, ask: A, key: str) -> bool:
        """Whether the service is given this key where it could act on it."""
        return False

    def credentials(self, ask: A) -> str:
        """The parts that say who is asking."""
        return ""

    def outline(self, ask: A) -> object:
        """Data with the names of all its parts. Their values do not matter."""
        return None

    def content_hash(self, ask: A) -> str:
        """The same for two that ask for the same."""
        return ask.body.digest()


@dataclass(frozen=True, kw_only=True)
class Transcript:
    """What a request asks for, readable, and with no secret but in `marks`."""

    method: str
    path: str = ""
    query: dict[str, Any] = field(default_factory=dict)
    body: Any
    # By name, the other values by which a service may know a write for a repeat.
    marks: dict[str, str] = field(default_factory=dict)


class ServiceChannel(Channel[A]):
    """One that leads to a service, whose replies a tape can hold."""

    @abstractmethod
    def transcript(self, ask: A, exchange: Exchange, ids: Container[str]) -> Transcript:
        """`ids` came in earlier replies, so they are no secrets, however random they look."""


@lru_cache(maxsize=256)
def _shown_place(place: str, *_versions_of_secrets: int) -> str:
    return encodable(mask_text(place))


def id_attributes(text: str, name: str, hash_name: str) -> Attributes:
    """For a key or an effect id. Nobody chose to export it, so its text is masked and cut."""
    shown = hidden(text) if text.startswith("/") else text  # a reply's Location
    return {name: encodable(mask_text(shown[: 16 * _MAX_ID])[:_MAX_ID]), hash_name: digest(text)}
