"""The third table: whether `watch` keeps up, and stays the same size, as its state grows."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import httpx
import psutil

from .contenders import analyze, check
from .inputs import Input
from .measure import Cost, side_by_side
from .otlp_text import BATCH_SIZE
from .table import Line, Row, short
from .targets import Target, ratio

_SLOWER_THAN_ANALYZE = Target(must=4, aim=3)
_FLAT = Target(must=1.25, aim=1.1)
_SECONDS_PER_SPAN = 0.002  # on the generator's clock
_BATCHES = 9


def rows(folder: Path, spans: int) -> list[Row]:
    mixed = [Input(folder, "mixed", spans)]
    return [
        Row("watch", mixed, _against_analyze),
        Row("watch-hooks", [Input(folder, "hooks", spans)], _against_analyze),
        Row("watch-growth", mixed, _growth),
        Row("watch-retain", mixed, _retain),
    ]


@dataclass
class _Watch:
    folder: Path
    process: psutil.Process
    client: httpx.Client
    megabytes: float = 0

    def catch_up(self, since: float) -> None:
        """Wait until it has judged all that was written by then."""
        while True:
            with suppress(psutil.NoSuchProcess):  # its second process ends once it has caught up
                sizes = (x.memory_info().rss for x in (self.process, *self.process.children()))
                self.megabytes = max(self.megabytes, sum(sizes) / 1e6)
            if self.process.status() == psutil.STATUS_ZOMBIE:
                raise SystemExit(f"watch ended:\n{(self.folder / 'errors').read_text()}")
            with suppress(httpx.TransportError):
                asked_at, lines = time.time(), self.client.get("/metrics").text.splitlines()
                [lag] = (x.split()[-1] for x in lines if x.startswith("agentidem_lag_seconds"))
                if asked_at - float(lag) > since:
                    return
            time.sleep(min(0.1, 0.01 + (time.time() - since) / 50))

    def feed(self, lines: Iterator[bytes], count: int) -> Cost:
        """The lines appear all at once, as a rotated file does."""
        with (draft := self.folder / "draft").open("wb") as file:
            file.writelines(islice(lines, count))
        draft.rename(self.folder / f"spans/{time.time_ns()}.jsonl")
        start = time.time()
        self.catch_up(start)
        return Cost(time.time() - start)

    def check_findings(self, given: Input) -> None:
        """Once it has stopped."""
        printed = [json.loads(x) for x in (self.folder / "out").read_text().splitlines()]
        duplicates = sum(each["code"] == "duplicate_write" for each in printed)
        check(given, "duplicates by watch", duplicates, given.truth.duplicates)
        check(given, "findings by watch", len(printed), given.truth.duplicates)


@contextmanager
def _watching(*words: str) -> Iterator[_Watch]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        (folder := Path(name)).joinpath("spans").mkdir()
        command = [sys.executable, "-m", "agentidem_analyzer", "watch", "spans", *words, "--json"]
        command += ["--state", "state", "--metrics", address, "--interval", "20ms"]
        with (
            (folder / "out").open("w") as out,
            (folder / "errors").open("w") as errors,
            subprocess.Popen(command, cwd=folder, stdout=out, stderr=errors) as process,
            httpx.Client(base_url=f"http://{address}", trust_env=False) as client,
        ):
            try:
                watch = _Watch(folder, psutil.Process(process.pid), client)
                watch.catch_up(time.time())
                watch.catch_up(time.time())  # the first may have been told only of its start
                yield watch
            finally:
                process.kill()


def _whole(given: Input) -> Cost:
    with _watching() as watch:
        (watch.folder / "spans/all.jsonl").symlink_to(given.path.resolve())
        start = time.time()
        watch.catch_up(start)
        seconds = time.time() - start
        watch.catch_up(time.time())  # by when it has printed them all
        watch.check_findings(given)
        return Cost(seconds)


def _against_analyze(runs: int, given: Input) -> Iterator[Line]:
    ours, theirs = side_by_side(runs, partial(_whole, given), partial(analyze, given))
    label = f"time for {short(given.spans)} spans, {given.shape}: `watch` ÷ `analyze --json`"
    yield ratio(label, ours.seconds, theirs.seconds, "s", _SLOWER_THAN_ANALYZE)


def _growth(_runs: int, given: Input) -> Iterator[Line]:
    batch = max(1, given.spans // BATCH_SIZE // 200)  # in lines
    with (
        given.path.open("rb") as lines,
        given.path.open("rb") as the_same,
        _watching() as large,
        _watching() as small,
    ):
        large.feed(lines, 190 * batch)
        small.feed(the_same, 19 * batch - _BATCHES * batch // 2)
        sides = (partial(large.feed, lines, batch), partial(small.feed, the_same, batch))
        more, less = side_by_side(_BATCHES, *sides)
        large.feed(lines, given.spans)
        large.catch_up(time.time())
        large.check_findings(given)
    sizes = f"a state of {short(given.spans)} spans ÷ one a tenth of that"
    label = f"time for a batch of {batch * BATCH_SIZE:,} spans: {sizes}"
    yield ratio(label, more.seconds * 1000, less.seconds * 1000, "ms", _FLAT)
    yield ratio(f"peak memory: {sizes}", large.megabytes, small.megabytes, "MB", _FLAT)


def _retain(_runs: int, given: Input) -> Iterator[Line]:
    tenth, sizes = given.spans // BATCH_SIZE // 10 + 1, []
    retain = f"{given.spans * _SECONDS_PER_SPAN / 5}s"
    with given.path.open("rb") as lines, _watching("--retain", retain) as watch:
        for _ in range(10):
            watch.feed(lines, tenth)
            sizes.append((watch.folder / "state").stat().st_size / 1e6)
    label = "size of the state file: after five times `--retain` ÷ after twice"
    yield ratio(label, sizes[-1], sizes[3], "MB", _FLAT)
