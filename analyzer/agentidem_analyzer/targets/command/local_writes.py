"""A traced program's writes to files and SQLite, as places where a fault can strike.

The kernel tells of a call before it is made, and never of its result. So a write is found to be
over at the program's next call or request, and a crash after it comes before that goes ahead.
"""

import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from agentidem_otel.channels.stores import FILES, GIT, SQLITE, StoreAsk

from ...relay.traffic import EndOfWrite
from ...running.calls import Alters, Call, Exits, Locks, Opens, open_files
from ...world.bookkeeping import is_bookkeeping_path
from ...world.discovery import Touched

_RACE = "concurrent_delivery"

_READ_LOCK, _WRITE_LOCK, _UNLOCK = 0, 1, 2
# The bytes that SQLite locks: in a database, and in the -shm file of one that is in WAL mode.
# See sqlite.org/lockingv3.html and sqlite.org/walformat.html.
_PENDING, _RESERVED, _SHARED = 0x40000000, 0x40000001, 0x40000002
_WAL_WRITER, _WAL_READERS = 120, range(123, 128)

# The clock by which Linux stamps a file, and the most nanoseconds between its ticks.
_COARSE_CLOCK, _LONGEST_TICK = 5, 10_000_000

# For a database's nth write in a delivery: how many transactions had begun there, in each baseline.
Habits = defaultdict[tuple[Path, int], set[int]]


