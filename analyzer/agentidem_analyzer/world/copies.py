"""The private copy of a file, a database or a folder. A run costs a `stat` for each file."""

import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import InputError
from ..running.programs import temporary_folder
from . import sqlite_file
from .bookkeeping import is_bookkeeping_path
from .contents import at_most, changed_content, content_of, family_at
from .git import Commits, repository_of, tree_of
from .sqlite_file import MAX_BYTES, SIDE_FILES, database_of, has_header, is_open_here, snapshot
from .sqlite_rows import changed_rows
from .witness import Change, Copy, Store

MAX_FILES = 200_000
_LOCK = "store.lock"

# A file's mode, inode, size, and times of change. A folder has only its mode.
_Stamp = tuple[int, ...]


@contextmanager
def private_folder() -> Iterator[Path]:
    """It also removes any whose suite died together with the process that would have done so."""
    with temporary_folder() as folder, ExitStack() as cleanup:
        if sys.platform != "win32":
            import fcntl

            for lock in Path(tempfile.gettempdir()).glob(f"agentidem-*/{_LOCK}"):
                with suppress(OSError):
                    if lock.parent.lstat().st_uid == os.getuid():
                        with lock.open("rb") as file:
                            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                            shutil.rmtree(lock.parent)
            # It gets its name only once it is held.
            (new := folder / "new").touch()
            fcntl.flock(cleanup.enter_context(new.open("rb")), fcntl.LOCK_EX)
            new.rename(folder / _LOCK)
        yield folder.resolve()


@contextmanager
def copy_on_disk(
    variable: str, kind: str, path: Path, value_at: Callable[[str], str], *, is_folder: bool
) -> Iterator[Store]:
    original = Path(os.path.realpath(path))
    with private_folder() as folder:
        place = folder / "copy" / (original.name if path.name in ("", "..") else path.name)
        copy = Copy(
            variable=variable,
            kind=kind,
            value=value_at(str(place)),
            place=str(place),
            original=str(original),
        )
        try:
            if not original.parent.is_dir():
                raise InputError(f"neither {original} nor the folder that it would be in exists")
            if folder.is_relative_to(original):
                raise InputError(f"{original} holds the temporary folder. Name a folder within it.")
            store = _OnDisk(copy, folder, is_folder=is_folder)
        except (InputError, OSError) as error:
            raise InputError(f"--store {variable}: {_cause(error)}") from None
        yield store


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


class _Saver:
    """Copies an original so that nothing in the copy leads back to it, or anywhere else."""

    def __init__(self, original: Path, to: Path) -> None:
        self._original = original
        # Each thing that is being copied, and where to.
        self._roots = {original: to}
        self._files = self._bytes = 0

    def save(self, path: Path, to: Path) -> None:
        status = path.lstat()
        self._files += 1
        self._bytes += status.st_size
        if self._files > MAX_FILES or self._bytes > MAX_BYTES:
            raise InputError(
                f"{self._original} is too large to copy: it has more than {MAX_FILES:,} files or "
                f"{MAX_BYTES >> 30} GiB. Name a smaller one."
            )
        if stat.S_ISLNK(status.st_mode):
            self._save_link(path, to)
        elif stat.S_ISDIR(status.st_mode):
            to.mkdir(0o700)
            for each in path.iterdir():
                if database_of(each) == each:
                    self.save(each, to / each.name)
        elif has_header(path):
            snapshot(path, to)
            sqlite_file.check(to, path)
        elif stat.S_ISREG(status.st_mode):
            if path.name == ".git":
                self._check_pointer(path)
            shutil.copyfile(path, to)
            _copy_status(status, to)

    def _save_link(self, path: Path, to: Path) -> None:
        target = Path(os.path.realpath(path))
        for root, copy in self._roots.items():
            if target.is_relative_to(root):
                to.symlink_to(os.path.relpath(copy / target.relative_to(root), to.parent))
                return
        if self._original.is_relative_to(target) or to.is_relative_to(target):
            raise InputError(f"{path} is a link to {target}, which cannot be copied with it")
        if target.is_char_device():
            to.symlink_to(target)
        elif target.exists():
            self._roots[target] = to
            self.save(target, to)

    def _check_pointer(self, path: Path) -> None:
        target = Path(os.fsdecode(path.read_bytes()).removeprefix("gitdir:").strip())
        if target.is_absolute() or not (path.parent / target).resolve().is_relative_to(
            self._original
        ):
            raise InputError(
                f"{path} leads to the repository at {target}, so a commit in the copy would be "
                "made there. Name a clone."
            )


def _copy_status(status: os.stat_result, to: Path) -> None:
    to.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRUSR)
    os.utime(to, ns=(status.st_atime_ns, status.st_mtime_ns))


def _make(path: Path, saved: Path, mode: int) -> None:
    if stat.S_ISDIR(mode):
        path.mkdir(0o700)
    elif stat.S_ISLNK(mode):
        path.symlink_to(saved.readlink())
    elif mode:
        shutil.copyfile(saved, path)
        _copy_status(saved.stat(), path)


def _stamp(status: os.stat_result) -> _Stamp:
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode,)
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _stamps_in(root: Path) -> dict[str, _Stamp]:
    found, pending = {}, [""]
    while pending:
        folder = pending.pop()
        with suppress(FileNotFoundError), os.scandir(root / folder) as entries:
            for entry in entries:
                try:
                    stamp = found[folder + entry.name] = _stamp(entry.stat(follow_symlinks=False))
                except FileNotFoundError:
                    continue
                if len(stamp) == 1:
                    pending.append(f"{folder}{entry.name}/")
    return found


