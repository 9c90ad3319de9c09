"""Wall time and peak memory of a command, and medians of runs taken in turn."""

import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

import psutil

SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float = 0


def run(
    command: Sequence[str],
    *,
    exits: Sequence[int] = (0,),
    memory: bool = False,
    env: Mapping[str, str] | None = None,
) -> tuple[Cost, bytes]:
    """Sampling memory takes CPU time from the command, so it is done only on request."""
    samples, ended = [0], threading.Event()

    def sample(root: int) -> None:
        while not ended.wait(SAMPLE_SECONDS):
            samples.append(_resident(root))

    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=out, stderr=errors, env=env) as process:
            if memory:
                threading.Thread(target=sample, args=(process.pid,), daemon=True).start()
            status = process.wait()
        seconds = time.perf_counter() - start
        ended.set()
        out.seek(0)
        errors.seek(0)
        output = out.read()
        if status not in exits or (status and not output):  # a traceback also exits 1
            raise SystemExit(f"{' '.join(command)} exited {status}:\n{errors.read().decode()}")
        return Cost(seconds, max(samples) / 1e6), output


def _resident(root: int) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(root)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
    return total


def side_by_side(runs: int, *sides: Callable[[], Cost]) -> list[Cost]:
    """Each side's median. They take turns, so that a busy spell falls on all alike."""
    rounds = [[side() for side in sides] for _ in range(runs)]
    return [
        Cost(median(cost.seconds for cost in costs), median(cost.megabytes for cost in costs))
        for costs in zip(*rounds, strict=True)
    ]
