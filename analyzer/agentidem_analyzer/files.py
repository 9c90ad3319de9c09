"""Writing output files without ever losing what was there."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from agentidem_otel.contract.file_modes import private_mode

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


def append(path: Path, data: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def replacing(path: Path, *, is_private: bool = True) -> Iterator[IO[bytes]]:
    """Open a draft that replaces `path` only if the block ends without an error.

    A file that exists keeps its mode and its group. A new one is private, unless it holds no
    captured data.
    """
    if path.exists() and not path.is_file():  # a pipe or a device
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        old = path.stat() if path.exists() else None
        mode = private_mode(path) if is_private or old else 0o666
        draft.unlink(missing_ok=True)
        with open(draft, "wb", opener=partial(os.open, mode=mode)) as file:
            if old:
                _give_access_as_to(old, draft)
            yield file
        draft.replace(path)
    except OSError as error:
        if error.filename in (None, str(draft)):
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        raise
    finally:
        draft.unlink(missing_ok=True)


def _give_access_as_to(old: os.stat_result, draft: Path) -> None:
    with suppress(OSError):  # some file systems have no modes
        mode = stat.S_IMODE(old.st_mode)
        try:
            if old.st_gid != draft.stat().st_gid:
                os.chown(draft, -1, old.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG  # it was meant for another group
        draft.chmod(mode)
