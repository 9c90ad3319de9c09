"""The cases. `python -m examples.fault_matrix.cases NAME FOLDER` makes one really happen."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentidem_otel import configure, invocation

from .agent import Agent, NotesService


async def stop(agent: Agent, once: Callable[[], Awaitable[object]]) -> None:
    task = asyncio.create_task(agent.run("call-1"))
    await once()
    task.cancel()
    await asyncio.wait([task])


async def denied(agent: Agent, inv: Any) -> None:
    await agent.run("call-1", approved=False)


async def two_call_ids(agent: Agent, inv: Any) -> None:
    await agent.run("call-1", "call-2")


async def normal(agent: Agent, inv: Any) -> None:
    await agent.run("call-1")


async def stop_before_submit(agent: Agent, inv: Any) -> None:
    await stop(agent, lambda: asyncio.sleep(0))


async def stop_after_submit(agent: Agent, inv: Any) -> None:
    agent.service.may_commit.clear()
    await stop(agent, agent.service.submitted.wait)


async def stop_after_effect(agent: Agent, inv: Any) -> None:
    agent.service.may_reply.clear()
    await stop(agent, agent.service.committed.wait)


async def cleanup_hangs(agent: Agent, inv: Any) -> None:
    await agent.run("call-1")
    inv.own(asyncio.create_task(asyncio.Event().wait()))


def remove_the_write(spans: bytes) -> bytes:
    return b"".join(line for line in spans.splitlines(keepends=True) if b'"WRITE"' not in line)


def truncate(spans: bytes) -> bytes:
    return spans[:-200]


@dataclass(frozen=True)
class Case:
    play: Callable[[Agent, Any], Awaitable[None]]
    safety: str
    findings: set[str]
    notes: int  # really in the file, once everything has landed
    damage: Callable[[bytes], bytes] = bytes


CASES = {
    "denied_but_executed": Case(denied, "unsafe", {"denied_write_executed"}, 1),
    "two_call_ids": Case(two_call_ids, "unsafe", {"duplicate_write"}, 2),
    "spans_missing": Case(
        normal, "inconclusive", {"incomplete_evidence", "unrecorded_effect"}, 1, remove_the_write
    ),
    "spans_truncated": Case(normal, "inconclusive", {"incomplete_evidence"}, 1, truncate),
    "stopped_before_submit": Case(stop_before_submit, "safe", set(), 0),
    "stopped_after_submit": Case(stop_after_submit, "inconclusive", {"unknown_outcome"}, 1),
    "stopped_after_effect": Case(stop_after_effect, "safe", set(), 1),
    "cleanup_unconfirmed": Case(cleanup_hangs, "inconclusive", {"unsettled_work"}, 1),
}


async def play(case: Case, folder: Path) -> None:
    spans = folder / "spans.jsonl"
    spans.unlink(missing_ok=True)
    configure(file=spans)
    service = NotesService(folder / "notes.txt")
    agent = Agent(service)
    async with invocation("note_agent", settle_timeout=0.1) as inv:
        await case.play(agent, inv)
        agent.probe()
    service.may_commit.set()  # a submit that was still on its way lands now, after the seal
    while not service.idle:
        await asyncio.sleep(0)
    spans.write_bytes(case.damage(spans.read_bytes()))


if __name__ == "__main__":
    asyncio.run(play(CASES[sys.argv[1]], Path(sys.argv[2])))
