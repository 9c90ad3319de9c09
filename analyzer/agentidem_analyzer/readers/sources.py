"""What the user named, as files to read."""

from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ..errors import InputError


@dataclass(frozen=True)
class Source:
    name: str
    location: str
    size: int

    def open(self) -> IO[bytes]:
        return Path(self.location).open("rb", buffering=1 << 20)


def find_sources(names: list[str]) -> list[Source]:
    sources = []
    for name in names:
        try:
            sources.append(Source(name, str(Path(name).resolve()), Path(name).stat().st_size))
        except OSError as error:
            raise InputError(f"{name}: {error.strerror}") from None
    return sources
