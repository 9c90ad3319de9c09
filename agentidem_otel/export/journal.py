"""The crash-safe span file behind `configure(file=...)`.

A caller that may block writes its own records. Those of an event loop are queued for a thread.
Records reach the file in order, and no write is sent until all before it are there. So a kill
leaves what it would have left with no queue, had it come just after the last write was sent.
"""

import errno
import os
import threading
import time
from collections import deque
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from .. import attributes as attr
from ..contract.errors import describe
from ..contract.in_steps import giving_way
from ..contract.logs import log
from ..contract.masking.values import Carried, also_knowing, carried_now
from ..recording.background import Pending, Worker, finish_all, finish_jobs, unsaved
from ..recording.context import locate
from ..recording.ledger import new_id
from ..recording.waiting import async_library, loop_of_this_task, running_loop
from .other_spans import masked_line
from .otlp_json import attributes_of, encode_line
from .shared_file import OpenFile, SharedFile

# Laid over a write's attributes at its start. It stands if the finished span never follows.
_START_RECORD = {attr.STATUS: attr.UNKNOWN, attr.OBSERVATION: attr.LOST, attr.PENDING: True}
# Beyond so many, as when the disk has stalled, ended spans are counted as lost.
_MAX_QUEUED = 16384


class _Record(NamedTuple):
    # None if it only marks a place in the queue, for a write to wait at.
    span: ReadableSpan | None
    # For a start record, since its span will change.
    at_start: dict[str, Any] | None = None
    awaited: Pending | None = None
    carried: Carried | None = None

    def as_line(self) -> bytes:
        if self.span is None:
            return b""
        attributes = self.at_start or attributes_of(self.span)
        if self.carried is None:
            return masked_line(self.span, attributes)
        with also_knowing(self.carried):
            return masked_line(self.span, attributes)


@dataclass
class _Outage:
    """A time during which records could not be written."""

    lost: int = 0
    id: str = field(default_factory=new_id)

    def as_line(self) -> bytes:
        """A seal over the lost records. Finding none of them, the analyzer reports them missing.

        If the line is written twice, as by a forked child too, its ids make it count once.
        """
        number, now = int(self.id, 16), time.time_ns()
        seal = ReadableSpan(
            name="journal outage",
            context=trace.SpanContext(trace_id=number, span_id=number, is_remote=False),
            resource=Resource.get_empty(),
            attributes={attr.INVOCATION_ID: self.id, attr.OPERATION_COUNT: self.lost},
            start_time=now,
            end_time=now,
        )
        return encode_line(seal)