class _Stamp:
    """Tells whether a file has changed. To open it would undo this process's own locks on it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._before = self._look()
        while self._before and 0 <= self._before[0] - _file_time() <= _LONGEST_TICK:
            time.sleep(0.001)  # until a change would get another time

    def _look(self) -> tuple[int, int, int] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_ino, status.st_size

    def has_changed(self) -> bool:
        return self._look() != self._before

    def is_empty(self) -> bool:
        return not (self._look() or (0,))[-1]


def _file_time() -> int:
    return time.clock_gettime_ns(_COARSE_CLOCK)


@dataclass(eq=False, kw_only=True)
class _FileWrite:
    call: Call
    stamp: _Stamp
    end: EndOfWrite
    is_a_commit: bool

    def is_over(self, now: Call | None, open_in: Callable[[int], set[str]]) -> bool:
        def is_open() -> bool:
            return str(self.stamp.path) in open_in(self.call.process)

        if isinstance(now, Exits) and now.process == self.call.process:
            return True
        if self.is_a_commit:
            # Git itself has further locks until it ends. A program with a library for it goes on.
            return self.stamp.has_changed() and not _may_be_git(self.call.process)
        if not self.stamp.has_changed():  # only its own thread shows that the call has been made
            return now is not None and now.thread == self.call.thread and not is_open()
        is_a_claim = isinstance(self.call, Opens) and self.call.flags & os.O_EXCL
        return bool(is_a_claim) or not self.stamp.is_empty() or not is_open()


@dataclass(kw_only=True)
class _Connection:
    """Of one process to one database. SQLite lets only one of its threads write at a time."""

    readers: set[int] = field(default_factory=set)
    # From when it asks for the write lock, however often, until it lets go.
    stamp: _Stamp | None = None
    end: EndOfWrite | None = None
    # The transactions since it last let go of the write lock, with the one that now asks for it.
    transactions: int = 0
    # It is a worker's, and has taken the write lock and committed nothing.
    polls: bool = False
    # How often it did so just after a read, since its last commit.
    idle_checks: int = 0

    @property
    def may_be_polling(self) -> bool:
        """Not if it has just read, as a check before an insert does, unless its polls do too."""
        return self.polls and (self.transactions < 2 or self.idle_checks > 1)


class LocalWrites:
    """Those of one delivery or worker.

    A race must not hold a transaction at its write lock if that can be helped. It has a read lock
    by then, which keeps the other delivery from committing. So it is held where it begins, which
    only the baseline can tell, as it starts like any read.

    Args:
        will_change: As `Discovery` has it.
        begin: Starts the record of a process's write, and returns once any race has let it go.
        learns: Where to note how it uses its databases, in a baseline.
        follows: What the baselines have noted, in a race.
    """

    def __init__(
        self,
        will_change: Callable[..., Touched | None],
        begin: Callable[[StoreAsk, int], EndOfWrite],
        *,
        is_a_worker: bool,
        learns: Habits | None,
        follows: Habits | None,
    ) -> None:
        self._will_change = will_change
        self._begin = begin
        self._is_a_worker = is_a_worker
        self._learns, self._follows = learns, follows
        # A crash comes while this is held, so that no other thread gets ahead of it.
        self._lock = threading.Lock()
        self._files: list[_FileWrite] = []
        self._connections: defaultdict[tuple[int, Path], _Connection] = defaultdict(_Connection)
        self._transactions: Counter[Path] = Counter()
        self._writes: Counter[Path] = Counter()

    def hear(self, call: Call) -> None:
        """Raises `SimulatedCrash` if the call must not go ahead."""
        self.catch_up(call)
        match call:
            case Opens(path=path, flags=flags):
                appends = bool(flags & os.O_APPEND) and not flags & os.O_TRUNC
                self._will_write(call, path, appends=appends)
            case Alters(paths=(source, target)):
                self._will_change(source)
                self._will_write(call, target, appends=False)
            case Alters(paths=(path,)):
                self._will_change(path)
            case Locks():
                self._will_lock(call)

    def catch_up(self, now: Call | None = None) -> None:
        """End the writes that are over, before the program does anything that can be seen."""
        with self._lock:
            # Once for all of them, since a program may keep many files open, and call often.
            open_in = cache(lambda process: set(open_files(process).values()))
            for each in list(self._files):
                if isinstance(now, Locks) and now.start == _PENDING and now.path == each.stamp.path:
                    self._files.remove(each)
                    each.end(False)  # it has turned out to be a new database
                elif each.is_over(now, open_in):
                    self._files.remove(each)
                    each.end(each.stamp.has_changed())
            for (process, _), connection in list(self._connections.items()):
                if isinstance(now, Exits) and now.process == process:
                    self._end_transaction(connection)

    def finish(self, *, only_if_changed: bool = False) -> None:
        """For a program that has fallen quiet, or gone, with a file or a lock still in hand."""
        with self._lock:
            for each in list(self._files):
                if (has_changed := each.stamp.has_changed()) or not only_if_changed:
                    self._files.remove(each)
                    each.end(has_changed)
            for connection in list(self._connections.values()):
                if not only_if_changed or (connection.stamp and connection.stamp.has_changed()):
                    self._end_transaction(connection)

    def count_from_here(self, *, learns: Habits | None, follows: Habits | None) -> None:
        """For a server, whose first delivery comes after its start."""
        self._transactions.clear()
        self._writes.clear()
        self._learns, self._follows = learns, follows

    def forget_polls(self) -> None:
        for connection in list(self._connections.values()):
            connection.polls, connection.idle_checks = False, 0

    def _will_write(self, call: Call, path: Path, *, appends: bool) -> None:
        touched = self._will_change(path, appends=appends)
        path = Path(os.path.realpath(path))
        if touched is None or is_bookkeeping_path(path):
            return
        if touched.kind == FILES:
            verb = "write"
        elif touched.kind == GIT and isinstance(call, Opens) and _locks_a_branch(path):
            verb, path = "commit", path.with_suffix("")
        elif touched.kind == GIT and isinstance(call, Opens) and _makes_an_object(path):
            # A commit has read its parent by the time that it locks its branch, so a race that
            # is held only there would replace the other's commit, and never add to it.
            ask = StoreAsk(kind=GIT, host=touched.name, verb="stage", open_to=_RACE)
            self._begin(ask, call.process)(True)
            return
        else:
            return
        end = self._begin(StoreAsk(kind=touched.kind, host=touched.name, verb=verb), call.process)
        write = _FileWrite(call=call, stamp=_Stamp(path), end=end, is_a_commit=touched.kind == GIT)
        with self._lock:
            self._files.append(write)

    def _will_lock(self, call: Locks) -> None:
        database = Path(str(call.path).removesuffix("-shm"))
        connection = self._connections[call.process, database]
        lock = call.kind, call.start, call.length
        if database == call.path:
            log, begins = database, lock == (_READ_LOCK, _PENDING, 1)
            writes, ends = lock == (_WRITE_LOCK, _RESERVED, 1), lock == (_UNLOCK, _PENDING, 2)
            connection.transactions += lock[:2] == (_READ_LOCK, _SHARED) and not connection.stamp
        else:
            log, begins = Path(f"{database}-wal"), lock[0] == _READ_LOCK and lock[1] in _WAL_READERS
            if begins:
                connection.readers.add(call.start)
                connection.transactions += not connection.stamp
            elif call.kind == _UNLOCK:
                connection.readers.discard(call.start)
            # With no read lock it only rebuilds the index, as the first to read must.
            writes = lock == (_WRITE_LOCK, _WAL_WRITER, 1) and bool(connection.readers)
            ends = lock == (_UNLOCK, _WAL_WRITER, 1) and connection.stamp is not None
        place = database, self._writes[database]
        if begins:
            self._transactions[database] += 1
            if self._follows and self._follows.get(place) == {self._transactions[database]}:
                connection.end = connection.end or self._begin_commit(database, call.process)
        elif writes:
            if connection.stamp is None:
                self._writes[database] += 1
                if self._learns is not None:
                    self._learns[place].add(self._transactions[database])
            if not connection.may_be_polling:
                connection.end = connection.end or self._begin_commit(database, call.process)
            connection.stamp = _Stamp(log)
        elif ends:
            if connection.stamp and connection.stamp.has_changed():
                connection.end = connection.end or self._begin_commit(database, call.process)
            with self._lock:
                self._end_transaction(connection)

    def _begin_commit(self, database: Path, process: int) -> EndOfWrite | None:
        touched = self._will_change(database, is_sqlite=True)
        if touched is None or is_bookkeeping_path(database):
            return None
        return self._begin(StoreAsk(kind=SQLITE, host=touched.name, verb="commit"), process)

    def _end_transaction(self, connection: _Connection) -> None:
        stamp, end = connection.stamp, connection.end
        connection.stamp = connection.end = None
        has_changed = stamp is not None and stamp.has_changed()
        # How often a worker takes the lock to look for a job differs from run to run, and a fault
        # is aimed by counting. So what may be another look is counted only if it commits.
        if self._is_a_worker and stamp:
            connection.polls |= not has_changed
            has_read, connection.transactions = connection.transactions > 1, 0
            connection.idle_checks = 0 if has_changed else connection.idle_checks + has_read
        if end:
            end(has_changed)


def _may_be_git(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/comm").read_text().strip().partition("-")[0] == "git"
    except OSError:
        return True


def _makes_an_object(path: Path) -> bool:
    """Git tries once before it makes a missing folder, and once after."""
    return "objects" in (path.parent.name, path.parent.parent.name) and path.parent.is_dir()


def _locks_a_branch(path: Path) -> bool:
    return path.suffix == ".lock" and "/refs/heads/" in str(path)
