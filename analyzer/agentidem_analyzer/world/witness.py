"""The seam for a store. A witness says what a run has changed in it, as plain data that pickles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

# JSON's values. A witness gives bytes as their text or their digest, and a time in ISO 8601.
Fields = Mapping[str, Any]

# The inodes of the sockets that a hooked client, a log or the suite has connected.
not_the_agents: set[int] = set()


@dataclass(frozen=True, kw_only=True)
class Change:
    """One thing that was added, altered or removed."""

    # Its table, key or file, by a name that does not depend on where the store is.
    place: str
    # What a report calls it: "row", "line", "entry", "value", "file", "commit" and so on.
    noun: str
    before: Fields | None = None
    after: Fields | None = None
    # For a place whose name may be made afresh in each run, such as "outbox/*.json" or "job:*".
    family: str = ""
    # The fields that the store numbers by itself, as it does a serial id.
    generated: tuple[str, ...] = ()
    # The store could not hold it twice: a constraint covers what the agent gave, or it is a key's
    # one value, or its file was written whole.
    is_unique: bool = False
    # It cannot be altered once it is there, as a queue's entry or a commit cannot.
    is_fixed: bool = False
    # By how many bytes, for a file of which only the digest is known.
    grew: int | None = None
    # A line or a short file as it was written, by whose form a log is known.
    text: str | None = field(default=None, compare=False)


def message_on(channel: str, fields: Fields, family: str = "") -> Change:
    return Change(place=channel, family=family, noun="message", after=fields, is_fixed=True)


class Witness(Protocol):
    def changes(self) -> list[Change]:
        """Since it began to watch, and in the store's own order. Raises `InputError`."""


@dataclass(frozen=True, kw_only=True)
class Copy:
    """A private copy of a store that `--store` names. It is at one address for a whole suite."""

    variable: str
    # One of the kinds in `channels.stores`.
    kind: str
    # For the variable, in the form that it had.
    value: str
    # Each is a resolved path, or a server's URL.
    place: str
    original: str
    # The variable by which its store is known, if it shares another's.
    shared_with: str = ""


class Spelling(NamedTuple):
    """What a variable's value names, and in which form."""

    # The same for every spelling: the parts of a resolved path, or a server and a database.
    where: tuple[str, ...]
    # Takes the `place` of a copy, and gives the value that names it in this form.
    value_at: Callable[[str], str]


def on_a_server(kind: str, host: str, port: int, database: object) -> tuple[str, ...]:
    is_local = host.lower() in ("localhost", "127.0.0.1", "::1") or host.startswith("/")
    return kind, "localhost" if is_local else host.lower(), str(port), str(database)


class Store(Witness, Protocol):
    """What keeps a `Copy`. It watches from the last reset."""

    @property
    def copy(self) -> Copy: ...

    def reset(self) -> None:
        """Make the copy what the original was when the suite began."""


@dataclass(frozen=True, kw_only=True)
class Seen:
    """What one run changed in one store."""

    kind: str
    # As its exchanges name it: its variable, or else its file or its address.
    name: str
    # `--store` named it, so each run starts from the same state and nobody else writes there.
    is_named: bool
    changes: list[Change]
    # Its file or folder, resolved. Empty for a server.
    path: str = ""


@dataclass(frozen=True, kw_only=True, order=True)
class Unseen:
    """Something that the agent may have changed, and that nobody witnessed."""

    # As `--harmless` takes it: an address, a path or a program.
    name: str
    # To follow "The agent", as "connected to 127.0.0.1:3306".
    what: str
    # A marked write uses it, so the user has said what happens there.
    is_marked: bool = field(default=False, compare=False)
    # What would let the suite see it, if that is not the usual.
    fix: str = field(default="", compare=False)


@dataclass(frozen=True, kw_only=True)
class StoodIn:
    """What the stand-in answered in one run."""

    # Each one's name, beside what played it: "service", "echo", "moto" or "mail".
    services: tuple[tuple[str, str], ...] = ()
    # When the agent got an answer that may have missed a write, in a span's time.
    guesses: tuple[int, ...] = ()
    # The writes of several items that it cannot make fail in part.
    whole_batches: tuple[str, ...] = ()
    # Its model made a tool call again, since that had failed.
    repeated_a_call: bool = False
    # As the scripted model was told it, with any secret still in it.
    last_tool_result: str = field(default="", repr=False)


@dataclass(frozen=True, kw_only=True)
class World:
    stood_in: StoodIn = StoodIn()
    seen: list[Seen] = field(default_factory=list)
    unseen: list[Unseen] = field(default_factory=list)
    # Sentences on what the system would not let us look at.
    blind_spots: list[str] = field(default_factory=list)
    # When the run was watched, in Unix time.
    began: float = field(default=0, compare=False)
    ended: float = field(default=0, compare=False)

    @property
    def has_changed(self) -> bool:
        return any(each.changes for each in self.seen)
