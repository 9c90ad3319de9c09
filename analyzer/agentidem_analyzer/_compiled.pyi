"""The module that is built from `analyzer/compiled`. `engine/compiled.py` says what it is for."""

from collections.abc import Callable, Set
from typing import Any, TypedDict

from .engine.units import Plan
from .readers.read_state import Leftovers

# The keyword arguments of a `Record`, a `Seal` or a `Labelled`.
_Fields = dict[str, Any]
# A record, in any of the forms in which it may have come.
_Body = _Fields | bytes | tuple[Any, ...]
# By the name of the rows: their bytes for each partition.
_Packed = dict[str, list[bytes]]

class _Mapped(TypedDict):
    traces: _Packed
    invocations: _Packed
    period: tuple[int, int] | None
    end_times: tuple[int, int] | None
    ledgers: list[tuple[str, str, list[tuple[int, int, int, int]]]]
    operations: dict[str, int]
    writes: set[str]

class Decoder:
    def __init__(self, settings: object) -> None: ...
    def read_json(self, input: bytes) -> tuple[int, Leftovers] | None: ...
    def read_protobuf(self, input: bytes) -> tuple[int, Leftovers] | None: ...
    def read_lines(self, input: bytes, start: int) -> tuple[int, int, int, Leftovers]: ...
    def offer_piece(self, given: tuple[Any, ...]) -> bool: ...
    def offer_link(self, given: tuple[Any, ...]) -> bool: ...
    def finish(self) -> _Mapped: ...

class _Traces(TypedDict):
    records: list[_Body]
    client_spans: list[_Body]
    plans: list[tuple[Plan, int]]
    parents: dict[str, dict[str, str]]
    labelled: dict[str, list[_Fields]]
    seals: list[_Fields]
    examples: list[_Fields]
    invocations: _Packed
    keys: _Packed
    writes: _Packed

class _Invocations(TypedDict):
    invocations: dict[str, _Fields]
    operations: int
    sealed: int
    without_id: int
    keys: _Packed
    writes: _Packed

class _Writes(TypedDict):
    by_identity: list[_Fields]
    by_delivery: list[_Fields]
    finished: list[str]
    left_out: list[tuple[int, int]]
    identities: int
    writes: int

class _Units(TypedDict):
    by_hash: list[tuple[str, bytes]]
    by_delivery: list[tuple[str, bytes]]
    writes: int

def sift_traces(
    *,
    wanted: Set[str] | None,
    partitions: int,
    plan_of: Callable[..., Plan | None] | None = None,
    **rows: list[bytes],
) -> _Traces: ...
def sift_units(
    *, wanted: Set[str] | None, deliveries: Set[tuple[str, str]], **rows: list[bytes]
) -> _Units: ...
def open_unit(
    packed: bytes,
) -> tuple[
    list[tuple[_Body, dict[str, str] | None]],
    list[tuple[str, str]],
    list[_Fields],
    tuple[bool, bool],
]: ...
def sift_invocations(
    *, wanted: Set[str] | None, partitions: int, **rows: list[bytes]
) -> _Invocations: ...
def sift_keys(*, wanted: Set[str], **rows: list[bytes]) -> list[_Fields]: ...
def sift_writes(
    *,
    wanted: Set[str],
    wanted_names: Set[str],
    deliveries: Set[tuple[str, str]],
    thinning: object,
    **rows: list[bytes],
) -> _Writes: ...
