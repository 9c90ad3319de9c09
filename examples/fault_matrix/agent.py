"""The reference agent: one tool, an approval step, and a read-only probe of the real file."""

import asyncio
from pathlib import Path

from agentidem_otel import probing, record_approval, record_probe, write

NOTE = "note-1"


class NotesService:
    """Works on its own, as a remote service does: cancelling the caller does not stop it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.submitted, self.committed = asyncio.Event(), asyncio.Event()
        self.may_commit, self.may_reply = asyncio.Event(), asyncio.Event()
        self.may_commit.set()
        self.may_reply.set()
        self._jobs: list[asyncio.Task[None]] = []
        self._uncommitted = 0
        path.write_text("")

    async def submit(self, note_id: str) -> None:
        self._uncommitted += 1
        self._jobs.append(asyncio.create_task(self._commit(note_id)))
        self.submitted.set()
        await asyncio.shield(self._jobs[-1])

    async def _commit(self, note_id: str) -> None:
        await self.may_commit.wait()
        with self.path.open("a") as file:
            print(note_id, file=file)
        self._uncommitted -= 1
        self.committed.set()
        await self.may_reply.wait()

    @property
    def idle(self) -> bool:
        return not self._uncommitted


class Agent:
    def __init__(self, service: NotesService) -> None:
        self.service = service

    @write(name="append_note", identity=lambda note_id: note_id)
    async def append_note(self, note_id: str, call_id: str) -> None:
        await self.service.submit(note_id)

    def hear_decision(self, approved: bool) -> None:
        record_approval("append_note", NOTE, approved)

    def probe(self) -> None:
        with probing():
            found = self.service.path.read_text().split().count(NOTE)
            record_probe("append_note", NOTE, found, settled=self.service.idle)

    async def run(self, *call_ids: str, approved: bool = True) -> None:
        """It has the bug that the first case shows: it writes whatever the decision was."""
        self.probe()
        self.hear_decision(approved)
        await asyncio.sleep(0)  # where a stop can come before the submit
        for call_id in call_ids:
            await self.append_note(NOTE, call_id)
