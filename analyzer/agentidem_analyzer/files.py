"""Writing output files without ever losing what was there."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from .errors import InputError


def check_writable(paths: Iterable[Path | None], inputs: Iterable[str] = ()) -> None:
    """Refuse, before a long run, a path that cannot be written or is an input or given twice."""
    taken = {Path(name).resolve(): "an input" for name in inputs}
    for path in filter(None, paths):
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if path.resolve() in taken and not path.is_char_device():
            raise InputError(f"cannot write {path}: it is also {taken[path.resolve()]}")
        taken[path.resolve()] = "another output"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"cannot write {path}: permission denied")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a draft that replaces `path` only if the block ends without an error."""
    if path.exists() and not path.is_file():  # a pipe or a device
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    except OSError as error:
        if error.filename in (None, str(draft)):
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        raise
    finally:
        draft.unlink(missing_ok=True)
