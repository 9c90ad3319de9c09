"""Reading one file on from a cursor, which moves past each whole record."""

from collections.abc import Iterator
from functools import partial
from io import BytesIO
from zlib import crc32

from msgspec import structs

from ..engine.job import Job
from ..model.records import Problem
from ..readers.framing.registry import FRAMINGS
from ..readers.framing.splits import Split
from ..readers.problems import problems_of
from ..readers.read_state import MAX_RECORD_BYTES, Prefilter, ReadState
from ..readers.sources.files import InputFile
from .batches import Batch
from .cursors import DIGESTED_BYTES, Cursor, Place, digest
from .findings import NEVER
from .helper import Helper


class Tail:
    def __init__(
        self, job: Job, file: InputFile, cursor: Cursor, place: Place, written: int
    ) -> None:
        self.cursor = cursor
        self._job, self._file, self._place, self._written = job, file, place, written
        self._before = place.before
        self._rest = b""

    def whole_records(self, batch_bytes: int, helper: Helper) -> Iterator[Batch]:
        """Those that another follows."""
        size = max(0, self._file.size - self.cursor.offset)
        splits = map(self._split, self._blocks(batch_bytes))
        for batch in helper.batches(splits, self._written, size):
            self._note_problems(batch)
            self._move_past((batch.split and batch.split.data) or b"", batch.state)
            yield batch

    def _blocks(self, batch_bytes: int) -> Iterator[bytes]:
        """It stops at the size that the file had, however it grows."""
        stream = self._place.stream
        left = self._file.size - self.cursor.offset if stream.seekable() else NEVER
        while left > 0 and (more := stream.read(min(left, max(batch_bytes, len(self._rest))))):
            left -= len(more)
            data = self._rest + more
            cut = _last_cut(self.cursor.framing, data)
            cut = cut or (len(data) if len(data) > MAX_RECORD_BYTES else 0)
            data, self._rest, more = data[:cut], data[cut:], b""
            if cut:
                yield data

    def the_rest(self) -> tuple[Batch, list[Problem]]:
        """And the problems that may only mean that its writer has not finished."""
        batch = Batch.of_split(self._job, self._split(self._rest), self._written)
        self._note_problems(batch)
        state, torn = batch.state, []
        if _is_torn(self.cursor, self._rest, state):
            torn, batch.problems = batch.problems, []
            batch.summary.totals.counted.spans = 0  # they will be read again
        else:
            self._move_past(self._rest, state)
        for cause in self._place.packing:
            is_at_the_end = "cut short" in cause or "truncated" in cause
            (torn if is_at_the_end else batch.problems).append(Problem(self._file.name, "", cause))
        return batch, torn

    def _split(self, data: bytes) -> Split:
        return Split(self._file, framing=self.cursor.framing, data=data)

    def _note_problems(self, batch: Batch) -> None:
        cursor, state = self.cursor, batch.state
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

    def _move_past(self, data: bytes, state: ReadState) -> None:
        cursor, offset = self.cursor, self.cursor.offset + len(data)
        self._before = (self._before + data[-DIGESTED_BYTES:])[-DIGESTED_BYTES:]
        self.cursor = structs.replace(
            cursor,
            offset=offset,
            head=digest(self._place.head[:offset]),
            tail=digest(self._before),
            checksum=crc32(data, cursor.checksum),
            is_no_export=not (cursor.documents or state.documents)
            and (cursor.is_no_export or bool(state.problem_count or state.unknown_documents)),
            # A line whose line break is still to come is counted then.
            lines=cursor.lines + max(0, state.lines - (not data.endswith(b"\n"))),
            documents=cursor.documents + state.documents,
            among_other_output=cursor.among_other_output or state.among_other_output,
        )


def _is_torn(cursor: Cursor, data: bytes, state: ReadState) -> bool:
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
