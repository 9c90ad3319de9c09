"""The generated inputs, each kept with its planted truth."""

import json
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from agentidem_analyzer.engine.dispatch import cores

from .formats import WRITERS
from .generate import Truth
from .shapes import generator_for

_BYTES_PER_SPAN = 1_200


@dataclass(frozen=True)
class Input:
    folder: Path
    shape: str
    spans: int
    format: str = "jsonl"

    @property
    def path(self) -> Path:
        return self.folder / f"{self.shape}-{self.spans}.{self.format}"

    @property
    def truth_path(self) -> Path:
        return Path(f"{self.path}.truth")

    @property
    def truth(self) -> Truth:
        return Truth(**json.loads(self.truth_path.read_text()))

    def warm_up(self) -> None:
        """Or the first side to run would pay for the disk, and for what other rows have written."""
        os.sync()
        if self.path.is_file():
            with self.path.open("rb", buffering=0) as file:
                while file.read(1 << 20):
                    pass

    def generate(self) -> None:
        self.truth_path.unlink(missing_ok=True)
        generator = generator_for(self.shape)
        WRITERS[self.format](generator.spans(self.spans), self.path)
        if self.format == "journal":  # its start records count as spans that were read
            with self.path.open("rb") as lines:
                generator.truth.spans = sum(1 for _ in lines)
        # Last, so that an input which was interrupted is never taken for a whole one.
        self.truth_path.write_text(json.dumps(asdict(generator.truth)))


def prepare(inputs: Iterable[Input]) -> None:
    missing = {each for each in inputs if not (each.path.exists() and each.truth_path.exists())}
    if missing:
        spans = sum(each.spans for each in missing)
        gigabytes = spans * _BYTES_PER_SPAN / 1e9
        print(f"Generating {spans:,} spans, about {gigabytes:.1f} GB", file=sys.stderr)
        with ProcessPoolExecutor(cores()) as pool:
            list(pool.map(Input.generate, sorted(missing, key=lambda each: -each.spans)))