class _OnDisk:
    """The copy is alone in its folder, so what the agent puts beside it is the store's too."""

    def __init__(self, copy: Copy, folder: Path, *, is_folder: bool) -> None:
        self.copy = copy
        self._folder, self._saved, self._live = folder, folder / "saved", folder / "copy"
        self._name = Path(copy.place).name
        self._saved.mkdir(0o700)
        self._live.mkdir(0o700)
        original, saved = Path(copy.original), self._saved / self._name
        if original.is_file() or original.is_dir():
            _Saver(original, saved).save(original, saved)
        elif original.exists():
            raise InputError(f"{original} is neither a file nor a folder")
        elif is_folder:
            saved.mkdir(0o700)
        self._modes = {name: stamp[0] for name, stamp in _stamps_in(self._saved).items()}
        for name, mode in self._modes.items():
            _make(self._live / name, self._saved / name, mode)
        self._stamps = _stamps_in(self._live)
        self._let_the_clock_pass(self._stamps.values())

    def _suspects(self) -> list[str]:
        """What may have changed, with each folder before what it holds."""
        now, known = _stamps_in(self._live), self._stamps
        names = {name for name, stamp in now.items() if known.get(name) != stamp}
        return sorted(set(map(self._owner_of, names | (known.keys() - now.keys()))))

    def _owner_of(self, name: str) -> str:
        if name.endswith(SIDE_FILES):
            for root in (self._live, self._saved):
                if (database := database_of(root / name)) != root / name:
                    return database.relative_to(root).as_posix()
        return name

    def reset(self) -> None:
        try:
            self._live.mkdir(0o700, exist_ok=True)
            self._restore(self._suspects())
        except OSError as error:
            raise InputError(
                f"the copy in {self.copy.variable} cannot be reset: {_cause(error)}"
            ) from None

    def _restore(self, names: list[str]) -> None:
        for name in names:
            path = self._live / name
            # Not what was in a folder that has just been removed, or replaced by a link.
            if name in self._modes or os.path.realpath(path.parent) == str(path.parent):
                self._restore_one(path, self._saved / name, self._modes.get(name, 0))
            self._stamps.pop(name, None)
            with suppress(FileNotFoundError, NotADirectoryError):
                self._stamps[name] = _stamp(path.lstat())
        self._let_the_clock_pass(self._stamps[name] for name in names if name in self._stamps)

    def _let_the_clock_pass(self, stamps: Iterable[_Stamp]) -> None:
        """File times are coarse. Until they move on, a change could leave a stamp as it is."""
        latest = max((each[-1] for each in stamps), default=0)
        clock, deadline = self._folder / "clock", time.monotonic() + 3
        clock.touch()
        while clock.stat().st_ctime_ns <= latest and time.monotonic() < deadline:
            time.sleep(0.002)
            clock.touch()

    def _restore_one(self, path: Path, saved: Path, mode: int) -> None:
        """What an agent in this process keeps open is emptied or rewritten, and not replaced."""
        status = path.lstat() if os.path.lexists(path) else None
        if status and stat.S_ISDIR(status.st_mode):
            path.chmod(0o700)
            if stat.S_ISDIR(mode) or (not mode and any(map(is_open_here, path.rglob("*")))):
                return
            shutil.rmtree(path)
        elif status and stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
            is_open = is_open_here(path)
            if has_header(path) and (has_header(saved) or (is_open and not stat.S_ISDIR(mode))):
                path.chmod(0o600)
                sqlite_file.restore(path, saved if has_header(saved) else None)
                return
            if stat.S_ISREG(mode) or (is_open and not mode):
                path.chmod(0o600)
                os.truncate(path, 0)
            else:
                path.unlink()
        elif status:
            path.unlink()
        for ending in SIDE_FILES if status or has_header(saved) else ():
            with suppress(OSError):
                if not os.path.lexists(f"{saved}{ending}"):
                    sqlite_file.beside(path, ending).unlink()
        _make(path, saved, mode)

    def changes(self) -> list[Change]:
        try:
            return at_most(self._changes(), self.copy.variable)
        except OSError as error:
            raise InputError(
                f"the copy in {self.copy.variable} cannot be read: {_cause(error)}"
            ) from None

    def _changes(self) -> Iterator[Change]:
        repositories = set()
        for name in self._suspects():
            repository = repository_of(self._live / name)
            if repository and repository.is_relative_to(self._live):
                repositories.add(repository.relative_to(self._live))
            else:
                saved = self._saved / name if name in self._modes else None
                yield from self._changes_of(self._live / name, saved, self._place_of(name))
        for each in sorted(repositories):
            place = self._place_of(tree_of(each).as_posix())
            yield from Commits(self._live / each, place, since=self._saved / each).changes()

    def _place_of(self, name: str) -> str:
        return name.removeprefix(f"{self._name}/")

    def _changes_of(self, path: Path, saved: Path | None, place: str) -> list[Change]:
        if any(each and not each.is_symlink() and has_header(each) for each in (saved, path)):
            if is_bookkeeping_path(path):  # its rows would not say which file they are from
                return []
            if saved is None or not has_header(saved):
                (saved := self._folder / "empty").touch()
            return rows_since(saved, path, self._folder)
        changes = changed_content(content_of(saved) if saved else None, path, place)
        # One that holds something is known by what it holds.
        if not saved and not changes and path.is_dir() and not any(path.iterdir()):
            place = f"{place}/".encode(errors="backslashreplace").decode()
            family = family_at(place).removesuffix("*")
            return [Change(place=place, family=family, noun="folder", after={}, is_unique=True)]
        return changes


def rows_since(saved: Path, path: Path, folder: Path) -> list[Change]:
    snapshot(path, folder / "now")
    return changed_rows(saved, folder / "now", path)
