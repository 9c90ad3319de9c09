"""Whether each run has its world to itself, as the options and the runs so far show."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from agentidem_otel import attributes as attr
from agentidem_otel.channels.stores import FILES, GIT, SERVERS, SQLITE

from ..checks.trust import call_of
from ..dialects.requests import writes
from ..engine.in_memory import records_in
from ..targets.runs import RunRecord
from ..world.bookkeeping import without_bookkeeping
from ..world.stores import server_kind
from ..world.witness import Seen
from .setup import Setup
from .verdict.comparison import Effect, compare, expected_from, flat

# A pool of processes makes its semaphores there.
_SHARED_MEMORY = "/dev/shm"
_OWN_WORLD = "Give each run its own with --store and --stand-in."


def why_shared(setup: Setup) -> str | None:
    """Each reason here follows "since"."""
    options = setup.options
    if setup.tape and not setup.tape.exists():
        return "the tape is being recorded."
    if options.reset or options.reset_command or options.effects or options.effects_command:
        return f"a reset or a list of effects is for one world that they share. {_OWN_WORLD}"
    if not options.clients:
        return "with --no-clients nothing shows what they share."
    if options.export:
        return "--export sends their spans to one back end."
    if not all(isinstance(each, str) for each in options.invariants):
        return "the invariants are in this process. Give their module's name."
    for name, _, url in (each.partition("=") for each in options.upstream):
        if server_kind(url or os.environ.get(name, "")):
            return f"they share {name}. Give it to --store, and not to --upstream."
    return None


class Sharing:
    """For one suite."""

    def __init__(self) -> None:
        self._logs: set[str] = set()
        self._scratch: set[str] = set()
        self._runs = 0

    @property
    def needs_another_run(self) -> bool:
        """One run cannot show whether a temporary file has a fixed name, as a lock has."""
        return bool(self._scratch) and self._runs < 2

    def shown_by(self, record: RunRecord) -> str | None:
        self._runs += 1
        world = record.world
        if record.cut_short:
            return "one of them hung or died, which another beside it might cause."
        in_place = [x for x in world.seen if _is_in_place(x) and not self._is_no_state(x)]
        touched = [
            *(f"uses {each.path if '*' in each.name else each.name}" for each in in_place),
            *(each.what for each in world.unseen),
            *sorted(record.shared),
        ]
        if touched:
            return f"they share a world: the agent {touched[0]}. {_OWN_WORLD}"
        if record.relay and record.relay.unjudged:
            return f"{record.relay.unjudged[0]} passed through the relay unseen."
        if world.blind_spots:
            return f"they may share what was not watched. {world.blind_spots[0]}"
        return None

    def _is_no_state(self, seen: Seen) -> bool:
        """A log, or a temporary place that holds nothing and whose name no other run has used."""
        if seen.kind != FILES:
            return False
        if seen.changes:
            only_adds = all(x.text and x.before is None for x in seen.changes)
            if is_a_log := only_adds and not without_bookkeeping(seen)[0].changes:
                self._logs.add(seen.path)
            return is_a_log
        if seen.path in self._logs:
            return True
        is_new = seen.path not in self._scratch
        self._scratch.add(seen.path)
        folders = (os.path.realpath(tempfile.gettempdir()), _SHARED_MEMORY)
        is_temporary = any(map(Path(seen.path).is_relative_to, folders))
        return is_new and is_temporary and _holds_nothing(seen.path)


def _holds_nothing(path: str) -> bool:
    """It is gone, or is an empty folder such as a killed program leaves."""
    try:
        return not any(Path(path).iterdir())
    except OSError:
        return not os.path.lexists(path)


def _is_in_place(seen: Seen) -> bool:
    return not seen.is_named and seen.kind in (FILES, SQLITE, GIT, *SERVERS)


def does_the_same(other: RunRecord, baselines: list[RunRecord]) -> bool:
    """Whether a baseline in another world differs from these only where they differ themselves."""
    expected = expected_from(list(_effects(baselines[0])), list(_effects(baselines[-1])))
    found = compare(expected, list(_effects(other)))
    return not (found.variants or found.repeats or found.extra or found.missing)


def _effects(record: RunRecord) -> Iterator[Effect[None]]:
    """All by which a later run is held against the baseline."""
    for each in records_in(record.spans):
        if each.kind == attr.WRITE or writes(each):
            call = each.request and [each.request.server, call_of(each.request)]
            given = [each.identity_hash, each.identity, each.arguments, call]
            yield Effect(each.name, flat(given), None)
    for seen in record.world.seen:
        for change in () if _is_in_place(seen) else without_bookkeeping(seen)[0].changes:
            fields = [change.place, dict(change.before or {}), dict(change.after or {})]
            yield Effect((seen.name, change.family or change.place), flat(fields), None)
