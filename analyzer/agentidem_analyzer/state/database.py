"""The state file: its tables, and refusing one that is damaged or newer."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from zlib import crc32

from msgspec import DecodeError, msgpack

from agentidem_otel.contract.file_modes import private_mode

from ..errors import InputError, StateError

T = TypeVar("T")

VERSION = 2
_APPLICATION_ID = int.from_bytes(b"AIDM")
_MAGIC = b"SQLite format 3\0"
WAIT_SECONDS = 60  # for a reader, or for a writer's transaction
_CHECKSUM_BYTES = 4
_encode = msgpack.Encoder().encode

# Each `content` is `packed`. A `time` is that of the newest span when the row was last added to.
_TABLES = {
    "layouts": "(id INTEGER PRIMARY KEY, content BLOB)",
    "memory": "(id INTEGER PRIMARY KEY, content BLOB)",
    "groups": "(id INTEGER PRIMARY KEY, stage TEXT, key TEXT, hash INT, time INT,"
    " is_sensitive INT, is_stale INT, content BLOB)",
    "same_name": "(name TEXT, write_key BLOB, owner TEXT, time INT, with_identity INT)",
    "ledgers": "(key TEXT PRIMARY KEY, time INT, is_waiting INT, content BLOB)",
    "findings": "(id INTEGER PRIMARY KEY, owner TEXT, time INT, is_news INT, span_time INT,"
    " wall_time INT, began INT, content BLOB)",
    "files": "(location BLOB PRIMARY KEY, content BLOB)",
    "fetched": "(span BLOB PRIMARY KEY, query TEXT, wall_time INT)",
    "alerts": "(id INTEGER PRIMARY KEY, receiver TEXT, topic TEXT, is_composed INT, wall_time INT,"
    " content BLOB)",
}
_INDEXES = (
    # A small index, since a batch changes pages all over it.
    "INDEX groups_by_hash ON groups (hash)",
    "INDEX groups_by_time ON groups (time)",
    "INDEX stale_groups ON groups (stage) WHERE is_stale",
    "INDEX same_name_by_key ON same_name (write_key, with_identity)",
    "INDEX same_name_by_owner ON same_name (owner)",
    "INDEX same_name_by_time ON same_name (time)",
    "INDEX ledgers_by_time ON ledgers (time)",
    "INDEX waiting_ledgers ON ledgers (key) WHERE is_waiting",
    "INDEX findings_by_owner ON findings (owner)",
    "INDEX findings_by_time ON findings (time)",
    "INDEX news ON findings (id) WHERE is_news",
    "INDEX alerts_by_topic ON alerts (receiver, is_composed, topic)",
)


class DamagedRow(Exception):
    pass


class NewerState(Exception):
    pass


def now() -> int:
    """The wall clock, in microseconds as the times of spans are."""
    return time.time_ns() // 1000


def packed(value: object) -> bytes:
    """With a checksum: SQLite does not notice a changed byte inside a value."""
    content = _encode(value)
    return crc32(content).to_bytes(_CHECKSUM_BYTES) + content


def hash_of(stage: str, key: str) -> int:
    return crc32(f"{stage} {key}".encode())


def unpacked(content: bytes, into: type[T]) -> T:
    try:
        return _decoder(into).decode(_verified(content))  # type: ignore[no-any-return,arg-type]
    except DecodeError as error:
        raise DamagedRow(str(error)) from None


@cache
def _decoder(into: type) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(into)


def _verified(content: object) -> bytes:
    if isinstance(content, bytes):
        checksum, rest = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if crc32(rest).to_bytes(_CHECKSUM_BYTES) == checksum:
            return rest
    raise DamagedRow("a row does not match its checksum")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns SQLite's errors into ours."""
    try:
        yield
    except NewerState:
        raise InputError(f"{path}: its version is newer; upgrade agentidem-otel") from None
    except (sqlite3.DatabaseError, DamagedRow, UnicodeDecodeError) as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code == sqlite3.SQLITE_NOTADB:
            raise InputError(f"{path}: it is damaged, or is no state file") from None
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR):
            advice = "Restore a copy, or move it away to start afresh"
            raise InputError(f"{path}: it is damaged ({error}). {advice}") from None
        cause = f"{error}; is the disk full?" if code == sqlite3.SQLITE_IOERR else f"{error}."
        raise StateError(f"cannot use {path}: {cause} Nothing is lost") from None


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    try:
        database.execute("BEGIN IMMEDIATE")
        yield
        database.execute("COMMIT")
    finally:
        database.rollback()  # which does nothing after a commit


@contextmanager
def for_reading(path: Path) -> Iterator[sqlite3.Connection]:
    """A writer may be at work meanwhile. The memory and the findings are alike in each version."""
    with explained(path), closing(connect(path)) as database:
        if not version_of(database, path):
            raise InputError(f"{path}: the file is empty")
        yield database


def is_a_database(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC
    return False


def own_files(path: Path) -> set[str]:
    return {f"{path.resolve()}{suffix}" for suffix in ("", "-journal", ".lock")}


def signature(stat: os.stat_result) -> str:
    """It differs after any change to the file."""
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def give_back_space(database: sqlite3.Connection) -> None:
    """New rows take the place of forgotten ones, so this is needed only after a large backlog."""
    [free], [size] = (
        database.execute(f"PRAGMA {x}_count").fetchone() for x in ("freelist", "page")
    )
    if 2 * free > size:
        database.executescript("PRAGMA incremental_vacuum")


def connect(path: Path) -> sqlite3.Connection:
    with suppress(OSError):  # it exists, or SQLite says what is wrong
        path.resolve().touch(private_mode(path), exist_ok=False)
    return sqlite3.connect(path.resolve(), timeout=WAIT_SECONDS, isolation_level=None)


def version_of(database: sqlite3.Connection, path: Path) -> int:
    """0 for an empty file. Anything else that is not a state that we can read is refused."""
    [application], [version], [pages] = (
        database.execute(f"PRAGMA {name}").fetchone()
        for name in ("application_id", "user_version", "page_count")
    )
    if not pages and not path.stat().st_size:
        return 0
    if application != _APPLICATION_ID or version < 1:
        raise InputError(f"{path}: it is damaged, or is no state file")
    if version > VERSION:
        raise NewerState
    return int(version)


def create(database: sqlite3.Connection) -> None:
    statements = [f"CREATE TABLE {name} {columns}" for name, columns in _TABLES.items()]
    statements += (f"CREATE {index}" for index in _INDEXES)
    statements += f"PRAGMA application_id = {_APPLICATION_ID}", f"PRAGMA user_version = {VERSION}"
    # In one transaction, so that a kill leaves an empty file and never half a state.
    database.execute("PRAGMA auto_vacuum = INCREMENTAL")
    with transaction(database):
        for statement in statements:
            database.execute(statement)


def check(database: sqlite3.Connection) -> None:
    [verdict] = database.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise DamagedRow(verdict.splitlines()[-1])
    for stage, key, its_hash in database.execute("SELECT stage, key, hash FROM groups"):
        if hash_of(stage, key) != its_hash:
            raise DamagedRow("a key does not match its hash")
    for name, columns in _TABLES.items():
        if "content" in columns:
            for [content] in database.execute(f"SELECT content FROM {name}"):
                _verified(content)