class Journal(SpanProcessor):
    """Appends each span to a file as it ends, and leaves a sign there of any that it could not.

    A span that is open at a kill is never exported, so a write also gets a start record.
    """

    def __init__(self, path: Path, *, fsync: bool) -> None:
        self._path = path
        self._fsync = fsync
        self._file = SharedFile(path)
        self._outage: _Outage | None = None
        self._writer = Worker("agentidem-journal")
        self._reset()
        _journals.add(self)
        try:
            self._file.create()
        except OSError as error:
            # A bad path is the caller's mistake. A full disk is reported with the first span.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise

    def _reset(self) -> None:
        # Re-entrant, since a signal handler or a finalizer may end a span during an append.
        # An event loop takes it only for a write that blocks.
        self._lock = threading.RLock()
        self._queue: deque[_Record] = deque()
        self._is_writer_called = False
        # The event loop that is about to call it.
        self._due_in: object = None
        # One item for each span that found the queue full.
        self._turned_away: list[None] = []
        # The ids of writes that have blocked an event loop's thread, and of their invocations.
        self._blocking: set[object] = set()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        attributes = attributes_of(span)
        if attr.WRITE not in (attributes.get(attr.KIND), attributes.get(attr.REQUEST_KIND)):
            return
        # A request inside a write has that write's start record before it.
        is_inside = attr.IN_OPERATION in attributes
        record = _Record(None) if is_inside else _Record(span, attributes | _START_RECORD)
        if (awaited := unsaved.get()) is not None:
            awaited.append(pending := Pending())
            self._queue.append(_Record(record.span, record.at_start, pending))
            self._call_writer_soon()
            return
        if async_library():
            self._blocking |= {span.context.span_id, attributes.get(attr.INVOCATION_ID)} - {None}
        self._save(record)

    def on_end(self, span: ReadableSpan) -> None:
        # A test may end its process at once.
        if (self._blocking and self._has_blocked(span)) or not async_library() or locate()[0]:
            self._save(_Record(span))
        elif len(self._queue) >= _MAX_QUEUED:
            self._turned_away.append(None)
        else:
            has_an_error = span.status.description or span.events
            pending = None
            if (awaited := unsaved.get()) is not None:
                awaited.append(pending := Pending())
            self._queue.append(
                _Record(span, None, pending, carried_now() if has_an_error else None)
            )
            if self._due_in is None or self._due_in is not running_loop():
                self._call_writer_soon()

    def _has_blocked(self, span: ReadableSpan) -> bool:
        attributes = span.attributes or {}
        is_a_seal = attr.OPERATION_COUNT in attributes
        try:
            self._blocking.remove(
                attributes.get(attr.INVOCATION_ID) if is_a_seal else span.context.span_id
            )
        except KeyError:
            return False
        return True

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Write what is queued, and the seal of an outage that may have ended."""
        finish_jobs()
        self._save(_Record(None))
        if self._outage is not None:
            with suppress(OSError):
                self._append(b"")
        return self._outage is None

    def shutdown(self) -> None:
        self.force_flush()

    def _call_writer_soon(self) -> None:
        """Once for all tasks in this turn of the loop, since each call has it wait for the GIL."""
        if (loop := loop_of_this_task()) is None:
            self._call_writer()
        elif self._due_in is not loop:
            self._due_in = loop
            loop.call_soon(self._call_writer)

    def _call_writer(self) -> None:
        self._due_in = None
        if not self._is_writer_called:
            self._is_writer_called = True
            self._writer.submit(self._save_queued)

    def _save_queued(self) -> None:
        self._is_writer_called = False
        self._save(_Record(None))

    def _save(self, last: _Record) -> None:
        """Write all that is queued and then this, in one append and with one fsync at most."""
        own, queued = self._lines([last]), []
        try:
            with self._lock:
                with suppress(IndexError):  # a finalizer may have saved them meanwhile
                    for _ in range(len(self._queue)):
                        queued.append(self._queue.popleft())
                if count := len(self._turned_away):
                    del self._turned_away[:count]
                    self._count_as_lost(count, OSError(errno.EBUSY, "it is too slow"))
                with giving_way() if queued else nullcontext():
                    lines = self._lines(queued) + own
                written_to = self._append_or_count(lines)
            starts = sum(each.at_start is not None for each in (*queued, last))
            if written_to and starts and self._fsync:
                try:
                    written_to.sync()  # outside the lock, as it is slow
                except OSError as error:
                    self._count_as_lost(starts, error)
        except BaseException as interruption:  # of a thread that was saving others' records
            if lost := sum(each.span is not None for each in queued):
                self._count_as_lost(lost, interruption)
            raise
        finally:
            finish_all(each.awaited for each in queued if each.awaited)

    def _lines(self, records: list[_Record]) -> list[bytes]:
        lines = []
        for record in records:
            try:
                lines.append(record.as_line())
            except Exception as error:
                self._count_as_lost(1, error)
        return [line for line in lines if line]

    def _append_or_count(self, lines: list[bytes]) -> OpenFile | None:
        try:
            return self._append(b"".join(lines)) if lines else None
        except Exception as error:
            self._count_as_lost(len(lines), error)
            return None

    def _append(self, lines: bytes) -> OpenFile:
        with self._lock:
            outage = self._outage
            written_to = self._file.append(outage.as_line() + lines if outage else lines)
            self._outage = None
        if outage is not None:
            log.warning("%s is being written again; %d records were lost", self._path, outage.lost)
        return written_to

    def _count_as_lost(self, count: int, error: BaseException) -> None:
        with self._lock:
            outage = self._outage = self._outage or _Outage()
            is_first = not outage.lost
            outage.lost += count
            self._file.mark_as_cut_short()  # in case the process ends before the outage does
        if is_first:
            reason = getattr(error, "strerror", None) or describe(error)
            log.warning("cannot write to %s (%s); spans are being lost", self._path, reason)


_journals: WeakSet[Journal] = WeakSet()


def flush_journals() -> None:
    for journal in list(_journals):
        journal.force_flush()


def _leave_parent() -> None:
    """A thread that held a lock does not exist in the child, and the parent saves its own queue."""
    for journal in _journals:
        journal._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_parent)
