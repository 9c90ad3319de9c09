"""Rows on disk between the stages, so that memory does not grow with the input."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ...errors import AgentidemError
from ..rows import EncodedRows, Partition

_BUFFER_BYTES = 16 << 20
_BUFFER_BYTES_FOR_EACH_FILE = 256 << 10
_LENGTH_BYTES = 8


class Spill:
    """One file for each partition and each writer, so that writers need no lock."""

    def __init__(self, folder: Path, writer: int) -> None:
        self.written: set[Partition] = set()
        self._folder = folder
        self._writer = writer
        self._waiting: defaultdict[Partition, list[bytes]] = defaultdict(list)
        self._size = 0

    def add(self, rows: EncodedRows) -> None:
        for partition, encoded in rows.items():
            self._waiting[partition] += (len(encoded).to_bytes(_LENGTH_BYTES), encoded)
            self._size += len(encoded)
        if self._size > min(_BUFFER_BYTES, _BUFFER_BYTES_FOR_EACH_FILE * len(self._waiting)):
            self.flush()

    def flush(self) -> None:
        try:
            for partition, pieces in self._waiting.items():
                with self._path(partition, self._writer).open("ab") as file:
                    file.write(b"".join(pieces))  # the kernel takes one large write fastest
        except OSError as error:
            cause = f"cannot write temporary files in {self._folder.parent}: {error.strerror}"
            raise AgentidemError(f"{cause}. Free some space, or set TMPDIR") from None
        self.written.update(self._waiting)
        self._waiting.clear()
        self._size = 0

    def take(self, partition: Partition, writers: list[int]) -> Iterator[bytes]:
        """Read and delete what these writers spilled. A missing file raises: it is no empty one."""
        for path in (self._path(partition, writer) for writer in writers):
            with path.open("rb") as file:
                while length := file.read(_LENGTH_BYTES):
                    yield file.read(int.from_bytes(length))
            path.unlink()

    def _path(self, partition: Partition, writer: int) -> Path:
        return self._folder / f"{partition.stage}-{partition.place}-{writer}"
