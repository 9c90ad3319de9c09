"""Following files that grow and are rotated.

Each has a cursor. Where none fits a file is read again, which adds no finding. A cursor whose file
is no longer at its place is *lost*: that file may have grown before it went, so it is looked for.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from sqlite3 import Connection

from msgspec import structs

from ..checks.findings import finding
from ..checks.whole import unreadable
from ..engine.job import Job
from ..errors import NothingThere
from ..model.records import HOUR, Problem
from ..readers.framing import tasks
from ..readers.framing.splits import unwrapped
from ..readers.problems import problems_of
from ..readers.read_state import MIB
from ..readers.sources.files import InputFile, expand
from .batches import Batch
from .cursors import Alike, Cursor, opened_at
from .database import now, packed, signature, unpacked
from .findings import AT_ONCE, NEVER, Findings, Found, Moment
from .helper import Helper
from .rotation import Held, Search, goes_on_from, rotated_copies, rotated_since
from .tail import Tail

BATCH_BYTES = 4 * MIB
_ALWAYS_CHECKED = MIB
# Checking all of a large file each time that it grows would take too long.
_REST_FOR_EACH_SECOND_OF_CHECKING = 50
# A file that has left the inputs is followed until it has been silent for this long.
_STRAY_NANOSECONDS = 24 * HOUR * 1000
# A table is of no use without its header or its footer.
_READ_WHOLE = ("csv", "parquet")
_KEEP_IT = (
    "If it still exists, give it as an input once. From now on, rotate it within its folder, and "
    "delete it only after another run."
)


@dataclass
class Following:
    """What a process keeps from one reading to the next."""

    held: Held = field(default_factory=Held)
    next_check: float = 0


@dataclass
class Files:
    """For one reading."""

    _database: Connection
    _findings: Findings
    _job: Job
    _following: Following
    _helper: Helper
    # It is added to the grace of a record that is only partly written.
    _patience: int

    def __post_init__(self) -> None:
        self._checks_all = time.monotonic() >= self._following.next_check
        rows = self._database.execute("SELECT location, content FROM files").fetchall()
        # As they were when the reading began, and as they are saved by now.
        self._cursors = {os.fsdecode(key): unpacked(content, Cursor) for key, content in rows}
        self._saved = dict(self._cursors)
        self._alike = Alike(self._cursors)
        # The input of each file that is part of this reading, and all the inputs.
        self._origins: dict[str, str] = {}
        self._inputs: set[str] = set()
        # The files that have gone on from a cursor, by its offset and checksum.
        self._continued: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
        # Whether the file of each lost cursor was found.
        self._lost: dict[str, bool] = {}

    def named(self, name: str, failures: list[OSError]) -> list[InputFile]:
        """A file stands for its rotated copies too, or its last lines would go with its name."""
        path, found = Path(name), []
        self._inputs.add(origin := str(path.absolute()))
        if not path.is_dir():
            known = self._cursors.get(str(path.resolve()))
            found = _files_at(rotated_copies(path, known.inode if known else None))
        found += expand(name, failures) if path.exists() or not found else []
        self._origins |= {file.location: origin for file in found}
        return found

    def strayed(self) -> list[InputFile]:
        """Those that an input led to, and no longer does. Their writer may not know that yet."""
        left = (x for x in self._cursors.keys() - self._origins if not _is_deleted(x))
        return _files_at([x for x in left if self._cursors[x].origin in self._inputs])

    def found_again(self, ours: set[str]) -> Iterator[InputFile]:
        """Once the inputs are read: the files that the lost cursors lead to."""
        # A file among the inputs has been compared with the cursors as it was read.
        compared = (x for x in self._origins if not self._saved.get(x, Cursor()).has_moved)
        search = Search(ours, set(compared))
        for key, cursor in list(self._saved.items()):
            is_there = key in self._origins or "://" in key or os.path.lexists(key)
            if is_there and not _is_deleted(key):
                continue
            if not cursor.framing or cursor.is_no_export or _is_deleted(key):
                self._lost[key] = True
                continue
            location, is_replaced, _ = key.partition("\0")
            copies = self._copies_of(path := Path(location), cursor, search)
            self._lost[key] = bool(copies)
            if (copies or is_replaced or cursor.has_grown) and not cursor.has_moved:
                copies = copies + rotated_since(path, cursor, copies)
            if cursor.is_outdated and cursor.origin not in self._inputs:
                continue
            for file in _files_at([x for x in copies if x not in self._origins and x not in ours]):
                if file.location not in self._origins:
                    self._origins[file.location] = cursor.origin
                    yield replace(file, name=location) if _is_deleted(file.location) else file

    def changed(self, files: list[InputFile]) -> list[InputFile]:
        """The oldest first."""
        found = []
        for file in files:
            with suppress(FileNotFoundError):
                stat = _stat(file)
                if stat and _is_our_output(stat):
                    continue
                known = self._saved.get(file.location, Cursor())
                is_to_be_checked = known.is_unchecked and self._checks_all
                if known.signature != _signature(file, stat) or is_to_be_checked:
                    found.append((stat.st_mtime_ns if stat else 0, file))
        return [file for _, file in sorted(found, key=lambda each: each[0])]

    def batches(self, file: InputFile) -> Iterator[Batch]:
        stat = _stat(file)
        # Only a file that has been seen to grow shows that nothing has come since. Any other may
        # be one that is closed, with the rest of its last invocations in the next.
        known, written = self._cursors.get(file.location), now()
        if stat and known and known.inode == stat.st_ino and known.offset < stat.st_size:
            written = min(written, stat.st_ctime_ns // 1000)
        file = replace(file, size=stat.st_size if stat else file.size)
        with unwrapped(file, lambda _: None) as (_, framing, head):
            is_followed = framing not in _READ_WHOLE
        done = Cursor(
            signature=_signature(file, stat),
            inode=stat.st_ino if stat else 0,
            modified=stat.st_mtime_ns if stat else 0,
            origin=self._origins.get(file.location, known.origin if known else ""),
        )
        if stat and is_followed:
            if not _is_deleted(file.location):
                self._following.held.hold(file.location, done.inode)
            yield from self._from_a_cursor(file, self._alike.to(head), done, written)
        else:
            yield from self._whole(file, done, written)

    @staticmethod
    def start_again(database: Connection) -> None:
        """Each file is read from its start. Its cursor is lost, and only tells if the file is."""
        for key, content in database.execute("SELECT location, content FROM files").fetchall():
            if b"\0" not in key:
                database.execute("DELETE FROM files WHERE location = ?", [key])
            cursor = structs.replace(unpacked(content, Cursor), is_outdated=True)
            row = key if b"\0" in key else key + b"\0", packed(cursor)
            database.execute("REPLACE INTO files VALUES (?, ?)", row)

    def finish(self) -> list[str]:
        """Gives up on the lost cursors. Returns the files that are only assumed to have ended."""
        assumed = []
        for key, is_found in self._lost.items():
            cursor, (location, is_replaced, _) = self._saved[key], key.partition("\0")
            self._store(key, None)
            if is_found:
                continue
            # A name that is written again belongs to a live file, however idle it was.
            may_have_grown = cursor.has_grown and (is_replaced or not cursor.is_superseded)
            if may_have_grown or not cursor.signature:
                message = (
                    f"{_shown(location)}: it was moved, emptied or deleted while it was in use, so "
                    f"whatever came after its first {cursor.offset:,} bytes was not read."
                )
                gap = finding("incomplete_evidence", message, fix=_KEEP_IT)
                self._findings.replace(f"lost {key!a} {now()}", [Found(gap, AT_ONCE)])
            elif cursor.offset and not (cursor.has_moved or cursor.is_superseded):
                assumed.append(_shown(location))
        self._note_idle_files()
        places = ((key.partition("\0")[0], each.inode) for key, each in self._saved.items())
        self._following.held.keep_only(set(places))
        return assumed

    def _note_idle_files(self) -> None:
        newest = max((each.modified for each in self._saved.values()), default=0)
        for key, cursor in list(self._saved.items()):
            is_idle = not cursor.has_grown or cursor is self._cursors.get(key)
            has_strayed = key not in self._origins and cursor.origin in self._inputs
            is_silent = cursor.modified < time.time_ns() - _STRAY_NANOSECONDS
            if _is_deleted(key) or (has_strayed and is_silent and os.path.lexists(key)):
                self._store(key, None)
            elif is_idle and cursor.modified < newest and not cursor.is_superseded:
                self._store(key, structs.replace(cursor, is_superseded=True))

    def _copies_of(self, path: Path, cursor: Cursor, search: Search) -> list[str]:
        link = self._following.held.link_to(str(path), cursor.inode)
        if link and goes_on_from(str(link), cursor):
            return [str(link.readlink() if link.stat().st_nlink else link)]
        if cursor.is_outdated and goes_on_from(str(path), cursor):
            return [str(path)]
        return self._continued[cursor.offset, cursor.checksum] or search.copies_of(path, cursor)

    def _whole(self, file: InputFile, done: Cursor, written: int) -> Iterator[Batch]:
        states = []
        for task in tasks.tasks({file: tasks.weight_of(file)}, BATCH_BYTES):
            for split in task:
                batch = Batch.of_split(self._job, split, written)
                states.append(batch.state)
                yield batch
        last, problems = Batch.of_spans(self._job, [], written), problems_of(file, states)
        # A Parquet file cannot be read at all until its writer has finished.
        is_unfinished = not any(x.documents for x in states) and not file.is_temporary
        last.problems, torn = ([], problems) if is_unfinished else (problems, [])
        if not file.is_temporary:
            last.remember = partial(self._save, file, done, last.problems, torn, written)
        yield last

    def _from_a_cursor(
        self, file: InputFile, places: set[str], done: Cursor, written: int
    ) -> Iterator[Batch]:
        known = sorted(places, key=lambda x: (-self._cursors[x].offset, x != file.location))
        for key in (*known, None):
            cursor, began = self._cursors[key] if key else Cursor(), time.monotonic()
            is_large = cursor.inode == done.inode and _ALWAYS_CHECKED < cursor.offset < file.size
            is_quick = is_large and not self._checks_all
            with opened_at(file, cursor, is_quick=is_quick) as place:
                if place is None:
                    continue
                if cursor.offset > _ALWAYS_CHECKED and (is_large or cursor.is_unchecked):
                    self._rest_after(0 if is_quick else time.monotonic() - began)
                if key:
                    self._continued[cursor.offset, cursor.checksum].append(file.location)
                is_in_place = key == file.location and cursor.inode == done.inode
                has_moved = key is not None and (cursor.has_moved or key != file.location)
                has_grown = cursor.has_grown or (
                    place.stream.seekable() and cursor.offset < file.size
                )
                cursor = structs.replace(
                    cursor,
                    signature="",
                    framing=place.framing,
                    inode=done.inode,
                    origin=done.origin,
                    modified=done.modified,
                    is_unchecked=is_quick,
                    has_grown=has_grown and is_in_place and not has_moved,
                    has_moved=has_moved,
                    is_superseded=False,
                )
                tail = Tail(self._job, file, cursor, place, written)
                for batch in tail.whole_records(BATCH_BYTES, self._helper):
                    batch.remember = partial(
                        self._save, file, tail.cursor, batch.problems, [], written, key
                    )
                    yield batch
                batch, torn = tail.the_rest()
                cursor = structs.replace(tail.cursor, signature=done.signature)
                batch.remember = partial(
                    self._save, file, cursor, batch.problems, torn, written, key
                )
                yield batch
                return

    def _rest_after(self, seconds: float) -> None:
        since = max(self._following.next_check, time.monotonic())
        self._following.next_check = since + _REST_FOR_EACH_SECOND_OF_CHECKING * seconds

    def _save(
        self,
        file: InputFile,
        cursor: Cursor,
        problems: list[Problem],
        torn: list[Problem],
        written: int,
        earlier_place: str | None = None,
    ) -> None:
        before = self._cursors.get(file.location)
        is_lost = earlier_place != file.location and before is self._saved.get(file.location)
        if before and before.framing and is_lost:
            # Under a name that no file has, so that it is looked for even after a crash.
            self._store(f"{file.location}\0{before.inode} {before.checksum}", before)
        self._store(file.location, cursor)
        # Whether a record that was only partly written, if there was one, has been read whole.
        is_in_place = before is not None and not cursor.framing and before.inode == cursor.inode
        is_mended = (earlier_place is not None or is_in_place) and not (problems or torn)
        if _is_deleted(file.location):  # no more will come
            self._findings.replace(f"rest {now()}", [Found(unreadable(x), AT_ONCE) for x in torn])
            torn = []
        if earlier_place not in (None, file.location):
            self._findings.replace(f"end of {earlier_place!a}", [], can_overturn=is_mended)
        since = Moment(NEVER, written + self._patience)
        found = [Found(unreadable(each), since, number=cursor.offset) for each in torn]
        is_mended &= earlier_place in (None, file.location)
        owner = f"end of {file.location!a}"
        self._findings.replace(owner, found, restart=True, can_overturn=is_mended)

    def _store(self, key: str, cursor: Cursor | None) -> None:
        if cursor:
            self._saved[key], row = cursor, (os.fsencode(key), packed(cursor))
            self._database.execute("REPLACE INTO files VALUES (?, ?)", row)
        else:
            del self._saved[key]
            self._database.execute("DELETE FROM files WHERE location = ?", [os.fsencode(key)])


def _files_at(paths: list[str]) -> list[InputFile]:
    found = []
    for path in paths:
        with suppress(FileNotFoundError, NothingThere):
            if _is_deleted(path):
                found.append(InputFile(name=path, location=path, size=0))
            elif os.path.lexists(path):
                found += expand(path)
    return found


def _is_deleted(location: str) -> bool:
    """It is read through the link to a file that is held open."""
    return location.startswith("/proc/self/fd/")


def _shown(location: str) -> str:
    return os.fsencode(location).decode(errors="backslashreplace")


def _stat(file: InputFile) -> os.stat_result | None:
    return None if file.is_remote or file.is_temporary else Path(file.location).stat()


def _is_our_output(stat: os.stat_result) -> bool:
    """As after `watch . > log`."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(stat, os.fstat(descriptor)):
                return True
    return False


def _signature(file: InputFile, stat: os.stat_result | None) -> str:
    return signature(stat) if stat else f"{file.size} {file.version}"
