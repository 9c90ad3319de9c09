"""Rows on disk between the stages, so that memory does not grow with the input."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ...errors import AgentidemError
from ..stages import Parcels

_BUFFER_BYTES = 16 << 20
_LENGTH_BYTES = 8


class Spill:
    """One file for each partition and each writer, so that writers need no lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.written: set[tuple[str, int]] = set()
        self._waiting: defaultdict[tuple[str, int], list[bytes]] = defaultdict(list)
        self._size = 0

    def add(self, writer: int, parcels: Parcels) -> None:
        for key, parcel in parcels.items():
            self._waiting[key] += (len(parcel).to_bytes(_LENGTH_BYTES), parcel)
            self._size += len(parcel)
        if self._size > _BUFFER_BYTES:
            self.flush(writer)

    def flush(self, writer: int) -> None:
        try:
            for (stage, partition), pieces in self._waiting.items():
                with self._path(stage, partition, writer).open("ab") as file:
                    file.write(b"".join(pieces))
        except OSError as error:
            cause = f"cannot write temporary files in {self._folder.parent}: {error.strerror}"
            raise AgentidemError(f"{cause}. Free some space, or set TMPDIR") from None
        self.written.update(self._waiting)
        self._waiting.clear()
        self._size = 0

    def take(self, stage: str, partition: int, writers: list[int]) -> Iterator[bytes]:
        """A file that should be there and is not raises: it must never pass for an empty one."""
        for path in (self._path(stage, partition, writer) for writer in writers):
            with path.open("rb") as file:
                while length := file.read(_LENGTH_BYTES):
                    yield file.read(int.from_bytes(length))
            path.unlink()

    def _path(self, stage: str, partition: int, writer: int) -> Path:
        return self._folder / f"{stage}-{partition}-{writer}"
