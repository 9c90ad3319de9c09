"""Following files that grow and are rotated.

A *cursor* says how far a file has been read, and has digests of what lies before that place. So a
file is known by its content, also after it is renamed, copied or compressed, and one that was
emptied is read from its start. Where that fails a file is read again, which adds no finding.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from io import BytesIO
from pathlib import Path
from sqlite3 import Connection
from typing import IO
from zlib import crc32

from msgspec import Struct, structs

from ..checks.whole import unreadable
from ..engine.job import Job
from ..errors import NothingThere
from ..model import Problem
from ..readers.framing import tasks
from ..readers.framing.registry import FRAMINGS
from ..readers.framing.splits import Split, unwrapped
from ..readers.problems import problems_of
from ..readers.read_state import MAX_RECORD_BYTES, MIB, Prefilter, ReadState
from ..readers.sources.files import InputFile, expand
from .batches import Batch
from .database import now, packed, signature, unpacked
from .findings import NEVER, Findings, Found, Moment

BATCH_BYTES = 4 * MIB
_DIGESTED_BYTES = 4096
_ALWAYS_CHECKED = MIB
# What the Collector and logrotate put into the name of a file that they rotate.
_ROTATED = r"({stem}-\d{{4}}-\d\d-\d\dT[\w.-]+{suffix}|{name}[.-]\d[\d_-]*)(\.\w{{1,4}})?"
# A table is of no use without its header or its footer.
_READ_WHOLE = ("csv", "parquet")


class _Cursor(Struct, kw_only=True):
    # Of the file when all of it had been read.
    signature: str = ""
    inode: int = 0
    framing: str = ""
    # In the unpacked content.
    offset: int = 0
    # Digests of its first bytes, and of those just before `offset`.
    head: bytes = b""
    tail: bytes = b""
    # Of all before `offset`. Two exports can begin and end alike.
    checksum: int = 0
    # It has been reported as holding no spans.
    is_no_export: bool = False
    # These are as in `ReadState`, for all before `offset`.
    lines: int = 0
    documents: int = 0
    among_other_output: bool = False


class Files:
    """For one reading."""

    def __init__(self, database: Connection, findings: Findings, job: Job, patience: int) -> None:
        """`patience` is added to the grace of a record that is only partly written."""
        self._database = database
        self._findings = findings
        self._job = job
        self._patience = patience
        rows = database.execute("SELECT location, content FROM files").fetchall()
        self._cursors = {os.fsdecode(key): unpacked(content, _Cursor) for key, content in rows}
        self._alike: defaultdict[int | bytes, list[str]] = defaultdict(list)
        for location, cursor in self._cursors.items():
            self._alike[cursor.inode].append(location)
            self._alike[cursor.head].append(location)

    def named(self, name: str, failures: list[OSError]) -> list[InputFile]:
        """A file stands for its rotated copies too, or its last lines would go with its name."""
        path, found = Path(name), []
        if path.parent.is_dir() and not path.is_dir():
            parts = {part: re.escape(getattr(path, part)) for part in ("name", "stem", "suffix")}
            is_rotated = re.compile(_ROTATED.format(**parts)).fullmatch
            known = self._cursors.get(str(path.resolve()))
            with suppress(OSError), os.scandir(path.parent) as beside:
                for each in beside:
                    is_renamed = known and known.inode == each.inode() and each.name != path.name
                    if is_rotated(each.name) or (is_renamed and each.name.startswith(path.stem)):
                        with suppress(FileNotFoundError, NothingThere):
                            found += expand(each.path)
        return found + (expand(name, failures) if path.exists() or not found else [])

    def changed(self, files: list[InputFile]) -> list[InputFile]:
        """The oldest first."""
        found = []
        for file in files:
            with suppress(FileNotFoundError):
                stat = _stat(file)
                if stat and _is_our_output(stat):
                    continue
                known = self._cursors.get(file.location)
                if known is None or known.signature != _signature(file, stat):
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
            is_followed = stat is not None and framing not in _READ_WHOLE
        done = _Cursor(signature=_signature(file, stat), inode=stat.st_ino if stat else 0)
        if is_followed:
            places = {file.location, *self._alike[done.inode], *self._alike[_digest(head)]}
            yield from self._from_a_cursor(file, places & self._cursors.keys(), done, written)
        else:
            yield from self._whole(file, done, written)

    @staticmethod
    def start_again(database: Connection) -> None:
        database.execute("DELETE FROM files")

    def forget_those_gone(self) -> None:
        for location in self._cursors:
            if "://" not in location and not os.path.lexists(location):
                delete = "DELETE FROM files WHERE location = ?"
                self._database.execute(delete, [os.fsencode(location)])

    def _whole(self, file: InputFile, done: _Cursor, written: int) -> Iterator[Batch]:
        states = []
        for task in tasks.tasks({file: tasks.weight_of(file)}, BATCH_BYTES):
            for split in task:
                batch, state = Batch.of_split(self._job, split, written)
                states.append(state)
                yield batch
        last, problems = Batch.of_spans(self._job, [], written), problems_of(file, states)
        # A Parquet file cannot be read at all until its writer has finished.
        is_unfinished = not any(x.documents for x in states) and not file.is_temporary
        last.problems = [] if is_unfinished else problems
        if not file.is_temporary:
            last.remember = partial(self._save, file, done, problems * is_unfinished, written)
        yield last

    def _from_a_cursor(
        self, file: InputFile, places: set[str], done: _Cursor, written: int
    ) -> Iterator[Batch]:
        known = sorted(
            places, key=lambda each: (-self._cursors[each].offset, each != file.location)
        )
        for place in (*known, None):
            cursor = self._cursors[place] if place else _Cursor()
            with ExitStack() as held:
                packing: list[str] = []
                stream, framing, head = held.enter_context(unwrapped(file, packing.append))
                start = (framing, _digest(head[: cursor.offset]))
                if place and start != (cursor.framing, cursor.head):
                    continue
                # Checking all of a large file each time that it grows would take too long.
                has_grown = (
                    cursor.inode == done.inode and _ALWAYS_CHECKED < cursor.offset < file.size
                )
                before, checksum = _skip(stream, cursor.offset, may_seek=has_grown)
                is_same = _digest(before) == cursor.tail and checksum in (None, cursor.checksum)
                if place and not is_same:
                    continue
                cursor = structs.replace(cursor, signature="", inode=done.inode, framing=framing)
                reader = _Reader(self._job, file, cursor, head, before, written)
                for batch in reader.whole_records(stream):
                    batch.remember = partial(self._save, file, reader.cursor, [], written, place)
                    yield batch
                batch, torn = reader.the_rest(packing)
                cursor = structs.replace(reader.cursor, signature=done.signature)
                batch.remember = partial(self._save, file, cursor, torn, written, place)
                yield batch
                return

    def _save(
        self,
        file: InputFile,
        cursor: _Cursor,
        torn: list[Problem],
        written: int,
        earlier_place: str | None = None,
    ) -> None:
        row = (os.fsencode(file.location), packed(cursor))
        self._database.execute("REPLACE INTO files VALUES (?, ?)", row)
        if earlier_place not in (None, file.location):
            self._findings.replace(f"end of {earlier_place!a}", [])
        since = Moment(NEVER, written + self._patience)
        found = [Found(unreadable(each), since, number=cursor.offset) for each in torn]
        self._findings.replace(f"end of {file.location!a}", found, restart=True)


class _Reader:
    """Reads one file on from a cursor, and moves the cursor past each whole record."""

    def __init__(
        self, job: Job, file: InputFile, cursor: _Cursor, head: bytes, before: bytes, written: int
    ) -> None:
        self.cursor = cursor
        self._job, self._file, self._head, self._written = job, file, head, written
        self._before = before
        self._rest = b""

    def whole_records(self, stream: IO[bytes]) -> Iterator[Batch]:
        """Those that another follows. It stops at the size that the file had, however it grows."""
        left = self._file.size - self.cursor.offset if stream.seekable() else NEVER
        while left > 0 and (more := stream.read(min(left, max(BATCH_BYTES, len(self._rest))))):
            left -= len(more)
            data = self._rest + more
            cut = _last_cut(self.cursor.framing, data)
            cut = cut or (len(data) if len(data) > MAX_RECORD_BYTES else 0)
            data, self._rest, more = data[:cut], data[cut:], b""
            if cut:
                batch, state = self._read(data)
                self._move_past(data, state)
                yield batch

    def the_rest(self, packing: list[str]) -> tuple[Batch, list[Problem]]:
        """And the problems that may only mean that its writer has not finished."""
        batch, state = self._read(self._rest)
        torn = []
        if _is_torn(self.cursor, self._rest, state):
            torn, batch.problems = batch.problems, []
            batch.summary.totals.counted.spans = 0  # they will be read again
        else:
            self._move_past(self._rest, state)
        for cause in packing:
            is_at_the_end = "cut short" in cause or "truncated" in cause
            (torn if is_at_the_end else batch.problems).append(Problem(self._file.name, "", cause))
        return batch, torn

    def _read(self, data: bytes) -> tuple[Batch, ReadState]:
        cursor = self.cursor
        split = Split(self._file, framing=cursor.framing, data=data)
        batch, state = Batch.of_split(self._job, split, self._written)
        earlier = ReadState(
            Prefilter(),
            documents=cursor.documents,
            lines=cursor.lines,
            bytes=cursor.offset,
            among_other_output=cursor.among_other_output,
        )
        batch.problems = problems_of(self._file, [earlier, state])
        # A log among the input may even be our own, and grow with each finding about it.
        if cursor.is_no_export and not state.documents and not state.damage_count:
            batch.problems = []
        return batch, state

    def _move_past(self, data: bytes, state: ReadState) -> None:
        cursor, offset = self.cursor, self.cursor.offset + len(data)
        self._before = (self._before + data[-_DIGESTED_BYTES:])[-_DIGESTED_BYTES:]
        self.cursor = structs.replace(
            cursor,
            offset=offset,
            head=_digest(self._head[:offset]),
            tail=_digest(self._before),
            checksum=crc32(data, cursor.checksum),
            is_no_export=not (cursor.documents or state.documents)
            and (cursor.is_no_export or bool(state.problem_count or state.unknown_documents)),
            # A line whose line break is still to come is counted then.
            lines=cursor.lines + max(0, state.lines - (not data.endswith(b"\n"))),
            documents=cursor.documents + state.documents,
            among_other_output=cursor.among_other_output or state.among_other_output,
        )


def _is_torn(cursor: _Cursor, data: bytes, state: ReadState) -> bool:
    """Whether a file's last bytes may be the start of a record."""
    if cursor.framing != "text":
        near_the_end = len(data) - 16  # too little for a record's header
        return any("cut short" in x.message or x.position > near_the_end for x in state.problems)
    if not data.endswith(b"\n") or cursor.offset + len(data) < 16:  # it may not even be text
        return bool(state.problems) or not data.rstrip(b", \r\t").endswith((b"}", b"]"))
    return any("ends too soon" in each.message for each in state.problems)


def _last_cut(framing: str, data: bytes) -> int:
    """The last place between two documents, or 0. It is looked for ever further from the end."""
    next_cut, back = partial(FRAMINGS[framing].next_cut, BytesIO(data)), 4096
    while (cut := next_cut(0, max(1, len(data) - back))) is None:
        if back > len(data):
            return 0
        back *= 4
    while (later := next_cut(cut, cut + 1)) is not None:
        cut = later
    return cut


def _skip(stream: IO[bytes], offset: int, *, may_seek: bool) -> tuple[bytes, int | None]:
    """Go on to `offset`. Gives the bytes just before it, and the checksum of all if it read all."""
    if may_seek and stream.seekable():
        stream.seek(offset - _DIGESTED_BYTES)
        return stream.read(_DIGESTED_BYTES), None
    before, checksum = b"", 0
    while offset and (block := stream.read(min(offset, MIB))):
        offset -= len(block)
        before = (before + block[-_DIGESTED_BYTES:])[-_DIGESTED_BYTES:]
        checksum = crc32(block, checksum)
    return before, checksum


def _digest(data: bytes) -> bytes:
    return blake2b(data[:_DIGESTED_BYTES], digest_size=16).digest()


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
    return signature(stat) if stat else str(file.size)
